import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import quantir
from tests.support.models import make_model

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


def test_inputs_must_agree_on_a_named_dimension():
    node = helper.make_node("Add", ["a", "b"], ["y"])
    model = make_model([node], {"a": X, "b": X}, ["y"], shapes={"a": ["n", 3], "b": ["n", 3]})
    with pytest.raises(quantir.InputError, match="'n' is 2 in input 'a' but 1 in input 'b'"):
        quantir.load(model).run({"a": X, "b": X[:1]})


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
