"""Steps for the small kernels that stand for one primitive each."""

from typing import Any

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, UINT8, Array
from quantir.runtime.ir.patterns import (
    Match,
    Operand,
    Pattern,
    rule,
)
from quantir.runtime.native.library import Library, empty, flattened_pair, stored
from quantir.runtime.plan.steps import Step, native_step


def in_float32(pattern: Pattern) -> Pattern:
    reason = "the native kernel computes only in float32"
    return pattern.where(lambda match: match.root.output.dtype == FLOAT32, reason)


def row_softmax(x: Operand) -> Pattern:
    def along_rows(match: Match) -> bool:
        op = match.op("softmax")
        return op.attributes["axis"] in (-1, len(op.output.shape or ()) - 1)

    reason = "the native softmax runs only along the last axis"
    return in_float32(p.SOFTMAX(x, log=False).named("softmax").where(along_rows, reason))


@rule(row_softmax("x"))
def softmax(library: Library, match: Match) -> Step:
    kernel = library("softmax")

    def run(x: Array) -> Any:
        result = empty(x.shape, FLOAT32)
        done = x.size and kernel(np.ascontiguousarray(x).reshape(-1, x.shape[-1]), result)
        return result if done else NotImplemented

    return native_step("softmax", match.ops, match.root.inputs, run)


@rule(in_float32(p.ROTARY()))
def rotary(library: Library, match: Match) -> Step:
    kernel, interleaved = (
        library("rotary"),
        stored(np.array(match.root.attributes["interleaved"], bool)),
    )

    def run(x: Array, cos: Array, sin: Array) -> Any:
        result = empty(x.shape, FLOAT32)
        return result if kernel(x, cos, sin, interleaved, result) else NotImplemented

    return native_step("rotary", match.ops, match.root.inputs, run)


@rule(p.DYNAMIC_QUANTIZE())
def dynamic_quantize(library: Library, match: Match) -> Step:
    kernel = library("dynamic_quantize")

    def run(x: Array) -> Any:
        vector, filled, codes = flattened_pair(x, UINT8)
        scale, zero_point = np.empty((), FLOAT32), np.empty((), UINT8)
        done = kernel(vector, filled, scale, zero_point)
        return (codes, scale, zero_point) if done else NotImplemented

    return native_step("dynamic_quantize", match.ops, match.root.inputs, run)
