import json
import re
from dataclasses import asdict, replace
from pathlib import Path

import onnxruntime.quantization
import pytest
from onnxruntime.quantization.registry import QLinearOpsRegistry

from quantir.cli import coverage_table
from quantir.cli.main import main
from quantir.coverage import table
from quantir.coverage.target import BUILT_IN
from quantir.scaffolding.schemas import all_schemas
from quantir.testing.recorder import plain_reason
from quantir.testing.rows import Outcome
from tests.support.coverage_rows import DIALECTS, QUANTIZED_GROUPS, lacking_pairings, make_rows
from tests.support.plugins import ROOT, python

MARKED_TESTS = """
import pytest

@pytest.mark.covers("Relu", "com.microsoft.BiasGelu", oracle="numpy")
def test_passes(): ...

@pytest.mark.covers("Relu", oracle="onnx node tests")
def test_is_refused():
    pytest.xfail("no strings")
"""


def test_the_table_has_all_that_onnxruntimes_quantizers_can_write():
    sources = Path(onnxruntime.quantization.__file__).parent.rglob("*.py")
    text = "\n".join(path.read_text("utf-8") for path in sources)
    known = {op_type for _, op_type in all_schemas()}
    written = set(re.findall(r'make_node\(\s*(?:op_type=)?"(\w+)",', text))
    written |= set(re.findall(r'QUANT_OP_NAME = "(\w+)"', text))
    written |= {f"QLinear{op_type}" for op_type in QLinearOpsRegistry} & known
    assert {"QGemm", "QLinearAdd", "MatMulNBits", "DequantizeLinear"} <= written  # the scan works
    rows = [row for row in table.shipped_rows() if row.status != "missing"]
    assert written - {row.operator for row in rows} == set()
    first = {row.operator for row in rows if row.group in QUANTIZED_GROUPS}
    assert {name for name in written if re.search("^Q|Quant|Integer|Bits", name)} <= first


def test_status_comes_from_outcomes_and_limits_from_schemas():
    outcomes = {"Relu": [Outcome("numpy")], "Abs": [Outcome("numpy", "no reason")]}
    rows = {(row.domain, row.operator): row for row in make_rows(outcomes)}
    statuses = [rows["", name].status for name in ("Relu", "Abs", "Conv")]
    assert statuses == ["verified", "missing", "untested"]
    assert rows["com.microsoft", "CDist"].status == "missing"
    limits = rows["com.microsoft", "Attention"].limits
    assert {"no input past_sequence_length", "only do_rotary=0"} <= set(limits)
    assert "no attributes value_string, value_strings" in rows["", "Constant"].limits
    assert tuple(table.grouped(list(rows.values())))[:4] == QUANTIZED_GROUPS


@pytest.mark.parametrize(
    "text",
    [
        "reason: no maps: none",
        "node 'a' (If-13): no maps: none (likewise 'b')",
        "the model has 2 blockers:\n  input 'x': no maps: none\n  other",
    ],
)
def test_refusals_lose_the_names_of_their_cases(text):
    assert plain_reason(text) == "no maps: none"


def test_an_operator_with_a_converter_is_not_said_to_lack_one():
    assert [r.operator for r in table.shipped_rows() if "no converter" in str(r.limits)] == []


def test_each_link_leads_to_a_converter_in_the_right_subpackage():
    linked = [row for row in table.shipped_rows() if row.converter]
    assert {"Conv", "QGemm", "BiasGelu"} <= {row.operator for row in linked}
    folders = {**dict.fromkeys(QUANTIZED_GROUPS, "quantized"), DIALECTS: "dialects"}
    for row in linked:
        assert f'"{row.operator}"' in (ROOT / row.converter).read_text("utf-8")
        kind = "standard" if row.standard else "contrib"
        assert Path(row.converter).parent.name == folders.get(row.group, kind)


def test_a_misspelt_marker_is_an_error():
    with pytest.raises(ValueError, match="QGemm"):
        make_rows({"QGemm": [Outcome("numpy")]})


def test_the_command_shows_the_shipped_table(capsys):
    rows = table.shipped_rows()
    assert (ROOT / "coverage_table.md").read_text("utf-8") == table.as_markdown(rows)
    assert main(["coverage", "--json"]) == 0
    assert [table.Row(**row) for row in json.loads(capsys.readouterr().out)["rows"]] == rows
    assert main(["coverage"]) == 0
    assert {row.operator for row in rows} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(("width", "has_all"), [(80, False), (160, True)])
def test_a_narrow_terminal_gets_fewer_columns(width, has_all, monkeypatch, capsys):
    monkeypatch.setattr(coverage_table, "all_rows", lambda: table.shipped_rows()[:3])
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(width))
    assert main(["coverage"]) == 0
    text = capsys.readouterr().out
    assert ("tflite" in text, "widen the terminal" in text) == (has_all, not has_all)


def test_the_plugin_writes_and_checks(tmp_path):
    def run(source, *arguments):
        (tmp_path / "test_marked.py").write_text(source)
        plugin = ["-p", "tests.support.coverage_plugin"]
        return python("-m", "pytest", *plugin, *arguments, cwd=tmp_path)

    (tmp_path / "quantir" / "coverage").mkdir(parents=True)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = covers")
    assert run(MARKED_TESTS, "--coverage-table=write")[0] == 0
    written = (tmp_path / "coverage_table.md").read_text("utf-8")
    assert "| partial | only our own numpy | 1/2 |  |  |  | no strings |" in written
    assert (
        "| [BiasGelu](op_converters/contrib/activations.py) | no (com.microsoft) | 1 |" in written
    )
    assert "| missing |  |  |  |  |  | ONNX Runtime runs it on a CPU |" in written
    assert run(MARKED_TESTS, "--coverage-table=check", "-p", "xdist.plugin", "-n1")[0] == 0

    status, output = run(MARKED_TESTS.replace("BiasGelu", "QGemm"), "--coverage-table=check")
    assert status == 1
    assert "coverage_table.md is stale" in output
    assert "com.microsoft.QGemm lacks a case for a pairing" in output
    status, output = run(MARKED_TESTS.replace("xfail", "skip"), "--coverage-table=write")
    assert status == 1
    assert "must not be marked" in output
    assert (tmp_path / "coverage_table.md").read_text("utf-8") == written


def test_one_row_is_regenerated_from_its_own_cases(tmp_path):
    stored = tmp_path / "quantir" / "coverage" / table.FILE_NAME
    stored.parent.mkdir(parents=True)
    stored.write_text(table.as_json(table.shipped_rows()))
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = covers")
    failing = '@pytest.mark.covers("Abs", oracle="numpy")\ndef test_other(): assert False'
    (tmp_path / "test_marked.py").write_text(MARKED_TESTS + failing)
    options = ["-p", "tests.support.coverage_plugin", "--coverage-table=write"]
    assert python("-m", "pytest", *options, "--coverage-row=Relu", cwd=tmp_path)[0] == 0
    rows = [table.Row(**row) for row in json.loads(stored.read_text())["rows"]]
    changed = [new for new, old in zip(rows, table.shipped_rows(), strict=True) if new != old]
    assert [(row.operator, row.status, row.total) for row in changed] == [("Relu", "partial", 2)]


def test_each_quantized_row_has_a_case_for_every_pairing_of_types():
    rows = {(row.domain, row.operator): row for row in table.shipped_rows()}
    assert lacking_pairings(rows.values()) == []
    assert rows["", "QLinearMatMul"].pairings == [648, 648]  # three scales, and six codes each
    for pairings in ([7, 8], []):
        row = replace(rows["", "QLinearConv"], pairings=pairings)
        assert lacking_pairings([row]) == ["QLinearConv"]


def test_every_built_in_target_has_a_column():
    rows = {(row.domain, row.operator): row for row in table.shipped_rows()}
    conv = rows["", "Conv"]
    assert (conv.integers, conv.lowers, list(conv.writers)) == ("yes", "yes", list(BUILT_IN))
    assert table.cells_of([conv])[0].keys() >= BUILT_IN.keys()
    assert rows["com.microsoft", "MatMulNBits"].lowers == "no"
    assert rows["com.microsoft", "CDist"].is_gap
    assert not rows["com.microsoft", "QOrderedGelu"].is_gap


def test_few_of_onnxruntimes_cpu_operators_are_missing():
    """Outside the machine learning domain, which quantir does not aim at."""
    gaps = [row for row in table.shipped_rows() if row.is_gap and row.domain != "ai.onnx.ml"]
    assert 0 < len(gaps) <= 12


def test_a_row_of_the_first_release_is_still_read():
    row = {
        "group": "Other standard operators", "domain": "", "operator": "Abs", "standard": True,
        "versions": [6, 13], "status": "verified", "oracles": ["onnxruntime"], "passed": 3,
        "total": 3, "limits": [], "converter": None,
    }  # fmt: skip
    assert asdict(table.Row(**row)).items() >= row.items()
