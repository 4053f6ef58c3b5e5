"""quantir imports quantized ONNX models into a small typed tensor IR and runs them exactly."""

import importlib
from typing import TYPE_CHECKING, Any

from quantir.model import Model, TensorInfo, from_onnx, load
from quantir.op_converters.registry import load_plugin
from quantir.runtime.errors import (
    InputError,
    LimitError,
    ModelError,
    QuantirError,
    UnsupportedError,
)
from quantir.runtime.limits import Limits

if TYPE_CHECKING:
    from quantir import backend, ir
    from quantir.comparison.compare import compare
    from quantir.coverage.report import check
    from quantir.exporter.export import export
    from quantir.quantizer.calibration import calibrate
    from quantir.quantizer.quantization import quantize
    from quantir.session import InferenceSession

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
    "from_onnx",
    "ir",
    "load",
    "load_plugin",
    "quantize",
]

# Imported on first use, so that loading and running a model does not pay for them.
_LAZY = {
    "InferenceSession": "quantir.session",
    "calibrate": "quantir.quantizer.calibration",
    "check": "quantir.coverage.report",
    "compare": "quantir.comparison.compare",
    "export": "quantir.exporter.export",
    "quantize": "quantir.quantizer.quantization",
}


def __getattr__(name: str) -> Any:
    if name in ("backend", "ir", "quantizer"):
        return importlib.import_module(f"quantir.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'quantir' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
