"""Pack and Unpack: codes of any width or radix, as a stream of bits with the lowest first."""

from typing import NamedTuple

import numpy as np

from quantir.op_converters.registry import converter
from quantir.op_converters.shared.axes import zero_padded
from quantir.op_converters.shared.checks import checked
from quantir.op_converters.shared.unpacking import CODE_TYPES, unpack_codes
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import INT32, INT64, UINT8, UINT32
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype
from quantir.runtime.ir.types import normalize_axis


class _Grouping(NamedTuple):
    """`size` codes below `radix` are stored as the digits of one number."""

    radix: int
    size: int

    @staticmethod
    def of(bits: int | None, radix: int | None, group_size: int | None) -> "_Grouping":
        if bits is not None and radix is None and group_size is None:
            if not 1 <= bits <= 8:
                raise ModelError(f"bits={bits} is outside [1, 8]")
            return _Grouping(2**bits, 1)
        if bits is not None or radix is None or group_size is None:
            raise ModelError("give either bits, or both radix and group_size")
        if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63):
            raise ModelError(f"radix={radix} with group_size={group_size} is out of range")
        return _Grouping(radix, group_size)

    @property
    def numbers(self) -> int:
        return int(self.radix**self.size)

    @property
    def bits(self) -> int:
        return (self.numbers - 1).bit_length()


def _ceil_div(b: Builder, count: Value, size: int) -> Value:
    return b.div(b.add(count, size - 1), size)


def _numbers(b: Builder, digits: Value, radix: int, size: int) -> Value:
    """Join every `size` digits along the last axis, lowest first. Zeros fill up the last number."""
    length = b.dim(digits, -1)
    count = _ceil_div(b, length, size)
    pads = b.sizes([*[0] * (2 * digits.rank - 1), b.sub(b.mul(count, size), length)])
    groups = b.reshape(zero_padded(b, digits, pads), [b.shape(digits, 0, -1), count, size])
    dtype = INT32 if radix**size < 2**31 else INT64
    places = b.constant([radix**place for place in range(size)], dtype)
    return b.reduce(b.mul(b.cast(groups, dtype), places), p.Reduction.SUM, [-1])


def _digits(b: Builder, numbers: Value, radix: int, size: int) -> Value:
    """The reverse of `_numbers`, as uint8."""
    if size == 1:
        return b.cast(numbers, UINT8)
    column = b.unsqueeze(numbers, [-1])
    if radix == 2 and numbers.dtype.kind == "u":  # the same, and far quicker than dividing
        shifted = b.emit(p.SHIFT_RIGHT, column, b.constant(np.arange(size), numbers.dtype))
        digits = b.binary(p.AND, shifted, 1)
    else:
        places = b.constant([radix**place for place in range(size)], numbers.dtype)
        digits = b.binary(p.MOD, b.div(column, places), radix)
    length = b.mul(b.dim(numbers, -1), size)
    return b.reshape(b.cast(digits, UINT8), [b.shape(numbers, 0, -1), length])


def _require_below(b: Builder, x: Value, limit: int, what: str) -> Value:
    return checked(b, x, b.less(x, limit), f"{what} must be below {limit}")


@converter("Pack", versions=(29,))
def pack(
    b: Builder, x: Value, /, *, axis: int = -1, bits: int | None = None,
    group_size: int | None = None, output_type: int = 2, radix: int | None = None,
) -> Value:  # fmt: skip
    check_dtype(x, [UINT8], "the input")
    grouping, storage = _Grouping.of(bits, radix, group_size), dtypes.from_onnx(output_type)
    if storage not in (UINT8, UINT32):
        raise ModelError(f"output_type is {storage}; expected uint8 or uint32")
    codes = b.move_axis(x, normalize_axis(axis, x.rank), -1)
    if grouping.radix < 256:
        codes = _require_below(b, codes, grouping.radix, "a code")
    stream = _digits(b, _numbers(b, codes, *grouping), 2, grouping.bits)
    words = _numbers(b, stream, 2, 8 * storage.itemsize)
    return b.move_axis(b.cast(words, storage), -1, axis)


@converter("Unpack", versions=(29,))
def unpack(
    b: Builder, x: Value, count: Value, /, *, axis: int = -1, bits: int | None = None,
    group_size: int | None = None, radix: int | None = None,
) -> Value:  # fmt: skip
    check_dtype(x, (UINT8, UINT32), "the input")
    check_dtype(count, [INT64], "the count")
    grouping, word_bits = _Grouping.of(bits, radix, group_size), 8 * x.dtype.itemsize
    words, count = b.move_axis(x, normalize_axis(axis, x.rank), -1), b.scalar(count, "the count")
    used_bits = b.mul(_ceil_div(b, count, grouping.size), grouping.bits)
    words = _require_length(b, words, count, _ceil_div(b, used_bits, word_bits))
    if x.dtype == UINT8 and bits in CODE_TYPES and (known := count.ints()):
        codes = b.cast(unpack_codes(b, words, grouping.bits, known[0]), UINT8)
    else:
        stream = b.slice(_digits(b, words, 2, word_bits), -1, 0, used_bits)
        numbers = _numbers(b, stream, 2, grouping.bits)
        if grouping.numbers < 2**grouping.bits:
            numbers = _require_below(b, numbers, grouping.numbers, "a packed group")
        codes = b.slice(_digits(b, numbers, *grouping), -1, 0, count)
    return b.move_axis(codes, -1, axis)


def _require_length(b: Builder, words: Value, count: Value, length: Value) -> Value:
    """The stored words, if they are as many as `count` codes take."""
    plausible = b.equal(b.clamp(count, 0, 2**56), count)  # beyond that, `length` has overflowed
    fits = b.emit(p.AND, plausible, b.equal(b.dim(words, -1), length))
    message = "the count does not fit the number of packed words"
    if fits.scalar() == 0:
        raise ModelError(f"{message}: {count.constant} codes in {words.dim(-1)} words")
    return checked(b, words, fits, message)
