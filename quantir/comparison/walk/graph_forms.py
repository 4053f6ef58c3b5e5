"""Our side of a comparison when a user's graph takes the place of the fused form.

Only that graph is judged. The model as written gives the nodes, and the error of a correct run.
"""

from collections.abc import Mapping
from dataclasses import replace

import onnx

from quantir.comparison.baselines.baseline import Baseline
from quantir.comparison.baselines.conventions import (
    CHANNELS_LAST,
    is_transposed,
    moved_shape,
    recast,
)
from quantir.comparison.bounds.doubts import Doubt, NodeData, doubt_about_anyone
from quantir.comparison.bounds.findings import Finding, Leeway, judge, worst
from quantir.comparison.bounds.intervals import Intervals
from quantir.comparison.results import Status
from quantir.comparison.walk.forms import Forms
from quantir.comparison.walk.fused_groups import fused_groups
from quantir.comparison.walk.integer_only import with_other_ties
from quantir.comparison.walk.regions import inlined
from quantir.comparison.walk.stepping import TracedStepper
from quantir.data.golden_names import every_tensor
from quantir.importer.pipeline import optimize
from quantir.runtime import primitives as p
from quantir.runtime.engine import Engine
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph, Value


class _GraphForms(Forms):
    def __init__(
        self,
        written: Graph,
        graph: Graph,
        inputs: Mapping[str, Array],
        baseline: Baseline,
        engine: Engine,
    ) -> None:
        super().__init__(written, graph, inputs, baseline, engine)
        usual = fused_groups(written, optimized := optimize(written).graph)
        self._intervals = Intervals(usual.biases)  # a bias that some pass has changed is no excuse
        if self._dump:  # whose maker may have fused what the graph has not
            self._groups = replace(usual, operators=self._groups.operators | usual.operators)
            self.known_names.update(every_tensor(optimized, self._dump.arrays))
            # It may also have rescaled stored codes, where the graph has only the result.
            stored = _stored_names(written)
            self.known_names.update(f"{x}:{k}" for x in stored for k in ("multiplier", "shift"))
        self._engine = engine
        self._outputs = set(graph.output_names)
        self._transposed = any(
            is_transposed(value.shape, written.tensors[name].shape)
            for name, value in self.fused.tensors.items()
            if name in written.tensors
        )

    def _second_form(self, written: Graph, graph: Graph) -> tuple[Graph, dict[str, Value]]:
        graph = inlined(graph, functions=not self._dump)
        tensors = every_tensor(graph, self._dump.arrays) if self._dump else dict(graph.tensors)
        tensors.update(zip(graph.output_names, graph.outputs, strict=True))
        return _in_order_of(written, graph, tensors), tensors

    def _like(self, stepper: TracedStepper, name: str, array: Array) -> Array:
        """A lowered graph has other types and another layout than its model, but for the edges."""
        if name not in stepper.tensors or name in self._outputs:
            return array
        return recast(array, stepper[name], self._transposed)


class GraphAgainstRuntime(_GraphForms):
    def as_planned(self, theirs: dict[str, Array]) -> dict[str, Array]:
        return {name: self._like(self.fused, name, x) for name, x in theirs.items()}

    def _is_shared(self, name: str, theirs: dict[str, Array]) -> bool:
        return name in self.fused.tensors

    def judge(
        self, data: NodeData, ours: dict[str, Array], theirs: dict[str, Array], doubt: Doubt | None
    ) -> list[Finding]:
        findings = super().judge(data, ours, theirs, doubt)
        if theirs and not any(finding.status is Status.UNCHECKED for finding in findings):
            return findings
        # Where onnxruntime is no judge, a pass must still not have changed the result.
        for finding in super().judge(data, ours, ours, doubt_about_anyone(data)):
            if finding.status is Status.MISMATCH:
                findings.append(replace(finding, note="it differs from quantir's run of the model"))
        return findings

    def _judge_tensor(
        self,
        name: str,
        written: Array,
        fused: Array | None,
        theirs: Array,
        gap: str,
        doubt: Doubt | None,
    ) -> Finding | None:
        if fused is None:
            return None
        leeway = replace(self._leeway(name, gap), even_ties=name not in self._groups.operators)
        return judge(name, theirs, self._like(self.written, name, fused), leeway, doubt)


class GraphAgainstDump(_GraphForms):
    @property
    def tensor_names(self) -> set[str]:
        known = self.written.tensors.keys() | (n for names in self._inner.values() for n in names)
        return self.fused.tensors.keys() & known

    def results(self, node: onnx.NodeProto) -> dict[str, Array]:
        return {n: self.fused[n] for n in self.made_by(node) if n in self.fused.tensors}

    def as_written(self, theirs: dict[str, Array]) -> dict[str, Array]:
        return {name: self._like(self.written, name, x) for name, x in theirs.items()}

    def _is_channels_last(self, name: str, expected: Array) -> bool:
        if not self._transposed or name in self._outputs or expected.ndim < 3:
            return False
        if name not in self.written.tensors:
            return name.rpartition(":")[0] in self._images
        return bool(expected.shape == moved_shape(self.written[name].shape, CHANNELS_LAST))

    def _judge_tensor(
        self,
        name: str,
        written: Array,
        fused: Array | None,
        theirs: Array,
        gap: str,
        doubt: Doubt | None,
    ) -> Finding | None:
        golden, trace = written if fused is None else fused, self.fused.trace(name)
        finding = judge(name, golden, theirs, Leeway(trace, gap), doubt)
        if finding.status is not Status.MISMATCH or golden.dtype != theirs.dtype:
            return finding
        verdict = self._second_opinion(name, golden, theirs, gap, doubt)
        if verdict and verdict.status is not Status.MISMATCH:
            return replace(verdict, difference=finding.difference)
        if name not in self.written.tensors:
            return finding
        return replace(finding, trace=self.written.trace(name))  # which any rounding can follow

    def _second_opinion(
        self, name: str, golden: Array, theirs: Array, gap: str, doubt: Doubt | None
    ) -> Finding | None:
        """A fused group hides the error of its float sums. Both may be right runs of the model."""
        if name not in self.written.tensors or not self.fused.trace(name).inexact:
            return None
        leeway, model = self._leeway(name, gap), self.written[name]
        own, other = (self._like(self.written, name, x) for x in (golden, theirs))
        ours = judge(name, model, own, replace(leeway, even_ties=False))
        return worst([ours, judge(name, own, other, leeway, doubt)])


class LoweredAgainstDump(GraphAgainstDump):
    """Integer-only arithmetic has one right answer."""

    def _can_have(self, name: str) -> bool:
        """No chip has the floats inside a QDQ group."""
        return name in self.fused.tensors and self.fused.tensors[name].constant is None

    def _second_opinion(
        self, name: str, golden: Array, theirs: Array, gap: str, doubt: Doubt | None
    ) -> Finding | None:
        if (found := with_other_ties(self.fused.trace(name), self._engine)) is None:
            return None
        verdict = judge(name, found[0], theirs, Leeway(found[1], gap), doubt)
        if verdict.status not in (Status.IDENTICAL, Status.CLOSE):
            return verdict
        return Finding(Status.CLOSE, note="floats were quantized with the other rule for ties")


def _in_order_of(written: Graph, graph: Graph, tensors: Mapping[str, Value]) -> Graph:
    """Each operation as late as the model's nodes allow, to read the baseline's results."""
    places = {name: place for place, name in enumerate(written.tensors)}
    due: dict[Value, int] = {}
    for name, value in tensors.items():
        place = places.get(name, places.get(name.rpartition(":")[0], len(places)))
        due[value] = min(place, due.get(value, place))
    ranks = {}
    for op in reversed(graph.ops):
        ranks[op] = rank = min(due.get(value, len(places)) for value in op.outputs)
        due.update((value, min(rank, due.get(value, rank))) for value in op.inputs)
    return replace(graph, ops=tuple(sorted(graph.ops, key=ranks.__getitem__)))


def _stored_names(graph: Graph) -> list[str]:
    """The results of quantizing what no input reaches."""
    fed = set(graph.inputs)
    for op in graph.ops:
        fed.update(() if fed.isdisjoint(op.inputs) else op.outputs)
    codes = {op.output for op in graph.ops if op.primitive is p.QUANTIZE} - fed
    return [name for name, value in graph.tensors.items() if value in codes]
