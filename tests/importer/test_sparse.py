import numpy as np
import pytest
from onnx import helper, numpy_helper

import quantir
from tests.support.memory import peak_memory
from tests.support.models import assert_identical
from tests.support.standard import floats, ints, parse, run

DENSE = np.float32([[0, 5, 0], [0, 0, 7]])


def sparse(indices, dims=(2, 3), values=(5, 7)):
    stored = numpy_helper.from_array(floats(*values), "w"), numpy_helper.from_array(indices)
    return helper.make_sparse_tensor(*stored, dims)


def with_sparse(tensor, text="g (float x) => (y) { y = Add(x, w) }"):
    model = parse(text)
    model.graph.sparse_initializer.append(tensor)
    return model


@pytest.mark.parametrize("indices", [ints(1, 5), ints([0, 1], [1, 2]), ints(1, 5, dtype=np.int8)])
def test_a_sparse_initializer_is_a_constant(indices):
    model = with_sparse(sparse(indices))
    assert_identical(run(model, x=1), [DENSE + 1])
    assert_identical([quantir.from_onnx(model).tensors["w"].constant], [DENSE])
    assert len(model.graph.sparse_initializer) == 1


def test_in_a_branch_and_without_values():
    model = parse("""g (bool c) => (y) {
        y = If(c) <then_branch = t () => (w) {}, else_branch = e () => (w) {}>
    }""")
    first, second = (attribute.g for attribute in model.graph.node[0].attribute)
    first.sparse_initializer.append(sparse(ints(1, 5)))
    second.sparse_initializer.append(sparse(ints(), values=()))
    assert_identical([*run(model, c=True), *run(model, c=False)], [DENSE, 0 * DENSE])


def test_a_vast_one_costs_nothing_until_it_is_run():
    text = "g (int64 i) => (y) { y = Gather(w, i) }"
    model = with_sparse(sparse(ints(1, 5), dims=[20 << 20]), text)
    with peak_memory() as peak:
        loaded = quantir.load(model)
    assert peak() < 8 << 20
    assert loaded.run({"i": 5})["y"] == 7
    with pytest.raises(quantir.LimitError, match="tensor_bytes"):
        quantir.load(model, limits=quantir.Limits(tensor_bytes=1 << 20))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (sparse(ints(1, 6)), "outside its shape"),
        (sparse(ints(-1, 2)), "outside its shape"),
        (sparse(ints([0, 3], [1, 0])), "outside its shape"),
        (sparse(ints(1, 1)), "an index twice"),
        (sparse(ints(1, 2, 3)), r"int64 indices of shape \[3\]"),
        (sparse(floats(1, 2)), "float32 indices"),
        (sparse(ints(1, 2), dims=[-2, -3]), "negative size"),
    ],
)
def test_a_malformed_one_is_refused(tensor, message):
    with pytest.raises(quantir.ModelError, match=message):
        quantir.load(with_sparse(tensor))
