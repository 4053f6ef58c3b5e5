"""The rules that put native steps into a plan, in the order in which they are tried."""

from quantir.runtime.ir.patterns import Rule
from quantir.runtime.native.library import Library
from quantir.runtime.native.packing import Packer
from quantir.runtime.native.rules import (
    attention,
    chains,
    codes,
    moves,
    pooling,
    reductions,
    resampling,
    rowwise,
)
from quantir.runtime.native.rules.cached_attention import cached_attention
from quantir.runtime.native.rules.detection import non_max_suppression
from quantir.runtime.native.rules.epilogues import Fusions
from quantir.runtime.native.rules.product_steps import fused_product
from quantir.runtime.plan.steps import Step


def native_rules(library: Library) -> list[Rule[Step]]:
    """Rules for one graph and the graphs nested in it."""
    products = Packer(library), Fusions()
    rules = (
        *(moves.views, attention.spelled_out_attention, fused_product.using(*products)),
        *(codes.table_of_function, chains.chain.using(*products), codes.quantized_add),
        *(codes.table, pooling.pool, reductions.reduce, reductions.quantized_mean),
        *(attention.attention, cached_attention, non_max_suppression),
        *(rowwise.softmax, rowwise.integer_softmax, rowwise.rotary, rowwise.dynamic_quantize),
        *(resampling.resize, resampling.col2im, moves.move, moves.integers),
    )
    return [each.using(library) for each in rules]
