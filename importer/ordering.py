"""Puts a graph's nodes in an order in which they can run. Exporters do not always."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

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
    waiting = [0] * len(nodes)
    readers = defaultdict(list)
    for index, node in enumerate(nodes):
        for name in names_read(node):
            if name in makers:
                waiting[index] += 1
                readers[makers[name]].append(index)
            elif name not in given and name not in outer:
                raise ModelError(f"{describe(node)} reads '{name}', which nothing defines")
    ready = [index for index, count in enumerate(waiting) if count == 0]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            waiting[reader] -= 1
            if waiting[reader] == 0:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting, strict=True) if count)
        raise ModelError(f"the graph has a cycle: {describe(stuck)} can never run")
    return order
