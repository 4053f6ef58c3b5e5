"""Measures what Python and numpy allocate."""

import tracemalloc
from contextlib import contextmanager


@contextmanager
def peak_memory():
    """Gives a function that tells, after the block, the most bytes that it held at once."""
    peaks = []
    tracemalloc.start()
    try:
        yield lambda: peaks[0]
        peaks.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
