import numpy as np
import pytest
from hypothesis import given
from onnx import TensorProto

import quantir
from tests.support.models import Case, assert_identical
from tests.support.quantized import samplers


@pytest.mark.covers("Pack", "Unpack", oracle="onnx.reference")
@pytest.mark.parametrize("storage", [TensorProto.UINT8, TensorProto.UINT32])
@given(samplers)
def test_pack_and_unpack(storage, s):
    if s.flip():
        attributes = {"bits": s.between(1, 8)}
    else:
        radix, size = s.pick((3, 5), (5, 3), (7, 1), (2, 62), (3, 39), (256, 7), (2, 31), (16, 8))
        attributes = {"radix": radix, "group_size": size}
    shape = list(s.shape(s.between(1, 3), s.pick(0, 1, 1), 3))
    axis = attributes["axis"] = s.between(-len(shape), len(shape) - 1)
    shape[axis] = s.pick(0, s.between(1, 9), s.between(1, 70), s.between(1, 70))
    x = s.rng.integers(attributes.get("radix") or 2 ** attributes["bits"], size=shape)
    x = x.astype(np.uint8)
    case = s.case("Pack", x, opset=29, output_type=storage, **attributes)
    words = case.reference()
    assert_identical(case.quantir(), words)
    case = s.case("Unpack", *words, np.int64(shape[axis]), opset=29, **attributes)
    assert_identical(case.quantir(), [x])


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "message"),
    [
        ("Pack", ([8],), {"bits": 3}, "a code must be below 8"),
        ("Pack", ([0],), {"bits": 9}, "bits=9"),
        ("Pack", ([0],), {"bits": 2, "radix": 3}, "either bits"),
        ("Pack", ([0],), {"radix": 3, "group_size": 40}, "out of range"),
        ("Pack", ([0],), {"bits": 2, "output_type": TensorProto.INT8}, "output_type"),
        ("Unpack", ([243], 5), {"radix": 3, "group_size": 5}, "must be below 243"),
        ("Unpack", ([0], 3), {"bits": 3}, "does not fit"),
        ("Unpack", ([0, 0], 2), {"bits": 4}, "does not fit"),
        ("Unpack", ([], -1), {"bits": 1}, "does not fit"),
    ],
)
def test_pack_and_unpack_refusals(operator, operands, attributes, message, symbolic):
    arrays = np.uint8(operands[0]), *map(np.int64, operands[1:])
    fed = (0, 1) if symbolic else (0,)
    with pytest.raises(quantir.QuantirError, match=message):
        Case(operator, *arrays, fed=fed, opset=29, symbolic=symbolic, **attributes).quantir()
