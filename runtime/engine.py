"""The choice of kernels and threads that graphs are run with."""

import os
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from quantir.runtime.cores import default_threads, usable_cores
from quantir.runtime.errors import InputError
from quantir.runtime.interpreter import Interpreter
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph
from quantir.runtime.limits import Limits, enforcing
from quantir.runtime.mapping import mapped_files
from quantir.runtime.native.library import INSTRUCTION_SETS, open_library
from quantir.runtime.native.rules.choice import native_rules
from quantir.runtime.passes.decomposition import spell_out_rows
from quantir.runtime.passes.driver import run_passes
from quantir.runtime.passes.halves import widen_halves
from quantir.runtime.passes.layout import channels_first
from quantir.runtime.passes.loop_states import fix_stored_states
from quantir.runtime.plan.instructions import Timer
from quantir.runtime.plan.prepared import NUMPY_RULES, next_draw
from quantir.runtime.primitives.randomness import Streams
from quantir.runtime.self_check import trusted_instruction_set

KERNEL_CHOICES = ("auto", "numpy", "native")


class Engine:
    def __init__(
        self,
        kernels: str = "auto",
        threads: int | None = None,
        limits: Limits | None = None,
        round_halves: bool = True,
    ) -> None:
        if kernels not in KERNEL_CHOICES:
            raise InputError(f"kernels must be one of {', '.join(KERNEL_CHOICES)}, not {kernels!r}")
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise InputError(f"threads must be a positive integer or None, not {threads!r}")
        if kernels == "native" and not INSTRUCTION_SETS:
            raise InputError(
                "the native kernels were not built: reinstall quantir where there is a C compiler"
            )
        self._choice = (kernels, threads, limits, round_halves)
        self.round_halves = round_halves
        self._streams = Streams()
        self.threads = min(threads, usable_cores()) if threads else default_threads()
        self.limits = limits or Limits()
        native = kernels != "numpy" and bool(INSTRUCTION_SETS)
        chosen = trusted_instruction_set(INSTRUCTION_SETS) if native else None
        self.kernels = f"native ({chosen})" if chosen else "numpy"
        self.library = open_library(chosen, self.threads) if chosen else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, self._choice  # the machine that unpickles it makes the choices again

    def restarted(self) -> "Engine":
        """The same, with its seeded random numbers from their start."""
        twin = object.__new__(Engine)
        vars(twin).update(vars(self), _streams=self._streams.restarted())
        return twin

    def compile(self, graph: Graph, *, replays: bool = True) -> Interpreter:
        """Without `replays` it makes no tape, and so is what tapes are checked against."""
        for file in mapped_files(graph):
            file.check()
        # numpy's definitions round halves by themselves.
        widens = self.library is not None or not self.round_halves
        passes = [channels_first, fix_stored_states, *[widen_halves(self.round_halves)] * widens]
        rules = [*NUMPY_RULES, next_draw.using(self._streams)]
        with enforcing(self.limits):
            if self.library is None:
                return Interpreter(run_passes(graph, passes), rules)
            graph = run_passes(graph, [*passes, spell_out_rows])
            every = [*native_rules(self.library), *rules]
            return Interpreter(graph, every, self.library if replays else None)

    def run(
        self, interpreter: Interpreter, inputs: Sequence[Array], timer: Timer | None = None
    ) -> list[Array]:
        # Idle BLAS threads spin, and would take the cores from the native kernels' pool.
        shares_cores = self.library is not None and not interpreter.relies_on_blas
        try:
            _blas.lower(1 if shares_cores else self.threads)
            with enforcing(self.limits):
                for file in interpreter.files:  # to read past the end of one would be fatal
                    file.check()
                results = interpreter(inputs, timer)
                for file in interpreter.files:
                    file.check()
                return results
        finally:
            try:
                _blas.restore()
            except BaseException:  # an interrupt can land anywhere, even here
                _blas.restore()
                raise


@cache
def _blas_libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _BlasThreads:
    """BLAS has one thread count per process: the first run lowers it and the last restores it.

    Either method can be cut short at any point, and `restore` still sets things right.
    """

    def __init__(self) -> None:
        self.reset()
        self.lowered: list[tuple[Any, int]] = []

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.running: set[int] = set()

    def lower(self, threads: int) -> None:
        with self.lock:
            self.running.add(threading.get_ident())
            if len(self.running) == 1 and not self.lowered:
                counts = ((library, library.get_num_threads()) for library in _blas_libraries())
                self.lowered = [(library, n) for library, n in counts if n and n > threads]
                for library, _ in self.lowered:
                    library.set_num_threads(threads)

    def restore(self) -> None:
        with self.lock:
            self.running.discard(threading.get_ident())
            if not self.running:
                for library, count in self.lowered:
                    library.set_num_threads(count)
                self.lowered = []


_blas = _BlasThreads()
if hasattr(os, "register_at_fork"):  # another thread may hold the lock when this one forks
    os.register_at_fork(after_in_child=_blas.reset)
