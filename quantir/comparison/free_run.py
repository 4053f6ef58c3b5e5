"""Follows the plan that really runs: checks each of its kernels, and measures the drift."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantir.comparison.bounds import ROUNDED_FLOATS, Bound
from quantir.comparison.differences import Difference, measure
from quantir.comparison.node_checks import ROUNDING, Finding, judge
from quantir.comparison.results import Status
from quantir.comparison.stepping import Stepper, run_definition, run_step
from quantir.runtime import primitives as p
from quantir.runtime.interpreter import Interpreter
from quantir.runtime.ir.dtypes import Array, is_float
from quantir.runtime.ir.graph import Value
from quantir.runtime.plan.steps import Step


class FreeRun:
    def __init__(self, plan: Interpreter, baseline: Mapping[str, Array]) -> None:
        self.drift: dict[str, Difference] = {}
        """By tensor name."""
        self.kernel_faults: dict[str, Finding] = {}
        """By the first output of the last node that the kernel covers."""
        self._plan, self._baseline = plan, baseline
        self._names: dict[Value, list[str]] = {}
        for name, value in plan.graph.tensors.items():
            if name in baseline:
                self._names.setdefault(value, []).append(name)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        graph = self._plan.graph
        stepper = Stepper(graph, self._plan.steps, graph.outputs, inputs, self._step)
        return {n: stepper[v] for n, v in zip(graph.output_names, graph.outputs, strict=True)}

    def _step(self, step: Step, operands: Sequence[Array]) -> list[Array]:
        results = run_step(step, operands)
        for value, array in zip(step.outputs, results, strict=True):
            for name in self._names.get(value, ()):
                self.drift[name] = measure(name, array, self._baseline[name])
        if _has_own_kernel(step):
            self._check_kernel(step, results, run_definition(step, operands))
        return results

    def _check_kernel(self, step: Step, results: list[Array], defined: list[Array]) -> None:
        origin = next((op.origin for op in reversed(step.ops) if op.origin), None)
        for value, ours, theirs in zip(step.outputs, results, defined, strict=True):
            finding = judge(value.name, ours, theirs, _kernel_bound(step), None)
            if finding.status is Status.MISMATCH and origin is not None:
                note = f"quantir's kernel '{step.kernel}' departs from its definition"
                self.kernel_faults.setdefault(origin.output, replace(finding, note=note))


def _has_own_kernel(step: Step) -> bool:
    """Whether there is anything to check: nested graphs had their kernels run node by node."""
    function = getattr(step.function, "func", step.function)
    plain = len(step.ops) == 1 and function is step.ops[0].primitive.compute
    return not plain and all(op.primitive.deterministic and not op.subgraphs() for op in step.ops)


def _kernel_bound(step: Step) -> Bound:
    """Integers are identical, unless the kernel rounds floats that it has computed itself."""
    computed = {
        op.output
        for op in step.ops
        if is_float(op.output.dtype) and op.primitive is not p.DEQUANTIZE
    }
    rounds = any(op.primitive in ROUNDING and op.inputs[0] in computed for op in step.ops)
    return ROUNDED_FLOATS if rounds else Bound()
