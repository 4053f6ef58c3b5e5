import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

import quantir
from quantir.runtime import primitives as p
from quantir.runtime.engine import Engine
from tests.support.exporting import checked_export, in_onnxruntime, reimported
from tests.support.fused import TOLERANCE, assert_agrees, codes, covers, floats, generators, pick
from tests.support.memory import peak_memory
from tests.support.models import Case, assert_close, relative_error

FLOAT4_SCALES = {"fp4": ml_dtypes.float8_e8m0fnu, "nvfp4": ml_dtypes.float8_e4m3fn}
ONE_FLOAT16_STEP = 2**-10


def mixture(
    rng, bits, block, sizes=(128, 64), *, zero_points=False, dtype=np.float32, tokens=5, experts=5,
    fed=(0, 1, 14), **attributes,
):  # fmt: skip
    (hidden, inner), kind = sizes, attributes.get("quant_type")
    gated = attributes.setdefault("activation_type", "swiglu") == "swiglu"
    layers, offsets = [], []
    for width, depth in ((inner * (1 + gated), hidden), (hidden, inner)):
        shape = (experts, width, -(-depth // block)) if block else (experts, width)
        scales = rng.uniform(2, 4, shape).astype(np.float32) / 2**bits / depth**0.5
        layers += [codes(rng, np.uint8, experts, width, depth * bits // 8)]
        layers += [scales.astype(FLOAT4_SCALES.get(kind, dtype))]
        layers += [pick(rng, None, floats(rng, experts, width).astype(dtype) / 4)]
        packed = codes(rng, np.uint8, *shape[:-1], -(-shape[-1] * bits // 8))
        offsets.append(packed if zero_points else None)
    routing = floats(rng, tokens, experts).round().astype(dtype)  # with ties
    return Case(
        "com.microsoft.QMoE",
        *(floats(rng, tokens, hidden).astype(dtype), routing, *layers),
        *(None, None, None, *offsets, None),
        pick(rng, None, None, floats(rng, tokens, experts).astype(dtype) + 1),
        *(rng.uniform(0.5, 1, (2, experts)).astype(np.float32) if kind else []),
        fed=fed,
        opset=24,
        expert_weight_bits=bits,
        block_size=block or None,
        k=pick(rng, 1, 2, 3),
        normalize_routing_weights=pick(rng, 0, 1),
        swiglu_fusion=int(gated),
        swiglu_limit=pick(rng, None, 0.7),
        **attributes,
    )


@covers("QMoE")
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("block", "sizes"), [(0, (20, 12)), (16, (40, 28)), (32, (72, 36))])
@settings(max_examples=5)
@given(rng=generators)
def test_integers(rng, bits, block, sizes):
    options = {"zero_points": pick(rng, False, True), "symbolic": pick(rng, False, True)}
    activation = pick(rng, "swiglu", "swiglu", "relu", "gelu", "silu", "identity")
    case = mixture(rng, bits, block, sizes, activation_type=activation, **options)
    assert_agrees(case)
    exported = in_onnxruntime(checked_export(case.model), case.inputs)
    assert_close(exported, case.quantir(), **TOLERANCE)


@covers("QMoE")
@pytest.mark.parametrize("fed", [(0, 1), range(13)], ids=["stored", "fed"])
@pytest.mark.parametrize(("bits", "level"), [(4, 0), (4, 4), (8, 0)])
@pytest.mark.parametrize("block", [16, 32, 512])
def test_the_input_is_rounded_to_8_bits_where_onnxruntime_does_so(rng, bits, level, block, fed):
    options = {"zero_points": block == 32, "accuracy_level": level, "fed": fed, "tokens": 2}
    assert_agrees(mixture(rng, bits, block, (max(block, 96), block), **options))


@covers("QMoE")
def test_two_bits_in_whole_blocks(rng):
    """ONNX Runtime sums these in tables of 8-bit numbers, which costs it about 0.8%."""
    case = mixture(rng, 2, 32, zero_points=True)
    assert relative_error(*case.quantir(), *case.onnxruntime()) < 0.02
    assert quantir.compare(case.model, case.inputs).first_mismatch is None


@covers("QMoE")
@pytest.mark.parametrize(
    ("bits", "block", "dtype", "attributes"),
    [
        (4, 32, np.float16, {}),
        (3, 32, np.float16, {"weights_prepacked": 0}),
        (4, 64, np.float32, {"weights_prepacked": 1}),
        (2, 32, np.float32, {"weights_prepacked": 1}),
        (4, 32, np.float32, {"weights_prepacked": 1, "quant_type": "fp4"}),
        (4, 16, np.float32, {"weights_prepacked": 1, "quant_type": "nvfp4"}),
        (4, 16, np.float16, {"weights_prepacked": 1, "quant_type": "nvfp4"}),
    ],
    ids=str,
)
@settings(max_examples=5)
@given(rng=generators)
def test_other_formats(rng, bits, block, dtype, attributes):
    case = mixture(rng, bits, block, dtype=dtype, **attributes)
    (ours,), tolerance = case.quantir(), ONE_FLOAT16_STEP if dtype == np.float16 else 1e-5
    assert relative_error(ours, *case.onnxruntime()) < tolerance
    assert relative_error(ours, *reimported(checked_export(case.model), case.inputs)) < tolerance


@covers("QMoE")
def test_a_third_layer_equals_interleaved_gates(rng):
    """ONNX Runtime's CPU kernel takes only the latter."""
    inputs = floats(rng, 5, 32), floats(rng, 5, 3)
    both = codes(rng, np.uint8, 3, 32, 16), floats(rng, 3, 32, 2) / 8, floats(rng, 3, 32)
    down = codes(rng, np.uint8, 3, 32, 8), floats(rng, 3, 32, 1) / 8, None
    gate, linear = ([x[:, first::2] for x in both] for first in (0, 1))
    options = {"k": 2, "block_size": 16, "activation_type": "swiglu"}
    ours = Case("com.microsoft.QMoE", *inputs, *gate, *down, *linear, **options)
    theirs = Case("com.microsoft.QMoE", *inputs, *both, *down, swiglu_fusion=1, **options)
    assert relative_error(*ours.quantir(), *theirs.onnxruntime()) < 1e-5


def test_an_expert_has_the_product_of_matmul_nbits(rng):
    def product(graph):
        op = next(op for op in graph.walk() if op.primitive is p.MATMUL)
        makers = {value: each for each in graph.walk() for value in each.outputs}

        def tree(value):
            if (maker := makers.get(value)) is None:
                return value.dtype
            return maker.primitive, maker.attributes, [tree(x) for x in maker.inputs]

        return tree(op.output)

    operands = floats(rng, 5, 128), codes(rng, np.uint8, 128, 4, 16), floats(rng, 128, 4)
    sizes = {"K": 128, "N": 128, "block_size": 32, "accuracy_level": 4}
    alone = product(quantir.from_onnx(Case("com.microsoft.MatMulNBits", *operands, **sizes).model))
    inside = product(quantir.from_onnx(mixture(rng, 4, 32, accuracy_level=4).model))
    assert inside == alone


@pytest.mark.parametrize("kernels", ["numpy", "auto"])
def test_only_the_chosen_experts_are_dequantized(rng, kernels):
    case = mixture(rng, 4, 32, (256, 128), tokens=3, experts=64)  # 25 MB as floats
    model = quantir.load(case.model, kernels=kernels)
    with peak_memory() as peak:
        model.run(case.inputs)
    assert peak() < 2 << 20


@pytest.mark.parametrize(
    "attribute",
    [
        {"use_sparse_mixer": 1},
        {"fc2_expert_weight_bits": 8},
        {"quant_type": "fp8"},
        {"weights_prepacked": -1, "quant_type": "nvfp4"},
    ],
    ids=str,
)
def test_refuses_by_name(rng, attribute):
    with pytest.raises(quantir.UnsupportedError, match=next(iter(attribute))):
        mixture(rng, 4, 16, **attribute).quantir()


@pytest.mark.parametrize(
    ("bits", "block", "attributes"),
    [
        (2, 32, {"zero_points": True}),
        (2, 64, {"weights_prepacked": 1}),
        (4, 0, {"zero_points": True}),
        (4, 32, {"dtype": np.float16, "accuracy_level": 4}),
        (4, 32, {"weights_prepacked": 1}),
        (4, 32, {"weights_prepacked": 1, "quant_type": "fp4"}),
        (8, 32, {"zero_points": True}),
    ],
    ids=str,
)
def test_the_kernel_reads_an_expert_as_it_is_stored(rng, bits, block, attributes):
    case = mixture(rng, bits, block, **attributes)
    steps = Engine("native").compile(quantir.from_onnx(case.model)).all_steps
    kernels = [step.kernel for step in steps]
    assert sum(kernel.startswith("native matmul low_bits") for kernel in kernels) == 2
    assert "dequantize" not in kernels
    (ours,), (twin,) = (
        quantir.load(case.model, kernels=name).run(case.inputs).values()
        for name in ("native", "numpy")
    )
    assert relative_error(ours, twin) < ONE_FLOAT16_STEP
