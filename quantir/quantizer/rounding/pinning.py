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
_MOST_STEPS = 2**30
_LEAST_SUMS = 2**24 / 63  # in weights, the largest of which has at least that code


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


def coarsen_for_sums(plan: IntegerPlan, groups: list[Group], chosen: dict[str, Parameters]) -> None:
    """A 16-bit layer's result is narrowed to int32 before it saturates, so it must fit that.

    Only a channel that calibration saw nearly dead has such fine steps.
    """
    sharing = {name: group.members for group in groups for name in group.members}
    for step in plan.steps.values():
        layer, result = step.layer, chosen.get(step.output)
        if not (layer and result and (result.is_wide or chosen[layer.input].is_wide)):
            continue
        source = chosen[layer.input]
        weights = np.abs(
            layer.weight * layer.along_inputs(np.resize(source.relative, layer.reads.size))
        )
        rows = weights.reshape(len(weights), -1)
        # Kernels also shift by 8 bits at least, as if the sums had 24.
        sums = np.maximum(rows.sum(1) * source.reach, rows.max(1) * source.scale * _LEAST_SUMS)
        least = np.max((sums + np.abs(layer.bias)) / result.relative) / _MOST_STEPS
        for name in sharing[step.output] if least > result.scale else ():
            chosen[name] = replace(chosen[name], scale=np.asarray(least, FLOAT32))
