"""Each pass gives the form that it promises, and the same results."""

import numpy as np
import pytest

import quantir
from quantir import legalizing
from quantir.ir import primitives as p
from tests.support.layers import codes
from tests.support.microcontroller import narrowed, run_micro
from tests.support.models import Case, assert_identical
from tests.support.standard import normal, parse

i8, i64 = np.int8, np.int64
SIX = codes(2, 3, 2, 2, 3, 2)


def results(graph, inputs):
    return quantir.load(graph).run(inputs).values()


def legalized(case, rule, layout="nchw"):
    graph = quantir.lower(case.model, layout=layout)
    new = legalizing.legalize(graph, rule)
    assert new.ops != graph.ops
    assert_identical(results(new, case.inputs), results(graph, case.inputs))
    return new


def windowed(graph):
    ops = [op for op in graph.ops if "window" in op.attributes]
    assert ops
    return ops


def test_equal_ranks():
    graph = legalized(Case("Where", SIX[0, 0] > 0, SIX, i8(3), fed=(0, 1)), legalizing.equal_ranks)
    assert {x.rank for x in graph.ops[-1].inputs} == {6}


@pytest.mark.parametrize("most", [4, 5])
@pytest.mark.parametrize(
    "case",
    [
        Case("Transpose", SIX, perm=[5, 3, 1, 4, 2, 0]),
        Case("Max", SIX, SIX[:1, :, :1, :, :1], fed=(0, 1)),
        Case("Abs", SIX),
        Case("ReduceMax", SIX, i64([0, 2, -2])),
        Case("MatMulInteger", SIX, codes(2, 5)),
        Case("Pad", SIX, np.arange(12) % 3 - 1),
    ],
    ids=lambda case: case.model.graph.node[0].op_type,
)
def test_at_most_axes(case, most):
    graph = legalized(case, legalizing.at_most_axes(most))
    computing = [op for op in graph.ops if op.primitive is not p.RESHAPE]
    assert max(x.rank for op in computing for x in (*op.inputs, op.output)) <= most


def test_at_most_parts():
    graph = legalized(Case("Concat", *[SIX] * 11, axis=1), legalizing.at_most_parts(3))
    assert max(len(op.inputs) for op in graph.ops) == 3


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
class TestWindows:
    x, w = codes(2, 6, 9, 8), codes(9, 2, 3, 2)

    @pytest.mark.parametrize(
        "window", [{"pads": [0, 1, 2, 0]}, {"auto_pad": "SAME_LOWER"}, {"ceil_mode": 1}]
    )
    def test_exact_strides(self, layout, window):
        case = Case("MaxPool", self.x, kernel_shape=[3, 2], strides=[3, 4], **window)
        (op,) = windowed(legalized(case, legalizing.exact_strides, layout))
        window, sizes = op.attributes["window"], op["x"].shape[2 - (layout == "nhwc") :]
        assert window == p.Window((3, 2), (3, 4), (1, 1), window.pads)
        for n in range(2):
            assert (sizes[n] + sum(window.pads[n::2]) - window.span(n)) % window.strides[n] == 0

    def test_split_groups(self, layout):
        case = Case("ConvInteger", self.x, self.w, i8(3), codes(9), group=3)
        ops = windowed(legalized(case, legalizing.split_groups, layout))
        assert [op.attributes["group"] for op in ops] == [1] * 3

    def test_one_d_as_two_d(self, layout):
        case = Case("ConvInteger", self.x[..., 0], self.w[..., 0], group=3, pads=[2, 1])
        (op,) = windowed(legalized(case, legalizing.one_d_as_two_d, layout))
        assert op.attributes["window"].kernel == (1, 3)


def counting(trips, condition):
    return parse(f"""g (float[2] x, int64 n) => (float[2] y, float[?, 2] rows) {{
        trips = {trips}
        yes = Constant<value = bool {{1}}>()
        y, rows = Loop(trips, yes, x) <body = b (int64 i, bool c, float[2] s)
            => (bool going, float[2] t, float[2] row) {{
            two = Constant<value = int64 {{2}}>()
            going = {condition}
            first = Less(i, two)
            t = If(first) <then_branch = a () => (float[2] u) {{ u = Add(s, x) }},
                else_branch = e () => (float[2] v) {{ v = Mul(s, x) }}>
            row = Neg(t)
        }}>
    }}""")


FIVE = "Constant<value = int64 {5}>()"


@pytest.mark.parametrize(("condition", "trips"), [("Identity(c)", 5), ("Less(i, two)", 3)])
def test_unroll_loops(condition, trips):
    graph, inputs = quantir.from_onnx(counting(FIVE, condition)), {"x": normal(2), "n": i64(1)}
    unrolled = legalizing.unroll_loops(graph)
    assert not any(op.subgraphs() for op in unrolled.ops)
    assert unrolled.outputs[1].shape == (trips, 2)
    assert_identical(results(unrolled, inputs), results(graph, inputs))


@pytest.mark.parametrize("export", [quantir.export_tflite, quantir.export_tosa])
@pytest.mark.parametrize(
    ("trips", "condition", "reason"),
    [
        ("Identity(n)", "Identity(c)", "trip count is computed at run time"),
        (FIVE, "Less(i, n)", "condition is computed at run time"),
        (FIVE.replace("5", "999999999"), "Identity(c)", "over 100,000 operations"),
    ],
)
def test_a_loop_that_cannot_be_unrolled_is_refused(export, trips, condition, reason):
    with pytest.raises(quantir.UnsupportedError, match=rf"\(Loop.*{reason}"):
        export(counting(trips, condition))


def test_narrow_indices():
    model = parse("""g (float[3, 4] x, int64[2] ids) => (float[2, 4] y, int64[3, 1] z) {
        one = Constant<value = int64 {1}>()
        before = Sub(ids, one)
        y = Gather(x, before)
        best = ArgMax<axis = 1>(x)
        z = Add(best, one)
    }""")
    graph, inputs = quantir.from_onnx(model), {"x": normal(3, 4), "ids": i64([0, 2])}
    narrow = legalizing.narrow_indices(graph)
    assert [op.primitive for op in narrow.ops if op.output.dtype == i64] == [p.ARG_EXTREME]
    expected = narrowed(quantir.load(graph).run(inputs))
    assert_identical(results(narrow, narrowed(inputs)), expected.values())


@pytest.mark.parametrize("case", [Case("Mul", i64([3]), i64([2])), Case("Pow", i64([3]), i64([2]))])
def test_what_may_not_fit_int32_is_not_narrowed(case):
    with pytest.raises(quantir.UnsupportedError, match=r"node 'node'.*may not fit"):
        legalizing.narrow_indices(quantir.from_onnx(case.model))


@pytest.mark.parametrize("total", ["CumSum(mask, one)", "ReduceSum(mask, axes)"])
@pytest.mark.parametrize(
    "bound", ["Clip(before, zero)", "Clip(before, zero, one)", "Min(before, one)"]
)
def test_a_sum_is_clamped_rightly_even_if_it_passes_32_bits(total, bound):
    model = parse(f"""g (int64[40, 6] mask) => (int32[40, N] y) {{
        zero = Constant<value = int64 {{0}}>()
        one = Constant<value = int64 {{1}}>()
        axes = Constant<value = int64[1] {{1}}>()
        total = {total}
        before = Sub(total, one)
        position = {bound}
        y = Cast<to = 6>(position)
    }}""")
    rng = np.random.default_rng(0)
    inputs = {"mask": rng.integers(-(2**31), 2**31, (40, 6)) >> rng.choice([0, 1, 2, 30], (40, 1))}
    graph = quantir.from_onnx(model)
    narrow = legalizing.narrow_indices(graph)
    assert not [op for op in narrow.ops if op.output.dtype == i64]
    assert_identical(results(narrow, narrowed(inputs)), results(graph, inputs))


@pytest.mark.parametrize("kernel", [(1, 2, 2), (2, 1, 1), (3, 2, 3)])
def test_a_max_pool_of_three_axes_is_made_of_flat_ones(kernel):
    window = {"kernel_shape": kernel, "strides": kernel, "pads": [n // 3 for n in kernel] * 2}
    case = Case("MaxPool", codes(2, 3, 5, 6, 7), ceil_mode=1, **window)
    graph = legalized(case, legalizing.three_d_as_two_d, "nhwc")
    assert {op.attributes["window"].rank for op in windowed(graph)} == {2}
    (ours,) = run_micro(quantir.export_tflite(case.model), case.inputs)
    assert_identical([ours], results(graph, case.inputs))
    assert "tosa.max_pool2d" in quantir.export_tosa(case.model)


def test_indices_along_an_open_axis_are_narrowed():
    b = quantir.ir.Builder()
    x, at = b.input("x", np.float32, ["n"]), b.input("at", np.int64, [2])
    narrow = legalizing.narrow_indices(b.finish({"y": b.gather(x, at, 0)}))
    assert_identical(
        results(narrow, {"x": np.float32([5, 6]), "at": np.int32([1, -2])}), [np.float32([6, 5])]
    )
