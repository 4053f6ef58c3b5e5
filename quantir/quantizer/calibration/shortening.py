"""Cuts a batch's sequences to one element, to show how far what follows a masked pooling can go.

A mean or a maximum of few terms varies more than one of many, so long sequences give too narrow
ranges.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.calibration.taps import Tapped
from quantir.runtime import primitives as p
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import INT32, INT64, Array
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.primitive import Trait

_FILL, _GROWTH = -50.0, 32
"""A maximum that is below the first, and so many times its usual size, is a mask's fill."""


class Head(NamedTuple):
    masks: set[str]
    """The inputs that mask a pooling."""
    tensors: set[str]
    """Its result, and what follows that."""
    maxima: set[str]
    """The results of those poolings that are maxima."""


def short_heads(model: Tapped, graph: Graph, batch: Batch) -> Iterator[tuple[str, Array]]:
    """The head's tensors for the batch as if 0 padded all but one element, and as if 1 did."""

    def shown(inputs: dict[str, Array], names: set[str]) -> dict[str, Array]:
        found: dict[str, Array] = {}
        with suppress(InputError):  # a model need not take sequences so short
            changed = replace(batch, inputs=batch.inputs | inputs)
            model.run(changed, lambda k, x: found.update({k: x.copy()} if k in names else {}))
        return found

    masks, tensors, maxima = find_head(graph, batch)
    usual = shown({}, maxima) if maxima else {}
    floors = {name: min(_FILL, _GROWTH * x.min(initial=0)) for name, x in usual.items()}
    for pad in (0, 1) if masks else ():
        found = shown({name: _padded(batch.inputs[name], pad) for name in masks}, tensors)
        # With the batch along another axis whole sequences are masked, which gives a fill or 0 / 0.
        if all(np.all(x > floors.get(name, -np.inf)) for name, x in found.items()):
            yield from found.items()


def _may_mask(x: object) -> bool:
    """Flags, lengths, or ids of which one pads."""
    if not (isinstance(x, np.ndarray) and x.size):
        return False
    return x.dtype in (INT32, INT64) or bool(np.all((x == 0) | (x == 1)))


def _padded(x: Array, pad: int) -> Array:
    if x.size == len(np.atleast_1d(x)) and x.max() > 1:  # a length for each sample
        return np.ones_like(x)
    rows = x.reshape(len(x) if x.size > len(np.atleast_1d(x)) else 1, -1).copy()
    rows[:, 0], rows[:, 1:] = rows.max(1) if x.max() > 1 else 1 - pad, pad
    return rows.reshape(x.shape)


def find_head(graph: Graph, batch: Batch) -> Head:
    candidates = (x for x in graph.inputs if _may_mask(batch.inputs.get(x.name)))
    flags = {x: {x} for x in candidates}  # for each tensor, the candidates that act on its elements
    data, counted = set(graph.inputs) - flags.keys(), set[Value]()
    masks, head, maxima, unsafe = (set[Value]() for _ in range(4))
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
            maxima.update(op.outputs if sources else ())
        masks |= pooled
        # Back in the sequence, it may divide by the variance of one element.
        returns = Trait.ELEMENTWISE in traits and read & head and read - head
        if not pooled and (returns or not unsafe.isdisjoint(op.inputs)):
            unsafe.update(op.outputs)
        elif pooled or not head.isdisjoint(op.inputs):
            head.update(op.outputs)
    named = ({k for k, x in graph.tensors.items() if x in each} for each in (head, maxima))
    return Head({x.name for x in masks}, *named)
