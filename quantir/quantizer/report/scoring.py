"""Measures a quantized model's error, and each layer's part in it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from itertools import islice
from numbers import Real

import numpy as np

from quantir.importer.pipeline import import_as_written
from quantir.lowering.lower import lower
from quantir.model import Model, import_whole, load
from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.calibration.made_up import made_up
from quantir.quantizer.calibration.progress import progress_bar
from quantir.quantizer.calibration.statistics import Masked
from quantir.quantizer.calibration.taps import Listener, Tapped
from quantir.quantizer.calibration.workers import each_batch
from quantir.quantizer.planning.integer_plan import IntegerPlan, masked_in
from quantir.quantizer.planning.layers import Layer
from quantir.quantizer.planning.network import SourceNode
from quantir.quantizer.planning.plan import Plan
from quantir.quantizer.planning.steps import COPIES
from quantir.quantizer.report.classes import Classes, Tally
from quantir.quantizer.report.ratios import Output, Ratios, read_outputs, worst
from quantir.quantizer.rounding.parameters import Parameters
from quantir.quantizer.schemes.scheme import Built, Scheme, layers_of
from quantir.quantizer.schemes.static import Static
from quantir.runtime.engine import Engine
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import Array, is_float
from quantir.runtime.ir.graph import Graph
from quantir.runtime.limits import active_limits

_RANKING_WORK = 3e11  # multiply-adds: ranking runs the float model once for each layer
_WORK_OF_A_TAP = 10**6  # as many take as long
_SAMPLES = 4


class ScoredOn(StrEnum):
    EVALUATION = "evaluation"
    HELD_BACK = "held back"
    CALIBRATION = "calibration"
    MADE_UP = "made up"


@dataclass(frozen=True)
class Scores:
    scored_on: ScoredOn
    batches: int
    decibels: Mapping[str, float]
    agreement: Mapping[str, float] = field(default_factory=dict)
    metric: tuple[float, float] | None = None
    """The user's measure, or else the top-1 accuracy: of the float model, and of this one."""
    unlabelled: str = ""
    """Why the folders of the data give no accuracy."""
    within_reach: int | None = None
    """For a poor model, a higher target that has been seen to be met."""
    ranking: Mapping[SourceNode, float] | None = None

    @property
    def worst(self) -> float:
        return worst(self.decibels.values())


@dataclass
class _Pair:
    """The two models, as they go to an executor."""

    original: Tapped
    changed: Model
    outputs: Mapping[str, Output]
    clipped: Mapping[str, Parameters]
    states: Mapping[str, str]
    masked: Mapping[str, Masked]
    _carried: dict[str, dict[str, Array]] = field(default_factory=dict)
    """The changed model's own states, by the label of the last batch."""

    def compare(self, batch: Batch) -> tuple[Ratios, Tally]:
        expected = self.original.run(batch, self._clip)
        actual = self.changed.run(batch.inputs | self._carried.get(batch.follows, {}))
        self._carried = {batch.label: {x: actual[name] for name, x in self.states.items()}}
        if all(map(_is_void, expected.values())):
            raise InputError(f"{batch.label}: the float model gives only NaN")
        for name in self.masked.keys() & actual.keys():  # what is masked saturates on purpose
            kept = self.masked[name].hidden(expected[name]) != 0
            actual[name], expected[name] = (np.where(kept, x[name], 0) for x in (actual, expected))
        ratios = Ratios(self.outputs)
        ratios.add(actual, expected)
        return ratios, Tally.of(self.outputs, actual, expected, batch.folder)

    def _clip(self, name: str, x: Array) -> Array | None:
        """Made-up inputs leave the ranges of real data, so then only rounding counts."""
        return self.clipped[name].clipped(x) if name in self.clipped else None


def _is_void(y: object) -> bool:
    return isinstance(y, np.ndarray) and is_float(y.dtype) and 0 < np.isnan(y).sum() == y.size


class Scorer:
    def __init__(
        self,
        scheme: Scheme[Plan],
        batches: Iterable[Batch],
        on: ScoredOn,
        folders: Sequence[str] = (),
    ) -> None:
        """`batches` are read once for each model. Without any, it makes some up.

        `folders` are those that they lie in, if each may stand for a class.
        """
        self.scheme, self._batches, self.folders = scheme, batches, folders
        self.samples = list(islice(batches, _SAMPLES))
        self.on, root = on if self.samples else ScoredOn.MADE_UP, scheme.root
        plan = scheme.plans[root]
        quantized, self._masked = set(plan.quantized_nodes()), masked_in(plan)
        self._outputs = read_outputs(root, quantized)
        sources = {name for output in self._outputs.values() for name in output.sources}
        self._watched = [*self._outputs, *sorted(sources - self._outputs.keys())]
        unmasked = read_outputs(root, quantized, self._masked)
        judged = (x for name, each in unmasked.items() for x in each.sources or [name])
        self.judged = sorted(filter(root.is_activation, set(judged)))
        """The float tensors whose noise decides the figures."""
        if self.samples:
            self._original = Tapped(root, (), self._watched)
        else:  # native kernels would copy the weights, which does not pay for a run or two
            ranges = scheme.ranges if isinstance(scheme, Static) else {}
            self._original = Tapped(root, ranges, self._watched, "numpy")
            has_floor = scheme.options.target_db is None or scheme.options.target_db > 0
            with suppress(*[] if has_floor else [InputError]):
                self._batches = made_up(root.graph, self._original, ranges)
                self.samples = self._batches[:_SAMPLES]

    def score(self, built: Built, *, final: bool = True) -> Scores:
        """The model is imported even if there is nothing to run it on.

        If it may be the `final` one, it is scored by the metric too, and as a chip computes it.
        """
        options, limits = self.scheme.options, active_limits()
        lowers = final and options.integer_only
        if lowers:
            graph = import_as_written(built.serializer.file())
        else:
            graph = import_whole(built.serializer.file(), True, limits)
        ratios, tally, count = Ratios(self._outputs), Tally(), 0
        if self.samples:
            names = tuple(filter(graph.tensors.__contains__, self._watched))
            watched = replace(
                graph, outputs=tuple(map(graph.tensors.__getitem__, names)), output_names=names
            )
            unpacked = self.on is ScoredOn.MADE_UP and options.scheme == "weights"
            engine = Engine("numpy" if unpacked else "auto", None, limits)
            changed = load(lower(watched), limits=limits) if lowers else Model(watched, engine)
            clipped = built.activations if self.on is ScoredOn.MADE_UP else {}
            pair = _Pair(
                self._original, changed, self._outputs, clipped, options.states or {}, self._masked
            )
            executor = None if options.states else options.executor
            with progress_bar(
                "Scoring", getattr(self._batches, "total", None), options.progress
            ) as advance:
                for errors, counts in each_batch(pair.compare, self._batches, executor):
                    ratios.merge(errors)
                    tally.merge(counts)
                    count += 1
                    advance(1)
        scores = Scores(self.on, count, ratios.decibels() if count else {}, tally.agreement())
        if options.metric:
            graph = import_whole(lower(graph), True, limits) if lowers else graph
            return replace(scores, metric=(self._baseline, self._metric(graph)) if final else None)
        try:
            return replace(scores, metric=Classes(self.folders).accuracies(tally))
        except InputError as reason:
            return replace(scores, unlabelled=str(reason))

    @cached_property
    def _baseline(self) -> float:
        return self._metric(import_whole(self.scheme.root.file, True, active_limits()))

    def _metric(self, graph: Graph) -> float:
        metric = self.scheme.options.metric
        figure: object = metric and metric(Model(graph, Engine(limits=active_limits())))
        figure = figure[()] if isinstance(figure, np.ndarray) else figure
        if not isinstance(figure, Real):
            raise InputError(f"metric must return a number, not {type(figure).__name__}")
        return float(figure)

    def rank(self, built: Built, *, always: bool) -> dict[SourceNode, float] | None:
        """The worst output's ratio with each layer quantized alone, from the lowest up.

        In an integer-only model every node that computes is ranked. The parts of one of the user's
        nodes count as one. None if that is much work, unless it is `always` wanted.
        """
        layers = [layer for layer in layers_of(built.plans) if layer.product]
        results = {layer: self._names(layer, built) for layer in layers}
        parts = [(x.node, ends, self._alone(x, *ends)) for x, ends in results.items()]
        parts += [(node, tensors, _rounding(tensors, built)) for node, tensors in _others(built)]
        firsts: dict[object, SourceNode] = {}
        names: dict[SourceNode, list[str]] = defaultdict(list)
        listeners: dict[SourceNode, list[Listener]] = defaultdict(list)
        for node, tensors, listener in parts:
            first = firsts.setdefault(node.whole or node, node)
            names[first] += tensors
            listeners[first].append(listener)
        model = Tapped(
            self.scheme.root, {n for each in names.values() for n in each}, self._watched
        )
        ratios = {node: Ratios(self._outputs) for node in names}
        work, sizes = 0, dict[str, int]()
        for index, batch in enumerate(self.samples):
            sizes.clear()
            expected = model.run(batch, lambda name, x: sizes.update({name: x.size}))
            reached = [node for node in names if names[node][-1] in sizes]
            products = (sizes.get(results[x][-1], 0) * x.weight[0].size for x in layers)
            work += len(reached) * (sum(products) + _WORK_OF_A_TAP * len(sizes))
            if work > _RANKING_WORK and index:
                break
            if work > _RANKING_WORK and not always:
                return None
            with progress_bar("Ranking", len(reached), self.scheme.options.progress) as advance:
                for node in reached:
                    ratios[node].add(model.run(batch, _in_turn(listeners[node])), expected)
                    advance(1)
        found = {node: worst(each.decibels().values()) for node, each in ratios.items()}
        return dict(sorted(found.items(), key=lambda item: item[1]))

    def _names(self, layer: Layer, built: Built) -> list[str]:
        network = layer.node.network
        plan = next(plan for plan in built.plans if plan.network is network)
        return [network.prefix + layer.input, network.prefix + plan.result_of(layer)]

    def _alone(self, layer: Layer, source: str, result: str) -> Listener:
        inputs: list[Array] = []

        def listener(name: str, x: Array) -> Array | None:
            if name == source:
                inputs.append(x.copy())
            return self.scheme.simulate(layer, inputs.pop()) if name == result else None

        return listener


def _others(built: Built) -> Iterator[tuple[SourceNode, list[str]]]:
    """The steps that compute and are no layers, with the tensors that each reads and makes."""
    for plan in (plan for plan in built.plans if isinstance(plan, IntegerPlan)):
        for node, step in plan.steps.items():
            if step.kind not in COPIES and not (step.layer and step.layer.product):
                yield node, [plan.network.prefix + x for x in (*step.inputs, step.output)]


def _in_turn(listeners: Sequence[Listener]) -> Listener:
    def listener(name: str, x: Array) -> Array:
        for each in listeners:
            x = x if (changed := each(name, x)) is None else changed
        return x

    return listener


def _rounding(names: Collection[str], built: Built) -> Listener:
    return lambda name, x: built.activations[name].rounded(x) if name in names else None
