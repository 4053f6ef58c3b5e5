"""Lays weights out in panels for the product kernel, and picks the instruction that they allow."""

from collections.abc import Hashable
from typing import TypeAlias

import numpy as np

from quantir.runtime.ir.dtypes import BOOL, INT8, INT16, INT32, UINT8, Array
from quantir.runtime.native.library import Library, empty
from quantir.runtime.native.products import Method, Product, Slot

PANEL = 16
_MAX_RISKY_SHARE = 0.25  # beyond this, multiplying risky words twice costs more than widening

Prepared: TypeAlias = tuple[Method, dict[Slot, Array | None]]


class Packer:
    """Layers of one graph that share a weight share its packed form too."""

    def __init__(self, library: Library) -> None:
        self._pack, self._survey = library("pack"), library("survey")
        self._prepared: dict[Hashable, Prepared] = {}

    def pack(self, w: Array, product: Product, codes_per_word: int = 2) -> Array | None:
        if w.size == 0:
            return None
        groups = product.settings.groups
        if product.window is None:
            sets = w.reshape(-1, *w.shape[-2:], 1).swapaxes(1, 2)
        else:
            sets = w.reshape(groups, len(w) // groups, w.shape[1], -1)
        count, filters, depth, taps = sets.shape
        per_word = codes_per_word if w.itemsize == 1 else 1
        shape = (count, -(-filters // PANEL), taps, -(-depth // per_word), PANEL, per_word)
        packed = empty(shape, w.dtype)
        return packed if self._pack(sets, packed) else None

    def prepare(self, product: Product) -> Prepared:
        """The method and the operands for a product's constant weights."""
        settings, weights = product.settings, product.sources[Slot.WEIGHTS][0]
        zero_point = product.sources.get(Slot.WEIGHT_ZERO_POINTS, (weights,))[0].constant
        w = np.asarray(weights.constant)
        centerable = settings.method is Method.CODES and zero_point is not None and w.size > 0
        offsets = np.asarray(zero_point).tobytes() if centerable else None
        key = (weights, offsets, settings.method, settings.groups, product.window is None)
        if key not in self._prepared:
            as_bytes = self._as_bytes(w, np.asarray(zero_point), product) if centerable else None
            self._prepared[key] = as_bytes or (
                settings.method,
                {Slot.WEIGHTS: self.pack(w, product)},
            )
        return self._prepared[key]

    def _as_bytes(self, w: Array, zero_point: Array, product: Product) -> Prepared | None:
        """Weights for the 8-bit instruction, which adds each two products in 16 bits.

        A word whose weights could overflow that is split into two halves that cannot, so the sums
        are exact on any input. Weights that are close to normally distributed have few such words.
        """
        offsets = (
            zero_point.reshape(-1, *[1] * (w.ndim - 1)) if product.window else zero_point.ravel()
        )
        if w.dtype != INT8 or offsets.any():
            summed = tuple(range(1, w.ndim)) if product.window else 0
            low, high = (f(summed, keepdims=True) - offsets.astype(INT16) for f in (w.min, w.max))
            if low.min() < -128 or high.max() > 127:
                return None
            w = (w.view(UINT8) - offsets.view(UINT8)).view(INT8)
        packed = self.pack(w, product, 4)
        if packed is None:
            return None
        groups, panels = packed.shape[:2]
        words = packed.reshape(groups * panels, -1, 4 * PANEL)
        risky, sums = np.empty(words.shape[:2], BOOL), np.empty((groups, panels * PANEL), INT32)
        if not self._survey(words, risky, sums) or risky.mean() > _MAX_RISKY_SHARE:
            return None
        filters = len(w) // groups if product.window else w.shape[1]
        operands: dict[Slot, Array | None] = {
            Slot.WEIGHTS: packed,
            Slot.WEIGHT_SUMS: sums[:, :filters].ravel(),
        }
        if risky.any():
            places = risky.nonzero()
            operands[Slot.EXCESS_WEIGHTS] = excess = words[places] >> 1
            words[places] -= excess
            operands[Slot.EXCESS_WORDS] = places[1].astype(INT32)
            starts = places[0].searchsorted(np.arange(len(words) + 1))
            operands[Slot.EXCESS_STARTS] = starts.astype(INT32)
        return Method.BYTES, operands
