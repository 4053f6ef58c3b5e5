import itertools

import pytest

import quantir
from tests.support.fused import assert_agrees, covers, floats
from tests.support.models import Case, assert_close

ACTIVATIONS = {"Relu": [], "Sigmoid": [], "Tanh": [], "LeakyRelu": [0.3], "HardSigmoid": [0.3, 0.4]}
GEMM_ONLY = {
    "Elu": [0.7],
    "ParametricSoftplus": [0.7, 1.5],
    "ScaledTanh": [0.7, 1.5],
    "Selu": [1.2, 0.8],
    "Softplus": [],
    "Softsign": [],
    "ThresholdedRelu": [0.5],
}


@covers("FusedConv")
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [*ACTIVATIONS.items(), ("Clip", [-1.0, 2.0]), ("HardSwish", []), (None, [])],
)
def test_fused_conv(rng, activation, parameters, residual):
    operands = [floats(rng, 2, 4, 7, 6), floats(rng, 6, 2, 3, 2), floats(rng, 6)]
    case = Case(
        "com.microsoft.FusedConv",
        *operands,
        *[floats(rng, 2, 6, 3, 5)] * residual,
        activation=activation,
        activation_params=parameters or None,
        group=2,
        pads=[1, 0, 0, 1],
        strides=[2, 1],
        dilations=[1, 2],
    )
    assert_agrees(case)


@covers("FusedGemm")
@pytest.mark.parametrize(("activation", "parameters"), [*ACTIVATIONS.items(), *GEMM_ONLY.items()])
def test_fused_gemm(rng, activation, parameters):
    second = "activation_gamma" if activation == "Selu" else "activation_beta"
    attributes = dict(zip(["activation_alpha", second], parameters, strict=False))
    attributes |= {"activation": activation, "alpha": 0.5, "beta": 2.0, "transA": 1, "transB": 1}
    operands = floats(rng, 5, 3), floats(rng, 4, 5), floats(rng, 4)
    assert_agrees(Case("com.microsoft.FusedGemm", *operands, **attributes))


@pytest.mark.parametrize(
    ("activation", "error"),
    [("Softmax", quantir.UnsupportedError), ("LeakyRelu", quantir.ModelError)],
)
def test_an_unknown_or_incomplete_activation_is_refused(rng, activation, error):
    with pytest.raises(error, match=activation):
        Case("com.microsoft.FusedGemm", *floats(rng, 2, 3, 3), activation=activation).quantir()


@covers("FusedMatMul")
@pytest.mark.parametrize("flags", list(itertools.product([0, 1], repeat=4)))
def test_fused_matmul(rng, flags):
    attributes = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
    operands = floats(rng, 2, 3, 3, 3, 3)  # every arrangement fits, and only one is right
    assert_agrees(Case("com.microsoft.FusedMatMul", *operands, alpha=0.7, **attributes))


@covers("FusedMatMul")
@pytest.mark.parametrize("shapes", [[(4,), (2, 3, 4)], [(2, 1, 4, 3), (5, 4)]])
def test_fused_matmul_broadcasts_and_does_not_transpose_vectors(rng, shapes):
    operands = (floats(rng, *shape) for shape in shapes)
    assert_agrees(Case("com.microsoft.FusedMatMul", *operands, transA=1, transB=1))


@covers("FusedMatMul", oracle="numpy")
def test_fused_matmul_of_a_transposed_matrix_and_a_vector(rng):
    """ONNX Runtime gets the shape of this product right, and not its values."""
    matrix, vector = floats(rng, 4, 3), floats(rng, 4)
    case = Case("com.microsoft.FusedMatMul", matrix, vector, transA=1)
    assert_close(case.quantir(), [matrix.T @ vector])
