"""Bounds on the resources that a model may ask for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import DTypeLike

from quantir.runtime.errors import InputError, LimitError, ModelError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Far above what real models need, and low enough to stop a hostile one early."""

    tensor_bytes: int = 32 << 30
    """Size of one tensor that is really computed. Stored weights are bounded by their files."""
    subgraph_depth: int = 32
    """Nesting of If, Loop, Scan and function calls."""
    expanded_nodes: int = 100_000
    """Nodes converted inside function bodies and subgraphs."""
    loop_iterations: int = 10_000_000
    """Iterations of one Loop or Scan, those of the loops inside it included."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int) or value < 1:
                raise InputError(f"limit {field.name} must be a positive integer, not {value!r}")

    def check(self, limit: str, amount: int, what: str) -> None:
        allowed = getattr(self, limit)
        if amount > allowed:
            raise LimitError(f"{what} exceeds the limit {limit}={allowed}")


_active: ContextVar[Limits] = ContextVar("limits", default=Limits())  # noqa: B039 (frozen)


def active_limits() -> Limits:
    return _active.get()


@contextmanager
def enforcing(limits: Limits | None) -> Iterator[None]:
    """Apply `limits` to this thread's work inside the block. None keeps the current ones."""
    token = _active.set(limits or _active.get())
    try:
        yield
    finally:
        _active.reset(token)


def reserve(shape: Sequence[int], dtype: DTypeLike) -> None:
    """Call before allocating an array whose size the operands' shapes do not determine."""
    size = np.dtype(dtype).itemsize
    for length in shape:
        if length < 0:
            raise ModelError(f"shape {list(shape)} has a negative size")
        # An empty axis counts as one: reducing or indexing over it would bring the others to life.
        size *= int(length) or 1
    if size > _active.get().tensor_bytes:
        what = f"a {np.dtype(dtype)} tensor of shape {list(shape)} ({size} bytes)"
        _active.get().check("tensor_bytes", size, what)
