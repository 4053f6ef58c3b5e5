"""Computes float16 and bfloat16 arithmetic in float32, without rounding between operations.

Casts and results still round, and so do the operands of whatever is not listed here. The weights
stay narrow in memory: the product kernel widens them as it goes.
"""

from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.patterns import Match, operation, rule
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.rewriting import rewrite

HALVES = FLOAT16, BFLOAT16
_SMOOTH = p.NORMALIZE, p.SOFTMAX, p.ROTARY, p.REDUCE, p.AVERAGE_POOL, p.MAX_POOL, p.RESIZE, p.COL2IM
_JUMPS = p.FLOOR, p.CEIL, p.ROUND, p.SIGN, p.MOD, p.FMOD  # a last bit could move them a whole step
_WIDENED_AT_LOAD = 1 << 14  # elements: biases and gains, but no weights


def _is_arithmetic(op: Op) -> bool:
    traits = op.primitive.traits
    smooth = traits & (Trait.ELEMENTWISE | Trait.PRODUCT) and op.primitive not in _JUMPS
    return op.primitive in _SMOOTH or bool(smooth and Trait.CONVERTS not in traits)


def widen_halves(graph: Graph) -> Graph:
    """A graph without products has little to gain, so there each operation still rounds."""
    ops = list(graph.walk())
    has_products = any(Trait.PRODUCT in op.primitive.traits for op in ops)
    if not (has_products and any(op.output.dtype in HALVES for op in ops)):
        return graph
    unrounded: dict[Value, Value] = {}
    widened: dict[Value, Value] = {}
    of_weights: set[Value] = set()
    results = {*graph.outputs}

    def wide(b: Builder, value: Value) -> Value:
        if value.dtype not in HALVES:
            return value
        if value.constant is not None and value.constant.size <= _WIDENED_AT_LOAD:
            return b.constant(value.constant, FLOAT32)
        if value.constant is not None or value in of_weights:  # each product absorbs its own cast
            return b.cast(value, FLOAT32)
        if value not in unrounded and value not in widened:
            widened[value] = b.cast(value, FLOAT32)
        return unrounded.get(value) or widened[value]

    @rule(operation())
    def widen(b: Builder, match: Match) -> Value | None:
        op = match.root
        if all(value.constant is not None or value in of_weights for value in op.inputs):
            of_weights.update(op.outputs)  # their rounding is a part of their format
            return None
        follows = not unrounded.keys().isdisjoint(op.inputs)
        if follows and op.primitive is p.SHAPE:
            return b.shape(unrounded[op["x"]])
        if follows and op.primitive is p.CAST and op.output.dtype == FLOAT32:
            return unrounded[op["x"]]
        moves = follows and (Trait.SELECTS in op.primitive.traits or op.primitive is p.PAD)
        if op.output.dtype not in HALVES or len(op.outputs) > 1 or op.subgraphs():
            return None
        if not (
            moves
            or _is_arithmetic(op)
            or (op.primitive is p.CONCAT and unrounded.keys() >= {*op.inputs})
        ):
            return None
        result = b.emit(op.primitive, *(wide(b, value) for value in op.inputs), **op.attributes)
        rounded = b.cast(result, op.output.dtype)
        if op.output not in results:  # so that each tensor of a dump follows from the others
            unrounded[rounded] = result
        return rounded

    return rewrite(graph, [widen])
