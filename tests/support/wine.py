"""A Windows Python under Wine, with this checkout installed and its kernels cross-compiled."""

import os
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOME = ROOT / "build/windows"
PYTHON, PACKAGES, PROJECT = HOME / "python", HOME / "packages", HOME / "project"
COMPILER = "x86_64-w64-mingw32-gcc"
REQUIREMENTS = (
    "lazy_loader ml_dtypes numpy onnx pillow rich threadpoolctl onnxruntime tflite"
    " colorama filelock hypothesis pytest"
)
ENVIRONMENT = {
    "WINEPREFIX": str(HOME / "wine"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "mscoree,mshtml=",  # or Wine would offer to download them
    "WINEPATH": f"Z:{PYTHON};Z:{PYTHON}/Library/bin",
    "PYTHONPATH": f"Z:{PROJECT};Z:{PACKAGES}",
}


def _call(*command):
    subprocess.run(command, env=os.environ | ENVIRONMENT, check=True)


def _install_python():
    _call("micromamba", "create", "--quiet", "--yes", "--prefix", PYTHON, "--platform", "win-64",
          "--channel", "conda-forge", "python=3.11")  # fmt: skip
    _call(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", PACKAGES,
          "--platform", "win_amd64", "--python-version", "3.11", "--only-binary", ":all:",
          "--constraint", ROOT / "constraints.txt", *REQUIREMENTS.split())  # fmt: skip
    _call("winecfg", "-v", "win10")


def _cross_compile():
    setup = runpy.run_path(str(ROOT / "setup.py"))
    flags = *setup["compile_flags"]("win32", is_gcc=True), f"-I{PYTHON}/include"

    def compiled(unit):
        _call(
            COMPILER, *flags, "-Wall", "-Werror", "-c", unit, "-o", file := HOME / f"{unit.stem}.o"
        )
        return file

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, sorted((ROOT / setup["SOURCES"]).glob("*.c"))))
    extension = PROJECT / "quantir/runtime/native/_kernels.pyd"
    linking = *setup["link_flags"]("win32"), PYTHON / "python3.dll"
    _call(COMPILER, "-shared", *objects, *linking, "-o", extension)


def install():
    stamp, pins = HOME / "installed", (ROOT / "constraints.txt").read_text("utf-8") + REQUIREMENTS
    if not stamp.exists() or stamp.read_text("utf-8") != pins:
        shutil.rmtree(HOME, ignore_errors=True)
        HOME.mkdir(parents=True)
        _install_python()
        stamp.write_text(pins, "utf-8")
    shutil.rmtree(PROJECT, ignore_errors=True)
    skipped = shutil.ignore_patterns("__pycache__", "*.so")
    for folder in ("quantir", "tests", "examples"):  # its links give the installed layout
        shutil.copytree(ROOT / folder, PROJECT / folder, ignore=skipped)
    shutil.copy(ROOT / "setup.cfg", PROJECT)
    _cross_compile()


def python(*arguments):
    """What it prints, with Linux's line ends."""
    runtime = {"WINEDLLOVERRIDES": "ucrtbase=n"}  # numpy needs more than Wine's own C runtime has
    done = subprocess.run(
        ["wine", PYTHON / "python.exe", *arguments], cwd=PROJECT,
        env=os.environ | ENVIRONMENT | runtime,
        input="", capture_output=True, text=True, errors="replace", check=False,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
