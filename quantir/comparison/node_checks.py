"""Compares each node with the baseline, on the baseline's own inputs.

Three runs advance side by side. The graph as written tests each converter alone, and the graph as
the passes left it tests the fused QDQ groups. After each node both take over the baseline's
results, so that no difference is handed on. The third is the real plan, left to itself.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np
import onnx

from quantir.accumulators import accumulators, every_tensor
from quantir.comparison.baselines import Baseline, Dump, NoBaselineError
from quantir.comparison.bodies import body_runs
from quantir.comparison.cases import Case, CaseCutter, is_constant
from quantir.comparison.differences import Difference
from quantir.comparison.doubts import Doubt, NodeData, doubt_about_anyone, in_order, is_unordered
from quantir.comparison.findings import Finding, Leeway, judge, worst
from quantir.comparison.free_run import FreeRun
from quantir.comparison.fused_groups import fused_groups
from quantir.comparison.intervals import Intervals
from quantir.comparison.nans import NanOrigins
from quantir.comparison.results import NodeComparison, Status
from quantir.comparison.stepping import TracedStepper
from quantir.importer.loading import ModelFile
from quantir.importer.ordering import names_read, sorted_nodes, subgraphs
from quantir.importer.pipeline import import_as_written, optimize
from quantir.model import Model
from quantir.runtime.engine import Engine
from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph, Op

_ITERATIONS = 16
_REPEATED_NODES = 2000  # in all the loops of a model, beyond the first iteration of each


@dataclass
class Checking:
    """What the checks of a model and of its subgraphs share."""

    baseline: Baseline
    engine: Engine
    fuse_qdq: bool
    save_case: str | os.PathLike[str] | None
    """None once a case has been saved."""
    repeats_left: int = _REPEATED_NODES


@dataclass
class _Inside:
    """What was found in the subgraphs that a node runs."""

    nodes: dict[tuple[str, ...], NodeComparison] = field(default_factory=dict)
    """Each with its worst verdict."""
    remark: str = ""
    nan_origin: str = ""

    @property
    def doubt(self) -> Doubt | None:
        for node in self.nodes.values():
            if node.status is Status.UNCHECKED and node.difference:
                return Doubt(f"it holds '{node.name}', which differs and could not be judged")
        return None


class NodeChecker:
    def __init__(
        self, file: ModelFile, written: Graph, inputs: Mapping[str, Array], checking: Checking
    ) -> None:
        baseline, engine = checking.baseline, checking.engine
        self.model = Model(optimize(written, fuse_qdq=checking.fuse_qdq).graph, engine)
        self.free_run = FreeRun(self.model._interpreter, inputs)
        self.drift: dict[str, Difference] = {}
        """By tensor name."""
        self.nans = NanOrigins()
        self._checking, self._proto, self._cutter = checking, file.proto.graph, CaseCutter(file)
        self._written = TracedStepper(written, written.tensors, inputs, engine)
        if isinstance(baseline, Dump):  # whose maker may have fused, whatever we were asked to do
            fused = self.model._whole_graph if checking.fuse_qdq else optimize(written).graph
            tensors = every_tensor(fused, baseline.arrays)
            self._accumulators = accumulators(fused, baseline.arrays)
        else:
            fused, self._accumulators = self.model.graph, {}
            tensors = dict(fused.tensors)
        self._fused = TracedStepper(fused, tensors, inputs, engine)
        self.tensor_names = {*written.tensors, *tensors}
        """All that a dump may have."""
        self._groups = fused_groups(written, fused)
        self._intervals = Intervals(self._groups.biases)
        self._ops: defaultdict[str, list[Op]] = defaultdict(list)
        for op in written.ops:
            nested = (inner for body in op.subgraphs().values() for inner in body.walk())
            self._ops[op.origin.output if op.origin else ""] += (op, *nested)
        self._unshared: set[str] = set()  # tensors that a dump lacks

    def check_all(self, prefix: str = "") -> Iterator[NodeComparison]:
        graph = self._proto
        given = {value.name for value in graph.input} | {value.name for value in graph.initializer}
        nodes = [n for n in sorted_nodes(graph.node, given) if any(n.output) and not is_constant(n)]
        touched = [{*names_read(node), *self._made_by(node)} for node in nodes]
        last_use = {name: index for index, names in enumerate(touched) for name in names}
        last_use.update((info.name, len(nodes)) for info in graph.output)
        for index, node in enumerate(nodes):
            yield from self._check(node, prefix)
            for name in (name for name in touched[index] if last_use[name] == index):
                for stepper in (self._written, self._fused, self.free_run.stepper):
                    stepper.release(name)

    def _made_by(self, node: onnx.NodeProto) -> list[str]:
        outputs = list(filter(None, node.output))
        return [*self._accumulators.get(outputs[0], ()), *outputs]

    def _check(self, node: onnx.NodeProto, prefix: str) -> list[NodeComparison]:
        """The verdicts on the nodes inside a node, and then on itself."""
        outputs, baseline = tuple(filter(None, node.output)), self._checking.baseline
        operator, name = self._cutter.operator(node), f"{prefix}{node.name or outputs[0]}"
        ours = {n: (self._written if n in outputs else self._fused)[n] for n in self._made_by(node)}
        inputs = [self._written[n] if n else None for n in node.input]
        data = NodeData(node, operator.version, self._ops[outputs[0]], inputs, ours[outputs[0]])
        inside = self._descend(data, name) if baseline.takes_inputs else _Inside()
        doubt = doubt_about_anyone(data) or baseline.doubt(data) or inside.doubt
        try:
            theirs = baseline.results(lambda: self._case(node), ours)
            finding = self._judge(data, ours, theirs, doubt)
        except NoBaselineError as reason:
            theirs, finding = {}, Finding(Status.UNCHECKED, None, str(reason))
        drift, faults = self.free_run.follow(outputs, theirs)
        self.drift.update((difference.tensor, difference) for difference in drift)
        if faults and finding.status is not Status.MISMATCH:
            finding = faults[0]
        if self._checking.save_case is not None and finding.status is Status.MISMATCH:
            expected = {n: theirs.get(n, ours[n]) for n in outputs}
            self._case(node).save(self._checking.save_case, expected)
            self._checking.save_case = None
        origin = inside.nan_origin or self.nans.first(names_read(node))
        self.nans.record(origin or f"node '{name}' ({node.op_type})", ours, theirs)
        self._hand_on(data, ours, theirs, doubt)
        result = NodeComparison(
            name=name,
            operator=f"{operator.domain}.{node.op_type}" if operator.domain else node.op_type,
            outputs=outputs,
            status=finding.status,
            difference=finding.difference,
            note="; ".join(filter(None, (finding.note, inside.remark))),
            drift=next(iter(drift), None),
        )
        return [*inside.nodes.values(), result]

    def _hand_on(
        self,
        data: NodeData,
        ours: Mapping[str, Array],
        theirs: Mapping[str, Array],
        doubt: Doubt | None,
    ) -> None:
        """Go on from the baseline's results, or note that they are not known."""
        if is_unordered(data):
            doubt = Doubt("its order is open")
        for name, own in ours.items():
            if name in theirs or self._checking.baseline.takes_inputs:
                # A fused kernel starts from the group's codes, even if the floats are there too.
                in_group = self._written.tensors.get(name) in self._groups.floats
                self._written.take_over(name, theirs.get(name, own), keep_history=in_group)
                self._fused.take_over(name, theirs.get(name, own))
                continue
            self._unshared.add(name)
            if doubt is not None and doubt.touches(name, own):
                for stepper in (self._written, self._fused):
                    stepper.leave_open(name, f"the dump lacks '{name}', and {doubt.reason}")

    def _judge(
        self,
        data: NodeData,
        ours: dict[str, Array],
        theirs: dict[str, Array],
        doubt: Doubt | None,
    ) -> Finding:
        missing = next((name for name in names_read(data.node) if name in self._unshared), None)
        gap = "a gap in the dump" if missing else "its subgraph" * any(subgraphs(data.node))
        fused = {name: self._fused[name] for name in theirs if name in self._fused.tensors}
        ours = {name: ours[name] for name in theirs}
        ours, fused, theirs = (in_order(data, arrays) for arrays in (ours, fused, theirs))
        finding = worst(
            self._judge_tensor(name, ours[name], fused.get(name), array, gap, doubt)
            for name, array in theirs.items()
        )
        if finding.status is Status.MISMATCH and missing:
            note = f"the dump lacks its input '{missing}', so the cause may lie earlier"
            return replace(finding, note="; ".join(filter(None, (finding.note, note))))
        return finding

    def _judge_tensor(
        self,
        name: str,
        written: Array,
        fused: Array | None,
        theirs: Array,
        gap: str,
        doubt: Doubt | None,
    ) -> Finding:
        """Both of our forms must agree with onnxruntime. A dump may agree with either."""
        stepper = self._written if name in self._written.tensors else self._fused
        leeway = Leeway(stepper.trace(name), gap, self._intervals)
        group = self._groups.operators.get(name)
        if not self._checking.baseline.takes_inputs:
            forms = [written] if fused is None or _same(fused, written) else [fused, written]
            forms = [form for form in forms if _same(form, theirs)] or forms
            findings = (judge(name, form, theirs, leeway, doubt) for form in forms)
            return min(findings, key=lambda finding: finding.severity)
        finding = judge(name, written, theirs, None if group else leeway, doubt)
        if finding.status is Status.MISMATCH or fused is None or _same(fused, written):
            return finding
        # Here it is our result that must be explained. A fixed formula may favour one side of ties.
        other = judge(name, theirs, fused, replace(leeway, even_ties=not group), doubt)
        if other.status is Status.MISMATCH:
            cause = f"when fused with {group}" if group else "after the graph is optimised"
            return replace(other, note=f"it differs only {cause}")
        return worst([finding, other])

    def _descend(self, data: NodeData, name: str) -> _Inside:
        inside, runs = _Inside(), body_runs(data)
        run = next(runs, None)
        for done in count():
            if run is None:
                break
            if done and (done == _ITERATIONS or self._checking.repeats_left <= 0):
                inside.remark = f"its body was checked node by node only up to iteration {done}"
                break
            try:
                file, inputs = self._cutter.cut_body(*run, *self._reads(data.node))
                checker = NodeChecker(file, import_as_written(file), inputs, self._checking)
            except QuantirError as error:
                inside.remark = f"its subgraph could not be checked node by node: {error}"
                break
            checker.nans.record(inside.nan_origin or self.nans.first(names_read(data.node)), inputs)
            for node in checker.check_all(f"{name}/"):
                key = (node.name, *node.outputs)
                inside.nodes[key] = max(inside.nodes.get(key, node), node, key=_severity)
                self._checking.repeats_left -= done > 0
            names = [info.name for info in run[0].output]
            inside.nan_origin = inside.nan_origin or checker.nans.first(names)
            try:
                run = runs.send([checker._written[output] for output in names])
            except StopIteration:
                break
        return inside

    def _reads(self, node: onnx.NodeProto) -> tuple[dict[str, Array], set[str]]:
        """The arrays that a node reads, and the names of those that are constant."""
        arrays = {name: self._written[name] for name in names_read(node)}
        return arrays, {n for n in arrays if self._written.tensors[n].constant is not None}

    def _case(self, node: onnx.NodeProto) -> Case:
        return self._cutter.cut(node, *self._reads(node))


def _severity(node: NodeComparison) -> tuple[int, float]:
    return Finding(node.status, node.difference).severity


def _same(first: Array, second: Array) -> bool:
    return first.dtype == second.dtype and np.array_equal(first, second)
