"""One step of RNN, GRU and LSTM.

A cell picks its direction's weights inside the loop's body. There they fold into constants, and
are prepared once like the weights of any other product.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, TypeAlias

from quantir.op_converters.registry import Floats, Strings
from quantir.op_converters.shared.named_activations import ACTIVATIONS
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Value

Activation: TypeAlias = Callable[[Builder, Value], Value]
Projection: TypeAlias = Callable[[Builder, Value, int], Value]
"""Multiplies rows by the weights of the direction with this index."""

_NOT_RECURRENT = {"Celu", "Clip", "HardSwish", "ParametricSoftplus", "Selu"}
_ACTIVATIONS = {name.lower(): f for name, f in ACTIVATIONS.items() if name not in _NOT_RECURRENT}


@dataclass(frozen=True)
class Cell:
    """The plain RNN's cell, which the others extend. `d` is the index of a direction."""

    gates: ClassVar[int] = 1
    default_activations: ClassVar[Strings] = ("Tanh",)
    quantized: ClassVar[bool] = False

    hidden: int
    by_w: Projection
    by_r: Projection
    bias: Value | None
    functions: list[list[Activation]]
    clip: float | None

    @classmethod
    def activations(
        cls, directions: int, names: Strings, alphas: Floats, betas: Floats
    ) -> list[list[Activation]]:
        """Each direction's functions. They take the alphas and betas that they need, in order."""
        count, names = len(cls.default_activations), names or cls.default_activations * 2
        if len(names) not in (count * directions, count * 2):
            raise ModelError(f"activations={list(names)} must name {count * directions} functions")
        unused = {"alpha": list(alphas), "beta": list(betas)}
        functions: list[Activation] = []
        for name in names[: count * directions]:
            check_choice("activations", name.lower(), tuple(_ACTIVATIONS))
            function, keys = _ACTIVATIONS[name.lower()]
            functions.append(partial(function, **{k: unused[k].pop(0) for k in keys if unused[k]}))
        return [functions[:count], functions[count:]]

    def project(self, b: Builder, x: Value, d: int) -> Value:
        """All that does not depend on the states, for the whole sequence at once."""
        first, second = self.biases(b, d)
        return b.add(self.by_w(b, x, d), first and b.add(first, second))

    def step(self, b: Builder, projected: Value, states: list[Value], d: int) -> list[Value]:
        """The next states, the hidden one first."""
        return [self.activate(b, b.add(projected, self.by_r(b, states[0], d)), d, 0)]

    def biases(self, b: Builder, d: int) -> list[Value | None]:
        """Those of the input and of the recurrence."""
        pair = self.bias and b.reshape(b.gather(self.bias, d, 0), [2, self.gates * self.hidden])
        return [pair and b.gather(pair, half, 0) for half in (0, 1)]

    def gate(self, b: Builder, x: Value, first: int, count: int = 1) -> Value:
        return b.slice(x, -1, first * self.hidden, (first + count) * self.hidden)

    def activate(self, b: Builder, x: Value, d: int, function: int) -> Value:
        clipped = x if self.clip is None else b.clamp(x, -self.clip, self.clip)
        return self.functions[d][function](b, clipped)


@dataclass(frozen=True)
class GruCell(Cell):
    """The gates are in the order update, reset, candidate."""

    gates, default_activations = 3, ("Sigmoid", "Tanh")
    linear_before_reset: bool

    def project(self, b: Builder, x: Value, d: int) -> Value:
        return b.add(self.by_w(b, x, d), self.biases(b, d)[0])

    def step(self, b: Builder, projected: Value, states: list[Value], d: int) -> list[Value]:
        (h,) = states
        bias = self.biases(b, d)[1]
        recurrent = b.add(self.by_r(b, h, d), bias)
        update, reset = (
            self.activate(b, b.add(self.gate(b, projected, n), self.gate(b, recurrent, n)), d, 0)
            for n in (0, 1)
        )
        if self.linear_before_reset:
            memory = b.mul(reset, self.gate(b, recurrent, 2))
        else:
            memory = self.gate(b, b.add(self.by_r(b, b.mul(reset, h), d), bias), 2)
        candidate = self.activate(b, b.add(self.gate(b, projected, 2), memory), d, 1)
        return [b.add(b.mul(b.sub(1, update), candidate), b.mul(update, h))]


@dataclass(frozen=True)
class LstmCell(Cell):
    """The gates are in the order input, output, forget, candidate."""

    gates, default_activations = 4, ("Sigmoid", "Tanh", "Tanh")
    peepholes: Value | None
    input_forget: bool

    def step(self, b: Builder, projected: Value, states: list[Value], d: int) -> list[Value]:
        h, c = states
        sums = b.add(projected, self.by_r(b, h, d))

        def gate_value(gate: int, cell: Value) -> Value:
            x = self.gate(b, sums, gate)
            if self.peepholes is not None:
                weights = b.reshape(b.gather(self.peepholes, d, 0), [3, self.hidden])
                x = b.add(x, b.mul(b.gather(weights, gate, 0), cell))
            return self.activate(b, x, d, 0)

        i = gate_value(0, c)
        f = b.sub(1, i) if self.input_forget else gate_value(2, c)
        c = b.add(b.mul(f, c), b.mul(i, self.activate(b, self.gate(b, sums, 3), d, 1)))
        return [b.mul(gate_value(1, c), self.functions[d][2](b, c)), c]
