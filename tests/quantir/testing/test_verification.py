"""Generated cases must find a converter that is right only for its seed."""

from contextlib import nullcontext

import numpy as np
import pytest
from onnx import helper

import quantir
from quantir.coverage.target import BUILT_IN
from quantir.op_converters import registry
from quantir.testing import verify
from quantir.testing.cases import converted
from tests.support.quantized import EIGHT_BIT, Sampler, dequantized

NODE = helper.make_node("Real", ["x", "s", "z"], ["y"], domain="com.example")
INPUTS = {"x": Sampler(0).codes(np.uint8, (4, 3)), "s": np.float32([1, 2, 4]), "z": np.uint8(9)}
TYPES = {("x", "z"): EIGHT_BIT}


def expected(_, inputs):
    return [dequantized(inputs["x"], inputs["s"], inputs.get("z"))]


def right(b, x, scale, zero_point=None, /):
    return b.dequantize(x, scale, zero_point or b.like(0, x), [(1, 1)])


def only_unsigned(b, x, scale, zero_point=None, /):
    unsigned = np.dtype(np.uint8)
    return right(b, b.cast(x, unsigned), scale, zero_point and b.cast(zero_point, unsigned))


def wrong_default(b, x, scale, zero_point=None, /):
    return right(b, x, scale, zero_point or b.like(1, x))


def only_per_channel(b, x, scale, zero_point=None, /):
    return right(b, x, scale if scale.rank else b.like(2, scale), zero_point)


def only_stored(b, x, scale, zero_point=None, /):
    return right(b, x, scale, zero_point if zero_point and zero_point.constant else None)


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(registry, "_converters", dict(registry.all_converters()))
    return registry.converter("Real", versions=(1,), domain="com.example")


@pytest.mark.parametrize(
    ("convert", "case"),
    [
        (only_unsigned, "x: int8"),
        (wrong_default, r"s: float32\[3\]\)"),
        (only_per_channel, r"s: float32\[\]"),
        (only_stored, "fed x, s, z"),
    ],
)
def test_each_kind_of_variation_finds_its_fault(register, convert, case):
    register(convert)
    with pytest.raises(AssertionError, match=case):
        verify(NODE, INPUTS, {"numpy": expected}, types=TYPES)


def test_the_outcomes_of_a_right_converter(register, monkeypatch):
    register(right)
    monkeypatch.setitem(BUILT_IN, "another", BUILT_IN["tflite"])
    seed, *others = verify(NODE, INPUTS, {"first": lambda *_: None, "numpy": expected}, types=TYPES)
    assert [(each["oracle"], each["refusal"]) for each in others] == [("numpy", None)] * 7
    assert {each["pairing"] for each in (seed, *others)} == {"uint8", "int8", None}
    assert (seed["allowed"], seed["reach"]["integers"]) == (2, "no")
    assert list(seed["reach"]["writers"])[-1] == "another"


def test_a_refusal_counts_against_a_variation_and_fails_a_seed(register):
    @register
    def refusing(b, x, scale, zero_point, /):
        if x.dtype == np.int8:
            raise quantir.UnsupportedError("no int8")
        return right(b, x, scale, zero_point)

    cases = verify(NODE, INPUTS, {"numpy": expected}, types=TYPES)
    assert "no int8" in next(each["refusal"] for each in cases if each["pairing"] == "int8")
    signed = {name: converted(x, np.dtype(np.int8)) for name, x in INPUTS.items() if name != "s"}
    with pytest.raises(quantir.UnsupportedError, match="no int8"):
        verify(NODE, INPUTS | signed, {"numpy": expected})


def test_a_case_that_no_oracle_runs_does_not_count(register):
    def unsigned(model, inputs):
        return expected(model, inputs | {"x": inputs["x"].astype(np.uint8, casting="safe")})

    register(right)
    with pytest.warns(UserWarning, match="numpy cannot run Real.x: int8"):
        cases = verify(NODE, INPUTS, {"numpy": unsigned}, types=TYPES)
    assert {each["pairing"] for each in cases} == {"uint8", None}
    with pytest.raises(AssertionError, match="no oracle runs"):
        verify(NODE, INPUTS, {"numpy": lambda *_: None})


@pytest.mark.parametrize(
    ("dtype", "moved", "passes"),
    [
        (np.uint8, [1], True),
        (np.uint8, [1, 1], False),
        (np.uint8, [2], False),
        (np.int64, [1], False),
    ],
)
def test_only_a_share_of_codes_may_be_a_step_off(register, dtype, moved, passes):
    register(lambda b, x, /: b.add(x, 0))
    node = helper.make_node("Real", ["x"], ["y"], domain="com.example")
    x = np.full(10, np.iinfo(dtype).max, dtype)
    y = x - dtype(np.pad(moved, (0, 10 - len(moved))))
    with nullcontext() if passes else pytest.raises(AssertionError, match="against numpy"):
        assert verify(node, {"x": x}, {"numpy": lambda *_: [y]}, off_by_one=0.1)


def test_the_opset_is_by_default_the_oldest_that_is_known():
    node, inputs = helper.make_node("Relu", ["x"], ["y"]), {"x": np.float32([-1, 2])}
    oracles = {"numpy": lambda model, inputs: [np.maximum(inputs["x"], 0)]}
    assert verify(node, inputs, oracles)
    with pytest.raises(quantir.InputError, match="Relu needs opset="):
        verify(node, inputs, oracles, opset=1)
