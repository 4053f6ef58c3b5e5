"""Cuts a batch's sequences to one element, to show how far what follows a masked pooling can go.

A mean or a maximum of few terms varies more than one of many, so long sequences give too narrow
ranges.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from quantir.quantizer.calibration.data import Batch
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import INT32, INT64, Array
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.primitive import Trait


def shortened(graph: Graph, batch: Batch) -> tuple[list[Batch], set[str]]:
    """The batch as if 0 padded and as if 1 did, and the tensors to observe on those."""
    given = {x: batch.inputs[x.name] for x in graph.inputs if x.name in batch.inputs}
    masks, head = _head(graph, [x for x, array in given.items() if _may_mask(array)])
    cuts = ({x.name: _padded(given[x], pad) for x in masks} for pad in (0, 1) if masks)
    names = {name for name, value in graph.tensors.items() if value in head}
    return [replace(batch, inputs=batch.inputs | cut) for cut in cuts], names


def _may_mask(x: Array) -> bool:
    """Flags, lengths, or ids of which one pads."""
    if not (isinstance(x, np.ndarray) and x.size):
        return False
    return x.dtype in (INT32, INT64) or bool(np.all((x == 0) | (x == 1)))


def _padded(x: Array, pad: int) -> Array:
    if x.size == len(np.atleast_1d(x)) and x.max() > 1:  # a length for each sample
        return np.ones_like(x)
    rows = x.reshape(len(x) if x.ndim > 1 else 1, -1).copy()
    rows[:, 0], rows[:, 1:] = rows.max(1) if x.max() > 1 else 1 - pad, pad
    return rows.reshape(x.shape)


def _head(graph: Graph, candidates: Collection[Value]) -> tuple[set[Value], set[Value]]:
    """The inputs that mask a pooling, and its result with what follows that."""
    flags = {x: {x} for x in candidates}  # for each tensor, the candidates that act on its elements
    data, counted = set(graph.inputs) - flags.keys(), set[Value]()
    masks, head, unsafe = set[Value](), set[Value](), set[Value]()
    for op in (op for op in graph.ops if op.primitive is not p.SHAPE):
        sources = set[Value]().union(*(flags.get(x, ()) for x in op.inputs))
        read, traits = data.intersection(op.inputs), op.primitive.traits
        looks_up = op.primitive is p.GATHER and op["indices"] in flags
        if read or (sources and (looks_up or Trait.PRODUCT in traits)):
            data.update(op.outputs)
        elif op.primitive in (p.REDUCE, p.LESS, p.LESS_EQUAL):
            counted |= sources
        if Trait.PRODUCT in traits:  # only a mask that is a factor acts on the result
            sources = set[Value]().union(*(flags.get(x, ()) for x in op.inputs if x not in data))
        if sources and not looks_up:
            flags |= dict.fromkeys(op.outputs, sources)
        pooled = set[Value]()
        if op.primitive is p.DIV and op.inputs[1] not in data:
            pooled = counted.intersection(*(flags.get(x, ()) for x in op.inputs))
        elif read and (op.primitive is p.MAX_POOL or op.attributes.get("kind") is p.Reduction.MAX):
            pooled = sources
        masks |= pooled
        # Back in the sequence, it may divide by the variance of one element.
        returns = Trait.ELEMENTWISE in traits and read & head and read - head
        if not pooled and (returns or not unsafe.isdisjoint(op.inputs)):
            unsafe.update(op.outputs)
        elif pooled or not head.isdisjoint(op.inputs):
            head.update(op.outputs)
    return masks, head
