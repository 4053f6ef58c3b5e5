"""Leaves nothing in floats, so that `lower` can turn the whole model into integer arithmetic."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from quantir.exporter.editing import origins_of
from quantir.importer.pipeline import import_as_written
from quantir.lowering.lower import lower
from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.planning.layers import StaysFloatError
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.quantizer.planning.steps import Role, StaticPlan, Step, read_step
from quantir.quantizer.schemes.scheme import Built
from quantir.runtime import primitives as p
from quantir.runtime.errors import InputError, UnsupportedError
from quantir.runtime.ir.dtypes import FLOAT32, is_float
from quantir.runtime.ir.graph import Origin
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.types import element_count, static_shape

_LISTED = 10


class IntegerPlan(StaticPlan):
    """Every tensor gets a scale, but those inside a function of one tensor, which is one table."""

    def __init__(self, network: Network, excluded: Mapping[SourceNode, str]) -> None:
        self._functions: dict[str, Step] = {}
        super().__init__(network, excluded, transposed=True)
        self.tables.clear()  # a scale for each column would have to be undone in floats
        needed = {*network.outputs, *(name for s in self.steps.values() for name in s.inputs)}
        inner = {step.node for step in self._functions.values()}
        for name, step in reversed(self._functions.items()):
            if name in needed or not inner.issuperset(network.readers[name]):
                self._add(step)
                needed.update(step.inputs)
            else:
                self.absorbed.add(step.node)

    def _place(self, node: SourceNode) -> None:
        network = self.network
        inputs = list(dict.fromkeys(filter(network.is_activation, node.proto.input)))
        if layer := self.layers.get(node):
            if network.tensors[layer.input].dtype != FLOAT32:  # its casts would stay in floats
                raise UnsupportedError("integer_only needs a float32 model, not a float16 one")
            self._add(self._clamped(Step(node, Role.LAYER, [layer.input], layer=layer)))
        elif not network.is_activation(node.key) or node in network.branches:
            return
        elif node.result is None or node.result.dtype != FLOAT32:
            raise StaysFloatError("its result is not one tensor of float32")
        elif (step := read_step(node)) and step.kind is Role.RECTIFIER and self._is_worth(step):
            self._add(step)
        elif function := self._as_function(node, inputs):
            self._functions[node.key] = function
        else:
            if step is None or not all(map(network.is_activation, step.inputs)):
                step = Step(node, Role.OTHER, inputs)
            self._add(self._clamped(step) if step.kind in (Role.ADD, Role.OTHER) else step)

    def _as_function(self, node: SourceNode, inputs: list[str]) -> Step | None:
        earlier = [self._functions[name] for name in inputs if name in self._functions]
        sources = {name for name in inputs if name not in self._functions}
        sources.update(step.inputs[0] for step in earlier)
        if len(sources) != 1 or not _is_function(node):
            return None
        before = {each: None for step in earlier for each in (*step.before, step.node)}
        return Step(node, Role.FUNCTION, list(sources), before=list(before))


def _is_function(node: SourceNode) -> bool:
    """Whether it works element by element on float tensors, with single numbers for constants."""
    return bool(node.ops) and all(
        Trait.ELEMENTWISE in op.primitive.traits
        and all(
            element_count(value.shape) == 1
            if value.constant is not None
            else is_float(value.dtype) or value in node.uses.producers
            for value in op.inputs
        )
        for op in node.ops
    )


def stored_operands(node: SourceNode) -> list[str]:
    """The constants that a node computes with, unlike those that only set it up."""
    arithmetic = (p.ADD, p.SUB, p.MUL, p.MATMUL, p.CONCAT, p.GATHER)
    values = (value for op in node.ops if op.primitive in arithmetic for value in op.inputs)
    stored = (value for value in values if value.constant is not None and is_float(value.dtype))
    return list(filter(None, map(node.name_of, stored)))


def check_integer_only(built: Built, batches: Sequence[Batch]) -> None:
    """Lower the model, at the sizes of a batch, and refuse it if anything computes in floats."""
    model = built.serializer
    shapes = {name: x.shape for batch in batches[:1] for name, x in batch.inputs.items()}
    graph = import_as_written(model.file(), shapes or None)
    if not batches and any(
        static_shape(value.shape and value.shape[1:]) is None for value in graph.inputs
    ):
        raise InputError("integer_only needs a batch of data, to learn the sizes of the inputs")
    nodes = {node.origin: node for plan in built.plans for node in plan.network.nodes}
    excluded = {node for plan in built.plans for node in plan.excluded}
    makers: dict[str, list[SourceNode]] = defaultdict(list)  # two subgraphs may use one name
    for tensor, origin in origins_of(model):
        makers[tensor] += [nodes[origin]] if origin else []
    reasons: dict[Origin, str] = {}
    for part, reason in lower(graph).floats.items():
        named = (x.whole or x.origin for x in makers[part.output] if x not in excluded)
        for origin in named if makers[part.output] else [part]:
            reasons.setdefault(origin, reason)
    floats = [f"{origin}: {reason}" for origin, reason in reasons.items()]
    if floats:
        more = [f"and {len(floats) - _LISTED} more"] * (len(floats) > _LISTED)
        title = "these nodes have no integer form. Exclude them to leave them in floats:"
        raise UnsupportedError(title, *floats[:_LISTED], *more)
