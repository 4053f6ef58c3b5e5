"""Element types: numpy's own, and the narrow ones from ml_dtypes."""

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx

from quantir.runtime.errors import ModelError, UnsupportedError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT2: DType = np.dtype(ml_dtypes.uint2)
UINT4: DType = np.dtype(ml_dtypes.uint4)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
FLOAT8_E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

EIGHT_BIT = (INT8, UINT8)
SIXTEEN_BIT = (INT16, UINT16)
INDEX_TYPES = (INT32, INT64)
FLOAT_TYPES = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
"""The float types that arithmetic is done in. The narrower ones only store quantized codes."""


@cache
def from_onnx(code: int) -> DType:
    """The dtype of a `TensorProto.DataType` code."""
    if code == onnx.TensorProto.UNDEFINED or code not in onnx.TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type")
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    if dtype.kind in "Oc":
        name = onnx.TensorProto.DataType.Name(code).lower()
        advice = "; export the model without its tokenizer or text labels" * (name == "string")
        raise UnsupportedError(f"tensors of type {name} are not supported{advice}")
    return dtype


def to_onnx(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


@cache
def is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint"))


@cache
def is_float(dtype: DType) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


@cache
def bit_width(dtype: DType) -> int:
    """Bits that an element takes in an ONNX file. In a numpy array it takes at least a byte."""
    if dtype == BOOL:
        return 8
    return int(ml_dtypes.iinfo(dtype).bits if is_integer(dtype) else ml_dtypes.finfo(dtype).bits)


@cache
def integer_range(dtype: DType) -> tuple[int, int]:
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def value_range(dtype: DType) -> tuple[float, float]:
    """The values below and above all others: the identities of max and min."""
    if dtype == BOOL:
        return False, True
    return integer_range(dtype) if is_integer(dtype) else (-np.inf, np.inf)


def working_type(dtype: DType) -> DType:
    """The float type that `widened` gives."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def widened(x: Array) -> Array:
    """`x` in float32 if it is a narrower float, so that sums and functions round only once."""
    return x.astype(FLOAT32) if x.itemsize < 4 and is_float(x.dtype) else x
