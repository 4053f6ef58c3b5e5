"""What `to_relax` promises beyond single results: types, control flow, checks and refusals."""

import numpy as np
import onnx
import pytest

import quantir
from quantir import ir
from quantir.cli.main import main
from quantir.ir import primitives as p
from tests.support import digits
from tests.support.models import Case
from tests.support.relax import SWEEP, assert_like_quantir, compiled, tvm
from tests.support.standard import normal

f32, i64 = np.float32, np.int64


def calls(module, operator):
    found = []
    tvm.relax.analysis.post_order_visit(module["main"], found.append)
    return [x for x in found if getattr(getattr(x, "op", None), "name", "") == operator]


def test_integer_layers_stay_integer():
    module = quantir.to_relax(digits.MODEL)
    products = calls(module, "relax.nn.conv2d") + calls(module, "relax.matmul")
    assert len(products) > 1
    assert {(str(x.args[0].ty.dtype), str(x.ty.dtype)) for x in products} == {("int16", "int32")}
    assert main(["coverage", digits.MODEL, "--target", "relax"]) == 0
    assert main(["coverage", digits.MODEL, "--target", "relax", "--rounding", "single"]) == 0


@pytest.mark.parametrize("fused", [True, pytest.param(False, marks=SWEEP)])
def test_four_bit_weights_stay_packed(fused, rng):
    packed, scales = rng.integers(0, 256, (64, 4, 16), np.uint8), normal(64 * 4)
    layout = {"K": 128, "N": 64, "bits": 4, "block_size": 32}
    case = Case("com.microsoft.MatMulNBits", normal(3, 128), packed, scales, **layout)
    module = quantir.to_relax(case.model)
    folded = tvm.relax.transform.FoldConstant()(tvm.relax.transform.LegalizeOps()(module))
    found = []
    tvm.relax.analysis.post_order_visit(folded["main"], found.append)
    stored = [x.value for x in found if isinstance(x, tvm.ir.GenericConst)]
    assert max(x.numpy().nbytes for x in stored if hasattr(x, "numpy")) == packed.nbytes
    assert_like_quantir(case.model, case.inputs, fused=fused, atol=1e-4)  # the order of a sum


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("RandomUniformLike", normal(2)), "no Relax is written for random"),
        (Case("CumSum", normal(3, 2), i64(0), fed=(0, 1)), "known only at run time"),
        (Case("ScatterND", normal(3), i64([[0]]), normal(1), reduction="max"), "lose NaN"),
        (Case("MaxPool", normal(*[2] * 6), kernel_shape=[2] * 4), "more than three axes"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_refusal_names_the_node_and_coverage_foretells_it(case, reason):
    with pytest.raises(quantir.UnsupportedError, match=f"as Relax:\n  node 'node'.*{reason}"):
        quantir.to_relax(case.model)
    (refused,) = quantir.check(case.model, target="relax").placement.host
    assert refused.node == "node"
    assert reason in refused.reasons[0]


def test_an_edge_that_tvm_cannot_hold_is_refused_by_name():
    case = Case("Cast", normal(2), to=onnx.TensorProto.INT4)
    with pytest.raises(quantir.UnsupportedError, match=r"int4.*cannot be handed"):
        quantir.to_relax(case.model)


@pytest.mark.parametrize("fused", [False, True])
def test_a_run_fails_where_quantirs_would(fused):
    b = ir.Builder(ir.Origin("Gather", name="lookup"))
    x, at, by = (b.input(name, i64, [size]) for name, size in zip("xab", "nmm", strict=True))
    graph = b.finish({"y": b.emit(p.DIV, b.gather(x, at, 0), by)})
    run = compiled(quantir.to_relax(graph), fused)
    assert run(i64([7, 9]), i64([-1, 0]), i64([2, -1]))[0].tolist() == [4, -7]
    assert run(i64([7, 9]), i64([]), i64([]))[0].tolist() == []
    for at, by, message in [
        ([2], [1], "lookup.*out_of_range"),
        ([-3], [1], "lookup.*out_of_range"),
        ([0], [0], "division_by_zero"),
        ([0, 0], [1], "match_cast"),
    ]:
        with pytest.raises(Exception, match=message):
            run(i64([7, 9]), i64(at), i64(by))


CONTROL_FLOW = """
<ir_version: 10, opset_import: ["" : 21]>
main (float[n] x, int64 trips, float bound) => (float[n] y, float[?, n] rows) {
    going = Constant<value = bool {1}>()
    y, rows = Loop(trips, going, x) <body = step (int64 i, bool on, float[n] state)
            => (bool more, float[n] next, float[n] row) {
        two = Constant<value = int64 {2}>()
        rest = Mod(i, two)
        odd = Cast<to = 9>(rest)
        next = If(odd) <
            then_branch = a () => (float[n] plus) { plus = Add(state, x) },
            else_branch = b () => (float[n] larger) { larger = Abs(state) }>
        largest = ReduceMax<keepdims = 0>(next)
        more = Less(largest, bound)
        row = Neg(next)
    }>
}
"""


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=SWEEP)])
def test_a_loop_with_a_branch_ends_by_its_count_or_by_its_data(fused):
    feeds = [
        {"x": f32(x), "trips": np.array(trips), "bound": np.array(bound, f32)}
        for x, trips, bound in [
            ([1, -2], 5, 99),
            ([3], 1, 99),
            ([1, 2, 3], 2**63 - 1, 20),
            ([1], 5000, 1e9),
        ]
    ]
    model = onnx.parser.parse_model(CONTROL_FLOW)
    run = assert_like_quantir(model, *feeds, fused=fused)
    y, rows = run(f32([1, 2]), np.array(0), np.array(9, f32))
    assert (y.tolist(), len(rows)) == ([1, 2], 0)
