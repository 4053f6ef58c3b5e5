"""Builds the native kernels where there is a compiler. Everything else is in setup.cfg."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("runtime/native/c")

FLAGS = [
    "-std=gnu11",
    "-O3",
    "-g0",
    "-ffp-contract=off",  # a multiply and add fused behind our back would round differently
    "-fno-math-errno",
    "-fno-strict-aliasing",  # scratch memory holds words of several types
    "-fvisibility=hidden",
    "-pthread",
]

setup(
    ext_modules=[
        Extension(
            "quantir.runtime.native._kernels",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            libraries=["m"],
            optional=True,
        )
    ]
)
