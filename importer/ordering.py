"""Puts a graph's nodes in an order in which they can run. Exporters do not always."""

import heapq
from collections.abc import Container, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx

from quantir.runtime.errors import ModelError


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def names_read(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and whatever its subgraphs use from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = {value.name for value in graph.input} | {value.name for value in graph.initializer}
        local.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in names_read(inner)]
        used += [value.name for value in graph.output]
        names += [name for name in used if name not in local]
    return list(dict.fromkeys(names))


def describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node '{node.name or next(iter(node.output), '')}'"


def sorted_nodes(
    nodes: Sequence[onnx.NodeProto], given: Container[str], outer: Container[str] = ()
) -> list[onnx.NodeProto]:
    """The file's order where that works. `given` names may not be redefined; `outer` ones may."""
    nodes = list(nodes)
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers or name in given:
                raise ModelError(f"'{name}' is defined twice, the second time by {describe(node)}")
            makers[name] = index
    earlier: dict[int, list[int]] = {}
    for index, node in enumerate(nodes):
        names = names_read(node)
        for name in names:
            if name not in makers and name not in given and name not in outer:
                raise ModelError(f"{describe(node)} reads '{name}', which nothing defines")
        earlier[index] = [makers[name] for name in names if name in makers]
    if all(maker < index for index, listed in earlier.items() for maker in listed):
        return nodes
    sorter = TopologicalSorter(earlier)
    try:
        sorter.prepare()
    except CycleError as error:
        stuck = describe(nodes[min(error.args[1])])
        raise ModelError(f"the graph has a cycle: {stuck} can never run") from None
    ready, order = sorted(sorter.get_ready()), []
    while ready:
        sorter.done(index := heapq.heappop(ready))
        order.append(nodes[index])
        for freed in sorter.get_ready():
            heapq.heappush(ready, freed)
    return order
