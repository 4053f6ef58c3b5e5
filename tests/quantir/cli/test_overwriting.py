import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from quantir.cli.main import main
from tests.support import digits


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    os.makedirs("data/class")
    os.mkdir("set")
    shutil.copy(digits.MODEL, "q.onnx")
    onnx.save(onnx.load(digits.FLOAT_MODEL), "m.onnx", save_as_external_data=True, location="w")
    for name in ("x.npz", "a=b.npz", "data/class/x.npz"):
        np.savez(name, **digits.samples())
    for name in ("ranges.json", "set/input_0.pb", "empty_plugin.py"):
        Path(name).touch()
    os.symlink("x.npz", "soft")
    os.link("x.npz", "hard")
    os.symlink("new", "dangling")
    yield
    sys.modules.pop("empty_plugin", None)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "run m.onnx x.npz -o data/../x.npz",
        "run m.onnx x.npz -o soft",
        "run m.onnx soft --dump hard",
        "run m.onnx x.npz --dump w",
        "run m.onnx --input pixels=a=b.npz -o a=b.npz",
        "run m.onnx x.npz --plugin empty_plugin.py -o empty_plugin.py",
        "run m.onnx x.npz --plugin empty_plugin -o empty_plugin.py",
        "compare m.onnx --random --html m.onnx",
        "compare m.onnx set --html set/input_0.pb",
        "compare m.onnx --against x.npz --html x.npz",
        "compare q.onnx x.npz --float m.onnx --html m.onnx",
        "compare q.onnx x.npz --float m.onnx --html w",
        "show m.onnx --html m.onnx",
        "show m.onnx --html w",
        "export m.onnx -o m.onnx",
        "export m.onnx -o w",
        "quantize m.onnx --data data -o data/class/x.npz",
        "quantize m.onnx --data x.npz -o new --save-ranges x.npz",
        "quantize m.onnx --ranges ranges.json -o ranges.json",
    ],
)
def test_an_output_does_not_replace_an_input(command, capsys):
    before = contents()
    assert main(command.split()) == 2
    assert "which this command reads" in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        "run m.onnx x.npz -o new --dump ./new",
        "run m.onnx x.npz -o new --dump dangling",
        "run m.onnx --random -o x.npz --dump hard",
        "compare m.onnx x.npz --save-case new --html new",
        "compare m.onnx x.npz --save-case new --html new/model.onnx",
        "quantize m.onnx --data data -o new --save-ranges new",
    ],
)
def test_two_outputs_do_not_share_a_file(command, capsys):
    before = contents()
    assert main(command.split()) == 2
    assert "both write" in capsys.readouterr().err
    assert contents() == before


def test_an_earlier_output_is_replaced():
    assert main(["run", "m.onnx", "x.npz", "-o", "a=b.npz"]) == 0
    assert list(np.load("a=b.npz")) == ["logits"]
