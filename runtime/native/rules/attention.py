"""Steps for attention: whole, or as exporters spell it out."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, INT64
from quantir.runtime.ir.patterns import (
    Match,
    NoMatchError,
    rule,
    scalar,
)
from quantir.runtime.native.calls import Calls, Operand, native_step
from quantir.runtime.native.interface import STORAGES
from quantir.runtime.native.library import Library
from quantir.runtime.native.programs import cast
from quantir.runtime.native.rules.rowwise import in_float32, row_softmax
from quantir.runtime.native.views import UnsuitedError, View
from quantir.runtime.plan.steps import Step

_FEW_QUERIES = 8  # for one head of keys
_UNMASKED = (None,) * 5


def attend(
    scale: float, calls: Calls, q: View, k: View, v: View, bias: View | None = None,
    masking: Sequence[Operand] = _UNMASKED,
) -> View:  # fmt: skip
    """The keys and values may be halves. All else is float32."""
    (batch, heads, length, _), factor = q.shape, np.array(scale, FLOAT32)
    # Stored with the heads side by side, so that merging them afterwards copies nothing.
    y = calls.empty((batch, heads, length, v.shape[3]), FLOAT32, (0, 2, 1, 3))
    few = length == 1 or heads * length <= _FEW_QUERIES * k.shape[1]
    if few and all(x.shape[3] % 8 == 0 and x.strides[3] == x.dtype.itemsize for x in (k, v)):
        calls("few_queries", q, k, v, bias, factor, y, *masking, np.array(STORAGES[k.dtype], INT64))
    else:
        k, v = (cast(calls, x, FLOAT32) for x in (k, v))
        calls("attention", q, k, v, bias, factor, y, *masking)
    return y


@rule(in_float32(p.ATTENTION()))
def attention(library: Library, match: Match) -> Step:
    op = match.root
    return native_step(
        library, "attention", (op,), op.inputs, partial(attend, op.attributes["scale"])
    )


_PRODUCT = p.MATMUL("q", "keys")
_SCORES = (
    p.MUL(_PRODUCT, scalar("factor", rank=2))
    | p.DIV(_PRODUCT, scalar("divisor", rank=2))
    | _PRODUCT
)


# Shared, since its last bits differ from those of its parts, and must not change if one is read.
@rule(p.MATMUL(row_softmax(p.ADD(_SCORES, "mask") | _SCORES), "v").shared())
def spelled_out_attention(library: Library, match: Match) -> Step | None:
    operands = [match[name] for name in ("q", "keys", "v", "mask") if name in match.values]
    if {len(value.shape or ()) for value in (*operands[:3], match.root.output)} not in ({3}, {4}):
        raise NoMatchError("attention is fused only if query, key and value have 3 or 4 axes")
    factor, divisor = (
        match.values[n].scalar() if n in match.values else 1 for n in ("factor", "divisor")
    )
    if not (factor and divisor):
        return None

    def describe(calls: Calls, q: View, keys: View, v: View, bias: View | None = None) -> View:
        shape, result = (*q.shape[:-1], keys.shape[-1]), (*q.shape[:-1], v.shape[-1])
        if not q.shape[:-2] == keys.shape[:-2] == v.shape[:-2] or (
            bias and not bias.broadcast(shape)
        ):
            raise UnsuitedError
        q, k, v = (calls.reshape(x, (1, *x.shape)[-4:]) for x in (q, keys.move_axis(-1, -2), v))
        return calls.reshape(attend(factor / divisor, calls, q, k, v, bias), result)

    return native_step(library, "attention", match.ops, operands, describe)
