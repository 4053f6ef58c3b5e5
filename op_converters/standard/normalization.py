"""Operators that bring a tensor to a standard mean and spread."""

from quantir.op_converters.registry import Node, Results, converter
from quantir.op_converters.shared.precision import widen
from quantir.op_converters.shared.statistics import affine, lp_norm, moments, normalized
from quantir.op_converters.shared.windows import spatial_axes
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, UnsupportedError, check_choice
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank
from quantir.runtime.ir.types import MAX_RANK, Ints, equal_dim, normalize_axis
from quantir.runtime.primitives import Reduction


def _axes_from(x: Value, axis: int) -> Ints:
    """Counted from the end, which needs no rank where `axis` is."""
    first = axis if axis < 0 and x.shape is None else normalize_axis(axis, x.rank) - x.rank
    return tuple(range(max(first, -MAX_RANK - 1), 0))


def _stashed(b: Builder, x: Value, stash_type: int) -> Value:
    """Statistics are never taken in less than float32, nor in less than the input's type."""
    return b.cast(x, FLOAT64) if dtypes.from_onnx(stash_type) == FLOAT64 else widen(b, x)


def _along_channels(b: Builder, parameter: Value, x: Value) -> Value:
    check_rank(parameter, 1, parameter.label)
    if x.rank > 1:
        equal_dim(parameter.dim(0), x.dim(1), f"the sizes of {parameter.label} and of the channels")
    return b.unsqueeze(b.cast(parameter, x.dtype), range(1, x.rank - 1))


# Version 1 is ONNX Runtime's own, which its optimizer writes below opset 17.
@converter("LayerNormalization", versions=(1, 17))
def layer_normalization(
    b: Builder, x: Value, scale: Value, bias: Value | None = None, /, *, node: Node,
    axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1,
) -> Results:  # fmt: skip
    axes, wide = _axes_from(x, axis), _stashed(b, x, stash_type)
    y = b.cast(affine(b, normalized(b, wide, axes, epsilon, True), scale, bias), x.dtype)
    if not (node.wants(1) or node.wants(2)):
        return [y]
    mean, variance = moments(b, wide, axes, keepdims=True)
    inverse = b.div(1, b.emit(p.SQRT, b.add(variance, epsilon)))
    return [y, *(b.cast(value, dtypes.from_onnx(stash_type)) for value in (mean, inverse))]


@converter("RMSNormalization", versions=(23,))
def rms_normalization(
    b: Builder, x: Value, scale: Value, /, *, axis: int = -1, epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:  # fmt: skip
    y = normalized(b, _stashed(b, x, stash_type), _axes_from(x, axis), epsilon, False)
    return b.cast(affine(b, y, scale, None), scale.dtype)


@converter("InstanceNormalization", versions=(6, 22))
def instance_normalization(
    b: Builder, x: Value, scale: Value, bias: Value, /, *, epsilon: float = 1e-5
) -> Value:
    y = normalized(b, widen(b, x), spatial_axes(x), epsilon, True)
    return b.cast(affine(b, y, *(_along_channels(b, v, y) for v in (scale, bias))), x.dtype)


@converter("GroupNormalization", versions=(18, 21))
def group_normalization(
    b: Builder, x: Value, scale: Value, bias: Value, /, *, node: Node, num_groups: int,
    epsilon: float = 1e-5, stash_type: int = 1,
) -> Value:  # fmt: skip
    if num_groups < 1:
        raise ModelError(f"num_groups={num_groups} must be positive")
    shape = b.sizes([b.dim(x, 0), num_groups, b.div(b.dim(x, 1), num_groups), b.shape(x, 2)])
    groups = b.reshape(_stashed(b, x, stash_type), shape)
    y = normalized(b, groups, spatial_axes(groups), epsilon, True)
    if node.version >= 21:  # before, the scale and bias were per group
        y = b.reshape(y, b.shape(x))
    y = affine(b, y, *(_along_channels(b, v, y) for v in (scale, bias)))
    return b.cast(b.reshape(y, b.shape(x)), x.dtype)


@converter("BatchNormalization", versions=(7, 9, 14, 15))
def batch_normalization(
    b: Builder, x: Value, scale: Value, bias: Value, mean: Value, variance: Value, /, *,
    node: Node, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1,
    training_mode: int = 0,
) -> Results:  # fmt: skip
    if node.version < 14 and any(node.outputs[1:]):
        raise UnsupportedError("the training outputs are not supported before opset 14")
    wide = widen(b, x)
    running = []
    if training_mode:
        batch = moments(b, wide, (0, *range(2, x.rank)), keepdims=False)
        for old, new in zip((mean, variance), batch, strict=True):
            kept = b.mul(widen(b, old), momentum)
            total = b.add(kept, b.cast(b.mul(new, 1 - momentum), kept.dtype))
            running.append(b.cast(total, old.dtype))
        mean, variance = batch
    scale, bias, mean, variance = (
        _along_channels(b, v, wide) if spatial else b.cast(v, wide.dtype)
        for v in (scale, bias, mean, variance)
    )
    factor = b.div(scale, b.emit(p.SQRT, b.add(variance, epsilon)))
    return [b.cast(affine(b, wide, factor, b.sub(bias, b.mul(mean, factor))), x.dtype), *running]


@converter("MeanVarianceNormalization", versions=(9, 13, 29))
def mean_variance_normalization(
    b: Builder, x: Value, /, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    wide = widen(b, x)
    mean, variance = moments(b, wide, axes or tuple(range(x.rank)), keepdims=True)
    return b.cast(b.div(b.sub(wide, mean), b.add(b.emit(p.SQRT, variance), epsilon)), x.dtype)


@converter("LpNormalization", versions=(1, 22))
def lp_normalization(b: Builder, x: Value, /, *, axis: int = -1, p: int = 2) -> Value:
    check_choice("p", p, (1, 2))
    wide = widen(b, x)
    norm = lp_norm(
        b, wide, p, lambda powers: b.reduce(powers, Reduction.SUM, [axis], keepdims=True)
    )
    return b.cast(b.div(wide, b.where(b.less(0, norm), norm, 1)), x.dtype)  # zeros stay zeros


@converter("LRN", versions=(1, 13))
def local_response_normalization(
    b: Builder, x: Value, /, *, size: int, alpha: float = 1e-4, beta: float = 0.75,
    bias: float = 1.0,
) -> Value:  # fmt: skip
    wide = widen(b, x)
    flat = (0,) * len(spatial_axes(x))
    ones = (1,) * (len(flat) + 1)
    window = p.Window((size, *ones[1:]), ones, ones, ((size - 1) // 2, *flat, size // 2, *flat))
    squares = b.unsqueeze(b.mul(wide, wide), [1])  # so that the window slides over the channels
    mean = b.squeeze(b.emit(p.AVERAGE_POOL, squares, window=window, count_pads=True), [1])
    return b.cast(b.div(wide, b.binary(p.POW, b.add(b.mul(mean, alpha), bias), beta)), x.dtype)
