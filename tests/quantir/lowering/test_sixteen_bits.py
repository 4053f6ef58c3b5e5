"""Layers of 16-bit codes, and networks of both widths."""

import numpy as np
import pytest
from onnx import helper

import quantir
from quantir import ir
from quantir.ir import primitives as p
from tests.support import wide_layers
from tests.support.integer_networks import KINDS, MORE_KINDS, IntegerNetwork
from tests.support.layers import Layer, codes
from tests.support.models import assert_identical, make_model
from tests.support.odd_layers import odd_layers
from tests.support.wide_layers import WIDE_LAYERS, ZERO, wide

f32 = np.float32
pytestmark = pytest.mark.filterwarnings("error")


def run(graph, inputs, **options):
    return list(quantir.load(graph, **options).run(inputs).values())


@pytest.mark.parametrize("name", WIDE_LAYERS)
def test_a_hard_layer_is_within_two_steps(name):
    layer = WIDE_LAYERS[name]()
    for rounding, layout in ("double", "nhwc"), ("single", "nchw"):
        graph = quantir.lower(layer.model, rounding=rounding, layout=layout)
        assert (graph.floats, graph.overflows) == ({}, {})
        y = layer.run(graph)
        assert layer.steps(y) <= 2
    np.testing.assert_array_equal(layer.run(ir.decompose(graph)), y)
    np.testing.assert_array_equal(layer.run(quantir.export(graph)), y)


@pytest.mark.parametrize("kind", [*dict.fromkeys(KINDS), *MORE_KINDS])
def test_a_layer_of_any_widths_has_no_floats_and_is_within_two_steps(kind):
    for seed in range(5):
        network = IntegerNetwork(seed, [kind], "random", bits=(16,) if seed < 2 else (8, 16))
        graph = quantir.lower(network.model, rounding=("double", "single")[seed % 2])
        assert (graph.floats, graph.overflows) == ({}, {})
        expected = run(network.model, network.inputs, fuse_qdq=False)
        pairs = zip(network.outputs, run(graph, network.inputs), expected, strict=True)
        for name, ours, theirs in pairs:
            steps = np.abs(ours - theirs).max() / network.scale[name]
            assert steps < 2.05, (seed, name)  # float32 has 8 bits more than the codes
            if steps:
                break  # the later layers no longer have the same input


@pytest.mark.parametrize("seed", range(8))
def test_the_layout_and_the_kernels_change_no_result(seed):
    kinds = np.random.default_rng(seed).choice(KINDS + MORE_KINDS, 6).tolist()
    network = IntegerNetwork(seed, kinds, bits=(8, 16, 16))
    first, last = (quantir.lower(network.model, layout=each) for each in ("nchw", "nhwc"))
    expected = run(first, network.inputs, kernels="numpy")
    assert_identical(run(last, network.inputs), expected)


def test_the_golden_vectors_have_wide_sums_and_a_short_multiplier():
    layer = wide_layers.full_sums()
    golden = quantir.load(quantir.lower(layer.model)).dump(layer.inputs)
    sums, multiplier, shift = (golden[f"real:{n}"] for n in ("accumulator", "multiplier", "shift"))
    assert (sums.dtype, multiplier.dtype) == (np.int64, np.int16)
    assert sums[0, 0] == 2000 * 32767 * 127 + round(-5e3 / float(f32(1e-4) * f32(1e-2)))
    expected = (sums * multiplier + (1 << int(shift) - 1)) >> shift
    np.testing.assert_array_equal(golden["y"], expected.clip(-32768, 32767))


@pytest.mark.parametrize(("name", "size"), [("tanh", 513), ("corners", 8193), ("pole", 65537)])
def test_a_table_is_as_long_as_its_function_needs(name, size):
    (op,) = quantir.lower(WIDE_LAYERS[name]().model).ops
    assert op["entries"].shape == (size,)


def test_other_zero_points():
    layer = wide_layers.convolution(3, 1, np.uint16(100), (1e-3, np.int16(-20000)))
    graph = quantir.lower(layer.model)
    assert not graph.floats
    assert layer.steps(layer.run(graph)) <= 2


def lopsided():
    x = (wide(9), 1e-4, np.int16(-32768))
    return Layer("Mul", x, x, y=(1e-3, ZERO), fed=(0, 1))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lopsided, "overflows int32"),
        (lambda: wide_layers.convolution(3, 1, y=(1e-10, ZERO)), "too fine"),
        (lambda: wide_layers.pair("Sub", (1e-8, ZERO)), "too fine"),
        (lambda: wide_layers.softmax(20_000, (2**-15, ZERO)), "too long"),
        (lambda: Layer("ReduceMean", (wide(70_000), 1, ZERO), y=(1, ZERO)), "overflow"),
        (
            lambda: Layer("Conv", (codes(1, 9, 9), 1, 0), (wide(1, 9, 9), 1e-5, ZERO), y=(9, 0)),
            "the weight has int16 codes",
        ),
    ],
)
def test_in_floats(make, reason):
    layer = make()
    graph = quantir.lower(layer.model)
    assert [(node.name, reason in text) for node, text in graph.floats.items()] == [("node", True)]
    assert layer.steps(layer.run(graph)) <= 1


def test_a_model_that_is_only_loaded_keeps_its_floats():
    graph = quantir.from_onnx(WIDE_LAYERS["convolution"]().model)
    assert ir.match(graph, p.CONV())


def between_codes(nodes, inputs, stored, y_scale, y_zero_point=ZERO):
    """The nodes may read x, which is the input q dequantized, and end in r."""
    nodes = [helper.make_node(op, list(names), [y], **more) for op, names, y, more in nodes]
    if "q" in inputs:
        nodes.insert(0, helper.make_node("DequantizeLinear", ["q", "sq", "zq"], ["x"]))
        stored = {"sq": f32(2**-10), "zq": inputs["q"].dtype.type(3), **stored}
    if y_scale:
        nodes.append(helper.make_node("QuantizeLinear", ["r", "sy", "zy"], ["y"]))
        stored = {"sy": f32(y_scale), "zy": y_zero_point, **stored}
    model = make_model(nodes, inputs, ["y" if y_scale else "r"], stored, opset=21)
    graph = quantir.lower(model)
    assert not graph.floats
    return np.abs(run(graph, inputs)[0].astype(int) - run(model, inputs)[0]).max(), graph


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(
    "division", [[("Div", "cs", "n")], [("Reciprocal", "s", "i"), ("Mul", "ic", "n")]]
)
def test_a_normalization_that_is_spelled_out(center, division):
    first = [("ReduceMean", "xa", "m"), ("Sub", "xm", "c")] if center else [("Identity", "x", "c")]
    nodes = [
        *(*first, ("Pow", "ct", "p"), ("ReduceMean", "pa", "v"), ("Add", "ve", "w")),
        *(("Sqrt", "w", "s"), *division, ("Mul", "gn", "h"), ("Sub", "gh", "r")),
    ]
    stored = {"a": np.array([-1]), "t": f32(2), "e": f32(1e-6), "g": f32(np.cos(np.arange(40)))}
    inputs = {"q": wide_layers.rows_of_every_loudness(40).astype(np.int16)}
    steps, graph = between_codes(
        [(*node, {}) for node in nodes], inputs, stored | {"zq": ZERO}, 2e-4
    )
    assert steps <= 1
    assert len(ir.match(graph, p.INTEGER_NORMALIZE(center=center))) == 1


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_argmax_reads_the_codes(dtype):
    inputs = {"q": wide(4, 50).astype(dtype)}
    assert between_codes([("ArgMax", "x", "r", {"axis": 1})], inputs, {}, None)[0] == 0


@pytest.mark.parametrize("zero_point", [np.int8(-128), ZERO])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int32, np.int64])
def test_integers_that_are_cast(dtype, zero_point):
    inputs = {"i": np.array([0, 1, 2, 200, -3, 2**31 - 1, -(2**31), 2**40]).astype(dtype)}
    nodes = [("Cast", "i", "c", {"to": 1}), ("Sub", "oc", "d", {}), ("Mul", "dk", "r", {})]
    assert between_codes(nodes, inputs, {"o": f32(1), "k": f32(-3)}, 0.07, zero_point)[0] <= 1


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_masks_tables_and_odd_shapes(dtype):
    for name, case in odd_layers(dtype).items():
        graph = quantir.lower(case.model)
        assert not graph.floats, name
        steps = np.abs(run(graph, case.inputs)[0].astype(int) - run(case.model, case.inputs)[0])
        assert (np.median(steps) if name == "five axes" else steps.max()) <= 2, name  # three layers


@pytest.mark.parametrize("pads", [[2, 0], [1, 3], [4, 4]])
def test_a_transposed_convolution_that_is_cropped_past_its_kernel(pads):
    x, w = (codes(1, 3, 7), 0.1, 3), (codes(3, 2, 2), 0.01, 0)
    layer = Layer("ConvTranspose", x, w, f32([1, -1]), y=(0.2, 0), strides=[2], pads=pads)
    graph = quantir.lower(layer.model)
    assert not graph.floats
    assert layer.steps(layer.run(graph)) <= 1
