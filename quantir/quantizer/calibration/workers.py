"""Works through batches, here or on an executor, without holding them all."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from functools import partial
from itertools import islice
from typing import TypeVar

from quantir.quantizer.calibration.data import Batch
from quantir.runtime.errors import InputError

_T = TypeVar("_T")
_BATCHES_PER_TASK = 8  # each task carries the model, so it should be worth sending
_PENDING_TASKS = 32


def each_batch(
    work: Callable[[Batch], _T], batches: Iterable[Batch], executor: Executor | None
) -> Generator[_T, None, None]:
    """The results in the order of the batches, so that an executor changes no bit of a sum."""
    if executor is None:
        yield from map(work, batches)
    else:
        for results in each_task(partial(_all, work), batches, executor):
            yield from results


def each_task(
    work: Callable[[list[Batch]], _T], batches: Iterable[Batch], executor: Executor
) -> Generator[_T, None, None]:
    if not isinstance(executor, Executor):
        raise InputError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}"
        )
    remaining, pending = iter(batches), deque[Future[_T]]()
    try:
        while (task := list(islice(remaining, _BATCHES_PER_TASK))) or pending:
            if task:
                pending.append(executor.submit(partial(work, task)))
            if not task or len(pending) >= _PENDING_TASKS or pending[0].done():
                yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def _all(work: Callable[[Batch], _T], batches: list[Batch]) -> list[_T]:
    return list(map(work, batches))
