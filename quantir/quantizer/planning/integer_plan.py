"""Gives every tensor a scale, but those inside what `lower` computes in one piece."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from quantir.lowering.rows import finest_normalization, spelled_normalization
from quantir.quantizer.calibration.statistics import Masked
from quantir.quantizer.planning.fills import find_fills
from quantir.quantizer.planning.layers import StaysFloatError
from quantir.quantizer.planning.masks import Masking, row_length
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.quantizer.planning.plan import Plan
from quantir.quantizer.planning.steps import Role, StaticPlan, Step, factor_of, read_step
from quantir.runtime import primitives as p
from quantir.runtime.errors import UnsupportedError
from quantir.runtime.ir.dtypes import BOOL, FLOAT32, Array, is_float
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.patterns import Pattern, constant, operation, scalar
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.types import element_count
from quantir.runtime.passes.qdq.quantized import CLAMP

_AFFINE = operation([p.ADD, p.SUB, p.MUL, p.DIV], "x", constant("other")).where(
    lambda match: match["x"].shape == match.root.output.shape, "it broadcasts"
)
_REARRANGEMENT = operation(Trait.REARRANGES, "x").shared()
_ROUNDING = operation([p.ROUND, p.FLOOR, p.CEIL])
_SPELLED_OUT = spelled_normalization(Pattern(name="x"))
_WITHOUT_NAN = p.WHERE(p.NOT(p.EQUAL("x", "x")), scalar(rank=8), "x").shared()


class IntegerPlan(StaticPlan):
    """A function of one tensor, a normalization, and a product with its factors are one step."""

    def __init__(self, network: Network, excluded: Mapping[SourceNode, str]) -> None:
        self._functions: dict[str, Step] = {}
        self._fed = _fed_values(network.graph)
        self._spelled_out = {
            node: step
            for step in _normalizations(network)
            if excluded.keys().isdisjoint(step.nodes)
            for node in step.nodes
        }
        super().__init__(network, excluded, transposed=True)
        self.tables.clear()  # a scale for each column would have to be undone in floats
        self._settle_functions()
        self.softmaxes = {x.key: length for x in network.nodes if (length := row_length(x))}
        """The results, with the lengths of their rows."""
        makers = {x.key: x for x in network.nodes if x.key in self.softmaxes}
        copies = (x for x in self.steps.values() if _as_copy(x.node))
        self.guarded = {x.output: makers[x.inputs[0]] for x in copies if x.inputs[0] in makers}
        """The softmaxes that give zeros for a row of -inf, by the names of those results."""
        self.masking = masking = Masking(network)
        self.shared += masking.shared
        self.shared += [(name, name) for name in masking.masked]  # so their channels get no ratios
        fed = {name: self._fed[x] for name, x in network.tensors.items() if x in self._fed}
        self.raw = {name: inputs for name, inputs in fed.items() if name not in masking.products}
        """What comes from the inputs through no product, and from which."""
        self.fills = find_fills(network, {*self.quantized} - masking.masked.keys(), self.raw)
        scores = {name for name, _ in masking.shared}
        self.flags = self._flags() - scores
        """What masks are computed from, and integers as floats. Whole numbers must stay exact."""
        self.unrounded = {*masking.masked, *self.flags} - (scores & masking.masks)

    def _flags(self) -> set[str]:
        network, masked, before = self.network, self.masking.masked, set[str]()
        for node in reversed(network.nodes):
            if node.key in masked or (node.key in before and not node.reads_only_sizes):
                before.update(x for x in node.proto.input if x not in self.masking.products)
        before -= self._layer_inputs
        for name, step in self.makers.items():
            cast = step.node.match(p.CAST("x"))
            last = next((x for x in step.nodes[::-1] if not x.trace(CLAMP)[1]), step.node)
            if (cast and not is_float(cast["x"].dtype)) or last.match(_ROUNDING):
                before.add(name)
        return set(filter(network.is_activation, before)) - masked.keys()

    def _place(self, node: SourceNode) -> None:
        network = self.network
        inputs = list(dict.fromkeys(filter(network.is_activation, node.proto.input)))
        if node in self.steps or node in network.branches:
            return
        if layer := self.layers.get(node):
            if network.tensors[layer.input].dtype != FLOAT32:  # its casts would stay in floats
                raise UnsupportedError("integer_only needs a float32 model, not a float16 one")
            self._add(self._clamped(Step(node, Role.LAYER, [layer.input], layer=layer)))
        elif network.tensors.get(node.key) not in self._fed:
            return  # it follows from sizes, and is a constant once those are fixed
        elif not network.is_activation(node.key):
            if function := self._as_function(node):
                self._functions[node.key] = function
            elif inputs and not node.reads_only_sizes:
                self.decisions[node] = inputs
        elif node.result is None or node.result.dtype != FLOAT32:
            raise StaysFloatError("its result is not one tensor of float32")
        elif step := self._spelled_out.get(node) or _as_normalization(node, inputs):
            self._add(self._clamped(self._with_gain_and_bias(step)))
        elif (step := self._as_product(node) or _as_copy(node)) or (
            (step := read_step(node)) and step.kind is Role.RECTIFIER and self._is_worth(step)
        ):
            self._add(step)
        elif function := self._as_function(node):
            self._functions[node.key] = function
        else:
            if step is None or not all(map(network.is_activation, step.inputs)):
                step = Step(node, Role.OTHER, inputs)
            self._add(self._clamped(step) if step.kind in (Role.ADD, Role.OTHER) else step)

    def _as_function(self, node: SourceNode) -> Step | None:
        """Its result may be a truth value, which a later part of the function reads."""
        network = self.network
        names = [x for x in node.proto.input if x and network.tensors[x].constant is None]
        earlier = [self._functions[name] for name in names if name in self._functions]
        sources = {name for name in names if name not in self._functions}
        sources.update(step.inputs[0] for step in earlier)
        if len(sources) != 1 or not network.is_activation(*sources) or not _is_function(node):
            return None
        before = {each: None for step in earlier for each in step.nodes}
        return Step(node, Role.FUNCTION, list(sources), before=list(before))

    def _settle_functions(self) -> None:
        """Only those that something else reads become steps."""
        network = self.network
        needed = {*network.outputs, *(name for s in self.steps.values() for name in s.inputs)}
        steps = *self._functions.values(), *self.steps.values()
        inner = {node for step in steps for node in step.nodes}
        for name, step in reversed(self._functions.items()):
            readers = network.readers[name]
            is_read = not inner.issuperset(readers)
            if not network.is_activation(name):
                is_read |= any(x.key not in self._functions or x in self.decisions for x in readers)
            if not (is_read or name in needed):
                self.absorbed.add(step.node)
            elif network.is_activation(name):
                super()._add(step)
                needed.update(step.inputs)
            else:
                self.decisions[step.node] = list(
                    filter(network.is_activation, step.node.proto.input)
                )
                needed.update(self.decisions[step.node])

    def _as_product(self, node: SourceNode) -> Step | None:
        """Of two activations. Factors on either side of it only change its scales."""
        match = node.match(p.MATMUL("x", "w"))
        names = [node.name_of(value) or "" for value in match.root.inputs] if match else [""]
        if not all(map(self.network.is_activation, names)):
            return None
        step = Step(node, Role.PRODUCT, [])
        for name in dict.fromkeys(names):
            function = self._functions.get(name)
            if function and self.network.only_reader(name) and all(map(factor_of, function.nodes)):
                step.before += function.nodes
                name = function.inputs[0]
            step.inputs += [name] * (name not in step.inputs)
        return self._clamped(self._extended(step, factor_of))

    def _with_gain_and_bias(self, step: Step) -> Step:
        """A group normalization is exported with a reshape before those."""
        step = self._extended(step, _is_affine)
        if all(np.ptp(numbers) == 0 for node in step.nodes for numbers in _gains_and_biases(node)):
            moved = self._extended(step, lambda node: bool(node.match(_REARRANGEMENT)))
            if (longer := self._extended(moved, _is_affine)) is not moved:
                return longer
        return step

    def _extended(self, step: Step, takes: Callable[[SourceNode], object]) -> Step:
        while (node := self.network.only_reader(step.output)) and node not in self.excluded:
            if not (node.result and node.result.dtype == FLOAT32 and takes(node)):
                break
            step = replace(step, node=node, before=step.nodes, clamps=[])
        return step

    def _add(self, step: Step) -> None:
        super()._add(step)
        self.absorbed.update(step.before)


def masked_in(plan: Plan) -> Mapping[str, Masked]:
    return plan.masking.masked if isinstance(plan, IntegerPlan) else {}


def finest_scales(normalization: Step) -> tuple[float, float]:
    """Of its input and its result, for the integer form."""
    ops = [op for node in normalization.nodes for op in node.ops]
    for place, op in enumerate(ops):
        if op.primitive is p.NORMALIZE:
            epsilon, axes = op.attributes["epsilon"], op.attributes["axes"]
        elif match := _SPELLED_OUT.match(op, normalization.node.network.uses):
            epsilon, axes = match["epsilon"].scalar() or 0, match["axes"].ints() or ()
        else:
            continue
        count = element_count(op.output.shape and tuple(map(op.output.dim, axes))) or 1
        factors = (x.constant for y in ops[place:] if y.primitive is p.MUL for x in y.inputs)
        gain = math.prod(np.abs(x).max(initial=0) for x in factors if x is not None)
        return finest_normalization(float(epsilon), count, float(gain))
    return 0, 0


def _fed_values(graph: Graph) -> dict[Value, frozenset[str]]:
    """Those that depend on more of the inputs than their shapes, with those inputs' names."""
    fed = {x: frozenset([x.name]) for x in graph.inputs}
    for op in graph.ops:
        read = [fed[x] for x in op.inputs if x in fed and op.primitive is not p.SHAPE]
        if read or not op.primitive.deterministic:
            fed |= dict.fromkeys(op.outputs, frozenset[str]().union(*read))
    return fed


def _is_function(node: SourceNode) -> bool:
    """Whether it works element by element, with single numbers for constants."""
    if node.result is None or node.result.dtype not in (FLOAT32, BOOL):
        return False
    return bool(node.ops) and all(
        Trait.ELEMENTWISE in op.primitive.traits
        and all(value.constant is None or element_count(value.shape) == 1 for value in op.inputs)
        for op in node.ops
    )


def _is_affine(node: SourceNode) -> bool:
    """Or does nothing at all, as a Cast to the same type."""
    return bool(node.name_of(node.trace(_AFFINE)[0]))


def _gains_and_biases(node: SourceNode) -> list[Array]:
    steps = node.trace(_AFFINE | _REARRANGEMENT)[1]
    return [np.asarray(step["other"].constant) for step in steps if "other" in step.values]


def _as_normalization(node: SourceNode, inputs: list[str]) -> Step | None:
    last = node.trace(_AFFINE | _REARRANGEMENT)[0]
    op = node.uses.made_by(last, p.NORMALIZE) if last else None
    if op and node.name_of(_REARRANGEMENT.trace(op["x"], node.uses, len(node.ops))[0]):
        return Step(node, Role.NORMALIZATION, inputs)
    return None


def _normalizations(network: Network) -> Iterator[Step]:
    """Those that are spelled out in several nodes, whose inner results nothing else reads."""
    makers = {node.key: node for node in network.nodes}
    for last in network.nodes:
        op = last.ops and last.result and last.uses.producers.get(last.result)
        if not (op and (match := _SPELLED_OUT.match(op, network.uses))):
            continue
        inner, inputs = {last}, dict[str, None]()
        waiting = list(last.proto.input)
        while waiting:
            if network.tensors.get(name := waiting.pop()) is match["x"]:
                inputs[name] = None
            elif network.is_activation(name) and name in makers and makers[name] not in inner:
                inner.add(makers[name])
                waiting += makers[name].proto.input
        before = [node for node in network.nodes if node in inner and node is not last]
        ops = (op for node in inner for op in node.ops if op.output.constant is None)
        hidden = all(inner.issuperset(network.readers[node.key]) for node in before)
        if (
            inputs
            and hidden
            and {*ops} <= {*match.ops}
            and inner.isdisjoint(makers.get(name) for name in network.outputs if name != last.key)
        ):
            yield Step(last, Role.NORMALIZATION, list(inputs), before=before)


def _as_copy(node: SourceNode) -> Step | None:
    """PyTorch's attention replaces each NaN after its softmax. No code is one."""
    op = node.uses.producers.get(node.result) if node.result else None
    match = _WITHOUT_NAN.match(op, node.network.uses) if op else None
    name = node.name_of(match["x"]) if match else None
    return Step(node, Role.SELECTION, [name]) if name else None
