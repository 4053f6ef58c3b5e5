"""The order in which TFLite's operators and the legalizing rules are tried."""

from dataclasses import replace

import numpy as np

from quantir import ir, legalizing
from quantir.ir import primitives as p
from quantir.tflite import arithmetic, integer_layers, moves
from quantir.tflite.instructions import STORABLE


def select(graph: ir.Graph) -> legalizing.Selection:
    """`graph` is what `lower` gives with double rounding and the channels last."""
    found = legalizing.select(graph, _backend())
    if any(map(_tests_for_infinity, found.graph.ops)):  # ADD and the reductions stop short of it
        careful = _backend(arithmetic.add_infinities, legalizing.reduce_by_halves)
        return legalizing.select(graph, careful)
    return found


def _backend(*first: ir.Rule[ir.Value]) -> legalizing.Backend:
    four_axes, two_d = legalizing.at_most_axes(4), legalizing.one_d_as_two_d
    layers = four_axes, two_d, legalizing.three_d_as_two_d, legalizing.depth_into_channels
    whole_layers = (
        *(moves.nearest_neighbours, *map(legalizing.with_its_rescale, layers)),
        replace(four_axes, pattern=p.INTEGER_SOFTMAX()),
        replace(two_d, pattern=p.INTEGER_AVERAGE_POOL("x")),
    )
    rules = (
        *(*first, integer_layers.change_sign, integer_layers.widen),
        *(*legalizing.layers_in_floats, *legalizing.conversions),
        *(legalizing.at_most_parts(moves.MOST_PARTS), legalizing.constant_pads),
        *(*moves.RULES, *arithmetic.RULES),
        *map(_but_for_sums, layers),
        *(legalizing.average_by_convolution, legalizing.average_by_slices, *legalizing.substitutes),
    )
    stages = whole_layers, integer_layers.RULES, [legalizing.products_in_floats]
    return legalizing.Backend("TFLite", STORABLE, rules, stages)


def _but_for_sums(rule: ir.Rule[ir.Value]) -> ir.Rule[ir.Value]:
    """An integer product must stay next to its reader, which takes it into floats."""

    def is_no_product(match: ir.Match) -> bool:
        return match.root.primitive not in (p.CONV_INTEGER, p.MATMUL_INTEGER)

    return replace(rule, pattern=rule.pattern.where(is_no_product, integer_layers.UNRESCALED))


def _tests_for_infinity(op: ir.Op) -> bool:
    instruction = op.attributes.get("instruction")
    if instruction is None or instruction.operator != "EQUAL":
        return False
    return any(x.constant is not None and np.isinf(x.constant).any() for x in op.inputs)
