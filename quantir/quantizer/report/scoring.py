"""Measures a quantized model's error, each layer's part in it, and which need more precision."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum

from quantir.model import Model, import_whole
from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.calibration.made_up import made_up, takes_tokens
from quantir.quantizer.calibration.progress import progress_bar
from quantir.quantizer.calibration.taps import Listener, Tapped
from quantir.quantizer.planning.layers import Layer
from quantir.quantizer.planning.network import SourceNode
from quantir.quantizer.planning.plan import Plan
from quantir.quantizer.report.ratios import FLOOR, Ratios, read_outputs, worst
from quantir.quantizer.schemes.scheme import Built, Scheme, layers_of
from quantir.quantizer.schemes.static import Static
from quantir.runtime.engine import Engine
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.limits import active_limits

_RANKING_WORK = 3e11  # multiply-adds: ranking runs the float model once for each layer
_RANKING_BATCHES = 4
_FLOOR_ON_NOISE = 1  # dB: a sound language model of 4 bits keeps little more on random tokens


class ScoredOn(StrEnum):
    EVALUATION = "evaluation"
    HELD_BACK = "held back"
    CALIBRATION = "calibration"
    MADE_UP = "made up"


@dataclass(frozen=True)
class Scores:
    scored_on: ScoredOn
    batches: Sequence[Batch]
    decibels: Mapping[str, float]
    ranking: Mapping[SourceNode, float] | None = None

    @property
    def worst(self) -> float:
        return worst(self.decibels.values())


class Scorer:
    def __init__(self, scheme: Scheme[Plan], batches: Sequence[Batch], on: ScoredOn) -> None:
        """Without `batches`, it makes some up."""
        self.scheme, self.batches, self.on = scheme, batches, on if batches else ScoredOn.MADE_UP
        root = scheme.root
        self._outputs = read_outputs(root, set(scheme.plans[root].quantized_nodes()))
        sources = {name for output in self._outputs.values() for name in output.sources}
        self._watched = [*self._outputs, *sorted(sources - self._outputs.keys())]
        if batches:
            self._original = Tapped(root, (), self._watched)
        else:  # native kernels would copy the weights, which does not pay for a run or two
            ranges = scheme.ranges if isinstance(scheme, Static) else {}
            self._original = Tapped(root, ranges, self._watched, "numpy")
            has_floor = scheme.options.target_db is None or scheme.options.target_db > 0
            with suppress(*[] if has_floor else [InputError]):
                self.batches = made_up(root.graph, self._original, ranges)

    def measure(self) -> tuple[Built, Scores]:
        """The model that reaches the target, or else the floor, and its scores."""
        target = self.scheme.options.target_db
        if self.on is ScoredOn.MADE_UP and (target or 0) > FLOOR:
            raise InputError("a target needs data to measure on: give batches or evaluation")
        built = self.scheme.build({})
        if not built.layer_count:
            raise InputError("there is nothing to quantize: no batch takes a branch with a layer")
        scores = self.score(built)
        if target is None:
            noisy = self.on is ScoredOn.MADE_UP and self.scheme.options.weight_bits == 4
            target = _FLOOR_ON_NOISE if noisy and takes_tokens(self.scheme.root.graph) else FLOOR
        return (built, scores) if scores.worst >= target else self._reach(target, built, scores)

    def score(self, built: Built) -> Scores:
        """The model is imported even if there is nothing to run it on."""

        def clip(name: str, x: Array) -> Array | None:
            """Made-up inputs leave the ranges of real data, so then only rounding counts."""
            return built.activations[name].clipped(x) if name in built.activations else None

        ratios, limits = Ratios(self._outputs), active_limits()
        graph = import_whole(built.serializer.file(), True, limits)
        if self.batches:
            names = tuple(filter(graph.tensors.__contains__, self._watched))
            graph = replace(graph, outputs=tuple(map(graph.tensors.__getitem__, names)))
            options = self.scheme.options
            unpacked = self.on is ScoredOn.MADE_UP and options.scheme == "weights"
            engine = Engine("numpy" if unpacked else "auto", None, limits)
            changed = Model(replace(graph, output_names=names), engine)
            with progress_bar("Scoring", len(self.batches), options.progress) as advance:
                for batch in self.batches:
                    ratios.add(changed.run(batch.inputs), self._original.run(batch, clip))
                    advance(1)
        return Scores(self.on, self.batches, ratios.decibels() if self.batches else {})

    def rank(self, built: Built, *, always: bool) -> dict[SourceNode, float] | None:
        """The worst output's ratio with each layer quantized alone, from the lowest up.

        None if that is much work, unless it is `always` wanted.
        """
        layers = [layer for layer in layers_of(built.plans) if layer.product]
        names = {layer: self._names(layer, built) for layer in layers}
        model = Tapped(
            self.scheme.root, {n for each in names.values() for n in each}, self._watched
        )
        ratios, work, sizes = (
            {layer: Ratios(self._outputs) for layer in layers},
            0,
            dict[str, int](),
        )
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
        found = {layer.node: worst(each.decibels().values()) for layer, each in ratios.items()}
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

    def _reach(self, target: float, built: Built, scores: Scores) -> tuple[Built, Scores]:
        """Raise the precision of the worst layers: by bisection, as few as meet the target."""
        ranking = self.rank(built, always=True) if self.scheme.levels else None
        nodes = [*(ranking or ()), *(node for plan in built.plans for node in plan.tables)]
        raises, enough = nodes * self.scheme.levels, list[tuple[Built, Scores]]()

        def suffices(count: int) -> bool:
            candidate = self.scheme.build(Counter(raises[:count]))
            if met := (found := self.score(candidate)).worst >= target:
                enough[:] = [(candidate, replace(found, ranking=ranking))]
            return met

        # Few layers usually do, and the last count leaves nothing quantized.
        low, high = 1, 1
        while high < len(raises) and not suffices(high):
            low, high = high + 1, 2 * high
        bisect_left(range(low, min(high, len(raises))), True, key=suffices)
        if not enough:
            raise InputError(self._refusal(target, scores))
        return enough[0]

    def _refusal(self, target: float, scores: Scores) -> str:
        options, least = self.scheme.options, scores.worst
        name = min(scores.decibels, key=lambda name: worst([scores.decibels[name]]))
        how = "with any layer quantized"
        if not self.scheme.levels:
            how = f"with {'integer_only' if options.integer_only else 'equalize'}"
        text = f"{target:g} dB is out of reach {how}: output {name!r} has {least:.1f} dB"
        if self.on is ScoredOn.MADE_UP:
            text += " on made-up inputs, so try it with data"
        if options.target_db is not None:
            return text
        return f"the model would be ruined. The floor of {text}. --target-db sets a lower floor"
