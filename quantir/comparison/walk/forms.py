"""Our side of a comparison: two forms of a model, which advance together.

The graph as written tests each converter alone, and the graph as the passes left it tests the fused
QDQ groups. After each node both take over the baseline's results, so no difference is handed on.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx

from quantir.comparison.baselines.baseline import Baseline, Dump
from quantir.comparison.baselines.conventions import image_names
from quantir.comparison.bounds.doubts import Doubt, NodeData, in_order, is_unordered
from quantir.comparison.bounds.findings import Finding, Leeway, judge, worst
from quantir.comparison.bounds.intervals import Intervals
from quantir.comparison.diagnosis.causes import Diagnosis, Symptom
from quantir.comparison.diagnosis.faults import Context, diagnose, diagnose_constant
from quantir.comparison.results import Status
from quantir.comparison.walk.fused_groups import fused_groups
from quantir.comparison.walk.stepping import TracedStepper
from quantir.data.golden_names import every_tensor, fixed_point_constants
from quantir.importer.ordering import names_read, subgraphs
from quantir.runtime.engine import Engine
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.passes.dead_code import remove_dead_code


class Forms:
    def __init__(
        self,
        written: Graph,
        fused: Graph,
        inputs: Mapping[str, Array],
        baseline: Baseline,
        engine: Engine,
    ) -> None:
        self._dump = baseline if isinstance(baseline, Dump) else None
        fused, tensors = self._second_form(written, fused)
        self.written = TracedStepper(written, written.tensors, inputs, engine)
        self.fused = TracedStepper(fused, tensors, inputs, engine)
        self._groups = fused_groups(written, fused)
        self.known_names = {*written.tensors, *tensors}
        """All that a dump may have."""
        self._intervals = Intervals(self._groups.biases)
        self._unshared: dict[str, str] = {}
        """The tensors that only one side has, each with the one to ask the other side for."""
        self.constants = set(fixed_point_constants(fused))
        """The names of a lowered graph's multipliers, shifts and tables."""
        self._images = image_names(written)
        self._sums_agree: dict[str, bool] = {}  # by the first output of their node
        self._inner: dict[str, list[str]] = {}  # OUTPUT:accumulator and the like, by OUTPUT
        for name in tensors:
            if self._dump and name not in written.tensors and ":" in name:
                self._inner.setdefault(name.rpartition(":")[0], []).append(name)

    def _second_form(self, written: Graph, graph: Graph) -> tuple[Graph, dict[str, Value]]:
        """The graph that `fused` runs, and its tensors."""
        if self._dump:
            return graph, every_tensor(graph, self._dump.arrays)
        live = remove_dead_code(graph)
        return live, dict(live.tensors)

    @property
    def tensor_names(self) -> set[str]:
        """Those that are compared."""
        return {*self.written.tensors, *self.fused.tensors}

    def made_by(self, node: onnx.NodeProto) -> list[str]:
        outputs = list(filter(None, node.output))
        return [*(name for output in outputs for name in self._inner.get(output, ())), *outputs]

    def results(self, node: onnx.NodeProto) -> dict[str, Array]:
        """The tensors that the baseline is asked for."""
        return {n: self._source_of(n)[n] for n in self.made_by(node)}

    def _source_of(self, name: str) -> TracedStepper:
        return self.written if name in self.written.tensors else self.fused

    def as_written(self, theirs: dict[str, Array]) -> dict[str, Array]:
        """The baseline's results, stored as the ONNX model stores them."""
        return theirs

    def as_planned(self, theirs: dict[str, Array]) -> dict[str, Array]:
        """The baseline's results, stored as the graph that runs stores them."""
        return theirs

    def hand_on(self, data: NodeData, theirs: dict[str, Array], doubt: Doubt | None) -> None:
        """Go on from the baseline's results, or note that they are not known."""
        if is_unordered(data):
            doubt = Doubt("its order is open")
        for_written, for_fused = self.as_written(theirs), self.as_planned(theirs)
        for name in self.made_by(data.node):
            own = self._source_of(name)[name]
            # A fused kernel starts from the group's codes, even if the floats are there too.
            in_group = self.written.tensors.get(name) in self._groups.floats
            shared = self._is_shared(name, theirs)
            if not shared and (self._dump or not in_group):
                self._unshared[name] = (
                    name if self._can_have(name) else self._missing_input(data.node)
                )
                if doubt is not None and doubt.touches(name, own):
                    for stepper in (self.written, self.fused):
                        stepper.leave_open(name, f"{self._lacking} '{name}', and {doubt.reason}")
            if shared or not self._dump:
                array = for_written.get(name, own)
                self.written.take_over(name, array, keep_history=in_group or not shared)
                self.fused.take_over(name, for_fused.get(name, own), keep_history=in_group)

    def _can_have(self, name: str) -> bool:
        return True

    def _missing_input(self, node: onnx.NodeProto) -> str:
        return next(filter(None, map(self._unshared.get, names_read(node))), "")

    def _is_shared(self, name: str, theirs: dict[str, Array]) -> bool:
        return name in theirs or not self._dump

    @property
    def _lacking(self) -> str:
        return "the dump lacks" if self._dump else "the graph lacks"

    def judge(
        self, data: NodeData, ours: dict[str, Array], theirs: dict[str, Array], doubt: Doubt | None
    ) -> list[Finding]:
        gap, missing = "its subgraph" * any(subgraphs(data.node)), self._missing_input(data.node)
        if not self._unshared.keys().isdisjoint(names_read(data.node)):
            gap = "a gap in the dump" if self._dump else "the tensors that the graph lacks"
        fused = {name: self.fused[name] for name in theirs if name in self.fused.tensors}
        ours = {name: ours[name] for name in theirs}
        ours, fused, theirs = (in_order(data, arrays) for arrays in (ours, fused, theirs))
        findings = []
        for name, array in theirs.items():
            finding = self._judge_tensor(name, ours[name], fused.get(name), array, gap, doubt)
            wrong = finding and finding.status is Status.MISMATCH
            if finding and wrong and missing and name not in self.constants:
                note = f"{self._lacking} its input '{missing}', so the cause may lie earlier"
                finding = replace(finding, note="; ".join(filter(None, (finding.note, note))))
            findings += [finding] if finding else []
            if finding and ":accumulator" in name and name not in self.written.tensors:
                node = name.rpartition(":")[0]
                self._sums_agree[node] = not wrong and self._sums_agree.get(node, True)
        # A wrong accumulator or multiplier is the cause of whatever else is wrong in its node.
        inner = (x for x in findings if x.arrays and x.tensor not in self.written.tensors)
        if cause := next(inner, None):
            return [cause]
        if theirs and theirs.keys() <= self.constants and data.node.output[0] in self.fused.tensors:
            return [Finding(Status.UNCHECKED, None, "its constants agree, but it is not dumped")]
        return findings

    def diagnose(self, finding: Finding) -> Diagnosis | None:
        if finding.status is not Status.MISMATCH:
            return None
        if finding.arrays is None:
            return Diagnosis(Symptom.UNKNOWN, "It holds other tensors than it should.")
        name = finding.tensor
        stored = self._dump.stored(name, *finding.arrays) if self._dump else None
        if name in self.constants:
            return diagnose_constant(*finding.arrays, name.rpartition(":")[2], stored)
        node = name if name in self.written.tensors else name.rpartition(":")[0]
        group = self._groups.operators.get(node)
        context = Context(
            finding.trace,
            finding.ties,
            image=node in self._images,
            channels_last=self._is_channels_last(name, finding.arrays[0]),
            dumped=self._dump is not None,
            accumulator_agrees=self._sums_agree.get(group.output if group else node),
            stored=stored,
        )
        return diagnose(*finding.arrays, context)

    def _is_channels_last(self, name: str, expected: Array) -> bool:
        return False

    def _leeway(self, name: str, gap: str) -> Leeway:
        return Leeway(self._source_of(name).trace(name), gap, self._intervals)

    def _judge_tensor(
        self,
        name: str,
        written: Array,
        fused: Array | None,
        theirs: Array,
        gap: str,
        doubt: Doubt | None,
    ) -> Finding | None:
        """Both of our forms must agree with onnxruntime. A dump may agree with either."""
        leeway, group = self._leeway(name, gap), self._groups.operators.get(name)
        if self._dump:
            forms = [written] if fused is None or _same(fused, written) else [fused, written]
            forms = [form for form in forms if _same(form, theirs)] or forms
            findings = (judge(name, form, theirs, leeway, doubt) for form in forms)
            return min(findings, key=lambda finding: finding.severity)
        finding = judge(name, written, theirs, None if group else leeway, doubt)
        if finding.arrays:  # it is onnxruntime's result that is expected
            return replace(finding, arrays=finding.arrays[::-1])
        if fused is None or _same(fused, written):
            return finding
        # Here it is our result that must be explained. A fixed formula may favour one side of ties.
        other = judge(name, theirs, fused, replace(leeway, even_ties=not group), doubt)
        if other.status is Status.MISMATCH:
            cause = f"when fused with {group}" if group else "after the graph is optimised"
            return replace(other, note=f"it differs only {cause}")
        return worst([finding, other])


def _same(first: Array, second: Array) -> bool:
    return first.dtype == second.dtype and np.array_equal(first, second)
