"""The step for a decoder's attention, which appends to its caches too."""

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, INT64, Array
from quantir.runtime.ir.patterns import Match, rule
from quantir.runtime.native.calls import Calls, native_step
from quantir.runtime.native.interface import STORAGES
from quantir.runtime.native.library import Library
from quantir.runtime.native.programs import cast
from quantir.runtime.native.rules.attention import attend
from quantir.runtime.native.views import UnsuitedError, View
from quantir.runtime.plan.steps import Step

_TOTAL = p.CACHED_ATTENTION.operands.index("total")
_CACHES = ((3, 1), (4, 2))  # each past's place, and its present's


@rule(
    p.CACHED_ATTENTION().where(
        lambda m: m.root.output.dtype in STORAGES, "the native kernel computes in float32"
    )
)
def cached_attention(library: Library, match: Match) -> Step:
    op, dtype = match.root, match.root.output.dtype
    window, causal = np.array(op.attributes["window"], INT64), op.attributes["causal"]
    softcap, no_sinks = np.array(op.attributes["softcap"], FLOAT32), op["sinks"].scalar() == -np.inf

    def describe(
        calls: Calls, q: View, k: View, v: View, past_k: View, past_v: View, starts: View,
        ends: View, total: Array, sinks: View, bias: View | None = None,
    ) -> list[View]:  # fmt: skip
        used, before = int(total), past_k.shape[2]
        if used < 1 or (bias and bias.shape[3] != used):
            raise UnsuitedError
        keys, values = (_present(calls, past, max(used, before)) for past in (past_k, past_v))
        pasts = (past_k, past_v) if before else (None, None)
        calls("append", q, starts, ends, total, pasts[0], k, keys, pasts[1], v, values)
        wide_sinks = None if no_sinks else cast(calls, sinks, FLOAT32)
        masking = ends, starts if causal else None, window, softcap, wide_sinks
        k, v = (cache.cut(2, slice(used)) for cache in (keys, values))
        q, bias = cast(calls, q, FLOAT32), bias and cast(calls, bias, FLOAT32)
        y = attend(op.attributes["scale"], calls, q, k, v, bias, masking)
        return [cast(calls, y, dtype), keys, values]

    return native_step(
        library,
        "cached_attention",
        (op,),
        op.inputs,
        describe,
        contents=(_TOTAL,),
        overwrites=_CACHES,
    )


def _present(calls: Calls, past: View, rows: int) -> View:
    batch, heads, stored_rows, size = past.shape
    if calls.is_donated(past) and rows == stored_rows:
        return past
    return calls.empty((batch, heads, rows, size), past.dtype)
