import json
import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import quantir
from quantir.cli.main import main
from quantir.coverage.placement import Compiler, Verdict
from quantir.coverage.target import BUILT_IN
from tests.support.memory import peak_memory
from tests.support.models import make_model

X = {"x": np.zeros((2, 4), np.float32)}


def save(path, *op_types):
    nodes = [make_node(op_type, ["x"], [f"y{i}"]) for i, op_type in enumerate(op_types)]
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(make_model(nodes, X, ["y0"]), path)


@pytest.fixture
def zoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "zoo" / "a.onnx", "Rare", "Rare", "Rare", "Common")
    save(tmp_path / "zoo" / "fine.onnx", "Relu")
    save(tmp_path / "zoo" / "more" / "b\x1b.ONNX", "Common")
    return tmp_path / "zoo"


def coverage(capsys, *arguments):
    return main(["coverage", "--json", *arguments]), json.loads(capsys.readouterr().out)


def test_blockers_are_ranked_by_models_and_not_by_nodes(zoo, capsys):
    status, result = coverage(capsys, "zoo")
    assert (status, result["version"], result["ok"]) == (1, 1, False)
    assert result["importable"] == ["zoo/fine.onnx"]
    assert [
        (b["operator"], b["models"], b["only_blocker_of"], b["occurrences"])
        for b in result["blockers"]
    ] == [("Common", result["blocked"], 1, 2), ("Rare", ["zoo/a.onnx"], 0, 3)]
    assert main(["coverage", "zoo"]) == 1
    text = capsys.readouterr().out
    assert "1 of 3" in text
    assert "    2      1  Common: there is no converter" in text
    assert "quantir new-converter Rare --from zoo/a.onnx" in text
    assert "\x1b" not in text


def test_what_is_no_model_is_reported_and_the_rest_is_checked(zoo, capsys):
    (zoo / "0.onnx").write_text("<html>")
    (zoo / "gone.onnx").symlink_to("nowhere")
    os.mkdir("empty")
    status, result = coverage(capsys, "absent.onnx", "empty", "zoo")
    assert (status, len(result["blocked"]), len(result["importable"])) == (2, 2, 1)
    assert set(result["errors"]) == {"absent.onnx", "empty", "zoo/0.onnx", "zoo/gone.onnx"}
    assert "HTML" in result["errors"]["zoo/0.onnx"]
    assert main(["coverage", "zoo/fine.onnx", "empty"]) == 2
    assert "could not check path 'empty'" in capsys.readouterr().err


def test_a_crash_costs_only_its_own_model(monkeypatch):
    def crashing(graph, rounding):
        return graph, {"g": Verdict({})}[graph.output_names[0]]

    monkeypatch.setitem(BUILT_IN, "crashing", Compiler(crashing))
    good = make_model([make_node("Relu", ["x"], ["g"])], X, ["g"])
    result = quantir.check({"bad": make_model([], X, ["x"]), "good": good}, target="crashing")
    assert result.importable == ["good"]
    assert "KeyError" in result.errors["bad"]


def test_each_model_counts_once_and_nothing_else_does(zoo, capsys):
    save(zoo / ".cache" / "hidden.onnx", "Common")
    (zoo / "same.onnx").symlink_to("a.onnx")
    (zoo / "more" / "up").symlink_to(zoo)
    (zoo / "notes.txt").touch()
    os.mkfifo(zoo / "pipe.onnx")
    assert coverage(capsys, "zoo", "./zoo/a.onnx")[1]["blocked"] == [
        "zoo/a.onnx",
        "zoo/more/b\x1b.ONNX",
    ]


def test_the_form_depends_on_the_arguments_and_not_on_what_is_found(zoo, capsys):
    save(zoo.parent / "one" / "model.onnx", "Relu")
    status, result = coverage(capsys, "one")
    assert (status, result["ok"], result["importable"]) == (0, True, ["one/model.onnx"])
    fields = ["version", "ok", "blockers", "nodes", "placement", "next"]
    assert list(coverage(capsys, "one/model.onnx")[1]) == fields


def test_the_names_of_tensors_do_not_keep_a_blocker_apart(tmp_path):
    for name in "ab":
        node = make_node("Relu", ["x", name], [f"y{name}"])
        model = make_model([node], X | {name: X["x"]}, node.output)
        model.graph.input.append(helper.make_tensor_value_info(name * 2, TensorProto.STRING, []))
        onnx.save(model, tmp_path / f"{name}.onnx")
    assert {b.reason: len(b.models) for b in quantir.check(tmp_path).blockers} == {
        "tensors of type string are not supported; export the model without its tokenizer or text"
        " labels": 2,
        "input 1 is not supported": 2,
    }


@pytest.mark.parametrize("op_type", ["Relu", "Unheard"])
def test_memory_does_not_grow_with_the_number_of_models(tmp_path, op_type):
    weight = np.ones((4, 250_000), np.float32)
    nodes = [make_node("MatMul", ["x", "w"], ["h"]), make_node(op_type, ["h"], ["y"])]
    for index in range(12):
        onnx.save(make_model(nodes, X, ["y"], {"w": weight}), tmp_path / f"{index}.onnx")
    quantir.check(tmp_path / "0.onnx")  # imports the converters
    with peak_memory() as peak:
        result = quantir.check(tmp_path)
    assert len(result.importable + result.blocked) == 12
    assert peak() < 3 * weight.nbytes
