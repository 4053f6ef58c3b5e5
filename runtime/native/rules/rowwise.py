"""Steps for the small kernels that stand for one primitive each."""

import math

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, UINT8
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.patterns import Match, Pattern, rule
from quantir.runtime.native.calls import Calls, native_step
from quantir.runtime.native.library import Library
from quantir.runtime.native.views import View
from quantir.runtime.plan.steps import Step


def in_float32(pattern: Pattern) -> Pattern:
    reason = "the native kernel computes only in float32"
    return pattern.where(lambda match: match.root.output.dtype == FLOAT32, reason)


def row_softmax(x: Pattern) -> Pattern:
    """Whole, or spelled out. Its input is captured as "scores"."""

    def along_rows(match: Match) -> bool:
        op = match.op("softmax")
        spelled = (match[name].ints() for name in ("max's axes", "sum's axes"))
        axes = [(op.attributes["axis"],)] if op.primitive is p.SOFTMAX else spelled
        return all(each in ((-1,), (len(op.output.shape or ()) - 1,)) for each in axes)

    scores = x.named("scores")
    largest = p.REDUCE("scores", "max's axes", kind=p.Reduction.MAX, keepdims=True)
    total = p.REDUCE("powers", "sum's axes", kind=p.Reduction.SUM, keepdims=True)
    spelled = p.DIV(p.EXP(p.SUB(scores, largest)).named("powers"), total).shared()
    either = (p.SOFTMAX(scores, log=False) | spelled).named("softmax")
    return in_float32(either.where(along_rows, "the native softmax runs only along the last axis"))


def _along_an_axis(library: Library, kernel: str, match: Match, *others: Value) -> Step:
    axis = match.root.attributes.get("axis", -1)

    def describe(calls: Calls, x: View, *others: View) -> View:
        x = calls.contiguous(x.move_axis(axis, -1))
        rows = calls.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
        y = calls.empty(x.shape, match.root.output.dtype)
        calls(kernel, rows, *map(calls.contiguous, others), y)
        return y.move_axis(-1, axis)

    return native_step(library, kernel, match.ops, (match["scores"], *others), describe)


@rule(row_softmax(Pattern()) | in_float32(p.SOFTMAX("scores", log=False)))
def softmax(library: Library, match: Match) -> Step:
    return _along_an_axis(library, "softmax", match)


@rule(p.INTEGER_SOFTMAX("scores", "exponentials"))
def integer_softmax(library: Library, match: Match) -> Step:
    return _along_an_axis(library, "integer_softmax", match, match["exponentials"])


@rule(in_float32(p.ROTARY()))
def rotary(library: Library, match: Match) -> Step:
    interleaved = np.array(match.root.attributes["interleaved"], bool)

    def describe(calls: Calls, x: View, cos: View, sin: View) -> View:
        y = calls.empty(x.shape, FLOAT32)
        calls("rotary", x, cos, sin, interleaved, y)
        return y

    return native_step(library, "rotary", match.ops, match.root.inputs, describe)


@rule(p.DYNAMIC_QUANTIZE())
def dynamic_quantize(library: Library, match: Match) -> Step:
    def describe(calls: Calls, x: View) -> list[View]:
        vector, filled, codes = calls.mapped(x, UINT8)
        parameters = calls.empty((), FLOAT32), calls.empty((), UINT8)
        calls("dynamic_quantize", vector, filled, *parameters)
        return [codes, *parameters]

    return native_step(library, "dynamic_quantize", match.ops, match.root.inputs, describe)
