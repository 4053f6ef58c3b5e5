"""What the page says about each value: its type, names, scale and zero point."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import BOOL, FLOAT_TYPES, INT64, Array, is_integer
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.printer import Labels, format_number
from quantir.runtime.ir.uses import Uses
from quantir.runtime.passes.qdq.quantized import Quantized, quantized

_LISTED, _LISTED_PER_AXIS = 16, 4096


@dataclass
class Tensor:
    index: int
    label: str
    type: str
    names: list[str]
    """In the ONNX file."""
    scale: str = ""
    zero_point: str = ""
    layout: str = ""
    """How the scale and zero point lie along the axes, unless they are per-tensor."""
    elements: str = ""
    """The first, of a constant that is too large to be its own label."""
    scales: str = ""
    zero_points: str = ""
    """Like `elements`, if they are constant and not all the same."""


def is_parameter(operand: str) -> bool:
    return operand.endswith(("_scale", "_zero_point"))


def _parameters(op: Op, uses: Uses) -> Iterator[Value]:
    """Its scales and zero points, or what lowering has made of them."""
    for name, value in op.operands.items():
        if is_parameter(name) or name.endswith(("multiplier", "shift")):
            yield value
    if op.primitive is p.MUL:  # dynamic quantization multiplies them by the input's, or the sums
        for value, other in (op.inputs, op.inputs[::-1]):
            maker = uses.producers.get(other)
            sums = maker and maker.primitive is p.CAST and is_integer(maker.inputs[0].dtype)
            if sums or other.shape == ():
                yield value


class Tensors:
    """One record for each label, so a nested graph shares what it knows with the outer one."""

    def __init__(self, labels: Labels) -> None:
        self.records: dict[str | Value, Tensor] = {}
        self._add(labels)

    def of(self, value: Value, labels: Labels) -> Tensor:
        label = labels[value]
        key = label if label in labels.tensors else value
        if key not in self.records:
            names = labels.onnx_names(value)
            self.records[key] = Tensor(len(self.records), label, str(value.type), names)
        return self.records[key]

    def _add(self, labels: Labels) -> None:
        graph, uses = labels.graph, Uses(labels.graph)
        parameters = {value for op in graph.ops for value in _parameters(op, uses)}
        touched = (value for op in graph.ops for value in (*op.inputs, *op.outputs))
        for value in dict.fromkeys([*graph.inputs, *touched, *graph.outputs]):
            tensor = self.of(value, labels)
            if value.constant is not None and tensor.label in labels.tensors:
                tensor.elements = _first(value.constant, value in parameters)
            may_be_codes = value.dtype not in (*FLOAT_TYPES, INT64, BOOL)
            if may_be_codes and not tensor.scale and (found := _quantized(value, uses)):
                tensor.scale = _summary(found.scale, labels)
                tensor.zero_point = _summary(found.zero_point, labels)
                tensor.scales, tensor.zero_points = map(_varied, (found.scale, found.zero_point))
                tensor.layout = ", ".join(_layout(found))
        for bodies in labels.nested.values():
            for body in bodies.values():
                self._add(body)


def _quantized(codes: Value, uses: Uses) -> Quantized | None:
    """`quantized` knows no more channels than a builder folds, so wider weights are looked up."""
    if found := quantized(codes, uses):
        return found
    for op in uses.readers(codes):
        if op.primitive not in (p.CONV_INTEGER, p.MATMUL_INTEGER) or op["w"] is not codes:
            continue
        if not codes.shape:
            break
        axis = -codes.rank if op.primitive is p.CONV_INTEGER else -1
        for reader in uses.readers(op.output):
            scale = reader.operands.get("w_scale") if reader.primitive is p.REQUANTIZE else None
            if scale and scale.constant is not None and scale.constant.size == codes.shape[axis]:
                return Quantized(codes, scale, op["w_zero_point"], ((axis, 1),))
    return None


def _first(array: Array, is_scale: bool) -> str:
    limit = _LISTED_PER_AXIS if is_scale and array.size in array.shape else _LISTED
    rest = [f"… {array.size - limit} more"] * (array.size > limit)
    return ", ".join([*map(format_number, array.flat[:limit]), *rest])


def _varied(parameter: Value) -> str:
    array = parameter.constant
    if array is None or not array.size or (array == array.flat[0]).all():
        return ""
    return _first(array, is_scale=True)


def _summary(parameter: Value, labels: Labels) -> str:
    """Its one number, its range, or the label of what computes it."""
    array = parameter.constant
    if array is None:
        return labels[parameter]
    if not array.size:
        return "none"
    numbers = array.astype(np.float64)
    ends = array.flat[numbers.argmin()], array.flat[numbers.argmax()]
    return " … ".join(dict.fromkeys(map(format_number, ends)))


def _layout(found: Quantized) -> Iterator[str]:
    for axis, size in found.blocks:
        yield f"axis {axis}" + {0: " in equal blocks", 1: ""}.get(size, f" in blocks of {size}")
