"""Shows some tensors of a float model together with how much each element matters to the outputs.

The outputs get random gradients, of a size that makes each count alike, and those are carried back.
If a tensor then has the gradient g, an error e in it gives the outputs a noise whose share of their
signal is expected to be (sum of g * e)^2. So one pass weighs every error of every tensor.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.calibration.taps import TAP, with_taps
from quantir.quantizer.planning.network import Network
from quantir.quantizer.tuning.derivatives import Pullback, derivative_of
from quantir.runtime import primitives as p
from quantir.runtime.engine import Engine
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, Array, is_float, is_integer
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.limits import active_limits
from quantir.runtime.passes.dead_code import remove_dead_code

Listener: TypeAlias = Callable[[str, Array, Array], None]
"""Takes a tensor's name, with its network's prefix, its values and their gradient."""

_TAPE_BYTES = 1 << 30  # of results. Past that, the tensors in use count as outputs
_QUIETEST = 2.0**-10  # a channel of an output counts as being at least so loud


@dataclass
class _Sum:
    """A gradient, as it adds up."""

    total: Array | None = None

    def add(self, part: Array) -> None:
        self.total = part if self.total is None else self.total + part


class _Tensor(NamedTuple):
    array: Array
    gradient: _Sum | None = None
    """None if no tensor that is shown leads to it."""


class Gradients:
    """`outputs` are the float tensors that the model is judged by."""

    def __init__(self, root: Network, names: Collection[str], outputs: Collection[str]) -> None:
        values = tuple(root.tensors[name] for name in outputs)
        graph = remove_dead_code(replace(root.graph, outputs=values, output_names=tuple(outputs)))
        self.graph, self.outputs = with_taps(root, graph, {*names, *outputs}), outputs
        self.engine = Engine("numpy", None, active_limits())

    def run(self, batch: Batch, listener: Listener) -> None:
        tape = _Tape(self, listener)
        with np.errstate(all="ignore"):
            tape.run(self.graph, [_Tensor(batch.inputs[x.name]) for x in self.graph.inputs])
            tape.rewind()


class _Tape:
    def __init__(self, model: Gradients, listener: Listener) -> None:
        self._model, self._listener, self._random = model, listener, np.random.default_rng(0)
        self._entries: list[tuple[_Sum, list[tuple[Pullback, _Sum | None]]]] = []
        self._bytes = 0

    def run(self, graph: Graph, inputs: Sequence[_Tensor]) -> list[_Tensor]:
        known = dict(zip(graph.inputs, inputs, strict=True))
        last = {value: op for op in graph.ops for value in op.inputs if value not in graph.outputs}

        def tensor(value: Value) -> _Tensor:
            return known[value] if value.constant is None else _Tensor(value.constant)

        for op in graph.ops:
            known.update(zip(op.outputs, self._apply(op, [*map(tensor, op.inputs)]), strict=True))
            for value in op.inputs:
                if last.get(value) is op:
                    known.pop(value, None)
            if self._bytes > _TAPE_BYTES and graph is self._model.graph:
                self._seed(*known.values())
                self.rewind()
        return list(map(tensor, graph.outputs))

    def rewind(self) -> None:
        while self._entries:
            result, operands = self._entries.pop()
            for pullback, operand in operands if result.total is not None else ():
                part = pullback(np.asarray(result.total))
                if operand is not None:
                    operand.add(part)
            result.total = None
        self._bytes = 0

    def _apply(self, op: Op, operands: list[_Tensor]) -> list[_Tensor]:
        if op.primitive is TAP:
            return [self._tap(op.attributes["name"], *operands)]
        if op.primitive is p.IF:
            first, second = op.attributes["then_branch"], op.attributes["else_branch"]
            condition, split = operands[0].array, 1 + len(first.inputs)
            return self.run(
                *(first, operands[1:split]) if condition else (second, operands[split:])
            )
        needed = any(x.gradient for x in operands) and not _decides(op)
        derivative = derivative_of(op) if needed else None
        if needed and not derivative and (simpler := _decomposed(op, operands)):
            return self.run(simpler, [x for x in operands if x.gradient])
        arrays = [x.array for x in operands]
        results = self._compute(op, arrays)
        if derivative is None:
            self._seed(*operands if needed else ())  # a loop, say: its operands stand in for it
            return list(map(_Tensor, results))
        places = [(place, x.gradient) for place, x in enumerate(operands) if x.gradient]
        pullbacks = [(derivative(op, arrays, results[0], place), x) for place, x in places]
        self._bytes += results[0].nbytes * (Trait.MOVES not in op.primitive.traits)
        self._entries.append((gradient := _Sum(), [*pullbacks]))
        return [_Tensor(results[0], gradient)]

    def _compute(self, op: Op, arrays: list[Array]) -> list[Array]:
        if op.subgraphs():
            engine, graph = self._model.engine, _alone(op)
            return engine.run(engine.compile(graph), arrays)
        results: Any = op.primitive.compute(*arrays, **op.attributes)
        return list(map(np.asarray, results if isinstance(results, tuple) else [results]))

    def _tap(self, name: str, x: _Tensor) -> _Tensor:
        shown = _Tensor(x.array, gradient := _Sum())
        self._entries.append((gradient, [(partial(self._show, name, x.array), x.gradient)]))
        if name in self._model.outputs:
            self._seed(shown)
        return shown

    def _show(self, name: str, x: Array, gradient: Array) -> Array:
        if x.size:
            self._listener(name, x.astype(FLOAT32, copy=False), gradient)
        return gradient

    def _seed(self, *tensors: _Tensor) -> None:
        for array, gradient in tensors:
            if gradient and array.size:
                signs = self._random.choice(np.array([-1, 1], FLOAT32), array.shape)
                gradient.add(signs / _loudness(array) / np.sqrt(array.size, dtype=FLOAT32))


def _loudness(y: Array) -> Array:
    """By channel where there are enough values, so that scores count beside boxes."""
    squares = np.square(np.where(np.isfinite(y), y, 0), dtype=float)
    whole = loudness = squares.mean() or 1
    for axis in {1, y.ndim - 1} if y.ndim > 2 else ():
        if y.size >= 32 * y.shape[axis]:
            channels = squares.mean(tuple({*range(y.ndim)} - {axis}), keepdims=True)
            loudness = np.minimum(loudness, np.maximum(channels, _QUIETEST**2 * whole))
    return np.asarray(np.sqrt(loudness), FLOAT32)


def _decides(op: Op) -> bool:
    """Whether it gives only integers or truth values, which have no gradient."""
    return all(is_integer(y.dtype) or y.dtype == bool for y in op.outputs)


def _alone(op: Op) -> Graph:
    inputs = tuple(Value(value.type) for value in op.inputs)
    return Graph(inputs, (replace(op, inputs=inputs),), op.outputs)


def _decomposed(op: Op, operands: Sequence[_Tensor]) -> Graph | None:
    """At the sizes that the operands have now. Those with a gradient are its inputs."""
    if not all(is_float(value.dtype) for value in op.outputs):
        return None
    b = Builder(op.origin)
    inputs = [b.input("", x.dtype, x.shape) if varies else Value.of(x) for x, varies in operands]
    b.emit_many(op.primitive, *inputs, **op.attributes)
    results = b.decompose(b.ops.pop(), exact=False)
    return Graph(tuple(b.inputs), tuple(b.ops), results) if results else None
