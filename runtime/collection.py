"""Holds Python's garbage collector off while a model loads."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """All the many new objects stay in use, so looking through them would only cost time."""
    if not gc.isenabled():  # by the program, or by another thread's load
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
