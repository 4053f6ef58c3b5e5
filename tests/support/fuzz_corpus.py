"""The valid models and inputs that the fuzzer starts from."""

import warnings

import ml_dtypes
import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from quantir.lowering.lower import LAYOUTS, lower
from tests.support import digits
from tests.support.containers import APPENDING, RECURRENT
from tests.support.integer_networks import MORE_KINDS, IntegerNetwork
from tests.support.models import Case
from tests.support.quantized import Sampler
from tests.support.random_graphs import RandomNetwork
from tests.support.standard import parse

_FLOAT8 = ml_dtypes.float8_e4m3fn
_IMAGE = np.arange(18, dtype=np.float32).reshape(1, 2, 3, 3)


def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow and divide by zero on purpose
        cases = load_model_tests(kind="node")
    corpus = []
    for case in cases:
        arrays = [
            onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data
            for data in case.data_sets[0][0]
        ]
        small = all(isinstance(a, np.ndarray | np.generic) and a.size < 20_000 for a in arrays)
        if small and len(case.model.graph.node) < 40:
            names = [info.name for info in case.model.graph.input]
            corpus.append((case.model, dict(zip(names, map(np.asarray, arrays), strict=True))))
    return corpus


def networks():
    generated = [RandomNetwork(Sampler(seed)) for seed in range(60)]
    corpus = [(network.model(), network.inputs) for network in generated]
    return corpus + [
        (onnx.load(path), digits.samples(2)) for path in (digits.MODEL, digits.FLOAT_MODEL)
    ]


def exporters_leftovers():
    """Sequences and optionals that last until run time, and kernels of open size."""
    s = Sampler(0)
    edits = parse("""g (int64 n, float[N, 3] x) => (float[?, ?] y, int64 length) {
        rows = SplitToSequence(x)
        fewer = SequenceErase(rows, n)
        y = SequenceAt(fewer, n)
        length = SequenceLength(fewer)
    }""")
    corpus = [
        (model, {"n": np.array(1), "x": s.reals(shape)})
        for model, shape in ((APPENDING, (3, 2)), (RECURRENT, (2, 3)), (edits, (4, 3)))
    ]
    codes = [s.codes(np.uint8, shape) for shape in ((1, 2, 5, 4), (3, 2, 2, 3))]
    cases = [
        Case("ConvInteger", *codes, fed=(0, 1), symbolic=True),
        Case("Conv", *(x.astype(np.float32) for x in codes), fed=(0, 1), symbolic=True),
    ]
    return corpus + [(case.model, case.inputs) for case in cases]


def every_primitive():
    """Models, and graphs for the primitives that only `lower` makes."""
    corpus = node_tests() + networks() + contrib_operators() + exporters_leftovers()
    for network in map(IntegerNetwork, range(24)):
        corpus += [(lower(network.model, layout=each), network.inputs) for each in LAYOUTS]
    for seed in range(2):
        network = IntegerNetwork(seed, [*MORE_KINDS, "conv", "softmax"], "random", bits=(16, 16, 8))
        corpus.append((lower(network.model), network.inputs))
    window = {"kernel_shape": [2, 2]}
    for case in (Case("Conv", _IMAGE, _IMAGE), Case("AveragePool", _IMAGE, **window)):
        corpus.append((lower(case.model, layout="nhwc"), case.inputs))
    return corpus


def contrib_operators():
    """Those that neither the node tests nor the random networks have."""
    s = Sampler(0)
    x, gain, pair = s.reals((2, 3, 64)), s.reals(64), s.parameters(np.uint8)
    codes, w, table = s.codes(np.uint8, (2, 3, 64)), s.codes(np.int8, (64, 192)), s.reals((9, 8))
    ids, lengths, past = np.ones((2, 3), np.int32), np.int32([4, 4]), s.reals((2, 2, 2, 16))
    nibbles, tables = (
        s.codes(np.uint8, (32, 2, 16)),
        [s.codes(np.uint8, n) for n in ((9, 8),) * 3 + (8, 8)],
    )
    recurrent = [s.codes(np.int8, (1, size, 16)) for size in (64, 4)], (s.scales(1), np.int8([0]))
    sizes = {"K": 64, "N": 32, "block_size": 32}
    cache, sliding = (
        s.codes(np.int8, past.shape),
        {"sliding_window_cache": 1, "local_window_size": 2},
    )
    sliding |= {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    operators = [
        ("Attention", [x, s.reals((64, 192)), s.reals(192), ids], {"num_heads": 4}),
        ("BiasGelu", [x, gain], {}),
        ("CausalConvWithState", [x, s.reals((3, 1, 3)), None, x[..., :2]], {"outputs": 2}),
        ("DecoderMaskedMultiHeadAttention", [*[x[:, :1, :32]] * 3, None, None, past, past,
                                             np.int32([1]), np.int32([2]), ids[None, :, :2]],
         {"num_heads": 2, "past_present_share_buffer": 1, "outputs": 3}),
        ("DynamicQuantizeLSTM", [x, *recurrent[0], *[None] * 5, *recurrent[1] * 2],
         {"hidden_size": 4}),
        ("DynamicQuantizeMatMul", [x, w, s.scales(192), None, s.reals(192)], {}),
        ("EmbedLayerNormalization", [ids, ids, table, table, table, gain[:8], gain[:8], ids], {}),
        ("FusedConv", [x, s.reals((4, 3, 3))], {"activation": "Relu"}),
        ("FusedMatMul", [x, x], {"transB": 1, "alpha": 0.5}),
        ("GatherBlockQuantized", [nibbles.reshape(32, 32), ids, s.scales((32, 2))],
         {"block_size": 32}),
        ("GatherPacked", [nibbles.reshape(32, 32), ids], {"K": 16, "packed_type": 1}),
        ("GroupQueryAttention", [x[..., :32], x[..., :32], x[..., 32:], cache, cache, lengths,
                                 np.int32(5), *[None] * 5, s.scales(1), s.scales(1)],
         {"num_heads": 2, "kv_num_heads": 2, "outputs": 3, **sliding}),
        ("GroupQueryAttention", [x, x[..., :32], x[..., 32:], past, past, lengths,
                                 np.int32(5), table, table],
         {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}),
        ("GroupQueryAttention", [x, x[..., :32], x[..., 32:], past, past, lengths, np.int32(5)],
         {"num_heads": 4, "kv_num_heads": 2, "sliding_window_cache": 1, "local_window_size": 2,
          "outputs": 3}),
        ("LinearAttention", [x, x, x, None, -np.abs(x), x[..., :4]],
         {"q_num_heads": 4, "kv_num_heads": 4, "outputs": 2}),
        ("MatMulBnb4", [x, nibbles.ravel(), s.scales(64)], {**sizes, "quant_type": 1}),
        ("MatMulIntegerToFloat", [codes, w, pair[0], s.scales(192), pair[1]], {}),
        ("MatMulNBits", [x, nibbles, s.scales((32, 2)), s.codes(np.uint8, (32, 1))], sizes),
        ("MatMulNBits", [x, nibbles, s.scales((32, 2)), s.scales((32, 2))], sizes),
        ("MatMulNBits", [x[:1, :1], nibbles, s.scales((32, 2))], {**sizes, "accuracy_level": 4}),
        ("MoE", [x, table[:6, :2], past.reshape(2, 1, 64), None, past.reshape(2, 64, 1)], {"k": 2}),
        ("MultiHeadAttention", [x, x, x, None, ids], {"num_heads": 4}),
        ("NhwcMaxPool", [codes], {"kernel_shape": [2]}),
        ("QAttention", [codes, w, s.reals(192), pair[0], pair[0], ids, pair[1]], {"num_heads": 4}),
        ("QEmbedLayerNormalization", [ids, ids, *tables, ids, *[pair[0]] * 5, *[pair[1]] * 5], {}),
        ("QLinearGlobalAveragePool", [codes, *pair, *pair], {}),
        ("QLinearReduceMean", [codes, *pair, *pair], {"axes": [1], "keepdims": 0}),
        ("QLinearWhere", [x > 0, codes, *pair, codes, *pair, *s.parameters(np.uint8)], {}),
        ("QMoE", [x, table[:6, :2], nibbles.reshape(2, 16, 32), past[:, 0, 0], None,
                  nibbles.reshape(2, 64, 8), x[:, 0]], {}),
        ("RotaryEmbedding", [x, ids.astype(np.int64), table, table], {"num_heads": 4}),
        ("SkipLayerNormalization", [x, x, gain, gain, gain], {}),
        *rarer_operators(),
    ]  # fmt: skip
    cases = [Case(f"com.microsoft.{name}", *operands, **more) for name, operands, more in operators]
    softmax = Case("com.microsoft.QLinearSoftmax", codes, *pair, np.float32(1 / 256), pair[1])
    softmax.model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", 13))
    return [(case.model, case.inputs) for case in (*cases, softmax, *_dialects(s))]


def rarer_operators():
    """Those of com.microsoft that are spelled out in many primitives: name, operands, options."""
    s, f, i = Sampler(0), np.float32, np.int32
    x, heads, rows, gain = (s.reals(shape) for shape in ((2, 3, 4), (5, 2, 4), (5, 4), 4))
    ids, offsets, state = np.int64([1, 2, 0, 1, 2]), i([0, 2, 5]), s.reals((2, 2, 4, 4))
    hashing = {"max_ngram_size": 3, "n_head_per_ngram": 1, "pad_id": 0, "reset_on_eos": 1}
    wide, cache, eights = s.reals((1, 3, 32)), s.reals((1, 1, 4, 16)), f(x[0] * 9).astype(_FLOAT8)
    nibbles = [s.codes(np.uint8, (4, 1, 16)), s.scales((4, 1)), gain]
    sizes = {"K": 32, "block_size": 32}
    memory = [s.reals(shape) for shape in ((1, 2, 3), (1, 4, 3), (1, 3), (3, 2, 4))]
    return [
        ("AttnLSTM", [x, s.reals((1, 8, 8)), s.reals((1, 8, 2)), None, i([2, 1, 2]), *[None] * 3,
                      *memory, i([1, 2, 2])], {"hidden_size": 2, "outputs": 3}),
        ("BifurcationDetector", [ids, ids[:2], np.int64(2), ids[1:]], {"outputs": 2}),
        ("BranchwiseRMSNorm", [rows, gain], {"num_branches": 2}),
        ("ConvTransposeWithDynamicPads", [x, s.reals((3, 2, 3)), ids[:2]], {"strides": [2]}),
        ("CropAndResize", [state, np.abs(rows[:2]), i([1, 0]), i([2, 3])], {}),
        ("DynamicTimeWarping", [rows], {}),
        ("EngramGate", [state, -state, state[0, :, :2], *state[0], state[1, 0]], {"outputs": 2}),
        ("GatedAdd", [x, x, x[..., :1]], {}),
        ("GatedDeltaNet", [heads, heads, heads, offsets, heads, rows[:, :2], state, gain[:2],
                           gain[2:]], {"gate_activation": "qwen", "qk_l2_norm": 1, "outputs": 2}),
        ("GatedRMSNorm", [x, gain[:2], x], {}),
        ("GemmFloat8", [rows, eights, None, None, f(0.1)], {"transB": 1, "activation": "RELU"}),
        ("HyperConnectionPostMix", [x, x[:, 0], x[..., 0], x[..., 1:]], {}),
        ("HyperConnectionPreMix", [x, x[..., 0]], {}),
        ("Inverse", [x[..., :3] + f(4 * np.eye(3))], {}),
        ("LinearAttentionGate", [x, gain, gain, x], {"outputs": 2}),
        ("MatMulBlockQuantizedFp4Weight", [np.float16(wide), nibbles[0][:, 0],
                                           np.full((4, 2), 50, np.uint8), f(0.1)], {}),
        ("MatMulBlockQuantizedFp8Weight", [np.float16(x), eights, s.scales((3, 2)), f(0.1)],
         {"block_size": 2}),
        ("MatMulNBitsMlp", [wide, wide, wide[0, 0], *nibbles * 2],
         {**sizes, "N": 4, "activation": "silu", "outputs": 2}),
        ("MatMulNBitsQkv", [wide, None, wide[0, 0], *nibbles * 3],
         {**sizes, "Nq": 4, "Nkv": 4, "outputs": 3}),
        ("MaxpoolWithMask", [state, i(state[:1, :1] < 1)], {"kernel_shape": [2, 2]}),
        ("MoEGroupRouter", [x, gain], {"top_k": 1, "n_group": 2}),
        ("MRotaryEmbedding", [x, np.arange(18).reshape(3, 2, 3) % 5, rows[:, :2], rows[:, 2:]],
         {"mrope_section": [1, 0, 1], "num_heads": 1}),
        ("MurmurHash3", [ids], {}),
        ("NGramHashMapping", [ids[None], ids + 7, ids[:2] + 9], {**hashing, "outputs": 2}),
        ("NGramRepeatBlock", [ids[None], rows[:1]], {"ngram_size": 2}),
        ("ScaledSiLU", [x, f(2)], {}),
        ("SparseAttention", [wide, wide[..., :16], wide[..., 16:], cache, cache, i([[0, 1, 2]]),
                             i([[0, 1]]), i(3), i([3])],
         {"num_heads": 2, "kv_num_heads": 1, "sparse_block_size": 2, "outputs": 3}),
        ("UnfoldTensor", [x], {"size": 2, "dim": 1}),
        ("Unique", [f(ids)], {"outputs": 3}),
        ("VarlenCausalConvWithState", [rows, s.reals((4, 1, 3)), offsets, gain, s.reals((2, 4, 2))],
         {"activation": "silu", "outputs": 2}),
        ("VarlenNGramHashMapping", [ids, ids + 7, ids[:2] + 9, offsets, None, ids[:2], ids[0],
                                    i(ids)], {**hashing, "outputs": 3}),
        ("WordConvEmbedding", [i(ids[None]), s.reals((2, 1, 2, 4)), gain[:2], rows], {}),
    ]  # fmt: skip


def _dialects(s):
    f, qonnx, x = np.float32, "qonnx.custom_op.general", s.reals((2, 3, 8))
    return [
        Case(f"{qonnx}.Quant", x, s.scales((3, 1)), f(1), f(4), narrow=1),
        Case(f"{qonnx}.BipolarQuant", x, f(0.5)),
        Case(f"{qonnx}.Trunc", x, *f([0.01, 0, 8, 0.16, 4])),
        Case(f"{qonnx}.FloatQuant", x, *f([0.5, 2, 1, 1, 6])),
        Case(f"{qonnx}.MultiThreshold", x, s.reals((8, 7)), out_bias=-4.0),
        Case("org.openvinotoolkit.FakeQuantize", x, *f([0.1, 0.8, 0, 1.5]), levels=16),
        Case("trt.TRT_FP8QuantizeLinear", x, f(0.01)),
        Case("trt.TRT_FP4DynamicQuantize", s.reals((2, 32)), f(0.01), outputs=2),
        Case("com.amd.quark.ExtendedQuantizeLinear", x, s.scales(2), np.uint32([7, 9])),
    ]
