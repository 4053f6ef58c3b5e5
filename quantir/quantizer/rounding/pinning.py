"""The scales of an integer-only model that do not follow from a tensor's own range alone."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from quantir.quantizer.calibration.ranges import Range
from quantir.quantizer.planning.alignment import Group
from quantir.quantizer.planning.integer_plan import IntegerPlan, finest_scales
from quantir.quantizer.planning.layers import Layer
from quantir.quantizer.planning.quotients import averaged
from quantir.quantizer.planning.steps import Role, looked_up
from quantir.quantizer.rounding.parameters import Activations, Parameters
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32
from quantir.runtime.ir.patterns import operation

_SHORT_ROW = 32
_PEAKED = 1 / 4
_SUM = operation([p.ADD, p.SUB])
_LARGEST_ADDEND = 16  # times its sum
_MOST_STEPS = 2**30
_LEAST_SUMS = 2**24 / 63  # in weights, the largest of which has at least that code


def pinned(
    plan: IntegerPlan,
    group: Group,
    ends: tuple[float, float],
    seen: Mapping[str, Range],
    codes: Activations,
) -> Parameters:
    """`ends` is the group's range, without what is masked."""
    needed = [*ends, *_mask_levels(plan, group, seen), *_table_ends(plan, group)]
    pooled = (averaged(plan, name) or plan.masking.maxima.get(name) for name in group.members)
    for terms in filter(None, pooled):
        needed += seen[terms].channels().ravel().tolist() if terms in seen else []
    low, high = min(needed), max(needed)
    if _takes_standard_shares(plan, group, high):
        return codes.solve(0, 255 / 256)
    is_raw = codes.dtype.itemsize > 1 and plan.raw.keys() >= {*group.members}  # with bits to spare
    if (is_raw or plan.flags.issuperset(group.members)) and low % 1 == high % 1 == 0:
        return _for_whole_numbers(codes.solve(low, max(high, 1)))
    return codes.solve(low, high)


def _mask_levels(plan: IntegerPlan, group: Group, seen: Mapping[str, Range]) -> Iterator[float]:
    for name in group.members:
        if masked := plan.masking.masked.get(name):
            yield -masked.sign * plan.masking.depth(name, seen)


def empty_row_levels(
    plan: IntegerPlan, seen: Mapping[str, Range], chosen: Mapping[str, Parameters]
) -> Iterator[tuple[str, float]]:
    """For each guard against NaN, the score below which masked ones are, once they are rounded."""
    for name, softmax in plan.guarded.items():
        if (scores := softmax.proto.input[0]) in plan.masking.infinite and softmax in plan.steps:
            yield name, 1.5 * float(chosen[scores].scale) - plan.masking.depth(scores, seen)


def _table_ends(plan: IntegerPlan, group: Group) -> Iterator[float]:
    """An embedding's codes also hold the rows that calibration did not see."""
    for name in group.members:
        if name in plan.makers and (table := looked_up(plan.makers[name].node)) is not None:
            yield from (table.min(), table.max())


def _takes_standard_shares(plan: IntegerPlan, group: Group, high: float) -> bool:
    """NPUs give a softmax no other steps than 1/256. Only long, flat rows need finer ones."""
    lengths = [plan.softmaxes.get(name) for name in group.rounded]
    return bool(lengths) and all(x and (x <= _SHORT_ROW or high >= _PEAKED) for x in lengths)


def _for_whole_numbers(found: Parameters) -> Parameters:
    return replace(found, scale=np.asarray(2 ** np.ceil(np.log2(found.scale)), FLOAT32))


def refine_zeros(
    plan: IntegerPlan, groups: list[Group], seen: Mapping[str, Range], chosen: dict[str, Parameters]
) -> None:
    """An addend that was always zero may have any scale, but a 16-bit sum takes no coarse one."""
    zeros = {
        name: group.members
        for group in groups
        if not any(seen[x].channels().any() for x in group.deciders.values())
        and plan.unrounded.isdisjoint(group.members)
        for name in group.members
    }
    for step in reversed(plan.steps.values()):
        if step.node.match(_SUM) and (total := chosen.get(step.output)) and total.is_wide:
            for name in (member for x in step.inputs for member in zeros.get(x, ())):
                share = min(_LARGEST_ADDEND * total.reach / chosen[name].reach, 1)
                chosen[name] = replace(chosen[name], scale=np.asarray(chosen[name].scale * share))


def coarsen(plan: IntegerPlan, groups: list[Group], chosen: dict[str, Parameters]) -> None:
    """Where calibration saw next to nothing, a scale may be too fine for an integer form."""
    sharing = {name: group.members for group in groups for name in group.members}

    def at_least(least: float, name: str) -> None:
        for member in sharing[name] if least > chosen[name].scale else ():
            chosen[member] = replace(chosen[member], scale=np.asarray(least, FLOAT32))

    for step in plan.steps.values():
        if (result := chosen.get(step.output)) is None:
            continue
        if step.kind is Role.NORMALIZATION:
            before, after = finest_scales(step)
            for name in step.inputs:
                at_least(before, name)
            at_least(after, step.output)
        elif (layer := step.layer) and (result.is_wide or chosen[layer.input].is_wide):
            at_least(_finest_for_sums(layer, chosen[layer.input], result), step.output)


def _finest_for_sums(layer: Layer, source: Parameters, result: Parameters) -> float:
    """A 16-bit layer's result is narrowed to int32 before it saturates, so it must fit that."""
    weights = layer.weight * layer.along_inputs(np.resize(source.relative, layer.reads.size))
    rows = np.abs(weights).reshape(len(weights), -1)
    # Kernels also shift by 8 bits at least, as if the sums had 24.
    sums = np.maximum(rows.sum(1) * source.reach, rows.max(1) * source.scale * _LEAST_SUMS)
    return float(np.max((sums + np.abs(layer.bias)) / result.relative) / _MOST_STEPS)
