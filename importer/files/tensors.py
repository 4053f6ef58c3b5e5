"""Stored tensors as IR values. External data is memory-mapped, and narrow types stay packed."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from quantir.importer.files.detaching import DETACHED
from quantir.importer.files.external_data import data_path
from quantir.runtime import primitives as p
from quantir.runtime.errors import DATA_ERRORS, ModelError, UnsupportedError
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import BOOL, EIGHT_BIT, FLOAT32, INDEX_TYPES, UINT8, Array
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import MAX_RANK
from quantir.runtime.mapping import mapped
from quantir.runtime.primitives.casting import packed_bytes, unpack

_UNPACKED_ELEMENTS = 64  # so few are a zero point or the like, which passes must be able to read
_STORED_AS_NUMBERS = (FLOAT32, *EIGHT_BIT, *INDEX_TYPES)  # the typed fields hold others' bits


class TensorReader:
    def __init__(self, model_path: Path | None, detached: Sequence[Array] = ()) -> None:
        self._detached = detached
        self._model_path = model_path
        self._files: dict[str, Array] = {}

    def value(self, b: Builder, tensor: onnx.TensorProto) -> Value:
        dtype, shape = dtypes.from_onnx(tensor.data_type), tuple(tensor.dims)
        bits = dtypes.bit_width(dtype)
        if bits >= 8 or (count := math.prod(shape)) <= _UNPACKED_ELEMENTS:
            return Value.of(self.array(tensor))
        data = self.stored_bytes(tensor)
        if shape[-1] * bits % 8 == 0:  # whole bytes per row, so that rows can be read alone
            rows = Value.of(data.reshape(*shape[:-1], -1))
            return b.emit(p.UNPACK, rows, dtype=dtype, count=shape[-1])
        return b.reshape(b.emit(p.UNPACK, Value.of(data), dtype=dtype, count=count), shape)

    def array(self, tensor: onnx.TensorProto) -> Array:
        """The elements, a byte or more each."""
        dtype, shape = dtypes.from_onnx(tensor.data_type), tuple(tensor.dims)
        data = self.stored_bytes(tensor)
        if dtypes.bit_width(dtype) < 8:
            return unpack(data, dtype=dtype, count=math.prod(shape)).reshape(shape)
        array = data != 0 if dtype == BOOL else np.require(data.view(dtype), requirements="A")
        return array.reshape(shape)

    def stored_bytes(self, tensor: onnx.TensorProto) -> Array:
        """The tensor's data as `raw_data` would hold it, wherever it is stored."""
        dtype, shape = dtypes.from_onnx(tensor.data_type), list(tensor.dims)
        spanned = math.prod(filter(None, shape)) * dtype.itemsize  # numpy limits empty arrays too
        if min(shape, default=0) < 0 or len(shape) > MAX_RANK or spanned > sys.maxsize:
            raise ModelError(f"{shape} is not a valid shape")
        if tensor.HasField("segment"):
            raise UnsupportedError("tensors stored in segments are not supported")
        size = packed_bytes(math.prod(shape), dtype)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external(tensor, size)
        elif numbers := [entry.value for entry in tensor.external_data if entry.key == DETACHED]:
            data = self._detached[int(numbers[-1])]
        else:
            data = np.frombuffer(tensor.raw_data or _typed_fields_as_raw(tensor), UINT8)
        if data.size != size:
            raise ModelError(f"{dtype}{shape} needs {size} bytes, but the data has {data.size}")
        return data

    def _external(self, tensor: onnx.TensorProto, size: int) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if self._model_path is None:
            raise ModelError(
                f"its data is in '{location}': load the model by its path to find that"
            )
        try:
            offset = int(entries.get("offset") or 0)
            length = int(entries.get("length") or 0) or size  # to onnxruntime, 0 is unspecified
        except ValueError as error:
            raise ModelError(f"its place in external data '{location}' is not a number") from error
        if location not in self._files:
            self._files[location] = _mapped(data_path(self._model_path, location))
        data = self._files[location]
        if min(offset, length) < 0 or offset + length > data.size:
            raise ModelError(
                f"external data '{location}' is too short: it has {data.size} bytes,"
                f" and bytes {offset} to {offset + length} are needed"
            )
        return data[offset : offset + length]


def _mapped(path: Path) -> Array:
    try:
        return mapped(path)
    except OSError as error:
        raise ModelError(f"cannot read external data '{path}': {error.strerror}") from error


def _typed_fields_as_raw(tensor: onnx.TensorProto) -> bytes:
    numbers = getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))
    if not numbers:
        return b""
    try:
        if (dtype := dtypes.from_onnx(tensor.data_type)) in _STORED_AS_NUMBERS:
            return np.array(numbers[:]).astype(dtype).tobytes()
        return onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)).raw_data
    except DATA_ERRORS as error:
        raise ModelError(f"the data does not fill shape {list(tensor.dims)}: {error}") from error
