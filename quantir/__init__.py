"""quantir imports quantized ONNX models into a small typed tensor IR and runs them exactly."""

import importlib
from typing import Any

from quantir.model import Model, TensorInfo, from_onnx, load
from quantir.runtime.errors import (
    InputError,
    LimitError,
    ModelError,
    QuantirError,
    UnsupportedError,
)
from quantir.runtime.limits import Limits

__version__ = "0.1.0"

__all__ = [
    "InputError",
    "LimitError",
    "Limits",
    "Model",
    "ModelError",
    "QuantirError",
    "TensorInfo",
    "UnsupportedError",
    "from_onnx",
    "load",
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
    if name == "backend":
        return importlib.import_module("quantir.backend")
    if name not in _LAZY:
        raise AttributeError(f"module 'quantir' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY[name]), name)
