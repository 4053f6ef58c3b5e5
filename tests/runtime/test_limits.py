"""What the limits count, and what a small file can make `check` and `load` do."""

import numpy as np
import pytest
from onnx import helper

import quantir
from quantir.runtime import budget
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from tests.support import digits
from tests.support.memory import peak_memory
from tests.support.models import Case, assert_identical, make_model

SMALL = quantir.Limits(tensor_bytes=1 << 20)


def low_bit_layer(depth, filters):
    weights = np.full((filters, depth // 128, 64), 0x99, np.uint8)
    scales = np.ones((filters, depth // 128), np.float32)
    sizes = {"K": depth, "N": filters, "block_size": 128}
    x = np.ones((1, depth), np.float32)
    return Case("com.microsoft.MatMulNBits", x, weights, scales, **sizes)


def test_a_tensor_counts_only_where_it_is_really_made():
    case = low_bit_layer(1024, 1024)
    assert np.all(case.quantir(kernels="native", limits=SMALL)[0] == 1024)
    with pytest.raises(quantir.LimitError, match=r"float32 tensor of shape \[1024, 1024\]"):
        case.quantir(kernels="numpy", limits=SMALL)


def test_a_step_that_falls_back_counts_what_it_then_makes():
    b = Builder()
    q, k, v = (b.input(name, np.float32, [None] * 3) for name in "qkv")
    graph = b.finish({"y": b.matmul(b.emit(p.SOFTMAX, b.matmul(q, k), axis=-1, log=False), v)})
    model, x = quantir.load(graph, kernels="native", limits=SMALL), np.ones((2, 600, 4), np.float32)
    assert model.run({"q": x, "k": x.swapaxes(1, 2), "v": x})["y"].shape == x.shape
    with pytest.raises(quantir.LimitError, match=r"\[2, 600, 600\]"):  # no kernel broadcasts keys
        model.run({"q": x, "k": x[:1].swapaxes(1, 2), "v": x})


@pytest.mark.parametrize("kernels", ["numpy", "native"])
def test_a_view_of_a_stored_weight_does_not_count(kernels):
    x, w = np.ones((1, 1024), np.float32), np.ones((1024, 1024), np.float32)
    assert np.all(Case("Gemm", x, w, transB=1).quantir(kernels=kernels, limits=SMALL)[0] == 1024)


def test_the_defaults_admit_large_models():
    limits = quantir.Limits()
    assert limits.tensor_bytes > 4 * 32_768 * 152_064  # the logits of a long prompt
    assert limits.loop_iterations > 24 * 360_000  # a day of 10 ms frames


def on_vast_constants(op_type, copies, shape, count=1, dtype=np.float32, **attributes):
    nodes = [helper.make_node("Expand", ["one", "shape"], ["vast"])]
    nodes += [helper.make_node(op_type, ["vast"] * count, [f"y{n}"], **attributes) for n in copies]
    stored = {"one": np.ones((), dtype), "shape": shape}
    return make_model(nodes, {}, [f"y{n}" for n in copies], stored)


EVERY_PAIR = ",".join(a + b for a in "abcdef" for b in "abcdef" if a < b) + "->"


@pytest.mark.parametrize(
    "model",
    [
        on_vast_constants("Einsum", [0], [200, 200], 15, equation=EVERY_PAIR),
        on_vast_constants("MaxPool", [0], [1, 1, 512, 512], kernel_shape=[511] * 2, pads=[255] * 4),
        on_vast_constants(
            "MaxPool", [0], [1] * 4, kernel_shape=[2, 2], dilations=[60_000] * 2, pads=[30_000] * 4
        ),
        on_vast_constants("Conv", [0], [1, 1, 400, 400], 2, pads=[100] * 4),
        on_vast_constants("Det", range(300), [512, 512]),
        on_vast_constants("MatMul", range(300), [512, 512], 2),
        on_vast_constants("ReduceSum", range(3000), [512, 512]),
        on_vast_constants("Erf", range(3000), [512, 256], dtype=np.float64),
    ],
    ids=lambda model: model.graph.node[-1].op_type,
)
def test_a_small_file_cannot_make_folding_work_for_long(model):
    assert quantir.check(model).ok
    folded = [value for value in quantir.load(model).graph.outputs if value.constant is not None]
    assert len(folded) <= min(len(model.graph.output) // 2, 128)


@pytest.mark.parametrize(
    ("op_type", "dtype", "kernels"),
    [("MatMul", np.float32, "native"), ("MatMulInteger", np.uint8, "numpy")],
)
def test_a_small_file_cannot_make_loading_hold_much_memory(op_type, dtype, kernels):
    count, x = 400, np.ones((1, 512), dtype)
    stored = {"shape": [512, 512], **{f"c{n}": np.array([n % 7], dtype) for n in range(count)}}
    nodes = [helper.make_node("Expand", [f"c{n}", "shape"], [f"w{n}"]) for n in range(count)]
    nodes += [helper.make_node(op_type, ["x", f"w{n}"], [f"y{n}"]) for n in range(count)]
    source = make_model(nodes, {"x": x}, [f"y{n}" for n in range(count)], stored)
    with peak_memory() as peak:
        model = quantir.load(source, kernels=kernels)
    assert peak() < 100 << 20
    assert [y[0, 0] for y in model.run({"x": x}).values()] == [n % 7 * 512 for n in range(count)]


@pytest.mark.parametrize("kernels", ["numpy", "native"])
def test_weights_beyond_the_budget_are_prepared_by_each_run(kernels, monkeypatch):
    expected = quantir.load(digits.MODEL, kernels=kernels).run(digits.samples())
    monkeypatch.setattr(budget.Budget, "spend", lambda self, amount: False)
    actual = quantir.load(digits.MODEL, kernels=kernels).run(digits.samples())
    assert_identical(actual.values(), expected.values())
