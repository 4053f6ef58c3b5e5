"""The compiled extension, if there is one: its kernels, and arrays for them to fill."""

import math
from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import numpy as np

from quantir.runtime.ir.dtypes import Array, DType
from quantir.runtime.ir.types import Ints

try:
    from quantir.runtime.native._kernels import allocate, bind, instruction_sets, interface
    from quantir.runtime.native._kernels import encode as encode
    from quantir.runtime.native._kernels import replay as replay
except ImportError:  # installed without a compiler
    INSTRUCTION_SETS: list[str] = []
    LISTS: dict[str, str] = {}
    CONSTANTS: dict[str, int] = {}
    encode = replay = None  # type: ignore[assignment]
else:
    INSTRUCTION_SETS = instruction_sets()
    """Those that this processor runs, the fastest first."""
    LISTS, CONSTANTS = interface()
    """Those of c/interface.h."""

Kernel: TypeAlias = Callable[..., bool]
"""Takes buffers and Nones, as its C source describes. False means that numpy should do the work."""
Library: TypeAlias = Callable[[str], Kernel]
"""Gives a kernel by name."""

_REUSED_BYTES = 32 << 10  # malloc recycles smaller arrays well enough


def open_library(instruction_set: str, threads: int) -> Library:
    return cache(lambda name: bind(instruction_set, name, threads))


def empty(shape: Ints, dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    return (
        np.empty(shape, dtype) if size < _REUSED_BYTES else np.ndarray(shape, dtype, allocate(size))
    )


def arena(size: int) -> object:
    """A buffer that begins at a line of the cache."""
    return allocate(size)


def owner(x: Array) -> Array:
    """The array that `x` is a view of, or else `x`."""
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x
