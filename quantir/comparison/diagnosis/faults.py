"""Names the fault behind a mismatch, from the pattern of the elements that are wrong."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantir.comparison.baselines.conventions import Stored, shifted, sign_offset
from quantir.comparison.bounds.lineage import Trace
from quantir.comparison.bounds.tolerance import errors, float_tolerance, yardstick
from quantir.comparison.diagnosis.causes import Diagnosis, Example, Heatmap, Symptom
from quantir.comparison.diagnosis.roundings import nearest_roundings
from quantir.runtime.ir.dtypes import FLOAT64, INT64, Array, integer_range, is_float, is_integer
from quantir.runtime.ir.types import format_shape

_EXAMPLES = 3
_STRAYS = 0.02  # the share of elements that may break a pattern, as those at a tie do
_CHANCE = math.log(1e-3)
_CHANNELS_LAST = ", which is channels last"
_MAX_PERMUTED_RANK = 5
_MAX_PERMUTED_CHANNELS = 4096
_ADVICE = {
    "double": 'Compare with rounding="double" (--rounding double).',
    "single": 'Compare with rounding="single" (--rounding single).',
    "float32": "That is ONNX's own rounding, so compare with the model as it is.",
}


@dataclass(frozen=True)
class Context:
    """What is known of a tensor besides its elements."""

    trace: Trace | None = None
    """How the model makes it from tensors that both sides share."""
    ties: Array | None = None
    """The codes that a correct run may have one step off, which are no part of a pattern."""
    image: bool = False
    """Whether it comes from a convolution or a pool."""
    channels_last: bool = False
    dumped: bool = False
    accumulator_agrees: bool | None = None
    stored: Stored | None = None


@np.errstate(all="ignore")
def diagnose(expected: Array, found: Array, context: Context) -> Diagnosis:
    agrees = context.accumulator_agrees
    sums = "" if agrees is None else f" The accumulator {'agrees' if agrees else 'differs'}."
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        kind, text = _conflict(expected, found)
        return Diagnosis(kind, text + sums, (), agrees)
    pattern = _Pattern(expected, found, context)
    kind, text = next(pattern.explanations())
    if len(pattern.stored.shape) == 1 < found.ndim:
        shape = format_shape(pattern.stored.turned(found).shape)
        sums += f" The flat buffer was read as {shape}."
    roundings = pattern.roundings[0] if kind is Symptom.ROUNDING else ()
    return Diagnosis(kind, text + sums, pattern.examples(), agrees, roundings, pattern.heatmaps())


def diagnose_constant(expected: Array, found: Array, what: str, stored: Stored | None) -> Diagnosis:
    """For a layer's multiplier, shift or table."""
    text = f"Its {what.replace('_', ' ')} is not the one that the model's scales give."
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        return Diagnosis(Symptom.UNKNOWN, f"{text} {_types(expected, found)}")
    if "shift" in what and np.array_equal(found, 31 - expected):
        text += " It is 31 less that, as TFLite counts it: dump the whole shift to the right."
    pattern = _Pattern(expected.ravel(), found.ravel(), Context(stored=stored))
    return Diagnosis(Symptom.UNKNOWN, text, pattern.examples(), heatmaps=pattern.heatmaps())


def _conflict(expected: Array, found: Array) -> tuple[Symptom, str]:
    if expected.dtype == found.dtype:
        if text := _transposition(expected, found, _STRAYS * expected.size):
            return Symptom.LAYOUT, text
    elif (codes := shifted(found, expected.dtype)) is not None and np.array_equal(codes, expected):
        offset = sign_offset(expected.dtype)
        return Symptom.OFFSET, f"It is off by {offset}: this tensor alone has the other signedness."
    return Symptom.UNKNOWN, _types(expected, found)


def _types(expected: Array, found: Array) -> str:
    types = (f"{x.dtype}{format_shape(x.shape)}" for x in (found, expected))
    return f"It is {', not '.join(types)}."


def _wrong(expected: Array, found: Array, loosely: bool = False) -> Array:
    """`loosely` lets codes be one step off, for when it is not known where the ties have gone."""
    if loosely:
        return np.asarray(np.abs(expected.astype(FLOAT64) - found.astype(FLOAT64)) > 1)
    if not is_float(expected.dtype):
        return np.asarray(expected != found)
    return np.asarray(errors(expected, found, yardstick(expected)) > float_tolerance(found.dtype))


def _transposition(expected: Array, found: Array, strays: float, loosely: bool = False) -> str:
    if not 0 < expected.size == found.size or not 1 < expected.ndim <= _MAX_PERMUTED_RANK:
        return ""
    sample = slice(None, None, expected.size // 256 + 1)

    def agree(first: Array, second: Array) -> bool:
        if _wrong(first.flat[sample], second.flat[sample], loosely).mean() > 0.1:
            return False
        return bool(_wrong(first.ravel(), second.ravel(), loosely).sum() <= strays)

    orders = list(itertools.permutations(range(expected.ndim)))[1:]
    last = (0, *range(2, expected.ndim), 1)
    for order in sorted(orders, key=lambda order: order != last):
        turned = expected.transpose(order)
        name = f"{list(order)}{_CHANNELS_LAST * (order == last)}"
        if found.shape == turned.shape and agree(turned, found):
            return f"It is equal when transposed: its axes are in the order {name}."
        if found.shape == expected.shape and agree(turned, found):
            return f"It is equal when transposed: its elements are stored in the order {name}."
        if found.shape == expected.shape and agree(expected, found.transpose(order)):
            return f"It is equal when transposed to the order {list(order)}, and read as it was."
    return ""


def _reordering(expected: Array, found: Array, loosely: bool) -> str:
    """Both have a row for each channel."""
    if len(expected) > _MAX_PERMUTED_CHANNELS:
        return ""
    ours, theirs = (x.astype(FLOAT64) for x in (expected, found))
    sources = (np.square(ours).sum(1) - 2 * theirs @ ours.T).argmin(1)  # the nearest rows
    left = _wrong(expected[sources], found, loosely)
    moved = np.flatnonzero(_wrong(expected[sources], expected).any(1))
    if left.any() or not moved.size or 2 * np.unique(sources).size <= sources.size:
        return ""
    return f"Its channels are in another order: {moved[0]} has what belongs in {sources[moved[0]]}."


def _listed(numbers: Iterable[int]) -> str:
    first = list(itertools.islice(map(str, numbers), 7))
    return ", ".join(first[:6]) + ", ..." * (len(first) > 6)


class _Pattern:
    """Two arrays of one type and shape."""

    def __init__(self, expected: Array, found: Array, context: Context) -> None:
        self.expected, self.found, self.context = expected, found, context
        self.stored = context.stored or Stored(found.shape)
        self.wrong = _wrong(expected, found)
        if not self.wrong.any():  # the bound was one on the whole tensor
            self.wrong = np.asarray(expected != found)
        self.count, rank = int(self.wrong.sum()), expected.ndim
        self.codes = is_integer(expected.dtype)
        wide = INT64 if self.codes else FLOAT64  # neighbouring 64-bit integers are the same float
        self.errors = np.where(self.wrong, found.astype(wide) - expected.astype(wide), 0.0)
        self.largest = float(np.abs(self.errors).max())
        self.ties = np.False_ if context.ties is None else context.ties
        faulty = self.wrong & ~(self.ties & (np.abs(self.errors) == 1))
        self.faulty = faulty if faulty.any() else self.wrong
        self.loosely = bool(self.ties.any() and np.median(np.abs(self.errors)) > 1)
        spatial = rank > 3 or (rank == 3 and context.image)
        self.channel = 1 if spatial and not context.channels_last else rank - 1
        self.space = [axis for axis in range(1, rank) if spatial and axis != self.channel]

    @cached_property
    def unclamped(self) -> Array:
        """Where neither side is at its extremes, which a clamp may have set."""
        free = np.ones(self.wrong.shape, bool)
        for x in (self.expected, self.found):
            free &= (x > x.min()) & (x < x.max())
        return free

    def explanations(self) -> Iterator[tuple[Symptom, str]]:
        """The strongest evidence first."""
        tests = (
            (Symptom.LAYOUT, self._layout),
            (Symptom.ROUNDING, self._known_rounding),
            (Symptom.OFFSET, self._offset),
            (Symptom.WRAPAROUND, self._wraparound),
        )
        yield from ((kind, text) for kind, test in tests if (text := test()))
        places = [*self._some_channels(self.channel), *self._border()]
        if not (places or self.context.image) and self.space:  # the columns of a batched product
            places += self._some_channels(self.wrong.ndim - 1)
        yield from ((kind, text) for _, kind, text in sorted(places))
        yield from self._whole_channels()
        if self.codes and self.largest == 1 and self.expected.itemsize <= 2:
            yield Symptom.ROUNDING, f"{self._steps()} No known rounding gives these codes."
        yield (
            Symptom.UNKNOWN,
            f"{self.count} of {self.wrong.size} elements differ, in no known way.",
        )

    def _layout(self) -> str:
        expected, found = map(self.stored.turned, (self.expected, self.found))
        text = _transposition(expected, found, _STRAYS * self.count, self.loosely)
        return text.replace(_CHANNELS_LAST, "") if self.stored.move else text

    def _steps(self) -> str:
        ups, downs = (self.expected[sign * self.errors > 0] for sign in (1, -1))
        if not ups.size or not downs.size:
            direction = "up" if ups.size else "down"
        elif self.count > 8 and ups.max() <= downs.min():
            direction = "towards the zero point"
        elif self.count > 8 and ups.min() >= downs.max():
            direction = "away from the zero point"
        else:
            direction = f"{ups.size} up and {downs.size} down"
        reach = "one step" if self.largest == 1 else f"up to {self.largest:.0f} steps"
        return f"{self.count} of {self.wrong.size} codes are off by {reach}, {direction}."

    @cached_property
    def roundings(self) -> tuple[tuple[str, ...], int]:
        """The known roundings that would match, and how many elements they would leave wrong."""
        if self.context.trace is None:
            return (), 0
        return nearest_roundings(self.context.trace, self.found, _STRAYS * self.count)

    def _known_rounding(self) -> str:
        names, left = self.roundings
        if not names:
            return ""
        titles = " or ".join(f"{name} rounding" if name in _ADVICE else name for name in names)
        text = f"{f'All but {left}' if left else 'It'} would match with {titles}."
        advice = _ADVICE.get(names[0], "") if self.context.dumped and not left else ""
        return " ".join(filter(None, (self._steps() if self.codes else "", text, advice)))

    def _offset(self) -> str:
        if not (self.codes or is_float(self.expected.dtype)) or not math.isfinite(self.largest):
            return ""
        free = self.unclamped if self.codes and self.unclamped.sum() > 2 else np.True_
        offset = float(np.median(self.errors[free]))
        if not self.codes:
            moved = self.expected.astype(FLOAT64) + offset
            same = offset and not _wrong(moved.astype(self.found.dtype), self.found).any()
            return f"Every element is off by {offset:+.4g}." if same else ""
        low, high = integer_range(self.expected.dtype)
        span, offset = high - low + 1.0, float(round(offset))
        rests = np.abs(self.errors - offset) % span
        if span <= 2**16 and np.all(np.abs(self.errors % span - span / 2) <= self.ties):
            name = f"int{8 * self.expected.itemsize}"
            cause = f"as when {name} is read as u{name}, or the reverse"
            return f"Every code is off by {span / 2:.0f}, {cause}."
        cut_short = (self.errors * offset >= 0) & (np.abs(self.errors) <= abs(offset))
        strays = np.count_nonzero((rests > self.ties) & (free | ~cut_short))
        if not offset or strays > _STRAYS * self.count:
            return ""
        cause = "zero point or bias" if self.expected.itemsize <= 2 else "bias"
        return f"Every unclamped element is off by {offset:+.0f}, as with a wrong {cause}."

    def _wraparound(self) -> str:
        if not self.codes:
            return ""
        low, high = integer_range(self.expected.dtype)
        off = self.errors[self.wrong]
        if self.expected.itemsize > 2:
            widths = range(min(8 * self.expected.itemsize, 48) - 1, 15, -1)
            bits = next((n for n in widths if not (off % 2**n).any()), 0)
            return f"The errors are multiples of 2^{bits}: the sums have wrapped." * (bits > 0)
        clamped = np.isin(self.expected[self.wrong].astype(FLOAT64), (low, high))
        far = np.abs(off[clamped]).max(initial=0) > (high - low + 1) / 2
        if clamped.mean() < 1 - _STRAYS or not far:
            return ""
        return f"{clamped.sum()} codes that should saturate have wrapped around instead."

    def _share(self, region: Array) -> float:
        """Of the elements that could be wrong, which those in a flat clamp hardly can."""
        possible = self.faulty | (self.expected != self.expected.min())
        return float((possible & region).sum() / possible.sum())

    def _along(self, axis: int) -> Array:
        """Which indices of an axis have a wrong element, shaped to broadcast."""
        others = tuple(other for other in range(self.wrong.ndim) if other != axis)
        return np.asarray(self.faulty.any(others, keepdims=True))

    def _some_channels(self, axis: int) -> Iterator[tuple[float, Symptom, str]]:
        if self.wrong.ndim < 2:
            return
        hit = self._along(axis)
        channels, share = np.flatnonzero(hit), self._share(hit)
        chance = math.log(math.comb(hit.size, channels.size))
        chance += (count := self.faulty.sum()) * math.log(share)
        whole = channels.size == 1 and count * hit.size == self.wrong.size > hit.size
        gross = not self.codes or self.largest > 1
        if (chance < _CHANCE or whole) and share <= (0.97 if gross else 0.5):
            which = f"channel{'s' * (channels.size > 1)} {_listed(channels)}"
            where = f"{which} of {hit.size}, on axis {self.stored.axis(axis, self.wrong.ndim)}"
            yield share, Symptom.CHANNEL, f"It differs only in {where}."

    def _border(self) -> Iterator[tuple[float, Symptom, str]]:
        shape = self.wrong.shape
        if not (axes := [axis for axis in self.space if shape[axis] > 2]):
            return
        depth = np.array(max(shape))
        for axis in axes:
            index = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
            depth = np.minimum(depth, np.minimum(index, index[::-1]))
        width = int(np.broadcast_to(depth, shape)[self.faulty].max()) + 1
        share = self._share(depth < width)
        thin = width <= max(1, min(shape[axis] for axis in axes) // 4)
        if thin and self.faulty.sum() * math.log(share) < _CHANCE:
            text = f"It differs only within {width} of the border, as with wrong padding."
            yield share, Symptom.BORDER, text

    def _whole_channels(self) -> Iterator[tuple[Symptom, str]]:
        if self.wrong.ndim < 2 or self.wrong.size < 4 * self.wrong.shape[self.channel]:
            return
        expected, found, off, free = (
            np.moveaxis(x, self.channel, 0).reshape(x.shape[self.channel], -1)
            for x in (self.expected, self.found, self.errors, self.unclamped)
        )
        if text := _reordering(expected, found, self.loosely):
            yield Symptom.CHANNEL, text
        rows = [row[kept] for row, kept in zip(off, free, strict=True) if kept.any()]
        middles = np.array([np.median(row) for row in rows])
        slack = 1 if self.codes else self.largest / 100  # a bias need not be worth whole steps
        if not rows or not slack < np.abs(middles).max():
            return
        if any(np.abs(row - x).max() > slack for row, x in zip(rows, middles, strict=True)):
            return
        if np.ptp(middles) > slack:
            yield (
                Symptom.CHANNEL,
                "Each channel is off by its own constant, as with a wrong bias.",
            )
        else:
            yield (
                Symptom.OFFSET,
                f"It is off by about {off[free].mean():+.3g}, as with a wrong bias.",
            )

    def examples(self) -> tuple[Example, ...]:
        """The first, the last and some between."""
        stored = self.stored
        wrong, expected, found = map(stored.turned, (self.wrong, self.expected, self.found))
        places = np.flatnonzero(wrong)
        chosen = np.unique(places[np.linspace(0, places.size - 1, _EXAMPLES).astype(int)])
        number = float if is_float(expected.dtype) else int
        size = math.prod(stored.shape)  # one multiplier in a dump may stand for every channel's
        return tuple(
            Example(
                tuple(map(int, np.unravel_index(place % size, stored.shape))),
                *(number(x.flat[place]) + stored.offset for x in (expected, found)),
            )
            for place in chosen
        )

    def heatmaps(self) -> tuple[Heatmap, ...]:
        """The plane of the last two spatial axes, and a strip for each other axis.

        A matrix is a plane too, and has a strip for its channels as well.
        """
        wrong = self.stored.turned(self.wrong)
        space = [self.stored.axis(axis, wrong.ndim) for axis in self.space]
        long = [axis for axis, size in enumerate(wrong.shape) if size > 1]
        plane = [axis for axis in long if axis in space or len(long) == 2][-2:]
        channel = self.stored.axis(self.channel, wrong.ndim)
        strips = [[axis] for axis in long if axis not in plane or axis == channel]
        return tuple(Heatmap.of(wrong, *axes) for axes in [plane] * bool(plane) + strips)
