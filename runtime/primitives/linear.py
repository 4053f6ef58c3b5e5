"""Matrix products and convolutions."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import as_strided

from quantir.runtime.errors import ModelError
from quantir.runtime.ir.dtypes import FLOAT_TYPES, Array, DType, widened
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.primitive import (
    Accuracy,
    Primitive,
    Trait,
    check_dtype,
    check_rank,
    common_dtype,
)
from quantir.runtime.ir.types import Shape, TensorType, broadcast_shapes, conflict, equal_dim
from quantir.runtime.ir.writer import Writer, as_node
from quantir.runtime.limits import reserve
from quantir.runtime.primitives.images.channels_last import image_primitive
from quantir.runtime.primitives.images.window import Window, channels_first, channels_last

_PATCH_BYTES = 8 << 20  # unfolded patches are made this much at a time, to stay in the cache


def matmul_shape(a: Value, b: Value) -> Shape | None:
    if a.shape is None or b.shape is None:
        return None
    if not a.shape or not b.shape:
        raise ModelError("a matrix product's operands cannot be scalars")
    equal_dim(a.shape[-1], b.shape[-min(b.rank, 2)], f"the inner sizes of {a.type} and {b.type}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2]) or ()
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))


def unshared(first: Array, *others: Array) -> list[Array]:
    """numpy sums in another order if it sees `a @ a.T`, so last bits would depend on addresses."""
    arrays = [first]
    for x in others:
        arrays.append(x.copy("K") if any(np.may_share_memory(x, y) for y in arrays) else x)
    return arrays


def multiply_matrices(a: Array, b: Array) -> Array:
    """`a @ b`, as a single BLAS call where a stack of matrices meets one matrix."""
    a, b = unshared(a, b)
    if a.ndim > 2 and b.ndim == 2:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return np.asarray(rows @ b).reshape(*a.shape[:-1], b.shape[1])
    return np.asarray(a @ b)


def _depth(op: Op) -> int:
    x, w = op["x"], op["w"]
    return x.size(-1) if isinstance(x.dim(-1), int) else w.size(-min(w.rank, 2))


MATMUL = Primitive(
    "matmul",
    lambda x, w: TensorType(common_dtype(x, w), matmul_shape(x, w)),
    lambda x, w: multiply_matrices(widened(x), widened(w)).astype(x.dtype, copy=False),
    export=as_node("MatMul"),
    traits=Trait.PRODUCT | Trait.WIDENS,
    terms=_depth,
    accuracy=Accuracy.SUM,
    meaning="`x @ w`, as in numpy.",
)


def conv_shape(x: Value, w: Value, bias: Value | None, window: Window, group: int) -> Shape:
    """`x` is [batch, channels, ...] and `w` is [filters, channels / group, ...]."""
    spatial = window.output_dims(x)
    check_rank(w, window.rank + 2, "the weight")
    filters, depth = w.dim(0), w.dim(1)
    if group < 1 or (isinstance(filters, int) and filters % group):
        raise ModelError(f"group={group} does not divide {filters} filters")
    if isinstance(depth, int) and conflict(x.dim(1), depth * group):
        raise ModelError(f"weight {w.type} with group={group} does not fit input {x.type}")
    for axis, size in enumerate(window.kernel):
        equal_dim(w.dim(axis + 2), size, "the kernel shape and the weight's shape")
    if bias is not None:
        check_rank(bias, 1, "the bias")
        equal_dim(bias.dim(0), filters, "the sizes of the bias and of the filters")
    return (x.dim(0), filters, *spatial)


def filter_matrices(w: Array, group: int) -> Array:
    """Convolution weights as [group, taps * channels, filters], the order that patches have."""
    grouped = channels_last(w).reshape(group, w.shape[0] // group, math.prod(w.shape[1:]))
    return grouped.transpose(0, 2, 1)


def convolve(
    padded: Array,
    window: Window,
    shape: tuple[int, ...],
    dtype: DType,
    group: int,
    multiply: Callable[[Array], Array],
) -> Array:
    """Unfold a padded channels-last image into patches and `multiply` them by the filters.

    `multiply` maps [group, pixels, taps * channels] to [group, pixels, filters]. `shape` and
    `dtype` are those of the channels-last result.
    """
    result = np.empty(shape, dtype)
    if result.size == 0:
        return result
    batch_step, *steps, channel_step = padded.strides
    depth = padded.shape[-1] // group
    patches = as_strided(
        padded,
        (group, *shape[:-1], *window.kernel, depth),
        (
            channel_step * depth,
            batch_step,
            *(
                s * step if n > 1 else 0
                for s, step, n in zip(window.strides, steps, shape[1:], strict=False)
            ),
            *(
                d * step if k > 1 else 0
                for d, step, k in zip(window.dilations, steps, window.kernel, strict=True)
            ),
            channel_step,
        ),
        writeable=False,
    )
    length = math.prod(window.kernel) * depth
    reserve(patches.shape[:1] + patches.shape[3:], padded.dtype)
    rows = max(1, _PATCH_BYTES // max(1, patches[:, 0, 0].nbytes))
    images = max(1, rows // shape[1])
    for image in range(0, shape[0], images):
        for row in range(0, shape[1], rows):
            part = (slice(image, image + images), slice(row, row + rows))
            target = result[part]
            pixels = math.prod(target.shape[:-1])
            products = multiply(patches[(slice(None), *part)].reshape(group, pixels, length))
            target[...] = products.transpose(1, 0, 2).reshape(target.shape)
    return result


def convolve_depthwise(padded: Array, window: Window, shape: tuple[int, ...], w: Array) -> Array:
    """One filter per channel is no work for BLAS: add up the kernel positions instead."""
    result = np.zeros(shape, padded.dtype)
    product = np.empty_like(result)
    weights = np.ascontiguousarray(w.reshape(shape[-1], math.prod(window.kernel)).T)
    for tap, weight in zip(window.taps(padded, shape[1:-1]), weights, strict=True):
        result += np.multiply(tap, weight, out=product)
    return result


def conv_result_shape(x: Array, filters: int, window: Window) -> tuple[int, ...]:
    """The channels-last shape of a convolution of a channels-first `x`."""
    return (x.shape[0], *(extent.outputs for extent in window.extents(x.shape[2:])), filters)


def _conv_type(
    x: Value, w: Value, bias: Value | None = None, *, window: Window, group: int
) -> TensorType:
    check_dtype(x, FLOAT_TYPES, "the input")
    return TensorType(common_dtype(x, w, bias), conv_shape(x, w, bias, window, group))


def _conv(x: Array, w: Array, bias: Array | None = None, *, window: Window, group: int) -> Array:
    w = widened(w)
    shape = conv_result_shape(x, len(w), window)
    padded = window.pad(channels_last(x), 0, w.dtype)
    if group == len(w) == x.shape[1]:
        result = convolve_depthwise(padded, window, shape, w)
    else:
        filters = filter_matrices(w, group)
        result = convolve(padded, window, shape, w.dtype, group, lambda patches: patches @ filters)
    if bias is not None:
        result += widened(bias)
    return channels_first(result.astype(x.dtype, copy=False))


def _export_conv(w: Writer, *operands: Value, window: Window, group: int) -> Value:
    return w.node("Conv", *operands, group=group, **window.onnx_attributes())


CONV = image_primitive(
    "conv",
    _conv_type,
    _conv,
    export=_export_conv,
    traits=Trait.PRODUCT | Trait.COSTLY | Trait.WIDENS,
    terms=lambda op: math.prod(map(op["w"].size, range(1, op["w"].rank))),
    accuracy=Accuracy.SUM,
    meaning="ONNX's Conv: the cross-correlation of `x`, which is [batch, channels, ...] and"
    " padded with zeros, with `w`, which is [filters, channels / group, ...], plus a"
    " `bias` for each filter.",
)
