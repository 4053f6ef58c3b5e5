"""A seed or a few for each quantized operator, which together reach every type pairing."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.coverage_oracles import OUTSIDE, needing, reference
from tests.support.coverage_seeds import seed
from tests.support.quantized import (
    FLOAT8,
    INTEGER_CODES,
    Sampler,
    centered,
    dequantized,
    repeated,
    saturated,
)

F, U8, S8, MS = np.float32, np.uint8, np.int8, "com.microsoft."
REALS = [np.float32, np.float16, ml_dtypes.bfloat16]
BY_REFERENCE = {"onnx.reference": reference}

s = Sampler(0)
s.ties = True  # a scale that is a power of two is the same number in every float type
codes, reals = s.codes, s.reals


def tensor(*shape, scale=2**-5, zero_point=121):
    return codes(U8, shape), F(scale), U8(zero_point)


def weights(*shape, channels):
    return codes(S8, shape), s.scales(channels, 2**-7), codes(ml_dtypes.int4, channels).astype(S8)


def output(scale=2**-4):
    return F(scale), U8(131)


def conversions():
    x = F(s.rng.integers(-240, 240, (2, 3, 8)) / 2)  # ties, in as few bits as bfloat16 has
    y, per_axis, blocked = codes(U8, x.shape), F([0.5, 2, 8]), s.scales((2, 3, 3), 2)
    layouts = [(opset, per_axis, {}) for opset in (13, 19, 21, 28)]
    layouts += [(10, F(0.5), {}), (21, blocked, {"axis": 2, "block_size": 3})]
    for opset, scale, layout in layouts:
        # The oracles take no zero point for float8 codes, and the middle code becomes 0.
        zero_point = codes(U8, np.shape(scale)) if opset < 19 else np.full(scale.shape, 128, U8)
        yield seed("QuantizeLinear", x, scale, zero_point, version=opset, **layout)
        yield seed("DequantizeLinear", y, scale, zero_point, version=opset, **layout)
    integers = {("y_zero_point", "y0"): INTEGER_CODES, ("x",): [F], ("y_scale",): [F]}
    yield seed("QuantizeLinear", x, per_axis, U8([3, 131, 200]), types=integers)
    integers = {("x", "x_zero_point"): INTEGER_CODES, ("x_scale",): [F], ("y0",): [F]}
    yield seed("DequantizeLinear", y, per_axis, U8([3, 131, 200]), types=integers)
    yield seed(MS + "QuantizeLinear", x, per_axis, U8([3, 131, 200]))
    yield seed(MS + "DequantizeLinear", y, per_axis, U8([3, 131, 200]))
    yield seed("DynamicQuantizeLinear", reals((3, 8)), outputs=3)

    def spread(parameter):
        return U8(0) if parameter is None else repeated(parameter, (1, 3, 4), x.shape)

    parameters = s.scales((2, 1, 2), 2), codes(U8, (2, 1, 2))
    yield seed(
        "quantir.QuantizeLinear", x, *parameters, types={("x2",): INTEGER_CODES},
        numpy=lambda x, scale, zero: saturated(x / spread(scale), spread(zero)),
    )  # fmt: skip
    yield seed(
        "quantir.DequantizeLinear", y, *parameters,
        types={("x0", "x2"): INTEGER_CODES},
        numpy=lambda x, scale, zero: dequantized(x, spread(scale), spread(zero)),
    )  # fmt: skip


def product_to_float8(a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point):
    sums = (a.astype(float) - float(a_zero_point)) @ (b.astype(float) - b_zero_point.astype(float))
    y = sums * float(a_scale) * b_scale.astype(float) / float(y_scale) + float(y_zero_point)
    largest = float(ml_dtypes.finfo(y_zero_point.dtype).max)
    return np.clip(y, -largest, largest).astype(y_zero_point.dtype)


def product_of_words(a, b):
    return (a.astype(np.int64) @ b).astype(np.uint32 if a.dtype == b.dtype == "u2" else np.int32)


def products():
    (a, a_scale, a_zero), (b, b_scale, b_zero) = tensor(5, 16), weights(16, 6, channels=6)
    both, bias = (a, a_scale, a_zero, b, b_scale, b_zero), codes(np.int16, 6).astype(np.int32)
    yield seed("QLinearMatMul", *both, *output(), version=10)
    yield seed("QLinearMatMul", *both, *output(), oracles=BY_REFERENCE, numpy=product_to_float8)
    yield seed(MS + "QGemm", *both, bias, *output(), alpha=0.5)
    symmetric = *both[:5], np.zeros(6, S8)
    yield seed("QLinearMatMul", *symmetric, *output(), version=10)
    yield seed(MS + "QGemm", *symmetric, bias, *output())
    yield seed("MatMulInteger", a, b, a_zero, b_zero)
    yield seed(MS + "MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero, b_zero, reals(6))
    yield seed(MS + "DynamicQuantizeMatMul", reals((5, 16)), b, b_scale, b_zero, reals(6))
    words = codes(np.int16, (5, 16)), codes(np.int16, (16, 6))
    yield seed(MS + "MatMulInteger16", *words, numpy=product_of_words)

    (x, x_scale, x_zero), (w, w_scale, _) = tensor(1, 2, 5, 5), weights(6, 2, 3, 3, channels=6)
    for w_zero in (0, 37):
        layer = x_scale, x_zero, w, w_scale, np.full(6, w_zero, S8), *output(), bias
        yield seed("QLinearConv", x, *layer, pads=[1, 1, 1, 1])
        yield seed(MS + "QLinearConv", x.transpose(0, 2, 3, 1), *layer, channels_last=1)
    yield seed("ConvInteger", x, w, x_zero, S8(3), pads=[1, 1, 1, 1])


def mean(x, scale, zero_point, y_scale, y_zero_point):
    zero = np.zeros((), x.dtype) if y_zero_point is None else y_zero_point
    return saturated(dequantized(x, scale, zero_point).mean(1, keepdims=True) / y_scale, zero)


def functions_of_codes():
    x, other = tensor(1, 4, 4, 6), tensor(1, 4, 4, 6, scale=2**-6, zero_point=90)
    yield seed(MS + "QLinearAdd", *x, *other, *output())
    yield seed(MS + "QLinearMul", *x, *other, *output())
    yield seed(MS + "QLinearWhere", reals((1, 4, 4, 6)) > 0, *x, *other, *output())
    yield seed(MS + "QLinearLeakyRelu", *x, *output(), alpha=0.25)
    yield seed(MS + "QLinearSigmoid", *x, F(2**-8), U8(0))
    yield seed(MS + "QLinearSoftmax", *x, F(2**-8), U8(0), opset=13)
    yield seed(MS + "QLinearAveragePool", *x, *output(2**-5), kernel_shape=[2, 2])
    yield seed(MS + "QLinearGlobalAveragePool", *x, *output(2**-7))
    yield seed(MS + "NhwcMaxPool", x[0], kernel_shape=[2, 2])
    signed = codes(S8, (1, 4, 4, 6)), F(2**-6), S8(-5)
    oracles = {"oracles": {"onnxruntime": with_one_type}, "numpy": concatenation}
    for parts in ((*x, *other), (*signed, *signed), (*x, *signed)):
        yield seed(MS + "QLinearConcat", *output(), *parts, axis=1, **oracles)
    yield seed(MS + "QLinearReduceMean", *x, *output(2**-6), axes=[1], keepdims=1, numpy=mean)
    yield seed(
        MS + "ReduceSumInteger", x[0], axes=[1], keepdims=0,
        numpy=lambda x: x.sum(1, np.int32 if x.dtype == S8 else np.uint32),
    )  # fmt: skip
    yield seed(
        MS + "MulInteger", x[0], x[2], other[0], other[2],
        numpy=lambda a, a_zero, b, b_zero: np.int32(centered(a, a_zero) * centered(b, b_zero)),
    )  # fmt: skip


def with_one_type(model, operands):
    """ONNX Runtime gives the result its first input's type, and the schema its zero point's."""
    alike = len({x.dtype for x in operands.values()}) == 2  # with that of the scales
    return OUTSIDE["onnxruntime"](model, operands) if alike else None


def concatenation(y_scale, y_zero_point, *parts):
    real = np.concatenate([dequantized(*parts[:3]), dequantized(*parts[3:])], 1)
    return saturated(real / y_scale, y_zero_point)


def layers():
    (x, x_scale, x_zero), (w, w_scale, w_zero) = (
        tensor(2, 3, 8, scale=2**-7),
        weights(8, 24, channels=24),
    )
    yield seed(
        MS + "QAttention", x, w, reals(24), x_scale, w_scale, np.int32([3, 2]), x_zero, w_zero,
        reals((2, 2, 2, 2, 4)), outputs=2, num_heads=2, rtol=1e-4,  # through an exponential
    )  # fmt: skip

    states, scales, zero_points = (
        reals((2, 1, 2, 4)),
        s.scales((2, 1, 16), 2**-8),
        np.zeros((1, 16), S8),
    )
    yield seed(
        MS + "DynamicQuantizeLSTM", reals((3, 2, 5)), codes(S8, (1, 5, 16)), codes(S8, (1, 4, 16)),
        reals((1, 32)), np.int32([3, 2]), *states, reals((1, 12)), scales[0], zero_points,
        scales[1], zero_points, outputs=3, hidden_size=4, rtol=1e-4,
    )  # fmt: skip

    ids, segments = np.int32([[3, 0, 8], [1, 1, 5]]), np.int32([[0, 0, 1], [0, 1, 1]])
    tables = (codes(U8, shape) for shape in [(9, 12), (4, 12), (2, 12), 12, 12])
    yield seed(
        MS + "QEmbedLayerNormalization", ids, segments, *tables, np.int32([[1, 1, 0], [1, 1, 1]]),
        *s.scales(5), *codes(U8, 5), outputs=2,
    )  # fmt: skip


def fp_q4():
    scales, nibbles = s.scales((6, 1)), codes(U8, (6, 16))
    blocks = np.concatenate([scales.view(U8), nibbles], 1).ravel()
    matrix = (np.concatenate([nibbles & 15, nibbles >> 4], 1) - F(8)) * scales
    # ONNX Runtime's kernel needs AVX-512, and the table must be the same on every machine.
    return seed(
        MS + "MatMulFpQ4", reals((3, 32)), blocks, np.int64([32, 6]), blk_quant_type=0,
        oracles={"numpy": lambda _, given: [given["A"] @ matrix.T]}, refuses="must be constant",
    )  # fmt: skip


def low_bit_products():
    x, data, scales = reals((3, 32)), codes(U8, (6, 2, 8)), s.scales((6, 2))
    sizes = {"K": 32, "N": 6, "block_size": 16}
    for zero_points, types in (
        (codes(U8, (6, 1)), [U8]),
        (F(s.rng.integers(16, size=(6, 2))), REALS),
    ):
        operands = x, data, scales, zero_points, None, reals(6)
        yield seed(MS + "MatMulNBits", *operands, types={("zero_points",): types}, **sizes)
    groups = np.int32(s.rng.permutation(32) // 16)
    yield seed(MS + "MatMulNBits", x, data, scales, None, groups, **sizes)
    yield seed(MS + "MatMulBnb4", x, data.ravel(), scales.ravel(), quant_type=1, **sizes)
    yield fp_q4()


def mixtures():
    def mixture(block, scale_types, *more, **attributes):
        def layer(width):
            scales = s.scales((3, width, 64 // block), 2**-5).astype(scale_types[0])
            return codes(U8, (3, width, 32)), scales, reals((3, width))

        routing = F([s.rng.permutation(3) for _ in range(4)])
        return seed(
            MS + "QMoE", reals((4, 64)), routing, *layer(128), *layer(64), *more, k=2,
            block_size=block, activation_type="swiglu", swiglu_fusion=1, **attributes,
            types={("fc1_scales", "fc2_scales"): scale_types}, fed=["input", "router_probs"],
            oracles=needing("fc1_scales", "fc2_scales"), refuses="float8_e4m3fn",
        )  # fmt: skip

    yield mixture(16, REALS, None, None, None, codes(U8, (3, 128, 2)), codes(U8, (3, 64, 2)))
    tiled = {"weights_prepacked": 1}
    factors = *[None] * 7, *s.scales((2, 3), 1)
    yield mixture(32, [ml_dtypes.float8_e8m0fnu], *factors, quant_type="fp4", **tiled)
    yield mixture(16, [ml_dtypes.float8_e4m3fn], *factors, quant_type="nvfp4", **tiled)


def by_gemm_formula(model, given):
    code = helper.get_node_attr_value(model.graph.node[0], "dtype")
    dtype = helper.tensor_dtype_to_np_dtype(code)
    y = given["A"].astype(float) @ given["B"].astype(float) + given.get("C", F(0)).astype(float) / 2
    return [y.astype(dtype)]


def fp4_weights(x, data, scales, factor, _, bias):
    levels = np.stack([data & 15, data >> 4], 2).view(ml_dtypes.float4_e2m1fn).astype(F)
    matrix = levels * scales.view(ml_dtypes.float8_e4m3fn).astype(F)[..., None] * factor
    return biased(x.astype(F) @ matrix.reshape(len(data), -1).T, bias).astype(x.dtype)


def fp8_weights(x, data, scales, step, bias):
    real = x.astype(F) if step is None else (x.astype(F) / step).astype(data.dtype).astype(F) * step
    return biased(real @ (data.astype(F) * scales).T, bias).astype(x.dtype)


def biased(y, bias):
    return y if bias is None else y + bias.astype(F)


def projections(x, skip, gain, *weights):
    """Each step rounds to the input's type, as the operator that it stands for does."""
    total = biased(x.astype(F), skip)
    if gain is not None:
        normal = total / np.sqrt((total * total).mean(-1, keepdims=True) + F(0.01))
        x = (normal * gain.astype(F)).astype(x.dtype)
    for data, scales, bias in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
        levels = np.stack([data & 15, data >> 4], -1).reshape(len(data), -1) - F(8)
        yield biased(x.astype(F) @ (levels * scales.astype(F)).T, bias).astype(x.dtype)


def mlp(x, skip, gain, *weights):
    if skip is not None and gain is None:
        return None
    gate, up = (y.astype(F) for y in projections(x, skip, gain, *weights))
    return ((gate / (1 + np.exp(-gate))).astype(x.dtype).astype(F) * up).astype(x.dtype)


def without_cpu_kernels():
    a, b, c = (F(s.rng.integers(-7, 8, shape) / 4) for shape in ((3, 8), (8, 5), (3, 5)))
    oracles = {"numpy": by_gemm_formula}  # the sums of these quarters are exact
    yield seed(
        MS + "GemmFloat8",
        a.astype(FLOAT8[0]),
        b.astype(FLOAT8[0]),
        c,
        beta=0.5,
        dtype=1,
        oracles=oracles,
    )

    x, scales, bias = reals((3, 16)), s.scales((5, 1)), reals(5)
    halves = np.float16(x), np.float16(bias)
    fours = codes(U8, (5, 8)), s.scales((5, 1), 1, FLOAT8[0]).view(U8), F(0.25), F(9)
    yield seed(
        MS + "MatMulBlockQuantizedFp4Weight", halves[0], *fours, halves[1], numpy=fp4_weights
    )
    eights = codes(FLOAT8[0], (5, 16)), scales, F(0.125)
    yield seed(
        MS + "MatMulBlockQuantizedFp8Weight", halves[0], *eights, halves[1], numpy=fp8_weights
    )

    inputs, sizes = (x, reals((3, 16)), reals(16)), {"K": 16, "block_size": 16, "epsilon": 0.01}
    layers = [each for _ in range(3) for each in (codes(U8, (5, 1, 8)), s.scales((5, 1)), reals(5))]
    yield seed(
        MS + "MatMulNBitsMlp", *inputs, *layers[:6], N=5, activation="silu", numpy=mlp, **sizes
    )
    yield seed(
        MS + "MatMulNBitsQkv",
        *inputs,
        *layers,
        Nq=5,
        Nkv=5,
        outputs=3,
        numpy=lambda *given: [*projections(*given)],
        **sizes,
    )


def gathered_blocks(data, indices, scales, _=None):
    return (data.astype(F) * scales.astype(F).repeat(16, 1)).astype(scales.dtype)[indices]


def storage():
    name, indices, scales = (
        MS + "GatherBlockQuantized",
        np.int64([[4, -1], [0, 2]]),
        s.scales((5, 2)),
    )
    common = {"block_size": 16, "fed": ["indices"]}
    nibbles = codes(ml_dtypes.uint4, (5, 32)), indices, scales, codes(ml_dtypes.uint4, (5, 2))
    yield seed(
        name, *nibbles, types={("data", "zero_points"): [ml_dtypes.uint4, ml_dtypes.int4]}, **common
    )
    packed = codes(U8, (5, 16)), indices, scales, codes(U8, (5, 1))
    yield seed(name, *packed, types={("data", "zero_points"): [U8]}, **common)
    floats = codes(ml_dtypes.float4_e2m1fn, (5, 32)), indices, scales
    yield seed(
        name,
        *floats,
        types={("data",): [*FLOAT8, ml_dtypes.float4_e2m1fn]},
        numpy=gathered_blocks,
        **common,
    )

    blocks = np.concatenate([s.scales((5, 1), dtype=np.float16).view(U8), codes(U8, (5, 16))], 1)
    yield seed(
        MS + "GatherPacked", blocks, indices, K=32, packed_type=2, output_dtype=1, fed=["indices"]
    )
    yield seed(
        "DequantizePacked",
        blocks.ravel(),
        format="gguf:q4_0",
        shape=[5, 32],
        output_dtype=TensorProto.FLOAT,
    )
    yield seed("Pack", codes(U8, (2, 32)) >> 5, bits=3)
    for words in (codes(U8, (2, 12)), codes(np.uint32, (2, 3))):
        yield seed("Unpack", words, np.int64(32), bits=3, types={("X",): [words.dtype]})


FAMILIES = (
    conversions,
    products,
    functions_of_codes,
    layers,
    low_bit_products,
    mixtures,
    without_cpu_kernels,
    storage,
)


@pytest.mark.parametrize("seed", [each for family in FAMILIES for each in family()])
def test_variations(seed, record_property):
    seed.check(record_property)
