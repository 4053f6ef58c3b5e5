"""What the pages and the terminal say, as far as that can be seen without a browser."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import quantir
from quantir.cli.main import main
from quantir.comparison.diagnosis.faults import Context, diagnose
from quantir.viewer.drawing import draw
from tests.support import digits
from tests.support.pages import broken_chip, channels_last, convolutions, dynamic_product
from tests.support.standard import parse


def signed(x):
    return (x ^ 128).view(np.int8) if x.dtype == np.uint8 else x


STORES = {
    "as ours": (lambda x: x, 1),
    "channels last": (channels_last, 3),
    "flat": (np.ravel, 1),
    "flat, channels last": (lambda x: channels_last(x).ravel(), 3),
    "signed, channels last": (lambda x: signed(channels_last(x)), 3),
    "signed and wide": (lambda x: signed(x).astype(np.int32), 1),
}


@pytest.mark.parametrize("rounding", [None, "double"])
@pytest.mark.parametrize("way", STORES)
def test_a_diagnosis_has_the_dumps_own_indices_axes_and_codes(way, rounding):
    store, axis = STORES[way]
    model, inputs, _ = convolutions(layers=3)
    graph = quantir.lower(model, rounding=rounding) if rounding else model
    right = {
        name: x for name, x in quantir.load(graph).dump(inputs).items() if name in ("t1", "t2")
    }
    wrong = {**right, "t2": right["t2"].copy()}
    wrong["t2"][:, 3] ^= 16
    dump = {name: store(x) for name, x in wrong.items()}
    result = quantir.compare(model, inputs, against=dump, rounding=rounding)
    diagnosis = result.first_mismatch.diagnosis
    assert f"channel 3 of 144, on axis {axis}" in diagnosis.text
    assert ("flat buffer was read as" in diagnosis.text) == ("flat" in way)
    assert (diagnosis.heatmaps[-1].axes, diagnosis.heatmaps[-1].worst) == ((axis,), (3,))
    assert len(diagnosis.examples) == 3
    for example in diagnosis.examples:
        assert example.found == dump["t2"][example.index]
        assert example.expected == store(right["t2"])[example.index]


def test_swapped_axes_are_named_as_the_dump_has_them():
    model, inputs, _ = convolutions(layers=3)
    right = quantir.load(model).dump(inputs)
    dump = {name: channels_last(right[name]) for name in ("t1", "t2")}
    dump["t2"] = dump["t2"].swapaxes(1, 2).reshape(dump["t2"].shape)
    diagnosis = quantir.compare(model, inputs, against=dump).first_mismatch.diagnosis
    assert "in the order [0, 2, 1, 3]." in diagnosis.text


@pytest.mark.parametrize("shape", [(1, 144, 4, 4), (1, 3000, 2, 2), (70, 144), (2, 5, 1000)])
def test_a_heatmap_never_averages_a_channel_with_its_neighbours(shape):
    expected = np.zeros(shape, np.uint8)
    found, axis = expected.copy(), 1 if len(shape) == 4 else -1
    np.moveaxis(found, axis, 0)[3] = 9
    strip = diagnose(expected, found, Context()).heatmaps[-1]
    assert (strip.sizes, strip.worst, strip.as_bad) == ((shape[axis],), (3,), 1)
    assert {at: x for at, x in enumerate(strip.shares[0]) if x} == {3 // strip.spans[0]: 1}


def test_a_difference_names_its_tensor_unless_that_is_the_result(capsys):
    assert main([*broken_chip("t1:accumulator")[1], "--html", "p.html"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.count("in 30 of 4320, in 't1:accumulator'") == 2  # the verdict and the table
    assert "<small>in t1:accumulator</small>" in Path("p.html").read_text("utf-8")
    assert main(broken_chip("t4")[1]) == 1
    assert "'t4'" not in capsys.readouterr().out


def test_every_scale_of_an_axis_is_listed_but_only_the_first_of_other_constants():
    model, scales = dynamic_product()
    tensors = {x["label"]: x["elements"] for x in draw(quantir.from_onnx(model))["tensors"]}
    assert np.array_equal(np.float32(tensors["$w_scale"].split(", ")), scales)
    assert tensors["$bias"].split(", ")[16:] == ["… 368 more"]


@pytest.mark.parametrize("channels", [144, 1280])
def test_weights_carry_their_scales(channels):
    model, _, scales = convolutions(channels)
    weights = next(x for x in draw(quantir.from_onnx(model))["tensors"] if x["label"] == "$w")
    assert np.array_equal(np.float32(weights["scales"].split(", ")), scales)
    assert not weights["zero_points"]


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_only_a_depthwise_convolution_is_called_so(layout):
    for model, count in ((convolutions()[0], 2), (digits.MODEL, 0)):
        graph = quantir.lower(model, rounding="double", layout=layout)
        assert str(draw(graph)).count("(depthwise)") == count


def test_titles_name_files_and_no_page_has_a_whole_path(tmp_path):
    broken_chip()
    model = onnx.load("net.onnx")
    model.graph.name = str(tmp_path / "exported.onnx")
    Path("zoo").mkdir()
    onnx.save(model, "zoo/net.onnx")
    onnx.save(parse("g (float[2] x) => (y) { y = Mystery(x) }"), "zoo/blocked.onnx")
    net, chip = tmp_path / "zoo" / "net.onnx", tmp_path / "chip.npz"
    for title, command in {
        "net.onnx: quantir show": ["show", net],
        "net.onnx against chip.npz: quantir compare": [
            "compare",
            net,
            "inputs.npz",
            "--against",
            chip,
        ],
        "Coverage of net.onnx on tosa": ["coverage", net, "--target", "tosa"],
        "Coverage of zoo": ["coverage", net.parent],
    }.items():
        main([*map(str, command), "--html", "p.html"])
        page = Path("p.html").read_text("utf-8")
        assert f"<title>{title}</title>" in page
        assert tmp_path.name not in page
