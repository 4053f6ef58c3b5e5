import numpy as np
import pytest
from onnx import TensorProto, helper

import quantir
from quantir.op_converters.registry import Converter, all_converters
from tests.support.chips import quantir_dump
from tests.support.models import make_model

f32 = np.float32
node = helper.make_node
KINDS = ["If", "Loop", "Scan"]


def body(nodes, inputs, outputs):
    def declared(name):
        kind = {"i": TensorProto.INT64, "go": TensorProto.BOOL}.get(name, TensorProto.FLOAT)
        return helper.make_tensor_value_info(name, kind, [] if name in ("i", "go") else None)

    return helper.make_graph(nodes, "body", [*map(declared, inputs)], [*map(declared, outputs)])


def holding(kind, rng, steps=3, function="Tanh"):
    """A model of one node whose subgraph multiplies, applies `function`, and quantizes."""
    nodes = [
        node("MatMul", ["state", "w"], ["a"], "product"),
        node(function, ["a"], ["b"], "function"),
        node("DynamicQuantizeLinear", ["b"], ["q", "s", "z"], "quantize"),
        node("DequantizeLinear", ["q", "s", "z"], ["next"], "dequantize"),
    ]
    inputs = {"x": rng.normal(size=(4, 8)).astype(f32)}
    if kind == "If":
        inputs["flag"], nodes[0].input[0] = np.array(False), "x"
        other = body([node("Neg", ["x"], ["r"])], [], ["r"])
        attributes = {"then_branch": other, "else_branch": body(nodes, [], ["next"])}
        operands = ["flag"]
    elif kind == "Loop":
        inputs["n"], operands = np.array(steps), ["n", "", "x"]
        attributes = {"body": body(nodes, ["i", "go", "state"], ["go", "next"])}
    else:
        inputs["rows"], operands = rng.normal(size=(8, steps)).astype(f32), ["x", "rows"]
        nodes[0].input[0] = "sum"
        nodes.insert(0, node("Add", ["state", "row"], ["sum"], "add"))
        scanning = {"num_scan_inputs": 1, "scan_input_axes": [1], "scan_input_directions": [1]}
        attributes = {"body": body(nodes, ["state", "row"], ["next"]), **scanning}
    holder = node(kind, operands, ["y"], "holder", **attributes)
    return make_model(
        [holder], inputs, ["y"], {"w": rng.normal(0, 0.4, (8, 8)).astype(f32)}
    ), inputs


@pytest.mark.parametrize("kind", KINDS)
def test_the_nodes_that_run_are_checked_one_by_one(kind, rng):
    result = quantir.compare(*holding(kind, rng))
    names = ["holder/product", "holder/function", "holder/quantize", "holder/dequantize", "holder"]
    assert [entry.name for entry in result.nodes][-5:] == names
    assert {entry.status for entry in result.nodes[:-1]} <= {"identical", "close"}
    assert result.ok


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_node_inside_is_named_and_saved(kind, rng, monkeypatch, tmp_path):
    versions = all_converters()["", "Tanh"]
    for version in versions:
        monkeypatch.setitem(versions, version, Converter(lambda b, x, /: b.clamp(x, -1, 1)))
    result = quantir.compare(*holding(kind, rng), save_case=tmp_path)
    assert [n.name for n in result.nodes[:-1] if n.status == "mismatch"] == ["holder/function"]
    assert quantir.load(tmp_path / "model.onnx").outputs[0].name == "b"


@pytest.mark.parametrize("kind", KINDS)
def test_a_dump_of_the_outer_result_is_judged(kind, rng):
    source = holding(kind, rng)
    y = quantir_dump(*source)["y"]
    assert quantir.compare(*source, against={"y": y * f32(1 + 1e-6)}).ok
    for wrong in (y * f32(1.2), y[::-1], y[:3], y * np.nan):
        assert quantir.compare(*source, against={"y": wrong}).first_mismatch


@pytest.mark.parametrize("kind", ["Loop", "Scan"])
def test_a_long_loop_says_what_was_left_out(kind, rng):
    assert "only up to iteration 16" in quantir.compare(*holding(kind, rng, 17)).nodes[-1].note
    assert "iteration" not in quantir.compare(*holding(kind, rng, 16)).nodes[-1].note


def test_nan_is_traced_into_a_branch_and_back_to_an_input():
    branch = body([node("Log", ["x"], ["a"], "log"), node("Neg", ["a"], ["b"])], [], ["b"])
    nodes = [node("If", ["flag"], ["y"], "if", then_branch=branch, else_branch=branch)]
    for x, origin in ((1, ""), (-1, "node 'if/log' (Log)"), (np.nan, "the input 'x'")):
        inputs = {"flag": np.array(True), "x": f32([x])}
        assert quantir.compare(make_model(nodes, inputs, ["y"]), inputs).nan_origin == origin
