"""Stored tensors as IR values. External data is memory-mapped, and narrow types stay packed."""

import math
import mmap
import os
from collections.abc import Sequence
from pathlib import Path, PurePath

import numpy as np
import onnx

from quantir.importer.detaching import DETACHED
from quantir.runtime import primitives as p
from quantir.runtime.errors import DATA_ERRORS, ModelError, UnsupportedError
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import BOOL, EIGHT_BIT, FLOAT32, INDEX_TYPES, UINT8, Array
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import MAX_RANK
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
        data, count = self.stored_bytes(tensor), math.prod(shape)
        bits = dtypes.bit_width(dtype)
        if bits >= 8:
            array = data != 0 if dtype == BOOL else np.require(data.view(dtype), requirements="A")
            return Value.of(array.reshape(shape))
        if count <= _UNPACKED_ELEMENTS:
            return Value.of(unpack(data, dtype=dtype, count=count).reshape(shape))
        if shape[-1] * bits % 8 == 0:  # whole bytes per row, so that rows can be read alone
            rows = Value.of(data.reshape(*shape[:-1], -1))
            return b.emit(p.UNPACK, rows, dtype=dtype, count=shape[-1])
        return b.reshape(b.emit(p.UNPACK, Value.of(data), dtype=dtype, count=count), shape)

    def stored_bytes(self, tensor: onnx.TensorProto) -> Array:
        """The tensor's data as `raw_data` would hold it, wherever it is stored."""
        dtype, shape = dtypes.from_onnx(tensor.data_type), list(tensor.dims)
        if min(shape, default=0) < 0 or len(shape) > MAX_RANK:
            raise ModelError(f"{shape} is not a valid shape")
        if tensor.HasField("segment"):
            raise UnsupportedError("tensors stored in segments are not supported")
        size = packed_bytes(math.prod(shape), dtype)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external(tensor, size)
        elif self._detached and (entries := tensor.external_data) and entries[-1].key == DETACHED:
            data = self._detached[int(entries[-1].value)]
        else:
            data = np.frombuffer(tensor.raw_data or _typed_fields_as_raw(tensor), UINT8)
        if data.size != size:
            raise ModelError(f"{dtype}{shape} needs {size} bytes, but the data has {data.size}")
        return data

    def _external(self, tensor: onnx.TensorProto, size: int) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        try:
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
        except ValueError as error:
            raise ModelError(f"its place in external data '{location}' is not a number") from error
        if location not in self._files:
            self._files[location] = _mapped(self._data_path(location))
        data = self._files[location]
        if min(offset, length) < 0 or offset + length > data.size:
            raise ModelError(
                f"external data '{location}' is too short: it has {data.size} bytes,"
                f" and bytes {offset} to {offset + length} are needed"
            )
        return data[offset : offset + length]

    def _data_path(self, location: str) -> Path:
        if self._model_path is None:
            raise ModelError(
                f"its data is in '{location}': load the model by its path to find that"
            )
        if not isinstance(location, str) or "\0" in location:
            raise ModelError(f"external data {location!r} is not a valid path")
        path = self._model_path.parent / location
        # In a Hugging Face cache the model and its data are both links into one folder of blobs.
        homes = (self._model_path.parent.resolve(), self._model_path.resolve().parent)
        target = Path(os.path.realpath(path))
        if PurePath(location).is_absolute() or not any(map(target.is_relative_to, homes)):
            raise ModelError(f"external data '{location}' is outside the model's folder")
        if not os.path.isfile(target):
            raise ModelError(f"external data '{path}' is missing")
        return target


def _mapped(path: Path) -> Array:
    try:
        if path.stat().st_size == 0:  # which cannot be mapped
            return np.empty(0, UINT8)
        with path.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), UINT8)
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
