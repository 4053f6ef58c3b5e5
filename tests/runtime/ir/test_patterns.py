"""Matching and rewriting, through `quantir.ir`."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

import quantir
from quantir import ir
from quantir.ir import primitives as p
from quantir.runtime.engine import Engine
from tests.support import digits, fuzz_corpus
from tests.support.models import Case, assert_identical, make_model
from tests.support.quantized import Sampler

X = np.float32([[1, -2], [3, 4]])
AFFINE = p.ADD(p.MATMUL("x", ir.constant("w")).named("product"), "bias")


def affine(*, swapped=False, stored=True, leaks=False):
    b = ir.Builder()
    x = b.input("x", np.float32, [2, 2])
    product, bias = b.matmul(x, b.constant(X) if stored else x), b.constant(X[0])
    y = b.add(bias, product) if swapped else b.add(product, bias)
    return b.finish({"y": y, "other": b.mul(product if leaks else x, 2)})


def why_not(pattern, graph):
    return pattern.explain(graph.ops[1], ir.Uses(graph))


@pytest.mark.parametrize("swapped", [False, True])
def test_commutative_operands_match_in_either_order(swapped):
    graph = affine(swapped=swapped)
    (match,) = ir.match(graph, AFFINE)
    assert match.ops == graph.ops[:2] == (match.op("product"), match.root)
    assert (match["x"], match["w"].shape, match["bias"].shape) == (graph.inputs[0], (2, 2), (2,))
    assert why_not(AFFINE, graph) == ""


def test_other_operands_match_only_in_their_places():
    b = ir.Builder()
    graph = b.finish({"y": b.sub(1, b.input("x", np.float32, [2]))})
    assert ir.match(graph, p.SUB(1, "x"))
    assert ir.match(graph, p.SUB(b="x", a=ir.scalar()))
    assert not ir.match(graph, p.SUB("x", 1) | p.SUB(1.0000001, "x") | p.SUB("x", "x"))


@pytest.mark.parametrize(
    ("pattern", "options", "reason"),
    [
        (AFFINE, {"leaks": True}, "the result of matmul is also used elsewhere"),
        (AFFINE, {"stored": False}, "an input is not a constant"),
        (AFFINE.where(lambda match: match["bias"].rank == 2, "a flat bias"), {}, "a flat bias"),
        (p.ADD(p.CONV(), "bias"), {}, "the result of matmul is not the result of conv"),
        (p.MUL(), {}, "the result of add is not the result of mul"),
        (p.ADD("a", "a"), {}, "'a' stands for two values"),
    ],
)
def test_a_failed_match_says_why(pattern, options, reason):
    graph = affine(**options)
    assert pattern.match(graph.ops[1], ir.Uses(graph)) is None
    assert why_not(pattern, graph) == reason


def test_a_shared_pattern_lets_others_read_its_values():
    assert len(ir.match(affine(leaks=True), AFFINE.shared())) == 1


def test_keywords_are_operands_or_attributes():
    graph = quantir.from_onnx(digits.MODEL)
    assert len(ir.match(graph, p.CONV_INTEGER(w=ir.constant(), bias="bias", group=1))) == 2
    assert not ir.match(graph, p.CONV_INTEGER(group=7))
    with pytest.raises(quantir.InputError, match="'groups' is no operand or attribute"):
        p.CONV_INTEGER(groups=1)


@ir.rule(p.MAX("x", 0))
def relu_as_where(b, match):
    return b.where(b.less(match["x"], 0), b.like(0, match["x"]), match["x"])


def test_a_rewritten_graph_keeps_its_names_and_leaves_the_old_one_alone():
    graph, inputs = quantir.from_onnx(digits.FLOAT_MODEL), digits.samples(4)
    before = pickle.dumps(graph)
    rewritten = ir.rewrite(graph, relu_as_where)
    assert ir.match(graph, p.MAX())
    assert not ir.match(rewritten, p.MAX())
    assert {op.origin for op in rewritten.ops} == {op.origin for op in graph.ops}
    expected, actual = (
        quantir.load(each, kernels="numpy").dump(inputs) for each in (graph, rewritten)
    )
    assert list(actual) == list(expected)
    assert_identical(actual.values(), expected.values())
    assert quantir.check(rewritten).ok
    assert "Where" in {node.op_type for node in quantir.export(rewritten).graph.node}
    assert pickle.dumps(graph) == before


def test_loading_a_graph_names_none_of_its_values():
    b = ir.Builder()
    x = b.input("x", np.float32, [2])
    first, second = b.add(x, 1), b.add(1, x)
    second.name = "second"
    graph = b.finish({"y": b.sub(first, second)})
    assert len(quantir.load(graph).graph.ops) == 2
    assert first.name == ""


def test_a_rule_sees_what_earlier_ones_made_and_who_still_reads_it():
    b = ir.Builder()
    y = x = b.input("x", np.float32, [2])
    for factor in (2, 3, 5, 7):
        y = b.mul(y, factor)

    @ir.rule(p.MUL(p.MUL("x", ir.scalar("first")), ir.scalar("second")))
    def merge(b, match):
        return b.mul(match["x"], b.mul(match["first"], match["second"]))

    (op,) = ir.rewrite(b.finish({"y": y}), merge).ops
    assert (op["a"], op["b"].scalar()) == (x, 210)


def test_nested_graphs_are_matched_and_rewritten():
    b = ir.Builder()
    x, inner = b.input("x", np.float32, [2, 2]), b.nested()
    branch, reads = inner.close([inner.clamp(x, 0)])
    flag = b.input("flag", bool, [])
    graph = b.finish(
        {"y": b.emit(p.IF, flag, *reads, *reads, then_branch=branch, else_branch=branch)}
    )
    rewritten = ir.rewrite(graph, relu_as_where)
    assert [len(ir.match(each, p.WHERE())) for each in (graph, rewritten)] == [0, 2]
    assert quantir.load(rewritten).run({"x": X, "flag": True})["y"].tolist() == [[1, 0], [3, 4]]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda b, m: b.cast(m["x"], np.dtype(np.int8)), r"int8\[2, 2\] cannot replace float32"),
        (lambda b, m: m["bias"], r"float32\[2\] cannot replace float32\[2, 2\]"),
        (lambda b, m: b.mul(m.root.output, 2), "used before it is defined"),
    ],
)
def test_a_wrong_replacement_is_refused(action, message):
    with pytest.raises(quantir.ModelError, match=message):
        ir.rewrite(affine(), ir.Rule(AFFINE, action))


def changed(graph, change):
    def visit(op):
        nested = {key: changed(each, change) for key, each in op.subgraphs().items()}
        return change(replace(op, attributes={**op.attributes, **nested}))

    return replace(graph, ops=tuple(map(visit, graph.ops)))


def spelled_out_layer():
    b, s = ir.Builder(), Sampler(0)
    x = b.input("x", np.float32, [2, "length", 8])
    centered = b.sub(x, b.reduce(x, p.Reduction.MEAN, [-1], keepdims=True))
    variance = b.reduce(b.mul(centered, centered), p.Reduction.MEAN, [-1], keepdims=True)
    y = b.mul(centered, b.div(1, b.emit(p.SQRT, b.add(variance, 1e-5))))
    q, k = (b.add(b.matmul(y, b.constant(s.reals((8, 8)))), b.constant(s.reals(8))) for _ in "qk")
    scores = b.mul(b.matmul(q, b.transpose(k, (0, 2, 1))), 0.3)
    scores = b.add(scores, b.input("mask", np.float32, [2, 1, "length"]))
    mixed = b.matmul(b.emit(p.SOFTMAX, scores, axis=-1, log=False), y)
    first, second = (b.matmul(mixed, b.constant(s.reals((8, 8)))) for _ in range(2))
    return b.finish({"y": b.clamp(b.add(first, b.mul(second, 2)), 0, 6)})


def written_graphs():
    yield spelled_out_layer()
    for model, _ in fuzz_corpus.networks() + fuzz_corpus.contrib_operators():
        yield quantir.importer.pipeline.import_as_written(model)


def plan(graph):
    steps = Engine("native").compile(quantir.from_onnx(graph)).all_steps
    return [(step.kernel, sorted(op.primitive.name for op in step.ops)) for step in steps]


@pytest.mark.parametrize("share", [0.3, 0.6, 1])
def test_swapping_commutative_operands_never_changes_the_kernels(share, rng):
    def swapped(op):
        swaps = ir.Trait.COMMUTATIVE in op.primitive.traits and rng.random() < share
        return replace(op, inputs=op.inputs[::-1]) if swaps else op

    assert {"native attention", "native normalize"} <= dict(plan(spelled_out_layer())).keys()
    for graph in written_graphs():
        assert plan(changed(graph, swapped)) == plan(graph)


@pytest.mark.parametrize("origin", [lambda op: op.origin and replace(op.origin), lambda op: None])
def test_origins_decide_no_arithmetic(origin):
    for graph in written_graphs():
        relabelled = changed(graph, lambda op: replace(op, origin=origin(op)))
        assert plan(relabelled) == plan(graph)


def test_only_the_edges_of_an_operator_join_a_qdq_group():
    s = Sampler(0)
    codes, pair = s.codes(np.uint8, (2, 3, 64)), s.parameters(np.uint8)
    fixed = Case("com.microsoft.QLinearReduceMean", codes, *pair, *pair, axes=[1], keepdims=0).model
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "s", "z"], ["real"]),
        helper.make_node("ReduceMean", ["real", "axes"], ["mean"]),
        helper.make_node("QuantizeLinear", ["mean", "s", "z"], ["y"]),
    ]
    group = make_model(nodes, {"x": codes}, ["y"], {"s": pair[0], "z": pair[1], "axes": [1]})
    fused = [bool(ir.match(quantir.from_onnx(each), p.QUANTIZED_MEAN())) for each in (fixed, group)]
    assert fused == [False, True]


def test_codes_know_their_parameters_behind_moves_and_as_weights():
    graph = quantir.from_onnx(digits.MODEL)
    uses = ir.Uses(graph)
    matches = ir.match(graph, p.REQUANTIZE(ir.operation(ir.Trait.PRODUCT, "x", "x_zero", "w")))
    assert len(matches) == 3
    for match in matches:
        x, w = (ir.quantized(match[name], uses) for name in "xw")
        assert x.scale.scalar() == match.root["x_scale"].scalar()
        assert x.zero_point.scalar() == match["x_zero"].scalar()
        assert w.scale.constant.ravel().tolist() == match.root["w_scale"].constant.ravel().tolist()
        assert w.axis in (None, -4 if w.codes.rank == 4 else -1)
    assert ir.quantized(graph.inputs[0], uses) is None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda graph: ir.match(graph, p.QUANTIZE), "a pattern"),
        (lambda graph: ir.match(digits.MODEL, p.QUANTIZE()), "a graph"),
        (lambda graph: ir.rewrite(graph, [ir.Rule(p.QUANTIZE(), print)]), "of its own"),
        (lambda graph: ir.rewrite(graph, ir.Rule(p.QUANTIZE(), lambda b, m: 3)), "values or None"),
    ],
)
def test_a_beginners_mistake_is_named(mistake, message):
    with pytest.raises(quantir.InputError, match=message):
        mistake(quantir.from_onnx(digits.MODEL))
