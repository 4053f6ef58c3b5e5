import numpy as np
import pytest
from hypothesis import given

import quantir
from tests.op_converters.contrib.test_normalization import few, token_inputs
from tests.support.fused import assert_agrees, codes, covers, generators, pick
from tests.support.models import Case


def quantized_embedding(rng, dtype, ids, segments, mask):
    def five(make):
        shapes = [(9, 12), (6, 12), None if segments is None else (2, 12), (12,), (12,)]
        return [shape and make(shape) for shape in shapes]

    return Case(
        "com.microsoft.QEmbedLayerNormalization",
        ids,
        segments,
        *five(lambda shape: codes(rng, dtype, *shape)),
        mask,
        *five(lambda _: np.float32(rng.uniform(0.005, 0.02))),
        *five(lambda _: codes(rng, dtype)),
        fed=(0, 1, 7),
        outputs=2,
        symbolic=pick(rng, False, True),
        epsilon=pick(rng, None, 0.1),
    )


@covers("QEmbedLayerNormalization")
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@few
@given(rng=generators)
def test_qembed_layer_normalization(rng, dtype):
    assert_agrees(quantized_embedding(rng, dtype, *token_inputs(rng)))


@pytest.mark.parametrize("ids", [[[-1]], [[9]], [[0] * 7]])
def test_a_token_or_position_outside_its_table_is_an_error(rng, ids):
    with pytest.raises(quantir.InputError, match="index"):
        quantized_embedding(rng, np.uint8, np.int32(ids), None, None).quantir()
