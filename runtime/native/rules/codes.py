"""Steps from codes straight to codes."""

from collections.abc import Sequence

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.budget import may_prepare
from quantir.runtime.ir.dtypes import EIGHT_BIT, Array
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import Match, constant, rule
from quantir.runtime.native.calls import Calls, native_step
from quantir.runtime.native.library import Library
from quantir.runtime.native.programs import Chain, Program
from quantir.runtime.native.translation import quantized_sum
from quantir.runtime.native.views import View
from quantir.runtime.passes.tables import QUANTIZED_FUNCTION, function_table
from quantir.runtime.plan.steps import Step
from quantir.runtime.primitives.quantized.qlinear import swaps_addends


@rule(p.QUANTIZED_ADD("a", constant(), constant(), "b", *[constant()] * 4))
def quantized_add(library: Library, match: Match) -> Step:
    """For one whose order of addends only a run can tell. Any other is part of a chain."""
    op = match.root

    def describe(calls: Calls, a: View, b: View) -> View:
        program = Program()
        addends = {name: program.input(op[name].dtype) for name in "ab"}
        total = quantized_sum(program, op, addends, swaps_addends(a.shape, b.shape))
        return Chain(program, total, op.output.dtype)(calls, a, b)

    return native_step(library, "quantized_add", (op,), (op["a"], op["b"]), describe)


@rule(QUANTIZED_FUNCTION)
def table_of_function(library: Library, match: Match) -> Step | None:
    if match.root.output.dtype not in EIGHT_BIT or (found := function_table(match)) is None:
        return None
    return _look_up(library, *found)


@rule(p.TABLE("x", constant("entries")))
def table(library: Library, match: Match) -> Step | None:
    x, entries = match["x"], np.asarray(match["entries"].constant)
    if entries.itemsize != x.dtype.itemsize or not may_prepare(256**entries.itemsize):
        return None
    every = np.arange(256**entries.itemsize, dtype=f"u{entries.itemsize}").view(x.dtype)
    return _look_up(library, match.ops, x, p.TABLE.compute(every, entries))


def _look_up(library: Library, ops: Sequence[Op], codes: Value, entries: Array) -> Step:
    stored = Value.of(entries).constant

    def describe(calls: Calls, x: View) -> View:
        vector, filled, y = calls.mapped(x, entries.dtype)
        calls("look_up", stored, vector, filled)
        return y

    return native_step(library, "look_up", ops, (codes,), describe)
