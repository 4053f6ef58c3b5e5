"""Finds the functions of one int8 code that TFLite has operators for, and gives their bits.

A function is known by its values, however the model spells it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from quantir.lowering.codes import MOST_STEPS
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import INT8, INT32, INT64, Array
from quantir.runtime.primitives.fixed_point.rescaling import multiplier_and_shift, reduced, rescale
from quantir.runtime.primitives.fixed_point.softmax import logistic_in_q0, tanh_in_q0

_CODES = np.arange(-128, 128)
_SAME = 1 / 32  # of a step
_LARGEST_RATIO = 64  # of the scales. Beyond it some runtime overflows, or refuses the file


def as_builtin(plain: p.Builtin, reals: Array, exact: Array) -> tuple[p.Builtin, Array] | None:
    """The operator and its results, if they are near the `exact` codes of the function's `reals`.

    `plain` has the scales and zero points.
    """
    x = (_CODES - plain.x_zero_point) * plain.x_scale
    ends = (_CODES[[0, -1]] - plain.y_zero_point) * plain.y_scale
    if not np.isfinite(reals).all():
        return None
    for builtin, values in _candidates(plain, x, reals):
        if np.abs(values.clip(*ends) - reals.clip(*ends)).max() <= _SAME * plain.y_scale:
            entries = _BITS[builtin.name](builtin)
            if entries is not None and np.abs(entries - exact).max() <= MOST_STEPS:
                return builtin, entries.astype(INT8)
    return None


def _candidates(plain: p.Builtin, x: Array, reals: Array) -> Iterator[tuple[p.Builtin, Array]]:
    yield replace(plain, name="logistic"), p.SIGMOID.compute(x)
    yield replace(plain, name="tanh"), np.tanh(x)
    if plain.x_scale <= _LARGEST_RATIO * plain.y_scale:
        yield replace(plain, name="hard_swish"), x * (x / 6 + 0.5).clip(0, 1)
        yield replace(plain, name="swish"), x * p.SIGMOID.compute(x)
        if x[0] < 0 and 0 < (slope := float(np.float32(reals[0] / x[0]))) < 1:
            yield replace(plain, name="leaky_relu", gain=slope), np.maximum(x, slope * x)
    yield from _line_through(plain, x, reals)


def _line_through(plain: p.Builtin, x: Array, reals: Array) -> Iterator[tuple[p.Builtin, Array]]:
    """A line between two bounds is a convolution with one weight, and a clamp."""
    bounds = np.array([reals.min(), reals.max()])
    if len(inside := np.flatnonzero((bounds[0] < reals) & (reals < bounds[1]))) < 2:
        return
    first, last = inside[[0, -1]]
    slope = (reals[last] - reals[first]) / (x[last] - x[first])
    offset, gain = reals[first] - slope * x[first], float(np.float32(slope / 127))
    unit = abs(gain) * plain.x_scale
    if unit < plain.y_scale and abs(offset) < 2**30 * unit:
        levels = np.rint(bounds / plain.y_scale) + plain.y_zero_point
        low, high = map(int, levels.clip(-128, 127))
        line = replace(plain, name="line", gain=gain, bias=round(offset / unit), low=low, high=high)
        yield line, (slope * x + offset).clip(*bounds)


def _to_codes(numbers: Array, factor: float, f: p.Builtin) -> Array:
    fixed, zero_point = multiplier_and_shift(factor), np.array(f.y_zero_point, INT8)
    return rescale(numbers, np.zeros((), INT32), *fixed, zero_point, rounding="double").astype(
        INT64
    )


def _squashed(function: Callable[[int], int], f: p.Builtin, bits: int, lowest: int) -> Array:
    """Its 256 levels from `lowest` on, with so many `bits` after the point."""
    multiplier, shift = multiplier_and_shift(f.x_scale * 2**27)
    steps, radius = _CODES - f.x_zero_point, math.floor(15 * 2.0 ** (int(shift) - 4))
    inside = np.where(np.abs(steps) < radius, steps, 0)
    zero = np.zeros((), INT32)
    arguments = rescale(inside, zero, multiplier, shift, zero, rounding="double")
    levels = _halved(np.array([function(n) for n in arguments.tolist()]), 31 - bits)
    levels = np.where(steps <= -radius, lowest, np.where(steps >= radius, lowest + 255, levels))
    return levels.clip(lowest, lowest + 255)


def _halved(x: Array, times: int) -> Array:
    """With ties away from zero."""
    return np.asarray(np.sign(x) * ((np.abs(x) + (1 << times >> 1)) >> times))


def _hard_swish(f: p.Builtin) -> Array | None:
    """In 16-bit fixed point: the input in the output's scale, times a gate from 0 to 1."""
    fine, x = np.float32(f.x_scale) / 128, (_CODES - f.x_zero_point) << 7
    scales = np.array([f.y_scale, 3 / 32768], np.float32)
    multipliers, shifts = reduced(*multiplier_and_shift(fine / scales))
    (to_output, to_gate), (down, gate_down) = multipliers.tolist(), (shifts - 15).tolist()
    if down < 0 or gate_down < -14:
        return None

    def lifted(numbers: Array, times: int) -> Array:
        return np.asarray((numbers << max(times, 0)).clip(-32768, 32767))

    gate = (lifted(x, -gate_down - 1) * to_gate + 2**14) >> 15
    gate = lifted(gate, 1) if gate_down < 0 else _halved(gate, gate_down)
    product = ((gate + 2**15) >> 1) * ((x * to_output + 2**14) >> 15)
    levels = _halved(np.sign(product) * (np.abs(product) >> 15), down)
    return np.asarray((levels + f.y_zero_point).clip(-128, 127))


def _swish(f: p.Builtin) -> Array:
    products = (_CODES - f.x_zero_point) * _squashed(logistic_in_q0, f, 8, 0)
    return _to_codes(products, f.x_scale / 256 / f.y_scale, f)


def _leaky_relu(f: p.Builtin) -> Array:
    x, (x_scale, y_scale) = _CODES - f.x_zero_point, np.array([f.x_scale, f.y_scale], np.float32)
    below, above = (_to_codes(x, x_scale * np.float32(each) / y_scale, f) for each in (f.gain, 1))
    return np.where(x < 0, below, above)


def _line(f: p.Builtin) -> Array:
    sums = (_CODES - f.x_zero_point) * (127 if f.gain > 0 else -127) + f.bias
    return _to_codes(sums, f.x_scale * abs(f.gain) / f.y_scale, f).clip(f.low, f.high)


_BITS: dict[str, Callable[[p.Builtin], Array | None]] = {
    "logistic": lambda f: _to_codes(_squashed(logistic_in_q0, f, 8, 0), 2**-8 / f.y_scale, f),
    "tanh": lambda f: _to_codes(_squashed(tanh_in_q0, f, 7, -128), 2**-7 / f.y_scale, f),
    "hard_swish": _hard_swish,
    "swish": _swish,
    "leaky_relu": _leaky_relu,
    "line": _line,
}
