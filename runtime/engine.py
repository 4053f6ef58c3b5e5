"""The choice of kernels and threads that graphs are run with."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from quantir.runtime.errors import InputError
from quantir.runtime.interpreter import Interpreter, Timer
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph
from quantir.runtime.limits import Limits, enforcing
from quantir.runtime.plan.prepared import NUMPY_RULES

KERNEL_CHOICES = ("auto", "numpy", "native")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Engine:
    def __init__(
        self, kernels: str = "auto", threads: int | None = None, limits: Limits | None = None
    ) -> None:
        if kernels not in KERNEL_CHOICES:
            raise InputError(f"kernels must be one of {', '.join(KERNEL_CHOICES)}, not {kernels!r}")
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise InputError(f"threads must be a positive integer or None, not {threads!r}")
        if kernels == "native":
            raise InputError("the native kernels are not built")
        self.kernels = "numpy"
        self.threads = threads
        self.limits = limits or Limits()

    def compile(self, graph: Graph) -> Interpreter:
        with enforcing(self.limits):
            return Interpreter(graph, NUMPY_RULES)

    def run(
        self, interpreter: Interpreter, inputs: Sequence[Array], timer: Timer | None = None
    ) -> list[Array]:
        with enforcing(self.limits), _blas.limited(self.threads):
            return interpreter(inputs, timer)


@cache
def _blas_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _BlasThreads:
    """BLAS has one thread count per process: the first run sets it and the last restores it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.runs = 0
        self.limiter: Any = None

    @contextmanager
    def limited(self, threads: int | None) -> Iterator[None]:
        if threads is None:
            yield
            return
        with self.lock:
            if self.runs == 0:
                self.limiter = _blas_controller().limit(limits=min(threads, usable_cores()))
            self.runs += 1
        try:
            yield
        finally:
            with self.lock:
                self.runs -= 1
                if self.runs == 0:
                    self.limiter.restore_original_limits()


_blas = _BlasThreads()
