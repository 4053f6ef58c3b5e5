"""Tries several ratios and clippings for each family of tensors, and keeps the least noisy."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.calibration.progress import progress_bar
from quantir.quantizer.calibration.ranges import Range
from quantir.quantizer.calibration.shortening import find_head
from quantir.quantizer.calibration.workers import each_batch
from quantir.quantizer.options import Options
from quantir.quantizer.planning.alignment import Family, Group
from quantir.quantizer.planning.layers import Layer
from quantir.quantizer.planning.network import Network
from quantir.quantizer.schemes.scheme import Widening
from quantir.quantizer.tuning.effects import FACTORS, Candidate, Effect, Effects
from quantir.quantizer.tuning.fitting import (
    ONE_SCALE,
    WITHOUT_DATA,
    Fit,
    Softening,
    fit,
    fitted_ranges,
)
from quantir.quantizer.tuning.flat import useful_range
from quantir.quantizer.tuning.gradients import Gradients
from quantir.runtime.ir.dtypes import FLOAT32, Array

_SOFTENINGS = [Softening(power) for power in (0.25, 0.5, 0.75, 1)]
_ELEMENTS = 2e8  # of all tensors together. No further batch is measured after so many
_WEIGHT_STEPS = 100  # up to the largest weight. Keeping pairs from saturating costs some of 127
_THRIFT = 0.1  # ratios that need nodes of their own are left out, up to this share of more noise
_NOISY = 0.01  # more noise than this, 20 dB, is no excuse for yet more
_INSISTENCE = 1.5  # ratios that were asked for may give so many times the noise
_ENOUGH = 64  # values of a channel, to tell its range if no other sample can confirm it


class Choice(NamedTuple):
    softening: Softening = ONE_SCALE
    factors: Sequence[tuple[float, float]] = ()
    """For the ends of each group's range."""
    noises: Sequence[float] = ()
    """What each group's codes give the outputs."""
    noise: float = 0
    """With that of the weights that read them."""


class Tuner:
    """`ranges` are those that the batches to measure on are not yet part of, if any can be."""

    def __init__(
        self, families: Iterable[Family], ranges: Mapping[str, Range], options: Options
    ) -> None:
        self._options, self._codes = options, options.codes
        self._fits = {
            family: {each: self._fit(family, ranges, each) for each in self._softenings(family)}
            for family in families
        }
        self._effects: dict[str, Effect] = {}
        self._count = self._others = 0
        self._heads: set[str] = set()
        self.is_plain = False
        """Whether to set the choices aside, for one scale and no clipping."""
        self._choices = {
            family: Choice(WITHOUT_DATA if self._is_asked(family) else ONE_SCALE)
            for family in self._fits
        }

    @property
    def has_measured(self) -> bool:
        return self._count > 0

    def ranges(self, seen: Mapping[str, Range]) -> dict[str, Range]:
        """The choices, applied to ranges that may have grown since."""
        found = dict(seen)
        for family, choice in self._choices.items():
            softening, factors, *_ = Choice() if self.is_plain else choice
            if not family.network.own(seen).keys() >= {*family.deciders.values()}:
                continue  # a branch that only some samples of a batch took by themselves
            ratios, bounds = self._fit(family, seen, softening)
            if ratios is None and not self._options.clips:
                continue
            for index, (group, pair) in enumerate(zip(family.groups, factors, strict=False)):
                # Room to spare was for such values as have now been seen.
                earlier = np.multiply(self._fits[family][softening].bounds[index], pair)
                low, high = np.multiply(bounds[index], np.minimum(pair, 1))
                lowest, highest = np.clip(earlier, *group.bounds)
                bounds[index] = min(low, lowest), max(high, highest)
            own = fitted_ranges(family, family.network.own(seen), Fit(ratios, bounds))
            found |= {family.network.prefix + name: entry for name, entry in own.items()}
        return found

    def measure(
        self, root: Network, outputs: Collection[str], batches: Sequence[Batch], *, others: int
    ) -> None:
        """The ranges are from so many `others`, or with 0 from these batches themselves."""
        axes, candidates = {}, defaultdict(list)
        for family, fits in self._fits.items():
            prefix = family.network.prefix
            for name, channels in family.channels.items():
                axes[prefix + name] = channels and channels.axis
            for layer in family.readers:
                axes[prefix + layer.output] = axes.get(prefix + layer.output, layer.writes.axis)
            for ratios, bounds in fits.values():
                for group, (low, high) in zip(family.groups, bounds, strict=True):
                    for name in group.rounded:
                        own = None if ratios is None else ratios[family.places[name]]
                        candidates[prefix + name].append(self._candidate(low, high, own))
        effects = Effects(Gradients(root, axes, outputs), axes, candidates)
        with progress_bar("Tuning", len(batches), self._options.progress) as advance:
            for found in each_batch(effects.measure, batches, self._options.executor):
                for name, effect in found.items():
                    if self._effects.setdefault(name, effect) is not effect:
                        self._effects[name].add(effect)
                self._count += 1
                advance(1)
                if sum(effect.size for effect in self._effects.values()) > _ELEMENTS:
                    break
        self._others = others
        if self._options.integer_only and batches:
            self._heads = find_head(root.graph, batches[0]).tensors
        self._choose()

    def widenings(self) -> list[Widening]:
        """A tensor of each group, from the one that 16 bits help most for what they cost."""
        found = []
        work = sum(self._work(layer) for family in self._choices for layer in family.readers) or 1
        total = sum(choice.noise for choice in self._choices.values()) or 1
        for family, choice in self._choices.items():
            for group, noise in zip(family.groups, choice.noises or repeat(0), strict=False):
                layers = (layer for layer in family.readers if layer.input in group.members)
                name = family.network.prefix + group.members[0]
                found.append(Widening(name, noise / total, sum(map(self._work, layers)) / work))
        return sorted(found, key=lambda each: -each.noise / (1 / len(found) + each.work))

    def _is_asked(self, family: Family) -> bool:
        return family.size > 1 and self._options.needs_ratios(folded=family.is_folded)

    def _softenings(self, family: Family) -> list[Softening]:
        options = self._options
        if family.size == 1 or not options.allows_ratios(folded=family.is_folded):
            return [ONE_SCALE]
        return [ONE_SCALE, *_SOFTENINGS]

    def _fit(self, family: Family, ranges: Mapping[str, Range], softening: Softening) -> Fit:
        def limits(name: str, entry: Range) -> tuple[float, float]:
            ends = float(entry.low.min()), float(entry.high.max())
            return useful_range(family.network, name, *ends) if self._options.clips else ends

        return fit(family, family.network.own(ranges), softening, self._codes, limits)

    def _candidate(self, low: float, high: float, ratios: Array | None) -> Candidate:
        if self._codes.symmetric:
            low, high = -max(-low, high), max(-low, high)
        return Candidate(low, high, ratios, self._codes.steps)

    def _choose(self) -> None:
        gains = []
        for family, fits in self._fits.items():
            found = [self._judge(family, index, each) for index, each in enumerate(fits)]
            if not any(choice.noise for choice in found):  # no batch has shown what it does
                continue
            plain, *others = (x for x in found if self._is_trusted(family, x.softening))
            best = min(others or [plain], key=lambda choice: choice.noise)
            if plain.noise * (_INSISTENCE if self._is_asked(family) else 1) <= best.noise:
                best = plain
            self._choices[family] = best
            if best is not plain and not (family.is_folded or self._is_asked(family)):
                size = sum(effect.size for effect in self._measured(family, family.places))
                gains.append((plain.noise - best.noise, size, family, plain))
        noise = sum(choice.noise for choice in self._choices.values())
        allowance = _THRIFT * min(noise, _NOISY * self._count)
        for gain, _, family, plain in sorted(gains, key=lambda each: each[0] / each[1]):
            if gain <= allowance:
                allowance -= gain
                self._choices[family] = plain

    def _is_trusted(self, family: Family, softening: Softening) -> bool:
        """On the samples that it was calibrated on, the closest fit would always win."""
        sizes = (x.size // len(x.gain) for x in self._measured(family, family.places))
        return bool(self._others) or softening.power <= (min(sizes, default=0) >= _ENOUGH) / 2

    def _judge(self, family: Family, index: int, softening: Softening) -> Choice:
        ratios, bounds = self._fits[family][softening]
        groups = zip(family.groups, bounds, strict=True)
        factors, noises = zip(*(self._clip(family, *each, index) for each in groups), strict=True)
        noise = sum(noises)
        for layer in family.readers:
            own = None if ratios is None else ratios[family.places[layer.input]]
            noise += self._weight_noise(layer, own)
        return Choice(softening, factors, noises, noise)

    def _clip(
        self, family: Family, group: Group, ends: tuple[float, float], index: int
    ) -> tuple[tuple[float, float], float]:
        """The best factors for the ends of a group's range, and the noise with those."""
        effects = self._measured(family, group.rounded)
        rounding = sum(effect.rounding[index] for effect in effects)
        if not (rounding and self._options.clips and self._others):
            return (1, 1), rounding
        low, high, *_ = self._candidate(*ends, None)
        clipping = sum(effect.clipping[index] for effect in effects)
        # Calibration has seen a value at each end, which the batches here may lack. It counts
        # twice as often as it came, since new data will have worse ones.
        usual = sum(effect.gain.sum() / effect.size for effect in effects)
        usual *= min(2 * self._count / self._others, 1)
        clipping += usual * np.square(np.outer([low, high], np.maximum(1 - FACTORS, 0)))
        widths = np.add.outer(-low * FACTORS, high * FACTORS) / (high - low)
        noise = rounding * np.square(widths) + np.add.outer(*clipping)
        if self._codes.symmetric:
            noise[~np.eye(len(FACTORS), dtype=bool)] = np.inf
        # Whoever reads an output may care for its extremes alone, and short sequences need theirs.
        if group.is_last or not self._heads.isdisjoint(group.members):
            noise[FACTORS < 1] = noise[:, FACTORS < 1] = np.inf
        below, above = np.unravel_index(noise.argmin(), noise.shape)
        return (float(FACTORS[below]), float(FACTORS[above])), float(noise.min())

    def _weight_noise(self, layer: Layer, ratios: Array | None) -> float:
        """From rounding a layer's weights, which have the ratios of its input's channels."""
        prefix = layer.node.network.prefix
        source, result = (self._effects.get(prefix + x) for x in (layer.input, layer.output))
        if source is None or result is None:
            return 0
        ratios = np.ones(layer.reads.size, FLOAT32) if ratios is None else ratios
        energies = np.resize(source.squares, len(ratios)) * len(source.squares) / source.size
        largest = np.abs(layer.weight * layer.along_inputs(ratios)).reshape(len(layer.weight), -1)
        terms = layer.along_inputs(energies / np.square(ratios)).sum(1).ravel()
        variances = np.square(largest.max(1) / _WEIGHT_STEPS) / 12 * terms * layer.weight[0, 0].size
        gains = np.resize(result.gain, len(variances)) * len(result.gain) / len(variances)
        return float(gains @ variances)

    def _work(self, layer: Layer) -> int:
        result = self._effects.get(layer.node.network.prefix + layer.output)
        return result.size * layer.weight[0].size if result else 0

    def _measured(self, family: Family, names: Iterable[str]) -> list[Effect]:
        return [x for name in names if (x := self._effects.get(family.network.prefix + name))]
