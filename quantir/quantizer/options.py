"""The options of `quantize`, and which of them go together."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, fields
from math import isfinite
from numbers import Real

import numpy as np

from quantir.data.array_files import FilePath
from quantir.model import Model
from quantir.quantizer.calibration.ranges import Range
from quantir.quantizer.rounding.parameters import Activations
from quantir.quantizer.rounding.weights import WeightRange
from quantir.runtime.errors import InputError

CHOICES = {
    "scheme": ("static", "dynamic", "weights"),
    "activations": ("uint8", "int8", "uint16", "int16"),
    "format": ("qdq", "qoperator"),
    "weight_bits": (4, 8),
    "block_size": (16, 32, 64, 128, 256),  # those that MatMulNBits has kernels for
}
_STATIC = (
    *("method", "percentile", "per_channel_activations", "activations", "sixteen_bit", "align"),
    *("equalize", "ranges", "integer_only", "bias_correction", "states"),
)
_SCHEMES_OF = {
    **dict.fromkeys(_STATIC, ("static",)),
    **dict.fromkeys(("weight_bits", "block_size"), ("weights",)),
    **dict.fromkeys(("symmetric", "format"), ("static", "weights")),
    **dict.fromkeys(("reduce_range", "full_range"), ("static", "dynamic")),
}
_NOT_WITH_RANGES = "method", "percentile"
_NOT_WITH_16_BITS = {
    "sixteen_bit": "sixteen_bit is for some nodes, but all activations have 16 bits",
    "full_range": "with 16-bit activations, weights have their full range anyway",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    scheme: str = "static"
    weight_bits: int = 8
    block_size: int = 32
    method: str | None = None
    per_channel_activations: bool | None = None
    activations: str = "uint8"
    sixteen_bit: Iterable[str] = ()
    symmetric: bool = False
    percentile: float | None = None
    format: str | None = None
    align: str | Mapping[str, str] | None = None
    equalize: bool = False
    bias_correction: bool = True
    error_compensation: bool | None = None
    reduce_range: bool = False
    full_range: bool = False
    integer_only: bool = False
    states: Mapping[str, str] | None = None
    exclude: Iterable[str] = ()
    target_db: float | None = None
    metric: Callable[[Model], float] | None = None
    max_drop: float | None = None
    rank: bool | None = None
    ranges: Mapping[str, Range] | FilePath | None = None
    executor: Executor | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        for name in ("exclude", "sixteen_bit"):  # they are read more than once
            patterns = getattr(self, name)
            listed = (patterns,) if isinstance(patterns, str) else tuple(map(str, patterns))
            object.__setattr__(self, name, listed)
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if value not in (*choices, getattr(Options, name)) or isinstance(value, float):
                allowed = ", ".join(map(str, choices))
                raise InputError(f"{name} must be one of {allowed}, not {value!r}")
        given = {
            each.name for each in fields(self) if getattr(self, each.name) not in (each.default, {})
        }
        if not self.is_qoperator:
            given.discard("format")
        for name in sorted(given.intersection(_SCHEMES_OF)):
            if self.scheme not in _SCHEMES_OF[name]:
                schemes = " or ".join(map(repr, _SCHEMES_OF[name]))
                raise InputError(f"{name} belongs to the scheme {schemes}, not {self.scheme!r}")
        for name in given.intersection(_NOT_WITH_RANGES) if "ranges" in given else ():
            raise InputError(f"{name} is for calibration, which given ranges replace")
        for name, reason in _NOT_WITH_16_BITS.items():
            if name in given and self.is_wide:
                raise InputError(reason)
        target, drop = self.target_db, self.max_drop
        if target is not None and not (isinstance(target, Real) and isfinite(target)):
            raise InputError(f"target_db must be a number of decibels, not {target!r}")
        if drop is not None and not (isinstance(drop, Real) and 0 <= drop < np.inf):
            raise InputError(f"max_drop must be a number of 0 or more, not {drop!r}")
        if not isinstance(self.states, Mapping | None):
            raise InputError(f"states must be a dict from output to input, not {self.states!r}")
        if not (self.metric is None or callable(self.metric)):
            raise InputError(f"metric must be a function of a model, not {self.metric!r}")

    @property
    def is_wide(self) -> bool:
        return self.activations.endswith("16")

    @property
    def codes(self) -> Activations:
        return (
            self.wide_codes
            if self.is_wide
            else Activations(np.dtype(self.activations), self.symmetric)
        )

    @property
    def wide_codes(self) -> Activations:
        """Integer hardware has no zero point at 16 bits."""
        dtype = np.dtype(f"{np.dtype(self.activations).kind}2")
        return Activations(dtype, self.symmetric or self.integer_only)

    @property
    def clips(self) -> bool:
        """Whether it is left to measurement where ranges end. Entropy only gives a start."""
        return self.method in (None, "entropy") and self.ranges is None and not self.is_wide

    @property
    def may_choose(self) -> bool:
        return self.clips or self.allows_ratios(folded=True)

    def needs_ratios(self, *, folded: bool) -> bool:
        """Whether channels must get scales of their own. `folded` ones are in weights alone."""
        if self.per_channel_activations:
            return folded or not self.integer_only
        return self.equalize and folded

    def allows_ratios(self, *, folded: bool) -> bool:
        if self.per_channel_activations is None and (folded or not self.integer_only):
            return not self.is_wide or self.needs_ratios(folded=folded)
        return self.needs_ratios(folded=folded)

    @property
    def is_qoperator(self) -> bool:
        """By default only for 4 bits, whose standard form is very slow in ONNX Runtime."""
        return self.weight_bits == 4 if self.format is None else self.format == "qoperator"

    @property
    def weight_range(self) -> WeightRange:
        if self.reduce_range:
            return WeightRange.FULL_SEVEN_BITS if self.full_range else WeightRange.SEVEN_BITS
        return WeightRange.FULL if self.full_range else WeightRange.SAFE

    def compensates(self, has_data: bool) -> bool:
        if self.error_compensation is None:
            return self.scheme == "weights" and has_data
        return self.error_compensation

    @property
    def opset(self) -> int:
        """13 brought a scale for each channel, and 21 blocks and 16 bits."""
        blocks = self.scheme == "weights" and not self.is_qoperator
        return 21 if blocks or self.sixteen_bit or self.is_wide else 13
