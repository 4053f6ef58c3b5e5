"""What the recurrent operators share: directions, layouts, sequence lengths and activations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

from quantir.op_converters import activations
from quantir.op_converters.checks import checked, within
from quantir.op_converters.loops import repeat
from quantir.op_converters.registry import Floats, Strings
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import END, Builder
from quantir.runtime.ir.dtypes import INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank

Activation: TypeAlias = Callable[[Builder, Value], Value]

_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _affine(b: Builder, x: Value, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return b.add(b.mul(x, alpha), beta)


_ACTIVATIONS: dict[str, tuple[Callable[..., Value], Strings]] = {
    "relu": (activations.relu, ()),
    "tanh": (lambda b, x: b.emit(p.TANH, x), ()),
    "sigmoid": (lambda b, x: b.emit(p.SIGMOID, x), ()),
    "affine": (_affine, ("alpha", "beta")),
    "leakyrelu": (activations.leaky_relu, ("alpha",)),
    "thresholdedrelu": (activations.thresholded_relu, ("alpha",)),
    "scaledtanh": (activations.scaled_tanh, ("alpha", "beta")),
    "hardsigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "elu": (activations.elu, ("alpha",)),
    "softsign": (activations.softsign, ()),
    "softplus": (activations.softplus, ()),
}


def direction_count(direction: str) -> int:
    check_choice("direction", direction, tuple(_BACKWARDS))
    return len(_BACKWARDS[direction])


def activations_of(
    direction: str, defaults: Strings, names: Strings, alphas: Floats, betas: Floats
) -> list[list[Activation]]:
    """Each direction's functions. They take the alphas and betas that they need, in order."""
    needed = len(defaults) * direction_count(direction)
    names = names or defaults * 2
    if len(names) not in (needed, 2 * len(defaults)):
        raise ModelError(f"activations={list(names)} must name {needed} functions")
    supplies = {"alpha": list(alphas), "beta": list(betas)}
    functions: list[Activation] = []
    for name in names[:needed]:
        check_choice("activations", name.lower(), tuple(_ACTIVATIONS))
        function, keys = _ACTIVATIONS[name.lower()]
        functions.append(partial(function, **{k: supplies[k].pop(0) for k in keys if supplies[k]}))
    return [functions[: len(defaults)], functions[len(defaults) :]]


class Cell(Protocol):
    def project(self, b: Builder, x: Value, side: int) -> Value:
        """All that does not depend on the states, for the whole sequence at once."""

    def step(self, b: Builder, projected: Value, states: list[Value], side: int) -> list[Value]:
        """The next states, the hidden one first. `side` is the index of the direction."""


class Sequences(NamedTuple):
    """A recurrent operator's data, in the layout that the node gives it."""

    x: Value
    lengths: Value | None
    initial: Sequence[Value | None]
    direction: str
    layout: int


def reverse_sequences(b: Builder, x: Value, lengths: Value) -> Value:
    """Reverse the first `lengths[i]` steps of each `x[:, i]`."""
    steps = b.unsqueeze(b.arange(b.dim(x, 0)), [1])
    source = b.where(b.less(steps, lengths), b.sub(b.sub(lengths, 1), steps), steps)
    entries = b.broadcast(b.arange(b.dim(x, 1)), b.shape(source))
    positions = b.concat([b.unsqueeze(index, [2]) for index in (source, entries)], 2)
    return b.emit(p.GATHER_ND, x, positions, batch_dims=0)


def checked_lengths(b: Builder, lengths: Value, x: Value) -> Value:
    """`lengths` as int64, for an `x` of [time, batch, ...]."""
    lengths = b.reshape(b.cast(lengths, INT64), [b.dim(x, 1)])
    valid = within(b, lengths, 0, b.dim(x, 0))
    return checked(b, lengths, valid, "a sequence length is negative or longer than the input")


def _one_direction(
    b: Builder, cell: Cell, projected: Value, lengths: Value | None, initial: list[Value], side: int
) -> list[Value]:
    """The final states, then every step's hidden state."""
    limits = lengths and b.unsqueeze(lengths, [1])

    def step(inner: Builder, time: Value, states: list[Value]) -> list[Value]:
        row = inner.gather(projected, time, 0)
        if limits is None:
            new = cell.step(inner, row, states, side)
            return [*new, new[0]]
        # A quantized cell takes the range of the last outputs, which are 0 after a sequence ends.
        output = inner.where(inner.less(inner.sub(time, 1), limits), states[0], 0)
        new = cell.step(inner, row, [output, *states[1:]], side)
        active = inner.less(time, limits)
        kept = [inner.where(active, *pair) for pair in zip(new, states, strict=True)]
        return [*kept, inner.where(active, new[0], 0)]

    *finals, outputs = repeat(b, b.dim(projected, 0), initial, step)
    shape = b.shape(initial[0])
    finals = [b.reshape(b.where(b.less(0, limits), v, 0) if limits else v, shape) for v in finals]
    return [*finals, b.reshape(outputs, [b.dim(projected, 0), shape])]


def recur(b: Builder, cell: Cell, data: Sequences, hidden: int) -> list[Value]:
    """The operator's outputs: every step's hidden state, then the final states."""
    check_choice("layout", data.layout, (0, 1))
    check_rank(data.x, 3, "X")

    def batch_swapped(value: Value) -> Value:
        return b.transpose(value, (1, 0, 2)) if data.layout else value

    x = batch_swapped(data.x)
    duration, shape = b.dim(x, 0), b.sizes([direction_count(data.direction), b.dim(x, 1), hidden])
    initial = [
        b.reshape(batch_swapped(state), shape) if state else b.broadcast(b.like(0, x), shape)
        for state in data.initial
    ]
    lengths = data.lengths and checked_lengths(b, data.lengths, x)
    if lengths is not None:
        x = b.slice(x, 0, 0, b.reduce(lengths, p.Reduction.MAX))

    def directed(steps: Value, backwards: bool) -> Value:
        if not backwards:
            return steps
        return reverse_sequences(b, steps, lengths) if lengths else b.slice(steps, 0, -1, -END, -1)

    sides = []
    for side, backwards in enumerate(_BACKWARDS[data.direction]):
        projected = directed(cell.project(b, x, side), backwards)
        states = [b.gather(state, side, 0) for state in initial]
        *finals, outputs = _one_direction(b, cell, projected, lengths, states, side)
        y = b.unsqueeze(directed(outputs, backwards), [1])
        sides.append([y, *(b.unsqueeze(state, [0]) for state in finals)])
    y = b.concat([results[0] for results in sides], 1)
    if lengths is not None:
        margins = b.sizes([0, 0, 0, 0, b.sub(duration, b.dim(y, 0)), 0, 0, 0])
        y = b.emit(p.PAD, y, margins, b.like(0, y), mode=p.PadMode.CONSTANT)
    y = b.reshape(y, [duration, shape])
    finals = [batch_swapped(b.concat(states, 0)) for states in list(zip(*sides, strict=True))[1:]]
    return [b.transpose(y, (2, 0, 1, 3)) if data.layout else y, *finals]
