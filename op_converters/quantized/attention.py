"""Self-attention whose projection is a product of 8-bit codes."""

from quantir.op_converters.registry import MICROSOFT, Results, converter
from quantir.op_converters.shared.integer_matmul import dequantized_sums, integer_matmul
from quantir.op_converters.shared.padded_attention import Masking, self_attention
from quantir.op_converters.shared.quant_params import per_tensor
from quantir.runtime.errors import check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype, check_rank


@converter("QAttention", versions=(1,), domain=MICROSOFT)
def qattention(
    b: Builder, x: Value, weight: Value, bias: Value, input_scale: Value, weight_scale: Value,
    mask_index: Value | None = None, input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None, past: Value | None = None, /, *, num_heads: int,
    do_rotary: int = 0, mask_filter_value: float = -10000.0, past_present_share_buffer: int = 0,
    scale: float = 0.0, unidirectional: int = 0,
) -> Results:  # fmt: skip
    check_choice("do_rotary", do_rotary, [0])
    check_choice("past_present_share_buffer", past_present_share_buffer, [0])
    check_rank(weight, 2, "the weight")
    for operand in (x, weight):
        check_dtype(operand, EIGHT_BIT, operand.label)
    x_scale, x_zero_point = per_tensor(b, input_scale, input_zero_point, x.dtype)
    sums = integer_matmul(b, x, x_zero_point, weight, weight_zero_point)
    projected = b.add(dequantized_sums(b, sums, x_scale, weight_scale), b.cast(bias, FLOAT32))
    masking = Masking(mask_index, unidirectional, mask_filter_value, broadcasts=True)
    past = past and b.cast(past, FLOAT32)
    results = self_attention(b, projected, None, num_heads, past, masking, scale)
    return [y and b.cast(y, bias.dtype) for y in results]
