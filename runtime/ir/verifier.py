"""Checks that a graph is well formed and well typed."""

from quantir.runtime.errors import ModelError, QuantirError
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.types import shapes_conflict


def verify(graph: Graph) -> None:
    """Raise a `ModelError` unless each value is made once, before use, with its rule's type."""
    defined: set[Value] = set()
    _define(graph.inputs, defined, "the graph's inputs")
    for op in graph.ops:
        _check_defined(op.inputs, defined, op.where)
        for subgraph in op.subgraphs().values():
            verify(subgraph)
        _check_types(op)
        _define(op.outputs, defined, op.where)
    _check_defined(graph.outputs, defined, "the graph's outputs")


def _define(values: tuple[Value, ...], defined: set[Value], where: str) -> None:
    for value in values:
        if value in defined:
            raise ModelError(f"{where}: {value.label} is defined twice")
        defined.add(value)


def _check_defined(values: tuple[Value, ...], defined: set[Value], where: str) -> None:
    for value in values:
        if value.constant is None and value not in defined:
            raise ModelError(f"{where}: {value.label} is used before it is defined")


def _check_types(op: Op) -> None:
    try:
        expected = op.primitive.result_types(*op.inputs, **op.attributes)
    except QuantirError as error:
        raise type(error)(f"{op.where}: {error}") from error
    if len(expected) != len(op.outputs):
        raise ModelError(f"{op.where}: has {len(op.outputs)} results, not {len(expected)}")
    for value, inferred in zip(op.outputs, expected, strict=True):
        if value.dtype != inferred.dtype or shapes_conflict(value.shape, inferred.shape):
            raise ModelError(f"{op.where}: {value.label} is typed {value.type}, not {inferred}")
