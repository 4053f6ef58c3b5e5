"""numpy steps that do once, at load, whatever depends only on constants."""

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.budget import may_prepare
from quantir.runtime.ir.dtypes import EIGHT_BIT, UINT8, UINT16, Array, DType, is_integer
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.uses import Uses
from quantir.runtime.plan.steps import Rule, Step, constants, run_ops
from quantir.runtime.plan.views import views
from quantir.runtime.primitives.integer import ExactFilters, ExactMatrix
from quantir.runtime.primitives.qlinear import swaps_addends

_MAX_CHAIN = 16
_TABLE_OF_SUMS_BYTES = 1 << 16


def prepared_weights(op: Op, uses: Uses) -> Step | None:
    """An integer product whose weights are already floats, with their exactness bound known."""
    if op.primitive not in (p.MATMUL_INTEGER, p.CONV_INTEGER):
        return None
    if (arrays := constants(op.inputs[2:4])) is None or not may_prepare(4 * arrays[0].nbytes):
        return None
    codes, zero_point = arrays
    weights = (
        ExactFilters(codes, zero_point, **op.attributes)
        if op.primitive is p.CONV_INTEGER
        else ExactMatrix(codes, zero_point, op.inputs[0].dtype)
    )
    return Step(op.primitive.name, (op,), op.inputs[:2] + op.inputs[4:], weights.product)


def all_codes(dtype: DType) -> Array:
    """Every 8-bit code, in the order of its byte."""
    return np.arange(256, dtype=UINT8).view(dtype)


def look_up(table: Array, indices: Array) -> Array:
    """`table[indices]`, laid out in memory like `indices`."""
    order = np.argsort([-abs(stride) for stride in indices.strides], stable=True)
    found = np.asarray(table.take(indices.transpose(order)))
    return found.transpose(np.argsort(order))


def _is_constant_scalar(value: Value) -> bool:
    return value.constant is not None and value.shape == ()


def table_of_sums(op: Op, uses: Uses) -> Step | None:
    """A quantized sum with fixed parameters has only 65,536 cases."""
    if op.primitive is not p.QUANTIZED_ADD:
        return None
    a, b = op.inputs[0], op.inputs[3]
    if a is b or not all(_is_constant_scalar(v) for v in op.inputs if v not in (a, b)):
        return None
    if not may_prepare(_TABLE_OF_SUMS_BYTES):
        return None
    pairs = np.broadcast_arrays(all_codes(a.dtype)[:, None], all_codes(b.dtype))
    table = run_ops([op], {a: pairs[0], b: pairs[1]}).ravel()

    def add(first: Array, second: Array) -> Array:
        if swaps_addends(first.shape, second.shape):
            return NotImplemented  # type: ignore[no-any-return]
        high = np.left_shift(first.view(UINT8), 8, dtype=UINT16)
        return look_up(table, np.asarray(high + second.view(UINT8)))

    return Step("table_of_sums", (op,), (a, b), add)


def _function_of_codes(op: Op, uses: Uses) -> tuple[list[Op], Value] | None:
    """The elementwise operations that lead from one dequantize to `op`, and the codes it reads."""
    ordered: dict[Op, None] = {}
    sources: set[Value] = set()

    def visit(current: Op, depth: int) -> bool:
        operands = current.inputs
        if current.primitive is p.DEQUANTIZE and operands[0].constant is None:
            sources.add(operands[0])
            operands = operands[1:]
        for value in operands:
            producer = uses.made_by(value, p.DEQUANTIZE, *p.ELEMENTWISE)
            if _is_constant_scalar(value) or producer in ordered:
                continue
            too_long = max(depth, len(ordered)) > _MAX_CHAIN
            if producer is None or too_long or not visit(producer, depth + 1):
                return False
        ordered[current] = None
        return True

    return (list(ordered), sources.pop()) if visit(op, 0) and len(sources) == 1 else None


def function_table(op: Op, uses: Uses) -> tuple[tuple[Op, ...], Value, Array] | None:
    """Dequantize, any elementwise function, quantize: 256 cases, whatever the function costs.

    Gives the operations, the codes that they read, and the result for each byte.
    """
    if op.primitive is not p.QUANTIZE or not all(map(_is_constant_scalar, op.inputs[1:])):
        return None
    found = _function_of_codes(op, uses)
    if found is None or found[1].dtype not in EIGHT_BIT:
        return None
    ops, codes = found
    if any(o.primitive in (p.DIV, p.MOD, p.FMOD) and is_integer(o.output.dtype) for o in ops):
        return None  # a code that never occurs could divide by zero
    return tuple(ops), codes, run_ops(ops, {codes: all_codes(codes.dtype)})


def table_of_function(op: Op, uses: Uses) -> Step | None:
    if (found := function_table(op, uses)) is None:
        return None
    ops, codes, table = found
    return Step("table_of_function", ops, (codes,), lambda x: look_up(table, x.view(UINT8)))


NUMPY_RULES: tuple[Rule, ...] = (views, prepared_weights, table_of_sums, table_of_function)
