import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantir
from quantir.runtime import primitives as p
from tests.op_converters.standard.test_recurrent import DIRECTIONS, draw_operands
from tests.support.models import Case, assert_close
from tests.support.standard import normal


def quantized(weights, dtype, per_column, zero_point):
    """Codes as [directions, inputs, gates], with their scales and zero points."""
    columns = weights.swapaxes(1, 2)
    scale = np.abs(columns).max(1 if per_column else (1, 2)) / np.float32(120)
    codes = np.rint(columns / scale.reshape(len(scale), 1, -1)) + zero_point
    return codes.astype(dtype), scale, np.full(scale.shape, zero_point, dtype)


@pytest.mark.covers("com.microsoft.DynamicQuantizeLSTM", oracle="onnxruntime")
@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize(("dtype", "zero_point"), [(np.uint8, 125), (np.int8, 0)])
@given(data=st.data(), direction=DIRECTIONS)
def test_dynamic_quantize_lstm(data, direction, dtype, zero_point, per_column):
    (x, w, r, *rest), hidden = draw_operands(data.draw, "LSTM", direction)
    (w, *w_parameters), (r, *r_parameters) = (
        quantized(v, dtype, per_column, zero_point) for v in (w, r)
    )
    case = Case(
        "com.microsoft.DynamicQuantizeLSTM", x, w, r, *rest, *w_parameters, *r_parameters,
        direction=direction, hidden_size=hidden, outputs=3, symbolic=data.draw(st.booleans()),
    )  # fmt: skip
    # ONNX Runtime approximates the activations. These seeded cases flip no code of the state.
    assert_close(case.quantir(), case.onnxruntime(), atol=1e-5)


def test_only_the_recurrent_product_is_in_the_loop_and_its_weights_are_constant():
    (w, *w_parameters), (r, *r_parameters) = (
        quantized(normal(2, 256, width), np.int8, True, 0) for width in (32, 64)
    )
    operands = (normal(3, 1, 32), w, r, *[None] * 5, *w_parameters, *r_parameters)
    case = Case("com.microsoft.DynamicQuantizeLSTM", *operands, direction="bidirectional")
    graph = quantir.from_onnx(case.model)
    products = [op for op in graph.walk() if op.primitive is p.MATMUL_INTEGER]
    assert [op.inputs[2].constant.shape for op in products if op in graph.ops] == [(32, 256)] * 2
    assert [op.inputs[2].constant.shape for op in products if op not in graph.ops] == [
        (64, 256)
    ] * 2
