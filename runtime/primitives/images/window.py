"""The geometry of a window that slides over spatial axes, shared by convolution and pooling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from quantir.runtime.errors import ModelError
from quantir.runtime.ir.attributes import conform_fields
from quantir.runtime.ir.dtypes import Array, DType
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank
from quantir.runtime.ir.types import Ints, Shape
from quantir.runtime.limits import reserve


class AutoPad(Enum):
    NOTSET = "NOTSET"
    SAME_UPPER = "SAME_UPPER"
    SAME_LOWER = "SAME_LOWER"


class Extent(NamedTuple):
    """How a window covers one axis of a known size."""

    before: int
    after: int
    overhang: int
    """How far the last window reaches past the padding, which only `ceil_mode` allows."""
    outputs: int


@dataclass(frozen=True)
class Window:
    kernel: Ints
    strides: Ints
    dilations: Ints
    pads: Ints
    """Every axis's start, then every axis's end. Unused with `auto_pad`."""
    auto_pad: AutoPad = AutoPad.NOTSET
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        conform_fields(self)
        if not self.kernel:
            raise ModelError("a window needs at least one spatial axis")
        for name, count, least in (
            ("kernel", self.rank, 1),
            ("strides", self.rank, 1),
            ("dilations", self.rank, 1),
            ("pads", 2 * self.rank, 0),
        ):
            sizes = getattr(self, name)
            if len(sizes) != count or min(sizes) < least:
                raise ModelError(f"{name}={list(sizes)} must be {count} sizes of at least {least}")

    @property
    def rank(self) -> int:
        return len(self.kernel)

    def span(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def extent(self, axis: int, size: int) -> Extent:
        span, stride = self.span(axis), self.strides[axis]
        if self.auto_pad is not AutoPad.NOTSET:
            outputs = -(-size // stride)
            total = max((outputs - 1) * stride + span - size, 0)
            before = total // 2 if self.auto_pad is AutoPad.SAME_UPPER else total - total // 2
            return Extent(before, total - before, 0, outputs)
        before, after = self.pads[axis], self.pads[axis + self.rank]
        room = size + before + after - span
        outputs = (-(-room // stride) if self.ceil_mode else room // stride) + 1
        if self.ceil_mode and (outputs - 1) * stride >= size + before:
            outputs -= 1  # a window may not start in the padding at the end
        if outputs < 1 and (size or outputs < 0):
            raise ModelError(f"a window of {span} does not fit a padded axis of {room + span}")
        return Extent(before, after, max((outputs - 1) * stride - room, 0), outputs)

    def extents(self, sizes: Sequence[int]) -> list[Extent]:
        return [self.extent(axis, size) for axis, size in enumerate(sizes)]

    def within(self, sizes: Sequence[int]) -> "Window":
        """Without the taps past the image, along the axes that it has one position on.

        It meets the same elements, but not as much padding.
        """
        kernel, strides, extents = list(self.kernel), list(self.strides), self.extents(sizes)
        afters = [each.after + each.overhang for each in extents]
        for axis, (size, each) in enumerate(zip(sizes, extents, strict=True)):
            step = self.dilations[axis]
            if each.outputs == 1 and 0 < (taps := -(-(each.before + size) // step)) < kernel[axis]:
                kernel[axis], strides[axis], afters[axis] = taps, step, 0
        if tuple(kernel) == self.kernel:
            return self
        pads = (*(each.before for each in extents), *afters)
        return Window(tuple(kernel), tuple(strides), self.dilations, pads)

    def output_dims(self, x: Value) -> Shape:
        """The spatial sizes that sliding over a channels-first `x` gives."""
        check_rank(x, self.rank + 2, f"the input of a {self.rank}-D window")
        dims = (x.dim(axis + 2) for axis in range(self.rank))
        return tuple(
            self.extent(axis, dim).outputs if isinstance(dim, int) else None
            for axis, dim in enumerate(dims)
        )

    def pad(self, image: Array, fill: float, dtype: DType) -> Array:
        """A channels-last `image` as `dtype`, with its padding and overhang."""
        sizes = image.shape[1:-1]
        extents = self.extents(sizes)
        padded = [n + e.before + e.after + e.overhang for n, e in zip(sizes, extents, strict=True)]
        if tuple(padded) == sizes:
            return np.ascontiguousarray(image, dtype)
        shape = (image.shape[0], *padded, image.shape[-1])
        reserve(shape, dtype)
        result = np.full(shape, fill, dtype)
        inside = (slice(e.before, e.before + n) for n, e in zip(sizes, extents, strict=True))
        result[(slice(None), *inside)] = image
        return result

    def taps(self, padded: Array, outputs: Sequence[int]) -> Iterator[Array]:
        """For each kernel position in row-major order, the view of `padded` that it meets."""
        for position in np.ndindex(*self.kernel):
            steps = zip(position, self.dilations, self.strides, outputs, strict=True)
            yield padded[(slice(None), *(slice(k * d, k * d + n * s, s) for k, d, s, n in steps))]

    def onnx_attributes(self) -> dict[str, Any]:
        explicit = self.auto_pad is AutoPad.NOTSET
        ends = zip(self.pads[self.rank :], self.strides, strict=True)
        # Only from opset 22 does the standard drop a last window that starts in the padding.
        may_drop = any(after + stride > self.span(a) for a, (after, stride) in enumerate(ends))
        return {
            "kernel_shape": self.kernel,
            "strides": self.strides,
            "dilations": self.dilations if set(self.dilations) != {1} else None,
            "pads": self.pads if explicit else None,
            "auto_pad": None if explicit else self.auto_pad.value,
            "ceil_mode": 1 if self.ceil_mode and explicit else None,
            "since": 22 if self.ceil_mode and explicit and may_drop else 0,
        }

    def __str__(self) -> str:
        parts = ["x".join(map(str, self.kernel))]
        for name, default in (("strides", 1), ("dilations", 1), ("pads", 0)):
            if set(getattr(self, name)) != {default}:
                parts.append(f"{name} {','.join(map(str, getattr(self, name)))}")
        if self.auto_pad is not AutoPad.NOTSET:
            parts.append(self.auto_pad.value.lower())
        return f"<{' '.join(parts)}{' ceil' if self.ceil_mode else ''}>"


def channels_last(x: Array) -> Array:
    """A view. Convolutions and pools store their results so, and then this one is contiguous."""
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Array) -> Array:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
