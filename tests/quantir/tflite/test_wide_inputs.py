"""Token ids and masks stay int64 in a file that TFLite Micro runs."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import quantir
from tests.support.microcontroller import input_types, run_everywhere
from tests.support.models import assert_identical, make_model

i64, node = np.int64, helper.make_node
FAR = [-(2**62), -(2**32), -(2**31) - 1, 2**31, 2**32, 2**32 + 3, 2**62]
STORED = {
    "table": np.arange(700, dtype=np.float32),
    "low": i64(-5),
    "high": i64(9),
    "three": i64(3),
    "first": i64([0]),
}


def model_of(steps, ids):
    """Each step reads the one before as `x`."""
    nodes = [
        node(operator, [f"x{n}" if x == "x" else x for x in reads], [f"x{n + 1}"], **attributes)
        for n, (operator, reads, attributes) in enumerate(steps)
    ]
    return make_model(nodes, {"x0": ids}, [f"x{len(steps)}"], STORED)


def step(operator, *reads, **attributes):
    return operator, reads, attributes


LOOK_UP, CLIP = step("Gather", "table", "x"), step("Clip", "x", "low", "high")
NEAR = [*range(-20, 20)]
BOUNDED = {
    "an index": ([LOOK_UP], range(-700, 700)),
    "a moved index": ([step("Unsqueeze", "x", "first"), LOOK_UP], range(-700, 700, 3)),
    "an offset": ([step("Add", "x", "three"), LOOK_UP], range(-703, 697)),
    "a difference": ([step("Sub", "x", "three"), LOOK_UP], range(-697, 703)),
    "a mirror": ([step("Sub", "three", "x"), LOOK_UP], range(-696, 704)),
    "a clamp": ([CLIP, LOOK_UP], NEAR + FAR),
    "an offset and a clamp": ([step("Add", "x", "three"), CLIP, LOOK_UP], NEAR + FAR),
    "a product": ([step("Mul", "x", "x"), step("Less", "x", "high")], [*NEAR, 2**16, -(2**31)]),
    "a truth value": ([step("Cast", "x", to=TensorProto.BOOL)], NEAR + FAR),
    **{name: ([step(name, "x", "three")], NEAR + FAR) for name in ("Equal", "Less", "Greater")},
}


@pytest.mark.parametrize("name", BOUNDED)
def test_an_input_that_is_bounded_stays_int64(name):
    steps, ids = BOUNDED[name][0], i64(BOUNDED[name][1])
    file = quantir.export_tflite(model := model_of(steps, ids))
    assert input_types(file) == [i64]
    for actual in run_everywhere(file, {"x0": ids}):
        assert_identical(actual, quantir.load(model).run({"x0": ids}).values())


@pytest.mark.parametrize(
    ("steps", "count"),
    [
        ([step("Identity", "x")], 4),
        ([step("Mod", "x", "three"), LOOK_UP], 4),
        ([step("Cast", "x", to=TensorProto.FLOAT)], 4),
        ([step("Cast", "x", to=TensorProto.INT32), LOOK_UP], 4),  # which wraps
        ([LOOK_UP], 2**16),
    ],
)
def test_any_other_is_int32(steps, count):
    assert input_types(quantir.export_tflite(model_of(steps, np.zeros(count, i64)))) == [np.int32]


def test_codes_at_the_edges_go_with_int32():
    model = model_of([step("Equal", "x", "three")], i64([1]))
    assert input_types(quantir.export_tflite(model, io="int8")) == [np.int32]


def test_flags_that_pass_through_int32_still_fit_it():
    steps = [step("Equal", "x", "three"), *(step("Cast", "x", to=to) for to in (6, 7))]
    model = model_of([*steps, step("Mul", "x", "high")], ids := i64([3, 4]))
    for actual in run_everywhere(quantir.export_tflite(model), {"x0": ids}):
        assert_identical(actual, [np.int32([9, 0])])


def test_positions_are_narrowed_before_they_are_moved():
    x = {"x": np.float32([[1, 5, 2], [7, 0, 3]])}
    nodes = [
        node("ArgMax", ["x"], ["best"], axis=1),
        node("GatherElements", ["x", "best"], ["y"], axis=1),
    ]
    for actual in run_everywhere(quantir.export_tflite(make_model(nodes, x, ["y"])), x):
        assert_identical(actual, [np.float32([[5], [7]])])
