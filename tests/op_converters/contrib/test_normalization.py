import numpy as np
import pytest
from hypothesis import given, settings

from tests.support.fused import assert_agrees, covers, floats, generators, maybe, pick
from tests.support.models import Case, assert_close

few = settings(max_examples=20)
SKIPS = [
    pytest.param(name, marks=covers(name))
    for name in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
]


def skip_case(rng, op_type, dtype=np.float32):
    batch, length = rng.integers(1, 4, 2).tolist()
    skip = floats(rng, *pick(rng, (batch,), (1,), ()), length, 11)
    vectors = [maybe(rng, floats(rng, 11)) for _ in range(1 if "Simplified" in op_type else 2)]
    operands = floats(rng, batch, length, 11), skip, floats(rng, 11), *vectors
    return Case(
        f"com.microsoft.{op_type}",
        *(None if x is None else x.astype(dtype) for x in operands),
        fed=(0, 1),
        outputs=4,
        epsilon=pick(rng, None, 0.1),
    )


@pytest.mark.parametrize("op_type", SKIPS)
@few
@given(rng=generators)
def test_skip_normalization(rng, op_type):
    assert_agrees(skip_case(rng, op_type))


@pytest.mark.parametrize("op_type", SKIPS)
def test_skip_normalization_in_float16(rng, op_type):
    case = skip_case(rng, op_type, np.float16)
    assert_close(case.quantir(), case.onnxruntime(), rtol=1e-3, atol=1e-3)  # one float16 step


@pytest.mark.covers("SimplifiedLayerNormalization", oracle="onnxruntime")
@few
@given(rng=generators)
def test_simplified_layer_normalization(rng):
    x, axis = floats(rng, 2, 3, 5), pick(rng, -1, -2, 0, 2)
    options = {"axis": axis, "epsilon": pick(rng, None, 0.1), "outputs": 2}
    assert_agrees(Case("SimplifiedLayerNormalization", x, floats(rng, *x.shape[axis:]), **options))


def token_inputs(rng):
    shape = rng.integers(1, 5, 2)
    ids, segments, mask = (rng.integers(0, n, shape, np.int32) for n in (9, 2, 2))
    return ids, maybe(rng, segments), maybe(rng, mask)


@covers("EmbedLayerNormalization")
@few
@given(rng=generators)
def test_embed_layer_normalization(rng):
    ids, segments, mask = token_inputs(rng)
    positions = rng.integers(0, 6, (pick(rng, 1, len(ids)), ids.shape[1]), np.int32)
    case = Case(
        "com.microsoft.EmbedLayerNormalization",
        ids,
        segments,
        floats(rng, 9, 12),
        floats(rng, 6, 12),
        None if segments is None else floats(rng, 2, 12),
        *floats(rng, 2, 12),
        mask,
        maybe(rng, positions),
        fed=(0, 1, 7, 8),
        outputs=3,
        symbolic=pick(rng, False, True),
        epsilon=pick(rng, None, 0.1),
    )
    assert_agrees(case)
