"""Steps, and the choice of a step for each operation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from quantir.runtime.errors import (
    NUMERIC_ERRORS,
    InputError,
    LimitError,
    ModelError,
    QuantirError,
    explain,
)
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.evaluation import run_ops
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.patterns import Rule, apply_rules
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.types import TensorType, static_shape
from quantir.runtime.ir.uses import Uses
from quantir.runtime.limits import reserve
from quantir.runtime.plan.stopping import Stoppable, TerminatedError


class Donated(np.ndarray[Any, Any]):
    """An input whose memory the caller has also bound to an output."""


@dataclass(frozen=True)
class Step:
    """One call that does the work of one or more operations."""

    kernel: str
    ops: tuple[Op, ...]
    """In an order in which they can run. The last one's results are the step's."""
    inputs: tuple[Value, ...]
    """The arguments of `function`. Every operand that is neither constant nor internal is one."""
    function: Callable[..., Any]
    """May return `NotImplemented` for arrays that it does not suit. Then `ops` run one by one."""
    slow: str = ""
    """Why a faster kernel that nearly fits was not chosen."""
    bind: Callable[..., Any] | None = None
    """Gives its kernels' calls for the layouts of its inputs, or None: see native/calls.py."""
    contents: tuple[int, ...] = ()
    """The places of the inputs of which `bind` needs the elements too."""
    overwrites: tuple[tuple[int, int], ...] = ()
    """The place of each input that may be `Donated`, and that of the result that it then holds."""

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.ops[-1].outputs

    def check(self, arrays: Sequence[Any], *, fused: bool = True) -> list[TensorType]:
        """The results' types for these operands, if they suit and the limits allow it.

        A fused step makes only its own results. Otherwise those of every operation count.
        """
        known = {
            value: Value(TensorType(value.dtype, array.shape), value.name)
            for value, array in zip(self.inputs, arrays, strict=True)
            if value.constant is None
        }
        for op in self.ops:
            made = (op is self.ops[-1] or not fused) and Trait.VIEW not in op.primitive.traits
            try:
                operands = (known.get(value, value) for value in op.inputs)
                types = op.primitive.result_types(*operands, **op.attributes)
                for result in types if made else ():
                    if (sizes := static_shape(result.shape)) is not None:
                        reserve(sizes, result.dtype)
            except QuantirError as error:
                # The graph was well typed for all that was known, so the sizes are at fault.
                kind = InputError if isinstance(error, ModelError) else type(error)
                raise kind(f"{op.where}: {error}") from error
            known.update(zip(op.outputs, map(Value, types), strict=True))
        return list(types)

    def results(self, returned: Any, operands: Sequence[Array]) -> list[Array]:
        """What `function` returned as arrays, or for `NotImplemented` what the definitions give."""
        if returned is NotImplemented:
            if len(self.ops) > 1:
                self.check(operands, fused=False)
            try:
                returned = run_ops(self.ops, dict(zip(self.inputs, operands, strict=True)))
            except Exception as error:
                self.fail(error)
        return [*map(np.asarray, returned if isinstance(returned, tuple) else (returned,))]

    def fail(self, error: Exception) -> NoReturn:
        """Raise a kernel's error with the node's name. Only bad numbers are the data's fault."""
        if isinstance(error, TerminatedError):
            raise error
        where = self.ops[-1].where
        if not isinstance(error, (QuantirError, *NUMERIC_ERRORS)):
            error.add_note(f"while computing {where}")
            raise error
        kind = LimitError if isinstance(error, LimitError | MemoryError) else InputError
        raise kind(f"{where}: {explain(error)}") from error


def choose_steps(
    graph: Graph, rules: Sequence[Rule[Step]], compile_subgraph: Callable[[Graph], object]
) -> list[Step]:
    """Work backwards from the outputs, so that whatever a step absorbs is never asked for.

    A rule offers a better step than the plain one for an operation, and may absorb its producers.
    """
    uses = Uses(graph)
    needed = set(graph.outputs)
    steps = []
    for op in reversed(graph.ops):
        if needed.isdisjoint(op.outputs):
            continue
        misses: list[str] = []
        try:
            step = apply_rules(rules, op, uses, misses=misses)
        except QuantirError as error:
            raise type(error)(f"{op.where}: {error}") from error
        if step is None:
            compiled = {key: Stoppable(compile_subgraph(g)) for key, g in op.subgraphs().items()}
            attributes = {**op.attributes, **compiled}
            compute = op.primitive.compute
            step = Step(
                op.primitive.name,
                (op,),
                op.inputs,
                partial(compute, **attributes) if attributes else compute,
            )
        needed.update(step.inputs)
        steps.append(replace(step, slow=misses[0]) if misses else step)
    return steps[::-1]


def stored_parameters(op: Op, *codes: str) -> list[Array]:
    """The scale and the zero point of each of these operands. They must be constant."""
    names = (f"{name}_{parameter}" for name in codes for parameter in ("scale", "zero_point"))
    return [np.asarray(op[name].constant) for name in names]
