"""What the schemes share: a plan for each graph, and a walk that writes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from quantir.exporter.editing import Editor
from quantir.exporter.patterns import COMMON
from quantir.exporter.serializing import Serializer
from quantir.quantizer.calibration.data import Batch, Batches, Data
from quantir.quantizer.calibration.ranges import Precision
from quantir.quantizer.calibration.streams import Stream, check_states
from quantir.quantizer.options import Options
from quantir.quantizer.planning.layers import Layer, Table
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.quantizer.planning.plan import Plan
from quantir.quantizer.rounding.parameters import Parameters
from quantir.quantizer.rounding.weights import IntegerWeight, quantize_table
from quantir.runtime import primitives as p
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import INT8, INT32, Array
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.types import TensorType

_Plan = TypeVar("_Plan", bound=Plan, covariant=True)


class Widening(NamedTuple):
    """A tensor or a layer that could have twice the bits."""

    name: str
    noise: float = 0
    """The share of the outputs' noise that it is estimated to give."""
    work: float = 0
    """The share of the multiply-adds that would no longer be in 8 bits."""


@dataclass(frozen=True)
class Built:
    """A quantized model, not yet protobuf."""

    serializer: Serializer
    plans: Sequence[Plan]
    precision: Precision
    saturating: int = 0
    """How many layers have weights that can saturate."""
    widened: Sequence[SourceNode] = field(default_factory=list)
    """The layers with more bits than the others."""
    activations: Mapping[str, Parameters] = field(default_factory=dict)
    """Those with a stored scale."""

    @property
    def layer_count(self) -> int:
        return sum(len(plan.layers) for plan in self.plans)


class Scheme(ABC, Generic[_Plan]):
    def __init__(self, root: Network, options: Options) -> None:
        self.root, self.options = root, options
        check_states(root, options.states or {})
        self.excluded = dict.fromkeys(root.select(options.exclude, "exclude"), "it is excluded")
        self.given: Precision | None = None
        """With the ranges of an earlier search, what that has widened."""
        self.batches: Sequence[Batch] = ()
        """With these, rounding compensates its errors."""

    def read(self, data: Data, purpose: str = "calibration") -> Batches:
        if self.options.states:
            return Stream(data, self.root, self.options.states, purpose)
        return Batches(data, self.root.graph, purpose)

    @abstractmethod
    def plan(self, network: Network, excluded: Mapping[SourceNode, str]) -> _Plan: ...

    @abstractmethod
    def build(self, precision: Precision) -> Built: ...

    def widenings(
        self, outputs: Collection[str], samples: Sequence[Batch], ranked: Callable[[], list[str]]
    ) -> list[Widening]:
        """What could get twice the bits, from what the `outputs` need most.

        `ranked` gives the layers' paths in that order, at a price.
        """
        return []

    @abstractmethod
    def simulate(self, layer: Layer, x: Array) -> Array:
        """What a layer of the built model makes of a float input, as the float model has it."""

    @cached_property
    def plans(self) -> dict[Network, _Plan]:
        plans = {network: self.plan(network, self.excluded) for network in self.root.walk()}
        if not any(plan.layers for plan in plans.values()):
            kinds = "Gemm or MatMul" if self.options.scheme == "weights" else "Conv, Gemm or MatMul"
            raise InputError(
                f"there is nothing to quantize: the model needs a {kinds} that is not"
                " excluded and has stored float32 or float16 weights. Is it quantized already?"
            )
        return plans

    def plans_without(self, paths: Collection[str]) -> dict[Network, _Plan]:
        asked = self.options.target_db is not None or self.options.max_drop is not None
        reason = f"the {'target' if asked else 'floor'} needs it"
        floats = {node: reason for x in self.plans for node in x.nodes if node.path in paths}
        if not floats:
            return self.plans
        return {network: self.plan(network, self.excluded | floats) for network in self.plans}

    def write(
        self, writer: Callable[[Editor, Network], Callable[[SourceNode], bool]]
    ) -> Serializer:
        """`writer` gives for each graph a function that writes a node, or else says it is kept."""

        def write_graph(w: Editor, network: Network) -> Editor:
            write_node = writer(w, network)
            for node in network.nodes:
                w.origin = node.origin
                if not write_node(node):
                    branches = network.branches.get(node, {})
                    bodies = {
                        name: write_graph(w.branch(branch.proto, branch.tensors), branch).edited()
                        for name, branch in branches.items()
                    }
                    w.keep(node.proto, bodies)
            return w

        root = self.root
        return write_graph(Editor.of(root.file, root.graph, COMMON), root).serializer(root.graph)


def layers_of(plans: Collection[Plan]) -> Iterator[Layer]:
    return (layer for plan in plans for layer in plan.layers.values())


def integer_product(
    w: Editor, layer: Layer, x: Value, zero_point: Value, weight: IntegerWeight, bias: Array | None
) -> Op:
    """The layer's sums, as an operation that the exporter can write in any of its forms."""
    name = layer.node.key
    codes = w.weight(f"{name}_weight", weight.codes.T if layer.is_matrix else weight.codes)
    biases = [Value.of(bias, f"{name}_bias")] if bias is not None and bias.any() else []
    return Op(
        p.MATMUL_INTEGER if layer.is_matrix else p.CONV_INTEGER,
        (x, zero_point, codes, w.constant(0, INT8), *biases),
        layer.product.attributes if layer.product else {},
        (Value(TensorType(INT32, layer.node.network.tensors[name].shape)),),
        layer.node.origin,
    )


def by_channel(layer: Layer, values: Array) -> Array:
    """A value for each output channel, shaped to broadcast against the layer's result."""
    return values.reshape(-1, *[1] * (layer.weight.ndim - 2))


def write_lookup(w: Editor, table: Table) -> None:
    """Gathers 8-bit rows, and dequantizes only those."""
    node, (codes, scales) = table.node, quantize_table(table.weight)
    rows = w.gather(w.weight(f"{node.key}_table", codes), w.tensor(table.indices), 0)
    scale = w.weight(f"{node.key}_table_scale", scales)
    real = w.dequantize(rows, scale, w.constant(0, INT8), ((-1, 1),))
    w.define(node.key, w.cast(real, table.weight.dtype))
