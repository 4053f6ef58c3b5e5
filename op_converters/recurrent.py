"""RNN, GRU and LSTM, and the LSTM with quantized weights.

A cell picks its direction's weights inside the loop's body. There they fold into constants, and
are prepared once like the weights of any other product.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from quantir.op_converters.precision import rounded_once
from quantir.op_converters.quantized_matmul import integer_product, real_product
from quantir.op_converters.recurrence import (
    Activation,
    Sequences,
    activations_of,
    direction_count,
    recur,
)
from quantir.op_converters.registry import MICROSOFT, Floats, Results, Strings, converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import EIGHT_BIT
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype
from quantir.runtime.ir.types import Shape, format_shape, shapes_conflict

_Product: TypeAlias = Callable[[Builder, Value, int], Value]
"""Multiplies rows by one direction's weights."""

_LSTM_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")


def _check_shape(value: Value | None, shape: Shape, what: str) -> None:
    if value is not None and shapes_conflict(value.shape, shape):
        raise ModelError(f"{what} must have shape {format_shape(shape)}, but is {value.type}")


def _float_products(
    w: Value, r: Value, direction: str, gates: int, hidden: int
) -> tuple[_Product, _Product]:
    _check_shape(w, (direction_count(direction), gates * hidden, None), "W")
    _check_shape(r, (direction_count(direction), gates * hidden, hidden), "R")

    def by(weights: Value) -> _Product:
        return lambda b, x, side: b.matmul(x, b.transpose(b.gather(weights, side, 0), (1, 0)))

    return by(w), by(r)


def _quantized_product(codes: Value, scale: Value, zero_point: Value) -> _Product:
    check_dtype(codes, EIGHT_BIT, codes.label)

    def product(b: Builder, x: Value, side: int) -> Value:
        x_codes, x_scale, x_zero_point = b.emit_many(p.DYNAMIC_QUANTIZE, x)
        weights, offset = b.gather(codes, side, 0), b.gather(zero_point, side, 0)
        sums = integer_product(b, x_codes, x_zero_point, weights, offset)
        return real_product(b, sums, x_scale, b.gather(scale, side, 0))

    return product


@dataclass(frozen=True)
class _Gates:
    """The parts that all cells have."""

    hidden: int
    by_w: _Product
    by_r: _Product
    bias: Value | None
    functions: list[list[Activation]]
    clip: float | None

    def biases(self, b: Builder, side: int, gates: int) -> list[Value | None]:
        """Those of the input and of the recurrence."""
        if self.bias is None:
            return [None, None]
        both = b.reshape(b.gather(self.bias, side, 0), [2, gates * self.hidden])
        return [b.gather(both, half, 0) for half in (0, 1)]

    def projected(self, b: Builder, x: Value, side: int, gates: int) -> Value:
        first, second = self.biases(b, side, gates)
        return b.add(self.by_w(b, x, side), first and b.add(first, second))

    def gate(self, b: Builder, x: Value, first: int, count: int = 1) -> Value:
        return b.slice(x, -1, first * self.hidden, (first + count) * self.hidden)

    def activate(self, b: Builder, x: Value, side: int, function: int) -> Value:
        clipped = x if self.clip is None else b.clamp(x, -self.clip, self.clip)
        return self.functions[side][function](b, clipped)


class _Plain(_Gates):
    def project(self, b: Builder, x: Value, side: int) -> Value:
        return self.projected(b, x, side, 1)

    def step(self, b: Builder, projected: Value, states: list[Value], side: int) -> list[Value]:
        return [self.activate(b, b.add(projected, self.by_r(b, states[0], side)), side, 0)]


@dataclass(frozen=True)
class _Gru(_Gates):
    """The gates are in the order update, reset, candidate."""

    linear_before_reset: bool

    def project(self, b: Builder, x: Value, side: int) -> Value:
        return b.add(self.by_w(b, x, side), self.biases(b, side, 3)[0])

    def step(self, b: Builder, projected: Value, states: list[Value], side: int) -> list[Value]:
        (h,) = states
        bias = self.biases(b, side, 3)[1]
        recurrent = b.add(self.by_r(b, h, side), bias)
        both = self.activate(b, self.gate(b, b.add(projected, recurrent), 0, 2), side, 0)
        update, reset = self.gate(b, both, 0), self.gate(b, both, 1)
        if self.linear_before_reset:
            memory = b.mul(reset, self.gate(b, recurrent, 2))
        else:
            memory = self.gate(b, b.add(self.by_r(b, b.mul(reset, h), side), bias), 2)
        candidate = self.activate(b, b.add(self.gate(b, projected, 2), memory), side, 1)
        return [b.add(b.mul(b.sub(1, update), candidate), b.mul(update, h))]


@dataclass(frozen=True)
class _Lstm(_Gates):
    """The gates are in the order input, output, forget, candidate."""

    peepholes: Value | None
    input_forget: bool

    def project(self, b: Builder, x: Value, side: int) -> Value:
        return self.projected(b, x, side, 4)

    def step(self, b: Builder, projected: Value, states: list[Value], side: int) -> list[Value]:
        h, c = states
        sums = b.add(projected, self.by_r(b, h, side))

        def opening(gate: int, cell: Value) -> Value:
            x = self.gate(b, sums, gate)
            if self.peepholes is not None:
                weights = b.reshape(b.gather(self.peepholes, side, 0), [3, self.hidden])
                x = b.add(x, b.mul(b.gather(weights, gate, 0), cell))
            return self.activate(b, x, side, 0)

        admit = opening(0, c)
        keep = b.sub(1, admit) if self.input_forget else opening(2, c)
        c = b.add(b.mul(keep, c), b.mul(admit, self.activate(b, self.gate(b, sums, 3), side, 1)))
        return [b.mul(opening(1, c), self.functions[side][2](b, c)), c]


@converter("RNN", versions=(7, 14, 22))
@rounded_once
def rnn(
    b: Builder, x: Value, w: Value, r: Value, bias: Value | None = None,
    sequence_lens: Value | None = None, initial_h: Value | None = None, /, *,
    activation_alpha: Floats = (), activation_beta: Floats = (), activations: Strings = (),
    clip: float | None = None, direction: str = "forward", hidden_size: int | None = None,
    layout: int = 0,
) -> Results:  # fmt: skip
    hidden = hidden_size or r.size(2)
    functions = activations_of(direction, ("Tanh",), activations, activation_alpha, activation_beta)
    cell = _Plain(hidden, *_float_products(w, r, direction, 1, hidden), bias, functions, clip)
    return recur(b, cell, Sequences(x, sequence_lens, [initial_h], direction, layout), hidden)


@converter("GRU", versions=(7, 14, 22))
@rounded_once
def gru(
    b: Builder, x: Value, w: Value, r: Value, bias: Value | None = None,
    sequence_lens: Value | None = None, initial_h: Value | None = None, /, *,
    activation_alpha: Floats = (), activation_beta: Floats = (), activations: Strings = (),
    clip: float | None = None, direction: str = "forward", hidden_size: int | None = None,
    layout: int = 0, linear_before_reset: int = 0,
) -> Results:  # fmt: skip
    hidden, defaults = hidden_size or r.size(2), ("Sigmoid", "Tanh")
    functions = activations_of(direction, defaults, activations, activation_alpha, activation_beta)
    products = _float_products(w, r, direction, 3, hidden)
    cell = _Gru(hidden, *products, bias, functions, clip, bool(linear_before_reset))
    return recur(b, cell, Sequences(x, sequence_lens, [initial_h], direction, layout), hidden)


@converter("LSTM", versions=(7, 14, 22))
@rounded_once
def lstm(
    b: Builder, x: Value, w: Value, r: Value, bias: Value | None = None,
    sequence_lens: Value | None = None, initial_h: Value | None = None,
    initial_c: Value | None = None, peepholes: Value | None = None, /, *,
    activation_alpha: Floats = (), activation_beta: Floats = (), activations: Strings = (),
    clip: float | None = None, direction: str = "forward", hidden_size: int | None = None,
    input_forget: int = 0, layout: int = 0,
) -> Results:  # fmt: skip
    hidden = hidden_size or r.size(2)
    functions = activations_of(
        direction, _LSTM_ACTIVATIONS, activations, activation_alpha, activation_beta
    )
    products = _float_products(w, r, direction, 4, hidden)
    cell = _Lstm(hidden, *products, bias, functions, clip, peepholes, bool(input_forget))
    data = Sequences(x, sequence_lens, [initial_h, initial_c], direction, layout)
    return recur(b, cell, data, hidden)


@converter("DynamicQuantizeLSTM", versions=(1,), domain=MICROSOFT)
def dynamic_quantize_lstm(
    b: Builder, x: Value, w: Value, r: Value, bias: Value | None, sequence_lens: Value | None,
    initial_h: Value | None, initial_c: Value | None, peepholes: Value | None, w_scale: Value,
    w_zero_point: Value, r_scale: Value, r_zero_point: Value, /, *, activation_alpha: Floats = (),
    activation_beta: Floats = (), activations: Strings = (), clip: float | None = None,
    direction: str = "forward", hidden_size: int | None = None, input_forget: int = 0,
) -> Results:  # fmt: skip
    """The input is quantized once for all steps, and the hidden state at each step."""
    hidden = hidden_size or r.size(1)
    _check_shape(w, (direction_count(direction), None, 4 * hidden), "W")
    _check_shape(r, (direction_count(direction), hidden, 4 * hidden), "R")
    functions = activations_of(
        direction, _LSTM_ACTIVATIONS, activations, activation_alpha, activation_beta
    )
    by_w = _quantized_product(w, w_scale, w_zero_point)
    by_r = _quantized_product(r, r_scale, r_zero_point)
    cell = _Lstm(hidden, by_w, by_r, bias, functions, clip, peepholes, bool(input_forget))
    return recur(b, cell, Sequences(x, sequence_lens, [initial_h, initial_c], direction, 0), hidden)
