"""Ways of regrouping and padding axes that several operator families share."""

from collections.abc import Callable

from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import END, Builder, Sizes
from quantir.runtime.ir.dtypes import INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import normalize_axis


def product_of_dims(b: Builder, x: Value, start: int, end: int) -> Value:
    """The number of elements in axes `start` to `end`, as an int64 scalar."""
    sizes = b.shape(x, start, end)
    return b.scalar(sizes, "a size") if sizes.shape == (1,) else b.reduce(sizes, p.Reduction.PROD)


def axes_or(b: Builder, axes: Value, default: Callable[[], Value]) -> Value | None:
    """An empty list of axes means the same as none. If only run time can tell, `default` does."""
    listed = b.sizes(axes)
    if isinstance(listed.dim(0), int):
        return listed if listed.dim(0) else None
    count = b.mul(b.cast(b.equal(b.dim(listed, 0), 0), INT64), END)
    return b.concat([listed, b.slice(default(), 0, 0, count)], 0)


def along_flattened(
    b: Builder, x: Value, axis: int, function: Callable[[Value, int], Value]
) -> Value:
    """Apply `function` to all axes from `axis` on as one, as the softmax family did before 13."""
    if axis == -1 or normalize_axis(axis, x.rank) == x.rank - 1:
        return function(x, -1)
    rows = b.reshape(x, [b.shape(x, 0, axis), product_of_dims(b, x, axis, x.rank)])
    return b.reshape(function(rows, -1), b.shape(x))


def zero_padded(b: Builder, x: Value, pads: Sizes) -> Value:
    return b.emit(p.PAD, x, b.sizes(pads), b.like(0, x), mode=p.PadMode.CONSTANT)
