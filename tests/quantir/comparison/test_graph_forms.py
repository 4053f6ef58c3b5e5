"""The verdict on an IR graph is about that graph, whatever passes and back ends did to it."""

import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import quantir
from quantir import ir
from quantir.ir import primitives as p
from tests.support import digits
from tests.support.chips import only_codes, onnxruntime_dump, quantir_dump
from tests.support.models import MICROSOFT, make_model
from tests.support.networks import Network, mismatches

FORMS = ["qoperator", "qdq", "float"]
f32, u8 = np.float32, np.uint8


def changed(graph, name, change):
    """The graph in which `change` follows the operation that makes a tensor."""

    @ir.rule(ir.operation())
    def spoil(b, match):
        op = match.root
        if op.output is not graph.tensors[name]:
            return None
        return change(b, b.emit(op.primitive, *op.inputs, **op.attributes))

    return ir.rewrite(graph, spoil)


def one_more(b, y):
    return b.add(y, 1)


def back_end(wrong=None, **options):
    """Runs each region with quantir, but gets one element of the tensor `wrong` wrong."""

    def compile(region):
        model = quantir.load(region, **options)

        def run(*arrays):
            results = model.run({v.name: x for v, x in zip(region.inputs, arrays, strict=True)})
            if wrong in results:
                results[wrong].flat[results[wrong].argmin()] += 1
            return list(results.values())

        return run

    return compile


def is_convolution(op):
    return op.origin.op_type.endswith("Conv")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", FORMS)
def test_a_right_graph_raises_no_alarm(form, seed):
    network = Network(form, seed)
    source = network.model, network.inputs
    dumps = [None, onnxruntime_dump(*source), quantir_dump(*source)]
    for fuse in (True, False):
        graph = quantir.from_onnx(network.model, fuse_qdq=fuse)
        parted = [ir.partition(graph, is_convolution, how) for how in (None, back_end())]
        for each in (graph, *parted):
            for dump in dumps:
                result = quantir.compare(each, network.inputs, against=dump)
                assert result.ok, str(result)
        result = quantir.compare(ir.decompose(graph), network.inputs)
        assert result.counts["unchecked"] == 0
        assert {node.name for node in result.nodes} >= set(network.layers)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", FORMS)
def test_a_pass_that_changes_a_result_is_a_mismatch_there(form, seed):
    network = Network(form, seed)
    graph, layer = quantir.from_onnx(network.model), network.rng.choice(network.layers)
    wrong = changed(graph, layer, one_more)
    for each in (wrong, ir.partition(wrong, lambda op: True, back_end())):
        assert mismatches(quantir.compare(each, network.inputs)) == [layer]
    own, original = (quantir_dump(each, network.inputs) for each in (wrong, network.model))
    assert quantir.compare(wrong, network.inputs, against=own).ok
    assert mismatches(quantir.compare(wrong, network.inputs, against=original)) == [layer]
    assert mismatches(quantir.compare(graph, network.inputs, against=own)) == [layer]


def test_a_pass_that_changes_a_bias_is_not_taken_for_fusion():
    @ir.rule(p.CONV_INTEGER())
    def biased(b, match):
        *operands, bias = match.root.inputs
        return b.emit(p.CONV_INTEGER, *operands, b.add(bias, 50), **match.root.attributes)

    network = Network("qdq", 0)
    graph = quantir.from_onnx(ir.rewrite(quantir.from_onnx(network.model), biased))
    assert len(mismatches(quantir.compare(graph, network.inputs))) == 4


@pytest.mark.parametrize("claims", [is_convolution, lambda op: True], ids=["some", "all"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", FORMS)
def test_one_wrong_code_from_a_region_is_a_mismatch_there(form, seed, claims):
    network = Network(form, seed)
    graph = quantir.from_onnx(network.model)
    *_, last = (op for op in ir.partition(graph, claims).ops if op.primitive is p.REGION)
    tensor = last.output.name
    wrong = ir.partition(graph, claims, back_end(tensor))
    result = quantir.compare(wrong, network.inputs)
    assert mismatches(result) == [tensor]
    assert f"the function that runs {last.origin.name} departs" in result.first_mismatch.note
    right, own = (quantir_dump(each, network.inputs) for each in (graph, wrong))
    assert mismatches(quantir.compare(wrong, network.inputs, against=right)) == [tensor]
    assert quantir.compare(wrong, network.inputs, against=own).ok


@pytest.mark.parametrize("form", ["qoperator", "qdq"])
def test_a_regions_result_that_has_no_name_is_blamed_on_its_node(form):
    network = Network(form, 0)
    graph = ir.partition(quantir.from_onnx(network.model), p.CONV_INTEGER(), back_end("region0:1"))
    (name,) = mismatches(result := quantir.compare(graph, network.inputs))
    assert "Conv" in name
    assert result.first_mismatch.difference.tensor == f"{name}:accumulator"


@pytest.mark.parametrize("form", FORMS)
def test_a_graph_without_names_is_judged_by_its_outputs(form):
    network = Network(form, 1)
    graph = quantir.from_onnx(network.model)
    wrong = changed(graph, network.layers[1], lambda b, y: b.div(y, 2))
    assert not mismatches(quantir.compare(replace(graph, tensors={}), network.inputs))
    result = quantir.compare(replace(wrong, tensors={}), network.inputs)
    assert [node.name for node in result.nodes] == mismatches(result) == [*graph.output_names]
    assert "the cause may lie earlier" in result.first_mismatch.note


def test_a_pass_is_checked_where_onnxruntime_cannot_run_the_node():
    nodes = [helper.make_node("MulInteger", ["x", "", "x"], ["y"], domain=MICROSOFT)]
    inputs = {"x": u8([3, 200])}
    graph = quantir.from_onnx(make_model(nodes, inputs, ["y"]))
    assert quantir.compare(graph, inputs).counts["unchecked"] == 1
    assert mismatches(quantir.compare(changed(graph, "y", one_more), inputs)) == ["y"]


def test_an_output_that_the_model_lacks_is_not_passed_over():
    graph = replace(quantir.from_onnx(digits.MODEL), output_names=("scores",))
    last = quantir.compare(graph, digits.samples()).nodes[-1]
    assert (last.name, last.status) == ("scores", "unchecked")
    scores = quantir.load(graph).run(digits.samples())["scores"]
    assert quantir.compare(graph, digits.samples(), against={"scores": scores}).ok
    assert quantir.compare(graph, digits.samples(), against={"scores": -scores}).first_mismatch


def test_a_graph_of_no_model_goes_through_its_export():
    b = ir.Builder()
    graph = b.finish({"y": b.clamp(b.mul(b.input("x", f32, [4]), 2), 0)})
    inputs = {"x": f32([-1, 0, 1, 2])}
    result = quantir.compare(graph, inputs)
    assert result.ok
    assert "onnxruntime ran its export" in result.notes[0]
    wrong = ir.partition(graph, p.MUL(), lambda region: lambda x: x * 3)
    assert quantir.compare(wrong, inputs).first_mismatch
    assert quantir.compare(graph, inputs, against={"y": f32([0, 0, 2, 4])}).ok
    assert quantir.compare(graph, inputs, against={"y": f32([0, 0, 2, 5])}).first_mismatch


def test_a_graph_outlives_its_file_and_shares_its_weights(tmp_path, rng):
    stored = {"w": rng.normal(size=(300, 300)).astype(f32), "s": f32(0.5)}
    stored["v"] = rng.integers(-8, 8, (300, 3)).astype(ml_dtypes.int4)
    steps = [("MatMul", "xw", "a"), ("DequantizeLinear", "vs", "b"), ("MatMul", "ab", "y")]
    nodes = [helper.make_node(op_type, list(reads), [made]) for op_type, reads, made in steps]
    inputs = {"x": rng.normal(size=(2, 300)).astype(f32)}
    onnx.save(make_model(nodes, inputs, ["y"], stored), tmp_path / "m.onnx")
    pickled = pickle.dumps(quantir.from_onnx(tmp_path / "m.onnx"))
    (tmp_path / "m.onnx").unlink()
    assert len(pickled) < 1.1 * stored["w"].nbytes
    graph = pickle.loads(pickled)
    assert quantir.compare(graph, inputs).ok
    assert mismatches(quantir.compare(changed(graph, "a", one_more), inputs)) == ["a"]


def test_a_dump_of_codes_alone_passes_a_fused_graph():
    network = Network("qdq", 1)
    dump = only_codes(onnxruntime_dump(network.model, network.inputs))
    result = quantir.compare(quantir.from_onnx(network.model), network.inputs, against=dump)
    assert result.ok
    assert result.counts["close"]
