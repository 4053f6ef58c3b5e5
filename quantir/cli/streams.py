"""Keeps a command going when its output cannot be delivered."""

import io
import os
from collections.abc import Callable
from typing import Any, TextIO


class Outlet:
    """Stands in for a standard stream. Once that fails, it drops whatever else is written.

    So a reader that leaves, as in `quantir compare ... | head`, costs no file and no verdict.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # None if the process was started without it
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        self.failure: OSError | None = None
        """Why text that was wanted is lost. A reader that left did not want it."""

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            if not isinstance(error, BrokenPipeError):
                self.failure = error
            with open(os.devnull, "wb") as nowhere:  # Python flushes once more as it exits
                os.dup2(nowhere.fileno(), self._stream.fileno())
