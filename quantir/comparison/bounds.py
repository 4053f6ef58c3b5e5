"""How far a correct result may be from the baseline, and where onnxruntime is no judge.

The facts behind these rules are in docs/arithmetic.md.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from quantir.comparison.differences import Difference
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    UINT8,
    Array,
    DType,
    integer_range,
    is_float,
    is_integer,
)
from quantir.runtime.ir.graph import Graph

ROUNDING = (p.QUANTIZE, p.DYNAMIC_QUANTIZE, p.ROUND_BLOCKS)
"""The primitives that can turn a difference in a float's last bit into a whole step."""
_FLOAT_ERROR = 1e-4  # far above another order of summing in float32, and below any real fault
_SUMS = ("GlobalAveragePool", "ReduceMean", "ReduceSum")


@dataclass(frozen=True)
class Bound:
    steps: float = 0
    relative: float = _FLOAT_ERROR
    absolute: float = 0
    """Floats that are this close pass whatever their relative error."""
    reason: str = ""
    only: str | None = None
    """The one output that the bound applies to, if not all."""

    def admits(self, difference: Difference, dtype: DType) -> bool:
        if self.only not in (None, difference.tensor):
            return False
        if difference.conflict:
            return math.isinf(self.steps)
        if difference.steps is not None:
            return difference.steps <= self.steps
        relative = self.relative
        if dtype in (FLOAT16, BFLOAT16):  # each side rounds its result, and perhaps an operand
            relative = max(relative, 2 * float(ml_dtypes.finfo(dtype).eps))
        return difference.relative <= relative or difference.largest <= self.absolute


FUSED_GROUP = Bound(steps=1, reason="a QDQ group computed in integers may move by one step")
ROUNDED_FLOATS = Bound(steps=1, reason="it rounds floats whose last bits may differ")


@dataclass(frozen=True)
class NodeData:
    """A node with the arrays that it was given and gave."""

    node: onnx.NodeProto
    inputs: Sequence[Array | None]
    output: Array

    def input(self, position: int) -> Array | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def real(self, position: int) -> Array:
        array = self.input(position)
        return np.zeros(()) if array is None else array.astype(FLOAT64)

    def attribute(self, name: str, default: Any) -> Any:
        found = (onnx.helper.get_attribute_value(a) for a in self.node.attribute if a.name == name)
        return next(found, default)


def bound_of(data: NodeData) -> Bound:
    """Identical integers and nearly identical floats, unless the operator leaves more room."""
    op_type = data.node.op_type
    if op_type == "QLinearReduceMean":
        return Bound(steps=1, reason="the order of its float sum is unspecified")
    if op_type == "DynamicQuantizeLSTM":
        return Bound(
            relative=1e-2, reason="a last bit of the state can flip a code, which persists"
        )
    if op_type == "SoftmaxCrossEntropyLoss" and data.output.dtype in (FLOAT32, FLOAT64):
        absolute = float(np.finfo(data.output.dtype).eps) * data.real(1).size
        return Bound(absolute=absolute, reason="a probability next to 1 may round to 1")
    if op_type in _SUMS and data.output.dtype == FLOAT32 and data.output.size:
        terms = np.abs(data.real(0))
        count = terms.size / data.output.size if op_type == "ReduceSum" else 1
        typical = float(terms.mean()) * count if terms.size else 0.0
        absolute = 4 * float(np.finfo(FLOAT32).eps) * typical if math.isfinite(typical) else 0
        return Bound(absolute=absolute, reason="a sum that cancels keeps its terms' rounding error")
    return Bound()


def doubts_from_graph(graph: Graph) -> Iterator[tuple[str, Bound]]:
    """The nodes, by first output, whose results two correct runtimes need not share."""
    for op in graph.ops:
        if op.origin is None:
            continue
        nested = {inner.primitive for body in op.subgraphs().values() for inner in body.walk()}
        if not all(primitive.deterministic for primitive in (op.primitive, *nested)):
            yield op.origin.output, any_difference("its result is random")
        elif op.origin.op_type in ("If", "Loop", "Scan") and not nested.isdisjoint(ROUNDING):
            reason = "it quantizes inside a subgraph, where one flipped code spreads"
            yield op.origin.output, any_difference(reason)


def doubt_about_onnxruntime(data: NodeData) -> Bound | None:
    """A wider bound, within which a difference may be onnxruntime's own doing."""
    rule = _DOUBTS.get(data.node.op_type)
    with np.errstate(all="ignore"):
        return rule(data) if rule else None


def any_difference(reason: str) -> Bound:
    return Bound(math.inf, math.inf, reason=reason)


def _wrong_if(condition: object, case: str) -> Bound | None:
    return any_difference(f"onnxruntime is known to be wrong {case}") if condition else None


def _add(data: NodeData) -> Bound | None:
    reach = 255 * np.max((data.real(1) + data.real(4)) / data.real(6))
    return _wrong_if(reach >= 2**31, "where the sum reaches 2^31 steps") or Bound(
        steps=1, reason="onnxruntime rounds this operator differently on different processors"
    )


def _mul(data: NodeData) -> Bound | None:
    reach = 255**2 * np.max(data.real(1) * data.real(4) / data.real(6))
    return _wrong_if(reach >= 2**31, "where the product reaches 2^31 steps")


def _low_bit_product(data: NodeData) -> Bound | None:
    zero_points = data.input(3)
    packed = zero_points is not None and zero_points.dtype == UINT8
    if data.input(4) is not None:
        return _wrong_if(packed or data.attribute("bits", 4) == 2, "for this use of g_idx")
    if data.attribute("accuracy_level", 0) == 4:  # rounding to 8 bits costs about 0.7%
        reason = "whether onnxruntime rounds the input to 8 bits depends on the processor"
        return Bound(relative=2e-2, reason=reason)
    return None


def _quantize(data: NodeData) -> Bound | None:
    if not is_float(data.output.dtype):
        return None
    return _wrong_if(data.real(2).any(), "for a float zero point") or _wrong_if(
        not data.attribute("saturate", 1), "near the largest float8 with saturate=0"
    )


def _dynamic_range(data: NodeData) -> Bound | None:
    reason = "the input holds NaN, and onnxruntime's range depends on where it sits"
    return any_difference(reason) if np.isnan(data.real(0)).any() else None


def _attention(data: NodeData) -> Bound | None:
    reason = "onnxruntime masks these scores with a finite number, and ONNX with minus infinity"
    scores = "".join(data.node.output[3:4])
    return replace(any_difference(reason), only=scores) if scores else None


def _pool(data: NodeData) -> Bound | None:
    dilated = max(data.attribute("dilations", None) or [1]) > 1
    overhangs = data.attribute("ceil_mode", 0) and data.attribute("count_include_pad", 0)
    same = data.attribute("auto_pad", b"").startswith(b"SAME")
    return _wrong_if(dilated and (overhangs or same), "for dilated windows with this padding")


def _cast(data: NodeData) -> Bound | None:
    source = data.input(0)
    if source is not None and is_float(source.dtype) and is_integer(data.output.dtype):
        low, high = integer_range(data.output.dtype)
        if not np.all((data.real(0) > low - 1) & (data.real(0) < high + 1)):
            return any_difference("ONNX does not define a cast of floats that do not fit")
    return None


_DOUBTS: dict[str, Callable[[NodeData], Bound | None]] = {
    "Attention": _attention,
    "AveragePool": _pool,
    "Cast": _cast,
    "CastLike": _cast,
    "DynamicQuantizeLinear": _dynamic_range,
    "DynamicQuantizeMatMul": _dynamic_range,
    "MatMulBnb4": lambda data: _wrong_if(not data.attribute("transB", 1), "for transB=0"),
    "MatMulInteger": lambda data: _wrong_if(not data.real(0).size, "for an empty inner axis"),
    "MatMulIntegerToFloat": lambda data: _wrong_if(
        data.real(2).ndim > 1 and data.real(2).size > 1 and data.real(6).any(),
        "for a bias with per-row scales",
    ),
    "MatMulNBits": _low_bit_product,
    "QAttention": lambda data: _wrong_if(data.attribute("do_rotary", 0), "for do_rotary=1"),
    "QLinearAdd": _add,
    "QLinearMul": _mul,
    "QuantizeLinear": _quantize,
}
