"""What a target may demand of one operation, and how an operation is held against that."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Enum
from typing import Any

import numpy as np

from quantir.coverage.granularity import GRANULARITIES, granularity
from quantir.runtime import primitives as p
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.types import element_count, static_shape
from quantir.runtime.ir.uses import Uses
from quantir.runtime.passes.qdq.stored import is_stored, stored_array
from quantir.runtime.primitives.images.channels_last import channel_axis, spatial_dims

RESULT = "y"
DEPTHWISE = "depthwise"
"""As a value of `group`: one for each channel of the input."""
STORED, COMPUTED, OPEN = "stored", "computed at run time", "open"
_LONGEST_SHOWN = 8


@dataclass(frozen=True)
class Range:
    """It holds for a list if it holds for each element."""

    min: float | None = None
    max: float | None = None
    multiple_of: int | None = None

    def __contains__(self, number: object) -> bool:
        if not isinstance(number, int | float):
            return self == Range()
        return (
            (self.min is None or number >= self.min)
            and (self.max is None or number <= self.max)
            and (self.multiple_of is None or number % self.multiple_of == 0)
        )

    def __str__(self) -> str:
        parts = {"at least": self.min, "at most": self.max, "a multiple of": self.multiple_of}
        return " and ".join(f"{k} {v}" for k, v in parts.items() if v is not None) or "any"


@dataclass(frozen=True)
class Constraint:
    """One line of a target file, such as `types.x = ["int8"]`."""

    key: str
    name: str
    """Of the attribute or the operand, or `RESULT`."""
    allowed: Sequence[Any]
    spares_stored: bool = False
    """Whether it holds only for what is computed at run time."""

    @property
    def names_a_float(self) -> bool:
        is_type = self.key == "types" or self.name == "dtype"
        return is_type and any("float" in name for name in self.allowed)

    @property
    def subject(self) -> str:
        return self.name if self.key == "attributes" else f"{self.key}.{self.name}"

    def faults(self, op: Op, uses: Uses) -> Iterator[str]:
        if self.key == "attributes":
            found = [_settings(op)[self.name]]
        else:
            tensors = _tensors(op, self.name)
            if self.spares_stored:
                tensors = [x for x in tensors if not is_stored(x, uses)]
            found = [_MEASURES[self.key](op, self.name, x, uses) for x in tensors]
        what = _SUBJECTS.get(self.key, "{}").format(self.name)
        misfits = (x for x in found if not any(self._fits(op, x, each) for each in self.allowed))
        for shown in dict.fromkeys(map(_shown, misfits)):
            yield f"{what} is {shown}, not {' or '.join(map(_shown, self.allowed))}"

    def _fits(self, op: Op, actual: Any, allowed: Any) -> bool:
        if self.key == "scales":  # the coarser is a case of the finer
            return GRANULARITIES.index(actual) <= GRANULARITIES.index(allowed)
        is_setting = self.key == "attributes" or isinstance(actual, np.ndarray)
        if is_setting and self.name in ("axis", "axes"):
            return _are_axes(op, np.ravel(actual).tolist(), allowed)
        if self.key == "attributes" and not isinstance(allowed, Range):
            if self.name == "group" and allowed == DEPTHWISE:
                return "w" in op.operands and op["w"].dim(channel_axis(op)) == 1
            if self.name == "auto_pad" and allowed not in (actual, "notset"):
                return _pads_as(op, p.AutoPad[allowed.upper()])
        return _matches(actual, allowed)


def _matches(actual: Any, allowed: Any) -> bool:
    if isinstance(actual, np.ndarray):
        actual = (actual.ravel() if isinstance(allowed, list) else np.unique(actual)).tolist()
    if isinstance(allowed, list):
        alike = isinstance(actual, list) and len(actual) == len(allowed)
        return alike and all(map(_matches, actual, allowed))
    if isinstance(actual, list):
        return all(_matches(each, allowed) for each in actual)
    if isinstance(allowed, Range):
        return actual in allowed
    if isinstance(actual, float):  # ONNX stores them in float32
        return math.isclose(actual, allowed, rel_tol=2**-23)
    return bool(actual == allowed)


def _are_axes(op: Op, axes: Sequence[int], allowed: Any) -> bool:
    """Either may count from the end. A range counts from the end that its bounds do."""
    grows = op.primitive in (p.UNSQUEEZE, p.CONCAT_FROM_SEQUENCE)
    rank = len((op.output if grows else op.inputs[0]).shape or ())

    def fits(axis: int, limit: int | Range) -> bool:
        spellings = (axis % rank, axis % rank - rank) if rank else (axis,)
        if not isinstance(limit, Range):
            return limit in spellings
        signs = {bound < 0 for bound in (limit.min, limit.max) if bound is not None}
        return any(each in limit and (not signs or (each < 0) in signs) for each in spellings)

    if not isinstance(allowed, list):
        return all(fits(axis, allowed) for axis in axes)
    is_met = all(any(fits(axis, limit) for axis in axes) for limit in allowed)
    return is_met and all(any(fits(axis, limit) for limit in allowed) for axis in axes)


def _pads_as(op: Op, auto_pad: p.AutoPad) -> bool:
    """The importer has turned `auto_pad` into pads, wherever it could."""
    window = op.attributes["window"]
    pairs = zip(spatial_dims(op), window.strides, strict=True)
    if (sizes := static_shape([2**20 if step == 1 else size for size, step in pairs])) is None:
        return False
    return bool(window.extents(sizes) == replace(window, auto_pad=auto_pad).extents(sizes))


def _tensors(op: Op, name: str) -> Sequence[Value]:
    """None for an operand that is left off, and all for one with a star."""
    for at, operand in enumerate(op.primitive.operands):
        if operand.lstrip("*") == name:
            return op.inputs[at : None if "*" in operand else at + 1]
    return [op.output]


def _settings(op: Op) -> dict[str, Any]:
    """The attributes as a file spells them. A record, such as a window, stands for its fields."""
    settings = {name: op.attribute(name) for name in (*op.primitive.attributes, *op.attributes)}
    for value in op.attributes.values():
        if is_dataclass(value):
            settings |= {each.name: getattr(value, each.name) for each in fields(value)}
        if isinstance(value, p.Window) and value.auto_pad is not p.AutoPad.NOTSET:
            settings["pads"] = "set by the input's size"
    return {name: spelled(value) for name, value in settings.items()}


def spelled(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(spelled, value))
    if isinstance(value, Enum):
        return value.name.lower()
    return value.name if isinstance(value, np.dtype) else value


def _numbers(value: Value, uses: Uses) -> object:
    if (array := stored_array(value, uses)) is None:
        return COMPUTED
    return array if array.dtype.kind in "iubf" else array.astype(np.float32)


def _sizes(value: Value) -> object:
    if value.shape is None:
        return OPEN
    return [size if isinstance(size, int) else OPEN for size in value.shape]


_MEASURES: dict[str, Callable[[Op, str, Value, Uses], object]] = {
    "types": lambda op, name, x, uses: x.dtype.name,
    "rank": lambda op, name, x, uses: OPEN if x.shape is None else x.rank,
    "shape": lambda op, name, x, uses: _sizes(x),
    "elements": lambda op, name, x, uses: OPEN if (n := element_count(x.shape)) is None else n,
    "stored": lambda op, name, x, uses: STORED if is_stored(x, uses) else COMPUTED,
    "values": lambda op, name, x, uses: _numbers(x, uses),
    "scales": lambda op, name, x, uses: granularity(op, name, uses),
}
_SUBJECTS = {"rank": "{}'s rank", "shape": "{}'s shape", "elements": "{}'s number of elements"}


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.size and value.min() == value.max():
            return _shown(value.flat[0].item())
        if value.size > _LONGEST_SHOWN:
            return f"from {value.min():g} to {value.max():g}"
        value = value.ravel().tolist()
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return str(value) if isinstance(value, str | Range) else json.dumps(value, default=str)
