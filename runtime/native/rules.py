"""The rules that put native steps into a plan, in the order in which they are tried."""

from functools import partial
from typing import Any

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, UINT8, Array
from quantir.runtime.ir.graph import Op
from quantir.runtime.ir.uses import Uses
from quantir.runtime.native import attention, chains, pooling
from quantir.runtime.native.library import Library, flattened_pair
from quantir.runtime.native.packing import Packer
from quantir.runtime.native.product_steps import fused_product
from quantir.runtime.plan.steps import Rule, Step


def _dynamic_quantize(library: Library, op: Op, uses: Uses) -> Step | None:
    if op.primitive is not p.DYNAMIC_QUANTIZE:
        return None
    kernel = library("dynamic_quantize")

    def run(x: Array) -> Any:
        vector, filled, codes = flattened_pair(x, UINT8)
        scale, zero_point = np.empty((), FLOAT32), np.empty((), UINT8)
        done = kernel(vector, filled, scale, zero_point)
        return (codes, scale, zero_point) if done else NotImplemented

    return Step("native dynamic_quantize", (op,), op.inputs, run)


def native_rules(library: Library) -> list[Rule]:
    """Rules for one graph and the graphs nested in it."""
    return [
        partial(attention.spelled_out_attention, library),
        partial(fused_product, library, Packer(library)),
        *(
            partial(rule, library)
            for rule in (
                chains.table_of_function,
                chains.chain,
                chains.quantized_add,
                pooling.pool,
                attention.attention,
                attention.cached_attention,
                attention.softmax,
                attention.rotary,
                _dynamic_quantize,
            )
        ),
    ]
