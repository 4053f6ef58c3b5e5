"""The native kernels in every build that can be run here: each instruction set, with sanitizers,
and for Arm under qemu. The last two run in a process of their own, built from kernel_server.c."""

import atexit
import ctypes
import hashlib
import os
import platform
import shutil
import struct
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType

import numpy as np
from filelock import FileLock
from numpy.lib.array_utils import byte_bounds

from quantir.importer.pipeline import import_as_written, optimize
from quantir.model import Model
from quantir.runtime.engine import Engine
from quantir.runtime.ir.graph import Graph
from quantir.runtime.native.library import INSTRUCTION_SETS, open_library

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "runtime/native/c"
SERVER = Path(__file__).with_name("kernel_server.c")
MAX_RANK = 8

COMMON = ["-std=gnu11", "-ffp-contract=off", "-fno-strict-aliasing", "-DCYCLES_PER_THREAD=1"]
COMPILERS = {
    "sanitized": ["cc", "-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow",
                  "-fno-sanitize-recover=all", "-DROLLED", "-DEMULATE_VNNI", "-DFOR_TESTS",
                  "-fPIC"],
    "arm": ["aarch64-linux-gnu-gcc", "-O2", "-static"],
}  # fmt: skip


def _built(build, name, sources, *flags):
    """A file in a folder of its own for each state of the sources."""
    compiler = [*COMPILERS[build], *COMMON, "-Wall", "-Werror", f"-I{SOURCES}"]
    text = b"".join(path.read_bytes() for path in [SERVER, *sorted(SOURCES.rglob("*.[ch]"))])
    digest = hashlib.sha256(text + repr(compiler).encode()).hexdigest()[:12]
    file = ROOT / "build/kernels" / f"{build}-{digest}" / name
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):  # test processes run side by side
        if not file.exists():
            subprocess.run([*compiler, *sources, *flags, "-o", f"{file}.new"], check=True)
            os.replace(f"{file}.new", file)
    return file


def _objects(build):
    units = [path for path in sorted(SOURCES.glob("*.c")) if path.name != "module.c"]
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda unit: _built(build, f"{unit.stem}.o", [unit], "-c"), units))


@cache
def server_program(build):
    return _built(build, "server", [SERVER, *_objects(build)], "-pthread", "-lm")


def run_sanitized(module, *arguments):
    """Runs a module in a Python whose whole extension is sanitized, and so its tapes too."""
    sources, headers = [SOURCES / "module.c", *_objects("sanitized")], sysconfig.get_path("include")
    name = f"_kernels{sysconfig.get_config_var('EXT_SUFFIX')}"
    extension = _built("sanitized", name, sources, f"-I{headers}", "-shared", "-pthread", "-lm")
    # The sanitizer's runtime must come first, and must find the C++ one that onnx throws through.
    asked = (["cc", f"-print-file-name={each}"] for each in ("libasan.so", "libstdc++.so.6"))
    found = " ".join(subprocess.check_output(each, text=True).strip() for each in asked)
    start = (
        "import quantir.runtime.native as native, runpy;"
        f" native.__path__.insert(0, {str(extension.parent)!r});"
        f" runpy.run_module({module!r}, run_name='__main__')"
    )
    environment = os.environ | {"LD_PRELOAD": found, "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-c", start, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode


class Server:
    def __init__(self, build):
        command = [
            *(["qemu-aarch64", "-cpu", "max"] if build == "arm" else []),
            server_program(build),
        ]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self.process.communicate)

    def call(self, instruction_set, kernel, threads, *operands):
        operands = [None if buffer is None else np.asarray(buffer) for buffer in operands]
        if any(array is not None and array.ndim > MAX_RANK for array in operands):
            return False
        names = instruction_set.encode(), kernel.encode()
        request = [struct.pack("16s32s2q", *names, threads, len(operands))]
        extents = [None if array is None else _extent(array) for array in operands]
        for place, (array, extent) in enumerate(zip(operands, extents, strict=True)):
            if array is None:
                request.append(bytes(24))
                continue
            unused = [0] * (MAX_RANK - array.ndim)
            first = extents.index(extent)  # a kernel may read what it has just written
            fields = [
                1 + first,
                extent[1],
                array.ctypes.data - extent[0],
                array.itemsize,
                array.ndim,
            ]
            fields += [array.flags.writeable, *array.shape, *unused, *array.strides, *unused]
            request += [struct.pack(f"{len(fields)}q", *fields)]
            request += [ctypes.string_at(*extent)] * (first == place)
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        status = self.process.stdout.read(1)
        assert status, f"the {kernel} kernel crashed on {instruction_set}: see its error output"
        for extent in extents:
            if self.process.stdout.read(1) == b"\1":
                ctypes.memmove(extent[0], self.process.stdout.read(extent[1]), extent[1])
        if status == b"E":
            raise ValueError(f"native kernel {kernel}: operands fail a check")
        return status == b"D"


def _extent(array):
    low, high = byte_bounds(array) if array.size else [array.ctypes.data] * 2
    return low, high - low


_server = cache(Server)


def served(build, instruction_set, threads):
    def library(kernel):
        return lambda *operands: _server(build).call(instruction_set, kernel, threads, *operands)

    return library


def arm_needs_tools():
    """Whether NEON is out of reach: this is no Arm machine, and it cannot emulate one."""
    tools = all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64")))
    return platform.machine() not in ("aarch64", "arm64") and not tools


@cache
def all_builds():
    """Libraries by name, at several thread counts."""
    builds = {}
    for name in INSTRUCTION_SETS:
        builds |= {f"{name} x{threads}": open_library(name, threads) for threads in (1, 2)}
    if sys.platform == "win32":  # the servers need POSIX
        return builds
    builds |= {f"sanitized {name} x3": served("sanitized", name, 3) for name in INSTRUCTION_SETS}
    builds[f"sanitized {INSTRUCTION_SETS[0]} x7"] = served("sanitized", INSTRUCTION_SETS[0], 7)
    if "avx2" in INSTRUCTION_SETS:  # the sanitized build spells its two instructions out
        builds["sanitized avx_vnni x3"] = served("sanitized", "avx_vnni", 3)
    if "neon" not in INSTRUCTION_SETS and not arm_needs_tools():
        builds |= {f"{name} x2": served("arm", name, 2) for name in ("neon", "neon_dot")}
    return builds


class _WithoutTapes(Engine):
    def compile(self, graph, *, replays=False):
        return super().compile(graph, replays=False)


def engine_on(library, **options):
    """A tape cannot call into another process."""
    is_served = library and not isinstance(library("copy"), BuiltinFunctionType)
    engine = (_WithoutTapes if is_served else Engine)("numpy", **options)
    engine.library = library
    return engine


def load_with(library, source, **options):
    """A model that runs on `library`."""
    graph = source if isinstance(source, Graph) else import_as_written(source)
    return Model(optimize(graph).graph, engine_on(library, **options))
