import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import quantir
from tests.support.containers import PASSING, assert_same_values
from tests.support.models import assert_identical, make_model

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def identity(array, shape=None):
    node = helper.make_node("Identity", ["x"], ["y"])
    return quantir.load(make_model([node], {"x": array}, ["y"], shapes={"x": shape}))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "given",
    [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        read_only(X),
        X.astype(">f4"),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 3),
        X.tolist(),
        X.astype(int).tolist(),
    ],
    ids=["fortran", "strided", "reversed", "read-only", "big-endian", "unaligned", "list", "ints"],
)
def test_every_form_of_an_array_gives_the_same_result(given):
    np.testing.assert_array_equal(identity(X).run({"x": given})["y"], X, strict=True)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (0.1, np.float32(0.1)),
        (3, np.int8(3)),
        (3.0, np.int64(3)),
        (1, np.True_),
        (float("inf"), np.float16("inf")),
        (np.array([255], np.int64), np.array([255], np.uint8)),
        (np.array([7], ">i4"), np.array([7], np.int64)),
        (np.array([-8, 7], np.int8), np.array([-8, 7], ml_dtypes.int4)),
        ([2**64 - 1], np.array([2**64 - 1], np.uint64)),
        ([], np.empty(0, np.int64)),
    ],
)
def test_values_that_fit_are_converted(given, expected):
    result = identity(np.asarray(expected)).run({"x": given})["y"]
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("given", "dtype", "message"),
    [
        (np.array([256]), np.uint8, "holds 256, which does not fit uint8"),
        (np.array([-1]), np.uint64, "holds -1, which does not fit uint64"),
        ([1.5], np.int64, "holds 1.5, which does not fit int64"),
        ([2.0**60], np.int64, "does not fit int64"),
        ([float("nan")], np.int32, "holds nan"),
        ([1e300], np.float32, "does not fit float32"),
        ([2], bool, "holds 2, which does not fit bool"),
        (np.zeros(1), np.float32, r"has type float64; expected float32"),
        (np.zeros(1, np.float32), np.int64, "has type float32; expected int64"),
        ([1, "2"], np.int64, "must hold only numbers, but has '2'"),
        ([None], np.float32, "but has None"),
        ([2**64], np.int64, "more than 64 bits"),
        ([[1], [1, 2]], np.int64, "is not an array"),
    ],
)
def test_values_that_would_change_are_refused(given, dtype, message):
    with pytest.raises(quantir.InputError, match=f"input 'x' .*{message}"):
        identity(np.zeros(1, dtype)).run({"x": given})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"z": X}, r"'z' is not an input, input 'x' is missing; the model takes 'x' \(float32"),
        ({"x": X, "y": X}, "'y' is internal to the model"),
        ({"x": X[0]}, r"has shape \[3\]; expected float32\[n, 3\]"),
        ({"x": X.T}, r"has shape \[3, 2\]; expected float32\[n, 3\]"),
        ([X], "must be a dict"),
    ],
)
def test_wrong_names_and_shapes_say_what_was_expected(inputs, message):
    with pytest.raises(quantir.InputError, match=message):
        identity(X, ["n", 3]).run(inputs)


@pytest.mark.parametrize("rows", [(1, 2), (2, 1), (2, 2), (0, 1)])
def test_the_name_of_a_dimension_is_only_a_hint(rows):
    """Each output would be wrong if the two sizes that are called n were taken to be one."""
    nodes = [
        helper.make_node("Add", ["a", "b"], ["sum"]),
        *(helper.make_node("Shape", [name], [f"{name} shape"]) for name in ("a", "b", "sum")),
        helper.make_node("Shape", ["b"], ["count"], end=1),
        helper.make_node("Concat", ["count", "rest"], ["target"], axis=0),
        helper.make_node("Reshape", ["wide", "target"], ["folded"]),
        helper.make_node("Shape", ["folded"], ["width"], start=1),
    ]
    inputs = {"a": X[: rows[0]], "b": X[: rows[1]], "wide": np.ones((4, 6), np.float32)}
    shapes = {"a": ["n", 3], "b": ["n", 3], "wide": ["n", 6]}
    outputs = ["a shape", "b shape", "sum shape", "folded", "width"]
    source = make_model(nodes, inputs, outputs, {"rest": [-1]}, shapes=shapes)
    expected = ReferenceEvaluator(source).run(None, inputs)
    for form in (source, quantir.from_onnx(source), quantir.export(source)):
        model = pickle.loads(pickle.dumps(quantir.load(form)))
        assert_identical(model.run(inputs).values(), expected)
        assert model.inputs[0].shape == model.inputs[1].shape == ("n", 3)


def test_a_size_that_turns_out_to_be_zero_copies_in_a_reshape():
    nodes = [
        helper.make_node("Shape", ["x"], ["n"], start=1),
        helper.make_node("Concat", ["n", "rest"], ["target"], axis=0),
        helper.make_node("Reshape", ["x", "target"], ["y"]),
        helper.make_node("Shape", ["y"], ["shape"]),
    ]
    source = make_model(nodes, {"x": X}, ["shape"], {"rest": [-1]}, shapes={"x": [2, "n"]})
    assert quantir.load(source).run({"x": X[:, :0]})["shape"].tolist() == [2, 0]


@pytest.mark.parametrize("kernels", ["numpy", "auto"])
def test_any_byte_but_zero_is_true(kernels):
    nodes = [
        helper.make_node("Cast", ["mask"], ["real"], to=TensorProto.FLOAT),
        helper.make_node("Add", ["real", "real"], ["twice"]),
        helper.make_node("BitCast", ["mask"], ["bytes"], to=TensorProto.UINT8),
        helper.make_node("BitCast", ["codes"], ["flags"], to=TensorProto.BOOL),
        helper.make_node("Cast", ["flags"], ["ones"], to=TensorProto.FLOAT),
    ]
    codes = np.uint8([255, 0, 2, 1])
    inputs = {"mask": codes.view(bool), "codes": codes}
    source = make_model(nodes, inputs, ["twice", "bytes", "ones"], opset=26)
    results = quantir.load(source, kernels=kernels).run(inputs).values()
    assert [y.tolist() for y in results] == [[2, 0, 2, 2], [1, 0, 1, 1], [1, 0, 1, 1]]


def test_an_index_out_of_range_names_the_node():
    node = helper.make_node("Gather", ["table", "ids"], ["y"], "lookup")
    model = quantir.load(make_model([node], {"ids": np.array([0])}, ["y"], {"table": X}))
    with pytest.raises(quantir.InputError, match=r"'lookup'.*index 2 is out of range"):
        model.run({"ids": [2]})


def test_an_empty_batch_runs():
    assert identity(X, ["n", 3]).run({"x": X[:0]})["y"].shape == (0, 3)


def test_the_callers_array_stays_its_own():
    given = X.copy()
    result = identity(X).run({"x": given})["y"]
    assert given.flags.writeable
    assert not np.shares_memory(result, given)


def test_containers_are_lists_and_none_and_survive_pickling():
    model, rows = pickle.loads(pickle.dumps(quantir.load(PASSING))), [np.ones((1, 2), np.float32)]
    assert [(info.dtype, info.shape, info.containers) for info in model.inputs] == [
        (np.float32, ("N", 2), ("seq",)),
        (np.int64, (2,), ("optional",)),
        (np.float32, (1,), ("optional", "seq")),
    ]
    results = model.run({"s": rows * 2, "both": []})
    assert_same_values(results.values(), [rows * 2, None, []])
    first, second = results["t"]
    first += 1
    assert (rows[0] == 1).all()
    assert (second == 1).all()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "^input 's' is missing; the model takes 's' \\(seq"),
        ({"s": None}, "input 's' must be a list of arrays, not NoneType"),
        ({"s": np.zeros((1, 1, 2), np.float32)}, "must be a list of arrays, not ndarray"),
        ({"s": [[[1, 2]], np.zeros((1, 2))]}, "element 1 of input 's' has type float64"),
        ({"s": [[1, 2]]}, r"element 0 of input 's' has shape \[2\]"),
        ({"s": [], "o": [1, 2, 3]}, r"input 'o' has shape \[3\]"),
    ],
)
def test_containers_are_checked(inputs, message):
    with pytest.raises(quantir.InputError, match=message):
        quantir.load(PASSING).run(inputs)
