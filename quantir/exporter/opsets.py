"""Finds in ONNX's schemas the lowest opset that has a node."""

from collections.abc import Sequence
from functools import cache

import onnx

from quantir.runtime.ir.containers import type_name
from quantir.runtime.ir.dtypes import DType

LOWEST_OPSET = 13
"""The first with per-axis quantization, and with today's Softmax, Squeeze and Unsqueeze."""

_Types = tuple[DType | None, ...]


@cache
def lowest_opset(
    op_type: str, inputs: _Types, outputs: _Types, attributes: frozenset[str], start: int
) -> int | None:
    """The first from `start` on whose operator takes these types and attributes."""
    for opset in range(start, onnx.defs.onnx_opset_version() + 1):
        if not onnx.defs.has(op_type, opset):
            continue
        schema = onnx.defs.get_schema(op_type, opset)
        typed = _accepts(schema.inputs, inputs) and _accepts(schema.outputs, outputs)
        if typed and attributes <= schema.attributes.keys() and len(inputs) <= schema.max_input:
            return opset
    return None


def _accepts(formals: Sequence[onnx.defs.OpSchema.FormalParameter], dtypes: _Types) -> bool:
    return all(
        dtype is None or type_name(dtype) in formals[min(index, len(formals) - 1)].types
        for index, dtype in enumerate(dtypes)
    )


def opset_of_type(dtype: DType) -> int:
    """The lowest in which a value of this type can exist."""
    return lowest_opset("Identity", (dtype,), (), frozenset(), LOWEST_OPSET) or LOWEST_OPSET
