"""Finds products with weights of 2, 4 or 8 bits, which the kernel decodes a panel at a time."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import (
    FLOAT16,
    FLOAT32,
    INT32,
    UINT4,
    UINT8,
    Array,
    DType,
    bit_width,
    integer_range,
    is_integer,
)
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import Match, NoMatchError, Pattern, constant, rule
from quantir.runtime.ir.types import Ints, element_count, static_shape
from quantir.runtime.native.calls import Calls
from quantir.runtime.native.interface import (
    ROUNDED_CHUNK,
    STORAGES,
    Method,
    Settings,
    Slot,
    Storage,
)
from quantir.runtime.native.rules.products import (
    CONTIGUOUS,
    FLOAT_VECTOR,
    Form,
    Product,
    Source,
    either_way_round,
    float_vector,
)
from quantir.runtime.native.views import View
from quantir.runtime.primitives.casting import convert, unpack

_MAX_DEPTH = 1 << 24
_TURNED_ROWS = 64  # at a time, so that both sides of a transposition stay in the cache


def _slow(reason: str) -> NoMatchError:
    return NoMatchError(f"each run dequantizes the weights: {reason}")


def _stored(name: str) -> Pattern:
    """A value, and what it is unpacked or widened from, if anything."""
    source = f"stored {name}"
    widened = p.CAST(source).where(
        lambda match: match[source].dtype in STORAGES and match[name].dtype == FLOAT32,
        "the cast does not widen",
    )
    return (p.UNPACK(source) | widened | source).named(name)


def _product(match: Match, method: Method, by_row: bool, block_indices: Source) -> Product:
    """With the codes, but still without their scales and zero points."""
    codes, data = match["codes"], match["stored codes"]
    bits, depth, filters = bit_width(codes.dtype), *map(match["w"].size, (0, 1))
    if bits not in (2, 4, 8) or data.dtype.itemsize != 1 or (bits < 8 and data is codes):
        raise _slow(f"no kernel reads {codes.type} in place")
    in_place = by_row and data.size(1) * 8 >= -(-depth * bits // 32) * 32
    settings = Settings(
        method,
        filters=filters,
        channels_last=True,
        signed_weights=is_integer(codes.dtype) and integer_range(codes.dtype)[0] < 0,
        bits=bits,
        whole_words=_has_whole_words(block_indices[0], 32 // bits),
    )
    arrange = partial(_rows_of_words, by_row, bits, (depth, filters))
    sources: dict[Slot, Source] = {
        Slot.INPUT: (match["x"], None),
        Slot.WEIGHTS: (data, CONTIGUOUS if in_place else Form(arrange)),
        Slot.BLOCK_INDICES: block_indices,
    }
    return Product(match.ops, settings, sources, in_place=in_place)


@lru_cache(maxsize=16)
def _has_whole_words(block_indices: Value, per_word: int) -> bool:
    if (blocks := block_indices.constant) is None:
        return False
    steps = np.diff(blocks)
    return bool(np.isin(steps[per_word - 1 :: per_word], (0, 1)).all()) and bool(
        np.count_nonzero(steps) == np.count_nonzero(steps[per_word - 1 :: per_word])
    )


def _suits(match: Match) -> bool:
    """Otherwise the weights are like any others."""
    values = {value for name, value in match.values.items() if name != "x"}
    if any(static_shape(value.shape) is None or 0 in value.dims for value in values):
        return False
    x, w = match["x"], match["w"]
    return x.dtype == FLOAT32 and bool(x.shape) and w.rank == 2 and w.size(0) <= _MAX_DEPTH


def _rows_of_words(by_row: bool, bits: int, shape: Ints, data: Array) -> Array:
    """A copy in the form that the kernel reads: a row of whole words for each filter."""
    (depth, filters), per_byte = shape, 8 // bits
    rows = np.zeros((filters, -(-depth * bits // 32) * 4), UINT8)
    if by_row:
        rows[:, : data.shape[1]] = data.view(UINT8)
        return rows
    for column in range(per_byte):
        merged = np.zeros((-(-depth // per_byte), data.shape[1]), UINT8)
        for row in range(per_byte):
            codes = data.view(UINT8)[row::per_byte] >> column * bits & (2**bits - 1)
            merged[: len(codes)] |= codes * 2 ** (row * bits)  # numpy's shifts are slower
        some = rows[column::per_byte, : len(merged)]
        for start in range(0, len(merged), _TURNED_ROWS):
            some[:, start : start + _TURNED_ROWS] = merged[
                start : start + _TURNED_ROWS, : len(some)
            ].T
    return rows


def _with_parameters(product: Product, match: Match, shape: Ints, turned: bool) -> Product:
    """`shape` is [filters, blocks]. If `turned`, the scale and zero point are its transpose."""

    def rows(name: str) -> tuple[Storage, Source]:
        value, stored = match[name], match[f"stored {name}"]
        unpacked = stored.dtype == UINT8 and not turned and value.shape == shape
        if unpacked and value.dtype == match["codes"].dtype and not product.settings.signed_weights:
            return Storage.AS_CODES, (stored, CONTIGUOUS)
        dtype = stored.dtype if stored.dtype in STORAGES else FLOAT16  # which holds any code
        as_stored = stored.dtype == dtype and not turned and stored.shape == shape
        arrange = partial(_rows, _unpacking(match, name), dtype, shape, turned)
        return STORAGES[dtype], (stored, Form(arrange, _as_bytes if as_stored else None))

    sources, changes = dict(product.sources), dict[str, Any]()
    changes["scale_storage"], sources[Slot.BLOCK_SCALES] = rows("scale")
    if element_count(match["zero point"].shape) == 1:
        one = partial(_one_float, _unpacking(match, "zero point"))
        sources[Slot.WEIGHT_ZERO_POINTS] = match["stored zero point"], Form(one)
    else:
        changes["zero_point_storage"], sources[Slot.BLOCK_ZERO_POINTS] = rows("zero point")
    return replace(product, settings=product.settings._replace(**changes), sources=sources)


def _unpacking(match: Match, name: str) -> Op | None:
    whole = match[name] is match[f"stored {name}"]
    return None if whole else match.uses.made_by(match[name], p.UNPACK)


def _one_float(unpacking: Op | None, array: Array) -> Array:
    return float_vector(unpack(array, **unpacking.attributes) if unpacking else array)


def _as_bytes(calls: Calls, x: View) -> View:
    x, length = calls.contiguous(x), x.shape[1] * x.dtype.itemsize
    return View(x.buffer, x.offset, UINT8, (x.shape[0], length), (length, 1))


def _rows(unpacking: Op | None, dtype: DType, shape: Ints, turned: bool, array: Array) -> Array:
    """The bytes of a parameter with a row for each filter. Most often they are the stored ones."""
    if unpacking:
        array = unpack(array, **unpacking.attributes)
    if array.dtype != dtype:
        array = convert(array, dtype=dtype)
    if turned or array.shape != shape:
        matrix = array.reshape(len(array) if array.ndim else 1, -1)
        array = np.broadcast_to(matrix.T if turned else matrix, shape)
    return np.ascontiguousarray(array).view(UINT8)


@lru_cache(maxsize=16)
def _even_blocks(depth: int, block: int) -> Source:
    return Value.of(np.arange(depth, dtype=INT32) // np.int32(block)), None


def _with_levels(product: Product, levels: Array) -> Product:
    sources = {**product.sources, Slot.LEVELS: (Value.of(levels), FLOAT_VECTOR)}
    return replace(product, sources=sources)


def _with_rounding(product: Product, match: Match, block: int) -> Product:
    """An input that is rounded to 8 bits is multiplied as integers, if blocks are whole chunks."""
    settings, rounding = product.settings, match.uses.made_by(match["x"], p.ROUND_BLOCKS)
    if rounding is None or settings.signed_weights or settings.method is not Method.LOW_BITS:
        return product
    size = rounding.attributes["block"]
    whole_chunks = all(n % ROUNDED_CHUNK == 0 for n in (match["w"].size(0), block, size))
    if not whole_chunks or settings.weight_storage is not Storage.AS_FLOAT32:
        return product
    return replace(
        product,
        ops=(rounding, *product.ops),
        settings=settings._replace(method=Method.LOW_BITS_ROUNDED, rounded_block=size),
        sources={**product.sources, Slot.INPUT: (rounding["x"], CONTIGUOUS)},
    )


_BLOCKWISE = p.DEQUANTIZE(_stored("codes"), _stored("scale"), _stored("zero point")).named("real")
_BLOCKWISE_PRODUCT = p.MATMUL(
    "x",
    either_way_round(
        _BLOCKWISE | p.CAST(_BLOCKWISE) | p.CAST(p.TRANSPOSE(_BLOCKWISE, perm=(1, 0)))
    ),
)


@rule(_BLOCKWISE_PRODUCT)
def _blockwise_product(match: Match) -> Product | None:
    """Dequantized codes whose blocks lie along the summed axis."""
    if not _suits(match):
        return None
    codes, real, blocks = match["codes"], match["real"], match.op("real").attributes["blocks"]
    by_row = sum(op.primitive is p.TRANSPOSE for op in match.ops) == 1
    if match["stored codes"].constant is None and not by_row:
        return None  # activations, most likely
    depth, filters = match["w"].size(0), match["w"].size(1)
    sizes = {axis % 2: size for axis, size in blocks}
    block = min(sizes.get(int(by_row), depth), depth)
    if block == 0 or sizes.get(int(not by_row), 1) != 1:
        raise _slow("their blocks span several columns")
    if real.dtype not in STORAGES:
        raise _slow(f"no kernel rounds them to {real.dtype}")
    method = Method.LOW_BITS if is_integer(codes.dtype) else Method.LOW_BITS_LEVELS
    product = _product(match, method, by_row, _even_blocks(depth, block))
    if method is Method.LOW_BITS_LEVELS:
        offsets = match["zero point"].constant
        if product.settings.bits != 4 or offsets is None or offsets.view(UINT8).any():
            raise _slow(f"no kernel reads {codes.type} with these zero points")
        product = _with_levels(product, np.arange(16, dtype=UINT8).view(codes.dtype))
    settings = product.settings._replace(weight_storage=STORAGES[real.dtype])
    turned = bool(blocks) and blocks[0][0] % 2 == int(by_row)
    shape = filters, -(-depth // block)
    product = _with_parameters(replace(product, settings=settings), match, shape, turned)
    return _with_rounding(product, match, block)


def _grouped(x: Pattern) -> Pattern:
    weights = p.SCALE_GROUPS(x, _stored("scale"), _stored("zero point"), "groups")
    return p.MATMUL("x", either_way_round(weights.named("real")))


def _grouped_product(match: Match, method: Method) -> Product:
    if match["w"] is match["real"]:
        raise _slow("their blocks span several columns")
    product = _product(match, method, True, (match["groups"], Form(_as_indices)))
    return _with_parameters(product, match, (match["w"].size(1), match["scale"].size(1)), False)


def _as_indices(groups: Array) -> Array:
    """The kernel leaves any that is out of range, or counts from the end, to numpy."""
    return np.asarray(groups.clip(-1, _MAX_DEPTH), INT32, order="C")


@rule(_grouped(_stored("codes")))
def _offset_product(match: Match) -> Product | None:
    """Codes with float zero points, or with their blocks in any order."""
    dtype = match["codes"].dtype
    if not (_suits(match) and is_integer(dtype) and integer_range(dtype)[0] == 0):
        return None
    return _grouped_product(match, Method.LOW_BITS_OFFSET)


_NIBBLES = p.GATHER(p.UNPACK("stored codes", dtype=UINT4).named("codes"), constant("order"), axis=1)


@rule(_grouped(p.GATHER(constant("levels"), p.CAST(_NIBBLES, dtype=INT32))))
def _product_of_levels(match: Match) -> Product | None:
    """Codes that pick one of 16 levels, with the high half of each byte first."""
    levels, order = (np.asarray(match[name].constant) for name in ("levels", "order"))
    if not _suits(match) or levels.shape != (16,) or match["zero point"].scalar() != 0:
        return None
    if not np.array_equal(order, np.arange(match["codes"].size(1)) ^ 1):
        return None
    product = _with_levels(_grouped_product(match, Method.LOW_BITS_LEVELS), levels)
    return replace(product, settings=product.settings._replace(high_first=True))


LOW_BIT_PRODUCTS = (_blockwise_product, _offset_product, _product_of_levels)
