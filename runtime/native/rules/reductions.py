"""Steps that reduce floats or codes along any axes."""

import math
from collections.abc import Callable

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, INT32, Array, DType
from quantir.runtime.ir.graph import Op
from quantir.runtime.ir.patterns import Match, constant, rule, scalar
from quantir.runtime.ir.types import Ints, normalize_axes
from quantir.runtime.native.calls import Calls, native_step
from quantir.runtime.native.interface import Fold, Opcode
from quantir.runtime.native.library import Library
from quantir.runtime.native.programs import ELEMENTS, Chain, Program, cast
from quantir.runtime.native.translation import CODES
from quantir.runtime.native.views import View
from quantir.runtime.plan.steps import Step, stored_parameters

_FOLDS = {
    p.Reduction.SUM: Fold.FLOAT_SUM,
    p.Reduction.MAX: Fold.LARGEST,
    p.Reduction.MIN: Fold.LEAST,
}
_NO_EPSILON = np.zeros((), FLOAT32)


def around(calls: Calls, x: View, axes: Ints) -> tuple[View, Callable[[DType], tuple[View, View]]]:
    """`x` as a dense [outer, reduced, inner], and what makes a result: as a vector, and shaped."""
    axes, order = normalize_axes(axes, x.ndim), x.order
    long = [place for place, axis in enumerate(order) if x.shape[axis] != 1]
    reduced = [place for place in long if order[place] in axes] or [len(order)]
    outer = math.prod(x.shape[axis] for axis in order[: reduced[0]])
    length = math.prod(x.shape[axis] for axis in axes)
    if any(reduced[0] < place < reduced[-1] for place in long if place not in reduced):
        order, outer = tuple(sorted(order, key=axes.__contains__)), x.size // (length or 1)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))

    def new(dtype: DType) -> tuple[View, View]:
        y = calls.empty(shape, dtype, order)
        return calls.flat(y.transpose(order)), y

    sizes = outer, length, x.size // (outer * length or 1)
    return calls.reshape(calls.contiguous(x.transpose(order)), sizes), new


def moments(calls: Calls, x: View, axes: Ints, epsilon: Array, *wanted: bool) -> list[View]:
    """Those that are wanted of the mean and the deviation, shaped to broadcast against `x`."""
    grouped, new = around(calls, x, axes)
    pairs = [new(FLOAT32) if each else None for each in wanted]
    calls("moments", grouped, epsilon, *(pair and pair[0] for pair in pairs))
    return [pair[1] for pair in pairs if pair]


def _fold(calls: Calls, x: View, axes: Ints, fold: Fold, center: Array | None = None) -> View:
    grouped, new = around(calls, x, axes)
    vector, y = new(INT32 if fold is Fold.INT32_SUM else FLOAT32)
    calls("reduce", grouped, np.array([ELEMENTS[x.dtype], fold], INT32), center, vector)
    return y


@rule(p.REDUCE(p.CAST("x", dtype=INT32) | "x", constant("axes")))
def reduce(library: Library, match: Match) -> Step | None:
    op, axes = match.root, match["axes"].ints() or ()
    kind, types = op.attributes["kind"], (match["x"].dtype, op.output.dtype)
    sums_integers = types[0] in (*CODES, INT32) and types[1] == INT32 and kind is p.Reduction.SUM
    picks_codes = types[0] in CODES and kind in (p.Reduction.MAX, p.Reduction.MIN)
    of_floats = types == (FLOAT32, FLOAT32) and kind is not p.Reduction.PROD
    if not axes or not (sums_integers or picks_codes or of_floats):
        return None

    def describe(calls: Calls, x: View) -> View:
        if kind is p.Reduction.MEAN:
            (y,) = moments(calls, x, axes, _NO_EPSILON, True, False)
        else:
            y = _fold(calls, x, axes, Fold.INT32_SUM if sums_integers else _FOLDS[kind])
        y = cast(calls, y, op.output.dtype)
        dropped = () if op.attributes["keepdims"] else normalize_axes(axes, x.ndim)
        return calls.reshape(y, tuple(n for axis, n in enumerate(y.shape) if axis not in dropped))

    return native_step(library, kind.value, match.ops, [match["x"]], describe)


def mean_of_codes(op: Op) -> Callable[[Calls, View, Ints], View]:
    """For an operation with stored parameters, and one zero point for its input."""
    x_scale, x_zero, scale, zero_point = stored_parameters(op, "x", "y")
    program = Program()
    scaled = program.emit(Opcode.MUL, program.input(FLOAT32), program.input(FLOAT32))
    codes = program.codes(scaled, program.constant(zero_point), zero_point.dtype)
    finish, center = Chain(program, codes, zero_point.dtype), x_zero.astype(FLOAT32)

    def mean(calls: Calls, x: View, axes: Ints) -> View:
        count = np.float32(math.prod(x.shape[axis] for axis in axes))
        sums = _fold(calls, x, axes, Fold.FLOAT_SUM, center)
        return finish(calls, sums, View.of(np.asarray(x_scale / (scale * count))))

    return mean


@rule(p.QUANTIZED_MEAN("x", constant(), scalar(), constant(), constant()))
def quantized_mean(library: Library, match: Match) -> Step:
    mean, axes = mean_of_codes(match.root), match.root.attributes["axes"]
    return native_step(
        library, "quantized_mean", match.ops, [match["x"]], lambda calls, x: mean(calls, x, axes)
    )
