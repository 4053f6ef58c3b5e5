import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantir
from quantir import ir
from quantir.cli.main import main
from quantir.coverage.placement import Compiler, Verdict
from quantir.coverage.target import BUILT_IN
from tests.support import digits
from tests.support.standard import parse

NPU = str(Path(digits.FOLDER).parent / "npu.toml")
CHAIN = parse("""g (float[batch, 3] x, float[3, 3] w, float[3, 1] v) => (y) {
    a = MatMul(x, w)
    b = Erf(a)
    y = Einsum <equation = "ij,jk->ki"> (b, v)
}""")
BRANCHES = parse("""g (float[2] x, bool flag) => (y) {
    y = If(flag) <
        then_branch = t () => (c) { a = Exp(x) b = Erf(a) c = Exp(b) },
        else_branch = e () => (d) { d = Exp(x) }
    >
}""")


def placed(model, *primitives, **options):
    target = {"version": 1, "primitives": primitives}
    return quantir.check(model, target=target, **options).placement


def test_what_stays_on_the_host_and_its_share():
    placement = placed(CHAIN, "matmul", shapes={"batch": 2})
    assert [(n.node, n.operator, n.reasons, n.multiply_adds) for n in placement.host] == [
        ("b", "Erf", ["the target has no erf"], 0),
        ("y", "Einsum", ["the target has no einsum (decomposed, it fails at transpose)"], 6),
    ]
    assert (placement.multiply_adds, placement.host_share, placement.regions) == (24, 0.25, 1)
    assert placed(CHAIN, "matmul", "einsum").regions == 2


def test_a_node_that_is_partly_taken_counts_only_the_hosts_part():
    placement = placed(digits.MODEL, "conv_integer", "matmul_integer", shapes={"batch": 1})
    assert any("no requantize" in node.reasons[0] for node in placement.host)
    assert (placement.host_multiply_adds, placement.multiply_adds) == (0, 80896)


def test_control_flow_is_taken_only_with_its_whole_body():
    placement = placed(BRANCHES, "if", "exp")
    assert [(node.operator, *node.reasons) for node in placement.host] == [
        ("If", "a part of its body stays on the host"),
        ("Erf", "the target has no erf"),
    ]
    assert placement.regions == 3
    assert placed(BRANCHES, "exp", "erf").regions == 2
    whole = placed(BRANCHES, "if", "exp", "erf")
    assert (whole.host, whole.regions) == ([], 1)


def test_a_graph_that_was_built_by_hand_or_is_partitioned_already():
    b = ir.Builder()
    x = b.input("x", np.float32, [2, 2])
    graph = b.finish({"y": b.add(b.matmul(x, x), x)})
    assert [node.operator for node in placed(graph, "add").host] == ["matmul"]
    placement = placed(ir.partition(graph, ir.primitives.MATMUL()), "add")
    assert (placement.regions, placement.host_multiply_adds) == (1, 8)


def test_a_built_in_target_gives_its_own_verdict(monkeypatch, capsys):
    def picky(graph, rounding):
        return graph, Verdict({graph.ops[0]: "too early"}, in_floats={graph.ops[-1]: "too late"})

    monkeypatch.setitem(BUILT_IN, "picky", Compiler(picky))
    assert main(["coverage", digits.MODEL, "--target", "picky"]) == 1
    text = capsys.readouterr().out
    assert "stays on the host:\n  too early" in text
    assert "runs in floats on the target:\n  too late" in text


def test_the_command_on_one_model(capsys):
    command = ["coverage", digits.MODEL, "--target", NPU]
    assert main([*command, "--dim", "batch=1"]) == 0
    assert "on the host: 0 of 80,896 (0.0%)" in capsys.readouterr().out
    assert main(command) == 1
    text = capsys.readouterr().out
    assert "give --dim NAME=N for dimension 'batch'" in text
    assert "Flatten stays on the host:\n  the target has no shape" in text
    assert main(["coverage", digits.FLOAT_MODEL, "--target", NPU, "--dim=batch=1", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["ok"], result["blockers"], result["placement"]["host_share"]) == (False, [], 1)
    assert result["nodes"]


def test_the_command_on_a_folder_whose_models_have_different_dimensions(tmp_path, capsys):
    shutil.copy(digits.MODEL, tmp_path / "digits.onnx")
    onnx.save(CHAIN, tmp_path / "chain.onnx")
    onnx.save(BRANCHES, tmp_path / "branches.onnx")
    command = ["coverage", str(tmp_path), "--target", NPU, "--dim", "batch=1"]
    assert main([*command, "--json"]) == 1
    placements = json.loads(capsys.readouterr().out)["placements"]
    shares = {Path(model).stem: each["host_share"] for model, each in placements.items()}
    assert shares == {"branches": 0, "chain": 1, "digits": 0}
    assert main(command) == 1
    text = capsys.readouterr().out
    assert "12 of 12 (100.0%)" in text
    assert " 2        100.0%  the target has no erf\n" in text
    assert main([*command, "--dim", "bacth=1"]) == 2
    assert "no model has the dimension 'bacth'" in capsys.readouterr().err


def test_a_blocked_model_has_no_placement():
    report = quantir.check(parse("g (float[2] x) => (y) { y = Unheard(x) }"), target=NPU)
    assert (report.ok, report.placement, len(report.blockers)) == (False, None, 1)


@pytest.mark.parametrize("arguments", [["--target", NPU], [digits.MODEL, "--target", "none.toml"]])
def test_the_command_needs_both_files(arguments, capsys):
    assert main(["coverage", *arguments]) == 2
    assert "target" in capsys.readouterr().err
