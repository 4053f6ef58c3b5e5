"""Lays weights out in panels for the product kernel, and picks the instruction that they allow."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

from quantir.runtime.budget import may_prepare
from quantir.runtime.ir.dtypes import BOOL, INT8, INT16, INT32, UINT8, Array
from quantir.runtime.native.library import Library, empty
from quantir.runtime.native.products import Method, Product, Slot

PANEL = 16
_MAX_RISKY_SHARE = 0.3  # beyond this, multiplying risky words twice costs more than widening
_MAX_RISKY_PAIRS = 0.15  # likewise, more than adding words in pairs saves

Prepared: TypeAlias = tuple[dict[str, Any], dict[Slot, Array | None]]
"""Changes to the settings, and operands."""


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

    def prepare(self, product: Product) -> Prepared | None:
        """What the kernel needs for a product's constant weights, if the budget allows it."""
        settings, weights = product.settings, product.sources[Slot.WEIGHTS][0]
        zero_point = product.sources.get(Slot.WEIGHT_ZERO_POINTS, (weights,))[0].constant
        w = np.asarray(weights.constant)
        centerable = settings.method is Method.CODES and zero_point is not None and w.size > 0
        offsets = np.asarray(zero_point).tobytes() if centerable else None
        key = (weights, offsets, settings.method, settings.groups, product.window is None)
        if key not in self._prepared:
            filters = len(w) // settings.groups if product.window else w.shape[-1]
            if not may_prepare(w.nbytes // filters * (filters + -filters % PANEL)):
                return None
            as_bytes = self._as_bytes(w, np.asarray(zero_point), product) if centerable else None
            self._prepared[key] = as_bytes or (
                {},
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
        risky, sums = self._risky_spans(words, 1)
        if risky.mean() > _MAX_RISKY_SHARE:
            return None
        panels_at, words_at = risky.nonzero()
        excess = words[panels_at, words_at] >> 1
        words[panels_at, words_at] -= excess
        paired = packed.shape[3] % 2 == 0 and risky.mean() < _MAX_RISKY_PAIRS / 8
        if paired and (
            paired := (risky := self._risky_spans(words, 2)[0]).mean() < _MAX_RISKY_PAIRS
        ):
            more_panels, pairs = risky.nonzero()  # of each, the second word moves out whole
            excess = np.concatenate([excess, words[more_panels, 2 * pairs + 1]])
            words[more_panels, 2 * pairs + 1] = 0
            panels_at, words_at = (
                np.append(panels_at, more_panels),
                np.append(words_at, 2 * pairs + 1),
            )
        filters = len(w) // groups if product.window else w.shape[1]
        operands: dict[Slot, Array | None] = {
            Slot.WEIGHTS: packed,
            Slot.WEIGHT_SUMS: sums.reshape(groups, -1)[:, :filters].ravel(),
        }
        if excess.size:
            order = panels_at.argsort(stable=True)
            starts = panels_at[order].searchsorted(np.arange(len(words) + 1))
            operands[Slot.EXCESS_WEIGHTS] = excess[order]
            operands[Slot.EXCESS_WORDS] = words_at[order].astype(INT32)
            operands[Slot.EXCESS_STARTS] = starts.astype(INT32)
        return {"method": Method.BYTES, "paired": paired}, operands

    def _risky_spans(self, words: Array, span: int) -> tuple[Array, Array]:
        """Which spans of words could overflow 16 bits, and the sum of each filter's weights."""
        risky = np.ones((len(words), words.shape[1] // span), BOOL)  # so, if the survey declines
        sums = np.empty((len(words), PANEL), INT32)
        self._survey(words, risky, sums)
        return risky, sums
