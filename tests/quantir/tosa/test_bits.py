"""The text gives the results of `lower`: in IREE, and with `make test-compilers` in Arm's tools."""

import numpy as np
import pytest
from onnx import TensorProto

import quantir
from quantir import ir
from quantir.ir import primitives as p
from tests.support import digits, fuzz_corpus, tosa
from tests.support.integer_networks import KINDS, MORE_KINDS, IntegerNetwork
from tests.support.layers import HARD_LAYERS, Layer, codes
from tests.support.microcontroller import narrowed
from tests.support.models import Case, assert_close, assert_identical
from tests.support.odd_layers import odd_layers
from tests.support.quantized import Sampler
from tests.support.random_graphs import RandomNetwork
from tests.support.standard import normal, parse
from tests.support.wide_layers import WIDE_LAYERS

f32, i8, u8, i16, i32, i64 = np.float32, np.int8, np.uint8, np.int16, np.int32, np.int64
long = pytest.mark.compilers
pytestmark = pytest.mark.filterwarnings("error:in the file")


@pytest.fixture(params=["iree", pytest.param("arm", marks=long)])
def check(request, tmp_path):
    """Each case has a `model` and `inputs`. With io="int8" it is fed random codes instead."""

    def check(*cases, compare=assert_identical, **options):
        options, rng, runs = {"rounding": "single", **options}, np.random.default_rng(0), []
        for case in cases:
            inputs, shapes = case.inputs, {name: x.shape for name, x in case.inputs.items()}
            graph = quantir.lower(case.model, layout="nhwc", shapes=shapes, **options)
            if "io" in options:
                inputs = {x.name: random_codes(rng, x) for x in graph.inputs}
            expected = list(narrowed(quantir.load(graph).run(inputs)).values())
            text = quantir.export_tosa(case.model, shapes=shapes, **options)
            runs.append((text, inputs, expected, "io" in options and not graph.floats))
        if request.param == "arm":
            for text, inputs, expected, has_no_floats in runs:
                tosa.validate(text, "pro_int" if has_no_floats else "pro_int,pro_fp")
                compare(tosa.in_reference_model(text, inputs, expected, tmp_path), expected)
        else:
            functions = tosa.in_iree(*(text for text, *_ in runs))
            for function, (_, inputs, expected, _) in zip(functions, runs, strict=True):
                compare(function(inputs), expected)

    return check


def random_codes(rng, x):
    return rng.integers(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max + 1, x.shape, x.dtype)


class Given:
    def __init__(self, model, inputs):
        self.model, self.inputs = model, inputs


def near(actual, expected):
    """Float sums come in another order, and IREE has its own polynomials."""
    half = any(y.dtype == np.float16 for y in expected)
    assert_close(actual, expected, rtol=2e-3 if half else 1e-4, atol=1e-5)


@long
def test_the_demos_model(check):
    check(Given(digits.MODEL, digits.samples(20)))


@pytest.mark.parametrize(("rounding", "start"), [("single", 0), ("double", 1)])
def test_each_kind_of_layer(check, rounding, start):
    kinds = list(dict.fromkeys(KINDS))[start::2]
    networks = IntegerNetwork(start, kinds[:5]), IntegerNetwork(6 + 7 * start, kinds[5:])
    check(*networks, rounding=rounding, io="int8")


def test_layers_of_16_bits(check):
    names = "full sums", "one tap", "strided groups", "product of both widths", "tanh", "softmax"
    check(*(WIDE_LAYERS[name]() for name in names))


@long
@pytest.mark.parametrize("rounding", ["single", "double"])
def test_hard_layers_of_16_bits(check, rounding):
    check(*(make() for make in WIDE_LAYERS.values()), rounding=rounding)


@long
@pytest.mark.parametrize("dtype", [i8, i16])
def test_masks_tables_and_odd_shapes(check, dtype):
    check(*odd_layers(dtype).values())


@long
def test_each_kind_of_layer_in_both_widths(check):
    kinds = [*dict.fromkeys(KINDS), *MORE_KINDS]
    networks = (IntegerNetwork(n, kinds[n::6], "random", bits=(16, 16, 8)) for n in range(6))
    check(*networks, io="int8")


@long
@pytest.mark.parametrize("options", [{}, {"io": "int8"}], ids=["original", "int8"])
@pytest.mark.parametrize("rounding", ["single", "double"])
def test_random_networks(check, rounding, options):
    others = (RandomNetwork(Sampler(seed)) for seed in range(10))
    networks = [*map(IntegerNetwork, range(30)), *(Given(n.model(), n.inputs) for n in others)]
    in_integers = [each for each in networks if not quantir.lower(each.model).floats]
    assert len(in_integers) > 35
    check(*in_integers, rounding=rounding, **options)


@long
@pytest.mark.parametrize("rounding", ["single", "double"])
def test_hard_layers(check, rounding):
    check(*(make() for make in HARD_LAYERS.values()), rounding=rounding)


@long
@pytest.mark.filterwarnings("ignore")
def test_onnxs_node_tests_are_right_or_refused(check):
    written = []
    for model, inputs in fuzz_corpus.node_tests()[::4]:
        try:
            quantir.export_tosa(model, shapes={name: x.shape for name, x in inputs.items()})
        except quantir.UnsupportedError:
            continue
        written.append(Given(model, inputs))
    assert len(written) > 250
    check(*written, compare=near)


@pytest.mark.parametrize("rounding", ["single", pytest.param("double", marks=long)])
def test_quantizing_gives_the_codes_of_a_true_division(check, rounding, rng):
    scales = f32(np.exp(rng.uniform(-25, 25, 64)))
    ties = f32((np.arange(-140, 140) + 0.5)[:, None, None] * scales)
    x = (ties.view(i32) + np.arange(-2, 3, dtype=i32)[:, None]).view(f32)
    assert (np.rint(x * (1 / scales)) != np.rint(x / scales)).any()
    x[0] = f32([np.nan, np.inf, -np.inf, 3e38, -0.0])[:, None]
    stored = Case("QuantizeLinear", x, scales, np.full(64, 3, i8), axis=2)
    fed = Case("QuantizeLinear", x, scales, np.full(64, 9, np.uint16), axis=2, fed=(0, 1, 2))
    check(stored, fed, rounding=rounding)


def test_a_division_is_rounded_correctly_where_that_is_hardest(check, rng):
    """Each quotient is as near to the middle between two floats as one can be."""
    divisors = (2 * rng.integers(2**22, 2**23, 2000) + 1).tolist()
    pairs = [
        ((divisor * (sign * pow(divisor, -1, 2**bits) % 2**bits | 2**24) - sign) >> bits, divisor)
        for divisor in divisors
        for sign, bits in ((1, 24), (-1, 24), (1, 25), (-1, 25))
    ]
    ends = [0, 1, -(2.0**-70), 2.0**127, np.inf, np.nan]
    pairs += [(a, b) for a in ends for b in ends if (a, b) != (1, 2.0**127)]  # which is denormal
    check(Case("Div", *f32(pairs).T.copy(), fed=(0, 1)))


def rescaling(x, x_zero_point, multiplier, shift, y_zero_point, rounding, left_shift=0):
    b = ir.Builder()
    parameters = x.dtype.type(x_zero_point), i32(multiplier), i32(shift), y_zero_point
    y = b.emit(
        p.RESCALE, b.input("x", x.dtype, x.shape), *map(b.constant, parameters),
        rounding=rounding, left_shift=left_shift, scales=None,
    )  # fmt: skip
    return Given(b.finish({"y": y}), {"x": x})


@pytest.mark.parametrize("rounding", [pytest.param("single", marks=long), "double"])
def test_rescales_that_tosa_lacks(check, rounding, rng):
    shifts = np.arange(2, 63)
    multipliers = rng.integers(2**30, 2**31, len(shifts))
    sums = i32(rng.integers(-(2**31), 2**31, (99, len(shifts))) >> rng.integers(0, 31, (99, 1)))
    check(
        rescaling(sums, 0, multipliers, shifts, i8(-7), rounding),
        rescaling(i16(sums), -300, multipliers, shifts, i16(1000), rounding),
        rescaling(u8(sums.T), 9, multipliers[:, None], shifts[:, None], u8(200), rounding),
        rescaling(i8(sums[:, 29:]), 5, multipliers[29:], shifts[29:], i32(0), rounding, 20),
        rounding=rounding,
    )


def test_products_with_any_codes_and_zero_points_stay_exact(check):
    x, w = codes(2, 4, 5, 6), codes(6, 2, 2, 3)
    wide = [codes(3, 8).astype(np.uint16), f32(0.01), np.uint16(300)]
    window = {"group": 2, "pads": [1, 0, 0, 2], "strides": [2, 3]}
    check(
        Case("ConvInteger", u8(x), w, u8(7), codes(6), fed=(0, 2), **window),
        Case("ConvInteger", x[None], codes(3, 2, 2, 2, 2), i8(3), pads=[1] * 6),
        Case("MatMulInteger", u8(x[:, :1]), u8(codes(3, 6, 2)), u8(1), u8([9, 200]), fed=(0, 1, 2)),
        Case("DequantizeLinear", *wide),
        sixteen_bit_product(i16),
        sixteen_bit_product(np.uint16),
    )


def sixteen_bit_product(dtype):
    b, x = ir.Builder(), (codes(3, 8).astype(i32) * 251).astype(dtype)
    parameters = map(b.constant, (dtype(300), codes(8, 4), i8(2)))
    y = b.emit(p.MATMUL_INTEGER, b.input("x", dtype, x.shape), *parameters)
    return Given(b.finish({"y": y}), {"x": x})


def test_a_softmax_whose_sum_passes_31_bits(check):
    x = np.stack([np.full(9000, 5), codes(9000), np.where(np.arange(9000) < 4200, 127, -128)])
    layers = [Layer("Softmax", (x, 0.001, 0), y=(scale, -128)) for scale in (1 / 256, 1e-4)]
    assert not any(quantir.lower(layer.model).floats for layer in layers)
    check(*layers)


@long
def test_moves_and_integers(check):
    x, ids = codes(2, 3, 4), i64([[-1, 0], [2, -3]])
    check(
        Case("Slice", u8(x), i64([-1, 1]), i64([-9, 9]), i64([2, 1]), i64([-2, 1])),
        Case("Pad", x, i64([0, 1, -1, 1, 0, 2]), i8(5), fed=(0, 2)),
        Case("Gather", x > 0, ids, axis=1, fed=(0, 1)),
        Case("GatherND", i64(x), ids[:, None, :1], batch_dims=1, fed=(0, 1)),
        Case("Concat", *[x] * 70, axis=1),
        Case("ArgMax", x // 64, axis=1),
        Case("ArgMin", f32(x // 64), axis=2, select_last_index=1),
        Case("Mul", u8(x), u8(x[0])),
        Case("Cast", f32(x) / 8, to=TensorProto.INT16),
        Case("DepthToSpace", codes(1, 8, 2, 3), blocksize=2),
        Case("ReduceMax", f32([[-np.inf] * 2, [1, -np.inf]]), i64([1])),
        Case("Identity", x),
    )


@long
def test_floats_and_recurrent_layers(check):
    x, window = normal(1, 4, 7), {"kernel_shape": [3], "strides": [2], "pads": [1, 0]}
    check(
        Case("LSTM", normal(2, 1, 3), normal(1, 8, 3), normal(1, 8, 2), hidden_size=2, outputs=3),
        Case("AveragePool", x, count_include_pad=1, ceil_mode=1, **window),
        Case("LayerNormalization", x, normal(7)),
        Case("com.microsoft.DynamicQuantizeMatMul", x, codes(7, 3), f32(0.01), i8(2)),
        compare=near,
    )


def test_floats_that_iree_would_get_wrong(check, rng):
    angles = f32(rng.choice([-1, 1], 200) * 10 ** rng.uniform(-1, 7.99, 200))
    special = f32([[[np.nan, 1, np.inf, -2, -np.inf, -np.inf, -np.inf, 0]]])
    check(
        Case("Sin", angles),
        Case("Cos", angles),
        Case("Mul", special, np.zeros((2, 1), f32)),
        Case("MaxPool", special, kernel_shape=[2], pads=[1, 1]),
        Case("Pow", special, f32([[-1], [1.5], [-0.5], [3]]), fed=(0, 1)),
        compare=near,
    )


def test_whole_roots_and_powers_are_whole(check):
    k, large = np.arange(-20, 40, dtype=f32), f32([3e9, -3e9 - 768, 2**31, 2**31 - 128, -7.9])
    wrapped = parse("g (float[5] x) => (y) { wide = Cast<to = 7>(x)  y = Cast<to = 6>(wide) }")
    check(
        Case("Sqrt", np.arange(300, dtype=f32) ** 2),
        Case("Pow", np.full_like(k, 2), k, fed=(0, 1)),
        Case("Pow", f32([1, -1, 1, -3, 0]), f32([np.inf, np.inf, np.nan, 5, 0]), fed=(0, 1)),
        Given(wrapped, {"x": large}),
    )


INDICES = [
    "s = Add(i, one) j = Clip(s, zero, eight)",
    "s = Mul(i, eight) t = Add(s, one) j = Mod(t, nine)",
    "m = Clip(i, zero, nine) s = Sub(m, one) j = Abs(s)",
    "s = Sub(i, one) low = Less(s, zero) high = Less(eight, s) out = Or(low, high)"
    " j = Where(out, zero, s)",
]


def test_indices_that_are_clamped_or_wrapped_are_right_for_every_int32(check):
    stored = "int64 zero = {0}, int64 one = {1}, int64 eight = {8}, int64 nine = {9}"
    text = "g (int64[6] i, int8[9] table) => (y) <%s> { %s y = Gather(table, j) }"
    inputs = {"i": i64([2**31 - 1, -(2**31), -1, 0, 3, 9]), "table": np.arange(9, dtype=i8)}
    check(*(Given(parse(text % (stored, nodes)), inputs) for nodes in INDICES))
    with pytest.raises(quantir.UnsupportedError, match="may not fit int32"):
        quantir.export_tosa(parse(text % (stored, "s = Mul(i, i) j = Div(s, nine)")))


def test_a_name_stays_text(check):
    name = 'a"}) {\n  return\\22 // é\0 @main('
    b = ir.Builder(ir.Origin("Abs", name=name))
    graph = b.finish({name + "2": b.emit(p.ABS, b.input(name, i32, [2]))})
    text = quantir.export_tosa(graph)
    assert text.isascii()
    assert len(text.splitlines()) == 4
    check(Given(graph, {name: i32([-3, 4])}))
