"""What to build next, the gate, and the page."""

import json
import re
import shutil
from pathlib import Path

import onnx
import pytest

import quantir
from quantir.cli.main import main
from tests.support import digits
from tests.support.standard import parse

STORED = Path(__file__).with_name("stored")
CHIP = "version = 2\n[primitives]\nadd = {}\nmatmul.shape.w = { max = 4 }\n"


def chain(*operators, size=4):
    lines = [f"v{n + 1} = {each.replace('@', f'v{n}')}" for n, each in enumerate(operators)]
    inputs = f"float[2, {size}] v0, float[{size}, {size}] w"
    return parse(f"g ({inputs}) => (v{len(lines)}) {{ {' '.join(lines)} }}")


ADD, PRODUCT, EXP, SIN = "Add(@, @)", "MatMul(@, w)", "Exp(@)", "Sin(@)"
ZOO = {
    "fine": chain(PRODUCT, ADD),
    "wide": chain(ADD, PRODUCT, SIN, size=8),
    "split": chain(ADD, EXP, ADD, EXP, PRODUCT, SIN),
    "ending": chain(ADD, SIN),
    "other": chain(ADD, "Cos(@)", "Log(@)"),
}


@pytest.fixture
def zoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("zoo").mkdir()
    Path("chip.toml").write_text(CHIP)
    for name, model in ZOO.items():
        onnx.save(model, f"zoo/{name}.onnx")


@pytest.fixture
def coverage(zoo, capsys):
    def run(*words, target=True):
        status = main(["coverage", *words, *["--target", "chip.toml"] * target])
        return status, "".join(capsys.readouterr())

    return run


def test_the_ranking(coverage):
    ranked = quantir.check(ZOO, target="chip.toml").next
    assert [
        (x.primitive, x.lacks, x.multiply_adds, x.regions_joined, x.models_completed)
        for x in ranked[:3]
    ] == [("matmul", ["shape.w"], 128, 0, 0), ("exp", [], 0, 2, 0), ("sin", [], 0, 0, 1)]
    assert [(x.share_after, x.complete_after) for x in ranked] == [(1, n) for n in (1, 1, 4, 4, 5)]
    listed = json.loads(coverage("zoo", "--json")[1])["next"]
    assert [each["primitive"] for each in listed[:3]] == ["matmul", "exp", "sin"]
    assert re.search(r"What to build next:\n.*\n +128 .* 100.0%  matmul: w's", coverage("zoo")[1])


def test_a_product_of_open_size_still_comes_first():
    model = parse("g (float[n, 3] x, float[3, 3] w) => (y) { a = Exp(x) y = MatMul(a, w) }")
    first, _ = quantir.check(model, target={"version": 2, "primitives": []}).next
    assert (first.primitive, first.wins, first.share_after) == ("matmul", "unknown", None)


def test_check_takes_a_folder_or_a_list(zoo):
    assert len(quantir.check(Path("zoo")).importable) == len(ZOO)
    survey = quantir.check(["zoo/fine.onnx", ZOO["wide"], b"no model"])
    assert (survey.importable, list(survey.errors)) == (["zoo/fine.onnx", "model 1"], ["model 2"])


@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("fine", chain(PRODUCT, EXP), "fine.onnx: Exp nodes on the host rose from 0 to 1"),
        ("fresh", chain(SIN), "fresh.onnx (new): Sin nodes on the host"),
        ("fine", chain("Mystery(@)"), "fine.onnx: it is blocked by Mystery"),
        ("fine", onnx.ModelProto(), "fine.onnx: it cannot be checked"),
        ("split", chain(ADD, EXP, ADD, EXP, PRODUCT, SIN, ADD), "the regions rose from 3 to 4"),
        ("fresh", chain(PRODUCT), None),
        ("split", chain(ADD, EXP, ADD), None),
    ],
)
@pytest.mark.parametrize("folder", ["zoo", "moved"])
def test_the_gate_catches_a_worse_model(coverage, name, model, message, folder):
    Path("last.json").write_text(coverage("zoo", "--json")[1], "utf-16")  # as PowerShell does
    shutil.move("zoo", folder)
    assert coverage(folder, "--baseline", "last.json")[0] == 0
    onnx.save(model, f"{folder}/{name}.onnx")
    status, text = coverage(folder, "--baseline", "last.json")
    assert status == bool(message)
    assert (message or "Nothing is worse") in text
    worse = json.loads(coverage(folder, "--baseline", "last.json", "--json")[1])["worse"]
    assert bool(worse) == bool(message)


def test_the_gate_without_a_target_watches_the_floats(coverage):
    Path("last.json").write_text(coverage("zoo/fine.onnx", "--json", target=False)[1])
    onnx.save(chain(PRODUCT, ADD, ADD), "zoo/fine.onnx")
    status, text = coverage("zoo/fine.onnx", "--baseline", "last.json", target=False)
    assert (status, "Add nodes in floats rose from 1 to 2" in text) == (1, True)
    status, text = coverage("zoo/fine.onnx", "--baseline", "last.json")
    assert (status, "made without --target" in text) == (2, True)


@pytest.mark.parametrize("content", ["", "[]", '{"version": 2}', '{"version": 1, "rows": []}'])
def test_what_is_no_baseline(coverage, content):
    Path("last.json").write_text(content)
    status, text = coverage("zoo", "--baseline", "last.json")
    assert (status, "last.json" in text) == (2, True)


def test_a_baseline_and_a_target_that_an_earlier_release_wrote(coverage):
    shutil.copy(digits.MODEL, "zoo/digits.onnx")
    flags = ["--target", str(STORED / "chip.toml"), "--dim", "batch=1"]
    now = json.loads(coverage("zoo", *flags, "--json", target=False)[1])
    for path, old in json.loads((STORED / "zoo.json").read_text())["placements"].items():
        assert old.items() <= now["placements"][path].items()
    assert coverage("zoo", *flags, "--baseline", str(STORED / "zoo.json"), target=False)[0] == 0


def test_the_page_is_whole_and_keeps_text_as_text(coverage, tmp_path):
    model = chain(SIN)
    model.graph.node[0].name = "<script>$title"
    onnx.save(model, "zoo/<b>.onnx")
    onnx.save(chain("Mystery(@)"), "zoo/blocked.onnx")
    Path("zoo/empty.onnx").touch()
    assert coverage(str(tmp_path / "zoo"), "--html", "page.html")[0] == 2
    page = Path("page.html").read_text("utf-8")
    assert not re.search(rf"<script|<b>|https?:|{re.escape(str(tmp_path))}", page)
    for text in ("&lt;script&gt;$title", "zoo/&lt;b&gt;.onnx", "Mystery", "zoo/empty.onnx"):
        assert text in page
    assert "33.3% of the multiply-adds today" in page
    assert "100.0% of the multiply-adds with 1, matmul" in page
    assert coverage("zoo/fine.onnx", "--html", "one.html", target=False)[0] == 0
    assert "with 2 nodes in floats" in Path("one.html").read_text("utf-8")


def test_the_page_shortens_whole_paths_and_gives_no_share_of_nothing(coverage):
    for name in ("a", "data"):
        onnx.save(chain(ADD), f"{name}.onnx")
    Path("last.json").write_text(coverage("a.onnx", "data.onnx", "--json")[1])
    onnx.save(chain(SIN), "data.onnx")
    coverage("a.onnx", "data.onnx", "--baseline", "last.json", "--html", "page.html")
    page = Path("page.html").read_text("utf-8")
    assert f"<li>{Path.cwd().name}/data.onnx: Sin nodes" in page
    assert "regions: 0; multiply-adds on the target: it has none" in page


def test_a_built_in_target_lacks_only_the_operation_at_fault():
    model = parse(
        "g (uint8[2, 3, 4] x, int8[4] w) => (y) { v = MatMulInteger(x, w) y = Identity(v) }"
    )
    (only,) = quantir.check(model, target="tflite").next
    assert (only.primitive, only.models_completed) == ("matmul_integer", 1)


def product(dtype="float", size=2, also=""):
    inputs = f"{dtype}[2, {size}] x, {dtype}[{size}, {size}] w, float[n, 2] u, float[2, 2] v"
    return parse(f"g ({inputs}) => (y{', z' * bool(also)}) {{ y = MatMul(x, w) {also} }}")


OPEN = "z = MatMul(u, v)"


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (product("int32"), product(), "MatMul nodes in floats rose from 0 to 1"),
        (product(), product("int32"), None),
        (product("int32", 8), product(), None),
        (product(size=8, also=OPEN), product(size=16, also=OPEN), "rose from 128 to 512"),
        (product(size=16, also=OPEN), product(size=8, also=OPEN), None),
    ],
)
def test_the_gate_watches_floats_and_work_on_a_chip(coverage, before, after, message):
    onnx.save(before, "zoo/fine.onnx")
    Path("last.json").write_text(coverage("zoo", "--json")[1])
    onnx.save(after, "zoo/fine.onnx")
    status, text = coverage("zoo/fine.onnx", "--baseline", "last.json")
    assert (status, (message or "Nothing is worse") in text) == (bool(message), True)


def test_the_gate_pairs_models_by_their_whole_paths_within_the_folder(coverage):
    def publish(folder, model):
        Path(folder).mkdir(parents=True, exist_ok=True)
        onnx.save(model, f"{folder}/model.onnx")

    publish("old/a", chain(SIN))
    publish("old/b", chain(ADD))
    Path("last.json").write_text(coverage("old", "--json")[1])
    for folder, status in (("old/a", 0), ("old/b", 1), ("x/a", 0), ("y/b", 1), ("z/c", 1)):
        publish(folder, chain(SIN))
        for name in (str(Path(folder).absolute()), f"{folder}/model.onnx"):
            assert coverage(name, "--baseline", "last.json")[0] == status, name
