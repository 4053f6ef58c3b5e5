"""Operators that hold subgraphs."""

from collections.abc import Sequence
from itertools import compress

from quantir.op_converters.registry import Results, Subgraph, converter
from quantir.op_converters.shared.checks import checked
from quantir.op_converters.shared.containers import loop_with_containers, wrapped_like
from quantir.op_converters.shared.loop_builder import repeat
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, UnsupportedError
from quantir.runtime.ir.builder import END, Builder
from quantir.runtime.ir.dtypes import BOOL, INT64
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.primitive import check_dtype
from quantir.runtime.ir.types import Ints, Shape, normalize_axis


def _branch(
    inner: Builder, results: Sequence[Value], others: Sequence[Value]
) -> tuple[Graph, tuple[Value, ...]]:
    if len(results) != len(others):
        raise ModelError("the branches have different numbers of outputs")
    pairs = zip(results, others, strict=True)
    return inner.close([wrapped_like(inner, result, other.type) for result, other in pairs])


@converter("If", versions=(1, 11, 13, 16, 19, 21, 23, 24, 25))
def if_(
    b: Builder, condition: Value, /, *, then_branch: Subgraph, else_branch: Subgraph
) -> Results:
    check_dtype(condition, [BOOL], "the condition")
    condition = b.scalar(condition, "the condition")
    if condition.constant is not None:  # the other branch need not even fit the types
        return (then_branch if condition.constant else else_branch)(b, [])
    then_builder, else_builder = b.nested(), b.nested()
    if_true, if_false = then_branch(then_builder, []), else_branch(else_builder, [])
    first, first_reads = _branch(then_builder, if_true, if_false)
    second, second_reads = _branch(else_builder, if_false, if_true)
    operands = (condition, *first_reads, *second_reads)
    return b.emit_many(p.IF, *operands, then_branch=first, else_branch=second)


@converter("Loop", versions=(1, 11, 13, 16, 19, 21, 23, 24, 25))
def loop(
    b: Builder, trips: Value | None = None, condition: Value | None = None, /, *initial: Value,
    body: Subgraph,
) -> Results:  # fmt: skip
    always = b.constant(True)
    counter_shape, condition_shape, *_ = *body.input_shapes, None, None

    def step(inner: Builder, iteration: Value, states: list[Value]) -> list[Value]:
        counter = _as_declared(inner, iteration, counter_shape)
        going = _as_declared(inner, always, condition_shape)
        if condition_shape is None and condition is not None:
            going = inner.broadcast(always, inner.shape(condition))
        outputs = body(inner, [counter, going, *states])
        if not outputs:
            raise ModelError("the body does not give a condition")
        # Without a condition as input, the standard ignores the one that the body gives.
        return [inner.scalar(outputs[0], "the condition") if condition else always, *outputs[1:]]

    count = b.scalar(trips, "the trip count") if trips else b.constant(END, INT64)
    start = b.scalar(condition or always, "the condition")
    results = loop_with_containers(b, count, start, initial, step)
    return [*results[: len(initial)], *_declared_stacks(b, results[len(initial) :], body)]


def _as_declared(b: Builder, scalar: Value, declared: Shape | None) -> Value:
    """Some exporters write a body for a counter and a condition of shape [1]."""
    return b.unsqueeze(scalar, range(len(declared or ())))


def _declared_stacks(b: Builder, stacks: Sequence[Value], body: Subgraph) -> list[Value]:
    shapes = body.output_shapes[len(body.output_shapes) - len(stacks) :]
    return [_declared_if_empty(b, *pair) for pair in zip(stacks, shapes, strict=True)]


def _declared_if_empty(b: Builder, stack: Value, row: Shape | None) -> Value:
    """With no iteration there is no row to measure. What inference left open is as declared."""
    if not row or (stack.shape is not None and stack.rank != 1 + len(row)):
        return stack
    declared = [0, *(dim if isinstance(dim, int) else 0 for dim in row)]
    empty = b.equal(b.dim(stack, 0), 0)
    if stack.shape is None:  # the empty stack has rank 1, so the sizes are appended
        count = b.mul(b.cast(empty, INT64), len(declared))
        return b.reshape(stack, [b.shape(stack), b.slice(b.sizes(declared), 0, 1, count)])
    unknown = [size and not isinstance(stack.dim(axis), int) for axis, size in enumerate(declared)]
    if not any(unknown):
        return stack
    sizes = [b.dim(stack, axis) for axis in range(stack.rank)]
    for axis in compress(range(stack.rank), unknown):
        sizes[axis] = b.where(empty, b.constant(declared[axis], INT64), sizes[axis])
    return b.reshape(stack, sizes)


def _per_tensor(name: str, listed: Ints, count: int) -> Ints:
    if listed and len(listed) != count:
        raise ModelError(f"{name}={list(listed)} must have {count} entries")
    return listed or (0,) * count


def _reversed_if(b: Builder, x: Value, axis: int, backwards: int) -> Value:
    return b.slice(x, axis, -1, -END, -1) if backwards else x


@converter("Scan", versions=(9, 11, 16, 19, 21, 23, 24, 25))
def scan(
    b: Builder, /, *operands: Value, body: Subgraph, num_scan_inputs: int,
    scan_input_axes: Ints = (), scan_input_directions: Ints = (), scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> Results:  # fmt: skip
    carried = len(operands) - num_scan_inputs
    if not 0 <= carried < len(operands):
        raise ModelError(f"num_scan_inputs={num_scan_inputs} does not fit {len(operands)} inputs")
    axes = _per_tensor("scan_input_axes", scan_input_axes, num_scan_inputs)
    directions = _per_tensor("scan_input_directions", scan_input_directions, num_scan_inputs)
    scanned = [
        _reversed_if(b, *each) for each in zip(operands[carried:], axes, directions, strict=True)
    ]
    results = _scan(b, operands[:carried], scanned, axes, body)
    stacks = _declared_stacks(b, results[carried:], body)
    axes = _per_tensor("scan_output_axes", scan_output_axes, len(stacks))
    directions = _per_tensor("scan_output_directions", scan_output_directions, len(stacks))
    for index, (stack, axis, backwards) in enumerate(zip(stacks, axes, directions, strict=True)):
        rows = _reversed_if(b, stack, 0, backwards)
        stacks[index] = b.move_axis(rows, 0, normalize_axis(axis, rows.rank)) if axis else rows
    return [*results[:carried], *stacks]


def _common_length(b: Builder, tensors: Sequence[Value], axes: Ints) -> Value:
    length, *others = (b.dim(x, axis) for x, axis in zip(tensors, axes, strict=True))
    for other in others:
        length = checked(b, length, b.equal(length, other), "the scanned inputs differ in length")
    return length


def _scan(
    b: Builder, initial: Sequence[Value], scanned: Sequence[Value], axes: Ints, body: Subgraph
) -> list[Value]:
    def step(inner: Builder, index: Value, states: list[Value]) -> list[Value]:
        rows = [inner.gather(x, index, axis) for x, axis in zip(scanned, axes, strict=True)]
        return body(inner, [*states, *rows])

    return repeat(b, _common_length(b, scanned, axes), initial, step)


@converter("Scan", versions=(8,))
def scan_batches(
    b: Builder, sequence_lens: Value | None, /, *operands: Value, body: Subgraph,
    num_scan_inputs: int, directions: Ints = (),
) -> Results:  # fmt: skip
    """The first version scans each entry of a batch on its own."""
    if sequence_lens is not None:
        raise UnsupportedError("the input sequence_lens is not supported")

    def one_entry(inner: Builder, index: Value, _: list[Value]) -> list[Value]:
        entries = [inner.gather(x, index, 0) for x in operands]
        results = scan(
            inner, *entries, body=body, num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )  # fmt: skip
        return [result for result in results if result]

    return repeat(b, _common_length(b, operands, (0,) * len(operands)), [], one_entry)
