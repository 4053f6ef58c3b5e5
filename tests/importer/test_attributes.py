import numpy as np
import pytest
from onnx import AttributeProto, helper

from tests.support.models import Case, assert_close, assert_identical, make_model
from tests.support.standard import normal, run


@pytest.mark.parametrize("operator", ["Relu", "MeanVarianceNormalization"])  # converter, body
def test_an_internal_attribute_is_ignored(operator):
    x = normal(2, 3, 4, 5)
    assert_close(Case(operator, x, __note=1).quantir(), Case(operator, x).onnxruntime())


def test_a_function_still_gets_a_parameter_with_such_a_name():
    inner = helper.make_node("LeakyRelu", ["x"], ["y"], __note=1)
    inner.attribute.add(name="alpha", ref_attr_name="__slope", type=AttributeProto.FLOAT)
    opsets = [helper.make_opsetid("", 21)]
    function = helper.make_function("local", "F", ["x"], ["y"], [inner], opsets, ["__slope"])
    call, x = helper.make_node("F", ["x"], ["y"], domain="local", __slope=0.5), np.float32([-4])
    assert_identical(run(make_model([call], {"x": x}, ["y"], functions=[function]), x=x), [x / 2])
