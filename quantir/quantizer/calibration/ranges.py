"""The result of calibration, and its JSON form."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantir.data.array_files import FilePath, parse_json
from quantir.data.files import atomic_write
from quantir.runtime.errors import DATA_ERRORS, InputError, explain
from quantir.runtime.ir.dtypes import FLOAT32, Array

_ARRAYS = "low", "high", "mean", "extremes", "ratios", "unmasked"
_FORMAT = "quantir-ranges"
_VERSIONS = 1, 2  # the second added extremes, ratios, unmasked and what was chosen


@dataclass(frozen=True, eq=False)
class Range:
    """The values that a tensor should be able to hold: float32 scalars, or one for each channel."""

    low: Array
    high: Array
    axis: int | None = None
    """The channel axis, counted from the end: -1 is the last. None if the tensor has none."""
    mean: Array | None = None
    """The mean of each channel, which bias correction needs."""
    extremes: Array | None = None
    """Beside one range for all, a row of each channel's least value and a row of its greatest."""
    ratios: Array | None = None
    """Chosen by `quantize`, one for each channel. The range is that of the values over these."""
    unmasked: Array | None = None
    """If it may hold the mask of a softmax, the two ends without that, for `integer_only`."""

    def __post_init__(self) -> None:
        for field in _ARRAYS:
            if field in ("low", "high") or getattr(self, field) is not None:
                with np.errstate(over="ignore"):
                    array = np.array(getattr(self, field), FLOAT32)
                fits = array.shape[:-1] == ((2,) if field == "extremes" else ())
                if not (fits and array.size and np.isfinite(array).all()):
                    raise InputError(f"'{field}' must be a finite number, or a list of them")
                object.__setattr__(self, field, array)
        if self.ratios is not None and not np.all((self.ratios > 0) & (self.ratios <= 1)):
            raise InputError("'ratios' must be above 0, and at most 1")
        if self.low.shape != self.high.shape or np.any(self.low > self.high):
            raise InputError("'low' must have the shape of 'high', and must not exceed it")
        if isinstance(self.axis, float) and self.axis.is_integer():  # JSON has one kind of number
            object.__setattr__(self, "axis", int(self.axis))
        if (self.low.ndim or self.axis is not None) and not (
            isinstance(self.axis, int) and self.axis < 0
        ):
            raise InputError(
                f"'axis' must be a negative integer (-1 is the last), not {self.axis!r}"
            )

    def channels(self) -> Array:
        """A row of lows and a row of highs, which have one entry if no channels are known."""
        if self.extremes is None:
            return np.stack([self.low, self.high]).reshape(2, -1)
        return self.extremes.clip(self.low.min(), self.high.max())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Range) and _plain(self) == _plain(other)


@dataclass(frozen=True)
class Precision:
    """Where a model gets more than the options give it."""

    wide: frozenset[str] = frozenset()
    """The names of some of the scheme's `widenings`."""
    floats: frozenset[str] = frozenset()
    """The paths of layers."""


class Ranges(Mapping[str, Range]):
    """Ranges by the name of the ONNX tensor."""

    def __init__(self, ranges: Mapping[str, Range], chosen: Precision | None = None) -> None:
        self._ranges, self.chosen = dict(ranges), chosen
        """For those that `quantize` has chosen, what it has widened."""

    def __getitem__(self, name: str) -> Range:
        return self._ranges[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ranges)

    def __len__(self) -> int:
        return len(self._ranges)

    def __repr__(self) -> str:
        return f"<Ranges of {len(self)} tensors>"

    def save(self, path: FilePath) -> None:
        tensors = {name: _plain(entry) for name, entry in self.items()}
        document: dict[str, Any] = {"format": _FORMAT, "version": _VERSIONS[-1], "tensors": tensors}
        if self.chosen:
            document["chosen"] = {key: sorted(names) for key, names in vars(self.chosen).items()}
        with atomic_write(path) as file:
            file.write(json.dumps(document, indent=1).encode() + b"\n")

    @staticmethod
    def load(path: FilePath) -> "Ranges":
        try:
            return _from_document(parse_json(Path(path).read_bytes()))
        except (InputError, OSError, RecursionError, *DATA_ERRORS) as error:
            reason = getattr(error, "strerror", None) or explain(error)
            raise InputError(f"cannot read ranges from '{path}': {reason}") from error


def _plain(entry: Range) -> dict[str, Any]:
    arrays = {name: getattr(entry, name) for name in _ARRAYS}
    return {"axis": entry.axis} | {k: x.tolist() for k, x in arrays.items() if x is not None}


def _from_document(document: Any) -> Ranges:
    match document:
        case {"format": kind, "version": version, "tensors": dict(tensors)} if kind == _FORMAT:
            if version not in _VERSIONS:
                raise InputError(f"it has version {version!r}, and this quantir reads 1 and 2")
        case _:
            raise InputError("it is not a file of ranges that quantir wrote")
    ranges = {}
    for name, fields in tensors.items():
        try:
            ranges[name] = Range(**fields)
        except (InputError, *DATA_ERRORS) as error:
            raise InputError(f"tensor '{name}': {error}") from error
    match document.get("chosen"):
        case None:
            return Ranges(ranges)
        case {"wide": list(wide), "floats": list(floats)}:
            return Ranges(ranges, Precision(frozenset(map(str, wide)), frozenset(map(str, floats))))
    raise InputError("'chosen' must have the lists 'wide' and 'floats'")
