"""Steps for attention, whole or as exporters spell it out, and for its parts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, INT64, Array
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.uses import Uses
from quantir.runtime.native.library import Library, empty, stored
from quantir.runtime.plan.steps import Step
from quantir.runtime.primitives.cached_attention import updated_caches


def _attender(library: Library, scale: float) -> Callable[..., Any]:
    kernel, factor = library("attention"), np.array(scale, FLOAT32)

    def attend(q: Array, k: Array, v: Array, bias: Array | None = None, *masking: Any) -> Any:
        batch, heads, length, _ = q.shape
        # Stored with the heads side by side, so that merging them afterwards copies nothing.
        result = empty((batch, length, heads, v.shape[3]), FLOAT32).transpose(0, 2, 1, 3)
        return result if kernel(q, k, v, bias, factor, result, *masking) else NotImplemented

    return attend


def attention(library: Library, op: Op, uses: Uses) -> Step | None:
    if op.primitive is not p.ATTENTION or op.output.dtype != FLOAT32:
        return None
    return Step("native attention", (op,), op.inputs, _attender(library, op.attributes["scale"]))


def cached_attention(library: Library, op: Op, uses: Uses) -> Step | None:
    if op.primitive is not p.CACHED_ATTENTION or op.output.dtype != FLOAT32:
        return None
    attend, causal = _attender(library, op.attributes["scale"]), op.attributes["causal"]
    window = stored(np.array(op.attributes["window"], INT64))
    softcap = stored(np.array(op.attributes["softcap"], FLOAT32))

    def run(*operands: Array) -> Any:
        q, *_, starts, ends, total, sinks = operands[:9]
        k, v = updated_caches(*operands)
        bias, used = operands[9] if operands[9:] else None, np.s_[:, :, : int(total)]
        masking = ends, starts if causal else None, window, softcap, sinks
        result = attend(q, k[used], v[used], bias, *masking)
        return result if result is NotImplemented else (result, k, v)

    return Step("native cached_attention", (op,), op.inputs, run)


def _is_row_softmax(op: Op) -> bool:
    x = op.inputs[0]
    last = op.attributes["axis"] in (-1, len(x.shape or ()) - 1)
    return last and not op.attributes["log"] and x.dtype == FLOAT32


def _scores(value: Value, uses: Uses) -> tuple[tuple[Op, ...], float] | None:
    """Matches a matrix product that may be multiplied or divided by a number."""
    scaling = uses.privately_made_by(value, p.MUL, p.DIV)
    factor = 1.0
    if scaling:
        number = scaling.inputs[1].scalar()
        if not number or len(scaling.inputs[1].dims) > 2:
            return None
        factor, value = number if scaling.primitive is p.MUL else 1 / number, scaling.inputs[0]
    product = uses.privately_made_by(value, p.MATMUL)
    return None if product is None else (tuple(filter(None, (product, scaling))), factor)


def spelled_out_attention(library: Library, op: Op, uses: Uses) -> Step | None:
    """Matches `softmax(q @ k * scale + mask) @ v`, with three or four axes."""
    weights = uses.privately_made_by(op.inputs[0], p.SOFTMAX) if op.primitive is p.MATMUL else None
    if weights is None or not _is_row_softmax(weights):
        return None
    masking = uses.privately_made_by(weights.inputs[0], p.ADD)
    for scores, *mask in (masking.inputs, masking.inputs[::-1]) if masking else [weights.inputs]:
        if scores not in mask and (found := _scores(scores, uses)):
            break
    else:
        return None
    ops, scale = found
    operands = (*ops[0].inputs, op.inputs[1])
    if {len(value.shape or ()) for value in (*operands, op.output)} not in ({3}, {4}):
        return None
    attend = _attender(library, scale)

    def run(q: Array, keys: Array, v: Array, bias: Array | None = None) -> Any:
        shape = (*q.shape[:-1], keys.shape[-1])
        if not q.shape[:-2] == keys.shape[:-2] == v.shape[:-2] or (
            bias is not None and any(n not in (1, m) for n, m in zip(bias.shape[::-1], shape[::-1]))  # noqa: B905
        ):
            return NotImplemented
        if q.ndim == 4:
            return attend(q, keys.swapaxes(2, 3), v, bias)
        result = attend(q[None], keys.swapaxes(1, 2)[None], v[None], bias)
        return result if result is NotImplemented else result[0]

    covered = tuple(filter(None, (*ops, masking, weights, op)))
    return Step("native attention", covered, (*operands, *mask), run)


def softmax(library: Library, op: Op, uses: Uses) -> Step | None:
    if op.primitive is not p.SOFTMAX or not _is_row_softmax(op):
        return None
    kernel = library("softmax")

    def run(x: Array) -> Any:
        result = empty(x.shape, FLOAT32)
        done = x.size and kernel(np.ascontiguousarray(x).reshape(-1, x.shape[-1]), result)
        return result if done else NotImplemented

    return Step("native softmax", (op,), op.inputs, run)


def rotary(library: Library, op: Op, uses: Uses) -> Step | None:
    if op.primitive is not p.ROTARY or op.output.dtype != FLOAT32:
        return None
    kernel, interleaved = library("rotary"), np.array(op.attributes["interleaved"], bool)

    def run(x: Array, cos: Array, sin: Array) -> Any:
        result = empty(x.shape, FLOAT32)
        return result if kernel(x, cos, sin, interleaved, result) else NotImplemented

    return Step("native rotary", (op,), op.inputs, run)
