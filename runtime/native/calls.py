"""Binds a step to the layouts of its operands, which gives its kernels' calls as data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.dtypes import Array, DType
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.types import Ints
from quantir.runtime.limits import reserve
from quantir.runtime.native.interface import MAX_RANK
from quantir.runtime.native.library import Kernel, Library, empty, encode
from quantir.runtime.native.views import (
    Layout,
    UnsuitedError,
    View,
    dense_strides,
    layout,
    undoing,
)
from quantir.runtime.plan.steps import Donated, Step

Operand: TypeAlias = View | Array | None
Call: TypeAlias = tuple[Kernel, tuple[Operand, ...]]


@dataclass(frozen=True, eq=False)
class Bound:
    """A step for one set of layouts. Its buffers are numbered: the operands, and then its own."""

    calls: Sequence[Call]
    buffers: Sequence[tuple[Ints, DType]]
    results: Sequence[View]
    parts: Sequence[tuple[int, View, Call]]
    """The operands that it only copies into its result: their places, targets and calls."""

    @cached_property
    def code(self) -> bytes:
        return b"".join([encode(*call) for call in self.calls])

    @cached_property
    def size(self) -> int:
        """The bytes that it keeps. An array that was not made for these layouts is read-only."""
        operands = (x for _, each in self.calls for x in each)
        arrays = (x.buffer if isinstance(x, View) else x for x in operands)
        made = (x for x in arrays if isinstance(x, np.ndarray) and x.flags.writeable)
        return 2 * len(self.code) + sum(x.nbytes for x in made)

    def run(self, arrays: Sequence[Array]) -> Any:
        """Call by call, as no tape does. `NotImplemented` if a kernel declines."""
        buffers = [*arrays, *(empty(*each) for each in self.buffers)]

        def find(x: Any, writable: bool = True) -> Any:
            if not isinstance(x, View):
                return x
            if not isinstance(x.buffer, int):
                return x.within(x.buffer)
            if x.buffer < len(arrays):
                return x.within(arrays[x.buffer], writable=writable)
            return np.ndarray(x.shape, x.dtype, buffers[x.buffer], x.offset, x.strides)

        if not all(kernel(*map(find, operands)) for kernel, operands in self.calls):
            return NotImplemented
        return tuple(find(y, writable=False) for y in self.results)


class Calls:
    """Notes what a step does. Each method raises `UnsuitedError` for what no kernel takes."""

    def __init__(
        self, library: Library, known: Sequence[Layout | Array], target: View | None
    ) -> None:
        """A `target` is where the result should go. It then is the step's first own buffer."""
        self._library, self._known = library, known
        self._calls: list[Call] = []
        self._parts: list[tuple[int, View, Call]] = []
        self._buffers: list[tuple[Ints, DType]] = [((0,), target.dtype)] if target else []
        self._target = target and target._replace(buffer=len(known))

    def __call__(self, kernel: str, *operands: Operand) -> None:
        if any(x is not None and (0 in x.shape or len(x.shape) > MAX_RANK) for x in operands):
            raise UnsuitedError
        self._calls.append((self._library(kernel), operands))

    def views(self, dtypes: Sequence[DType]) -> list[View]:
        """Of the operands."""
        return [
            View(place, 0, dtype, x.shape, x.strides) if isinstance(x, Layout) else View.of(x)
            for place, (x, dtype) in enumerate(zip(self._known, dtypes, strict=True))
        ]

    def empty(self, shape: Ints, dtype: DType, order: Sequence[int] = ()) -> View:
        """`order` has the axes from the outermost in memory."""
        reserve(shape, dtype)
        sizes = tuple([shape[axis] for axis in order]) or shape
        self._buffers.append((sizes, dtype))
        number = len(self._known) + len(self._buffers) - 1
        x = View(number, 0, dtype, sizes, dense_strides(sizes, dtype.itemsize))
        return x.transpose(undoing(order)) if order else x

    def result(self, shape: Ints, dtype: DType, order: Sequence[int] = ()) -> View:
        """For the step's final result, if it may have any strides and so lie in a concatenation."""
        return self._target or self.empty(shape, dtype, order)

    def is_donated(self, x: View) -> bool:
        known = self._known[x.buffer] if isinstance(x.buffer, int) else None
        return isinstance(known, Layout) and known.is_donated

    def copy_part(self, place: int, x: View, target: View) -> None:
        """The operand at `place`, whose producer may as well write into `target` itself."""
        self("copy", x, target)
        self._parts.append((place, target, self._calls[-1]))

    def contiguous(self, x: View) -> View:
        return x if x.is_contiguous else self.copy(x)

    def copy(self, x: View) -> View:
        self("copy", x, y := self.empty(x.shape, x.dtype))
        return y

    def reshape(self, x: View, shape: Ints) -> View:
        return x.reshaped(shape) or self.reshape(self.contiguous(x), shape)

    def flat(self, x: View) -> View:
        return self.reshape(self.contiguous(x), (x.size,))

    def mapped(self, x: View, dtype: DType) -> tuple[View, View, View]:
        """For a kernel that maps vectors: `x` in memory order, a vector to fill, and the result."""
        y = self.empty(x.shape, dtype, order := x.order)
        return self.flat(x.transpose(order)), self.flat(y.transpose(order)), y

    def finish(self, results: View | Sequence[View]) -> Bound:
        listed = [results] if isinstance(results, View) else results
        if not all(isinstance(y.buffer, int) for y in listed):
            raise UnsuitedError
        return Bound(self._calls, self._buffers, listed, self._parts)


def layout_of(x: Array) -> Layout:
    return layout(x.shape, x.strides, type(x) is Donated)


def native_step(
    library: Library,
    kernel: str,
    ops: Sequence[Op],
    inputs: Sequence[Value],
    describe: Callable[..., View | Sequence[View]],
    *,
    contents: tuple[int, ...] = (),
    **fields: Any,
) -> Step:
    """`describe` takes `Calls` and a `View` of each input, or an array for those in `contents`."""
    dtypes = [value.dtype for value in inputs]

    def bind(known: Sequence[Layout | Array], target: View | None = None) -> Bound | None:
        calls = Calls(library, known, target)
        operands = [known[n] if n in contents else x for n, x in enumerate(calls.views(dtypes))]
        try:
            return calls.finish(describe(calls, *operands))
        except (UnsuitedError, QuantirError):  # the definitions say what is wrong
            return None

    last: list[tuple[object, Bound | None]] = [(None, None)]

    def run(*arrays: Array) -> Any:
        key = [
            (x.shape, x.tobytes()) if n in contents else layout_of(x) for n, x in enumerate(arrays)
        ]
        earlier, bound = last[0]
        if key != earlier:
            bound = bind(
                [x.copy() if n in contents else layout_of(x) for n, x in enumerate(arrays)]
            )
            last[0] = key, bound
        return bound.run(arrays) if bound else NotImplemented

    name = f"native {kernel}"
    return Step(name, tuple(ops), tuple(inputs), run, bind=bind, contents=contents, **fields)
