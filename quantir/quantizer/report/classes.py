"""Counts how often two models pick the same class, and the class that a sample's folder names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from quantir.quantizer.report.ratios import Output
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import INT64, Array, is_float

_GUESSING = 0.05  # of the way from chance to perfection


@dataclass
class Tally:
    equal: Counter[tuple[str, bool]] = field(default_factory=Counter)
    """By output, and by whether the two models agree."""
    picks: Counter[tuple[str, int, int]] = field(default_factory=Counter)
    """Of the first classifying output: by folder, by the float model's class and by the other's."""
    classes: int | None = None
    """How many scores that output has, unless it gives the class itself."""

    @classmethod
    def of(
        cls,
        outputs: Mapping[str, Output],
        actual: Mapping[str, Any],
        expected: Mapping[str, Any],
        folder: str,
    ) -> Self:
        tally = cls()
        for name, output in outputs.items():
            ours, exact = _picked(actual[name]), _picked(expected[name])
            if ours is None or exact is None or ours.shape != exact.shape or not output.is_ordered:
                continue
            same = int(np.sum(ours == exact))
            tally.equal.update({(name, True): same, (name, False): exact.size - same})
            if folder and not tally.picks and exact.size == len(exact):
                pairs = zip(exact.ravel().tolist(), ours.ravel().tolist(), strict=True)
                tally.picks.update((folder, *pair) for pair in pairs)
                is_scores = is_float(expected[name].dtype)
                tally.classes = max(expected[name].size // exact.size, 2) if is_scores else None
        return tally

    def merge(self, other: Self) -> None:
        self.equal.update(other.equal)
        self.picks.update(other.picks)
        self.classes = other.classes or self.classes

    def agreement(self) -> dict[str, float]:
        names = dict.fromkeys(name for name, _ in self.equal)
        equal = self.equal
        return {x: equal[x, True] / (equal[x, True] + equal[x, False]) for x in names}


def _picked(y: object) -> Array | None:
    """The place of the largest score: along an image's channels, or else along the last axis."""
    if not isinstance(y, np.ndarray) or not y.size:
        return None
    if not is_float(y.dtype):
        return np.atleast_1d(y).astype(INT64)
    axis = 1 if y.ndim > 3 and y.shape[1] > 1 else -1
    # A vector may as well hold a number for each sample.
    return np.asarray(y.argmax(axis)) if y.ndim > 1 and y.shape[axis] > 1 else None


class Classes:
    """Sub-folders of data. Their names are the classes' numbers, or else are in their order."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._numbered = all(name.isdecimal() for name in folders)
        self._numbers = {x: int(x) if self._numbered else n for n, x in enumerate(sorted(folders))}

    def accuracies(self, tally: Tally) -> tuple[float, float] | None:
        """Top-1, in percent, of the float model and of the other. None for data without folders."""
        if len(self._numbers) < 2:
            return None
        if "" in self._numbers:
            raise InputError("some samples lie outside the folders of the classes")
        if not tally.picks:
            raise InputError("no output has a class, or two or more scores, for each sample")
        count, last = len(self._numbers), max(self._numbers.values())
        if tally.classes and (last >= tally.classes if self._numbered else count != tally.classes):
            many = "" if self._numbered else "be as many, or "
            raise InputError(
                f"the model has {tally.classes} classes, so the {count} folders must {many}be named"
                f" by numbers from 0 to {tally.classes - 1}"
            )
        hits = np.zeros(2)
        for (folder, *picks), samples in tally.picks.items():
            hits += samples * np.equal(picks, self._numbers[folder])
        exact, ours = hits / tally.picks.total()
        chance = 1 / (tally.classes or last + 1)
        if exact <= chance + _GUESSING * (1 - chance):
            raise InputError(
                f"the float model is right for only {exact:.1%} of the samples, so the folders are"
                " not its classes in its order, or the samples are not prepared as it expects"
            )
        return 100 * float(exact), 100 * float(ours)
