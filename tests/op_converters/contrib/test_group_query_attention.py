from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from onnx import helper

import quantir
from tests.support.fused import TOLERANCE, assert_agrees, covers, floats, generators, maybe, pick
from tests.support.memory import peak_memory
from tests.support.models import MICROSOFT, Case, assert_close, make_model

OPERATOR = "com.microsoft.GroupQueryAttention"
SIZE = 16  # ONNX Runtime rotates only multiples of this

# The new tokens, the rows of the past, each sequence's length afterwards, and the total.
STEPS = {
    "prompt without a past": (4, None, [4, 4], 4),
    "prompt with an empty past": (3, 0, [3], 3),
    "padded prompts": (5, 0, [2, 5, 4], 5),
    "prompt into a long buffer": (3, 7, [3, 2], 3),
    "next token": (1, 4, [5, 5], 5),
    "next tokens of unequal sequences": (1, 5, [3, 6, 1], 6),
    "next token in a long buffer": (1, 9, [4, 6], 6),
    "continued prompt": (3, 4, [7], 7),
    "continued prompt in a long buffer": (3, 9, [5], 5),
}


def random_case(rng, length, stored, ends, total, **attributes):
    batch, shared = len(ends), pick(rng, 1, 2)
    heads = shared * pick(rng, 1, 3)
    qkv = [floats(rng, batch, length, count * SIZE) for count in (heads, shared, shared)]
    rotary = pick(rng, 0, 1)
    positions = rng.integers(0, 7, (batch, length))
    return Case(
        OPERATOR,
        *pick(rng, qkv, [np.concatenate(qkv, 2), None, None]),
        *([None, None] if stored is None else floats(rng, 2, batch, shared, stored, SIZE)),
        np.array(ends, np.int32) - 1,
        np.array(total, np.int32),
        *(floats(rng, 2, 12, SIZE // 2) if rotary else [None, None]),
        maybe(rng, positions) if rotary else None,
        maybe(rng, floats(rng, pick(rng, 1, batch), pick(rng, 1, heads), length, total)),
        pick(rng, None, None, floats(rng, heads)),
        fed=(0, 1, 2, 3, 4, 5, 6, 9, 10),
        outputs=3,
        num_heads=heads,
        kv_num_heads=shared,
        do_rotary=rotary,
        rotary_interleaved=pick(rng, 0, 1),
        scale=pick(rng, None, 0.1),
        smooth_softmax=pick(rng, None, 0, 1),
        softcap=pick(rng, 0.0, 0.0, 1.5),
        **attributes,
    )


@covers("GroupQueryAttention")
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("attributes", [{}, {"local_window_size": 2}, {"causal": 0}], ids=str)
@settings(max_examples=8)
@given(rng=generators)
def test_group_query_attention(rng, step, attributes):
    length, _, ends, _ = STEPS[step]
    case = random_case(rng, *STEPS[step], **attributes)
    ours, theirs = case.quantir(), case.onnxruntime()
    assert np.isfinite(ours[0]).all()  # the next layer reads the padding's outputs too
    padding = np.arange(length) >= np.array(ends)[:, None]
    ours[0][padding] = theirs[0][padding] = 0  # their values are unspecified
    assert_close(ours, theirs, **TOLERANCE)


@covers("GroupQueryAttention")
def test_float16(rng):
    packed, past = floats(rng, 2, 1, 4 * SIZE), floats(rng, 2, 2, 1, 3, SIZE)
    halves = (x.astype(np.float16) for x in past)
    operands = packed.astype(np.float16), None, None, *halves, np.int32([3, 1]), np.int32(4)
    case = Case(OPERATOR, *operands, fed=range(7), outputs=3, num_heads=2, kv_num_heads=1)
    assert_close(case.quantir(), case.onnxruntime(), rtol=1e-3, atol=1e-3)  # one float16 step


def decoder(rng, layers):
    nodes, inputs, shapes, outputs = [], {}, {}, []
    for n in range(layers):
        past, present = [f"key{n}", f"value{n}"], [f"keys{n}", f"values{n}"]
        operands = [f"x{n}", "x0", "x0", *past, "seqlens", "total", "cos", "sin"]
        attributes = {"domain": MICROSOFT, "num_heads": 2, "kv_num_heads": 2, "do_rotary": 1}
        nodes.append(
            helper.make_node("GroupQueryAttention", operands, [f"x{n + 1}", *present], **attributes)
        )
        inputs |= dict.fromkeys(past, floats(rng, 1, 2, 0, 4))
        shapes |= dict.fromkeys(past, ("batch", 2, "past", 4))
        outputs += present
    inputs |= {"x0": floats(rng, 1, 5, 8), "seqlens": np.int32([4]), "total": np.array(5, np.int32)}
    shapes |= {"x0": ("batch", "length", 8), "seqlens": ("batch",)}
    stored = {"cos": floats(rng, 99, 2), "sin": floats(rng, 99, 2)}
    return make_model(nodes, inputs, [f"x{layers}", *outputs], stored, shapes=shapes), inputs


def test_token_by_token_equals_the_whole_prompt(rng):
    source, inputs = decoder(rng, 2)
    model, tokens = quantir.load(source), inputs["x0"]
    expected = list(model.run(inputs).values())
    rows = []
    for n in range(5):
        inputs |= {"x0": tokens[:, n : n + 1], "seqlens": [n], "total": n + 1}
        row, *caches = model.run(inputs).values()
        inputs |= zip(["key0", "value0", "key1", "value1"], caches, strict=True)
        rows.append(row)
    assert_close([np.concatenate(rows, 1), *caches], expected, atol=1e-5)  # sums in another order


def test_layers_share_their_positions_and_tables(rng):
    one, four = (
        Counter(op.primitive.name for op in quantir.from_onnx(decoder(rng, layers)[0]).ops)
        for layers in (1, 4)
    )
    assert four["cached_attention"] == 4
    assert all(one[name] == four[name] > 0 for name in ("less", "range", "check"))


@covers("GroupQueryAttention")
@pytest.mark.parametrize("step", [(2, 7, [4], 4), (3, 3, [3], 3), (1, 6, [2, 5], 5)])
@pytest.mark.parametrize("rotary", [0, 1])
def test_an_empty_key_reads_a_cache_that_holds_its_tokens_already(rng, step, rotary):
    length, stored, ends, total = step
    case = Case(
        OPERATOR,
        floats(rng, len(ends), length, 2 * SIZE),
        *floats(rng, 2, len(ends), 0, SIZE),
        *floats(rng, 2, len(ends), 1, stored, SIZE),
        np.int32(ends) - 1,
        np.int32(total),
        *(floats(rng, 2, 12, SIZE // 2) if rotary else []),
        fed=range(7),
        outputs=3,
        num_heads=2,
        kv_num_heads=1,
        do_rotary=rotary,
        kv_cache_bit_width=0,
    )
    assert_agrees(case)


@pytest.mark.parametrize("kernels", ["numpy", "auto"])
def test_memory_is_linear_in_the_length(rng, kernels):
    length = 6000  # a byte for each pair of tokens would make 36 MB
    x, lengths = floats(rng, 1, length, 8), (np.int32([length - 1]), np.int32(length))
    case = Case(OPERATOR, x, x, x, None, None, *lengths, num_heads=1, kv_num_heads=1)
    with peak_memory() as peak:
        case.quantir(kernels=kernels, limits=quantir.Limits(tensor_bytes=1 << 20))
    assert peak() < 30 << 20


@pytest.mark.parametrize(
    "step", [(1, 2, [5], 5), (1, 4, [6], 5), (1, 4, [0], 5), (3, 4, [2], 7), (3, 0, [2], 2)]
)
def test_lengths_that_contradict_each_other_are_an_error(rng, step):
    with pytest.raises(quantir.InputError, match="seqlens_k"):
        random_case(rng, *step).quantir()


@covers("GroupQueryAttention")
@pytest.mark.xfail(raises=quantir.UnsupportedError, strict=True, reason="no quantized cache")
def test_quantized_cache(rng):
    case = Case(
        OPERATOR,
        *floats(rng, 3, 1, 1, SIZE),
        *rng.integers(-99, 99, (2, 1, 1, 2, SIZE), np.int8),
        np.int32([2]),
        np.int32(3),
        *[None] * 5,
        *np.float32([[0.02], [0.02]]),
        outputs=3,
        num_heads=1,
        kv_num_heads=1,
        k_quant_type="PER_TENSOR",
        v_quant_type="PER_TENSOR",
        kv_cache_bit_width=8,
    )
    assert_agrees(case)


@pytest.mark.parametrize(
    "attribute", [{"k_quant_type": "PER_TENSOR"}, {"qk_output": 1}, {"sliding_window_cache": 1}]
)
def test_refuses_by_name(rng, attribute):
    with pytest.raises(quantir.UnsupportedError, match=next(iter(attribute))):
        random_case(rng, *STEPS["next token"], **attribute).quantir()
