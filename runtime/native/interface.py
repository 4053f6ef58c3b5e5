"""The names of c/interface.h, which explains them. Every number and order is read from there.

Without the compiled extension the names still exist, and their numbers mean nothing.
"""

from collections.abc import Mapping
from enum import IntEnum, auto
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from quantir.runtime.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT64, Array
from quantir.runtime.ir.types import Ints
from quantir.runtime.native.library import CONSTANTS, LISTS, Library
from quantir.runtime.primitives.images.window import Window

NAMES = {title: text.split() for title, text in LISTS.items()}
MAX_RANK, MAX_SPATIAL_AXES, EXACT_TAPS, ROUNDED_CHUNK, WINOGRAD_DEPTH = (
    CONSTANTS.get(name, 0)
    for name in ("MAX_RANK", "AXES", "EXACT_TAPS", "ROUNDED_CHUNK", "WINOGRAD_DEPTH")
)
MAX_INPUTS, MAX_NUMBERS, MAX_REGISTERS = (
    CONSTANTS.get(name, 0) for name in ("MAX_INPUTS", "MAX_NUMBERS", "MAX_REGISTERS")
)

_Entry = TypeVar("_Entry")


def _numbered_as(title: str) -> Any:
    """Makes `auto` give a name's place in one of the lists."""
    return staticmethod(lambda name, _, count, __: NAMES[title].index(name) if NAMES else count)


_sorted = cache(sorted)


def in_order(entries: Mapping[Any, _Entry], names: type[IntEnum]) -> list[_Entry | None]:
    return [entries.get(name) for name in _sorted(names)]


class Method(IntEnum):
    """The product kernel's formats of weights, and its pools. To add a format:

    1. Name it here, and in `METHODS` in c/interface.h.
    2. Give it a row in c/kernels/methods.h: how the input is staged, which tile multiplies, what
       checks its operands, and what turns stored weights into a panel. A `stream` function, which
       serves one or two rows without a panel, is optional.
    3. Match it with a rule that returns a `Product`, as in rules/low_bit_products.py.
    4. Test it in test_weight_formats.py, where one-hot inputs show each weight to the bit.
    """

    _generate_next_value_ = _numbered_as("Method")
    CODES = auto()
    BYTES = auto()
    WINOGRAD = auto()
    WIDE_CODES = auto()
    FLOATS = auto()
    FLOAT16S = auto()
    BFLOAT16S = auto()
    LOW_BITS = auto()
    LOW_BITS_OFFSET = auto()
    LOW_BITS_LEVELS = auto()
    LOW_BITS_ROUNDED = auto()
    DEPTHWISE = auto()
    WIDE_DEPTHWISE = auto()
    SUM_POOL = auto()
    MAX_POOL = auto()


class Storage(IntEnum):
    """How numbers are stored."""

    _generate_next_value_ = _numbered_as("Storage")
    AS_FLOAT32 = auto()
    AS_FLOAT16 = auto()
    AS_BFLOAT16 = auto()
    AS_CODES = auto()


STORAGES = {FLOAT32: Storage.AS_FLOAT32, FLOAT16: Storage.AS_FLOAT16, BFLOAT16: Storage.AS_BFLOAT16}


class Slot(IntEnum):
    """The product kernel's operands."""

    _generate_next_value_ = _numbered_as("Slot")
    SETTINGS = auto()
    INPUT = auto()
    INPUT_ZERO_POINT = auto()
    OUTPUT = auto()
    WEIGHTS = auto()
    WEIGHT_ZERO_POINTS = auto()
    BLOCK_SCALES = auto()
    BLOCK_ZERO_POINTS = auto()
    BLOCK_INDICES = auto()
    LEVELS = auto()
    EXCESS_WEIGHTS = auto()
    EXCESS_WORDS = auto()
    EXCESS_STARTS = auto()
    WEIGHT_SUMS = auto()
    INTEGER_BIAS = auto()
    SCALE = auto()
    SCALE_FACTOR = auto()
    BIAS = auto()
    REQUANTIZATION = auto()
    RESCALING = auto()
    WIDE_RESCALING = auto()
    RESIDUAL = auto()
    ENTRIES = auto()
    PROGRAM = auto()


class Requantization(IntEnum):
    """The rows of the operand of this name."""

    _generate_next_value_ = _numbered_as("Requantization")
    MULTIPLIER = auto()
    ZERO_POINT = auto()
    LOW = auto()
    HIGH = auto()
    OWN_RATIO = auto()
    RESIDUAL_RATIO = auto()
    OFFSET = auto()
    SUM_LOW = auto()
    SUM_HIGH = auto()


class WideRow(IntEnum):
    """The rows of WIDE_RESCALING."""

    _generate_next_value_ = _numbered_as("WideRow")
    WIDE_BIAS = auto()
    WIDE_MULTIPLIER = auto()
    WIDE_SHIFT = auto()
    WIDE_ZERO_POINT = auto()


class Fold(IntEnum):
    """What the reduce kernel makes of an axis."""

    _generate_next_value_ = _numbered_as("Fold")
    FLOAT_SUM = auto()
    INT32_SUM = auto()
    LARGEST = auto()
    LEAST = auto()


class Elements(IntEnum):
    """The types that a program reads and writes."""

    _generate_next_value_ = _numbered_as("Elements")
    WORDS = auto()
    HALF_FLOATS = auto()
    BRAIN_FLOATS = auto()
    UINT16S = auto()
    INT16S = auto()
    UINT8S = auto()
    INT8S = auto()


class Opcode(IntEnum):
    """A program's instructions."""

    _generate_next_value_ = _numbered_as("Opcode")
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    MIN = auto()
    MAX = auto()
    NEG = auto()
    ABS = auto()
    SQRT = auto()
    ROUND = auto()
    EXP = auto()
    EXPM1 = auto()
    ERF = auto()
    TANH = auto()
    SIGMOID = auto()
    SIN = auto()
    COS = auto()
    LESS = auto()
    WHERE = auto()
    FMA = auto()
    TO_FLOAT16 = auto()
    TO_BFLOAT16 = auto()
    SATURATE = auto()
    ROUND_AWAY = auto()
    QUANTIZE = auto()
    SUB_MUL = auto()
    SUB_DIV = auto()
    MUL_MUL = auto()
    MUL_ADD = auto()
    ADD_MUL = auto()
    MAX_MIN = auto()
    SIGMOID_MUL = auto()
    TO_INTS = auto()
    TO_FLOATS = auto()
    INT_ADD = auto()
    INT_SUB = auto()
    INT_MUL = auto()
    INT_DIV = auto()
    MUL_HIGH = auto()
    INT_MIN_OF = auto()
    INT_MAX_OF = auto()
    LIFT = auto()
    HIGH_PRODUCT = auto()
    ROUNDING_SHIFT = auto()


class Settings(NamedTuple):
    """The product kernel's, but for the window's."""

    method: Method
    groups: int = 1
    filters: int = 0
    channels_last: bool = False
    signed_input: bool = False
    signed_weights: bool = False
    stacked: bool = False
    paired: bool = False
    bits: int = 0
    whole_words: bool = False
    high_first: bool = False
    scale_storage: Storage = Storage.AS_FLOAT32
    zero_point_storage: Storage = Storage.AS_FLOAT32
    weight_storage: Storage = Storage.AS_FLOAT32
    rounded_block: int = 0
    result_size: int = 4
    signed_residual: bool = False
    residual_first: bool = False

    def encoded(self, window: Window | None = None, sizes: Ints = ()) -> tuple[Array, Ints]:
        """The structure for a window over an input of these spatial sizes, and the output's."""
        fields: dict[str, Ints] = {name: (value,) for name, value in self._asdict().items()}
        ones = (1,) * (MAX_SPATIAL_AXES - (window.rank if window else 0))
        zeros, outputs = (0,) * len(ones), tuple[int, ...]()
        if window is None:
            fields |= {"kernel": ones, "strides": ones, "dilations": ones}
            fields |= {"pads": zeros, "outputs": zeros}
        else:
            extents = window.extents(sizes)
            outputs = tuple(extent.outputs for extent in extents)
            fields |= {
                "kernel": window.kernel + ones,
                "strides": window.strides + ones,
                "dilations": window.dilations + ones,
                "pads": tuple(extent.before for extent in extents) + zeros,
                "outputs": outputs + ones,
            }
        return np.array([n for name in NAMES["Settings"] for n in fields[name]], INT64), outputs


class Traits(NamedTuple):
    """What an instruction set says of itself."""

    lanes: int
    rows: int
    panel: int
    dot_saturates: int

    @classmethod
    def of(cls, library: Library) -> "Traits":
        numbers = np.empty(len(NAMES["Traits"]), INT64)
        library("describe")(numbers)
        return cls(**dict(zip(NAMES["Traits"], numbers.tolist(), strict=True)))
