"""Runs one operator of a quantized dialect in every way that must give the same result."""

import numpy as np
import pytest

from quantir.op_converters.dialects.qonnx_shared import DOMAINS
from tests.support.exporting import checked_export, in_onnxruntime
from tests.support.models import assert_identical
from tests.support.qdq import fusion_outcome

QONNX = "qonnx.custom_op.general"
F = np.float32


def in_every_domain(*op_types, oracle):
    """Gives a test the `operator` under each of QONNX's names, and counts it for that row."""
    names = [f"{domain}.{op_type}" for domain in DOMAINS for op_type in op_types]
    cases = [pytest.param(name, marks=pytest.mark.covers(name, oracle=oracle)) for name in names]
    return pytest.mark.parametrize("operator", cases)


def assert_gives(case, expected):
    """With either set of kernels, and in onnxruntime once it is exported."""
    for kernels in ("numpy", "auto"):
        assert_identical(case.quantir(kernels=kernels), [expected])
    assert_identical(in_onnxruntime(checked_export(case.model), case.inputs), [expected])


def primitives(case):
    return fusion_outcome(case.model)[0]


def by_qonnx(case, version=1):
    """What the qonnx package makes of the node."""
    from qonnx.custom_op.registry import getCustomOp  # noqa: PLC0415 (slow to import)

    node, tensors = case.model.graph.node[0], dict(case.arrays)
    node = type(node).FromString(node.SerializeToString())
    node.domain = QONNX  # as its loader renames the others
    with np.errstate(all="ignore"):
        getCustomOp(node, onnx_opset_version=version).execute_node(tensors, case.model.graph)
    return tensors[node.output[0]]


def around_ties(steps, scale):
    """Multiples of a quarter step, with the float32 number on either side of each."""
    x = (np.arange(-4 * steps, 4 * steps) / 4 * scale).astype(F)
    return np.stack([np.nextafter(x, F(-np.inf)), x, np.nextafter(x, F(np.inf))])
