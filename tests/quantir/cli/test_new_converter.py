import re
import shlex
import shutil
import tomllib

import numpy as np
import onnx
import pytest
from onnx import helper

from quantir import op_converters
from quantir.cli.main import main
from quantir.op_converters import registry
from quantir.scaffold import Scaffold
from quantir.schemas import all_schemas
from tests.support.models import MICROSOFT, make_model
from tests.support.plugins import ROOT, python


def install(plugin, site):
    """Leave in `site` what pip would, going by the plugin's pyproject.toml."""
    project = tomllib.loads((plugin / "pyproject.toml").read_text())
    info = site / "plugin-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {project['project']['name']}\nVersion: 1\n")
    ((group, entries),) = project["project"]["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {module}" for name, module in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    for module in project["tool"]["setuptools"]["py-modules"]:
        shutil.copy(plugin / f"{module}.py", site)


def test_the_guide_from_start_to_finish(tmp_path):
    node = helper.make_node("CDist", ["A", "B"], ["C"], domain=MICROSOFT, metric="euclidean")
    inputs = dict.fromkeys("AB", np.zeros((1, 4), np.float32))
    onnx.save(make_model([node], inputs, ["C"]), tmp_path / "distances.onnx")
    guide = (ROOT / "docs" / "adding-a-converter.md").read_text("utf-8")
    test, printed = tmp_path / "cdist" / "test_quantir_cdist.py", []

    def run(*arguments, status=0, **options):
        actual, output = python(*arguments, cwd=tmp_path, **options)
        assert actual == status, output
        printed.append(output)

    for language, code in re.findall(r"```(\w+)\n(.*?)```", guide, re.DOTALL):
        if language == "sh":
            for line in code.splitlines():
                run("-m", *shlex.split(line))
            if "new-converter" in code:
                run("-m", "pytest", "cdist", status=1)
                assert "not written yet" in printed[-1]
        elif language == "text":
            test.write_text(test.read_text().replace("{},", code))
        elif code.startswith("# "):
            (tmp_path / code.splitlines()[0][2:]).write_text(code)
        else:
            run("-c", code)
            assert "[[5.]]" in printed[-1]
    assert sum("2 passed" in output for output in printed) == 2

    install(tmp_path / "cdist", tmp_path / "site")
    run("-m", "quantir", "show", "distances.onnx", path=[ROOT, tmp_path / "site"])
    assert "cdist_distances" in printed[-1]


def test_in_a_checkout_the_files_need_no_other_edit(tmp_path):
    for folder in ("quantir", "importer", "op_converters", "runtime"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    shutil.copy(ROOT / "setup.cfg", tmp_path)
    (tmp_path / "tests").mkdir()
    options = {"cwd": tmp_path, "path": [tmp_path]}
    assert python("-m", "quantir", "new-converter", "CDist", **options)[0] == 0
    status, output = python("-m", "pytest", "-m", "covers", **options)
    assert status == 1
    assert "(com.microsoft.CDist-1): this converter is not written yet" in output


def test_every_schema_gives_clean_code_that_registers(tmp_path, monkeypatch):
    registry.all_converters()
    monkeypatch.setattr(registry, "_converters", {})
    for index, (domain, op_type) in enumerate([*all_schemas(), ("org.example", "my::Op")]):
        scaffold = Scaffold.of(op_type, domain)
        exec(scaffold.converter(), {})
        assert scaffold.schema.version in registry.all_converters()[domain, op_type]
        (tmp_path / f"converter{index}.py").write_text(scaffold.converter())
        (tmp_path / f"test_{index}.py").write_text(scaffold.test(None))
    for command in (["check"], ["format", "--diff"]):
        settings = ["--no-cache", "--config", ROOT / "pyproject.toml"]
        status, output = python("-m", "ruff", *command, *settings, cwd=tmp_path)
        assert status == 0, output


def test_nothing_is_overwritten(tmp_path, capsys):
    (tmp_path / "test_quantir_cdist.py").write_text("mine")
    assert main(["new-converter", "CDist", "--out", str(tmp_path)]) == 2
    assert "exists already" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_second_converter_joins_a_plugin(tmp_path, capsys):
    for operator in ("com.microsoft.CDist", "Unheard"):
        assert main(["new-converter", operator, "--out", str(tmp_path)]) == 0
    assert re.search(r"generic.*add quantir_unheard to", capsys.readouterr().out, re.DOTALL)
    assert "quantir_cdist" in (tmp_path / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["QLinearConv"], "already has a converter"),
        (["../Up"], "not the name of an operator"),
        (["Op", "--domain", 'a"b'], "not the name of a domain"),
    ],
)
def test_bad_requests(tmp_path, capsys, arguments, message):
    assert main(["new-converter", *arguments, "--out", str(tmp_path / "new")]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_installed_quantir_asks_for_a_folder(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(op_converters, "__file__", tmp_path / "op_converters" / "__init__.py")
    assert main(["new-converter", "CDist"]) == 2
    assert "--out" in capsys.readouterr().err
