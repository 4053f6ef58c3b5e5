"""Pooling steps. They use the product kernel, which combines a window's taps per channel."""

import math
from collections.abc import Callable

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32, INT8, SIXTEEN_BIT
from quantir.runtime.ir.graph import Op
from quantir.runtime.ir.patterns import Match, NoMatchError, operation, rule
from quantir.runtime.native.calls import Calls, Operand, native_step
from quantir.runtime.native.interface import (
    MAX_SPATIAL_AXES,
    Method,
    Opcode,
    Settings,
    Slot,
    in_order,
)
from quantir.runtime.native.library import Library
from quantir.runtime.native.programs import Chain, Program, cast
from quantir.runtime.native.rules.epilogues import requantization, requantization_table
from quantir.runtime.native.rules.product_steps import as_matrix, channels_last
from quantir.runtime.native.rules.reductions import mean_of_codes
from quantir.runtime.native.views import View
from quantir.runtime.plan.steps import Step
from quantir.runtime.primitives.images.pooling import window_counts

_Pool = Callable[[Calls, View], View]


def _pool(calls: Calls, method: Method, window: p.Window, x: View, *, is_result: bool) -> View:
    """The result has the type of `x`."""
    batch, channels, *sizes = x.shape
    settings = Settings(
        method, filters=channels, signed_input=x.dtype == INT8, result_size=x.dtype.itemsize
    )
    encoded, outputs = settings.encoded(window.within(sizes), tuple(sizes))
    new = calls.result if is_result else calls.empty
    y = new((batch, channels, *outputs), x.dtype, order := channels_last(x.ndim))
    given: dict[Slot, Operand] = {Slot.SETTINGS: encoded, Slot.INPUT: x}
    given[Slot.OUTPUT] = as_matrix(y, order)
    if x.dtype in EIGHT_BIT:
        unchanged = requantization(np.array(1), np.array(0), x.dtype)
        given[Slot.REQUANTIZATION] = requantization_table(unchanged)
    calls("product", *in_order(given, Slot))
    return y


def _max_pool(op: Op) -> _Pool | None:
    dtype, window = op.output.dtype, op.attributes["window"]
    if dtype in (FLOAT32, *EIGHT_BIT):
        return lambda calls, x: _pool(calls, Method.MAX_POOL, window, x, is_result=True)
    if dtype not in SIXTEEN_BIT:
        return None
    program = Program()
    narrow = Chain(program, program.saturate(program.input(FLOAT32), dtype), dtype)

    def in_floats(calls: Calls, x: View) -> View:
        real = cast(calls, x, FLOAT32)
        return narrow(calls, _pool(calls, Method.MAX_POOL, window, real, is_result=False))

    return in_floats


def _average_pool(op: Op) -> _Pool | None:
    window, count_pads = op.attributes["window"], op.attributes["count_pads"]
    program = Program()
    mean = program.emit(Opcode.DIV, program.input(FLOAT32), program.input(FLOAT32))
    divide = Chain(program, mean, FLOAT32)

    def average(calls: Calls, x: View) -> View:
        sums = _pool(calls, Method.SUM_POOL, window, x, is_result=False)
        counts = window_counts(window, x.shape[2:], count_pads).astype(FLOAT32)
        return divide(calls, sums, View.of(counts))

    return average if op.output.dtype == FLOAT32 else None


def _quantized_average_pool(op: Op) -> _Pool | None:
    window, count_pads = op.attributes["window"], op.attributes["count_pads"]
    codes, x_scale, x_zero, scale, zero_point = op.inputs
    if any(value.constant is None for value in op.inputs[1:]) or x_zero.shape != ():
        return None
    before, after, whole_image = Program(), Program(), mean_of_codes(op)
    centered = before.emit(Opcode.SUB, before.input(codes.dtype), before.read(x_zero))
    dequantize = Chain(before, before.emit(Opcode.MUL, centered, before.read(x_scale)), FLOAT32)
    mean = after.emit(Opcode.DIV, after.input(FLOAT32), after.input(FLOAT32))
    scaled = after.emit(
        Opcode.ADD, after.emit(Opcode.DIV, mean, after.read(scale)), after.read(zero_point)
    )
    finish = Chain(after, after.saturate(scaled, op.output.dtype), op.output.dtype)

    def average(calls: Calls, x: View) -> View:
        sizes = x.shape[2:]
        if window.kernel == sizes and not any(e.before or e.after for e in window.extents(sizes)):
            return whole_image(calls, x, tuple(range(2, x.ndim)))
        real = dequantize(calls, x, is_result=False)
        total = _pool(calls, Method.SUM_POOL, window, real, is_result=False)
        divisors = math.prod(window.kernel) if count_pads else window_counts(window, sizes, False)
        return finish(calls, total, View.of(np.asarray(divisors, FLOAT32)))

    return average


_POOLS = {
    p.MAX_POOL: _max_pool,
    p.AVERAGE_POOL: _average_pool,
    p.QUANTIZED_AVERAGE_POOL: _quantized_average_pool,
}


@rule(operation(_POOLS, "x"))
def pool(library: Library, match: Match) -> Step:
    op = match.root
    if not 0 < len(op["x"].shape or ()) - 2 <= MAX_SPATIAL_AXES:
        raise NoMatchError(f"the native pools take 1 to {MAX_SPATIAL_AXES} spatial axes")
    if (describe := _POOLS[op.primitive](op)) is None:
        raise NoMatchError("no native pool takes these types, axes or scales")
    return native_step(library, op.primitive.name, (op,), (op["x"],), describe)
