"""The types of sequences and optionals.

To passes, plans and control flow, such a container is a scalar like any other. Its dtype is a
record that names the kind and the elements' dtype, and that holds one Python object.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache

import numpy as np
import onnx
from onnx import helper

from quantir.runtime.errors import ModelError
from quantir.runtime.ir.dtypes import DType, to_onnx
from quantir.runtime.ir.types import Shape, TensorType, either_shape, unknown_shape


class Kind(StrEnum):
    """As ONNX spells them in a type."""

    SEQUENCE = "seq"
    OPTIONAL = "optional"


@cache
def container_dtype(kind: Kind, element: DType) -> DType:
    if kind_of(element) in (kind, Kind.OPTIONAL):
        raise ModelError(f"{kind}({type_name(element)}) is not a valid type")
    return np.dtype([(kind.value, object), ("element", element, (0,))])


def kind_of(dtype: DType) -> Kind | None:
    """None for the dtype of a tensor."""
    return Kind(dtype.names[0]) if dtype.names else None


def element_dtype(dtype: DType) -> DType:
    return dtype["element"].base


def type_name(dtype: DType) -> str:
    """As in ONNX's schemas: "seq(tensor(float))"."""
    if kind := kind_of(dtype):
        return f"{kind}({type_name(element_dtype(dtype))})"
    return f"tensor({onnx.TensorProto.DataType.Name(to_onnx(dtype)).lower()})"


@dataclass(frozen=True, slots=True)
class ContainerType(TensorType):
    """Adds what is known of the elements. Type rules must also do with the dtype alone."""

    element: TensorType
    """What holds for every element. It has no symbols, since a loop makes each many times."""
    empty: bool = False
    """Whether there never is an element."""
    declared: Shape | None = field(default=None, compare=False)
    """For a model's input: the shape that the file gives its tensors."""

    def __str__(self) -> str:
        return f"{kind_of(self.dtype)}({self.element})"


def container_of(kind: Kind, element: TensorType, *, empty: bool = False) -> ContainerType:
    if not kind_of(element.dtype):
        sizes = element.shape and tuple(d if isinstance(d, int) else None for d in element.shape)
        element = TensorType(element.dtype, sizes)
    return ContainerType(container_dtype(kind, element.dtype), (), element, empty)


def any_of(dtype: DType) -> TensorType:
    """The type that tells no more than its dtype."""
    kind = kind_of(dtype)
    return container_of(kind, any_of(element_dtype(dtype))) if kind else TensorType(dtype, None)


def element_of(container: TensorType) -> TensorType:
    if isinstance(container, ContainerType):
        return container.element
    return any_of(element_dtype(container.dtype))


def is_empty(container: TensorType) -> bool:
    return isinstance(container, ContainerType) and container.empty


def layers(whole: TensorType) -> tuple[tuple[Kind, ...], TensorType]:
    """The containers from the outside in, and the tensors in them, as declared if they are."""
    kinds, tensor = [], whole
    while kind := kind_of(tensor.dtype):
        kinds.append(kind)
        tensor = element_of(tensor)
    if isinstance(whole, ContainerType) and whole.declared is not None:
        tensor = TensorType(tensor.dtype, whole.declared)
    return tuple(kinds), tensor


def without_sizes(known: TensorType) -> TensorType:
    """The type with only the rank of its tensors."""
    if kind := kind_of(known.dtype):
        return container_of(kind, without_sizes(element_of(known)), empty=is_empty(known))
    return TensorType(known.dtype, known.shape and unknown_shape(len(known.shape)))


def either_type(first: TensorType, second: TensorType) -> TensorType:
    """What is known of a value that has one of two types."""
    kind = kind_of(first.dtype)
    if first.dtype != second.dtype:
        names = (t if kind or kind_of(second.dtype) else t.dtype for t in (first, second))
        raise ModelError(f"operand types differ: {' and '.join(map(str, names))}")
    if kind is None:
        return TensorType(first.dtype, either_shape(first.shape, second.shape))
    filled = [each for each in (first, second) if not is_empty(each)]
    if not filled:
        return first
    return container_of(kind, either_type(element_of(filled[0]), element_of(filled[-1])))


def type_proto(known: TensorType) -> onnx.TypeProto:
    kinds, tensor = layers(known)
    proto = helper.make_tensor_type_proto(to_onnx(tensor.dtype), tensor.shape)
    for kind in reversed(kinds):
        if kind is Kind.SEQUENCE:
            proto = helper.make_sequence_type_proto(proto)
        else:
            proto = helper.make_optional_type_proto(proto)
    return proto
