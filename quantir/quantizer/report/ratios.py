"""Compares a quantized model's outputs with the float model's, in decibels, whatever their type."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from quantir.data.array_files import flattened
from quantir.importer.ordering import names_read
from quantir.quantizer.calibration.statistics import FILL_LEVEL
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.quantizer.report.channel_errors import ChannelErrors
from quantir.runtime.ir.dtypes import FLOAT64, Array, is_float, is_integer

FLOOR = 10
"""In decibels. The error is then a third of the signal, and classifiers lose several points."""
POOR = 15
"""The error is then over a sixth of the signal."""
GOOD = 20
"""And here a tenth."""
_FEWEST = 32  # values, for their spread to mean something
_MASK = 64  # times the other values
_REORDER = ("NonMaxSuppression", "NonZero", "TopK", "Unique")


class Output(NamedTuple):
    sources: frozenset[str]
    """For one that is decided from floats, as an ArgMax is, those."""
    is_ordered: bool
    """False if the least error can change the order or the number of its elements."""
    is_random: bool


def read_outputs(
    root: Network, quantized: Collection[SourceNode], masked: Collection[str] = ()
) -> dict[str, Output]:
    """In the place of a tensor that is `masked`, those before it are sources."""
    plain, found = Output(frozenset(), True, False), dict[str, Output]()
    affected: set[str] = set()
    for node in root.nodes:
        read = set(names_read(node.proto))
        before = [found.get(name, plain) for name in read]
        if node.origin.operator in ("Shape", "Size") and all(x.is_ordered for x in before):
            continue
        if node in quantized or node in root.branches or read & affected:
            affected.update(filter(None, node.proto.output))
        inner = [op for each in node.ops for g in each.subgraphs().values() for op in g.walk()]
        is_random = any(x.is_random for x in before)
        is_random |= not all(op.primitive.deterministic for op in (*node.ops, *inner))
        decides = node.origin.operator in (*_REORDER, "Range")  # a nested Range counts sizes
        decides |= any(op.origin and op.origin.operator in _REORDER for op in inner)
        reorders = is_random or (decides and node.key in affected)
        is_ordered = not reorders and all(x.is_ordered for x in before)
        floats = filter(root.is_activation, read & affected - found.keys())
        sources = frozenset(floats).union(*(x.sources for x in before))
        for name in filter(None, node.proto.output):
            if name in masked or not (is_ordered and root.is_activation(name)):
                found[name] = Output(sources, is_ordered, is_random)
    return {name: found.get(name, plain) for name in root.outputs}


class Ratios:
    """Each output's signal-to-noise ratio over several runs."""

    def __init__(self, outputs: Mapping[str, Output]) -> None:
        self._outputs = outputs
        self._errors: dict[str, dict[str, _Error]] = defaultdict(partial(defaultdict, _Error))

    def add(self, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
        """Both have the outputs, and `actual` those of their sources that its model has."""
        for name in actual:
            output, ours = self._outputs.get(name), flattened({name: actual[name]})
            for key, exact in flattened({name: expected[name]}).items():
                if is_float(exact.dtype) or not (output and output.is_random):
                    ordered = output is None or output.is_ordered
                    self._errors[name][key].add(ours.get(key, np.empty(0)), exact, ordered)

    def merge(self, other: Self) -> None:
        for name, errors in other._errors.items():
            for key, error in errors.items():
                self._errors[name][key].merge(error)

    def decibels(self) -> dict[str, float]:
        """That of the sources, if there are any. A stricter figure counts only below the floor."""
        found = {}
        for name, output in self._outputs.items():
            sources = [x.figures() for each in output.sources for x in self._errors[each].values()]
            for key, error in (self._errors[name] or {name: _Error()}).items():
                own = error.figures()
                strict = (x for each in (own, *sources) for x in each if not x >= FLOOR)
                figures = [*(each[0] for each in sources or [own]), *strict]
                found[key] = float(np.min(figures))  # which keeps NaN
        return found


class _Error:
    """Of one tensor."""

    def __init__(self) -> None:
        self._samples: list[Array] = []  # the signal and the noise of each
        self._count, self._total, self._is_probability = 0, 0.0, True
        self._labels, self._wrong = Counter[object](), 0
        self._channels: dict[tuple[int, int], ChannelErrors] = defaultdict(ChannelErrors)
        self._unmasked = np.zeros(2)  # the signal and the noise of what lies beside a mask

    @np.errstate(all="ignore")
    def add(self, actual: Array, exact: Array, ordered: bool) -> None:
        ordered = ordered and actual.shape == exact.shape
        if not is_float(exact.dtype):
            self._labels.update(dict(zip(*np.unique(exact, return_counts=True), strict=True)))
            self._wrong += int(np.sum(actual != exact if ordered else ~np.isin(exact, actual)))
        if not (exact.size and (is_float(exact.dtype) or is_integer(exact.dtype))):
            return
        ours, wide = actual.astype(FLOAT64), exact.astype(FLOAT64)
        if not ordered:  # as two distributions
            ours, wide = np.sort(ours, None) if ours.size else np.zeros(1), np.sort(wide, None)
            ours = ours[np.arange(wide.size) * ours.size // wide.size]
        if not (finite := np.isfinite(wide)).all():  # as in a mask
            ours, wide = (np.where(finite, x, 0) for x in (ours, wide))
        if ordered and is_float(exact.dtype):
            self._add_unmasked(ours, wide)
            self._add_channels(*(x if x.ndim > 1 else x.reshape(-1, 1) for x in (ours, wide)))
        rows = (x.reshape(len(x) if x.ndim > 1 else 1, -1) for x in (wide, ours - wide))
        self._samples.append(np.stack([np.einsum("ij,ij->i", x, x) for x in rows]))
        self._count, self._total = self._count + wide.size, self._total + wide.sum()
        self._is_probability &= bool(0 <= wide.min() <= wide.max() <= 1)

    def merge(self, other: Self) -> None:
        self._samples += other._samples
        self._count, self._total = self._count + other._count, self._total + other._total
        self._is_probability &= other._is_probability
        self._labels.update(other._labels)
        self._wrong += other._wrong
        self._unmasked += other._unmasked
        for key, channels in other._channels.items():
            self._channels[key].merge(channels)

    def _add_unmasked(self, ours: Array, exact: Array) -> None:
        kept = exact > FILL_LEVEL
        if _MASK * np.abs(exact[kept]).max(initial=0) < -exact.min():
            self._unmasked += [np.square(x[kept]).sum() for x in (exact, ours - exact)]

    def _add_channels(self, ours: Array, exact: Array) -> None:
        for axis in {1, exact.ndim - 1}:
            size = exact.shape[axis]
            rows = (np.moveaxis(x, axis, 0).reshape(size, -1) for x in (ours, exact))
            self._channels[axis, size].add(*rows)

    def figures(self) -> list[float]:
        """The ratio, or a quiet part's. Then stricter ones, which an offset cannot raise."""
        signals, noises = np.concatenate([np.zeros((2, 0)), *self._samples], 1)
        signal, noise = signals.sum(), noises.sum()
        spread = signal - self._total**2 / max(self._count, 1)
        varies = self._count >= _FEWEST and spread > 1e-12 * signal
        if count := self._labels.total():
            # Against the best constant guess, with room for a few near ties among few labels.
            guessed = count - max(self._labels.values()) + math.sqrt(count) + 3
            as_numbers = _decibels(spread, noise) if varies else -math.inf
            return [max(2 * _decibels(guessed, self._wrong), as_numbers)]
        parts = [(signal, noise), *[tuple(self._unmasked)] * bool(self._unmasked[0])]
        parts += [part for each in self._channels.values() for part in each.quiet_parts()]
        found = [float(np.min([_decibels(*x) for x in parts]))]
        found += [_decibels(spread, noise)] * int(varies)
        if varies and not self._is_probability:  # most of those may rightly round to zero
            shares = np.sort(noises[signals > 0] / signals[signals > 0])
            found.append(_decibels(1, shares[len(shares) // 2]))
        if min(found) >= FLOOR:  # or else every channel is poor, and that is no secret
            found += [_decibels(*x) for each in self._channels.values() for x in each.doubts()]
        return found


@np.errstate(all="ignore")
def _decibels(signal: float, noise: float) -> float:
    return float(10 * np.log10(signal / noise)) if noise else math.inf


def worst(decibels: Iterable[float]) -> float:
    return min((-math.inf if math.isnan(x) else x for x in decibels), default=math.inf)
