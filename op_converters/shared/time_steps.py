"""Takes a recurrent cell through a sequence: runs, layouts and sequence lengths."""

from collections.abc import Sequence

from quantir.op_converters.shared.axes import zero_padded
from quantir.op_converters.shared.checks import checked, within
from quantir.op_converters.shared.loop_builder import repeat
from quantir.op_converters.shared.rnn_cells import Cell
from quantir.runtime import primitives as p
from quantir.runtime.errors import check_choice
from quantir.runtime.ir.builder import END, Builder
from quantir.runtime.ir.dtypes import INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank

_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def direction_count(direction: str) -> int:
    check_choice("direction", direction, tuple(_BACKWARDS))
    return len(_BACKWARDS[direction])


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
    b: Builder, cell: Cell, projected: Value, lengths: Value | None, initial: list[Value], d: int
) -> list[Value]:
    """The final states, then every step's hidden state."""
    limits = lengths and b.unsqueeze(lengths, [1])
    active = limits and b.less(b.unsqueeze(b.arange(b.dim(projected, 0)), [1, 2]), limits)

    def step(inner: Builder, time: Value, states: list[Value]) -> list[Value]:
        row = inner.gather(projected, time, 0)
        output = states[0]
        if limits and cell.quantized:  # it takes the range of the outputs, which are 0 past an end
            output = inner.where(inner.less(inner.sub(time, 1), limits), output, 0)
        new = cell.step(inner, row, [output, *states[1:]], d)
        if active:
            going = inner.gather(active, time, 0)
            new = [inner.where(going, *pair) for pair in zip(new, states, strict=True)]
        return [*new, new[0]]

    *finals, outputs = repeat(b, b.dim(projected, 0), initial, step)
    shape = b.shape(initial[0])
    finals = [b.reshape(b.where(b.less(0, limits), v, 0) if limits else v, shape) for v in finals]
    outputs = b.reshape(outputs, [b.dim(projected, 0), shape])
    return [*finals, b.where(active, outputs, 0) if active else outputs]


def run_cell(
    b: Builder, cell: Cell, x: Value, lengths: Value | None, initial_states: Sequence[Value | None],
    direction: str, layout: int,
) -> list[Value]:  # fmt: skip
    """The operator's outputs: every step's hidden state, then the final states."""
    check_choice("layout", layout, (0, 1))
    check_rank(x, 3, "X")

    def batch_swapped(value: Value) -> Value:
        return b.transpose(value, (1, 0, 2)) if layout else value

    x = batch_swapped(x)
    duration, shape = b.dim(x, 0), b.sizes([direction_count(direction), b.dim(x, 1), cell.hidden])
    initial = [
        b.reshape(batch_swapped(state), shape) if state else b.broadcast(b.like(0, x), shape)
        for state in initial_states
    ]
    lengths = lengths and checked_lengths(b, lengths, x)
    if lengths is not None:
        steps = b.reduce(lengths, p.Reduction.MAX)
        if not cell.quantized:  # which would take the padding into its ranges
            steps = b.emit(p.ENOUGH, steps, duration)
        x = b.slice(x, 0, 0, steps)

    def directed(steps: Value, backwards: bool) -> Value:
        if not backwards:
            return steps
        return reverse_sequences(b, steps, lengths) if lengths else b.slice(steps, 0, -1, -END, -1)

    runs = []
    for d, backwards in enumerate(_BACKWARDS[direction]):
        projected = directed(cell.project(b, x, d), backwards)
        states = [b.gather(state, d, 0) for state in initial]
        *finals, outputs = _one_direction(b, cell, projected, lengths, states, d)
        y = b.unsqueeze(directed(outputs, backwards), [1])
        runs.append([y, *(b.unsqueeze(state, [0]) for state in finals)])
    y = b.concat([results[0] for results in runs], 1)
    if lengths is not None:
        y = zero_padded(b, y, [0, 0, 0, 0, b.sub(duration, b.dim(y, 0)), 0, 0, 0])
    y = b.reshape(y, [duration, shape])
    finals = [batch_swapped(b.concat(states, 0)) for states in list(zip(*runs, strict=True))[1:]]
    return [b.transpose(y, (2, 0, 1, 3)) if layout else y, *finals]
