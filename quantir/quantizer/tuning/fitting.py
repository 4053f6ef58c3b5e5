"""From the ranges that channels were seen to have, to their ratios and the range they share."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from quantir.quantizer.calibration.ranges import Range
from quantir.quantizer.planning.alignment import Family, Group
from quantir.quantizer.rounding.parameters import Activations
from quantir.runtime.ir.dtypes import FLOAT32, Array

Limits: TypeAlias = Callable[[str, Range], tuple[float, float]]
"""What a tensor may be clipped to at no cost."""


class Softening(NamedTuple):
    """A channel that is r times as wide as the widest gets the ratio max(r, floor)^power.

    A narrow channel would clip on new data. And its ratio goes into the next layer's weights,
    which then become small beside the others and round badly.
    """

    power: float
    floor: float = 2.0**-10


ONE_SCALE: Softening = Softening(0)
WITHOUT_DATA = Softening(0.7, 8 ** (-1 / 0.7))  # so that no ratio is below 1/8


class Fit(NamedTuple):
    """Of a family."""

    ratios: Array | None
    """For each slot."""
    bounds: list[tuple[float, float]]
    """Of each group's values, once they are divided by their ratios."""


def fit(
    family: Family,
    seen: Mapping[str, Range],
    softening: Softening,
    codes: Activations,
    limits: Limits,
) -> Fit:
    spans = [_slots(family, group, seen, limits) for group in family.groups]
    ratios = None
    if softening.power and family.size > 1:
        needed = (codes.scales(low, high)[0] for low, high in spans)
        shares = np.max([scales / (scales.max() or 1) for scales in needed], 0)
        if shares.any():
            shares[shares == 0] = np.median(shares[shares > 0])  # a dead channel may wake up
            ratios = (np.maximum(shares, softening.floor) ** softening.power).astype(FLOAT32)
    divisor = 1 if ratios is None else ratios
    return Fit(ratios, [((low / divisor).min(), (high / divisor).max()) for low, high in spans])


def fitted_ranges(family: Family, seen: Mapping[str, Range], chosen: Fit) -> dict[str, Range]:
    found = {}
    for group, (low, high) in zip(family.groups, chosen.bounds, strict=True):
        for name in group.members:
            channels = family.channels[name]
            ratios = None if chosen.ratios is None else chosen.ratios[family.places[name]]
            for key in filter(seen.__contains__, (name, group.deciders.get(name, name))):
                axis = channels.axis if ratios is not None and channels else seen[key].axis
                mean = seen[key].mean if axis == seen[key].axis else None
                found[key] = Range(np.asarray(low), np.asarray(high), axis, mean, ratios=ratios)
    return found


def _slots(
    family: Family, group: Group, seen: Mapping[str, Range], limits: Limits
) -> tuple[Array, Array]:
    """The union of the deciders' ranges, slot by slot."""
    lows, highs = np.zeros((2, family.size))
    for name, observed in group.deciders.items():
        entry = seen[observed]
        low, high = entry.channels()
        # A shared range serves other readers too. And at the end, nearly equal scores still rank.
        if not (group.members[1:] or group.is_last):
            low, high = np.clip([low, high], *limits(observed, entry))
        if family.size == 1 or (entry.axis, low.size) != family.channels[name]:
            low, high = low.min(), high.max()
        np.minimum.at(lows, family.places[name], low)
        np.maximum.at(highs, family.places[name], high)
    return lows, highs
