"""Applies the sizes that a user fixes at import."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TypeAlias

from quantir.runtime.errors import InputError
from quantir.runtime.ir.containers import kind_of
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.rewriting import rewrite
from quantir.runtime.ir.types import MAX_RANK, Shape, TensorType, format_shape, shapes_conflict

Shapes: TypeAlias = Mapping[str, int | Sequence[int]]
"""The size of each dimension of some name, or the whole shape of an input."""


def dimension_names(name: str, shape: Shape | None) -> list[int | str]:
    """An input's shape, with INPUT:AXIS as the name of a size that has none."""
    return [
        dim if isinstance(dim, int) else f"{name}:{axis}" if dim is None else str(dim)
        for axis, dim in enumerate(shape or ())
    ]


def fixed_shapes(declared: Mapping[str, Shape | None], shapes: Shapes) -> dict[str, Shape | None]:
    """The inputs' shapes, with as much as `shapes` says of them."""
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dict, not {type(shapes).__name__}")
    named = {name: dimension_names(name, shape) for name, shape in declared.items()}
    whole = {key: each for key, each in shapes.items() if isinstance(each, tuple | list)}
    sizes = {key: _size(key, size) for key, size in shapes.items() if key not in whole}
    known = dict.fromkeys(dim for dims in named.values() for dim in dims if isinstance(dim, str))
    for key in sizes.keys() - known:
        listed = ", ".join(map(repr, known)) or "only fixed sizes"
        raise InputError(f"the inputs have no dimension '{key}'; they have {listed}")
    fixed = {
        name: shape
        and tuple(
            sizes.get(key, dim) if isinstance(key, str) else dim
            for key, dim in zip(named[name], shape, strict=True)
        )
        for name, shape in declared.items()
    }
    for name, given in whole.items():
        if name not in declared:
            raise InputError(f"the model has no input '{name}'; it has {', '.join(declared)}")
        fixed[name] = shape = tuple(_size(name, size) for size in given)
        if shapes_conflict(shape, declared[name]) or len(shape) > MAX_RANK:
            raise InputError(
                f"input '{name}' is {format_shape(declared[name])}, and cannot be {list(shape)}"
            )
    return fixed


def _size(name: str, size: object) -> int:
    if not isinstance(size, Integral) or isinstance(size, bool) or not 0 <= int(size) < 2**63:
        raise InputError(f"a size of '{name}' must be a whole number from 0 up, not {size!r}")
    return int(size)


def with_shape(known: TensorType, shape: Shape | None, name: str) -> TensorType:
    """An input's type, with the shape that `fixed_shapes` gave it."""
    if not kind_of(known.dtype):
        return TensorType(known.dtype, shape)
    if shape:
        raise InputError(f"input '{name}' is {known}, and cannot be given a shape")
    return known


def with_shapes(graph: Graph, shapes: Shapes) -> Graph:
    """A graph that is already converted, typed again. Nested graphs keep their types."""
    fixed = fixed_shapes({value.name: value.shape for value in graph.inputs}, shapes)
    inputs = [Value(with_shape(v.type, fixed[v.name], v.name), v.name) for v in graph.inputs]
    return rewrite(graph, (), inputs=inputs)
