import numpy as np
import pytest

import quantir
from quantir.quantizer import Range
from tests.support.float_networks import (
    Net,
    decibels,
    joined,
    primitives,
    scale_of,
    stored_arrays,
    summarized,
)


def scales(net, highs, **options):
    """Quantize with each tensor's range from 0 to its `high`, and read those highs back."""
    ranges = {name: Range(0, high) for name, high in {"x": 1, **highs}.items()}
    model = quantir.quantize(net.model(), ranges=ranges, **options)
    return [round(scale_of(model, name) * 255) for name in highs]


@pytest.mark.parametrize(
    ("op_type", "policy", "expected"),
    [
        ("Concat", "largest_input", [8, 8, 8]),
        ("Concat", "output", [5, 5, 5]),
        ("Concat", "none", [2, 8, 5]),
        ("Add", "largest_input", [8, 8, 5]),
        ("Add", "output", [5, 5, 5]),
        ("Add", "none", [2, 8, 5]),
    ],
)
def test_policies_of_joins(op_type, policy, expected):
    net = Net(2, 4, 4)
    attributes = {"axis": 1} if op_type == "Concat" else {}
    net(op_type, "y", net.conv("a", "x", 2, 2), net.conv("b", "x", 2, 2), **attributes)
    assert scales(net, {"a": 2, "b": 8, "y": 5}, align={op_type: policy}) == expected


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "GlobalAveragePool"])
@pytest.mark.parametrize(
    ("policy", "expected"), [("largest_input", [8, 8]), ("output", [5, 5]), ("none", [8, 5])]
)
def test_policies_of_pools(op_type, policy, expected):
    net = Net(2, 4, 4)
    attributes = {} if op_type.startswith("Global") else {"kernel_shape": [2, 2]}
    net(op_type, "y", net.conv("a", "x", 2, 2), **attributes)
    assert scales(net, {"a": 8, "y": 5}, align=policy) == expected


def chained():
    """`a` meets the widest tensor, `c`, only by way of two joins that share `b`."""
    net = Net(2, 4, 4)
    a, b, c = (net.conv(name, "x", 2, 2, gain) for name, gain in zip("abc", (1, 2, 9), strict=True))
    left = net.conv("left", net("Concat", "ab", a, b, axis=1), 4, 2)
    net("Add", "y", left, net.conv("right", net("Concat", "bc", b, c, axis=1), 4, 2))
    return net


def test_a_group_reaches_through_shared_tensors():
    highs = {"a": 1, "b": 2, "c": 9, "ab": 2, "bc": 9, "left": 3, "right": 4, "y": 5}
    assert scales(chained(), highs) == [9, 9, 9, 9, 9, 3, 4, 5]


@pytest.mark.parametrize("policy", ["largest_input", "output"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_node_order_does_not_matter(rng, policy, per_channel):
    net = chained()
    batches, options = net.batches(), {"align": policy, "per_channel_activations": per_channel}
    expected = quantir.load(quantir.quantize(net.model("y"), batches, **options)).run(batches[0])
    for _ in range(4):
        rng.shuffle(net.nodes)
        model = quantir.quantize(net.model("y"), batches, **options)
        np.testing.assert_array_equal(quantir.load(model).run(batches[0])["y"], expected["y"])


@pytest.mark.parametrize("format", ["qdq", "qoperator"])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("axis", [1, 2])
def test_an_aligned_concat_is_a_plain_copy(format, per_channel, axis):
    net = Net(2, 4, 4)
    net("Concat", "joined", net.conv("a", "x", 2, 2), net.conv("b", "x", 2, 2, 5), axis=axis)
    net.conv("y", "joined", 4 // axis, 2)
    batches, options = net.batches(), {"format": format, "per_channel_activations": per_channel}
    model = quantir.quantize(net.model(), batches, **options)
    graph = quantir.from_onnx(model)
    makers = {op.output: op.primitive.name for op in graph.ops}
    (concat,) = (op for op in graph.ops if op.primitive.name == "concat")
    assert [makers[value] for value in concat.inputs] == ["requantize"] * 2
    assert primitives(model).count("quantize") == 1
    assert decibels(model, net.model(), joined(batches)) > 30
    apart = quantir.quantize(net.model(), batches, align="none", **options)
    assert primitives(apart).count("quantize") > 1


def test_per_channel_concat_keeps_a_narrow_input_narrow():
    net = Net(2, 4, 4)
    net("Concat", "joined", net.conv("a", "x", 2, 2), net.conv("b", "x", 2, 2, 20), axis=1)
    net("Conv", "y", "joined", np.reshape([1, 1, 0.05, 0.05], (4, 1, 1, 1)), group=4)
    ratios = summarized(net.model(), net.batches())[1].ranges["joined"].ratios
    assert ratios[:2].max() < ratios[2:].min() / 4


@pytest.mark.parametrize("op_type", ["Add", "Concat"])
def test_an_input_that_stays_float_joins_no_group(op_type):
    net = Net(2, 4, 4)
    attributes = {"axis": 1} if op_type == "Concat" else {}
    net(op_type, "y", net.conv("a", "x", 2, 2), net("Exp", "huge", "x"), **attributes)
    model = quantir.quantize(
        net.model(),
        ranges={"x": Range(0, 1), "a": Range(0, 2), "huge": Range(0, 1e9), "y": Range(0, 1e9)},
        align="largest_input",
    )
    assert round(scale_of(model, "a") * 255) == 2
    assert "huge_scale" not in stored_arrays(model)


def test_shapes_and_indices_are_never_quantized():
    net = Net(2, 4, 4)
    sizes = net("Gather", "sizes", net("Shape", "shape", net.conv("a", "x", 2, 2)), [0])
    target = net("Concat", "target", net("Add", "same", sizes, [0]), [-1], axis=0)
    net("Gather", "y", net("Reshape", "flat", "a", target), [3, 1, 30], axis=1)
    batches = net.batches()
    model = quantir.quantize(net.model(), batches, align="largest_input")
    assert scale_of(model, "a") == scale_of(model, "flat") == scale_of(model, "y")
    assert not {f"{name}_scale" for name in ("sizes", "same", "target")} & set(stored_arrays(model))
    assert decibels(model, net.model(), batches[0]) > 30
