"""What a primitive's export rule is written against."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.types import TensorType


class Writer(Builder, ABC):
    """Writes standard ONNX nodes, directly or by emitting primitives, whose own rules then do."""

    opset: int
    """The version that is being written. If a node needs a later one, writing starts again."""
    exact: bool
    """Whether to keep every bit of a quantized result, rather than to write the QDQ pattern."""

    @abstractmethod
    def node(self, op_type: str, *inputs: Value | None, since: int = 0, **attributes: Any) -> Value:
        """A node with the result type of the operation that is being exported.

        The opset that its types and attribute names need is looked up. `since` is for what a
        schema cannot tell, such as a newer value of an attribute. None omits an attribute.
        """

    @abstractmethod
    def nodes(
        self, op_type: str, *inputs: Value | None, types: Sequence[TensorType] = (),
        since: int = 0, **attributes: Any,
    ) -> tuple[Value, ...]:  # fmt: skip
        """The same for a node with several results, or with results of other `types`."""

    @abstractmethod
    def subgraph(self, graph: Graph, captured: Sequence[Value]) -> object:
        """`graph` as an attribute. Its last inputs are `captured`, which it reads from outside."""

    @abstractmethod
    def caveat(self, reason: str) -> None:
        """Tell the user that the standard cannot express all of this operation."""


def as_node(op_type: str, **fixed: Any) -> Callable[..., tuple[Value, ...]]:
    """The rule of a primitive that is one ONNX operator, with the same inputs and attributes."""

    def export(w: Writer, *operands: Value, **attributes: Any) -> tuple[Value, ...]:
        return w.nodes(op_type, *operands, **attributes, **fixed)

    return export
