"""An operator on 16-bit floats gives its float32 result, rounded once."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import quantir
from tests.quantir.test_backend import CASES, arrays
from tests.support.models import Case, assert_identical, make_model
from tests.support.standard import ints, normal

NOT_ARITHMETIC = {"Bernoulli", "BitCast", "Dropout", "Loop", "RandomUniformLike"}
NOT_ARITHMETIC |= {"SequenceInsert", "SequenceMap", "SplitToSequence"}


def node_test_uses():
    """ONNX's node tests of one operator that takes float16 for some of their float32 inputs."""
    for case in CASES:
        graph, (node, *others) = case.model.graph, case.model.graph.node
        if others or node.domain or node.op_type in NOT_ARITHMETIC:
            continue
        opset = case.model.opset_import[0].version
        ports = onnx.defs.get_schema(node.op_type, opset).inputs
        types = {info.name: info.type.tensor_type.elem_type for info in graph.input}
        halved = {
            name
            for index, name in enumerate(node.input)
            if types.get(name) == onnx.TensorProto.FLOAT
            and "tensor(float16)" in ports[min(index, len(ports) - 1)].types
        }
        if halved and quantir.backend.is_compatible(case.model):
            yield case, opset, halved


def test_every_standard_operator_rounds_once():
    checked = set()
    for case, opset, halved in node_test_uses():
        graph = case.model.graph
        wide = dict(zip((i.name for i in graph.input), arrays(case.data_sets[0][0]), strict=True))
        with np.errstate(over="ignore"):
            narrow = wide | {name: wide[name].astype(np.float16) for name in halved}
            wide |= {name: narrow[name].astype(np.float32) for name in halved}
            model = make_model(graph.node, narrow, [o.name for o in graph.output], opset=opset)
            expected = quantir.load(case.model, kernels="numpy").run(wide)
            for name, y in quantir.load(model, kernels="numpy").run(narrow).items():
                rounded = expected[name].astype(y.dtype)
                np.testing.assert_array_equal(y.astype(float), rounded.astype(float), case.name)
        checked.add(graph.node[0].op_type)
    assert checked > {"Attention", "Gemm", "LSTM", "LpPool", "Mean", "ReduceSumSquare", "STFT"}


MATRICES = normal(3, 4), normal(4, 5), normal(5)
TOKENS = normal(2, 3, 4)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("Attention", (TOKENS, normal(4, 12), normal(12)), {"num_heads": 2}),
        ("BiasGelu", (TOKENS, normal(4)), {}),
        ("FastGelu", (TOKENS, normal(4)), {}),
        ("FusedConv", (TOKENS, normal(4, 3, 2), normal(4)), {"activation": "Tanh"}),
        ("FusedGemm", MATRICES, {"activation": "Softplus", "alpha": 0.3}),
        ("FusedMatMul", MATRICES[:2], {"alpha": 0.3}),
        ("Gelu", (TOKENS,), {}),
        ("MultiHeadAttention", (TOKENS, TOKENS, TOKENS, normal(12)), {"num_heads": 2}),
        ("QuickGelu", (TOKENS,), {}),
        ("SkipLayerNormalization", (TOKENS, TOKENS, normal(4), normal(4), normal(4)), {}),
    ],
)
def test_fused_operators_round_once(op_type, operands, attributes, dtype):
    def result(inputs):
        return Case(f"com.microsoft.{op_type}", *inputs, **attributes).quantir(kernels="numpy")[0]

    narrow = [x.astype(dtype) for x in operands]
    assert_identical([result(narrow)], [result(x.astype(np.float32) for x in narrow).astype(dtype)])


def full(value, *shape):
    return np.full(shape, value, np.float16)


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "expected"),
    [
        ("Gemm", (full(40, 1, 64), full(40, 64, 1)), {"alpha": 0.125}, 12800),
        ("Gemm", (full(32, 1, 64), full(32, 64, 1), full(-32768, 1)), {}, 32768),
        ("com.microsoft.FusedMatMul", (full(40, 1, 64), full(40, 64, 1)), {"alpha": 0.125}, 12800),
        ("Mean", (full(40000, 1),) * 2, {}, 40000),
        ("Sum", (full(40000, 1), full(40000, 1), full(-40000, 1)), {}, 40000),
        ("ReduceSumSquare", (full(2**-13, 4096), ints(0)), {}, 2**-14),
        ("LpPool", (full(2**-4, 1, 1, 256, 256),), {"kernel_shape": [256, 256], "p": 1}, 4096),
        ("LeakyRelu", (full(-(2**-4), 1),), {"alpha": 2.0**17}, -8192),
        ("ThresholdedRelu", (full(1, 1),), {"alpha": 0.9999}, 1),
    ],
)
def test_only_the_result_has_to_fit_float16(operator, operands, attributes, expected):
    assert Case(operator, *operands, **attributes).quantir()[0].item() == expected


def test_widening_does_not_hide_operands_of_different_types():
    with pytest.raises(quantir.ModelError, match="float16 and float32"):
        Case("Sum", full(1, 2), normal(2)).quantir()


def test_integer_gemm_is_exact_for_whole_factors():
    operands = ints(2**60 + 1).reshape(1, 1), ints(1).reshape(1, 1), ints(1)
    assert Case("Gemm", *operands, alpha=2.0, beta=-1.0).quantir()[0].item() == 2**61 + 1
