"""Steps for attention: whole, over a cache, or as exporters spell it out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, INT64, Array
from quantir.runtime.ir.patterns import (
    Match,
    NoMatchError,
    rule,
    scalar,
)
from quantir.runtime.native.library import Library, empty, stored
from quantir.runtime.native.rowwise import in_float32, row_softmax
from quantir.runtime.plan.steps import Step, native_step
from quantir.runtime.primitives.cached_attention import updated_caches


def _attender(library: Library, scale: float) -> Callable[..., Any]:
    kernel, factor = library("attention"), stored(np.array(scale, FLOAT32))

    def attend(q: Array, k: Array, v: Array, bias: Array | None = None, *masking: Any) -> Any:
        batch, heads, length, _ = q.shape
        # Stored with the heads side by side, so that merging them afterwards copies nothing.
        result = empty((batch, length, heads, v.shape[3]), FLOAT32).transpose(0, 2, 1, 3)
        return result if kernel(q, k, v, bias, factor, result, *masking) else NotImplemented

    return attend


@rule(in_float32(p.ATTENTION()))
def attention(library: Library, match: Match) -> Step:
    op = match.root
    return native_step("attention", (op,), op.inputs, _attender(library, op.attributes["scale"]))


@rule(in_float32(p.CACHED_ATTENTION()))
def cached_attention(library: Library, match: Match) -> Step:
    op = match.root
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


_PRODUCT = p.MATMUL("q", "keys")
_SCORES = (
    p.MUL(_PRODUCT, scalar("factor", rank=2))
    | p.DIV(_PRODUCT, scalar("divisor", rank=2))
    | _PRODUCT
)


@rule(p.MATMUL(row_softmax(p.ADD(_SCORES, "mask") | _SCORES), "v"))
def spelled_out_attention(library: Library, match: Match) -> Step | None:
    operands = [match[name] for name in ("q", "keys", "v", "mask") if name in match.values]
    if {len(value.shape or ()) for value in (*operands[:3], match.root.output)} not in ({3}, {4}):
        raise NoMatchError("attention is fused only if query, key and value have 3 or 4 axes")
    factor, divisor = (
        match.values[n].scalar() if n in match.values else 1 for n in ("factor", "divisor")
    )
    if not (factor and divisor):
        return None
    attend = _attender(library, factor / divisor)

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

    return native_step("attention", match.ops, tuple(operands), run)
