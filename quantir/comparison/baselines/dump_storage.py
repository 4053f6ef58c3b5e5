"""Recognises a dump that is stored in another layout or signedness throughout.

A single tensor that departs from the rest is a fault, so the tensors vote.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from quantir.comparison.baselines.conventions import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Move,
    Stored,
    distance,
    image_names,
    moved_shape,
    shifted,
    sign_offset,
)
from quantir.comparison.differences import is_equal
from quantir.comparison.walk.stepping import Stepper
from quantir.data.golden_names import every_tensor, fixed_point_constants
from quantir.runtime.engine import Engine
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import Array, DType, is_integer
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.passes.qdq.operands import EITHER_WIDTH

_MOVES = CHANNELS_LAST, CHANNELS_FIRST


@dataclass(frozen=True)
class Storage:
    """How a dump differs from the graph that it is compared with."""

    move: Move | None = None
    shifts: frozenset[DType] = frozenset()
    """The graph's types of codes that the dump has in the other signedness."""
    images: set[str] = field(default_factory=set)
    """The tensors that must follow the layout. A compiler may leave any other as it was."""
    computed: set[str] = field(default_factory=set)
    """Those that must follow the signedness: all but the inputs, the outputs and the weights."""
    constants: set[str] = field(default_factory=set)
    """Multipliers and the like, which are lists whatever the layout."""

    def read(self, name: str, array: Array, ours: Array) -> Array:
        """A dumped tensor, stored as ours is."""
        array = self._signed(name, array, ours)
        if name in self.constants:
            return _as_list(array, ours)
        if (move := self._move_of(name, array, ours)) is None:
            return array
        moved = _undone(array, ours, move)
        return np.moveaxis(array, *move[::-1]) if moved is None else moved

    def of(self, name: str, array: Array, ours: Array) -> Stored:
        """What `read` undoes."""
        codes = self._signed(name, array, ours)
        offset = 0 if codes is array or not array.size else int(array.flat[0]) - int(codes.flat[0])
        move = None if name in self.constants else self._move_of(name, codes, ours)
        return Stored(array.shape, move, offset)

    def _signed(self, name: str, array: Array, ours: Array) -> Array:
        if ours.dtype in self.shifts and (codes := shifted(array, ours.dtype)) is not None:
            return codes if name in self.computed or _is_shifted(array, ours) else array
        return array

    def _move_of(self, name: str, array: Array, ours: Array) -> Move | None:
        if ours.ndim < 3:
            return None
        for move in _MOVES:
            if _is_idle(move, ours) and array.shape == moved_shape(ours.shape, move):
                return move
        if self.move is None:
            return None
        if name in self.images and not _is_idle(self.move, ours):
            fits = array.shape == ours.shape or _undone(array, ours, self.move) is not None
            return self.move if fits else None
        moves = (None,) if name in self.images else (None, *_MOVES)
        forms = {move: x for move in moves if (x := _undone(array, ours, move)) is not None}
        return min(forms, key=lambda move: distance(forms[move], ours), default=None)

    def notes(self) -> Iterator[str]:
        if self.move:
            end = "last" if self.move == CHANNELS_LAST else "first"
            yield f"The dump has its channels {end}, and was compared as such."
        for ours in sorted(self.shifts, key=str, reverse=True):
            theirs, sign = (ours.name[1:], "minus") if ours.kind == "u" else (f"u{ours}", "plus")
            yield (
                f"The dump has {theirs} codes for {ours} ones, each {sign} {sign_offset(ours)},"
                " and was compared as such."
            )


def recognise(
    dump: Mapping[str, Array],
    written: Graph,
    graph: Graph,
    inputs: Mapping[str, Array],
    engine: Engine,
) -> Storage:
    """Flat buffers and wide types show neither layout nor sign, so the graph's own run is asked."""
    variable = set(graph.inputs)
    for op in graph.ops:
        variable.update(() if variable.isdisjoint(op.inputs) else op.outputs)
    tensors = {n: v for n, v in every_tensor(graph, dump).items() if n in dump and v in variable}
    computed = tensors.keys() - inputs.keys() - set(graph.output_names)
    convolved = image_names(written)
    images = {n for n in computed if n in convolved or n.rpartition(":")[0] in convolved}
    of_images, of_others = (defaultdict[Move, list[int]](list) for _ in range(2))
    signs = Counter[DType]()
    for name, ours in _own_run(graph, tensors, inputs, engine):
        array = dump[name]
        if (codes := shifted(array, ours.dtype)) is not None and _is_shifted(array, ours):
            array = codes
            signs[ours.dtype] += 1
        elif ours.dtype in EITHER_WIDTH and name in computed:
            signs[ours.dtype] -= 1
        for move in _MOVES:
            if vote := _vote(array, ours, move):
                (of_images if name in images else of_others)[move].append(vote)

    def support(move: Move) -> int:
        """A compiler turns what convolutions and pools make, and may leave the rest as it was."""
        if any(of_images.values()):
            return sum(of_images[move])
        return sum(x for x in of_others[move] if x > 0 or not convolved)

    best = max(_MOVES, key=support)
    constants = set(fixed_point_constants(graph))
    return Storage(
        best if support(best) > 0 else None, frozenset(+signs), images, computed, constants
    )


def reproduced(
    dump: Mapping[str, Array],
    read: Callable[[str, Array], Array],
    graph: Graph,
    inputs: Mapping[str, Array],
    engine: Engine,
) -> set[str]:
    """The dumped tensors that quantir gives too, asked for the outputs, for these or for all."""
    everything = every_tensor(graph, dump)
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    return {
        name
        for tensors in (outputs, {n: v for n, v in everything.items() if n in dump}, everything)
        for name, ours in _own_run(graph, tensors, inputs, engine)
        if name in dump and is_equal(ours, read(name, ours))
    }


def _own_run(
    graph: Graph, tensors: Mapping[str, Value], inputs: Mapping[str, Array], engine: Engine
) -> Iterator[tuple[str, Array]]:
    engine = copy.copy(engine)  # whose seeded random nodes start afresh
    plan = engine.compile(replace(graph, outputs=(*tensors.values(),), output_names=(*tensors,)))
    planned = dict(zip(tensors, plan.graph.outputs, strict=True))
    stepper = Stepper(plan.steps, planned, {v: inputs[v.name] for v in plan.graph.inputs})
    with suppress(InputError):  # which the comparison itself will meet
        for name in tensors:
            yield name, stepper[name]
            stepper.release(name)


def _as_list(array: Array, ours: Array) -> Array:
    """One number for a whole tensor may be given once, or again for each channel."""
    if array.size == ours.size:
        return array.reshape(ours.shape)
    if 1 in (array.size, ours.size) and np.unique(array).size == 1:
        return np.full(ours.shape, array.flat[0])
    return array


def _is_shifted(array: Array, ours: Array) -> bool:
    """Whether its mean is nearer to ours in the other signedness."""
    if not (array.size and ours.size and is_integer(array.dtype)):
        return array.dtype in EITHER_WIDTH
    gap = float(array.mean()) - float(ours.mean())
    return (-gap if ours.dtype.kind == "u" else gap) > sign_offset(ours.dtype) / 2


def _undone(array: Array, ours: Array, move: Move | None) -> Array | None:
    """The array in our layout, if it can have been stored with its channels so moved."""
    shape = ours.shape if move is None else moved_shape(ours.shape, move)
    if array.shape not in (shape, (ours.size,)):
        return None
    whole = array.reshape(shape)
    return whole if move is None else np.moveaxis(whole, *move[::-1])


def _is_idle(move: Move, ours: Array) -> bool:
    """With one channel or one pixel, the elements stay in their order."""
    return ours.shape[move[0]] in (1, math.prod(ours.shape[1:]))


def _vote(array: Array, ours: Array, move: Move) -> int:
    """1 if it fits far better with its channels so moved, and -1 if far worse."""
    if ours.ndim < 3 or _is_idle(move, ours):
        return 0
    forms = (_undone(array, ours, each) for each in (None, move))
    plain, moved = (math.inf if x is None else distance(x, ours) for x in forms)
    return (2 * moved < plain) - (2 * plain < moved)
