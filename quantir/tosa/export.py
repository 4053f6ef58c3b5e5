"""From a model to TOSA, by way of `lower`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import quantir
from quantir import Limits, UnsupportedError, ir, legalizing
from quantir.ir import primitives as p
from quantir.tosa import arithmetic, division, fixed_point, layers, moves
from quantir.tosa.operators import MOST_AXES, MOST_PARTS, STORABLE
from quantir.tosa.text import as_text


def export_tosa(
    source: Any,
    *,
    rounding: str = "single",
    io: str = "original",
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    limits: Limits | None = None,
) -> str:
    """The graph of `lower` with the channels last, as the MLIR function @main in TOSA 1.0.

    `source` is what `load` takes. The function has the model's inputs and outputs in their order,
    or with `io="int8"` their codes. A warning names the integer layers that go into floats.
    """
    selection = select(
        quantir.lower(source, rounding=rounding, layout="nhwc", io=io, shapes=shapes, limits=limits)
    )
    selection.check()
    selection.warn()
    return as_text(selection.graph)


def select(graph: ir.Graph) -> legalizing.Selection:
    """`graph` is what `lower` gives with the channels last."""
    for value in (*graph.inputs, *graph.outputs):
        if len(value.shape or ()) > MOST_AXES:
            raise UnsupportedError(f"{value.label} has more than the {MOST_AXES} axes of TOSA")
    six_axes, two_d = legalizing.at_most_axes(MOST_AXES), legalizing.one_d_as_two_d
    flat_pools = replace(legalizing.three_d_as_two_d, pattern=p.MAX_POOL("x"))
    rules = (
        *(six_axes, legalizing.equal_ranks, two_d, flat_pools, legalizing.exact_strides),
        *(legalizing.at_most_parts(MOST_PARTS), legalizing.constant_pads, *legalizing.conversions),
        *legalizing.wide_sums_into_rescales,
        *(*moves.RULES, *layers.RULES, *fixed_point.RULES, division.divide, division.square_root),
        *arithmetic.RULES,
        *(legalizing.in_32_bits, legalizing.split_groups, legalizing.average_by_convolution),
        *(*legalizing.substitutes, legalizing.average_by_slices),
    )
    stages = (
        legalizing.unusual_wide_sums_in_floats,
        [legalizing.without_negative_bias],
        [legalizing.with_its_rescale(two_d)],
    )
    return legalizing.select(graph, legalizing.Backend("TOSA", STORABLE, rules, stages))
