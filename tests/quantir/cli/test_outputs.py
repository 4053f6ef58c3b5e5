import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from quantir import InputError, Model
from quantir.cli.main import main
from tests.support import digits
from tests.support.standard import parse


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


WRITERS = {
    "run absent.onnx -o": ".npz",
    "run absent.onnx --dump": ".npz",
    "show absent.onnx --html": ".html",
    "compare absent.onnx --html": ".html",
    "export absent.onnx -o": ".tflite",
    "quantize absent.onnx --data data -o": ".onnx",
    "quantize absent.onnx --data data -o new.onnx --save-ranges": ".json",
}


@pytest.mark.parametrize("command", WRITERS)
def test_a_path_is_checked_before_the_model_is_read(command, capsys):
    Path(protected := f"golden{WRITERS[command]}").touch(0o444)
    for path, reason in {
        f"absent/out{WRITERS[command]}": "No such file",
        "x.npz/out": "Not a directory",
        "set": "not a regular file",
        "": "not a regular file|both write",
        "n" * 300: "too long",
        protected: "write-protected",
        "out.csv": f"takes .*{WRITERS[command]}",
        f"out{WRITERS[command].upper()}": "cannot read 'absent.onnx'",
    }.items():
        assert main([*command.split(), path]) == 2
        assert re.search(reason, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("case", "reason"),
    [("set", "not empty"), ("x.npz/case", "Not a directory"), ("new/deep/case", "cannot read")],
)
def test_the_folder_of_a_case_is_checked_first(case, reason, capsys):
    assert main(["compare", "absent.onnx", "--save-case", case]) == 2
    assert reason in capsys.readouterr().err


def test_several_outputs_are_refused_an_npy_file_before_the_run(monkeypatch, capsys):
    onnx.save(parse("g (float x) => (float y, float z) { y = Neg(x) z = Abs(x) }"), "two.onnx")
    monkeypatch.setattr(Model, "run", None)  # deleting it would reorder the class for later tests
    assert main(["run", "two.onnx", "--random", "-o", "y.npy"]) == 2
    assert "name an .npz file" in capsys.readouterr().err


def test_outputs_are_not_renewed_without_their_dump(monkeypatch):
    def fail(*_, **__):
        raise InputError("no dump")

    before = contents()
    monkeypatch.setattr(Model, "dump", fail)
    assert main(["run", "m.onnx", "x.npz", "-o", "a=b.npz", "--dump", "dump.npz"]) == 2
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        "run @q.onnx @x.npz -o @out.npz --dump @dump.npz",
        "show @m.onnx --html @out.html",
        "compare @q.onnx @x.npz --float @m.onnx --html @out.html",
        "export @m.onnx -o @out.onnx",
        "export @q.onnx --dim batch=1 -o @out.tflite",
        "quantize @m.onnx --data @data -o @out.onnx --save-ranges @out.json",
    ],
)
def test_no_file_holds_a_local_path(command, tmp_path):
    before = contents()
    assert main([word.replace("@", f"{tmp_path}/") for word in command.split()]) == 0
    written = [data for path, data in contents().items() if path not in before]
    assert written
    assert not any(tmp_path.name.encode() in data for data in written)
