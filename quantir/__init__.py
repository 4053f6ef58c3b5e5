"""quantir imports quantized ONNX models into a small typed tensor IR and runs them exactly."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quantir import backend, ir
    from quantir.comparison.compare import compare
    from quantir.coverage.report import check
    from quantir.exporter.export import export
    from quantir.lowering.lower import lower
    from quantir.model import Model, TensorInfo, from_onnx, load
    from quantir.op_converters.registry import load_plugin
    from quantir.quantizer.calibration import calibrate
    from quantir.quantizer.quantization import quantize
    from quantir.runtime.errors import (
        InputError,
        LimitError,
        ModelError,
        QuantirError,
        UnsupportedError,
    )
    from quantir.runtime.limits import Limits
    from quantir.session import InferenceSession
    from quantir.session.patching import patch_onnxruntime
    from quantir.tflite.export import export_tflite

__version__ = "0.1.0"

__all__ = [
    "InferenceSession",
    "InputError",
    "LimitError",
    "Limits",
    "Model",
    "ModelError",
    "QuantirError",
    "TensorInfo",
    "UnsupportedError",
    "backend",
    "calibrate",
    "check",
    "compare",
    "export",
    "export_tflite",
    "from_onnx",
    "ir",
    "load",
    "load_plugin",
    "lower",
    "patch_onnxruntime",
    "quantize",
]

# Imported on first use: onnx takes a second, which `quantir --help` should not wait for.
_LAZY = {
    "InferenceSession": "quantir.session",
    "InputError": "quantir.runtime.errors",
    "LimitError": "quantir.runtime.errors",
    "Limits": "quantir.runtime.limits",
    "Model": "quantir.model",
    "ModelError": "quantir.runtime.errors",
    "QuantirError": "quantir.runtime.errors",
    "TensorInfo": "quantir.model",
    "UnsupportedError": "quantir.runtime.errors",
    "calibrate": "quantir.quantizer.calibration",
    "check": "quantir.coverage.report",
    "compare": "quantir.comparison.compare",
    "export": "quantir.exporter.export",
    "export_tflite": "quantir.tflite.export",
    "from_onnx": "quantir.model",
    "load": "quantir.model",
    "load_plugin": "quantir.op_converters.registry",
    "lower": "quantir.lowering.lower",
    "patch_onnxruntime": "quantir.session.patching",
    "quantize": "quantir.quantizer.quantization",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"quantir.{name}"):
        importlib.import_module("quantir.model")  # so that `quantir.runtime.engine` is there too
        return importlib.import_module(f"quantir.{name}")
    raise AttributeError(f"module 'quantir' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
