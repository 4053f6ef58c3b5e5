"""The scales of an integer-only model that do not follow from a tensor's own range alone."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantir.quantizer.planning.alignment import Group
from quantir.quantizer.planning.integer_plan import IntegerPlan
from quantir.quantizer.planning.masks import row_length
from quantir.quantizer.planning.steps import looked_up
from quantir.quantizer.rounding.parameters import Activations, Parameters
from quantir.runtime.ir.dtypes import FLOAT32

_SHORT_ROW = 32
_PEAKED = 1 / 4


def pinned(
    plan: IntegerPlan,
    group: Group,
    ends: Mapping[str, tuple[float, float]],
    codes: Activations,
) -> Parameters:
    """`ends` has the range of each tensor's group, without what is masked."""
    masking, (low, high) = plan.masking, ends[group.members[0]]
    low -= max(masking.margins.get(name, 0) for name in group.members)
    for name in group.members:
        for scores in masking.masks.get(name, ()):
            lowest, highest = ends[scores]
            low = min(low, -2 * max(masking.margins[scores] - lowest, highest))
        if name in plan.makers and (table := looked_up(plan.makers[name].node)) is not None:
            low, high = min(low, table.min()), max(high, table.max())  # also rows not yet seen
    lengths = [name in plan.makers and row_length(plan.makers[name].node) for name in group.rounded]
    if lengths and all(x and (x <= _SHORT_ROW or high >= _PEAKED) for x in lengths):
        return codes.solve(0, 255 / 256)  # NPUs have no other. Long, flat rows need a finer one
    if masking.flags.issuperset(group.members) and low % 1 == high % 1 == 0:
        found = codes.solve(low, max(high, 1))
        return replace(found, scale=np.asarray(2 ** np.ceil(np.log2(found.scale)), FLOAT32))
    return codes.solve(low, high)
