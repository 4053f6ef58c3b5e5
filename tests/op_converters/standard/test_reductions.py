import numpy as np
import pytest

import quantir
from tests.support.models import Case, assert_close, assert_identical
from tests.support.standard import assert_like_onnxruntime, ints, normal

KINDS = ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("axes", [(), (-1,), (0, 2)])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_the_number_of_axes_may_show_only_at_run_time(kind, axes, keepdims):
    x = np.abs(normal(2, 3, 4))
    assert_like_onnxruntime(f"Reduce{kind}", x, ints(*axes), fed=(0, 1), keepdims=keepdims)


@pytest.mark.parametrize("axes", [(), (2,)])
@pytest.mark.parametrize("fed", [(0,), (0, 1)])
def test_squeeze_takes_empty_axes_for_none(axes, fed):
    assert_like_onnxruntime("Squeeze", normal(1, 3, 1, 2), ints(*axes), fed=fed)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(2, 0), (0, 2), (0, 0)])
@pytest.mark.parametrize(
    ("operator", "others", "options"),
    [
        *((name, (), {"opset": opset}) for name in ("Hardmax", "LogSoftmax") for opset in (11, 13)),
        ("Softmax", (), {}),
        ("CumSum", (np.int64(1),), {"exclusive": 1}),
        ("LpNormalization", (), {}),
        ("MeanVarianceNormalization", (), {"axes": [1]}),
        ("LayerNormalization", (np.float32(1),), {}),
        ("RMSNormalization", (np.float32(1),), {"opset": 23}),
    ],
)
def test_an_empty_tensor_stays_empty(operator, others, options, shape, symbolic):
    x = normal(*shape)
    assert_identical(Case(operator, x, *others, symbolic=symbolic, **options).quantir(), [x])


@pytest.mark.parametrize(
    ("kind", "expected"),
    list(zip(KINDS, [0, np.nan, 1, -np.inf, np.inf, 0, 0, 0, -np.inf, -np.inf], strict=True)),
)
def test_a_reduction_of_nothing(kind, expected):
    results = Case(f"Reduce{kind}", normal(2, 0), ints(1)).quantir()
    assert_identical(results, [np.full((2, 1), expected, np.float32)])


@pytest.mark.parametrize("operator", ["ArgMax", "ArgMin"])
def test_an_empty_axis_has_no_extreme(operator):
    assert_like_onnxruntime(operator, normal(0, 0), axis=1)
    with pytest.raises(quantir.InputError, match="axis 1 is empty"):
        Case(operator, normal(2, 0), axis=1).quantir()


def test_a_cumulation_names_an_axis_that_is_out_of_range():
    with pytest.raises(quantir.QuantirError, match="axis 2 is out of range"):
        Case("CumSum", normal(2, 3), np.int64(2), fed=(0, 1)).quantir()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("fed", "keepdims"), [((0,), 0), ((0,), 1), ((0, 1), 1)])
def test_an_axis_that_is_named_twice_counts_once(kind, fed, keepdims):
    x, operator = np.abs(normal(2, 3, 4)), f"Reduce{kind}"
    twice, once = (
        Case(operator, x, axes, fed=fed, keepdims=keepdims) for axes in (ints(2, 0, -1), ints(0, 2))
    )
    assert_close(twice.quantir(), once.onnxruntime())


def test_squeeze_takes_an_axis_twice():
    assert_like_onnxruntime("Squeeze", normal(1, 3, 1), ints(2, -1))


def test_a_fed_axis_below_the_range_is_an_error():
    with pytest.raises(quantir.InputError, match="axis -4 is out of range"):
        Case("ReduceSum", normal(2, 3, 4), ints(0, -4), fed=(0, 1)).quantir()
