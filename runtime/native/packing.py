"""Lays weights out in panels for the product kernel, and picks the instruction that they allow."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from quantir.runtime.budget import may_prepare
from quantir.runtime.errors import LimitError
from quantir.runtime.ir.dtypes import BOOL, INT8, INT16, INT32, UINT8, Array
from quantir.runtime.ir.types import Ints
from quantir.runtime.native.calls import Calls
from quantir.runtime.native.interface import WINOGRAD_DEPTH, Method, Slot, Traits
from quantir.runtime.native.library import Library
from quantir.runtime.native.rules.products import Product, float_vector
from quantir.runtime.native.views import UnsuitedError, View

_FEWEST_CHANNELS = 32
_MAX_RISKY_SHARE = 0.3  # beyond this, multiplying risky words twice costs more than widening
_MAX_RISKY_PAIRS = 0.15  # likewise, more than adding words in pairs saves


class Packed(NamedTuple):
    shape: Ints
    """The weights' before they were packed."""
    operands: dict[Slot, Array | None]
    changes: dict[str, Any]
    """To the settings."""


class Packer:
    """Layers of one graph that share a weight share its packed form too."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._traits = Traits.of(library)
        self._packed: dict[Hashable, Packed | None] = {}

    def pack(self, calls: Calls, w: View, product: Product, method: Method | None = None) -> View:
        """For the product's own method, or for another."""
        if product.settings.bits:  # low bits are read as rows
            return w
        groups, panel = product.settings.groups, self._traits.panel
        if product.window is None:
            sets = calls.reshape(w, (math.prod(w.shape[:-2]), *w.shape[-2:], 1)).move_axis(1, 2)
        else:
            sets = calls.reshape(
                w, (groups, w.shape[0] // groups, w.shape[1], math.prod(w.shape[2:]))
            )
        count, filters, depth, taps = sets.shape
        as_bytes = (product.settings.method if method is None else method) is Method.BYTES
        per_word = 1 if w.dtype.itemsize > 1 else 4 if as_bytes else 2
        shape = (count, -(-filters // panel), taps, -(-depth // per_word), panel, per_word)
        calls("pack", sets, packed := calls.empty(shape, w.dtype))
        return packed

    def _pack_now(self, w: Array, product: Product, method: Method | None = None) -> Array | None:
        if product.settings.bits:
            return w
        calls = Calls(self._library, (), None)
        try:
            results = calls.finish(self.pack(calls, View.of(w), product, method)).run(())
        except (UnsuitedError, LimitError):
            return None
        return None if results is NotImplemented else results[0]

    def _suits_winograd(self, w: Array, product: Product) -> bool:
        """Its transforms pay with enough channels, where 8 bits multiply no faster than 16."""
        window, depth = product.window, w.shape[1]
        if not (window and self._traits.dot_saturates and window.kernel == (3, 3)):
            return False
        filters, whole = len(w) // product.settings.groups, depth % (2 * self._traits.lanes) == 0
        enough = min(depth, filters) >= _FEWEST_CHANNELS and depth <= WINOGRAD_DEPTH
        return {*window.strides, *window.dilations} == {1} and whole and enough

    def prepare(self, product: Product) -> Packed | None:
        """What the kernel needs for a product's constant weights, if the budget allows it."""
        settings, (weights, form) = product.settings, product.sources[Slot.WEIGHTS]
        w, zero_point = np.asarray(weights.constant), None
        if settings.method is Method.CODES and w.size > 0:
            zero_point = product.sources[Slot.WEIGHT_ZERO_POINTS][0].constant
        offsets = None if zero_point is None else zero_point.tobytes()
        window = product.window and (product.window.strides, product.window.dilations)
        key = (weights, form, offsets, settings.method, settings.groups, window)
        if key not in self._packed:
            result = product.ops[-1].output
            filters = len(w) // settings.groups if product.window else result.size(-1)
            if not may_prepare(w.nbytes * (filters + -filters % self._traits.panel) // filters):
                return None
            self._packed[key] = self._prepared(form.of_array(w) if form else w, zero_point, product)
        return self._packed[key]

    def _prepared(self, w: Array, zero_point: Array | None, product: Product) -> Packed | None:
        changes = {}
        if zero_point is not None and self._suits_winograd(w, product):
            changes["method"] = Method.WINOGRAD
        elif zero_point is not None and (as_bytes := self._as_bytes(w, zero_point, product)):
            return as_bytes
        packed = self._pack_now(w, product)
        return None if packed is None else Packed(w.shape, {Slot.WEIGHTS: packed}, changes)

    def _as_bytes(self, w: Array, zero_point: Array, product: Product) -> Packed | None:
        """Signed weights for the 8-bit dot product."""
        remainder = None
        if (signed := _centered(w, zero_point, product)) is None:
            if self._traits.dot_saturates:  # weights that are far from 0 would all be risky
                return None
            middle = 128 * (w.dtype == UINT8)
            signed = (w.view(UINT8) ^ middle).view(INT8)
            remainder = float_vector(zero_point) - middle
        if (packed := self._pack_now(signed, product, Method.BYTES)) is None:
            return None
        groups, panels = packed.shape[:2]
        words = packed.reshape(groups * panels, -1, 4 * self._traits.panel)
        risky, sums = self._risky_spans(words, 1)
        filters = len(w) // groups if product.window else w.shape[1]
        operands: dict[Slot, Array | None] = {
            Slot.WEIGHTS: packed,
            Slot.WEIGHT_ZERO_POINTS: remainder,
            Slot.WEIGHT_SUMS: sums.reshape(groups, -1)[:, :filters].ravel(),
        }
        if not self._traits.dot_saturates:
            return Packed(w.shape, operands, {"method": Method.BYTES})
        if risky.mean() > _MAX_RISKY_SHARE:
            return None
        excess, paired = self._split(words, risky, packed.shape[3] % 2 == 0)
        return Packed(w.shape, operands | excess, {"method": Method.BYTES, "paired": paired})

    def _split(self, words: Array, risky: Array, may_pair: bool) -> tuple[dict[Slot, Array], bool]:
        """Takes out of `words` what could overflow a dot product that adds two products in 16 bits.

        A risky word is split into two halves that are not, so the sums are exact on any input.
        Weights that are close to normally distributed have few such words. Also tells whether four
        products can now be added in 16 bits.
        """
        panels_at, words_at = risky.nonzero()
        excess = words[panels_at, words_at] >> 1
        words[panels_at, words_at] -= excess
        paired = may_pair and bool(risky.mean() < _MAX_RISKY_PAIRS / 8)
        if paired:
            risky = self._risky_spans(words, 2)[0]
            paired = bool(risky.mean() < _MAX_RISKY_PAIRS)
        if paired:
            more_panels, pairs = risky.nonzero()  # of each, the second word moves out whole
            excess = np.concatenate([excess, words[more_panels, 2 * pairs + 1]])
            words[more_panels, 2 * pairs + 1] = 0
            panels_at = np.append(panels_at, more_panels)
            words_at = np.append(words_at, 2 * pairs + 1)
        order = panels_at.argsort(stable=True)
        starts = panels_at[order].searchsorted(np.arange(len(words) + 1))
        operands = {
            Slot.EXCESS_WEIGHTS: excess[order],
            Slot.EXCESS_WORDS: words_at[order].astype(INT32),
            Slot.EXCESS_STARTS: starts.astype(INT32),
        }
        return operands if excess.size else {}, paired

    def _risky_spans(self, words: Array, span: int) -> tuple[Array, Array]:
        """Which spans of words could overflow 16 bits, and the sum of each filter's weights."""
        risky = np.ones((len(words), words.shape[1] // span), BOOL)  # so, if the survey declines
        sums = np.empty((len(words), self._traits.panel), INT32)
        self._library("survey")(words, risky, sums)
        return risky, sums


def _centered(w: Array, zero_point: Array, product: Product) -> Array | None:
    """The weights less their zero points, if that fits in signed bytes."""
    offsets = zero_point.reshape(-1, *[1] * (w.ndim - 1)) if product.window else zero_point.ravel()
    if w.dtype == INT8 and not offsets.any():
        return w
    summed = tuple(range(1, w.ndim)) if product.window else 0
    low, high = (f(summed, keepdims=True) - offsets.astype(INT16) for f in (w.min, w.max))
    if low.min() < -128 or high.max() > 127:
        return None
    return np.asarray(w.view(UINT8) - offsets.view(UINT8)).view(INT8)
