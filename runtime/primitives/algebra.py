"""Einstein summation and determinants."""

import re

import numpy as np

from quantir.runtime.errors import ModelError
from quantir.runtime.ir.dtypes import FLOAT_TYPES, Array, widened
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Primitive, Trait, check_dtype, common_dtype
from quantir.runtime.ir.types import Shape, TensorType, broadcast_shapes, equal_dim
from quantir.runtime.ir.writer import as_node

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
    result = np.einsum(equation, *map(widened, operands), optimize=True)
    return np.asarray(result, operands[0].dtype)


EINSUM = Primitive(
    "einsum",
    _einsum_type,
    _einsum,
    export=as_node("Einsum"),
    traits=Trait.PRODUCT | Trait.COSTLY,
    meaning="The Einstein summation that `equation` spells, in numpy's notation.",
)


def _det_type(x: Value) -> TensorType:
    check_dtype(x, FLOAT_TYPES, "the input")
    equal_dim(x.dim(-2), x.dim(-1), "the sides of the matrix")
    return TensorType(x.dtype, x.shape and x.shape[:-2])


DET = Primitive(
    "det",
    _det_type,
    lambda x: np.asarray(np.linalg.det(widened(x)), x.dtype),
    export=as_node("Det"),
    traits=Trait.COSTLY,
    meaning="The determinant of each matrix in the last two axes.",
)
