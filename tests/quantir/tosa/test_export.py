import numpy as np
import pytest

import quantir
from quantir.cli.main import main
from tests.support import digits
from tests.support.layers import Layer, codes
from tests.support.models import Case
from tests.support.standard import normal, parse

f32, i64 = np.float32, np.int64
FLAGS = "--dim", "batch=1", "--io", "int8"


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("Det", normal(2, 2)), "no TOSA operator is written for this det"),
        (Case("NonZero", normal(3)), "known only at run time"),
        (Case("MaxPool", normal(1, 1, 5), kernel_shape=[2], dilations=[2]), "no dilation"),
        (Case("Conv", *[normal(1, 1, 9000)] * 2), "window is too large"),
        (Case("Add", i64([1]), i64([2])), "may not fit int32"),
        (Case("CumSum", normal(3), i64(0), fed=(0, 1)), "axis is computed at run time"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_refusal_names_the_node_and_coverage_foretells_it(case, reason):
    with pytest.raises(quantir.UnsupportedError, match=f"as TOSA:\n  node 'node'.*{reason}"):
        quantir.export_tosa(case.model)
    (refused,) = quantir.check(case.model, target="tosa").placement.host
    assert refused.node == "node"
    assert reason in refused.reasons[0]


@pytest.mark.parametrize("x", [np.ones(2), normal(0, 2), normal(*[1] * 7)])
def test_an_edge_that_tosa_cannot_hold_is_refused_by_name(x):
    with pytest.raises(quantir.UnsupportedError, match="'x0'"):
        quantir.export_tosa(Case("Neg", x).model)


def test_open_sizes_are_refused_with_the_remedy():
    with pytest.raises(quantir.InputError, match=r"TOSA needs fixed sizes.*'pixels'.*--dim"):
        quantir.export_tosa(digits.MODEL)


def test_what_goes_into_floats_is_listed():
    model = Layer("MatMul", (codes(2, 5), 1, np.int16(7)), (codes(5, 3), 1, 0), y=(99, 0)).model
    with pytest.warns(RuntimeWarning, match="node 'node'"):
        quantir.export_tosa(model)
    placement = quantir.check(model, target="tosa").placement
    assert ([each.node for each in placement.in_floats], placement.host) == (["node"], [])


@pytest.mark.parametrize("rounding", ["single", "double"])
def test_coverage_judges_the_graph_with_the_rounding_that_is_asked_for(rounding):
    flags = "--target", "tosa", "--rounding", rounding, "--dim", "batch=1"
    assert main(["coverage", digits.MODEL, *flags]) == 0
    target = quantir.Target.load("tosa", rounding=rounding)
    graph, _ = target.judge(quantir.from_onnx(digits.MODEL, shapes={"batch": 1}))
    assert {op.attribute("rounding") for op in graph.ops} == {None, rounding}


def test_the_weights_of_an_unrolled_loop_are_written_once():
    case = Case("RNN", normal(9, 1, 3), normal(1, 5, 3), normal(1, 5, 5), hidden_size=5)
    lines = quantir.export_tosa(case.model).splitlines()
    assert sum("tosa.matmul" in line for line in lines) >= 9
    assert sum("tosa.const" in line and "5x5xf32" in line for line in lines) == 1


@pytest.mark.parametrize("rounding", ["single", "double"])
def test_the_command_line_writes_the_text_and_prints_the_edges(rounding, tmp_path, capsys):
    path, options = tmp_path / "model.mlir", {"io": "int8", "shapes": {"batch": 1}}
    assert main(["export", digits.MODEL, "-o", str(path), *FLAGS, "--rounding", rounding]) == 0
    text = path.read_text("ascii")
    assert text == quantir.export_tosa(digits.MODEL, rounding=rounding, **options)
    assert f"{rounding.upper()}_ROUND" in text
    assert "xf32" not in text
    edge = quantir.lower(digits.MODEL, **options).edges["pixels"]
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("input"))
    assert row.split()[-4:] == [str(f32(edge.scale)), str(edge.zero_point), "channels", "last"]


@pytest.mark.parametrize("flags", ["-o a.tflite --rounding single", "-o a.mlir --form qdq"])
def test_a_flag_of_another_format_is_refused(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["export", digits.MODEL, *flags.split(), *FLAGS]) == 2
    assert not list(tmp_path.iterdir())


def test_a_stored_output_beyond_int32_is_refused_by_coverage_too():
    model = parse(
        f"g (float[2] x) => (y, k) <int64 c = {{{2**40}}}> {{ y = Neg(x) k = Identity(c) }}"
    )
    for attempt in (quantir.export_tosa, lambda model: quantir.check(model, target="tosa")):
        with pytest.raises(quantir.UnsupportedError, match="'k' holds numbers"):
            attempt(model)


def test_an_unsigned_edge_says_how_it_is_shifted():
    codes = np.ones((2, 2), np.uint8), f32(1), np.uint8(3)
    graph = quantir.lower(Case("QLinearMatMul", *codes, *codes, *codes[1:]).model, io="int8")
    assert {(edge.scale, edge.zero_point) for edge in graph.edges.values()} == {(None, -128)}
