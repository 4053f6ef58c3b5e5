import json

import pytest

from quantir.cli.main import main
from quantir.op_converters import registry
from tests.support.plugins import python


@pytest.mark.parametrize(
    ("name", "domains", "status"),
    [
        ("QLinearConv", ["", "com.microsoft"], 0),
        ("ai.onnx.QLinearConv", [""], 0),
        ("com.microsoft.QLinearConv", ["com.microsoft"], 0),
        ("SwiGLU", ["", "com.microsoft"], 0),
        ("com.microsoft.SwiGLU", ["com.microsoft"], 1),
    ],
)
def test_an_operator_by_name(capsys, name, domains, status):
    assert main(["coverage", name, "--json"]) == status
    assert [row["domain"] for row in json.loads(capsys.readouterr().out)["rows"]] == domains


def test_the_text_names_the_converter_and_a_weak_oracle(capsys):
    assert main(["coverage", "MulInteger"]) == 0
    text = capsys.readouterr().out
    assert "op_converters/quantized/elementwise.py" in text
    assert "only our own numpy" in text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("qlinearcnv", "did you mean QLinearConv"),
        ("com.microsoft.QGem", "did you mean com.microsoft.QGemm"),
        ("zzzz", "neither a file nor a known operator\n"),
        ("Conv.onnx", "cannot read"),
    ],
)
def test_an_unknown_name(capsys, name, message):
    assert main(["coverage", name]) == 2
    assert message in capsys.readouterr().err


def test_a_file_of_that_name_wins(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Conv").touch()
    assert main(["coverage", "Conv"]) == 2
    assert "'Conv' is empty" in capsys.readouterr().err


def test_the_operator_of_a_plugin_is_not_called_missing(tmp_path):
    for name in ("CDist", "Unheard"):
        assert main(["new-converter", name, "--out", str(tmp_path)]) == 0
    plugins = ["--plugin", "quantir_cdist.py", "--plugin", "quantir_unheard.py"]
    status, text = python("-m", "quantir", "coverage", "CDist", "Unheard", *plugins, cwd=tmp_path)
    assert (status, text.count("no results of its tests")) == (0, 2)
    assert "missing" not in text
    status, text = python("-m", "quantir", "coverage", *plugins, cwd=tmp_path)
    assert (status, text.count("no results of its tests")) == (0, 2)


REPLACING = """
from quantir.op_converters.registry import all_converters, converter

relu = all_converters()["", "Relu"][14].function
converter("QLinearSigmoid", versions=(1,), domain="com.microsoft")(relu)
converter("BipolarQuant", versions=(2,), domain="onnx.brevitas")(relu)
"""


def test_a_converter_in_place_of_a_built_in_one_is_untested(tmp_path, monkeypatch, capsys):
    copy = {key: dict(versions) for key, versions in registry.all_converters().items()}
    monkeypatch.setattr(registry, "_converters", copy)
    (tmp_path / "mine.py").write_text(REPLACING)
    names = ["QLinearSigmoid", "onnx.brevitas.BipolarQuant"]
    assert main(["coverage", *names, "--json", "--plugin", str(tmp_path / "mine.py")]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["versions"], row["status"], row["converter"]) for row in rows] == [
        ([1], "untested", "mine.py"),
        ([1], "verified", "op_converters/dialects/qonnx_integers.py"),
        ([2], "untested", "mine.py"),
    ]
