"""The dialects have no schemas to vary a seed by, so theirs only show how far they get."""

from dataclasses import asdict

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from quantir.importer.pipeline import import_as_written
from quantir.op_converters.dialects.qonnx_shared import DOMAINS
from quantir.testing.reach import measure
from quantir.testing.rows import Outcome
from tests.support.coverage_seeds import is_marked
from tests.support.models import Case
from tests.support.standard import normal

F, X = np.float32, normal(2, 32)
EIGHTS, NIBBLES = X.astype(ml_dtypes.float8_e4m3fn), X.astype(ml_dtypes.int4)
SCALES, POWERS = np.full((2, 1), 0.5, F), np.ones((2, 1), ml_dtypes.float8_e8m0fnu)
QONNX = {
    "BipolarQuant": F([0.5]),
    "FloatQuant": F([0.5, 4, 3, 7, 448]),
    "IntQuant": F([0.5, 0, 8]),
    "MultiThreshold": [np.sort(normal(32, 7))],
    "Quant": F([0.5, 0, 8]),
    "Trunc": F([0.01, 0, 8, 0.16, 4]),
}
CASES = [
    *(Case(f"{domain}.{name}", X, *QONNX[name]) for domain in DOMAINS for name in QONNX),
    Case("org.openvinotoolkit.FakeQuantize", X, *F([-4, 3.96875] * 2), levels=256),
    *(
        Case(f"{prefix}{name}", x, F(0.5), np.int8(0))
        for prefix in ("com.amd.quark.Extended", "com.vai.quantize.Vitis")
        for name, x in (("QuantizeLinear", X), ("DequantizeLinear", np.int8(X)))
    ),
    Case("trt.TRT_FP8QuantizeLinear", X, F(0.5)),
    Case("trt.TRT_FP8DequantizeLinear", EIGHTS, F(0.5)),
    Case("trt.TRT_INT4QuantizeLinear", X, SCALES, axis=1, block_size=32),
    Case("trt.TRT_INT4DequantizeLinear", NIBBLES, SCALES, axis=1, block_size=32),
    Case("trt.TRT_MXFP8QuantizeLinear", X, POWERS, axis=1, block_size=32),
    Case("trt.TRT_MXFP8DequantizeLinear", EIGHTS, POWERS, axis=1, block_size=32),
    Case("trt.TRT_BlockQuantize", X, SCALES, block_shape=[1, 32]),
    Case("trt.TRT_BlockDequantize", EIGHTS, SCALES, block_shape=[1, 32]),
    Case(
        "trt.TRT_DynamicQuantize",
        X,
        block_shape=[1, 32],
        output_type=TensorProto.FLOAT8E4M3FN,
        outputs=2,
    ),
    Case("trt.TRT_FP4DynamicQuantize", X, F(0.01), outputs=2),
    Case("trt.TRT_MXFP8DynamicQuantize", X, outputs=2),
]


def covering(case):
    (node,) = case.model.graph.node
    name = f"{node.domain}.{node.op_type}"
    return pytest.param(case, id=name, marks=pytest.mark.covers(name, oracle=""))


@pytest.mark.parametrize("case", [covering(case) for case in CASES])
def test_reach(case, record_property):
    assert is_marked(case.model)
    record_property("cases", [asdict(Outcome("", reach=measure(import_as_written(case.model))))])
