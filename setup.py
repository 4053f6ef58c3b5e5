"""Builds the native kernels where there is a compiler. Everything else is in setup.cfg."""

import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("runtime/native/c")
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


def compile_flags(platform, *, is_gcc):
    flags = [
        "-std=gnu11",
        "-O3",
        "-g0",
        "-ffp-contract=off",  # a multiply and add fused behind our back would round differently
        "-fno-math-errno",
        "-fno-strict-aliasing",  # scratch memory holds words of several types
        *["-DPy_LIMITED_API=0x030B0000"] * HAS_STABLE_ABI,
    ]
    if platform != "win32":
        return [*flags, "-fvisibility=hidden", "-pthread"]
    flags.append("-DMS_WIN64")  # which Python's headers define only for MSVC
    # There GCC does not align the stack for the vectors that it spills (its bug 54412).
    return [*flags, *["-Wa,-muse-unaligned-vector-move"] * is_gcc]


def link_flags(platform):
    return ["-static"] if platform == "win32" else ["-pthread", "-lm"]


def instruction_set_flags(compiler):
    """See runtime/native/c/sets.h, and docs/installing.md for the variable."""
    choice = os.environ.get("QUANTIR_BUILD_FOR", "any")
    if choice not in ("any", "this-processor", "tests"):
        sys.exit(f"QUANTIR_BUILD_FOR must be any, this-processor or tests, not {choice!r}")
    if choice != "this-processor":
        return ["-DFOR_TESTS"] * (choice == "tests")
    macros = predefined(compiler, "-march=native")
    sets = {"__AVX512VNNI__": "AVX512_VNNI", "__AVXVNNI__": "AVX_VNNI", "__AVX512BW__": "AVX512"}
    fastest = next((name for macro, name in sets.items() if macro in macros), None)
    return [f"-DBUILDS_{name}=0" for name in sets.values() if name != fastest]


def predefined(compiler, *flags):
    command = [*compiler, *flags, "-dM", "-E", "-x", "c", os.devnull]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()


class BuildKernels(build_ext):
    def initialize_options(self):
        super().initialize_options()
        if sys.platform == "win32":  # MSVC lacks GNU C's vectors
            self.compiler = "mingw32"

    def run(self):
        # An earlier build may have had other flags, or a name that Python would find first.
        for folder in (Path(self.build_lib, "quantir"), *[Path()] * bool(self.inplace)):
            for file in folder.glob("runtime/native/_kernels*"):
                if file.suffix in (".so", ".pyd"):
                    file.unlink()
        try:
            super().run()
        except OSError as error:  # there is no compiler
            self.warn(f"the native kernels are left out: {error}")

    def get_libraries(self, extension):
        is_stable = sys.platform == "win32" and HAS_STABLE_ABI
        return ["python3"] if is_stable else super().get_libraries(extension)

    def build_extension(self, extension):
        compiler = list(takewhile(lambda word: word[0] != "-", self.compiler.compiler_so))
        flags = compile_flags(sys.platform, is_gcc="__clang__" not in predefined(compiler))
        extension.extra_compile_args = flags + instruction_set_flags(compiler)
        extension.extra_link_args = link_flags(sys.platform)
        compile_units = self.compiler.compile

        def side_by_side(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda unit: compile_units([unit], **options)[0], sources))

        self.compiler.compile = side_by_side
        super().build_extension(extension)


if __name__ == "__main__":
    kernels = Extension(
        "quantir.runtime.native._kernels",
        sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
        depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
        py_limited_api=HAS_STABLE_ABI,
        optional=True,
    )
    setup(
        ext_modules=[kernels],
        cmdclass={"build_ext": BuildKernels},
        options={"bdist_wheel": {"py_limited_api": "cp311"}} if HAS_STABLE_ABI else {},
    )
