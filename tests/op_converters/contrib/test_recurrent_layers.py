import math

import numpy as np
import pytest
from hypothesis import given, settings

import quantir
from tests.support.exporting import checked_export, in_onnxruntime
from tests.support.fused import TOLERANCE, assert_agrees, covers, floats, generators, maybe, pick
from tests.support.memory import peak_memory
from tests.support.models import Case, assert_close

CONV, LINEAR = "com.microsoft.CausalConvWithState", "com.microsoft.LinearAttention"


def assert_agrees_and_exports(case):
    assert_agrees(case)
    exported = in_onnxruntime(checked_export(case.model), case.inputs)
    assert_close(exported, case.quantir(), **TOLERANCE)


@covers("CausalConvWithState")
@pytest.mark.parametrize("channels", [None, (5,), (2, 3)], ids=str)
@settings(max_examples=10)
@given(rng=generators)
def test_causal_convolution(rng, channels):
    batch, length, kernel, dilation = rng.integers(1, 5, 4).tolist()
    x, past = (
        floats(rng, batch, count, *channels) if channels else floats(rng, batch, 7, count)
        for count in (length, (kernel - 1) * dilation)
    )
    count = math.prod(channels or [7])
    operands = x, floats(rng, count, 1, kernel), maybe(rng, floats(rng, count)), maybe(rng, past)
    options = {"activation": pick(rng, None, "silu", "swish"), "channels_last": int(bool(channels))}
    options |= {"dilation": dilation, "symbolic": pick(rng, False, True)}
    assert_agrees_and_exports(Case(CONV, *operands, fed=(0, 3), outputs=2, **options))


@covers("LinearAttention")
@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize("heads", [(1, 1, 1), (6, 2, 2), (2, 2, 6), (4, 1, 2), (2, 3, 6)], ids=str)
@settings(max_examples=4)
@given(rng=generators)
def test_linear_attention(rng, rule, heads):
    (queries, keys, states), (batch, length, size, width) = heads, rng.integers(1, 6, 4).tolist()
    decay = -np.abs(floats(rng, batch, length, states * pick(rng, 1, size)))
    beta = rng.random((batch, length, pick(rng, 1, states)), np.float32)
    case = Case(
        LINEAR,
        floats(rng, batch, length, queries * size),
        floats(rng, batch, length, keys * size) / 2,
        floats(rng, batch, length, states * width),
        maybe(rng, floats(rng, batch, states, size, width)),
        decay if "gated" in rule else maybe(rng, decay),
        beta if "delta" in rule else maybe(rng, beta),
        fed=range(6),
        outputs=2,
        symbolic=pick(rng, False, True),
        q_num_heads=queries,
        kv_num_heads=states,
        scale=pick(rng, None, 0.3),
        update_rule=rule,
    )
    assert_agrees_and_exports(case)


def linear(x, past=None, decay=None, **options):
    options = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear", **options}
    return Case(LINEAR, x, x, x, past, decay, fed=range(5), outputs=2, **options)


def test_no_tokens_leave_the_state_as_it_is(rng):
    x, past = floats(rng, 2, 0, 6), floats(rng, 2, 2, 3, 3)
    assert_close(linear(x, past, symbolic=True).quantir(), [x, past], rtol=0, atol=0)


def test_only_the_last_state_is_kept(rng):
    case = linear(floats(rng, 1, 1000, 128))  # all the states would make 33 MB
    with peak_memory() as peak:
        case.quantir()
    assert peak() < 8 << 20


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("past", "decay", "message"),
    [
        ((2, 1, 3, 3), (2, 4, 2), "past_state"),
        ((2, 2, 3, 3), (1, 4, 2), "decay"),
        ((2, 2, 3, 3), (2, 4, 4), "decay"),
        ((2, 2, 3, 3), None, "decay"),
    ],
)
def test_operands_that_do_not_fit_are_an_error(rng, past, decay, message, symbolic):
    operands = floats(rng, 2, 4, 6), floats(rng, *past), decay and floats(rng, *decay)
    with pytest.raises(quantir.QuantirError, match=message):
        linear(*operands, update_rule="gated", symbolic=symbolic).quantir()


@pytest.mark.parametrize("attribute", ["ndim", "state_window", "state_length", "input_channels"])
def test_refuses_by_name(rng, attribute):
    with pytest.raises(quantir.UnsupportedError, match=attribute):
        Case(CONV, floats(rng, 1, 2, 3), floats(rng, 2, 1, 2), **{attribute: 2}).quantir()
