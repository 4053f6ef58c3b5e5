"""Operators on sequences and optionals."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from quantir.op_converters.registry import Results, Subgraph, converter
from quantir.op_converters.shared.checks import checked
from quantir.op_converters.shared.containers import (
    MOST_KNOWN,
    holding,
    known_elements,
    loop_with_containers,
    optional_of,
    sequence_of,
    unwrapped,
)
from quantir.op_converters.standard.shapes import split_in_parts
from quantir.runtime import primitives as p
from quantir.runtime.errors import InputError, ModelError
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.containers import Kind, kind_of
from quantir.runtime.ir.dtypes import INDEX_TYPES, INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype
from quantir.runtime.ir.types import TensorType
from quantir.runtime.primitives.containers import check_kind, split_bounds

_UNROLLED = 16  # elements for which SequenceMap's body is converted one by one


@converter("SequenceEmpty", versions=(11,))
def sequence_empty(b: Builder, /, *, dtype: int = 1) -> Value:
    return b.emit(p.SEQUENCE, dtype=dtypes.from_onnx(dtype))


@converter("SequenceConstruct", versions=(11,))
def sequence_construct(b: Builder, first: Value, /, *others: Value) -> Value:
    return sequence_of(b, [first, *others])


def _elements(sequence: Value) -> list[Value] | None:
    check_kind(sequence, Kind.SEQUENCE)
    return known_elements(sequence)


@converter("SequenceLength", versions=(11,))
def sequence_length(b: Builder, sequence: Value, /) -> Value:
    if (known := _elements(sequence)) is not None:
        return b.constant(len(known), INT64)
    return b.emit(p.SEQUENCE_LENGTH, sequence)


def _position(b: Builder, position: Value) -> Value:
    check_dtype(position, INDEX_TYPES, "the position")
    return b.cast(b.scalar(position, "the position"), INT64)


def _index(known: Sequence[Value], position: Value, gap: bool = False) -> int | None:
    """A position that is out of range is left for run time, which may never get here."""
    if position.constant is None:
        return None
    index = int(position.constant)
    return index if -len(known) <= index < len(known) + gap else None


@converter("SequenceAt", versions=(11,))
def sequence_at(b: Builder, sequence: Value, position: Value, /) -> Value:
    known, position = _elements(sequence), _position(b, position)
    if known and (index := _index(known, position)) is not None:
        return known[index]
    return b.emit(p.SEQUENCE_AT, sequence, position)


@converter("SequenceInsert", versions=(11,))
def sequence_insert(
    b: Builder, sequence: Value, x: Value, position: Value | None = None, /
) -> Value:
    known, position = _elements(sequence), position and _position(b, position)
    result = b.emit(p.SEQUENCE_INSERT, sequence, x, position)
    if known is None:
        return result
    index = _index(known, position, gap=True) if position else len(known)
    return result if index is None else holding(result, [*known[:index], x, *known[index:]])


@converter("SequenceErase", versions=(11,))
def sequence_erase(b: Builder, sequence: Value, position: Value | None = None, /) -> Value:
    known, position = _elements(sequence), _position(b, position or b.constant(-1, INT64))
    result = b.emit(p.SEQUENCE_ERASE, sequence, position)
    if not known or (index := _index(known, position)) is None:
        return result
    del known[index]
    return holding(result, known)


def _known_parts(b: Builder, x: Value, lengths: Value | None, axis: int) -> list[Value] | None:
    size = x.dim(axis)
    if isinstance(size, int) and (lengths is None or lengths.constant is not None):
        with suppress(InputError):  # left for run time
            bounds = split_bounds(size, None if lengths is None else lengths.constant)
            if len(listed := list(islice(bounds, MOST_KNOWN + 1))) <= MOST_KNOWN:
                return [b.slice(x, axis, start, end) for start, end in listed]
        return None
    count = lengths.dim(0) if lengths and lengths.shape else None
    if lengths is None or not isinstance(count, int) or not 0 < count <= MOST_KNOWN:
        return None
    return split_in_parts(b, x, axis, lengths, count)


@converter("SplitToSequence", versions=(11, 24))
def split_to_sequence(
    b: Builder, x: Value, split: Value | None = None, /, *, axis: int = 0, keepdims: int = 1
) -> Value:
    if split is not None:
        check_dtype(split, INDEX_TYPES, "split")
        split = b.cast(split, INT64)
    # The standard ignores keepdims beside a split. But PyTorch writes unbind as a scalar split of
    # 1 with keepdims=0, for which onnxruntime drops the axis.
    if split and not keepdims and split.rank == 0 and split.scalar() in (1, None):
        x, split = checked(b, x, b.equal(split, 1), "keepdims=0 needs parts of length 1"), None
    keep = bool(keepdims or split)
    result = b.emit(p.SPLIT_TO_SEQUENCE, x, split, axis=axis, keepdims=keep)
    if (parts := _known_parts(b, x, split, axis)) is None:
        return result
    return holding(result, parts if keep else [b.squeeze(part, [axis]) for part in parts])


@converter("ConcatFromSequence", versions=(11,))
def concat_from_sequence(b: Builder, sequence: Value, /, *, axis: int, new_axis: int = 0) -> Value:
    if known := _elements(sequence):
        return b.concat([b.unsqueeze(x, [axis]) for x in known] if new_axis else known, axis)
    return b.emit(p.CONCAT_FROM_SEQUENCE, sequence, axis=axis, new_axis=bool(new_axis))


@converter("SequenceMap", versions=(17,))
def sequence_map(b: Builder, first: Value, /, *others: Value, body: Subgraph) -> Results:
    length = sequence_length(b, first)
    for other in (sequence_length(b, x) for x in others if kind_of(x.dtype)):
        length = checked(b, length, b.equal(length, other), "the sequences differ in length")

    def arguments(inner: Builder, index: Value) -> list[Value]:
        return [sequence_at(inner, x, index) if kind_of(x.dtype) else x for x in (first, *others)]

    if length.constant is not None and 0 < length.constant <= _UNROLLED:
        rows = [body(b, arguments(b, b.constant(n, INT64))) for n in range(int(length.constant))]
        return [sequence_of(b, column) for column in zip(*rows, strict=True)]
    once = b.nested()  # the loop needs the results' types before it can start
    graph, captured = once.close(body(once, arguments(once, once.input("", INT64, ()))))
    always = b.constant(True)

    def step(inner: Builder, index: Value, states: list[Value]) -> list[Value]:
        pairs = zip(states, inner.inline(graph, [index, *captured]), strict=True)
        return [always, *(inner.emit(p.SEQUENCE_INSERT, *pair) for pair in pairs)]

    empty = [b.emit(p.SEQUENCE, dtype=result.dtype) for result in graph.outputs]
    return loop_with_containers(b, length, always, empty, step)


@converter("Optional", versions=(15, 28))
def optional(b: Builder, x: Value | None = None, /, *, type: TensorType | None = None) -> Value:
    if x is not None:
        return optional_of(b, x)
    if type is None:
        raise ModelError("either an input or the attribute 'type' is required")
    return b.emit(p.OPTIONAL, dtype=type.dtype)


@converter("OptionalHasElement", versions=(15, 18, 28))
def optional_has_element(b: Builder, x: Value | None = None, /) -> Value:
    if x is None or kind_of(x.dtype) is not Kind.OPTIONAL:
        return b.constant(x is not None)
    known = known_elements(x)
    return b.emit(p.OPTIONAL_HAS_ELEMENT, x) if known is None else b.constant(bool(known))


@converter("OptionalGetElement", versions=(15, 18, 28))
def optional_get_element(b: Builder, x: Value, /) -> Value:
    return unwrapped(b, x)
