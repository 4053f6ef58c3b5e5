"""A file runs in TFLite Micro and in LiteRT's three modes, and is right in each."""

import warnings

import numpy as np
import pytest
from onnx import TensorProto, helper

import quantir
from tests.support.layers import HARD_LAYERS, Layer, codes
from tests.support.microcontroller import narrowed, operators, run_everywhere, versions, weights
from tests.support.models import Case, assert_close, assert_identical, make_model

f32, i8, i32, i64 = np.float32, np.int8, np.int32, np.int64
node = helper.make_node


def check_layer(layer, in_floats=False):
    with warnings.catch_warnings(record=True) as listed:
        warnings.simplefilter("always")
        file = quantir.export_tflite(layer.model)
    placement = quantir.check(layer.model, target="tflite").placement
    assert bool(listed) == bool(placement.in_floats) == in_floats
    results = run_everywhere(file, layer.inputs)
    assert max(layer.steps(y) for (y,) in results) <= 2
    if not in_floats:
        assert_identical(results[0], [layer.run(quantir.lower(layer.model))])
    return file


def check(model, inputs):
    file, expected = quantir.export_tflite(model), narrowed(quantir.load(model).run(inputs))
    for actual in run_everywhere(file, inputs):
        assert_close(actual, expected.values(), rtol=1e-5, atol=1e-5)
    return file


@pytest.mark.parametrize("name", HARD_LAYERS)
def test_hard_layers(name):
    check_layer(HARD_LAYERS[name](), in_floats=name == "softmax of 4500")


def test_quantizing_saturates():
    case = Case("QuantizeLinear", f32([1, -1e9, 1e9, -3e38, np.inf, -np.inf]), f32(0.25), i8(-5))
    check(case.model, case.inputs)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("fed", [(0,), (0, 1)])
def test_a_product_with_one_scale_keeps_it_and_its_bits(seed, fed):
    """The factor is so near 1/4 that rounding the product of the scales moves the ties."""
    scale = f32(np.random.default_rng(seed).uniform(0.01, 0.04))
    x, w = (codes(30, 3) // 25, scale, 0), (codes(3, 20).clip(-127), 0.01, 0)
    file = check_layer(Layer("MatMul", x, w, y=(scale * f32(0.01) * 4, 0), fed=fed))
    assert [count for _, count in weights(file)] == [1] * (fed == (0,))


@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize(
    "window",
    [
        {},
        {"strides": [1, 2], "pads": [1] * 4},
        {"dilations": [2, 3]},
    ],
)
def test_no_weight_is_minus_128(group, window):
    w = codes(8, 4 // group, 2, 3)
    w[0, -1, 0, 1], w[0, 0, 1, 2], w[5, -1] = -128, 127, -128
    x = codes(2, 4, 7, 9), 0.02, 7
    file = check_layer(Layer("Conv", x, (w, 0.01, 0), y=(0.1, 0), group=group, **window))
    assert [each.min() for each, _ in weights(file)] == [-127]
    operator = "DEPTHWISE_CONV_2D" if group == 4 else "CONV_2D"
    assert versions(file)[operator] == (6 if group == 2 else 3)


FIVE, SEVEN = (2, 3, 2, 3, 2), (2, 3, 2, 1, 2, 3, 2)
X = codes(*SEVEN), 0.02, 3


@pytest.mark.parametrize(
    "layer",
    [
        Layer("Add", X, (codes(3, 2, 1, 1, 1, 1), 0.01, 0), y=(0.03, 0)),
        Layer("Mul", X, (codes(2, 1, 2, 1, 1, 3, 1), 0.01, 0), y=(0.03, 0), fed=(0, 1)),
        Layer("ReduceMean", X, [0, 2, 5], y=(0.01, 0)),
        Layer("MatMul", X, (codes(3, 1, 1, 2, 2, 4), 0.01, 0), y=(0.03, 0), fed=(0, 1)),
        Layer("Softmax", X, y=(1 / 256, -128), axis=1),
        Layer("DepthToSpace", (codes(2, 12, 3, 3), 1, 0), y=(1, 0), blocksize=2, mode="CRD"),
        Layer("SpaceToDepth", (codes(2, 3, 4, 6), 1, 0), y=(1, 0), blocksize=2),
    ],
    ids=lambda layer: layer.model.graph.node[-2].op_type,
)
def test_layers_with_many_axes_stay_in_integers(layer):
    check_layer(layer)


def numbers(dtype, *shape):
    low, high = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = np.random.default_rng(shape).integers(max(low, -(2**31)), min(high, 2**31 - 1) + 1, shape)
    x.flat[:2] = max(low, -(2**31)), min(high, 2**31 - 1)
    return x.astype(dtype)


@pytest.mark.parametrize("dtype", [bool, i8, np.uint8, np.int16, i32, i64])
def test_moves_of_every_type_with_many_axes(dtype):
    x, ids = numbers(dtype, *SEVEN), i64([[-1, 0], [2, -3]])
    for case in (
        Case("Transpose", x, perm=[6, 0, 5, 3, 2, 1, 4]),
        Case("Slice", x, i64([-1, 1]), i64([-9, 9]), i64([1, 6]), i64([-2, 1])),
        Case("Pad", x, np.arange(14) % 3 % 2, x.flat[0]),
        Case("Concat", x, x[::-1], axis=-2, fed=(0, 1)),
        Case("Expand", x[:1, :, :1, :, :, :1], i64(SEVEN)),
        Case("Gather", x, ids, axis=1, fed=(0, 1)),
        Case("Where", numbers(bool, 3, 1, 1, 2, 1, 2), x, x[:, :1, :, :, :1], fed=(0, 1, 2)),
        *(Case("Cast", x, to=to) for to in (TensorProto.UINT8, TensorProto.FLOAT)),
    ):
        check(case.model, case.inputs)


SMALL, REALS = i32(codes(*FIVE)), f32(codes(*FIVE)) / 64


@pytest.mark.parametrize(
    "case",
    [
        Case("ReduceSum", SMALL, i64([1, 4])),
        Case("ReduceMin", numbers(i64, 5, 7), i64([1])),
        Case("ReduceProd", REALS, i64([0, 1, 3])),
        Case("CumSum", SMALL, i64(1), reverse=1, exclusive=1),
        Case("ArgMax", numbers(i32, 5, 7), axis=1),
        Case("ArgMin", REALS, axis=2),
        Case("Mod", numbers(i32, 3, 4), i32([7, -7, 1, 2**31 - 1])),
        Case("Pow", REALS, f32(3)),
        Case("Pow", REALS, f32([[-3, 0], [0.75, 10], [1, 2]])),
        Case("OneHot", i64([0, -1, 2**31 - 1]), i64(4), f32([0, 1])),
        Case("GroupNormalization", REALS.reshape(3, 4, 2, 3), *f32([[1] * 4] * 2), num_groups=2),
    ],
    ids=lambda case: case.model.graph.node[0].op_type,
)
def test_what_micro_has_no_kernel_for(case):
    check(case.model, case.inputs)


def test_a_tensor_that_is_read_again_is_not_overwritten_through_a_reshape():
    inputs, stored = {"x": REALS[0, 0]}, {"flat": i64([-1]), "half": f32(0.5)}
    nodes = [
        *(node("Sin", ["x"], ["a"]), node("Add", ["a", "half"], ["b"])),
        *(node("Reshape", ["b", "flat"], ["c"]), node("Mul", ["c", "half"], ["d"])),
        *(node("Cos", ["d"], ["y"]), node("Cos", ["b"], ["z"])),
    ]
    check(make_model(nodes, inputs, ["y", "z"], stored), inputs)


@pytest.mark.parametrize("dtype", [bool, f32])
def test_a_row_of_attention_that_is_all_masked_is_zero(dtype):
    x, mask = REALS[0], np.array([[1, 0, 1], [0, 0, 0], [1, 1, 1]], bool)
    mask = mask if dtype is bool else np.where(mask, f32(0), -np.inf)
    case = Case("Attention", x, x, x, mask, fed=(0, 1, 2, 3), opset=23, is_causal=1)
    assert not case.quantir()[0][:, :, 1].any()
    check(case.model, case.inputs)


def test_int64_arithmetic_is_narrowed_only_where_no_overflow_can_show():
    inputs, stored = {"ids": i64([0, 1, -3])}, {"two": i64(2), "table": f32(np.arange(5))}
    nodes = [node("Add", ["ids", "two"], ["y"], "sum"), node("Gather", ["table", "y"], ["rows"])]
    assert "GATHER" in operators(check(make_model(nodes, inputs, ["rows"], stored), inputs))
    model = make_model(nodes, inputs, ["y"], stored)
    with pytest.raises(
        quantir.UnsupportedError, match=r"TFLite:\n  node 'sum'.*not fit int32: [^\n]*$"
    ):
        quantir.export_tflite(model)
    assert [each.node for each in quantir.check(model, target="tflite").placement.host] == ["sum"]


@pytest.mark.parametrize(
    ("layer", "images"),
    [
        (Layer("Transpose", (codes(1, 3, 3), 1, 0), y=(1, 0), perm=[0, 2, 1]), ()),
        (Layer("Transpose", (codes(1, 3, 3, 3), 1, 0), y=(1, 0), perm=[0, 3, 1, 2]), ()),
        (Layer("DepthToSpace", (codes(1, 8, 2, 3), 1, 0), y=(1, 0), blocksize=2), ("x0", "y")),
        (Layer("MaxPool", (codes(1, 3, 4), 1, 0), y=(1, 0), kernel_shape=[2]), ("x0", "y")),
    ],
)
def test_int8_edges_turn_images_and_nothing_else(layer, images):
    assert quantir.lower(layer.model).images == set(images)
    x, y = layer.inputs["x0"], layer.run(layer.model)
    x, y = (np.moveaxis(each, 1, -1) if images else each for each in (x, y))
    file = quantir.export_tflite(layer.model, io="int8")
    for actual in run_everywhere(file, {"x0": np.ascontiguousarray(x)}):
        assert_identical(actual, [y])


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_are_unrolled(operator, gates):
    w, r = (f32(codes(2, gates * 4, depth)) / 200 for depth in (2, 4))
    case = Case(operator, REALS[0, 0], w, r, hidden_size=4, direction="bidirectional", outputs=2)
    check(case.model, case.inputs)
