from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from onnx import helper

import quantir
from tests.support.exporting import checked_export, in_onnxruntime
from tests.support.fused import (
    TOLERANCE,
    assert_agrees,
    codes,
    covers,
    floats,
    generators,
    maybe,
    pick,
)
from tests.support.memory import peak_memory
from tests.support.models import MICROSOFT, Case, assert_close, make_model

OPERATOR = "com.microsoft.GroupQueryAttention"
SIZE = 32  # ONNX Runtime slides a 4-bit cache only for multiples of this
ONE_HEAD = {"num_heads": 1, "kv_num_heads": 1}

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


def random_case(rng, length, stored, ends, total, bits=0, counts=None, outputs=3, **attributes):
    batch, shared = len(ends), pick(rng, 1, 2)
    heads = shared * pick(rng, 1, 3)
    qkv = [floats(rng, batch, length, count * SIZE) for count in (heads, shared, shared)]
    rotary = pick(rng, 0, 1)
    positions = rng.integers(0, 7, (batch, length))
    past = [None, None] if stored is None else floats(rng, 2, batch, shared, stored, SIZE)
    scales = [None, None]
    if bits:
        past = codes(rng, np.int8 if bits == 8 else np.uint8, *past.shape[:4], SIZE * bits // 8)
        kind, shape = pick(rng, ("PER_TENSOR", [1]), ("PER_CHANNEL", [1, shared, 1, SIZE]))
        scales = rng.uniform(3, 6, (2, *shape)).astype(np.float32) / 2**bits  # a few saturate
        attributes |= {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    return Case(
        OPERATOR,
        *pick(rng, qkv, [np.concatenate(qkv, 2), None, None]),
        *past,
        np.array(ends, np.int32) - 1,
        np.array(total, np.int32),
        *(floats(rng, 2, 30, SIZE // 2) if rotary else [None, None]),
        maybe(rng, positions) if rotary else None,
        maybe(rng, floats(rng, pick(rng, 1, batch), pick(rng, 1, heads), length, total)),
        pick(rng, None, None, floats(rng, heads)),
        *scales,
        *([] if counts is None else [None, None, np.int32(counts)]),
        fed=(0, 1, 2, 3, 4, 5, 6, 9, 10, 16),
        outputs=outputs,
        num_heads=heads,
        kv_num_heads=shared,
        do_rotary=rotary,
        rotary_interleaved=pick(rng, 0, 1),
        scale=pick(rng, None, 0.1),
        smooth_softmax=pick(rng, None, 0, 1),
        softcap=pick(rng, 0.0, 0.0, 1.5),
        **attributes,
    )


def check(case, tokens, rows=None, export=False):
    """Beyond each sequence's real `tokens` and its `rows` of the cache, results are unspecified."""
    ours, theirs = case.quantir(), case.onnxruntime()
    assert np.isfinite(ours[0]).all()  # the next layer reads the padding's outputs too
    if export:
        assert_close(in_onnxruntime(checked_export(case.model), case.inputs), ours, **TOLERANCE)
    for sequence, count in enumerate(tokens):
        ours[0][sequence, count:] = theirs[0][sequence, count:] = 0
    for sequence, count in enumerate(rows or ()):
        theirs[1][sequence, :, count:] = theirs[2][sequence, :, count:] = 0
    assert_close(ours, theirs, **TOLERANCE)


@covers("GroupQueryAttention")
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("attributes", [{}, {"local_window_size": 2}, {"causal": 0}], ids=str)
@settings(max_examples=8)
@given(rng=generators)
def test_group_query_attention(rng, step, attributes):
    check(random_case(rng, *STEPS[step], **attributes), STEPS[step][2])


@covers("GroupQueryAttention")
@pytest.mark.parametrize("step", [step for step in STEPS if STEPS[step][1] is not None])
@pytest.mark.parametrize("bits", [4, 8])
@settings(max_examples=4)
@given(rng=generators)
def test_quantized_cache(rng, step, bits):
    case = random_case(rng, *STEPS[step], bits, local_window_size=pick(rng, -1, 2))
    check(case, STEPS[step][2], export=True)


def resident(ends, capacity, window):
    """The rows that a sliding cache holds, found by letting it fill up token by token."""
    rows = [0]
    for _ in range(max(ends)):
        rows.append(rows[-1] + 1 if rows[-1] < capacity else window)
    return [rows[end] for end in ends]


@covers("GroupQueryAttention")
@pytest.mark.parametrize("bits", [0, 4, 8])
@pytest.mark.parametrize("step", [(2, [2]), (11, [11, 11]), (1, [9, 2, 17]), (3, [8]), (9, [23])])
@settings(max_examples=4)
@given(rng=generators)
def test_sliding_cache(rng, step, bits):
    (length, ends), window = step, pick(rng, 1, 3, 5)
    capacity = window + pick(rng, 0, 1, 4)
    options = {"sliding_window_cache": 1, "local_window_size": window}
    case = random_case(rng, length, capacity, ends, max(ends), bits, **options)
    check(case, ends, resident(ends, capacity, window), export=True)


@covers("GroupQueryAttention")
@pytest.mark.parametrize("bits", [0, 8])
@pytest.mark.parametrize("sliding", [0, 1])
@settings(max_examples=10)
@given(rng=generators)
def test_padded_chunks(rng, bits, sliding):
    length, stored = pick(rng, 1, 4), 5 if sliding else 14
    counts = rng.integers(0, length + 1, 3)
    ends = np.maximum(rng.integers(0, 9, 3) + counts, 1)
    total = pick(rng, 14, max(length, *ends))
    options = {"sliding_window_cache": sliding, "local_window_size": 3}
    case = random_case(rng, length, stored, ends, total, bits, counts, **options)
    check(case, counts, resident(ends, stored, 3), export=True)


@covers("GroupQueryAttention")
@pytest.mark.parametrize("mode", [1, 2])
@pytest.mark.parametrize("step", [(3, 0, [3], 3), (1, 5, [3, 6, 1], 6), (3, 9, [5], 5)])
@settings(max_examples=5)
@given(rng=generators)
def test_scores_as_an_output(rng, step, mode):
    attributes = pick(rng, {}, {"local_window_size": 2}, {"causal": 0})
    case = random_case(rng, *step, pick(rng, 0, 8), outputs=4, qk_output=mode, **attributes)
    check(case, step[2], export=True)


@covers("GroupQueryAttention")
@pytest.mark.parametrize("packed", [False, True])
def test_norms_come_before_the_rotation(rng, packed):
    """ONNX Runtime has no such kernel for CPUs, so it normalizes in nodes of their own."""
    qkv = [floats(rng, 2, 3, heads * SIZE) / 20 for heads in (3, 1, 1)]
    gains, tables = floats(rng, 2, SIZE), floats(rng, 2, 3, SIZE // 2)
    others = None, None, np.int32([2, 2]), np.int32(3), *tables
    options = {"outputs": 3, "num_heads": 3, "kv_num_heads": 1, "do_rotary": 1}
    given = [np.concatenate(qkv, 2), None, None] if packed else qkv
    epsilons = {"qk_norm_epsilon": 0.01, "k_norm_epsilon": 0.002}
    ours = Case(OPERATOR, *given, *others, *[None] * 5, *gains, **options, **epsilons).quantir()
    for i, epsilon in enumerate(epsilons.values()):
        rows = qkv[i].reshape(-1, SIZE)
        norm = Case("RMSNormalization", rows, gains[i], epsilon=epsilon, opset=23)
        qkv[i] = norm.onnxruntime()[0].reshape(2, 3, -1)
    assert_close(ours, Case(OPERATOR, *qkv, *others, **options).onnxruntime(), **TOLERANCE)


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
@pytest.mark.parametrize("sliding", [False, True])
def test_memory_is_linear_in_the_length(rng, kernels, sliding):
    length = 6000  # a byte for each pair of tokens would make 36 MB
    x, lengths = floats(rng, 1, length, 8), (np.int32([length - 1]), np.int32(length))
    case = Case(OPERATOR, x, x, x, None, None, *lengths, **ONE_HEAD)
    if sliding:
        operands = x, x, x, *np.zeros((2, 1, 1, 99, 8), np.int8), *lengths, *[None] * 5
        options = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", **ONE_HEAD}
        options |= {"kv_cache_bit_width": 8, "sliding_window_cache": 1, "local_window_size": 99}
        case = Case(OPERATOR, *operands, *np.float32([0.1, 0.1]), **options)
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
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_cache_is_quantized_by_the_reciprocal_of_its_scale(rng, dtype):
    scales = rng.uniform(0.01, 0.1, (2, SIZE)).astype(np.float32)
    ties = ((rng.integers(-130, 130, (2, 1, 9, SIZE)) + 0.5) * scales[:, None, None]).astype(dtype)
    scales[:, 0] = 0
    past, lengths = np.zeros((2, 1, 1, 0, SIZE), np.int8), (np.int32([8]), np.int32(9))
    operands = floats(rng, 1, 9, SIZE).astype(dtype) / 8, *ties, *past, *lengths, *[None] * 5
    options = {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "outputs": 3}
    case = Case(OPERATOR, *operands, *scales, **ONE_HEAD, **options, kv_cache_bit_width=8)
    assert_close(case.quantir(), case.onnxruntime(), rtol=1e-3, atol=1e-3)  # one float16 step


@pytest.mark.parametrize(
    "attribute",
    [
        {"v_quant_type": "PER_TENSOR"},
        {"kv_cache_bit_width": 8},
        {"qk_output": 1, "sliding_window_cache": 1, "local_window_size": 2},
    ],
)
def test_refuses_by_name(rng, attribute):
    with pytest.raises(quantir.UnsupportedError, match=next(iter(attribute))):
        random_case(rng, *STEPS["next token"], **attribute).quantir()


@pytest.mark.parametrize(
    ("step", "window", "message"),
    [
        ((1, 2, [5], 5), 3, "at least local_window_size rows"),
        ((1, 4, [6], 5), 3, "seqlens_k exceeds"),
        ((3, 4, [2], 7), 3, "seqlens_k"),
        ((1, 4, [5], 5), -1, "needs a past and a local_window_size"),
        ((2, 4, [5], 5, 0, [3]), 3, "query_seqlens"),
    ],
)
def test_a_sliding_cache_that_does_not_fit_is_an_error(rng, step, window, message):
    with pytest.raises(quantir.QuantirError, match=message):
        random_case(rng, *step, sliding_window_cache=1, local_window_size=window).quantir()
