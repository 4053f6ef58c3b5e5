"""Arm's compiler and TOSA's reference model: `pytest -m npu_tools`. See docs/tflite.md."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import quantir
from quantir.ir import primitives as p
from tests.support import digits
from tests.support.integer_networks import IntegerNetwork

pytestmark = pytest.mark.npu_tools
MODELS = [digits.MODEL, *filter(None, os.environ.get("QUANTIR_NPU_MODELS", "").split(os.pathsep))]


@pytest.mark.parametrize("model", MODELS)
def test_vela_places_every_operator_on_the_npu(model, tmp_path):
    file = tmp_path / "model.tflite"
    file.write_bytes(quantir.export_tflite(model, io="int8", shapes={"batch": 1}))
    command = [sys.executable, "-m", "ethosu.vela", file, "--output-dir", tmp_path]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert re.findall(r"CPU operators = (\d+)", report) == ["0"]


def tosa_rescale(op, x):
    """`x` has its channels last. TOSA gives 32-bit sums no zero point, and has no left shift."""
    from tosa_tools import tosa_reference_model  # noqa: PLC0415
    from tosa_tools import tosa_serializer as tosa  # noqa: PLC0415

    x_zero_point, multiplier, shift, zero_point = (value.constant for value in op.inputs[1:])
    x = (x.astype(np.int32) - x_zero_point << op.attributes["left_shift"]).reshape(-1, shift.size)
    model, result = tosa.TosaSerializer(), getattr(tosa.DType, zero_point.dtype.name.upper())
    block = model.currRegion.currBasicBlock
    model.addInputTensor(block.addTensor("x", x.shape, tosa.DType.INT32))
    model.addOutputTensor(block.addTensor("y", x.shape, result))
    operands = {
        "multiplier": (multiplier, tosa.DType.INT32),
        "shift": (shift.astype(np.int8), tosa.DType.INT8),
        "x_zero_point": (np.zeros(1, np.int32), tosa.DType.INT32),
        "y_zero_point": (zero_point, result),
    }
    for name, (array, dtype) in operands.items():
        model.addConst([array.size], dtype, array.ravel(), name)
    attribute = tosa.TosaSerializerAttribute()
    attribute.RescaleAttribute(True, tosa.RoundingMode.SINGLE_ROUND, shift.size > 1, False, False)
    model.addOperator(tosa.Op.RESCALE, ["x", *operands], ["y"], attribute)
    (y,), status = tosa_reference_model.run(model.serialize(), [np.ascontiguousarray(x)])
    assert status == tosa_reference_model.GraphStatus.TOSA_VALID
    return y.view(zero_point.dtype).ravel()


def check_every_rescale(model, inputs):
    graph = quantir.lower(model, rounding="single", layout="nhwc")
    rescales = [op for op in graph.ops if op.primitive is p.RESCALE and op.output.dtype != np.uint8]
    assert rescales
    values = tuple(value for op in rescales for value in (op["x"], op.output))
    names = tuple(map(str, range(len(values))))
    arrays = quantir.load(replace(graph, outputs=values, output_names=names)).run(inputs).values()
    for op, x, y in zip(rescales, *[iter(arrays)] * 2, strict=True):
        if op["shift"].shape[-1:] in ((), (op["shift"].constant.size,)):
            np.testing.assert_array_equal(y.ravel(), tosa_rescale(op, x), strict=True)


@pytest.mark.parametrize("model", MODELS)
def test_single_rounding_is_tosas_in_a_real_model(model, rng):
    (info,) = quantir.load(model, shapes={"batch": 1}).inputs
    check_every_rescale(model, {info.name: rng.normal(size=info.shape).astype(np.float32)})


@pytest.mark.parametrize("seed", range(12))
def test_single_rounding_is_tosas_on_ties(seed):
    network = IntegerNetwork(seed, ["conv", "add", "mul", "mean", "conv"], "binary")
    check_every_rescale(network.model, network.inputs)
