import ast
from pathlib import Path

import onnx
import pytest

import quantir
from examples import conv_accelerator
from tests.support import digits
from tests.support.float_networks import Net, branching_net


def uneven_net():
    net = Net(4, 11, 9)
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [0, 1, 2, 3]}
    net("Conv", "first", "x", net.random(6, 2, 3, 2), group=2, **window)
    net("Conv", "second", "first", net.random(4, 6, 2, 3), auto_pad="SAME_LOWER", strides=[2, 2])
    net("Conv", "y", "second", net.random(2, 4, 1, 1))
    return net


@pytest.mark.parametrize("options", [{}, {"format": "qoperator"}, {"symmetric": True}], ids=str)
@pytest.mark.parametrize(("build", "layers"), [(branching_net, 5), (uneven_net, 3)])
def test_every_convolution_matches_its_golden_vectors(build, layers, options, tmp_path, capsys):
    net = build()
    onnx.save(quantir.quantize(net.model(), net.batches(), **options), tmp_path / "model.onnx")
    conv_accelerator.main(tmp_path / "model.onnx")
    text = capsys.readouterr().out
    assert f"{layers} convolutions" in text
    assert "match the golden vectors" in text


def test_a_faulty_accelerator_is_caught_at_its_first_tensor(monkeypatch):
    right = conv_accelerator.requantize
    monkeypatch.setattr(conv_accelerator, "requantize", lambda **operands: right(**operands) | 1)
    with pytest.raises(SystemExit, match="'sums1_quantized' is the first"):
        conv_accelerator.main(digits.MODEL, digits.INPUTS)


def test_a_float_model_is_no_success():
    with pytest.raises(SystemExit, match="no convolution"):
        conv_accelerator.main(digits.FLOAT_MODEL)


def test_it_is_short_and_imports_only_public_names():
    source = Path(conv_accelerator.__file__).read_text("utf-8")
    assert len(source.splitlines()) < 100
    public = {"quantir": quantir.__all__, "quantir.ir": quantir.ir.__all__}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            assert {alias.name for alias in node.names} <= {"sys", "numpy", "quantir"}
        elif isinstance(node, ast.ImportFrom):
            assert {alias.name for alias in node.names} <= set(public[node.module])
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
