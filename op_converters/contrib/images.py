"""Operators on images that ONNX has withdrawn, but that converted Core ML models still hold."""

from quantir.op_converters.registry import Floats, converter
from quantir.op_converters.shared.checks import at_most, checked
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT_TYPES
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype, check_rank
from quantir.runtime.ir.types import Ints


@converter("ImageScaler", versions=(1,))
def image_scaler(b: Builder, x: Value, /, *, bias: Floats = (), scale: float = 1.0) -> Value:
    check_dtype(x, FLOAT_TYPES, "the input")
    check_rank(x, 4, "the input")
    if not bias:
        return b.mul(x, scale)
    x = checked(b, x, b.equal(b.dim(x, 1), len(bias)), "bias must have an entry for each channel")
    return b.add(b.mul(x, scale), b.constant([[[each]] for each in bias], x.dtype))


@converter("Crop", versions=(1,))
def crop(b: Builder, x: Value, /, *, border: Ints, scale: Ints = ()) -> Value:
    """`scale` is the height and the width that are kept, in place of the far borders."""
    check_rank(x, 4, "the input")
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise ModelError(
            f"border={list(border)} must be 4 sizes, and scale={list(scale)} 2 or none"
        )
    left, top, right, bottom = border
    starts, sizes = b.sizes([top, left]), b.shape(x, 2, 4)
    ends = (
        b.sizes([top + scale[0], left + scale[1]])
        if scale
        else b.sub(sizes, b.sizes([bottom, right]))
    )
    fits = b.emit(p.AND, at_most(b, starts, ends), at_most(b, ends, sizes))
    x = checked(b, x, fits, "the crop does not fit the image")
    return b.emit(p.SLICE, x, starts, ends, b.sizes([2, 3]), b.sizes([1, 1]))
