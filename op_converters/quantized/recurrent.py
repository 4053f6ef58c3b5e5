"""The LSTM with 8-bit weights."""

from quantir.op_converters.registry import MICROSOFT, Floats, Results, Strings, converter
from quantir.op_converters.shared.checks import check_shape
from quantir.op_converters.shared.integer_matmul import dequantized_sums, integer_matmul
from quantir.op_converters.shared.rnn_cells import LstmCell, Projection
from quantir.op_converters.shared.time_steps import direction_count, run_cell
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import EIGHT_BIT
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype


class _QuantizedCell(LstmCell):
    quantized = True


def _projection(codes: Value, scale: Value, zero_point: Value) -> Projection:
    check_dtype(codes, EIGHT_BIT, codes.label)

    def product(b: Builder, x: Value, d: int) -> Value:
        x_codes, x_scale, x_zero_point = b.emit_many(p.DYNAMIC_QUANTIZE, x)
        weights, offset = b.gather(codes, d, 0), b.gather(zero_point, d, 0)
        sums = integer_matmul(b, x_codes, x_zero_point, weights, offset)
        return dequantized_sums(b, sums, x_scale, b.gather(scale, d, 0))

    return product


@converter("DynamicQuantizeLSTM", versions=(1,), domain=MICROSOFT)
def dynamic_quantize_lstm(
    b: Builder, x: Value, w: Value, r: Value, bias: Value | None, sequence_lens: Value | None,
    initial_h: Value | None, initial_c: Value | None, peepholes: Value | None, w_scale: Value,
    w_zero_point: Value, r_scale: Value, r_zero_point: Value, /, *, activation_alpha: Floats = (),
    activation_beta: Floats = (), activations: Strings = (), clip: float | None = None,
    direction: str = "forward", hidden_size: int | None = None, input_forget: int = 0,
) -> Results:  # fmt: skip
    """The input is quantized once for all steps, and the hidden state at each step."""
    hidden, count = hidden_size or r.size(1), direction_count(direction)
    check_shape(w, (count, None, 4 * hidden), "W")
    check_shape(r, (count, hidden, 4 * hidden), "R")
    functions = LstmCell.activations(count, activations, activation_alpha, activation_beta)
    by_w = _projection(w, w_scale, w_zero_point)
    by_r = _projection(r, r_scale, r_zero_point)
    cell = _QuantizedCell(hidden, by_w, by_r, bias, functions, clip, peepholes, bool(input_forget))
    return run_cell(b, cell, x, sequence_lens, [initial_h, initial_c], direction, 0)
