"""Weights under 8 bits stay packed, in the memory map of their file."""

import mmap
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import quantir
from tests.support.exporting import checked_export, in_onnxruntime
from tests.support.models import Case, assert_identical, make_model

ROWS, WIDTH = 4096, 1024
PACKED_BYTES = ROWS * WIDTH // 2
BYTES = np.zeros((ROWS, WIDTH // 2), np.uint8)
SCALES = np.ones((ROWS, WIDTH // 128), np.float32)
X, INDICES = np.ones((1, WIDTH), np.float32), np.int64([[3, -1]])
SIZES = {"K": WIDTH, "N": ROWS, "block_size": 128}


def qdq_embedding():
    nodes = [
        helper.make_node("DequantizeLinear", ["codes", "scales"], ["table"], block_size=128),
        helper.make_node("Gather", ["table", "x1"], ["y"]),
    ]
    stored = {"codes": np.zeros((ROWS, WIDTH), ml_dtypes.int4), "scales": SCALES}
    return make_model(nodes, {"x1": INDICES}, ["y"], stored)


def block_embedding():
    return Case("com.microsoft.GatherBlockQuantized", BYTES, INDICES, SCALES, fed=(1,)).model


def nbits():
    return Case("com.microsoft.MatMulNBits", X, BYTES.reshape(ROWS, -1, 64), SCALES, **SIZES).model


def bnb4():
    operands = X, BYTES.ravel(), SCALES.ravel()
    return Case("com.microsoft.MatMulBnb4", *operands, quant_type=1, **SIZES).model


def unpack():
    return Case("Unpack", BYTES, np.int64(WIDTH), fed=(), opset=29, bits=4).model


def gguf():
    data = np.zeros(ROWS * WIDTH // 256 * 144, np.uint8)
    attributes = {"format": "gguf:q4_k", "shape": [ROWS, WIDTH]}
    return Case("DequantizePacked", data, fed=(), opset=29, **attributes).model


def saved(build, folder):
    onnx.save(build(), folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder / "model.onnx"


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", array), mmap.mmap)


@pytest.mark.parametrize("build", [qdq_embedding, block_embedding, nbits, bnb4, unpack, gguf])
def test_the_graph_holds_no_copy_of_the_weights(build, tmp_path):
    graph = quantir.from_onnx(saved(build, tmp_path))
    constants = [v.constant for op in graph.ops for v in op.inputs if v.constant is not None]
    assert sum(array.nbytes for array in constants if is_mapped(array)) >= PACKED_BYTES
    assert sum(array.nbytes for array in constants if not is_mapped(array)) < PACKED_BYTES / 4


@pytest.mark.parametrize("build", [qdq_embedding, block_embedding])
def test_a_lookup_never_expands_the_table(build, tmp_path):
    path = saved(build, tmp_path)
    quantir.load(path)  # imports the converters, which is not what is measured
    tracemalloc.start()
    try:
        (rows,) = quantir.load(path).run({"x1": INDICES}).values()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rows.shape == (1, 2, WIDTH)
    assert peak < PACKED_BYTES / 4


def test_float16_scales_stay_narrow_and_are_exported_so(rng):
    scales = rng.random((ROWS, WIDTH // 32)).astype(np.float16)
    data = rng.integers(256, size=(ROWS, WIDTH // 32, 16), dtype=np.uint8)
    x = np.eye(2, WIDTH, dtype=np.float16)
    case = Case("com.microsoft.MatMulNBits", x, data, scales, **SIZES | {"block_size": 32})
    graph = quantir.from_onnx(case.model)
    constants = [v.constant for op in graph.ops for v in op.inputs if v.constant is not None]
    assert [array.dtype for array in constants if array.size == scales.size] == [np.float16]
    assert_identical(in_onnxruntime(checked_export(case.model), case.inputs), case.quantir())
