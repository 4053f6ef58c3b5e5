import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import quantir
from quantir.cli.main import main
from quantir.runtime import primitives as p
from tests.support import digits
from tests.support.models import assert_identical, make_model

INPUTS = {"x": np.ones((2, 1500, 4), np.float32), "z": np.ones((2, 1, 4), np.float32)}


def model():
    """Numbers the positions as old exporters do, through a tensor too large to fold at once."""
    one = numpy_helper.from_array(np.ones(1, np.int64))
    nodes = [
        helper.make_node("Shape", ["x"], ["length"], start=1, end=2),
        helper.make_node("ConstantOfShape", ["length"], ["ones"], value=one),
        helper.make_node("NonZero", ["ones"], ["row"]),
        helper.make_node("Transpose", ["row"], ["column"]),
        helper.make_node("Cast", ["column"], ["positions"], to=TensorProto.FLOAT),
        helper.make_node("Add", ["z", "positions"], ["sum"]),
        helper.make_node("Shape", ["sum"], ["shape"]),
        helper.make_node("Reshape", ["x", "shape"], ["same"]),
        helper.make_node("Mul", ["same", "sum"], ["y"]),
    ]
    return make_model(
        nodes, INPUTS, ["y"], shapes={"x": ["batch", "n", 4], "z": ["batch", None, 4]}
    )


@pytest.mark.parametrize(
    "shapes",
    [
        {"batch": 2, "n": np.int64(1500), "z:1": 1},
        {"x": (2, 1500, 4), "z": [2, 1, 4]},
        {"batch": 2, "n": 7, "z:1": 1, "x": (2, 1500, 4)},
    ],
)
@pytest.mark.parametrize("converted", [False, True])
def test_every_value_is_static_and_the_shape_arithmetic_is_gone(shapes, converted):
    source = quantir.from_onnx(model()) if converted else model()
    graph = quantir.from_onnx(source, shapes=shapes)
    assert {op.primitive for op in graph.ops} <= {p.ADD, p.MUL, p.RESHAPE}
    assert {op.output.shape for op in graph.ops} == {(2, 1500, 4)}
    expected = quantir.load(model()).run(INPUTS).values()
    exported = quantir.export(source, shapes=shapes)
    assert "Shape" not in {node.op_type for node in exported.graph.node}
    for loaded in (quantir.load(source, shapes=shapes), quantir.load(exported)):
        assert [info.shape for info in loaded.inputs] == [x.shape for x in INPUTS.values()]
        assert_identical(loaded.run(INPUTS).values(), expected)
    assert len(quantir.check(source, shapes=shapes).nodes) < len(quantir.check(source).nodes)


def test_other_sizes_stay_free():
    loaded = quantir.load(model(), shapes={"batch": 2})
    assert [info.shape for info in loaded.inputs] == [(2, "n", 4), (2, None, 4)]
    with pytest.raises(quantir.InputError, match=r"expected float32\[2, n, 4\]"):
        loaded.run({name: x[:1] for name, x in INPUTS.items()})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"bacth": 1}, "no dimension 'bacth'; they have 'batch', 'n', 'z:1'"),
        ({"y": (1, 2)}, "no input 'y'; it has x, z"),
        ({"x": (1, 2)}, r"is \[batch, n, 4\], and cannot be \[1, 2\]"),
        ({"x": (1, 2, 5)}, "cannot be"),
        ({"x": (1, -1, 4)}, "whole number from 0 up, not -1"),
        ({"n": 1.5}, "whole number"),
        ({"n": "8"}, "whole number"),
        ([1, 2], "must be a dict"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(shapes, message):
    with pytest.raises(quantir.InputError, match=message):
        quantir.load(model(), shapes=shapes)


@pytest.mark.parametrize("command", [["show"], ["coverage"], ["export", "-o", "out.onnx"]])
def test_the_commands_take_dim(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*command, digits.MODEL, "--dim", "batch=3"]) == 0
    assert "batch" not in capsys.readouterr().out
    assert main([*command, digits.MODEL, "--dim", "bach=3"]) == 2
    assert "no dimension 'bach'" in capsys.readouterr().err
