"""ONNX Runtime's float operators across their types and optional inputs."""

import numpy as np
import pytest

from tests.support.coverage_oracles import OUTSIDE, needing
from tests.support.coverage_rows import CONTRIBUTED
from tests.support.coverage_seeds import Seed, from_the_corpus, seed
from tests.support.fused import TOLERANCE
from tests.support.standard import floats, ints, normal

MS, X, IMAGE, GAIN = "com.microsoft.", normal(2, 3, 4), normal(1, 2, 4, 4), normal(4)
RTOL = TOLERANCE["rtol"]
HEADS, CACHE, IDS = normal(2, 3, 32), normal(2, 1, 2, 16), np.int32([[1, 0, 1], [0, 1, 1]])

# ONNX Runtime does not run the fuzzer's models of these. SparseAttention needs shared buffers.
NOT_FROM_THE_CORPUS = ("EmbedLayerNormalization", "GroupQueryAttention", "SparseAttention")
ORACLES = {"AttnLSTM": needing("x8", "x9", "x10", "x11")}

SEEDS = [
    *(
        Seed(node, 1, operands, ORACLES.get(node.op_type, OUTSIDE), {"rtol": RTOL}).param
        for node, operands in from_the_corpus(CONTRIBUTED)
        if node.op_type not in NOT_FROM_THE_CORPUS
    ),
    seed(
        MS + "EmbedLayerNormalization", IDS, IDS, *normal(3, 3, 4), GAIN, -GAIN, IDS, outputs=2,
        rtol=RTOL, oracles=needing("segment_ids", "segment_embedding"),
    ),
    seed(
        MS + "GroupQueryAttention", HEADS[:, :1], HEADS[:, 1:2, :16], HEADS[:, 2:, :16], CACHE,
        -CACHE, np.int32([2, 2]), np.int32(3), num_heads=2, kv_num_heads=1, outputs=3, rtol=RTOL,
        refuses="must have the query's type",
    ),
    *(seed(name, X) for name in ("MemcpyFromHost", "MemcpyToHost", MS + "Gelu", MS + "QuickGelu")),
    *(seed(n, X, alpha=0.5, beta=2.0) for n in ("Affine", "ParametricSoftplus", "ScaledTanh")),
    seed("Crop", IMAGE, border=[1, 0, 0, 1]),
    seed("DynamicSlice", X, ints(1), ints(3), ints(0)),
    seed("ImageScaler", IMAGE, scale=0.5, bias=[1.0, -1.0]),
    seed("Scale", X, scale=0.5),
    seed("SimplifiedLayerNormalization", X, GAIN),
    seed(MS + "ExpandDims", X, np.int32(1)),
    seed(MS + "FastGelu", X, GAIN),
    seed(MS + "FusedGemm", X[0], normal(4, 4), GAIN.round(), activation="Relu"),
    seed(MS + "GatherND", X, ints([1, 2], [0, 0])),
    seed(MS + "GridSample", IMAGE, normal(1, 3, 3, 2), mode="nearest"),
    seed(MS + "Pad", X, ints(0, 1, 0, 0, 0, 2), floats(3)),
    seed(MS + "Range", *floats(1, 9, 2)),
    seed(MS + "SkipSimplifiedLayerNormalization", X, -X / 2, GAIN, GAIN),
    seed(MS + "TransposeMatMul", X, normal(5, 4), transB=1),
    seed(MS + "Trilu", X, np.int64(1)),
]  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
def test_variations(seed, record_property):
    seed.check(record_property)
