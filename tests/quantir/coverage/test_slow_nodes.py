"""`check` and `--profile` name the nodes that fall off a fast path, with the reason."""

import numpy as np
import onnx
import pytest
from onnx import helper

import quantir
from quantir.cli.main import main
from tests.support import digits
from tests.support.models import Case, make_model

X, SCALES = np.ones((1, 256), np.float32), np.ones((128, 8), np.float32)
CODES, SIZES = np.ones((128, 8, 16), np.uint8), {"K": 256, "N": 128, "block_size": 32}
NBITS, BNB4 = "com.microsoft.MatMulNBits", "com.microsoft.MatMulBnb4"
FLAT, ODD = (CODES.ravel(), SCALES.ravel()), (np.ones(32, np.uint8), np.ones(1, np.float32))


def slow(model):
    return {node.node: node.slow for node in quantir.check(model).nodes if node.slow}


def attention(*outputs):
    nodes = [
        helper.make_node("MatMul", ["q", "q"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["weights"]),
        helper.make_node("MatMul", ["weights", "q"], ["y"], "node"),
    ]
    return make_model(nodes, {"q": np.ones((2, 4, 4), np.float32)}, outputs)


@pytest.mark.parametrize(
    "model",
    [
        digits.MODEL,
        attention("y"),
        attention("y", "weights"),
        Case(NBITS, X, CODES, SCALES, **SIZES).model,
        Case(NBITS, X, CODES, SCALES, SCALES, **SIZES).model,
        Case(NBITS, X, CODES, SCALES, None, np.arange(256, dtype=np.int32) % 8, **SIZES).model,
        Case(BNB4, X, *FLAT, quant_type=1, **SIZES).model,
    ],
)
def test_nothing_is_said_of_fast_nodes(model):
    assert slow(model) == {}


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (
            Case(BNB4, X[:, :128], *FLAT, quant_type=1, transB=0, **SIZES).model,
            "span several columns",
        ),
        (
            Case(BNB4, X[:, :1], *ODD, quant_type=1, K=1, N=64, block_size=64).model,
            "computes the weights again",
        ),
        (Case("MatMul", X.astype(np.float64), X.T.astype(np.float64)).model, "float64 by float64"),
        (Case("Softmax", X.astype(np.float64)).model, "only in float32"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_near_miss_is_explained(model, reason, tmp_path, capsys):
    assert list(slow(model)) == ["node"]
    assert reason in slow(model)["node"]
    onnx.save(model, tmp_path / "m.onnx")
    for command in (["run", "--random", "--profile"], ["coverage"]):
        assert main([*command, str(tmp_path / "m.onnx")]) == 0
        assert reason in capsys.readouterr().out
