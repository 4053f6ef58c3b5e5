"""Finds the functions of one 8-bit code, which are tables of 256 entries."""

from typing import Any

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import EIGHT_BIT, UINT8, Array, DType, is_integer
from quantir.runtime.ir.evaluation import run_ops
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import Match, scalar
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.uses import Uses

_MAX_CHAIN = 16


def all_codes(dtype: DType) -> Array:
    """Every 8-bit code, in the order of its byte."""
    return np.arange(256, dtype=UINT8).view(dtype)


def _is_pointwise(op: Op | None) -> bool:
    if op is None or not op.primitive.deterministic:
        return False
    return op.primitive is p.DEQUANTIZE or Trait.ELEMENTWISE in op.primitive.traits


def function_of_codes(op: Op, uses: Uses, longest: int) -> tuple[list[Op], Value] | None:
    """The elementwise operations that lead from one dequantize to `op`, and the codes it reads."""
    ordered: dict[Op, None] = {}
    sources: set[Value] = set()

    def visit(current: Any, depth: int) -> bool:
        operands = current.inputs
        if current.primitive is p.DEQUANTIZE and current["x"].constant is None:
            sources.add(current["x"])
            operands = operands[1:]
        for value in operands:
            producer = uses.producers.get(value)
            if (value.constant is not None and value.shape == ()) or producer in ordered:
                continue
            too_long = max(depth, len(ordered)) > longest
            if not _is_pointwise(producer) or too_long or not visit(producer, depth + 1):
                return False
        ordered[current] = None
        return True

    return (list(ordered), sources.pop()) if visit(op, 0) and len(sources) == 1 else None


QUANTIZED_FUNCTION = p.QUANTIZE("x", scalar(), scalar())


def may_divide_by_zero(ops: list[Op]) -> bool:
    """At a code that never occurs, so that no table can be made."""
    return any(o.primitive in (p.DIV, p.MOD, p.FMOD) and is_integer(o.output.dtype) for o in ops)


def function_table(
    match: Match, longest: int = _MAX_CHAIN
) -> tuple[tuple[Op, ...], Value, Array] | None:
    """Dequantize, any elementwise function, quantize: 256 cases, whatever the function costs.

    Gives the operations, the codes that they read, and the result for each byte.
    """
    found = function_of_codes(match.root, match.uses, longest)
    if found is None or found[1].dtype not in EIGHT_BIT or may_divide_by_zero(found[0]):
        return None
    ops, codes = found
    return tuple(ops), codes, run_ops(ops, {codes: all_codes(codes.dtype)})
