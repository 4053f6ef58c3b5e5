import weakref

import numpy as np
import pytest

import quantir
from quantir.runtime import primitives as p
from quantir.runtime.interpreter import Interpreter
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.patterns import rule
from quantir.runtime.plan.prepared import NUMPY_RULES
from quantir.runtime.plan.steps import Step
from tests.support.models import assert_identical


def test_an_intermediate_is_freed_after_its_last_use():
    b = Builder()
    y = b.input("x", np.float32, [4])
    for _ in range(5):
        y = b.emit(p.NEG, y)
    made, alive = [], []

    @rule(p.NEG())
    def watched(match):
        def negate(x):
            alive.append(sum(reference() is not None for reference in made))
            made.append(weakref.ref(result := -x))
            return result

        return Step("watched", match.ops, match.root.inputs, negate)

    Interpreter(b.finish({"y": y}), [watched])([np.ones(4, np.float32)])
    assert alive == [0, 1, 1, 1, 1]


@pytest.mark.parametrize("kernels", ["numpy", "native"])
def test_real_shapes_are_checked_again_whenever_they_change(kernels):
    b = Builder()
    product = b.mul(b.input("a", np.float32, [None, 1]), b.input("b", np.float32, [None, None]))
    model = quantir.load(
        b.finish({"y": product}), kernels=kernels, limits=quantir.Limits(tensor_bytes=4000)
    )

    def run(a, b):
        return model.run({"a": np.ones(a, np.float32), "b": np.ones(b, np.float32)})["y"].shape

    assert run((10, 1), (1, 100)) == (10, 100)
    with pytest.raises(quantir.LimitError, match=r"shape \[11, 100\].*tensor_bytes=4000"):
        run((11, 1), (1, 100))
    with pytest.raises(quantir.InputError, match="do not broadcast"):
        run((10, 1), (3, 100))
    assert run((0, 1), (1, 7)) == (0, 7)


@pytest.mark.parametrize("shape", [(4, 6), (0, 6)])
def test_a_series_of_views_is_one_step(shape, rng):
    b = Builder()
    x = b.reshape(b.input("x", np.float32, [None, 6]), [0, 2, 3], copy_zeros=True)
    x = b.slice(b.unsqueeze(b.transpose(x, (2, 0, 1)), [-1, 0]), 1, -2, 99)
    graph = b.finish({"y": b.squeeze(x, [0])})
    planned, inputs = Interpreter(graph, NUMPY_RULES), [rng.random(shape, np.float32)]
    assert [step.kernel for step in planned.steps] == ["view"]
    assert_identical(planned(inputs), Interpreter(graph)(inputs))


def test_sizes_that_must_be_equal_are_read_once():
    b = Builder()
    x = b.emit(p.NONZERO, b.input("x", np.float32, [8]))
    unrelated = b.emit(p.NONZERO, b.input("z", np.float32, [8]))
    sizes = {
        "a": b.dim(x, 1),
        "b": b.dim(b.transpose(b.add(x, 1), (1, 0)), 0),
        "c": b.dim(unrelated, 1),
    }
    model = quantir.load(b.finish(sizes))
    first, second, third = model.graph.outputs
    assert first is second
    assert first is not third
    results = model.run({"x": np.float32([1] * 3 + [0] * 5), "z": np.ones(8, np.float32)})
    assert list(results.values()) == [3, 3, 8]


@pytest.mark.parametrize(("kept", "reshapes"), [(2, 0), (1, 2)])
def test_only_a_flattened_softmax_over_the_last_axis_loses_its_reshapes(kept, reshapes, rng):
    b = Builder()
    x = b.input("x", np.float32, [None, None, None])
    rows = b.reshape(x, [-1, b.dim(x, 2) if kept == 2 else b.mul(b.dim(x, 1), b.dim(x, 2))])
    graph = b.finish({"y": b.reshape(b.emit(p.SOFTMAX, rows, axis=1, log=False), b.shape(x))})
    model, data = quantir.load(graph, kernels="numpy"), rng.random((2, 3, 4), np.float32)
    assert (
        sum(op.primitive is p.RESHAPE and op.output.dtype == np.float32 for op in model.graph.ops)
        == reshapes
    )
    assert_identical(model.run({"x": data}).values(), Interpreter(graph)([data]))
