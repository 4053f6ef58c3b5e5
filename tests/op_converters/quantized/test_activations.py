import numpy as np
import pytest
from hypothesis import given

from tests.op_converters.quantized.test_elementwise import covering, every_code
from tests.support.quantized import EIGHT_BIT, assert_matches_onnxruntime, samplers


@pytest.mark.parametrize("operator", covering("QLinearSigmoid", "QLinearLeakyRelu"))
@given(samplers)
def test_unary_operators_on_every_code(operator, s):
    dtype, is_sigmoid = s.pick(*EIGHT_BIT), operator.endswith("Sigmoid")
    attributes = {} if is_sigmoid else s.pick({}, {"alpha": 0.25}, {"alpha": -1.3})
    x = s.pick(every_code(dtype), every_code(dtype).reshape(4, 8, 8), np.zeros((2, 0), dtype))
    y = s.parameters(dtype, near=2.0**-8 if is_sigmoid else 2.0**-4)
    assert_matches_onnxruntime(s.case(operator, x, *s.parameters(dtype), *y, **attributes))


@pytest.mark.covers("com.microsoft.QLinearSoftmax", oracle="onnxruntime")
@given(samplers)
def test_softmax(s):
    x = s.codes(s.pick(*EIGHT_BIT), s.shape(s.between(1, 3), 1, 12))
    scale = np.float32(s.pick(1 / 256, 1 / 255, 0.003))
    zero_point = np.array(np.iinfo(x.dtype).min + s.pick(0, 3), x.dtype)
    case = s.case(
        "com.microsoft.QLinearSoftmax",
        *(x, *s.parameters(x.dtype), scale, zero_point),
        axis=s.between(-x.ndim, x.ndim - 1),
    )
    # The operator has an attribute of the same name as the model's opset.
    case.model.graph.node[0].attribute.add(name="opset", type="INT", i=s.pick(11, 13))
    assert_matches_onnxruntime(case)
