"""quantir on Windows, as far as Wine shows it. `make test-windows` runs these."""

import subprocess
import sys

import numpy as np
import pytest

import quantir
from tests.support import wine
from tests.support.models import assert_identical

pytestmark = pytest.mark.windows

MODEL, FLOAT, INPUTS = (f"examples/digits/{x}" for x in ("model.onnx", "float.onnx", "inputs.npz"))


@pytest.fixture(scope="module", autouse=True)
def _installed():
    wine.install()


def command(line):
    return wine.python("-m", "quantir", *line.split())


def test_the_kernels_are_the_native_ones_of_linux():
    kernels = quantir.load(wine.ROOT / MODEL, kernels="native").kernels
    assert f"kernels: {kernels}" in command("--version")


def test_the_demo_prints_what_it_does_on_linux():
    demo = "examples/digits/demo.py"
    assert wine.python(demo) == subprocess.check_output(
        [sys.executable, wine.ROOT / demo], text=True
    )


@pytest.mark.parametrize("threads", [1, 2])
def test_the_demos_model_gives_the_bits_of_linux(threads):
    command(f"run {MODEL} {INPUTS} --threads {threads} -o outputs.npz")
    expected = quantir.load(wine.ROOT / MODEL).run(np.load(wine.ROOT / INPUTS))
    with np.load(wine.PROJECT / "outputs.npz") as outputs:
        assert_identical(outputs.values(), expected.values())


@pytest.mark.parametrize("file", ["qdq.onnx", "digits.tflite", "digits.mlir"])
def test_an_export_is_that_of_linux(file, tmp_path):
    command(f"export {MODEL} --dim batch=1 -o {file}")
    line = "export", wine.ROOT / MODEL, "--dim", "batch=1", "-o", tmp_path / file
    subprocess.run([sys.executable, "-m", "quantir", *line], check=True)
    assert (wine.PROJECT / file).read_bytes() == (tmp_path / file).read_bytes()


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        (f"show {MODEL}", "conv_integer"),
        (f"coverage {MODEL} --html coverage.html", "QLinearConv"),
        (f"compare {MODEL} {INPUTS}", "onnxruntime"),
        (f"quantize {FLOAT} --data {INPUTS} --integer-only -o int8.onnx", "dB"),
        ("new-converter Scaler --domain ai.onnx.ml --out plugins", "quantir_scaler.py"),
    ],
)
def test_the_other_commands_succeed(line, printed):
    assert printed in command(line)


def test_the_kernels_own_tests_pass():
    tests = "tests/runtime/native", "tests/runtime/plan"
    assert " passed" in wine.python("-m", "pytest", "-q", "-m", "not posix", *tests)
