"""Runs a float model and shows its tensors to a listener as they are made.

No tensor outlives its last use, and those inside an If are seen too.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import TypeAlias

from quantir.model import load
from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.planning.network import Network
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.primitive import Primitive, Trait
from quantir.runtime.ir.uses import needed_ops
from quantir.runtime.limits import active_limits

Listener: TypeAlias = Callable[[str, Array], Array | None]
"""Takes a tensor's name, with its network's prefix. It may return what is to take its place."""

_listener: ContextVar[Listener] = ContextVar("listener")


class _ListenerError(Exception):
    """Carries a listener's error past the interpreter, which would blame a node for it."""


def _tap(x: Array, *, name: str) -> Array:
    try:
        changed = _listener.get()(name, x)
    except InputError as error:
        raise _ListenerError(str(error)) from error
    return x if changed is None else changed.astype(x.dtype, copy=False)


TAP = Primitive(
    "tap",
    lambda x, *, name: x.type,
    _tap,
    foldable=False,
    deterministic=False,
    traits=Trait.VIEW,
    meaning="`x`, or what the quantizer puts in its place.",
)


class Tapped:
    """Without `outputs`, a run computes no more than the tensors that have these `names`."""

    def __init__(
        self, network: Network, names: Collection[str], outputs: Sequence[str] = (),
        kernels: str = "auto",
    ) -> None:  # fmt: skip
        values = tuple(network.tensors[name] for name in outputs)
        graph = replace(network.graph, outputs=values, output_names=tuple(outputs))
        graph = with_taps(network, graph, set(names))
        if not outputs:
            ends = [op for op in graph.ops if any(each.primitive is TAP for each in _within(op))]
            ops = needed_ops(graph.ops, (op.output for op in ends))
            read = {value for op in ops for value in op.inputs}
            last = tuple(op.output for op in ends if op.output not in read)
            graph = replace(graph, outputs=last, output_names=tuple(map(str, range(len(last)))))
        self._model = load(graph, kernels=kernels, fuse_qdq=False, limits=active_limits())

    def run(self, batch: Batch, listener: Listener) -> dict[str, Array]:
        token = _listener.set(listener)
        try:
            return self._model.run(batch.inputs)
        except (InputError, _ListenerError) as error:
            raise InputError(f"{batch.label}: {error}") from error
        finally:
            _listener.reset(token)


def _within(op: Op) -> list[Op]:
    return [op, *(inner for graph in op.subgraphs().values() for inner in graph.walk())]


def with_taps(network: Network, graph: Graph, wanted: set[str]) -> Graph:
    names = defaultdict(list)
    for name, value in network.tensors.items():
        if network.prefix + name in wanted:
            names[value].append(network.prefix + name)
    branches = {each.graph: each for both in network.branches.values() for each in both.values()}
    ops, current = list[Op](), dict[Value, Value]()

    def tap(values: tuple[Value, ...]) -> None:
        for value in values:
            for name in names.get(value, ()):
                ops.append(
                    Op(TAP, (current.get(value, value),), {"name": name}, (Value(value.type),))
                )
                current[value] = ops[-1].output

    tap(graph.inputs)
    for op in graph.ops:
        nested = {
            k: with_taps(branches[g], g, wanted) for k, g in op.subgraphs().items() if g in branches
        }
        inputs = tuple(current.get(value, value) for value in op.inputs)
        ops.append(replace(op, inputs=inputs, attributes={**op.attributes, **nested}))
        tap(op.outputs)
    outputs = tuple(current.get(value, value) for value in graph.outputs)
    return Graph(graph.inputs, tuple(ops), outputs, graph.output_names)
