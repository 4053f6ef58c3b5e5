"""Version 2 of the target file, and that `check` and `partition` agree about a target."""

import tomllib

import numpy as np
import pytest
from onnx.helper import make_node

import quantir
from quantir import ir
from quantir.cli.main import main
from quantir.ir import primitives as p
from tests.support import digits
from tests.support.integer_networks import IntegerNetwork
from tests.support.models import Case, assert_identical, make_model
from tests.support.standard import parse

F = np.float32
CHIP = """
[[primitives.conv_integer]]
attributes.group = [1]
attributes.kernel = { max = 7 }
stored = ["w"]
[[primitives.conv_integer]]
attributes.group = ["depthwise"]
attributes.kernel = [[3, 3]]
"""


def target(text, head=""):
    return tomllib.loads(f"version = 2\n{head}\n[primitives]\nrequantize = {{}}\n{text}")


def conv(kernel=3, group=1, w_scale=(0.5,), w_zero=0, **options):
    w = np.arange(4 * 4 // group * kernel**2).astype(np.int8).reshape(4, -1, kernel, kernel)
    x = np.ones((1, 4, 9, 9), np.int8), F(1), np.int8(3)
    zeros = np.full(len(w_scale), w_zero, np.int8)
    return Case("QLinearConv", *x, w, F(w_scale), zeros, F(9), np.int8(0), group=group, **options)


def reasons(model, chip):
    return [x for node in quantir.check(model, target=chip).placement.host for x in node.reasons]


def reason(case, text, head=""):
    return "; ".join(reasons(case.model, target(text, head)))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (conv(7), ""),
        (conv(3, 4), ""),
        (conv(9), "conv_integer: kernel is [9, 9], not at most 7"),
        (conv(5, 4), "conv_integer: kernel is [5, 5], not [3, 3]"),
        (conv(3, 2), "conv_integer: group is 2, not 1"),
        (conv(fed=(0, 3)), "conv_integer: w is computed at run time, not stored"),
    ],
)
def test_one_alternative_must_fit(case, expected):
    assert reason(case, CHIP) == expected
    (other_order := target(CHIP))["primitives"]["conv_integer"].reverse()
    assert "".join(reasons(case.model, other_order)) == expected


CHANNELS = (1, 2, 3, 4)


@pytest.mark.parametrize(
    ("line", "good", "bad", "expected"),
    [
        ("values.w_zero_point = 0", {}, {"w_zero": 2}, "w_zero_point is 2, not 0"),
        ("values.w_zero_point = 0", {}, {"fed": (0, 5)}, "is computed at run time, not 0"),
        ("values.w = { min = -127 }", {"kernel": 1}, {}, "w is from -128 to 127, not at least"),
        ("scales = 'per-tensor'", {"w_scale": [2] * 4}, {"w_scale": CHANNELS}, "w is per-channel"),
        ("scales.w = 'per-channel'", {"w_scale": CHANNELS}, None, ""),
        ("elements.w = { max = 144 }", {}, {"kernel": 5}, "w's number of elements is 400"),
        (
            "shape = { max = 9 }",
            {},
            {"pads": [2] * 4},
            "y's shape is [1, 4, 11, 11], not at most 9",
        ),
        ("shape = { max = 9 }", {}, {"symbolic": True}, "x's shape is [open, open, open, open]"),
        ("shape.w = [[{}, { multiple_of = 4 }, {}, {}]]", {}, {"group": 2}, "a multiple of 4"),
        (
            "attributes.strides = [[1, { max = 2 }]]",
            {"strides": [1, 2]},
            {"strides": [2, 2]},
            "[2,",
        ),
        ("attributes.auto_pad = 'same_upper'", {"pads": [1] * 4}, {}, "auto_pad is notset"),
        ("attributes.auto_pad = 'same_upper'", {"auto_pad": "SAME_UPPER"}, None, ""),
    ],
)
def test_a_constraint(line, good, bad, expected):
    assert reason(conv(**good), f"conv_integer.{line}") == ""
    assert bad is None or expected in reason(conv(**bad), f"conv_integer.{line}")


def test_a_limit_on_every_tensor():
    assert reason(conv(), "conv_integer = {}", "tensors.rank = { max = 4 }") == ""
    assert "x's rank is 4, not 2 or 3" in reason(
        conv(), "conv_integer = {}", "tensors.rank = [2, 3]"
    )


def test_scales_are_seen_behind_a_rescale_and_in_blocks():
    text, head = "rescale = {}\nconv_integer.scales = 'per-tensor'", "rounding = 'single'"
    assert reason(conv(), text, head) == ""
    assert "w is per-channel" in reason(conv(w_scale=CHANNELS), text, head)
    blocks = Case("DequantizeLinear", np.ones((2, 4), np.int8), F([[1, 2], [3, 4]]), block_size=2)
    assert "x is per-block" in reason(blocks, "dequantize.scales = 'per-channel'")


def test_the_layout():
    text = "conv_integer = {}\nrescale = {}\ntranspose = {}"
    with pytest.raises(quantir.InputError, match="layout needs a rounding"):
        quantir.Target.load(content := target(text, "layout = 'nhwc'"))
    chip = quantir.Target.load(content, rounding="double")
    split = ir.partition(quantir.from_onnx(conv().model), chip)
    assert [op.primitive for op in split.ops] == [p.REGION]
    assert len(ir.match(split, p.CONV_INTEGER(channels_last=True))) == 1


def test_a_rounding_is_stated_once(tmp_path):
    (path := tmp_path / "chip.toml").write_text("version = 1\nprimitives = ['rescale']")
    arguments = ["coverage", digits.MODEL, "--target", str(path), "--rounding", "single"]
    assert main(arguments) == 1
    path.write_text("version = 2\nrounding = 'double'\nprimitives = ['rescale']")
    assert main(arguments) == 2


@pytest.mark.parametrize("seed", range(12))
def test_the_split_is_the_reported_one_and_gives_the_same_bits(seed, rng):
    network, rounding = IntegerNetwork(seed), [None, "single", "double"][seed % 3]
    listed = [each for each in sorted(p.CORE, key=str) if rng.random() < 0.8] + [p.TABLE]
    content = {"version": 2, "primitives": list(map(str, listed))}
    chip = quantir.Target.load(content, rounding=rounding)
    split = ir.partition(graph := quantir.from_onnx(network.model), chip)
    placement = quantir.check(network.model, target=chip).placement
    regions = [op.attributes["body"] for op in split.ops if op.primitive is p.REGION]
    on_host = {
        op.origin.name or op.origin.output for op in split.ops if op.primitive is not p.REGION
    }
    assert (len(regions), on_host) == (placement.regions, {node.node for node in placement.host})
    assert {op.primitive for region in regions for op in region.walk()} <= set(listed)
    whole = quantir.lower(graph, rounding=rounding) if rounding else graph
    assert_identical(*(list(quantir.load(x).run(network.inputs).values()) for x in (split, whole)))


def test_version_1_can_take_a_kernel_of_open_size():
    case = Case(
        "Conv", np.ones((1, 2, 5, 5), F), np.ones((3, 2, 2, 2), F), fed=(0, 1), symbolic=True
    )
    for names, on_host in ((["conv_any_kernel"], 0), (["conv"], 1)):
        report = quantir.check(case.model, target={"version": 1, "primitives": names})
        assert len(report.placement.host) == on_host


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"attributes": {"group": [2]}, "types": {"x": "uint8", "w": "int8"}}, None),
        ({"attributes": {"group": [1]}}, "group is 2, not 1"),
        ({"types": {"w": "uint8"}}, "w is int8, not uint8"),
    ],
)
def test_version_1_limits_an_open_kernel_and_excuses_no_more(entry, expected):
    x, w = (np.ones((1, 4, 5, 5), np.uint8), F(1), np.uint8(3)), np.ones((4, 2, 2, 2), np.int8)
    rest = F(1), np.int8(0), F(9), np.uint8(0)
    model = Case("QLinearConv", *x, w, *rest, group=2, fed=(0, 3), symbolic=True).model
    *own, last = reasons(model, {"version": 1, "primitives": {"conv_integer_any_kernel": entry}})
    assert own == [f"conv_integer_any_kernel: {expected}"] * bool(expected)
    assert last.startswith("the target has no requantize")


def test_version_1_limits_the_type_of_a_sequence():
    model = parse("g (float[2] x) => (y) { y = SequenceConstruct(x) }")
    for dtype, expected in (("float32", []), ("int8", ["sequence: dtype is float32, not int8"])):
        entries = {name: {"attributes": {"dtype": [dtype]}} for name in ("sequence", "optional")}
        assert reasons(model, {"version": 1, "primitives": entries}) == expected


def layer(*tail, operator="Conv", scales=CHANNELS, **attributes):
    """A QDQ layer whose result is `t`. The last node of `tail` makes the model's."""
    axis = int(operator == "ConvTranspose")
    nodes = [
        make_node("DequantizeLinear", ["x", "s", "z"], ["real"]),
        make_node("DequantizeLinear", ["w", "scales"], ["weights"], axis=axis),
        make_node(operator, ["real", "weights"], ["t"], pads=[1] * 4, **attributes),
        *tail,
    ]
    w = np.arange(-72, 72).astype(np.int8).reshape(4, 4, 3, 3)
    stored = {"s": F(0.5), "z": np.int8(0), "w": w, "scales": F(scales) / 64}
    return make_model(nodes, {"x": np.ones((1, 4, 6, 6), np.int8)}, nodes[-1].output, stored)


def quantized(name):
    return make_node("QuantizeLinear", [name, "s", "z"], ["y"])


def chip_with(entries, **head):
    primitives = {str(each): {} for each in (*p.CORE, p.RESCALE, p.REQUANTIZE, p.DILATE)}
    return {"version": 2, "primitives": primitives | entries, **head}


@pytest.mark.parametrize("head", [{}, {"rounding": "single", "layout": "nhwc"}])
@pytest.mark.parametrize(
    "tail",
    [
        [],
        [quantized("t")],
        [make_node("Sigmoid", ["t"], ["u"]), quantized("u")],
        [make_node("Add", ["t", "real"], ["u"]), quantized("u")],
    ],
)
def test_scales_are_seen_whatever_applies_them(tail, head):
    def faults(scales, operand):
        entry = {"scales": {operand: "per-tensor"}}
        chip = chip_with({"conv_integer": entry, "matmul_integer": entry}, **head)
        return [x for x in reasons(layer(*tail, scales=scales), chip) if "per-channel" in x]

    assert faults(CHANNELS, "w")
    assert not faults([2] * 4, "w")
    assert not faults(CHANNELS, "x")


def test_the_scales_of_a_layers_end():
    model = layer(quantized("t"))
    for name, operand, head in (("requantize", "w", {}), ("rescale", "x", {"rounding": "single"})):
        for scales, expected in (("per-tensor", [operand]), ({"y": "per-tensor"}, [])):
            chip = {"version": 2, "primitives": {"conv_integer": {}, name: {"scales": scales}}}
            assert [x.split()[1] for x in reasons(model, chip | head)] == expected


def test_a_chip_with_a_rounding_takes_floats_only_by_name():
    model = parse("g (float[2] x) => (y) { a = Add(x, x) y = Softmax(a) }")
    names = ["add", "reduce", "sub", "exp", "div"]

    def placed(entry, version=2):
        content = {"version": version, "primitives": dict.fromkeys(names, entry)}
        chip = quantir.Target.load(content, rounding="single")
        placement = quantir.check(model, target=chip).placement
        return [[x.operator for x in nodes] for nodes in (placement.host, placement.in_floats)]

    assert placed({}) == [["Add", "Softmax"], []]
    assert placed({"types": ["float32"]}) == placed({}, 1) == [[], ["Add", "Softmax"]]


@pytest.mark.parametrize(
    ("limit", "taken"),
    [({"max": 1}, [0, 1]), ({"min": -2}, [2, 3]), ({"min": -1, "max": 0}, [0, 3]), (-1, [3])],
)
def test_an_axis_counts_from_either_end(limit, taken):
    chip, x = (
        {"version": 2, "primitives": {"concat": {"attributes": {"axis": limit}}}},
        F([[[[1]]]]),
    )
    for axis in range(-4, 4):
        model = Case("Concat", x, x, axis=axis).model
        assert (not reasons(model, chip)) == (axis % 4 in taken)


def test_a_limit_on_tensors_holds_for_an_operand_unless_it_is_stored():
    x, w, head = np.ones((1, 8), F), np.ones((8, 8), F), "tensors.elements = { max = 8 }"
    assert reason(Case("MatMul", x, w), "matmul = {}", head) == ""
    assert "w's number of elements" in reason(Case("MatMul", x, w, fed=(0, 1)), "matmul = {}", head)


def test_a_region_keeps_what_was_judged_with_weights_that_the_host_makes():
    nodes = [make_node("DequantizeLinear", ["w", "s"], ["v"]), make_node("Conv", ["x", "v"], ["y"])]
    stored = {"w": np.ones((16, 16, 3, 3), np.int8), "s": F(0.5)}
    model = make_model(nodes, {"x": np.ones((1, 16, 4, 4), F)}, ["y"], stored)
    entries = {"conv": {"stored": ["w"], "types": ["float32"]}}
    chip = {"version": 2, "rounding": "single", "layout": "nhwc", "primitives": entries}
    split = ir.partition(quantir.from_onnx(model), quantir.Target.load(chip))
    (region,) = (op.attributes["body"] for op in split.ops if op.primitive is p.REGION)
    assert [op.primitive for op in region.ops] == [p.CONV]


def test_a_change_of_layout_is_not_the_layers_fault():
    entries = {"conv_integer": {}, "rescale": {}}
    chip = {"version": 2, "rounding": "single", "layout": "nhwc", "primitives": entries}
    placement = quantir.check(layer(quantized("t")), target=chip).placement
    assert [(x.operator, x.node) for x in placement.host] == [("layout change", x) for x in "xy"]
    assert placement.on_target["Conv"] == 1
    del entries["conv_integer"]
    assert "the target has no conv_integer" in reasons(layer(quantized("t")), chip)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("chip", [chip_with({}), chip_with({}, rounding="single"), "tflite"])
def test_a_transposed_convolution_counts_no_inserted_zeros(chip, stride):
    model = layer(quantized("t"), operator="ConvTranspose", strides=[stride] * 2)
    assert quantir.check(model, target=chip).placement.multiply_adds == (4 * 6 * 6) * (4 * 3 * 3)
