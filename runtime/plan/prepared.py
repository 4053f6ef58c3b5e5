"""numpy steps that do once, at load, whatever depends only on constants."""

from functools import partial

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.budget import may_prepare
from quantir.runtime.ir.dtypes import UINT8, UINT16, Array
from quantir.runtime.ir.evaluation import run_ops
from quantir.runtime.ir.patterns import Match, constant, operation, rule, scalar
from quantir.runtime.passes.tables import QUANTIZED_FUNCTION, all_codes, function_table
from quantir.runtime.plan.steps import Step
from quantir.runtime.plan.views import views
from quantir.runtime.primitives.quantized.integer import ExactFilters, ExactMatrix
from quantir.runtime.primitives.quantized.qlinear import swaps_addends
from quantir.runtime.primitives.randomness import Streams

_TABLE_OF_SUMS_BYTES = 1 << 16


@rule(operation([p.MATMUL_INTEGER, p.CONV_INTEGER], w=constant(), w_zero_point=constant()))
def prepared_weights(match: Match) -> Step | None:
    """An integer product whose weights are already floats, with their exactness bound known."""
    op = match.root
    codes, zero_point = (np.asarray(op[name].constant) for name in ("w", "w_zero_point"))
    if op.attributes.get("channels_last") or not may_prepare(4 * codes.nbytes):
        return None
    weights = (
        ExactFilters(
            codes, zero_point, op.attributes["window"], op.attributes["group"], op["x"].dtype
        )
        if op.primitive is p.CONV_INTEGER
        else ExactMatrix(codes, zero_point, op["x"].dtype)
    )
    inputs = tuple(value for name, value in op.operands.items() if not name.startswith("w"))
    return Step(op.primitive.name, (op,), inputs, weights.product)


def look_up(table: Array, indices: Array) -> Array:
    """`table[indices]`, laid out in memory like `indices`."""
    order = np.argsort([-abs(stride) for stride in indices.strides], stable=True)
    found = np.asarray(table.take(indices.transpose(order)))
    return found.transpose(np.argsort(order))


@rule(p.QUANTIZED_ADD("a", scalar(), scalar(), "b", *[scalar()] * 4))
def table_of_sums(match: Match) -> Step | None:
    """A quantized sum with fixed parameters has only 65,536 cases."""
    op, a, b = match.root, match["a"], match["b"]
    if a is b or not may_prepare(_TABLE_OF_SUMS_BYTES):
        return None
    pairs = np.broadcast_arrays(all_codes(a.dtype)[:, None], all_codes(b.dtype))
    table = run_ops([op], {a: pairs[0], b: pairs[1]}).ravel()

    def add(first: Array, second: Array) -> Array:
        if swaps_addends(first.shape, second.shape):
            return NotImplemented  # type: ignore[no-any-return]
        high = np.left_shift(first.view(UINT8), 8, dtype=UINT16)
        return look_up(table, np.asarray(high + second.view(UINT8)))

    return Step("table_of_sums", (op,), (a, b), add)


@rule(QUANTIZED_FUNCTION)
def table_of_function(match: Match) -> Step | None:
    if (found := function_table(match)) is None:
        return None
    ops, codes, table = found
    return Step("table_of_function", ops, (codes,), lambda x: look_up(table, x.view(UINT8)))


@rule(p.RANDOM())
def next_draw(streams: Streams, match: Match) -> Step:
    op = match.root
    draw = partial(op.primitive.compute, **op.attributes, stream=streams.of(op))
    return Step("random", (op,), op.inputs, draw)


NUMPY_RULES = (views, prepared_weights, table_of_sums, table_of_function)
