import json
import re
import shlex
import shutil
import tomllib

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

from quantir import InputError, op_converters
from quantir.cli.main import main
from quantir.op_converters import registry
from quantir.scaffolding.scaffold import Scaffold
from quantir.scaffolding.schemas import all_schemas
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


def test_the_guide_from_start_to_finish(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide, printed = (ROOT / "docs" / "adding-a-converter.md").read_text("utf-8"), []

    def run(*arguments, **options):
        status, output = python(*arguments, cwd=tmp_path, **options)
        assert status == 0, output
        assert "warning" not in output.lower()
        printed.append(output)

    for language, code in re.findall(r"```(\w+)\n(.*?)```", guide, re.DOTALL):
        first, rest = code.split("\n", 1)
        if first.startswith("quantir new-converter"):  # it loads no plugin, so it needs no process
            assert main(shlex.split(code)[1:]) == 0
        elif language == "sh":
            for line in code.splitlines():
                run("-m", *shlex.split(line))
        elif language == "text":
            assert set(code.splitlines()) <= set(printed[-1].splitlines()), printed[-1]
        elif first.startswith("# in "):
            test = tmp_path / first.removeprefix("# in ")
            test.write_text(re.sub(r"def expected_outputs.*\n.*\n", rest, test.read_text()))
        elif first.startswith("# "):
            (tmp_path / first.removeprefix("# ")).write_text(code)
        else:
            run("-c", code)
    assert re.search("Status +verified.*Lowers +yes", printed[-1], re.DOTALL), printed[-1]

    install(tmp_path / "vendor", tmp_path / "site")
    run("-m", "quantir", "show", "dense.onnx", path=[ROOT, tmp_path / "site"])
    assert "matmul_integer" in printed[-1]


CDIST = """
from quantir.op_converters.registry import converter
from quantir.runtime import primitives as p

@converter("CDist", versions=(1,), domain="com.microsoft")
def cdist(b, left, right, /, *, metric: str = "sqeuclidean"):
    differences = b.sub(b.unsqueeze(left, [1]), right)
    squares = b.reduce(b.mul(differences, differences), p.Reduction.SUM, [2])
    return b.emit(p.SQRT, squares) if metric == "euclidean" else squares
"""


def test_an_operator_with_a_schema_needs_only_its_cases(tmp_path):
    assert main(["new-converter", "CDist", "--out", str(tmp_path)]) == 0
    source, test = tmp_path / "quantir_cdist.py", tmp_path / "test_quantir_cdist.py"
    source.write_text(CDIST)
    cases = '{"metric": "euclidean"}, {"metric": "sqeuclidean"},'
    test.write_text(test.read_text().replace("{},", cases))
    assert "2 passed in" in python("-m", "pytest", "--coverage-table=write", cwd=tmp_path)[1]

    (row,) = json.loads(source.with_suffix(".coverage.json").read_bytes())["rows"]
    assert (row["status"], row["oracles"], row["pairings"]) == ("verified", ["onnxruntime"], [2, 2])

    source.write_text(CDIST.replace("b.sub", "b.add"))
    shown = python("-m", "quantir", "coverage", "CDist", "--plugin", source, cwd=tmp_path)[1]
    assert re.search("Status +untested.*has changed", shown, re.DOTALL), shown


def test_the_inputs_are_drawn_like_the_models():
    stored = {
        "scale": np.linspace(0.25, 0.5, 9, dtype=np.float32),
        "zero": np.uint8(0),
        "nibbles": np.zeros((9, 40), ml_dtypes.int4),
        "axes": np.int64([-1, 2]),
        "large": np.full((80, 80), np.inf, np.float32),
    }
    model = make_model([mystery("x", *stored)], {"x": np.zeros((64, 64), np.int8)}, ["y"], stored)
    text = Scaffold.of("Mystery", None, model).test(None)
    names = {"np": np, "rng": np.random.default_rng(0)}
    inputs = eval(re.search(r"inputs = (\{.*?\})", text, re.DOTALL)[1], names)
    x, scale, zero, nibbles, axes, large = inputs.values()
    assert [each.dtype for each in inputs.values()][1:] == [each.dtype for each in stored.values()]
    assert (x.min(), x.max(), len(np.unique(nibbles))) == (-128, 127, 16)
    assert 0.25 <= scale.min() < scale.max() <= 0.5
    assert abs(int(zero) - 128) <= 9
    assert axes.tolist() == [-1, 2]
    assert np.isfinite(large).all()
    assert 'fed=["x"]' in text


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
    assert (tmp_path / "op_converters" / "contrib" / "cdist.py").is_file()
    assert (tmp_path / "tests" / "op_converters" / "contrib" / "test_cdist.py").is_file()


@pytest.mark.parametrize(
    ("operator", "subpackage", "oracle"),
    [
        ("CDist", "contrib", "onnxruntime"),
        ("GroupNorm", "contrib", "numpy"),  # only a GPU has a kernel
        ("QOrderedMatMul", "quantized", "numpy"),
        ("PackedAttention", "contrib", "numpy"),
        ("TfIdfVectorizer", "standard", "onnx.reference"),
        ("Unheard", "contrib", "numpy"),
    ],
)
def test_the_place_and_the_oracle_suit_the_operator(operator, subpackage, oracle):
    scaffold = Scaffold.of(operator, None)
    assert scaffold.subpackage == subpackage
    assert f'oracle="{oracle}"' in scaffold.test(None)
    assert ("InferenceSession" in scaffold.test(None)) == (oracle == "onnxruntime")


def mystery(*inputs, outputs=("y",), domain="org.example", **attributes):
    return helper.make_node("Mystery", inputs, outputs, domain=domain, **attributes)


def model_of(*nodes):
    model = make_model(nodes, {"x": np.zeros((2, 5), np.float16)}, ["y"], {"k": np.int32([1])})
    model.opset_import.append(helper.make_opsetid("org.example", 3))
    return model


def test_an_unknown_operator_is_read_from_its_nodes(tmp_path):
    inner = mystery("x", "", "k", outputs=["t"], gain=0.5, mode='a"\n\U0001f600', cap=np.inf)
    branch = helper.make_graph([inner], "branch", [], [helper.make_empty_tensor_value_info("t")])
    model = model_of(
        mystery("x", outputs=["h"], gain=2.0, axes=[1]),
        mystery("x", "", "k", gain=3.0),
        helper.make_node("Constant", [], ["flag"], value=onnx.numpy_helper.from_array(np.True_)),
        helper.make_node("If", ["flag"], ["z"], then_branch=branch, else_branch=branch),
    )
    onnx.save(model, tmp_path / "model.onnx")
    command = ["new-converter", "Mystery", "--from", str(tmp_path / "model.onnx")]
    assert main([*command, "--out", str(tmp_path)]) == 0
    source, test = tmp_path / "quantir_mystery.py", tmp_path / "test_quantir_mystery.py"
    assert (
        'versions=(3,), domain="org.example") def mystery( b: Builder, x: Value,'
        " x1: Value | None = None, k: Value | None = None, /, *, axes: Ints | None = None,"
        " cap: float | None = None, gain: float, mode: str | None = None, ) -> Value:"
    ) in " ".join(source.read_text().split())
    assert '["x", "", "k"]' in test.read_text("utf-8")
    assert "rng.standard_normal((2, 5)).astype(np.float16)" in test.read_text("utf-8")

    source.write_text(re.sub("raise .*", "return b.mul(x, gain)", source.read_text()))
    oracle = 'return [inputs["x"] * helper.get_node_attr_value(model.graph.node[0], "gain")]'
    test.write_text(re.sub("raise .*", oracle, test.read_text("utf-8")), "utf-8")
    assert "2 passed" in python("-m", "pytest", cwd=tmp_path)[1]
    command = ["run", "model.onnx", "--random", "--plugin", source]
    assert python("-m", "quantir", *command, cwd=tmp_path)[0] == 0


def test_a_known_operator_keeps_its_schema_and_takes_its_cases_from_the_model():
    node = helper.make_node("GroupNorm", "xxx", ["y"], domain=MICROSOFT, groups=5, activation=0)
    scaffold = Scaffold.of("GroupNorm", None, model_of(node))
    assert scaffold.converter() == Scaffold.of("GroupNorm", None).converter()
    assert '"groups": 5' in scaffold.test(None)


def test_names_from_a_model_never_become_code():
    attributes = {"lambda": 1, "x": 1, "a=print()\n": 1, "__note": 1}
    scaffold = Scaffold.of("Mystery", None, model_of(mystery("x", **attributes)))
    assert scaffold.left_out == ["a=print()\n", "lambda"]
    assert "print" not in scaffold.converter()
    for text in (scaffold.converter(), scaffold.test(None)):
        compile(text, "generated", "exec")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([], "no node of Mystery"),
        ([mystery("x"), mystery("x", domain="other")], "pass --domain"),
        ([mystery("x", a=1), mystery("x", a="b")], "'a' values of different types"),
        ([mystery("x", domain='a"b')], "not the name of a domain"),
    ],
)
def test_nodes_that_give_no_signature(nodes, message):
    with pytest.raises(InputError, match=message):
        Scaffold.of("Mystery", None, model_of(*nodes))


def test_functions_are_searched_and_need_no_converter_themselves():
    model = model_of(helper.make_node("Outer", ["x"], ["y"], domain="local"))
    node = mystery("x")
    node.attribute.append(helper.make_attribute_ref("gain", onnx.AttributeProto.FLOAT))
    node.attribute[0].ref_attr_name = "gain"
    model.functions.append(helper.make_function("local", "Outer", ["x"], ["y"], [node], []))
    assert "gain: float | None" in Scaffold.of("org.example.Mystery", None, model).converter()
    with pytest.raises(InputError, match="as a function"):
        Scaffold.of("Outer", None, model)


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
