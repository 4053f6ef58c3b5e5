import numpy as np
import pytest
from hypothesis import given, settings

import quantir
from tests.support.exporting import checked_export, in_onnxruntime
from tests.support.fused import TOLERANCE, assert_agrees, covers, floats, generators, maybe, pick
from tests.support.models import Case, assert_close, assert_identical

OPERATOR = "com.microsoft.MoE"


@covers("MoE")
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity", "swiglu"])
@settings(max_examples=8)
@given(rng=generators)
def test_mixture(rng, activation):
    experts, hidden, inner, batch, length = rng.integers(1, 8, 5).tolist()
    width, symbolic = inner * (2 if activation == "swiglu" else 1), pick(rng, False, True)
    first, second = floats(rng, experts, width, hidden) / 2, floats(rng, experts, hidden, inner) / 2
    if not symbolic and rng.integers(2):  # as older models declare them
        first, second = first.reshape(experts, hidden, -1), second.reshape(experts, inner, -1)
    case = Case(
        OPERATOR,
        floats(rng, *pick(rng, (batch, length), (batch * length,)), hidden),
        floats(rng, batch * length, experts).round(),  # with ties
        *(first, maybe(rng, floats(rng, experts, width))),
        *(second, maybe(rng, floats(rng, experts, hidden))),
        fed=(0, 1),
        symbolic=symbolic,
        k=int(rng.integers(experts)) + 1,
        normalize_routing_weights=pick(rng, 0, 1),
        activation_type=activation,
        activation_alpha=pick(rng, None, 1.702),
        activation_beta=pick(rng, None, 1.0),
        swiglu_limit=pick(rng, None, 0.7),
        swiglu_fusion=int(activation == "swiglu"),
    )
    assert_agrees(case)
    exported = in_onnxruntime(checked_export(case.model), case.inputs)
    assert_close(exported, case.quantir(), **TOLERANCE)


@covers("MoE")
@pytest.mark.parametrize(("activation", "fusion"), [("swiglu", 0), ("swiglu", 2), ("silu", 0)])
def test_gates_stored_apart_equal_interleaved_ones(rng, activation, fusion):
    """ONNX Runtime's CPU kernel takes only the latter."""
    inputs, down = (floats(rng, 5, 4), floats(rng, 5, 3)), (floats(rng, 3, 4, 6), None)
    both = floats(rng, 3, 12, 4), floats(rng, 3, 12)
    gate, linear = ([x[:, first::2] for x in both] for first in (0, 1))
    halves = [np.concatenate(pair, 1) for pair in zip(gate, linear, strict=True)]
    layers = (*halves, *down) if fusion else (*gate, *down, *linear)
    options = {"k": 2, "swiglu_limit": 0.7 if activation == "swiglu" else None}
    ours = Case(
        OPERATOR, *inputs, *layers, activation_type=activation, swiglu_fusion=fusion, **options
    )
    theirs = Case(
        OPERATOR, *inputs, *both, *down, activation_type="swiglu", swiglu_fusion=1, **options
    )
    assert_close(ours.quantir(), theirs.onnxruntime(), **TOLERANCE)


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({"activation_type": "relu2"}, lambda x: np.maximum(x, 0) ** 2),
        (
            {"activation_type": "geglu", "swiglu_fusion": 2, "swiglu_limit": 0.1},
            lambda x: tanh_gelu(x[:, :3]) * x[:, 3:],
        ),
        (
            {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 0.5}
            | {"swiglu_limit_after_activation": 1},
            lambda x: np.minimum(x / (1 + np.exp(-x)), 0.5)[:, ::2] * x[:, 1::2].clip(-0.5, 0.5),
        ),
    ],
    ids=["relu2", "geglu", "late limit"],
)
def test_activations_without_a_cpu_kernel_follow_the_schema(rng, options, formula):
    x, first = floats(rng, 5, 4), floats(rng, 1, 6, 4)
    hidden = formula(x @ first[0].T)
    second = floats(rng, 1, 4, hidden.shape[1])
    case = Case(OPERATOR, x, floats(rng, 5, 1), first, None, second, **options)
    assert_close(case.quantir(), [np.float32(hidden @ second[0].T)], **TOLERANCE)


def small(rng, tokens=2, router=None, third=None, **options):
    router = floats(rng, tokens, 3) if router is None else router
    layers = floats(rng, 3, 5, 4), None, floats(rng, 3, 4, 5), None, third
    return Case(OPERATOR, floats(rng, tokens, 4), router, *layers, fed=(0, 1), **options)


def test_no_tokens(rng):
    assert_identical(small(rng, 0, symbolic=True).quantir(), [floats(rng, 0, 4)])


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "k", "message"),
    [((3, 3), 1, "routing rows"), ((2, 4), 1, "routing columns"), ((2, 3), 4, "k=4")],
)
def test_a_router_that_does_not_fit_is_an_error(rng, shape, k, message, symbolic):
    with pytest.raises(quantir.QuantirError, match=message):
        small(rng, router=floats(rng, *shape), k=k, symbolic=symbolic).quantir()


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"use_sparse_mixer": 1}, "use_sparse_mixer"),
        ({"activation_type": "swiglu", "swiglu_fusion": 0}, "swiglu_fusion"),
        ({"swiglu_limit_after_activation": 1}, "swiglu_limit_after_activation"),
        ({"third": np.ones((3, 5, 4), np.float32)}, "activation_type"),
    ],
)
def test_refuses_by_name(rng, options, name):
    with pytest.raises(quantir.UnsupportedError, match=name):
        small(rng, **options).quantir()
