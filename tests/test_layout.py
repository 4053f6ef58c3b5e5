"""The direction of imports, and what an installation holds."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import quantir
from quantir import ir, legalizing
from tests.support import digits

ROOT = Path(__file__).parents[1]
LAYERS = ["runtime", "op_converters", "importer", "quantir"]
ORDER = [
    "runtime.errors",
    "runtime.limits",
    "runtime.collection",
    "runtime.cores",
    "runtime.ir",
    "runtime.budget",
    "runtime.mapping",
    "runtime.primitives",
    "runtime.passes",
    "runtime.plan",
    "runtime.native",
    "runtime.tapes",
    "runtime.interpreter",
    "runtime.self_check",
    "runtime.engine",
    "op_converters",
    "importer",
    "ir",
    "pages",
    "viewer",
    "data",
    "oracles",
    "lowering",
    "legalizing",
    "tflite",
    "tosa",
    "relax",
    "scaffolding",
    "model",
    "backend",
    "exporter",
    "session",
    "quantizer",
    "comparison",
    "coverage",
    "testing",
    "cli",
    "__main__",
]
"""Each part of quantir may import only from those before it."""


def source_files(layer):
    """os.walk does not follow the links by which quantir/ holds the other layers."""
    folders = (entry for entry in os.walk(ROOT / layer) if "__pycache__" not in entry[0])
    return [Path(folder, name) for folder, _, names in folders for name in names]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules():
    """Each source file, by the name under which it is imported."""
    found = {}
    for path in (each for layer in LAYERS for each in source_files(layer) if each.suffix == ".py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("quantir.")
        found[f"quantir.{name}".removesuffix(".__init__")] = path
    return found


def place(name):
    """None for the two packages that only hold others."""
    parts = (each for each in ORDER if f"{name}.".startswith(f"quantir.{each}."))
    return next(map(ORDER.index, parts), None)


def test_every_package_has_its_place_and_imports_run_one_way():
    assert {name for name in modules() if place(name) is None} == {"quantir", "quantir.runtime"}
    for module, path in modules().items():
        for name in imports(path):
            assert name.split(".")[0] not in LAYERS[:-1], f"{path} must import through quantir"
            if None not in (place(name), place(module)):
                assert place(name) <= place(module), f"{path} imports {name}"


def test_only_one_module_reaches_an_oracle():
    for module, path in modules().items():
        for name in imports(path):
            assert not name.startswith("onnx.reference"), path
            assert name.split(".")[0] != "onnxruntime" or module.startswith("quantir.oracles.")


def test_only_the_interface_lies_loose():
    loose = {path.stem for path in (ROOT / "quantir").glob("*.py")}
    assert loose == {"__init__", "__main__", "backend", "ir", "model"}


def test_a_wheel_built_without_a_compiler_is_complete_and_runs(tmp_path):
    checkout = tmp_path / "checkout"
    for layer in LAYERS:  # as a checkout without symbolic links has them
        skipped = shutil.ignore_patterns("__pycache__", "*.so", *LAYERS)
        shutil.copytree(ROOT / layer, checkout / layer, ignore=skipped)
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.cfg", "setup.py"):
        shutil.copy(ROOT / name, checkout)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout]
    subprocess.run(build, check=True, capture_output=True, env={**os.environ, "CC": "false"})

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(tmp_path / "site")
    expected = {
        Path(
            "quantir", path.relative_to(ROOT / "quantir" if layer == "quantir" else ROOT)
        ).as_posix()
        for layer in LAYERS
        for path in source_files(layer)
        if path.suffix not in (".c", ".h", ".so")
    }
    assert held == expected

    code = f"""if True:
        import sys
        sys.meta_path = [f for f in sys.meta_path if "editable" not in repr(f).lower()]
        sys.modules["onnxruntime"] = None
        import quantir.cli.main, quantir.runtime
        assert "site" in quantir.runtime.__file__.split({os.sep!r})
        quantir.cli.main.main(["run", {digits.MODEL!r}, {digits.INPUTS!r}, "--profile"])
    """
    options = {"cwd": tmp_path / "site", "check": True, "capture_output": True, "text": True}
    assert "kernels: numpy" in subprocess.run([sys.executable, "-c", code], **options).stdout


@pytest.mark.parametrize("writer", ["tflite", "tosa", "relax"])
def test_a_writer_imports_only_public_names(writer):
    public = {f"{m.__name__}.{n}" for m in (quantir, ir, legalizing) for n in m.__all__}
    for path in (ROOT / "quantir" / writer).glob("*.py"):
        for name in imports(path):
            assert name in public or not name.startswith("quantir.") or name.split(".")[1] == writer
