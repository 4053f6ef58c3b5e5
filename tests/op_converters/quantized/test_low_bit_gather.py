import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import quantir
from quantir.op_converters.quantized.gguf import FORMATS
from tests.support.exporting import checked_export, reimported
from tests.support.models import Case, assert_identical
from tests.support.quantized import FLOAT8, assert_matches_onnxruntime, packed, repeated, samplers

GATHER = "com.microsoft.GatherBlockQuantized"
PACKED = "com.microsoft.GatherPacked"
PACKED_TYPES = {0: (1, 4), 1: (1, 2), 30: (1, 2)} | {
    number: FORMATS[f"gguf:{name}"][:2]
    for number, name in zip(
        (2, 6, 8, 13, 14, 20, 23, 42),
        ("q4_0", "q5_0", "q8_0", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "q2_0"),
        strict=True,
    )
}


def indices_into(s, size, smallest=1):
    shape = s.shape(s.between(0, 2), smallest, 3)
    return np.asarray(s.rng.integers(-size, size, shape), s.pick(np.int32, np.int64))


@pytest.mark.covers(GATHER, oracle="onnxruntime")
@given(samplers)
def test_packed_bytes(s):
    bits, count, leading = s.pick(2, 4, 8), s.between(1, 5), s.shape(s.between(1, 2))
    data = s.codes(np.uint8, (*leading, (16 * count - s.pick(0, 4)) * bits // 8))
    scales = s.scales((*leading, count), dtype=s.pick(np.float32, np.float16))
    zero_points = s.pick(None, packed(s.rng.integers(2**bits, size=scales.shape), bits))
    case = Case(
        GATHER,
        *(data, indices_into(s, len(data)), scales, zero_points),
        fed=(1,),
        symbolic=s.flip(),
        bits=bits,
        block_size=16,
        quantize_axis=-1,
    )
    assert_matches_onnxruntime(case)


def table(s, dtype):
    """Codes, the shape of their parameters, the block sizes, and attributes for any two axes."""
    shape = list(s.shape(s.between(2, 3), 1, 4))
    blocked, gathered = (s.between(-len(shape), len(shape) - 1) for _ in range(2))
    shape[blocked] = s.between(1, 50)
    sizes = np.ones(len(shape), int)
    sizes[blocked] = 16
    attributes = {"block_size": 16, "quantize_axis": blocked, "gather_axis": gathered}
    return s.codes(dtype, shape), -(-np.array(shape) // sizes), sizes, attributes


@pytest.mark.covers(GATHER, oracle="onnxruntime")
@given(samplers)
def test_four_bit_integers_along_any_axes(s):
    data, counts, _, attributes = table(s, s.pick(ml_dtypes.int4, ml_dtypes.uint4))
    indices = indices_into(s, data.shape[attributes["gather_axis"]])
    operands = data, indices, s.scales(counts), s.pick(None, s.codes(data.dtype, counts))
    assert_matches_onnxruntime(Case(GATHER, *operands, fed=(1,), symbolic=s.flip(), **attributes))


@pytest.mark.covers(GATHER, oracle="numpy")
@given(samplers)
def test_float_codes_with_broadcast_scales(s):
    data, counts, sizes, attributes = table(s, s.pick(*FLOAT8, ml_dtypes.float4_e2m1fn))
    for axis in range(data.ndim):
        if s.flip():
            counts[axis], sizes[axis] = 1, data.shape[axis]
            if axis == attributes["quantize_axis"] % data.ndim:
                attributes["block_size"] = 0
    scales, axis = s.scales(counts), attributes["gather_axis"]
    indices = indices_into(s, data.shape[axis], smallest=0)
    expected = (data.astype(np.float32) * repeated(scales, sizes, data.shape)).take(indices, axis)
    case = Case(GATHER, data, indices, scales, fed=s.pick((1,), (0, 1, 2)), **attributes)
    assert_identical(case.quantir(), [expected])


@pytest.mark.parametrize(
    ("index", "counts", "attributes", "message"),
    [
        (5, (5, 2), {}, "index 5 is out of range"),
        (-6, (5, 2), {}, "index -6 is out of range"),
        (0, (6, 2), {}, "does not fit"),
        (0, (5, 3), {}, "does not fit"),
        (0, (10,), {}, "rank 2"),
        (0, (5, 2), {"bits": 3}, "bits=3"),
        (0, (5, 1), {"block_size": 0}, "block_size=0"),
    ],
)
def test_refusals(index, counts, attributes, message):
    operands = np.zeros((5, 16), np.uint8), np.int64([index]), np.ones(counts, np.float32)
    with pytest.raises(quantir.QuantirError, match=message):
        Case(GATHER, *operands, fed=(1,), **{"block_size": 16} | attributes).quantir()


@pytest.mark.covers(PACKED, oracle="onnxruntime")
@pytest.mark.parametrize("packed_type", PACKED_TYPES)
@pytest.mark.parametrize(("shape", "result"), [((2, 7), 1), ((), 10), ((0, 3), 1)])
def test_packed_rows(rng, packed_type, shape, result):
    elements, size = PACKED_TYPES[packed_type]
    table = rng.integers(256, size=(5, 3 * size), dtype=np.uint8)
    indices = np.asarray(rng.integers(-2, 7, shape), np.int32 if shape else np.int64)
    options = {"K": 3 * elements, "packed_type": packed_type, "output_dtype": result}
    case = Case(PACKED, table, indices, fed=(1,), symbolic=True, **options)
    assert_identical(case.quantir(), case.onnxruntime())
    assert_identical(reimported(checked_export(case.model), case.inputs), case.quantir())


@pytest.mark.parametrize(
    ("packed_type", "width", "message"),
    [(16, 256, "packed_type=16 is not supported"), (2, 48, "whole blocks"), (2, 64, "K needs")],
)
def test_packed_rows_that_cannot_be_read(packed_type, width, message):
    operands = np.zeros((2, 18), np.uint8), np.int32([0])
    with pytest.raises(quantir.QuantirError, match=message):
        Case(PACKED, *operands, K=width, packed_type=packed_type).quantir()
