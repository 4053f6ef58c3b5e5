"""Measures a quantized model's error, each layer's part in it, and which layers a target needs."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from quantir.array_files import flattened
from quantir.model import load
from quantir.quantizer.data import Batch
from quantir.quantizer.layers import Layer
from quantir.quantizer.network import Node
from quantir.quantizer.plan import Plan
from quantir.quantizer.progress import progress_bar
from quantir.quantizer.scheme import Built, Scheme, layers_of
from quantir.quantizer.taps import Listener, Tapped
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import FLOAT64, Array, is_float
from quantir.runtime.limits import active_limits

_RANKING_WORK = 3e11  # multiply-adds: ranking runs the float model once for each layer
_RANKING_BATCHES = 4


class ScoredOn(StrEnum):
    EVALUATION = "evaluation"
    HELD_BACK = "held back"
    CALIBRATION = "calibration"


@dataclass(frozen=True)
class Scores:
    scored_on: ScoredOn
    batches: Sequence[Batch]
    decibels: Mapping[str, float]
    ranking: Mapping[Node, float] | None


class _Ratios:
    """Each float output's signal-to-noise ratio over several runs."""

    def __init__(self) -> None:
        self._signal: dict[str, float] = defaultdict(float)
        self._noise: dict[str, float] = defaultdict(float)

    @np.errstate(all="ignore")
    def add(self, actual: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
        actual = flattened(actual)
        for name, exact in flattened(expected).items():
            if is_float(exact.dtype):
                wide = exact.astype(FLOAT64).ravel()
                comparable = name in actual and actual[name].shape == exact.shape
                error = actual[name].ravel() - wide if comparable else np.full(1, math.nan)
                self._signal[name] += wide @ wide
                self._noise[name] += error @ error

    @np.errstate(all="ignore")
    def decibels(self) -> dict[str, float]:
        return {
            name: float(10 * np.log10(self._signal[name] / noise)) if noise else math.inf
            for name, noise in self._noise.items()
        }


def worst(decibels: Mapping[str, float]) -> float:
    return min((-math.inf if math.isnan(x) else x for x in decibels.values()), default=math.inf)


class Scorer:
    def __init__(self, scheme: Scheme[Plan], batches: Sequence[Batch]) -> None:
        self.scheme, self.batches = scheme, batches

    def measure(self, scored_on: ScoredOn) -> tuple[Built, Scores]:
        """Build the model and score it. With a target, it is the model that meets that."""
        options = self.scheme.options
        target = options.target_db
        if target is not None and not self.batches:
            raise InputError("a target needs data to measure on: give batches or evaluation")
        built = self.scheme.build({})
        decibels, ranking = self._score(built), None
        needed = bool(options.rank) or (target is not None and worst(decibels) < target)
        if decibels and (needed or options.rank is None):
            ranking = self._rank(built, always=needed)
        if target is not None:
            built, decibels = self._reach(target, built, decibels, ranking or ())
        return built, Scores(scored_on, self.batches, decibels, ranking)

    def _score(self, built: Built) -> dict[str, float]:
        ratios, limits = _Ratios(), active_limits()
        if self.batches:
            original = Tapped(self.scheme.root, (), whole=True)
            changed = load(built.serializer.file(), limits=limits)
            with progress_bar(
                "Scoring", len(self.batches), self.scheme.options.progress
            ) as advance:
                for batch in self.batches:
                    expected = original.run(batch, lambda *_: None)
                    ratios.add(changed.run(batch.inputs), expected)
                    advance(1)
        return ratios.decibels()

    def _rank(self, built: Built, *, always: bool) -> dict[Node, float] | None:
        """The worst output's ratio with each layer quantized alone, from the lowest up.

        None if that is much work, unless it is `always` wanted.
        """
        layers = [layer for layer in layers_of(built.plans) if layer.product]
        names = {layer: self._names(layer, built) for layer in layers}
        model = Tapped(self.scheme.root, {n for each in names.values() for n in each}, whole=True)
        ratios, work, sizes = {layer: _Ratios() for layer in layers}, 0, dict[str, int]()
        for index, batch in enumerate(self.batches[:_RANKING_BATCHES]):
            sizes.clear()
            expected = model.run(batch, lambda name, x: sizes.update({name: x.size}))
            reached = [layer for layer in layers if names[layer][1] in sizes]
            work += len(reached) * sum(sizes[names[x][1]] * x.weight[0].size for x in reached)
            if work > _RANKING_WORK and index:
                break
            if work > _RANKING_WORK and not always:
                return None
            with progress_bar("Ranking", len(reached), self.scheme.options.progress) as advance:
                for layer in reached:
                    ratios[layer].add(model.run(batch, self._alone(layer, *names[layer])), expected)
                    advance(1)
        found = {layer.node: worst(each.decibels()) for layer, each in ratios.items()}
        return dict(sorted(found.items(), key=lambda item: item[1]))

    def _names(self, layer: Layer, built: Built) -> tuple[str, str]:
        network = layer.node.network
        plan = next(plan for plan in built.plans if plan.network is network)
        return network.prefix + layer.input, network.prefix + plan.result_of(layer)

    def _alone(self, layer: Layer, source: str, result: str) -> Listener:
        inputs: list[Array] = []

        def listener(name: str, x: Array) -> Array | None:
            if name == source:
                inputs.append(x.copy())
            return self.scheme.simulate(layer, inputs.pop()) if name == result else None

        return listener

    def _reach(
        self, target: float, built: Built, decibels: dict[str, float], ranking: Iterable[Node]
    ) -> tuple[Built, dict[str, float]]:
        """Raise the precision of the worst layers: by bisection, as few as meet the target."""
        if not decibels:
            raise InputError("a target in decibels needs a model with a float output")
        nodes = [*ranking, *(node for plan in built.plans for node in plan.tables)]
        raises, best = nodes * self.scheme.levels, [(built, decibels)]

        def suffices(count: int) -> bool:
            candidate = self.scheme.build(Counter(raises[:count]))
            if met := worst(scores := self._score(candidate)) >= target:
                best[0] = candidate, scores
            return met

        if worst(decibels) < target:
            # Few layers usually do, and the last count leaves nothing quantized.
            low, high = 1, 1
            while high < len(raises) and not suffices(high):
                low, high = high + 1, 2 * high
            bisect_left(range(low, min(high, len(raises))), True, key=suffices)
        if worst(best[0][1]) < target:
            raise InputError(
                f"{target:g} dB is out of reach with any layer quantized:"
                f" with all of them, the worst output has {worst(decibels):.1f} dB"
            )
        return best[0]
