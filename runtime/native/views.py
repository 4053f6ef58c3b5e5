"""Where a tensor will lie, without its data: what steps are bound to."""

import math
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import NamedTuple, Self

import numpy as np

from quantir.runtime.ir.dtypes import Array, DType
from quantir.runtime.ir.types import Ints


class UnsuitedError(Exception):
    """No kernel takes operands of these shapes and strides, so numpy must."""


class Layout(NamedTuple):
    """All that a step may know of an operand that is not constant."""

    shape: Ints
    strides: Ints
    """0 along an axis of size 1, so that equal layouts compare equal."""
    is_donated: bool = False
    """Whether the step may write into it."""


@lru_cache(maxsize=4096)
def layout(shape: Ints, strides: Ints, is_donated: bool = False) -> Layout:
    steps = (stride * (size != 1) for size, stride in zip(shape, strides, strict=True))
    return Layout(shape, tuple(steps), is_donated)


def dense_strides(shape: Sequence[int], itemsize: int) -> Ints:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))


def undoing(order: Sequence[int]) -> Ints:
    return tuple(map(order.index, range(len(order))))


class View(NamedTuple):
    """Like an array of numpy's, but in a numbered buffer that has no address yet."""

    buffer: int | Array
    """Or a constant."""
    offset: int
    """In bytes, from the buffer's first element."""
    dtype: DType
    shape: Ints
    strides: Ints

    @classmethod
    def of(cls, x: Array) -> Self:
        return cls(x, 0, x.dtype, x.shape, x.strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        dense = dense_strides(self.shape, self.dtype.itemsize)
        return layout(self.shape, self.strides) == layout(self.shape, dense)

    @property
    def order(self) -> Ints:
        """Its axes from the outermost in memory. Those of a broadcast are in their own order."""
        strides = layout(self.shape, self.strides).strides
        if self.is_contiguous or strides.count(0) > self.shape.count(1):
            return tuple(range(self.ndim))
        return tuple(sorted(range(self.ndim), key=lambda axis: -(abs(strides[axis]) or math.inf)))

    def laid_out(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "View":
        return View(self.buffer, self.offset + skip, self.dtype, tuple(shape), tuple(strides))

    def transpose(self, order: Sequence[int]) -> "View":
        return self.laid_out([self.shape[a] for a in order], [self.strides[a] for a in order])

    def move_axis(self, source: int, target: int) -> "View":
        order = list(range(self.ndim))
        order.insert(target % self.ndim, order.pop(source))
        return self.transpose(order)

    def cut(self, axis: int, part: slice) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        places = range(shape[axis])[part]
        shape[axis], strides[axis] = len(places), strides[axis] * (places.step if places[1:] else 1)
        return self.laid_out(shape, strides, places.start * self.strides[axis] if all(shape) else 0)

    def broadcast(self, shape: Ints) -> "View | None":
        extra = len(shape) - self.ndim
        if extra < 0 or any(
            n not in (1, m) for n, m in zip(self.shape, shape[extra:], strict=True)
        ):
            return None
        return self.laid_out(shape, (0,) * extra + layout(self.shape, self.strides).strides)

    def reshaped(self, shape: Ints) -> "View | None":
        """None if that takes a copy."""
        if math.prod(shape) != self.size:
            raise UnsuitedError
        if not self.size:
            return self.laid_out(shape, (0,) * len(shape))
        old = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] > 1]
        strides, left, stride = [], 1, 0  # `left` elements follow each other at `stride`
        for size in reversed(shape):
            while left % size:
                count, step = old.pop()
                if left > 1 and step != stride * left:
                    return None
                left, stride = left * count, stride if left > 1 else step
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.laid_out(shape, strides[::-1])

    def within(self, x: Array, *, writable: bool = False) -> Array:
        """The array, if its buffer is `x`."""
        if not self.offset and layout(self.shape, self.strides) == layout(x.shape, x.strides):
            return np.asarray(x) if x.dtype == self.dtype else x.view(self.dtype, np.ndarray)
        address, is_read_only = x.__array_interface__["data"]
        described = {
            "data": (address + self.offset, is_read_only or not writable),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=described, base=x)).view(self.dtype)


def stand_in(shape: Ints, dtype: DType) -> Array:
    """An array of that shape without memory, to ask numpy what shape would follow from it."""
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), 0, (0,) * len(shape))
