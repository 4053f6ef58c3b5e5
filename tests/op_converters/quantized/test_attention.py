import numpy as np
import pytest
from hypothesis import given

from tests.op_converters.contrib.test_attention import MASKS, common_attributes, few, padding_mask
from tests.support.fused import assert_agrees, codes, covers, floats, generators, maybe, pick
from tests.support.models import Case, assert_identical


def qattention_operands(rng, form, weight_type):
    batch, length, heads, size, earlier = rng.integers(1, 5, 5).tolist()
    past = maybe(rng, floats(rng, 2, batch, heads, earlier, size))
    width = 3 * heads * size
    columns = pick(rng, (), (width,))
    operands = [
        codes(rng, np.uint8, batch, length, 9),
        codes(rng, weight_type, 9, width),
        floats(rng, width),
        np.float32(0.007),
        rng.uniform(0.001, 0.004, columns).astype(np.float32),
        padding_mask(rng, form, batch, length, length + (0 if past is None else earlier)),
        maybe(rng, codes(rng, np.uint8)),
        maybe(rng, codes(rng, weight_type, *columns)),
        past,
    ]
    return operands, {"fed": (0, 3, 5, 6, 8), "outputs": 2, **common_attributes(rng, heads)}


@covers("QAttention")
@pytest.mark.parametrize("weight_type", [np.uint8, np.int8])
@pytest.mark.parametrize("form", MASKS)
@few
@given(rng=generators)
def test_qattention(rng, form, weight_type):
    operands, options = qattention_operands(rng, form, weight_type)
    case = Case("com.microsoft.QAttention", *operands, **options)
    assert_agrees(case)
    assert_identical(case.quantir()[1:], case.onnxruntime()[1:])


@covers("QAttention")
@pytest.mark.parametrize("weight_type", [np.uint8, np.int8])
def test_qattention_with_signed_input(rng, weight_type):
    """ONNX Runtime has no such kernel, so it gets the same values as unsigned codes."""
    operands, options = qattention_operands(rng, "ends", weight_type)
    operands[6] = np.uint8(131)
    unsigned = Case("com.microsoft.QAttention", *operands, **options)
    for position in (0, 6):
        operands[position] = (operands[position].astype(int) - 128).astype(np.int8)
    signed = Case("com.microsoft.QAttention", *operands, **options)
    assert_agrees(unsigned)
    assert_identical(signed.quantir(), unsigned.quantir())
