"""Compares each node with the baseline, on the baseline's own inputs.

Two forms of the graph advance side by side: as written, which tests each converter alone, and as
the passes left it, which tests the fused QDQ groups. After each node both take over the baseline's
results, so that no difference is handed on.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from quantir.accumulators import accumulators
from quantir.comparison.baselines import Baseline, NoBaselineError
from quantir.comparison.bounds import (
    FUSED_GROUP,
    ROUNDED_FLOATS,
    Bound,
    NodeData,
    any_difference,
    bound_of,
)
from quantir.comparison.cases import Case, CaseCutter
from quantir.comparison.differences import Difference, measure
from quantir.comparison.results import NodeComparison, Status
from quantir.comparison.stepping import Stepper
from quantir.importer.ordering import names_read
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph

ROUNDING = (p.QUANTIZE, p.DYNAMIC_QUANTIZE, p.ROUND_BLOCKS)
"""The primitives that can turn a difference in a float's last bit into a whole step."""
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")


@dataclass(frozen=True)
class Finding:
    status: Status
    difference: Difference | None = None
    note: str = ""


def worst(findings: Iterable[Finding]) -> Finding:
    return max(
        findings,
        key=lambda f: (list(Status).index(f.status), f.difference.relative if f.difference else 0),
    )


def judge(name: str, ours: Array, theirs: Array, bound: Bound, doubt: Bound | None) -> Finding:
    difference = measure(name, ours, theirs)
    if not (difference.differing or difference.conflict):
        return Finding(Status.IDENTICAL, difference)
    if bound.admits(difference, ours.dtype):
        needed = not Bound().admits(difference, ours.dtype)
        return Finding(Status.CLOSE, difference, bound.reason if needed else "")
    if doubt is not None and doubt.admits(difference, ours.dtype):
        return Finding(Status.UNCHECKED, difference, doubt.reason)
    return Finding(Status.MISMATCH, difference)


class NodeChecker:
    """`check` must be given the nodes in order. `main` has every tensor, `fused` the live ones."""

    def __init__(
        self, baseline: Baseline, cutter: CaseCutter, main: Stepper, fused: Stepper | None
    ) -> None:
        self.tensors: dict[str, Array] = {}
        """The baseline's results so far."""
        self.baseline, self._cutter, self._main, self._fused = baseline, cutter, main, fused
        self._accumulators = accumulators(main.graph)
        self._doubts = dict(_doubts_from_graph(main.graph))
        self._own: set[str] = set()  # tensors that the baseline lacks

    def check(self, node: onnx.NodeProto) -> NodeComparison:
        outputs = tuple(filter(None, node.output))
        operator = self._cutter.operator(node)
        label = f"{operator.domain}.{node.op_type}" if operator.domain else node.op_type
        finding = self._finding(node, outputs)
        name = str(node.name or outputs[0])
        return NodeComparison(
            name, label, outputs, finding.status, finding.difference, finding.note
        )

    def save_case(self, node: onnx.NodeProto, folder: str | os.PathLike[str]) -> None:
        """Write a node that has been checked, with the baseline's results as the expected ones."""
        names = filter(None, node.output)
        self._case(node).save(folder, {n: self.tensors.get(n, self._read(n)) for n in names})

    def _finding(self, node: onnx.NodeProto, outputs: Sequence[str]) -> Finding:
        main = self._main
        values = {name: main.graph.tensors[name] for name in outputs}
        values = {**self._accumulators.get(outputs[0], {}), **values}
        ours = {name: main[value] for name, value in values.items()}
        try:
            theirs = self.baseline.results(lambda: self._case(node), ours)
        except NoBaselineError as reason:
            self._own.update(outputs)
            for name in outputs:
                self._hand_on(name, ours[name])
            return Finding(Status.UNCHECKED, None, str(reason))
        self._own.update(set(outputs) - theirs.keys())
        inputs = [self._read(name) if name else None for name in node.input]
        data = NodeData(node, inputs, ours[outputs[0]])
        bound, doubt = bound_of(data), self.baseline.doubt(data) or self._doubts.get(outputs[0])
        unshared = () if self.baseline.takes_inputs else names_read(node)
        own_inputs = [name for name in unshared if name in self._own]
        if self._group(node, main):
            bound = FUSED_GROUP
        elif own_inputs and node.op_type in _QUANTIZERS:
            bound = ROUNDED_FLOATS
        finding = worst(judge(name, ours[name], x, bound, doubt) for name, x in theirs.items())
        if finding.status is Status.MISMATCH and own_inputs:
            note = f"the dump lacks its input '{own_inputs[0]}', so the cause may lie earlier"
            finding = replace(finding, note=note)
        elif finding.status is not Status.MISMATCH:
            finding = worst([finding, *self._fused_findings(node, theirs, bound, doubt)])
        self.tensors.update(theirs)
        for name in outputs:
            fits = name in theirs and theirs[name].shape == ours[name].shape
            self._hand_on(name, theirs[name] if fits else ours[name])
        return finding

    def _fused_findings(
        self, node: onnx.NodeProto, theirs: Mapping[str, Array], bound: Bound, doubt: Bound | None
    ) -> Iterator[Finding]:
        if (fused := self._fused) is None:
            return
        group = self._group(node, fused)
        for name in theirs.keys() & fused.graph.tensors.keys():
            ours = fused[fused.graph.tensors[name]]
            finding = judge(name, ours, theirs[name], FUSED_GROUP if group else bound, doubt)
            if finding.status is Status.MISMATCH:
                cause = f"when fused with {group}" if group else "after the graph is optimised"
                finding = replace(finding, note=f"it differs only {cause}")
            yield finding

    def _group(self, node: onnx.NodeProto, stepper: Stepper) -> str | None:
        """The node that a QuantizeLinear has been fused with, if any."""
        value = stepper.graph.tensors.get(node.output[0])
        step = stepper.maker(value) if value and node.op_type == "QuantizeLinear" else None
        origin = step.ops[-1].origin if step else None
        return str(origin) if origin and origin.output != node.output[0] else None

    def _read(self, name: str) -> Array:
        return self._main[self._main.graph.tensors[name]]

    def _hand_on(self, name: str, array: Array) -> None:
        for stepper in filter(None, (self._main, self._fused)):
            if (value := stepper.graph.tensors.get(name)) is not None:
                stepper[value] = array

    def _case(self, node: onnx.NodeProto) -> Case:
        arrays = {name: self._read(name) for name in names_read(node)}
        fixed = {name for name in arrays if self._main.graph.tensors[name].constant is not None}
        return self._cutter.cut(node, arrays, fixed)


def _doubts_from_graph(graph: Graph) -> Iterator[tuple[str, Bound]]:
    """The nodes, by first output, whose results two correct runtimes need not share."""
    for op in graph.ops:
        if op.origin is None:
            continue
        nested = {inner.primitive for body in op.subgraphs().values() for inner in body.walk()}
        if not all(primitive.deterministic for primitive in (op.primitive, *nested)):
            yield op.origin.output, any_difference("its result is random")
        elif op.origin.op_type in ("If", "Loop", "Scan") and not nested.isdisjoint(ROUNDING):
            reason = "it quantizes inside a subgraph, where one flipped code spreads"
            yield op.origin.output, any_difference(reason)
