import numpy as np
import pytest
from hypothesis import given, settings

import quantir
from tests.support.exporting import checked_export, in_onnxruntime
from tests.support.fused import TOLERANCE, assert_agrees, covers, floats, generators, maybe, pick
from tests.support.models import Case, assert_close, assert_identical

MASKS = ["none", "ends", "ends and starts", "ends and offsets", "per key", "per pair"]
DECODER = "com.microsoft.DecoderMaskedMultiHeadAttention"
few = settings(max_examples=12)


def padding_mask(rng, form, batch, length, keys):
    """The first key that a mask lets through is one that a causal mask does too."""
    ends = rng.integers(keys - length + 1, keys + 1, batch)
    if form == "none":
        return None
    if form == "ends":
        return ends.astype(np.int32)
    if form == "ends and starts":
        return np.concatenate([ends, rng.integers(0, keys - length + 1, batch)]).astype(np.int32)
    if form == "ends and offsets":
        offsets = np.arange(batch + 1)
        return np.concatenate([ends, offsets * length, offsets * keys]).astype(np.int32)
    mask = rng.integers(0, 2, (batch, keys) if form == "per key" else (batch, length, keys))
    mask[..., 0] = 1
    return mask.astype(np.int32)


def common_attributes(rng, heads):
    return {
        "num_heads": heads,
        "unidirectional": pick(rng, 0, 1),
        "scale": pick(rng, None, 0.3),
        "mask_filter_value": pick(rng, None, -3.0, float(np.finfo(np.float32).min)),
        "symbolic": pick(rng, False, True),
    }


@covers("Attention")
@pytest.mark.parametrize("form", MASKS)
@few
@given(rng=generators)
def test_attention(rng, form):
    batch, length, heads, size, earlier = rng.integers(1, 5, 5).tolist()
    past = maybe(rng, floats(rng, 2, batch, heads, earlier, size))
    keys = length if past is None else length + earlier
    widths = maybe(rng, [heads * size, heads * size, heads * 3]) if past is None else None
    width = sum(widths) if widths else 3 * heads * size
    bias = floats(rng, pick(rng, 1, batch), pick(rng, 1, heads), length, keys)
    case = Case(
        "com.microsoft.Attention",
        floats(rng, batch, length, 6),
        floats(rng, 6, width) / 2,
        floats(rng, width),
        padding_mask(rng, form, batch, length, keys),
        past,
        maybe(rng, bias) if past is None else None,
        fed=(0, 3, 4, 5),
        outputs=1 if widths else 2,
        qkv_hidden_sizes=widths,
        **common_attributes(rng, heads),
    )
    assert_agrees(case)


@covers("MultiHeadAttention")
@pytest.mark.parametrize("form", ["none", "ends", "per key", "per pair"])
@pytest.mark.parametrize("kind", ["self", "past", "cross", "cross in heads"])
@settings(max_examples=8)
@given(rng=generators)
def test_multi_head_attention(rng, form, kind):
    batch, length, heads, size, earlier = rng.integers(1, 5, 5).tolist()
    new = length + 2 if "cross" in kind else length
    keys = new + earlier if kind == "past" else new
    value_size = size if kind in ("past", "cross in heads") else pick(rng, size, 3)
    key, value = (
        floats(rng, batch, heads, new, n) if "heads" in kind else floats(rng, batch, new, heads * n)
        for n in (size, value_size)
    )
    past = floats(rng, 2, batch, heads, earlier, size) if kind == "past" else (None, None)
    attributes = common_attributes(rng, heads)
    attributes["unidirectional"] *= new == length or length == 1
    case = Case(
        "com.microsoft.MultiHeadAttention",
        floats(rng, batch, length, heads * size),
        key,
        value,
        maybe(rng, floats(rng, heads * (2 * size + value_size))),
        padding_mask(rng, form, batch, length, keys),
        maybe(rng, floats(rng, pick(rng, 1, batch), pick(rng, 1, heads), length, keys)),
        *past,
        fed=range(8),
        outputs=1 if "cross" in kind else 3,
        **attributes,
    )
    assert_agrees(case)


@covers("MultiHeadAttention")
@pytest.mark.parametrize("count", [2, 3])
def test_multi_head_attention_with_packed_operands(rng, count):
    """ONNX Runtime has no such kernel for CPUs, so it gets the operands one by one."""
    packed, bias = floats(rng, 2, 5, 2, 3, 4), floats(rng, 24)
    q, k, v = (packed[:, :, :, i].reshape(2, 5, 8) for i in range(3))
    operands = (packed, None) if count == 3 else (q, packed[:, :, :, 1:])
    ours = Case("com.microsoft.MultiHeadAttention", *operands, None, bias, num_heads=2)
    theirs = Case("com.microsoft.MultiHeadAttention", q, k, v, bias, num_heads=2)
    assert_close(ours.quantir(), theirs.onnxruntime(), **TOLERANCE)


def assert_agrees_and_exports(case):
    case.model.graph.output[-1].type.tensor_type.elem_type = 1  # ONNX Runtime cannot infer it
    assert_agrees(case)
    exported = in_onnxruntime(checked_export(case.model), case.inputs)
    assert_close(exported, case.quantir(), **TOLERANCE)


def buffered_step(rng, length, beams):
    """Query, key, value and bias; the two masks; the buffers, their used rows and the beams."""
    groups, heads, size, spare = rng.integers(1, 4, 4).tolist()
    batch, used = groups * (beams or 1), pick(rng, 0, 1, 4)
    rows, keys = used + length + spare - 1, used + length
    bias = floats(rng, 1 if beams else pick(rng, 1, batch), pick(rng, 1, heads), length, keys)
    return (
        [*floats(rng, 3, batch, length, heads * size), maybe(rng, floats(rng, 3 * heads * size))],
        [padding_mask(rng, pick(rng, "none", "per key"), batch, length, keys), maybe(rng, bias)],
        [*floats(rng, 2, batch, heads, rows, size), np.int32([used])],
        rng.integers(0, beams, (groups, beams, rows), np.int32) if beams else None,
        {"num_heads": heads, "scale": pick(rng, None, 0.3), "symbolic": pick(rng, False, True)},
    )


@covers("MultiHeadAttention")
@pytest.mark.parametrize("beams", [None, 3])
@pytest.mark.parametrize("length", [1, 3])
@few
@given(rng=generators)
def test_multi_head_attention_into_a_buffer(rng, length, beams):
    qkv, masks, past, indirection, options = buffered_step(rng, length, beams)
    options |= {"unidirectional": pick(rng, 0, 1), "fed": range(10), "outputs": 4}
    operands = *qkv, *masks, *past, indirection
    assert_agrees_and_exports(Case("com.microsoft.MultiHeadAttention", *operands, **options))


@covers("DecoderMaskedMultiHeadAttention")
@pytest.mark.parametrize("beams", [None, 1, 3])
@few
@given(rng=generators)
def test_decoder_masked_self_attention(rng, beams):
    (*qkv, bias), masks, past, indirection, options = buffered_step(rng, 1, beams)
    options |= {"past_present_share_buffer": 1, "output_qk": 1, "fed": range(10), "outputs": 4}
    operands = *qkv, *masks, *past, maybe(rng, np.int32([beams or 1])), indirection, bias
    assert_agrees_and_exports(Case(DECODER, *operands, mask_filter_value=-2.0, **options))


@covers("MultiHeadAttention")
def test_each_beam_has_its_own_bias(rng):
    """With beams ONNX Runtime reads the wrong rows of it, so it gets beams that never cross."""
    masks, past = (None, floats(rng, 4, 1, 1, 3)), (*floats(rng, 2, 4, 2, 5, 3), np.int32([2]))
    operands = *floats(rng, 3, 4, 1, 6), None, *masks, *past
    own = np.broadcast_to(np.int32([[0], [1]]), (2, 2, 5))
    ours, theirs = (
        Case("com.microsoft.MultiHeadAttention", *operands, beams, num_heads=2, outputs=3)
        for beams in (own, None)
    )
    assert_close(ours.quantir(), theirs.onnxruntime(), **TOLERANCE)


@covers("DecoderMaskedMultiHeadAttention")
@few
@given(rng=generators)
def test_decoder_masked_cross_attention(rng):
    batch, keys, heads, size = rng.integers(1, 6, 4).tolist()
    qkv = floats(rng, batch, 1, heads * size), *floats(rng, 2, batch, heads, keys, size)
    mask, bias = padding_mask(rng, "per key", batch, 1, keys), floats(rng, 3 * heads * size)
    operands = *qkv, maybe(rng, mask), *[None] * 6, maybe(rng, bias)
    assert_agrees_and_exports(Case(DECODER, *operands, fed=range(4), num_heads=heads))


@pytest.mark.parametrize(
    ("used", "width", "beams", "message"),
    [
        (3, 2, [[[0] * 3] * 2], "past_sequence_length"),
        (-1, 2, [[[0] * 3] * 2], "past_sequence_length"),
        (1, 2, [[[2] * 3] * 2], "a beam that does not exist"),
        (1, 2, [[[-1] * 3] * 2], "a beam that does not exist"),
        (1, 2, [[[0] * 4] * 2], "does not fit the past"),
        (1, 2, None, "beam_width"),
    ],
)
def test_a_buffer_that_does_not_fit_is_an_error(rng, used, width, beams, message):
    past = *floats(rng, 2, 2, 1, 3, 4), np.int32([used]), np.int32([width])
    operands = *floats(rng, 3, 2, 1, 4), None, None, *past, beams and np.int32(beams)
    with pytest.raises(quantir.QuantirError, match=message):
        Case(DECODER, *operands, fed=range(10), num_heads=1, past_present_share_buffer=1).quantir()


def test_a_causal_mask_between_different_sequences_is_an_error(rng):
    operands = floats(rng, 1, 2, 4), *floats(rng, 2, 1, 3, 4)
    with pytest.raises(quantir.InputError, match="unidirectional"):
        Case("com.microsoft.MultiHeadAttention", *operands, num_heads=1, unidirectional=1).quantir()


@covers("RotaryEmbedding")
@given(rng=generators)
def test_rotary_embedding(rng):
    batch, length, heads, pairs = rng.integers(1, 5, 4).tolist()
    partial = pick(rng, False, True)
    size = 2 * pairs + 4 * partial
    case = Case(
        "com.microsoft.RotaryEmbedding",
        floats(rng, *pick(rng, (batch, length, heads * size), (batch, heads, length, size))),
        rng.integers(0, 6, pick(rng, (1,), (batch, length))),
        floats(rng, 10, pairs),
        floats(rng, 10, pairs),
        fed=(0, 1),
        interleaved=pick(rng, 0, 1),
        num_heads=heads if partial else maybe(rng, heads),
        rotary_embedding_dim=2 * pairs if partial else None,
    )
    assert_agrees(case)


def self_attention(rng, mask=None, **options):
    operands = floats(rng, 2, 3, 4), floats(rng, 4, 12), floats(rng, 12), mask
    return Case("com.microsoft.Attention", *operands, fed=(0, 3), **{"num_heads": 2, **options})


@pytest.mark.parametrize("attribute", ["do_rotary", "past_present_share_buffer"])
def test_attention_refuses_by_name(rng, attribute):
    with pytest.raises(quantir.UnsupportedError, match=attribute):
        self_attention(rng, **{attribute: 1}).quantir()


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(3,), (7,), (2, 4), (3, 2), (2, 2, 3), (2, 1, 3, 3)])
def test_a_mask_that_does_not_fit_is_an_error(rng, shape, symbolic):
    with pytest.raises(quantir.QuantirError, match="mask"):
        self_attention(rng, np.ones(shape, np.int32), symbolic=symbolic).quantir()


@pytest.mark.parametrize("heads", [0, -1, 3])
def test_heads_must_divide_the_width(rng, heads):
    with pytest.raises(quantir.ModelError, match="heads"):
        self_attention(rng, num_heads=heads).quantir()


@pytest.mark.parametrize("position", [-1, 9])
def test_a_position_outside_the_caches_is_an_error(rng, position):
    operands = floats(rng, 1, 2, 4), np.array([position]), *floats(rng, 2, 10, 2)
    with pytest.raises(quantir.InputError, match="index"):
        Case("com.microsoft.RotaryEmbedding", *operands, fed=(0, 1)).quantir()


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("column", [[[0], [1]], [[0]]])
def test_attention_takes_a_mask_of_one_column_for_no_mask(rng, column, symbolic):
    operands = floats(rng, 2, 3, 4), floats(rng, 4, 12), floats(rng, 12), np.int32(column)
    options = {"num_heads": 2, "mask_filter_value": -1e30, "fed": (0, 3), "symbolic": symbolic}
    assert_agrees(Case("com.microsoft.Attention", *operands, **options))


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_a_penalty_beyond_float16_neither_gives_nan_nor_reveals_the_future(unidirectional):
    zeros, values = np.zeros((1, 3, 1), np.float16), np.float16([[[3], [6], [12]]])
    operands = zeros, zeros, values, None, np.int32([[0, 0, unidirectional]])
    options = {"num_heads": 1, "mask_filter_value": -1e9, "unidirectional": unidirectional}
    (y,) = Case("com.microsoft.MultiHeadAttention", *operands, **options).quantir()
    assert y.ravel().tolist() == ([3, 4.5, 12] if unidirectional else [7, 7, 7])


def test_no_tokens_of_a_width_that_is_unknown_at_import():
    empty = np.zeros((2, 0, 4), np.float32)
    options = {"num_heads": 2, "fed": (0, 1, 2), "symbolic": True}
    case = Case("com.microsoft.MultiHeadAttention", empty, empty, empty, **options)
    assert_identical(case.quantir(), [empty])
