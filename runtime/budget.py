"""Keeps the optional work of loading in proportion to the model's own weights.

A few bytes of a file can describe a vast constant. What the budget does not cover is not folded or
prepared, and is computed by each run instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from quantir.runtime.ir.graph import Graph

_PREPARED_BYTES = 64 << 20
_PREPARED_PER_STORED = 5  # numpy multiplies codes as floats, which take four times the room


@dataclass
class Budget:
    left: float

    def spend(self, amount: float) -> bool:
        """Whether the amount was there to be taken."""
        if amount > self.left:
            return False
        self.left -= amount
        return True


def stored_bytes(graph: Graph) -> int:
    """The memory behind the constants. Views and broadcasts add nothing to it."""
    owners = {}
    for array in (value.constant for op in graph.walk() for value in op.inputs):
        if (owner := array) is not None:
            while isinstance(owner.base, np.ndarray):
                owner = owner.base
            owners[id(owner)] = owner.nbytes
    return sum(owners.values())


_preparation: ContextVar[Budget | None] = ContextVar("preparation", default=None)


@contextmanager
def preparing(graph: Graph, size: int | None = None) -> Iterator[None]:
    """Give a plan its budget of bytes. The plans of nested graphs draw on the same."""
    if (budget := _preparation.get()) is None:
        usual = _PREPARED_BYTES + _PREPARED_PER_STORED * stored_bytes(graph)
        budget = Budget(usual if size is None else size)
    token = _preparation.set(budget)
    try:
        yield
    finally:
        _preparation.reset(token)


def may_prepare(size: int) -> bool:
    """Ask before keeping `size` bytes in a plan, as packed weights or a table."""
    budget = _preparation.get()
    return budget is None or budget.spend(size)
