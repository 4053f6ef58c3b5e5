"""Turns a program into the bytes of a .tflite file."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import flatbuffers
import numpy as np
import tflite

from quantir import LimitError
from quantir.tflite.instructions import FLOAT32, INT32, INT64, Array, Instruction, Quantization
from quantir.tflite.kernels import KERNELS
from quantir.tflite.tensors import Program, Tensor

_SCHEMA_VERSION = 3
_ALIGNMENT = 16  # of weights, which runtimes read in place
_LARGEST = 2**31 - 2**24  # a flatbuffer's offsets have 31 bits, and the tables need some room


class _Writer:
    """A flatbuffer is built from its leaves up, so each method gives an offset."""

    def __init__(self) -> None:
        self.builder = flatbuffers.Builder()
        self.buffers = [self.table("Buffer")]  # the first is empty, for computed tensors
        self._by_digest: dict[bytes, int] = {}

    def table(self, kind: str, **fields: Any) -> int:
        written = {name: self._field(value) for name, value in fields.items() if value is not None}
        getattr(tflite, f"{kind}Start")(self.builder)
        for name, value in written.items():
            getattr(tflite, f"{kind}Add{name}")(self.builder, value)
        return int(getattr(tflite, f"{kind}End")(self.builder))

    def _field(self, value: Any) -> Any:
        """A list holds the offsets of tables, and an array numbers."""
        if isinstance(value, str):
            return self.builder.CreateString(value)
        if isinstance(value, np.dtype):
            return getattr(tflite.TensorType, value.name.upper())
        if isinstance(value, np.ndarray):
            return self.builder.CreateNumpyVector(value)
        if isinstance(value, list):
            self.builder.StartVector(4, len(value), 4)
            for offset in reversed(value):
                self.builder.PrependUOffsetTRelative(offset)
            return self.builder.EndVector()
        return value

    def buffer(self, array: Array | None) -> int:
        if array is None:
            return 0
        data = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel().view(np.uint8)
        if (digest := hashlib.sha256(data.data).digest()) not in self._by_digest:
            if self.builder.Offset() + data.size > _LARGEST:
                raise LimitError("the weights take more than the 2 GB that a .tflite file holds")
            self.builder.Prep(_ALIGNMENT, data.size)
            self._by_digest[digest] = len(self.buffers)
            self.buffers.append(self.table("Buffer", Data=data))
        return self._by_digest[digest]

    def quantization(self, given: Quantization) -> int:
        return self.table(
            "QuantizationParameters",
            Scale=np.array(given.scales, FLOAT32),
            ZeroPoint=np.full(len(given.scales), given.zero_points or given.zero_point, INT64),
            QuantizedDimension=given.axis,
        )

    def tensor(self, tensor: Tensor, place: int) -> int:
        return self.table(
            "Tensor",
            Name=tensor.name or f"quantir/{place}",
            Type=tensor.type.dtype,
            Shape=np.array(tensor.type.shape, INT32),
            HasRank=True,
            Buffer=self.buffer(tensor.constant),
            Quantization=tensor.quantization and self.quantization(tensor.quantization),
        )

    def operator_code(self, operator: str, version: int) -> int:
        code = getattr(tflite.BuiltinOperator, operator)
        return self.table(
            "OperatorCode",
            BuiltinCode=code,
            DeprecatedBuiltinCode=min(code, 127),
            Version=version,
        )

    def options(self, instruction: Instruction) -> dict[str, int]:
        if not (kind := KERNELS[instruction.operator].options):
            return {}
        return {
            "BuiltinOptionsType": getattr(tflite.BuiltinOptions, kind),
            "BuiltinOptions": self.table(kind, **instruction.options),
        }

    def signature(self, places: Mapping[str, int]) -> list[int]:
        return [self.table("TensorMap", Name=name, TensorIndex=n) for name, n in places.items()]


def _places(places: Iterable[int]) -> Array:
    return np.fromiter(places, INT32)


def serialize(program: Program, name: str) -> bytes:
    w = _Writer()
    tensors = [w.tensor(tensor, place) for place, tensor in enumerate(program.tensors)]
    instructions = sorted((each.instruction for each in program.operators), key=lambda x: x.version)
    versions = {each.operator: each.version for each in instructions}  # the highest of each
    codes = list(versions)
    operators = [
        w.table(
            "Operator",
            OpcodeIndex=codes.index(each.instruction.operator),
            Inputs=_places(each.inputs),
            Outputs=_places([each.output]),
            **w.options(each.instruction),
        )
        for each in program.operators
    ]
    graph = w.table(
        "SubGraph",
        Name=name,
        Tensors=tensors,
        Operators=operators,
        Inputs=_places(program.inputs.values()),
        Outputs=_places(program.outputs.values()),
    )
    signature = w.table(
        "SignatureDef",
        SignatureKey="serving_default",
        Inputs=w.signature(program.inputs),
        Outputs=w.signature(program.outputs),
    )
    model = w.table(
        "Model",
        Version=_SCHEMA_VERSION,
        Description="quantir",
        OperatorCodes=list(map(w.operator_code, codes, versions.values())),
        Subgraphs=[graph],
        Buffers=w.buffers,
        SignatureDefs=[signature],
    )
    w.builder.Finish(model, file_identifier=b"TFL3")
    return bytes(w.builder.Output())
