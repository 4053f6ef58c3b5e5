"""Lets another thread stop a run between two steps, at any depth of nesting."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph


class TerminatedError(QuantirError):
    """The caller asked for the run to stop."""


_asked: ContextVar[Callable[[], object] | None] = ContextVar("asked", default=None)


@contextmanager
def stopping_when(asked: Callable[[], object]) -> Iterator[None]:
    """Make `check_stop` raise in this thread, as soon as `asked()` is true."""
    token = _asked.set(asked)
    try:
        check_stop()
        yield
    finally:
        _asked.reset(token)


def check_stop(*_: object) -> None:
    """Serves as an interpreter's timer, so a run that nobody can stop pays nothing per step."""
    if (asked := _asked.get()) and asked():
        raise TerminatedError("the run was stopped: its terminate flag is set")


class Stoppable:
    """The interpreter of a branch or of a loop's body."""

    def __init__(self, interpreter: Any) -> None:
        self.graph: Graph = interpreter.graph
        self._run: Callable[..., list[Array]] = interpreter
        self._iterations = interpreter.iterations

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        if _asked.get() is None:
            return self._run(arrays)
        check_stop()  # the graph may have no steps
        return self._run(arrays, check_stop)

    def iterate(
        self, first: int, most: int, states: Sequence[Array], captured: Sequence[Array]
    ) -> tuple[int, Sequence[Array], list[Array]]:
        if self._iterations is None or _asked.get() is not None or most < 1:
            return 0, states, []
        return self._iterations.run(first, most, states, captured)  # type: ignore[no-any-return]
