"""How the gradient of an operation's result carries back to one of its operands.

The gradients only weigh rounding errors against each other, so a few percent are close enough.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, FLOAT64, INT64, Array, is_float, widened
from quantir.runtime.ir.graph import Op
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.types import Ints, normalize_axes
from quantir.runtime.primitives.images.window import Window, channels_first, channels_last
from quantir.runtime.primitives.linear import multiply_matrices

Pullback: TypeAlias = Callable[[Array], Array]
"""From the result's gradient to the operand's. It holds no more arrays than it needs."""
Derivative: TypeAlias = Callable[[Op, Sequence[Array], Array, int], Pullback]
"""Takes the operands' arrays, the result, and the place of the operand."""

_NUDGE = 2.0**-7


def derivative_of(op: Op) -> Derivative | None:
    primitive = op.primitive
    if len(op.outputs) != 1 or not is_float(op.output.dtype) or op.attributes.get("channels_last"):
        return None
    if primitive is p.REDUCE:
        return None if op.attributes["kind"] is p.Reduction.PROD else _reduction
    if primitive in _BY_PRIMITIVE:
        return _BY_PRIMITIVE[primitive]
    if Trait.REARRANGES in primitive.traits:
        return _reshape
    if Trait.MOVES in primitive.traits and Trait.COSTLY not in primitive.traits:
        return None if op.subgraphs() else _move
    return _function if Trait.ELEMENTWISE in primitive.traits else None


def _summed_to(shape: Ints, gradient: Array) -> Array:
    """Undoes broadcasting."""
    extra = gradient.ndim - len(shape)
    axes = (*range(extra), *(extra + axis for axis, size in enumerate(shape) if size == 1))
    return gradient if gradient.shape == shape else gradient.sum(axes).reshape(shape)


def _times(slope: Array | int, shape: Ints) -> Pullback:
    return lambda gradient: _summed_to(shape, gradient * slope)


def _sum(op: Op, arrays: Sequence[Array], y: Array, place: int) -> Pullback:
    shape = arrays[place].shape
    return _times(-1, shape) if op.primitive is p.SUB and place else lambda g: _summed_to(shape, g)


def _product(op: Op, arrays: Sequence[Array], y: Array, place: int) -> Pullback:
    return _times(widened(arrays[1 - place]), arrays[place].shape)


def _function(op: Op, arrays: Sequence[Array], y: Array, place: int) -> Pullback:
    """A difference quotient serves every elementwise primitive, a plugin's too."""
    operands = [widened(x) for x in arrays]
    x = operands[place]
    before = y if y.dtype == x.dtype else op.primitive.compute(*operands, **op.attributes)
    usual = min(float(np.abs(x.flat[:: 1 + x.size // 64]).sum()) / 64, 1) or 1
    nudge = (np.abs(x) + usual / 8) * _NUDGE
    operands[place] = x + nudge
    slope = (op.primitive.compute(*operands, **op.attributes) - before) / nudge
    return _times(np.where(np.isfinite(slope), slope, 0), x.shape)


def _reshape(op: Op, arrays: Sequence[Array], y: Array, place: int) -> Pullback:
    shape = arrays[0].shape
    if op.primitive is p.TRANSPOSE:
        return lambda gradient: gradient.transpose(np.argsort(op.attributes["perm"]))
    return lambda gradient: gradient.reshape(shape)


def _move(op: Op, arrays: Sequence[Array], y: Array, place: int) -> Pullback:
    """Moving the elements' numbers in their place shows where each one goes. 0 is another's."""
    operands = [np.broadcast_to(0.0, x.shape) if is_float(x.dtype) else x for x in arrays]
    shape, size = arrays[place].shape, arrays[place].size

    def pullback(gradient: Array) -> Array:
        numbered = operands.copy()
        numbered[place] = np.arange(1, size + 1, dtype=FLOAT64).reshape(shape)
        sources = np.ravel(op.primitive.compute(*numbered, **op.attributes)).astype(INT64)
        return np.bincount(sources, gradient.ravel(), size + 1)[1:].astype(FLOAT32).reshape(shape)

    return pullback


def _scatter(op: Op, arrays: Sequence[Array], y: Array, place: int) -> Pullback:
    """As if the updates were added, which is exact for a transposed convolution's."""
    indices = arrays[1]
    return lambda g: p.GATHER_ND.compute(g, indices, batch_dims=0) if place else g


def _reduction(op: Op, arrays: Sequence[Array], y: Array, place: int) -> Pullback:
    x, kind = arrays[0], op.attributes["kind"]
    axes = normalize_axes(arrays[1].tolist(), x.ndim) if arrays[1:] else range(x.ndim)
    shape, kept = x.shape, [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if kind in (p.Reduction.MAX, p.Reduction.MIN):
        hits = x == y.reshape(kept)
        share = hits / hits.sum(tuple(axes), FLOAT32, keepdims=True).clip(1)
    else:
        share = np.float32(y.size / max(x.size, 1) if kind is p.Reduction.MEAN else 1)
    return lambda gradient: np.broadcast_to(gradient.reshape(kept) * share, shape)


def _matmul(op: Op, arrays: Sequence[Array], y: Array, place: int) -> Pullback:
    x, w = arrays
    rows, columns = x[None] if x.ndim == 1 else x, w[:, None] if w.ndim == 1 else w
    batch = np.broadcast_shapes(rows.shape[:-2], columns.shape[:-2])
    whole, shape = (*batch, rows.shape[-2], columns.shape[-1]), arrays[place].shape
    own, other = (columns.shape, rows) if place else (rows.shape, columns)

    def pullback(gradient: Array) -> Array:
        factors = gradient.reshape(whole), widened(other).swapaxes(-1, -2)
        return _summed_to(own, multiply_matrices(*factors[:: -1 if place else 1])).reshape(shape)

    return pullback


def _scattered(window: Window, shape: Ints, outputs: Ints, parts: Iterable[Array]) -> Array:
    """Adds up a channels-last part for each tap of a window, where the tap met the image."""
    padded = window.pad(np.zeros((shape[0], *shape[2:], shape[1]), FLOAT32), 0, FLOAT32)
    for tap, part in zip(window.taps(padded, outputs), parts, strict=True):
        tap += part
    extents = zip(window.extents(shape[2:]), shape[2:], strict=True)
    inside = (slice(extent.before, extent.before + size) for extent, size in extents)
    return channels_first(padded[(slice(None), *inside)])


def _convolution(op: Op, arrays: Sequence[Array], y: Array, place: int) -> Pullback:
    shape, weight, groups = arrays[place].shape, arrays[1], op.attributes["group"]
    if place:  # filters that are computed are rare, and get no weight
        return lambda gradient: np.zeros(shape, FLOAT32)

    def through(tap: Array, gradient: Array) -> Array:
        if tap.size == groups:
            return np.asarray(gradient * tap.ravel())
        grouped = gradient.reshape(-1, groups, len(weight) // groups).swapaxes(0, 1)
        return np.asarray((grouped @ tap).swapaxes(0, 1).reshape(*gradient.shape[:-1], -1))

    def pullback(gradient: Array) -> Array:
        taps = widened(weight).reshape(groups, len(weight) // groups, weight.shape[1], -1)
        image = np.ascontiguousarray(channels_last(gradient))
        parts = (through(tap, image) for tap in np.ascontiguousarray(np.moveaxis(taps, -1, 0)))
        return _scattered(op.attributes["window"], shape, gradient.shape[2:], parts)

    return pullback


def _pool(op: Op, arrays: Sequence[Array], y: Array, place: int) -> Pullback:
    shape, outputs = arrays[0].shape, y.shape[2:]
    window = op.attributes["window"].within(shape[2:])
    count = math.prod(window.kernel)
    shares: list[Array] = [np.asarray(1 / count, FLOAT32)] * count
    if op.primitive is p.MAX_POOL:
        padded = window.pad(channels_last(arrays[0]), -np.inf, FLOAT32)
        shares = [tap == channels_last(y) for tap in window.taps(padded, outputs)]
    return lambda g: _scattered(window, shape, outputs, (channels_last(g) * x for x in shares))


_BY_PRIMITIVE = {
    **dict.fromkeys((p.ADD, p.SUB, p.CAST), _sum),
    **dict.fromkeys((p.AVERAGE_POOL, p.MAX_POOL), _pool),
    p.MUL: _product,
    p.SCATTER_ND: _scatter,
    p.MATMUL: _matmul,
    p.CONV: _convolution,
}
