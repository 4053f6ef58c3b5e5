"""Exit statuses, whatever becomes of the standard streams."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from quantir.cli import show
from quantir.cli.main import main
from quantir.runtime.engine import Engine
from tests.support import digits
from tests.support.standard import parse

QUANTIZE = [
    "quantize",
    digits.FLOAT_MODEL,
    "--data",
    digits.INPUTS,
    "-o",
    "q",
    "--save-ranges",
    "r",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse("g (float x) => (float y) { y = Nope(x) }")
    model.graph.node[0].name = "né"
    onnx.save(model, "blocked.onnx")


def quantir(arguments, stdout, stderr=subprocess.PIPE, **variables):
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[3]), **variables}
    command = [sys.executable, "-m", "quantir", *arguments]
    done = subprocess.run(command, stdout=stdout, stderr=stderr, env=variables, text=True)
    return done.returncode, done.stderr


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(
    ("arguments", "unbuffered", "status", "written"),
    [
        (["show", digits.MODEL], "", 0, ""),
        (["coverage"], "", 0, ""),
        (["coverage", "blocked.onnx"], "", 1, ""),
        (["coverage", "blocked.onnx"], "1", 1, ""),
        (QUANTIZE, "1", 0, "qr"),
    ],
)
def test_a_reader_that_leaves_changes_nothing(closed_pipe, arguments, unbuffered, status, written):
    assert quantir(arguments, closed_pipe, PYTHONUNBUFFERED=unbuffered) == (status, "")
    assert set(os.listdir()) == {"blocked.onnx", *written}


def test_an_error_that_nobody_reads_is_still_status_2(closed_pipe):
    assert quantir(["show", "absent.onnx"], closed_pipe, closed_pipe) == (2, None)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("arguments", [["coverage", "blocked.onnx"], ["--help"]])
def test_a_full_disk_is_status_2_and_one_line(arguments):
    with open("/dev/full", "w") as full:
        assert quantir(arguments, full) == (
            2,
            "quantir: error: cannot write to standard output: No space left on device\n",
        )


def test_a_name_that_the_terminal_cannot_show_is_escaped():
    with open("out.txt", "w") as file:
        assert quantir(["coverage", "blocked.onnx"], file, PYTHONIOENCODING="ascii") == (1, "")
    assert r"'n\xe9'" in Path("out.txt").read_text()


def test_it_works_without_a_standard_output(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert main(["coverage", "blocked.onnx"]) == 1


def test_a_crash_is_no_finding(monkeypatch, capsys):
    monkeypatch.setattr(show, "execute", lambda arguments: 1 / 0)
    assert main(["show", digits.MODEL]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "answer"), [("--help", show.__doc__), ("--version", f"(kernels: {Engine().kernels})")]
)
def test_help_and_version_do_not_import_onnx(flag, answer):
    with open("out.txt", "w") as file:
        status, imports = quantir([flag], file, PYTHONPROFILEIMPORTTIME="1")
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert status == 0
    assert answer in Path("out.txt").read_text()
    assert "argparse" in modules
    assert not modules & {"onnx", "numpy"}
