"""Rewrites that say what a back end cannot take in what it can. See docs/legalizing.md."""

from quantir.legalizing.codes import with_plain_codes
from quantir.legalizing.floats import (
    conversions,
    halves_in_float32,
    layers_in_floats,
    narrow_floats_by_table,
    products_in_floats,
    rounded_products,
)
from quantir.legalizing.loops import unroll_loops
from quantir.legalizing.moves import (
    at_most_parts,
    constant_pads,
    from_the_start,
    gather_in_runs,
    gather_nd_as_gather,
)
from quantir.legalizing.narrowing import narrow_indices, widened
from quantir.legalizing.operands import is_uniform, left_open, require, sizes, stored
from quantir.legalizing.ranks import at_most_axes, equal_ranks, with_its_rescale
from quantir.legalizing.selection import (
    INSTRUCTION,
    Backend,
    Instruction,
    Selection,
    legalize,
    node_of,
    select,
)
from quantir.legalizing.spans import integer_spans
from quantir.legalizing.substitutes import in_32_bits, reduce_by_halves, substitutes
from quantir.legalizing.wide_sums import (
    unusual_wide_sums_in_floats,
    wide_sums_into_rescales,
    without_negative_bias,
)
from quantir.legalizing.windows import (
    average_by_convolution,
    average_by_slices,
    depth_into_channels,
    exact_strides,
    one_d_as_two_d,
    padded,
    split_groups,
    three_d_as_two_d,
)

__all__ = [
    "INSTRUCTION",
    "Backend",
    "Instruction",
    "Selection",
    "at_most_axes",
    "at_most_parts",
    "average_by_convolution",
    "average_by_slices",
    "constant_pads",
    "conversions",
    "depth_into_channels",
    "equal_ranks",
    "exact_strides",
    "from_the_start",
    "gather_in_runs",
    "gather_nd_as_gather",
    "halves_in_float32",
    "in_32_bits",
    "integer_spans",
    "is_uniform",
    "layers_in_floats",
    "left_open",
    "legalize",
    "narrow_floats_by_table",
    "narrow_indices",
    "node_of",
    "one_d_as_two_d",
    "padded",
    "products_in_floats",
    "reduce_by_halves",
    "require",
    "rounded_products",
    "select",
    "sizes",
    "split_groups",
    "stored",
    "substitutes",
    "three_d_as_two_d",
    "unroll_loops",
    "unusual_wide_sums_in_floats",
    "wide_sums_into_rescales",
    "widened",
    "with_its_rescale",
    "with_plain_codes",
    "without_negative_bias",
]
