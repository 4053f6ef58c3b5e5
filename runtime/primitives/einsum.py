"""Einstein summation."""

import math
import re
from itertools import combinations
from typing import Any

import numpy as np

from quantir.runtime.errors import ModelError
from quantir.runtime.ir.dtypes import Array, is_float, widened, working_type
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Accuracy, Primitive, Trait, common_dtype
from quantir.runtime.ir.tracing import traced
from quantir.runtime.ir.types import Shape, TensorType, broadcast_shapes
from quantir.runtime.ir.writer import as_node
from quantir.runtime.primitives.indexing import GATHER_ND
from quantir.runtime.primitives.linear import MATMUL, unshared
from quantir.runtime.primitives.reduction import longest_axis

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _parts(term: str) -> tuple[str, bool, str]:
    """The letters before an ellipsis, whether there is one, and the letters after it."""
    if (match := _TERM.fullmatch(term)) is None:
        raise ModelError(f"'{term}' is not a term of an equation")
    return match[1], bool(match[2]), match[3]


def _einsum_type(*operands: Value, equation: str) -> TensorType:
    dtype = common_dtype(*operands)
    left, arrow, output = equation.partition("->")
    terms = [_parts(term) for term in left.split(",")]
    if len(terms) != len(operands):
        raise ModelError(f"equation '{equation}' does not fit {len(operands)} inputs")
    if any(operand.shape is None for operand in operands):
        return TensorType(dtype, None)
    sizes: dict[str, Shape] = {}
    batch: Shape = ()
    for (before, ellipsis, after), x in zip(terms, operands, strict=True):
        end = x.rank - len(after)
        if end < len(before) or (end > len(before) and not ellipsis):
            raise ModelError(f"equation '{equation}' does not fit {x.type}")
        batch = broadcast_shapes(batch, x.dims[len(before) : end]) or ()
        for letter, dim in zip(before + after, x.dims[: len(before)] + x.dims[end:], strict=True):
            sizes[letter] = broadcast_shapes(sizes.get(letter, ()), (dim,)) or ()
    single = sorted(letter for letter in sizes if left.count(letter) == 1)
    before, ellipsis, after = _parts(output if arrow else "..." + "".join(single))
    if not set(before + after) <= set(sizes) or (batch and not ellipsis):
        raise ModelError(f"the output of equation '{equation}' does not fit its inputs")
    leading, trailing = ([sizes[letter][0] for letter in part] for part in (before, after))
    return TensorType(dtype, (*leading, *batch, *trailing))


def _einsum(*operands: Array, equation: str) -> Array:
    result = np.einsum(equation, *unshared(*map(widened, operands)), optimize=True)
    return np.asarray(result, operands[0].dtype)


def _labelled(term: str, rank: int) -> list[str]:
    """A label for each axis. Those of the ellipsis are numbers, counted from its end."""
    before, _, after = _parts(term)
    return [*before, *map(str, range(rank - len(before + after), 0, -1)), *after]


def _arranged(x: Any, labels: list[str], *groups: list[str]) -> Any:
    """`x` with the axes of each group merged into one. Those that no group has are summed."""
    kept = [label for group in groups for label in group]
    if summed := [axis for axis, label in enumerate(labels) if label not in kept]:
        x, labels = x.sum(*summed), [label for label in labels if label in kept]
    sizes, x = dict(zip(labels, x.shape, strict=True)), x.transpose(*map(labels.index, kept))
    if all(len(group) == 1 for group in groups):
        return x
    return x.reshape(*(math.prod(map(sizes.__getitem__, group)) for group in groups))


def _diagonal(x: Any, labels: list[str]) -> tuple[Any, list[str]]:
    for first, second in combinations(range(x.ndim), 2):
        if labels[first] == labels[second]:
            rest = [axis for axis in range(x.ndim) if axis not in (first, second)]
            pairs = np.concatenate([x.arange(x.shape[first])[:, None]] * 2, 1)
            x = x.transpose(first, second, *rest).emit(GATHER_ND, pairs, batch_dims=0)
            return _diagonal(x, [labels[axis] for axis in (first, *rest)])
    return x, labels


def _contracted(a: Any, of_a: list[str], b: Any, of_b: list[str], later: set[str]) -> Any:
    """The matrix product of two labelled tensors, and its labels. `later` are still needed."""
    batch = [[label] for label in of_a if label in of_b and label in later]
    inner = [label for label in of_a if label in of_b and label not in later]
    rows = [label for label in of_a if label not in of_b and label in later]
    columns = [label for label in of_b if label not in of_a and label in later]
    if any(a.value.dim(of_a.index(n)) != b.value.dim(of_b.index(n)) for n in inner) or any(
        a.value.dim(of_a.index(n)) is None for n in inner
    ):  # either may be 1
        a = np.broadcast_to(a, [b.shape[of_b.index(n)] if n in inner else 1 for n in of_a])
        b = np.broadcast_to(b, [a.shape[of_a.index(n)] if n in inner else 1 for n in of_b])
    stacked = [[label] for label in rows] if rows and not batch else [*batch, rows]
    y = _arranged(a, of_a, *stacked, inner).emit(MATMUL, _arranged(b, of_b, *batch, inner, columns))
    if len(columns) != 1 or (len(rows) != 1 and (batch or not rows)):
        sizes = dict(zip([*of_a, *of_b], [*a.shape, *b.shape], strict=True))
        y = y.reshape(*y.shape[: len(batch)], *map(sizes.__getitem__, rows + columns))
    return y, [*(label for (label,) in batch), *rows, *columns]


def _decompose_einsum(*operands: Any, equation: str) -> Any:
    """From left to right, a matrix product for each pair."""
    left, arrow, output = equation.partition("->")
    dtype = operands[0].dtype
    wide = (x.astype(working_type(dtype) if is_float(dtype) else dtype) for x in operands)
    pairs = zip(wide, left.split(","), strict=True)
    terms = [_diagonal(x, _labelled(term, x.ndim)) for x, term in pairs]
    single = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
    output = output if arrow else "..." + "".join(single)
    rank = len(_einsum_type(*(x.value for x in operands), equation=equation).shape or ())
    wanted, (y, labels) = _labelled(output, rank), terms.pop(0)
    while terms:
        other = terms.pop(0)
        later = {*wanted, *(label for _, each in terms for label in each)}
        y, labels = _contracted(y, labels, *other, later)
    return _arranged(y, labels, *([label] for label in wanted)).astype(dtype)


EINSUM = Primitive(
    "einsum",
    _einsum_type,
    _einsum,
    export=as_node("Einsum"),
    decompose=traced(_decompose_einsum),
    traits=Trait.PRODUCT | Trait.COSTLY | Trait.WIDENS,
    terms=longest_axis,
    accuracy=Accuracy.SUM,
    meaning="The Einstein summation that `equation` spells, in numpy's notation.",
)
