import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantir
from tests.support.models import Case, assert_close
from tests.support.standard import assert_like_onnxruntime, ints, normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DIRECTIONS = st.sampled_from(["forward", "reverse", "bidirectional"])
SIZES = st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(1, 6), st.integers(1, 5))


def draw_operands(draw, operator, direction):
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    (steps, batch, width, hidden), sides = draw(SIZES), 1 + (direction == "bidirectional")

    def random(*shape):
        return rng.uniform(-1, 1, shape).astype(np.float32)

    rows = GATES[operator] * hidden
    lengths = rng.integers(0, steps + 1, batch, np.int32)
    optional = [random(sides, 2 * rows), lengths, random(sides, batch, hidden)]
    if operator == "LSTM":
        optional += [random(sides, batch, hidden), random(sides, 3 * hidden)]
    required = [
        random(steps, batch, width),
        random(sides, rows, width),
        random(sides, rows, hidden),
    ]
    return required + [x if draw(st.booleans()) else None for x in optional], hidden


@pytest.mark.parametrize(
    "operator",
    [pytest.param(name, marks=pytest.mark.covers(name, oracle="onnxruntime")) for name in GATES],
)
@given(data=st.data(), direction=DIRECTIONS, opset=st.sampled_from([7, 14, 22]))
def test_float_cells(operator, data, direction, opset):
    operands, hidden = draw_operands(data.draw, operator, direction)
    options = {"direction": direction, "hidden_size": hidden}
    options["clip"] = data.draw(st.sampled_from([None, 0.5]))
    if flag := {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(operator):
        options[flag] = data.draw(st.integers(0, 1))
    outputs = 3 if operator == "LSTM" else 2
    assert_like_onnxruntime(operator, *operands, outputs=outputs, opset=opset, **options)


@pytest.mark.covers("LSTM", oracle="onnxruntime")
@pytest.mark.parametrize(
    ("activations", "alphas", "betas"),
    [
        (["HardSigmoid", "Softsign", "ScaledTanh"], [0.3, 0.7], [0.4, 1.2]),
        (["Sigmoid", "LeakyRelu", "Affine"], [0.1, 0.5], [0.25]),
        (["Sigmoid", "Elu", "ThresholdedRelu"], [0.5, 0.1], None),
        (["Softplus", "Relu", "Tanh"], None, None),
    ],
)
def test_activations_take_their_parameters_in_order(activations, alphas, betas):
    assert_like_onnxruntime(
        "LSTM", normal(3, 2, 4), normal(1, 8, 4) / 2, normal(1, 8, 2) / 2, hidden_size=2, outputs=3,
        activations=activations, activation_alpha=alphas, activation_beta=betas,
    )  # fmt: skip


@pytest.mark.covers("LSTM", oracle="onnxruntime")
def test_batch_first_layout_is_a_transposition():
    x, state, weights = normal(4, 3, 5), normal(2, 3, 2), (normal(2, 8, 5), normal(2, 8, 2), None)
    lengths = ints(4, 1, 2, dtype=np.int32)
    options = {"direction": "bidirectional", "hidden_size": 2, "outputs": 3}
    y, h, c = Case("LSTM", x, *weights, lengths, state, **options).onnxruntime()
    case = Case(
        "LSTM", x.swapaxes(0, 1), *weights, lengths, state.swapaxes(0, 1), layout=1, **options
    )
    assert_close(case.quantir(), [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)])


def test_a_sequence_length_beyond_the_input_is_an_error():
    weights = (normal(1, 2, 4), normal(1, 2, 2), None)
    case = Case("RNN", normal(3, 1, 4), *weights, ints(4, dtype=np.int32), fed=(0, 4))
    with pytest.raises(quantir.InputError, match="longer than the input"):
        case.quantir()
