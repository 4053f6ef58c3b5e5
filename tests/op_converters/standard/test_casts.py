import ml_dtypes
import numpy as np
import pytest

import quantir
from quantir.runtime.ir.dtypes import to_onnx
from tests.support.models import Case
from tests.support.standard import floats, normal, opsets_of, parse, run


@pytest.mark.parametrize("source", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("target", "values", "expected"),
    [
        (ml_dtypes.int4, [0.6, 1.5, 2.5, 2.7, -1.7, -0.5], [1, 2, 2, 3, -2, 0]),
        (ml_dtypes.uint4, [0.4, 0.6, 14.5, 14.7], [0, 1, 14, 15]),
        (ml_dtypes.int2, [0.6, -1.5, 0.5], [1, -2, 0]),
        (ml_dtypes.uint2, [0.6, 2.5, 2.7], [1, 2, 3]),
        (np.int8, [0.6, 1.5, -1.7], [0, 1, -1]),
    ],
)
def test_floats_round_to_narrow_integers_and_truncate_to_others(source, target, values, expected):
    for fed in ((), (0,)):
        x = np.array(values).astype(source)
        case = Case("Cast", x, to=to_onnx(np.dtype(target)), opset=25, fed=fed)
        assert case.quantir()[0].tolist() == expected
        assert run(quantir.export(case.model), **case.inputs)[0].tolist() == expected


@pytest.mark.parametrize("opset", opsets_of("Cast", first=19))
@pytest.mark.parametrize("target", [ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz])
def test_infinity_saturates_in_every_opset(opset, target):
    x, like, largest = floats(np.inf, -np.inf), np.zeros((), target), ml_dtypes.finfo(target).max
    for case in (
        Case("Cast", x, to=to_onnx(like.dtype), opset=opset),
        Case("CastLike", x, like, opset=opset),
        Case("QuantizeLinear", x, np.float32(1), like, opset=opset),
    ):
        assert case.quantir()[0].tolist() == [largest, -largest]


@pytest.mark.parametrize(("number", "low_bits"), [(2**63 - 1, -1), (2**32 + 5, 5), (-7, -7)])
def test_a_number_beside_a_symbolic_size_wraps_like_any_other(number, low_bits):
    model = parse(f"""g (float[N] x) => (int64 y)
    <int64[1] big = {{{number}}}, int64 one = {{1}}> {{
        shape = Shape(x)
        both = Concat<axis = 0>(shape, big)
        narrow = Cast<to = 6>(both)
        wide = Cast<to = 7>(narrow)
        y = Gather(wide, one)
    }}""")
    assert run(model, x=normal(3))[0] == low_bits
