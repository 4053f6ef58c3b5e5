"""Compares each node with the baseline, on the baseline's own inputs.

Three runs advance side by side. The graph as written tests each converter alone, and the graph as
the passes left it tests the fused QDQ groups. After each node both take over the baseline's
results, so that no difference is handed on. The third is the real plan, left to itself.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx

from quantir.accumulators import accumulators, every_tensor
from quantir.comparison.baselines import Baseline, NoBaselineError
from quantir.comparison.bounds import (
    FUSED_GROUP,
    ROUNDED_FLOATS,
    Bound,
    NodeData,
    bound_of,
    doubts_from_graph,
)
from quantir.comparison.cases import Case, CaseCutter, is_constant
from quantir.comparison.differences import Difference
from quantir.comparison.findings import Finding, judge, worst
from quantir.comparison.free_run import FreeRun
from quantir.comparison.results import NodeComparison, Status
from quantir.comparison.stepping import Stepper
from quantir.importer.loading import ModelFile
from quantir.importer.ordering import names_read, sorted_nodes
from quantir.model import Model
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph, Origin

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")


class NodeChecker:
    def __init__(
        self,
        file: ModelFile,
        written: Graph,
        model: Model,
        inputs: Mapping[str, Array],
        baseline: Baseline,
    ) -> None:
        self.free_run = FreeRun(model._interpreter, inputs)
        self.drift: dict[str, Difference] = {}
        """By tensor name."""
        self._proto, self._cutter, self._baseline = file.proto.graph, CaseCutter(file), baseline
        # A dump is held against the fused graph alone, which is the one that has accumulators.
        graph = written if baseline.takes_inputs else model._whole_graph
        self._main = Stepper.by_definition(graph, every_tensor(graph), inputs, model._engine)
        live = model.graph.tensors if baseline.takes_inputs else {}
        self._fused = Stepper.by_definition(model.graph, live, inputs, model._engine)
        self._accumulators = accumulators(graph)
        self._doubts = dict(doubts_from_graph(graph))
        self._unshared: set[str] = set()  # tensors that a dump lacks

    def check_all(self, save_case: str | os.PathLike[str] | None) -> Iterator[NodeComparison]:
        graph = self._proto
        given = {value.name for value in graph.input} | {value.name for value in graph.initializer}
        nodes = [n for n in sorted_nodes(graph.node, given) if any(n.output) and not is_constant(n)]
        touched = [{*names_read(node), *self._made_by(node)} for node in nodes]
        last_use = {name: index for index, names in enumerate(touched) for name in names}
        for index, node in enumerate(nodes):
            result, expected = self._check(node)
            if save_case is not None and result.status is Status.MISMATCH:
                self._case(node).save(save_case, expected)
                save_case = None
            for name in (name for name in touched[index] if last_use[name] == index):
                for stepper in (self._main, self._fused, self.free_run.stepper):
                    stepper.release(name)
            yield result

    def _made_by(self, node: onnx.NodeProto) -> list[str]:
        outputs = list(filter(None, node.output))
        return [*self._accumulators.get(outputs[0], ()), *outputs]

    def _check(self, node: onnx.NodeProto) -> tuple[NodeComparison, dict[str, Array]]:
        """The verdict on a node, and the outputs that later nodes go on with."""
        outputs = tuple(filter(None, node.output))
        ours = {name: self._main[name] for name in self._made_by(node)}
        try:
            theirs = self._baseline.results(lambda: self._case(node), ours)
            finding = self._judge(node, outputs[0], ours, theirs)
        except NoBaselineError as reason:
            theirs, finding = {}, Finding(Status.UNCHECKED, None, str(reason))
        drift, faults = self.free_run.follow(outputs, theirs)
        self.drift.update((difference.tensor, difference) for difference in drift)
        if faults and finding.status is not Status.MISMATCH:
            finding = faults[0]
        expected = {name: theirs.get(name, ours[name]) for name in outputs}
        for name, array in expected.items():
            self._main.take_over(name, array)
            self._fused.take_over(name, array)
        if not self._baseline.takes_inputs:
            self._unshared.update(expected.keys() - theirs.keys())
        domain = self._cutter.operator(node).domain
        result = NodeComparison(
            name=str(node.name or outputs[0]),
            operator=f"{domain}.{node.op_type}" if domain else node.op_type,
            outputs=outputs,
            status=finding.status,
            difference=finding.difference,
            note=finding.note,
            drift=next(iter(drift), None),
        )
        return result, expected

    def _judge(
        self,
        node: onnx.NodeProto,
        first: str,
        ours: Mapping[str, Array],
        theirs: Mapping[str, Array],
    ) -> Finding:
        data = NodeData(node, [self._main[n] if n else None for n in node.input], ours[first])
        bound, doubt = bound_of(data), self._baseline.doubt(data) or self._doubts.get(first)
        unshared = [name for name in names_read(node) if name in self._unshared]
        if _fused_with(node, self._main):
            bound = FUSED_GROUP
        elif unshared and node.op_type in _QUANTIZERS:
            bound = ROUNDED_FLOATS
        finding = worst(judge(name, ours[name], x, bound, doubt) for name, x in theirs.items())
        if finding.status is not Status.MISMATCH:
            return worst([finding, *self._judge_fused(node, theirs, bound, doubt)])
        if unshared:
            note = f"the dump lacks its input '{unshared[0]}', so the cause may lie earlier"
            return replace(finding, note=note)
        return finding

    def _judge_fused(
        self, node: onnx.NodeProto, theirs: Mapping[str, Array], bound: Bound, doubt: Bound | None
    ) -> Iterator[Finding]:
        group = _fused_with(node, self._fused)
        for name in filter(self._fused.tensors.__contains__, theirs):
            ours = self._fused[name]
            finding = judge(name, ours, theirs[name], FUSED_GROUP if group else bound, doubt)
            if finding.status is Status.MISMATCH:
                cause = f"when fused with {group}" if group else "after the graph is optimised"
                finding = replace(finding, note=f"it differs only {cause}")
            yield finding

    def _case(self, node: onnx.NodeProto) -> Case:
        arrays = {name: self._main[name] for name in names_read(node)}
        fixed = {name for name in arrays if self._main.tensors[name].constant is not None}
        return self._cutter.cut(node, arrays, fixed)


def _fused_with(node: onnx.NodeProto, stepper: Stepper) -> Origin | None:
    """The other node that makes a QuantizeLinear's codes, if it has been fused with one."""
    value = stepper.tensors.get(node.output[0]) if node.op_type == "QuantizeLinear" else None
    origin = stepper.makers[value].ops[-1].origin if value in stepper.makers else None
    return origin if origin and origin.output != node.output[0] else None
