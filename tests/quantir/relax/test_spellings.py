"""Each spelling, at the values and sizes where TVM's own operators differ from the IR's."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

from quantir import ir
from quantir.ir import primitives as p
from tests.support.relax import SWEEP, assert_like_quantir

f32, i64 = np.float32, np.int64
SPECIAL = f32([np.nan, np.inf, -np.inf, 0, -0.0, 1e-30, -1e-6, 0.5, -1.5, 2.5, -7, 100, 1e30])
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype(each) for each in (f32, np.float64, np.float16, ml_dtypes.bfloat16)]
NARROW = [
    np.dtype(getattr(ml_dtypes, name))
    for name in (
        "int4", "uint4", "float8_e4m3fn", "float4_e2m1fn", "int2", "uint2", "float8_e5m2",
        "float8_e4m3fnuz", "float8_e5m2fnuz",
    )
]  # fmt: skip
QUICK = {
    "float_arithmetic-float32-fused", "functions-float32-fused", "casts-float32-fused",
    "narrow_types-int4-fused", "codes-float32-fused", "products_of_codes-int8-fused",
    "long_sums-open",
}  # fmt: skip
"""For every run. Fusion is what upsets arithmetic, and open sizes the rest."""
PROBES = []


class Probe(ir.Builder):
    """One graph with many results, so that TVM starts only once."""

    def __init__(self, open_sizes):
        super().__init__()
        self.open_sizes, self.arrays, self.rng = open_sizes, {}, np.random.default_rng(0)

    def feed(self, array, dtype=None, fixed=False):
        with np.errstate(over="ignore"):
            self.arrays[name := f"x{len(self.arrays)}"] = array = np.asarray(array).astype(
                dtype or np.asarray(array).dtype
            )
        is_open = self.open_sizes and not fixed
        return self.input(name, array.dtype, [None] * array.ndim if is_open else array.shape)

    def numbers(self, *shape, dtype=f32):
        """Whole numbers, whose sums are exact in any order."""
        return self.feed(self.rng.integers(-4, 5, shape), dtype)


def probe(*dtypes, rtol=0.0):
    def register(function):
        forms = [(False, True), (True, False)] + ([] if dtypes else [(False, False), (True, True)])
        for dtype, (open_sizes, fused) in product(dtypes or [None], forms):
            words = function.__name__, dtype and np.dtype(dtype).name
            name = "-".join(filter(None, [*words, "open" * open_sizes, "fused" * fused]))
            case = function, dtype and np.dtype(dtype), open_sizes, fused, rtol
            PROBES.append(pytest.param(*case, marks=[] if name in QUICK else [SWEEP], id=name))
        return function

    return register


def extremes(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([low, high, high - 1, 1, 2, 7, *((-1, -2, -7) if low else ())], dtype)


def window(kernel, strides=1, dilations=1, pads=0, **more):
    sizes = (np.broadcast_to(n, len(kernel)).tolist() for n in (strides, dilations))
    return p.Window(kernel, *sizes, np.broadcast_to(pads, 2 * len(kernel)).tolist(), **more)


@probe(*FLOATS)
def float_arithmetic(b, dtype):
    x, y = b.feed(SPECIAL[:, None], dtype), b.feed(SPECIAL, dtype)
    for primitive in (p.ADD, p.SUB, p.MUL, p.DIV, p.MOD, p.FMOD, p.MAX, p.MIN, p.EQUAL, p.LESS):
        yield from (b.emit(primitive, x, y), b.emit(primitive, y, y))
    for primitive, number in product((p.MUL, p.DIV, p.MAX, p.MIN), (0, 0.3, np.nan)):
        yield from (b.binary(primitive, y, number), b.binary(primitive, number, y))
    yield from (b.emit(each, y) for each in (p.NEG, p.ABS, p.SIGN, p.FLOOR, p.CEIL, p.ROUND))


@probe(f32, np.float64, rtol=2e-6)  # the stated error of approximations, and a library's last bits
def functions(b, dtype):
    x = b.feed(SPECIAL[:-1], dtype)
    yield from (b.emit(each, x) for each in (p.SQRT, p.EXP, p.LOG, p.SIN, p.COS, p.ATAN, p.TANH))
    yield from (b.emit(each, x) for each in (p.ERF, p.SIGMOID, p.EXPM1, p.LOG1P, p.SINH, p.ASIN))
    yield from (b.binary(p.POW, x, exponent) for exponent in (0, 1.5, 2, 3, -1))
    yield b.emit(p.POW, b.feed(SPECIAL[:, None], dtype), b.feed(SPECIAL[:-2], dtype))
    rows = b.feed([[1, 2, -np.inf], [-np.inf] * 3, [np.nan, 1, 2], [0, -30, -1e30]], dtype)
    yield from (b.emit(p.SOFTMAX, rows, axis=1, log=log) for log in (False, True))


@probe(*INTEGERS)
def integer_arithmetic(b, dtype):
    divisors = extremes(dtype)[extremes(dtype) != 0]
    x, y = b.feed(extremes(dtype)[:, None]), b.feed(divisors)
    yield from (b.emit(each, x, y) for each in (p.ADD, p.SUB, p.MUL, p.DIV, p.MOD, p.FMOD, p.MAX))
    yield from (b.emit(each, x, y) for each in (p.MIN, p.LESS, p.AND, p.OR, p.XOR))
    yield from (b.emit(each, x, y) for each in (p.SHIFT_LEFT, p.SHIFT_RIGHT))
    for primitive, divisor in product((p.DIV, p.MOD), extremes(dtype)[[1, 4, -3, -1]]):
        yield b.emit(primitive, y, b.constant(divisor))
    yield from (b.emit(primitive, y) for primitive in (p.NEG, p.ABS, p.NOT))
    for primitive, end in product((p.ADD, p.SUB, p.MUL), map(b.constant, extremes(dtype)[:2])):
        yield from (b.emit(primitive, y, end), b.less(b.emit(primitive, end, y), 3))


@probe(*INTEGERS, *FLOATS, bool)
def casts(b, dtype):
    whole = b.feed([0, 1, -1, 127, 128, 255, 256, -129, 2**15, 2**24 + 1, 2**40 + 3], i64)
    real = b.feed([0, -0.0, 0.5, 0.999, 1.5, 2.5, 1.00390625, 126.7], f32)
    for x in (whole, real):
        yield from (b.cast(b.cast(x, dtype), np.dtype(back)) for back in (dtype, f32, bool))
    yield b.cast(b.feed(SPECIAL), np.dtype(bool) if dtype.kind in "iu" else dtype)
    if dtype.kind != "b":
        yield b.emit(p.BITCAST, b.cast(whole, dtype), dtype=np.dtype(f"u{dtype.itemsize}"))


@probe(*NARROW)
def narrow_types(b, dtype):
    halves = np.arange(0, 2**16, 32, dtype=np.uint16).view(np.float16).astype(f32)
    with np.errstate(invalid="ignore"):
        ties = np.concatenate([halves, *(np.nextafter(halves, end) for end in (np.inf, -np.inf))])
    x, one, zero = b.feed(ties), b.constant(1, f32), b.constant(0, dtype)
    yield from (b.dequantize(b.quantize(x, one, zero, saturate=s), one, zero) for s in (0, 1))
    yield b.cast(b.cast(b.feed(np.arange(-0.5, 1.5, 0.25), f32), dtype), x.dtype)
    yield b.cast(b.cast(b.feed(np.arange(-20, 20)), dtype), x.dtype)
    if ir.bit_width(dtype) < 8:
        packed = b.feed(np.arange(255, dtype=np.uint8).reshape(-1, 3))
        yield b.cast(b.emit(p.UNPACK, packed, dtype=dtype, count=3), x.dtype)


@probe(*FLOATS)
def codes(b, dtype):
    x = b.feed(np.concatenate([SPECIAL, np.arange(-8, 9) * 0.15]).reshape(5, 6), dtype)
    for shape, blocks in [((), ()), ((6,), ((-1, 1),)), ((2, 5), ((1, 4), (0, 1)))]:
        scale = b.constant(b.rng.choice([0.1, 0.3], shape), dtype)
        zero_point = b.feed(b.rng.integers(0, 9, shape), np.uint8, fixed=True)
        yield (y := b.quantize(x, scale, zero_point, blocks))
        yield b.dequantize(y, scale, zero_point, blocks)
    yield b.dequantize(b.feed(extremes(np.int32)), b.constant(1e-6, dtype), b.constant(-5, "i4"))


@probe()
def ties(b):
    """A reciprocal in the place of a stored divisor would move these codes."""
    for scale in f32(np.exp(b.rng.uniform(-9, 3, 3))):
        middles = f32((np.arange(-140, 140) + 0.5) * scale).view(np.int32)
        x = (middles + np.arange(-2, 3, dtype=np.int32)[:, None]).view(f32)
        assert (np.rint(x * (1 / scale)) != np.rint(x / scale)).any()
        yield b.quantize(b.feed(x), b.constant(scale), b.constant(3, np.int8))


@probe(np.uint8, np.int8)
def products_of_codes(b, dtype):
    """A fused multiply-add would move the ties. LLVM makes one only of a few elements."""
    zero, factor = b.constant(3, dtype), b.constant(0.1, f32)
    for count in (1, 4, 8):
        x = b.feed(np.arange(count) * 10 + 8, dtype)
        for y in (0, 2, 4):
            parameters = x, factor, zero, b.feed([y], dtype), b.like(1, factor), zero
            yield b.emit(p.QUANTIZED_MUL, *parameters, b.like(1, factor), zero)


@probe()
def slices(b):
    x, far = b.numbers(5, 3), np.iinfo(i64).max
    for bounds in [(1, -1, 1), (-9, far, 2), (far, -far, -1), (-9, -9, -1), (3, 1, 1), (0, 9, far)]:
        yield b.slice(x, 0, *bounds)
        start, end, step = (b.feed([n], i64, fixed=True) for n in bounds)
        yield b.emit(p.SLICE, x, start, end, b.constant([-2]), step)


@probe()
def pads(b):
    x, fill = b.numbers(3, 2, dtype=i64), b.constant(2**60 + 1)
    for mode in p.PadMode:
        yield b.emit(p.PAD, x, b.constant([5, 0, 1, 0]), fill, mode=mode)
        yield b.emit(p.PAD, x, b.feed([-1, 2, 3, -1], fixed=True), fill, mode=mode)
    yield b.emit(p.PAD, b.numbers(0, dtype=i64), b.constant([1, 2]), fill, mode=p.PadMode.CONSTANT)


@probe()
def shapes(b):
    x, row, column = b.numbers(2, 3, 4), b.numbers(1, 4), b.numbers(3, 1)
    yield from (b.add(row, column), b.add(x, row), b.broadcast(column, b.shape(row)))
    yield b.reshape(x, [b.dim(x, 1), -1])
    yield b.reshape(x, b.feed([0, -1, 2], fixed=True), copy_zeros=True)
    yield b.reshape(b.numbers(0, 3), b.feed([3, 0], fixed=True))
    yield b.reshape(b.numbers(2, 0, 0), [0, 5, 0])
    yield b.gather(b.numbers(0, 3), b.emit(p.NONZERO, b.feed([0])), 0)
    yield b.constant(np.zeros((2, 0), f32))
    yield b.concat([row, b.numbers(0, 4), row], 0)
    yield b.div(b.sub(b.shape(x), 7), 2)
    yield b.cast(b.mul(b.shape(x), 2**31 - 1), np.dtype(np.int32))
    for bounds in (i64([2**40, 2**40 + 5, 2]), i64([3, -3, -2]), f32([1, 2, 0.25]), i64([3, 1, 1])):
        yield b.emit(p.RANGE, *map(b.feed, bounds))


@probe()
def indices(b):
    x, tuples = b.numbers(3, 4), b.feed([[-1, 0], [0, -4], [2, 0]], fixed=True)
    yield from (b.gather(x, b.feed([[-4, 3]], np.int32), 1), b.gather(x, -1, 0))
    yield b.emit(p.GATHER_ND, x, tuples, batch_dims=0)
    yield b.emit(p.GATHER_ND, x, b.feed([[-1], [0], [2]], fixed=True), batch_dims=1)
    for combine in (p.Combine.NONE, p.Combine.ADD, p.Combine.MUL):
        yield b.emit(p.SCATTER_ND, x, tuples, b.numbers(3), combine=combine)
    for array in (SPECIAL[:12].reshape(3, 4), np.zeros(3, f32), np.zeros((0, 2), f32)):
        yield b.emit(p.NONZERO, b.feed(array))
    for largest in (False, True):
        ties = b.feed(np.tile(SPECIAL, 2))
        yield from b.emit_many(p.TOP_K, ties, b.feed(i64(20)), axis=-1, largest=largest)


@probe(f32, np.float16, np.int32, np.uint8, i64)
def reductions(b, dtype):
    rows = [[1, 2, 3], [0, 0, 1], [7, 100, 100]]
    if dtype.kind == "f":
        rows += [[np.nan, 1, 2], [1, np.nan, 2], [-np.inf] * 3, [np.inf] * 3]
    x, empty = b.feed(rows, dtype), b.numbers(2, 0, dtype=dtype)
    for kind in p.Reduction:
        yield from (b.reduce(x, kind, [-1]), b.reduce(empty, kind, [1], keepdims=True))
    yield b.emit(p.ARG_EXTREME, x, axis=1, largest=True, last=True, keepdims=False)
    for y, flag in [(x, False), (x, True), (empty, False)]:
        flags = dict.fromkeys(("product", "exclusive", "reverse"), flag)
        yield b.emit(p.CUMULATE, y, b.constant(-1), **flags)
    yield b.matmul(empty, b.numbers(0, 3, dtype=dtype))


@probe()
def booleans_and_wraps(b):
    flags, none = (
        b.feed([[False, True], [False, False], [True, True]]),
        b.feed(np.ones((2, 0), "?")),
    )
    for kind in (p.Reduction.MAX, p.Reduction.MIN):
        yield from (b.reduce(flags, kind, [1]), b.reduce(none, kind, [1]))
    yield b.equal(b.less(b.dim(flags, 0), 4), b.less(b.dim(flags, 1), 4))
    n = b.feed([2**30, 2**31 - 1, 5], np.int32)
    yield from (b.div(b.mul(n, 4), 4), b.less(b.add(n, 4), n), b.binary(p.MAX, b.add(n, 4), n))
    yield b.slice(b.numbers(3, 5000), 0, -1, -(2**63) + 1, -1)


@probe(rtol=1e-6)
def long_sums(b):
    yield b.reduce(b.feed(np.full(10**6, 0.1, f32)), p.Reduction.MEAN)


@probe()
def products(b):
    yield b.matmul(b.numbers(2, 1, 3, 4), b.numbers(3, 4, 2))
    yield b.matmul(b.numbers(4), b.numbers(2, 4, 3))
    x, w = b.feed(np.full((2, 9), 65535), np.uint16), b.feed(np.full((9, 3), -32768), np.int16)
    zeros = b.feed([[1], [2]], x.dtype), b.feed([5, 32767, 0], w.dtype)
    yield b.emit(p.MATMUL_INTEGER, x, zeros[0], w, zeros[1], b.numbers(3, dtype=np.int32))
    for rank in (1, 2, 3):
        geometry = window((2,) * rank, 2, 2, [1] * rank + [0] * rank)
        x = b.feed(b.rng.integers(0, 256, (2, 4, *[5] * rank)), np.uint8)
        w = b.constant(b.rng.integers(-128, 128, (6, 2, *geometry.kernel)), np.int8)
        operands = x, b.constant(255, x.dtype), w, b.feed(np.arange(6), w.dtype)
        yield b.emit(p.CONV_INTEGER, *operands, b.numbers(6, dtype="i4"), window=geometry, group=2)


@probe()
def pools(b):
    image = np.resize(f32([1, -2, 3, 4, -np.inf, -np.inf, -np.inf, 0, 5, 7, np.nan]), (1, 2, 5, 6))
    for geometry in [
        window((2, 3), 1, (2, 1), (1, 0, 2, 1)),
        window((2, 2), 2, ceil_mode=True),
        window((1, 2), 3, pads=(0, 1, 1, 1), ceil_mode=True),
    ]:
        x = b.feed(image, fixed=geometry.ceil_mode)
        yield b.emit(p.MAX_POOL, x, window=geometry)
        yield b.emit(p.MAX_POOL, b.cast(b.less(x, 2), np.dtype(np.int8)), window=geometry)
        for count_pads in {False, not (geometry.ceil_mode and any(geometry.pads))}:
            yield b.emit(p.AVERAGE_POOL, x, window=geometry, count_pads=count_pads)


@pytest.mark.parametrize(("results", "dtype", "open_sizes", "fused", "rtol"), PROBES)
def test_tvm_gives_what_the_primitives_do(results, dtype, open_sizes, fused, rtol):
    b = Probe(open_sizes)
    outputs = list(results(b) if dtype is None else results(b, dtype))
    makers = {y: op.primitive for op in b.ops for y in op.outputs}
    graph = b.finish({f"{makers.get(y)} {n}": y for n, y in enumerate(outputs)})
    assert_like_quantir(graph, b.arrays, fused=fused, rtol=rtol)
