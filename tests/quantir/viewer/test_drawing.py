import numpy as np
import pytest

import quantir
from quantir import ir
from quantir.runtime import primitives as p
from quantir.viewer.drawing import LONGEST_EDGE, draw
from tests.support import digits


def edge_labels(sheet):
    return [result["lines"] for node in sheet["nodes"] for result in node["results"]]


def test_nodes_are_coloured_by_their_arithmetic():
    b = ir.Builder()
    x = b.input("x", np.float32, ["n", 4])
    codes = b.quantize(b.emit(p.EXP, x), b.constant(0.5, np.float32), b.constant(0, np.uint8))
    (sheet,) = draw(b.finish({"y": b.reshape(codes, b.shape(x))}))["graphs"]
    assert [(node["lines"][0], node["kind"]) for node in sheet["nodes"]] == [
        ("input 0", "terminal"),
        ("exp", "float"),
        ("quantize", "conversion"),
        ("shape", "index"),
        ("reshape", "integer"),
        ("output y", "terminal"),
    ]
    assert [edge["reader"] for edge in sheet["edges"]] == [1, 2, 3, 4, 4, 5]


def test_edges_carry_types_and_scales_and_weights_their_ranges():
    drawing = draw(quantir.from_onnx(digits.MODEL))
    pixels = ["%pixels_quantized uint8[batch, 1, 8, 8]", "scale 0.003921569  zero 0"]
    assert pixels in edge_labels(drawing["graphs"][0])
    tensors = {tensor["label"]: tensor for tensor in drawing["tensors"]}
    scales = sorted(tensors["$weight3_scale"]["elements"].split(", "), key=float)
    weights = next(t for t in tensors.values() if t["type"] == "int8[256, 10]")
    assert len(scales) == 10
    assert (weights["scale"], weights["layout"]) == (f"{scales[0]} … {scales[-1]}", "axis -1")


def test_a_computed_scale_is_shown_by_its_label():
    b = ir.Builder()
    results = b.emit_many(p.DYNAMIC_QUANTIZE, b.input("x", np.float32, [4]))
    (sheet,) = draw(b.finish(dict(zip("qsz", results, strict=True))))["graphs"]
    assert ["%q uint8[4]", "scale %s  zero %z"] in edge_labels(sheet)


def test_a_nested_graph_has_its_own_sheet_and_tells_the_outer_one_its_scales():
    graph = ir.partition(quantir.from_onnx(digits.MODEL), lambda op: True)
    outer, inner = draw(graph)["graphs"]
    region = outer["nodes"][inner["holder"][1]]
    assert (inner["holder"][0], region["kind"], region["nested"]) == (0, "nested", [1])
    assert inner["operations"] == len(graph.ops[0].attributes["body"].ops)

    graph = ir.partition(quantir.from_onnx(digits.MODEL), p.REQUANTIZE() | p.DEQUANTIZE())
    sums = ["%sums1_quantized uint8[batch, 8, 8, 8]", "scale 0.013878822  zero 0"]
    assert sums in edge_labels(draw(graph)["graphs"][0])


@pytest.mark.parametrize("shape", [None, [2, 3]])
def test_codes_are_drawn_whether_or_not_their_rank_is_known(shape):
    b = ir.Builder()
    codes, scale = b.input("x", np.uint8, shape), b.constant([0.5, 1, 2], np.float32)
    real = b.emit(p.DEQUANTIZE, codes, scale, b.constant([1, 1, 1], np.uint8), blocks=((1, 1),))
    label = edge_labels(draw(b.finish({"y": real}))["graphs"][0])[0]
    assert label[1:] == ["scale 0.5 … 2.0  zero 1", "along axis 1"]


def test_long_edges_are_cut_so_that_a_drawing_grows_with_the_graph():
    b = ir.Builder()
    values = [b.input("x", np.float32, [2])]
    for _ in range(150):
        values.append(b.emit(p.EXP, values[-1]))
    total = values.pop()
    for value in reversed(values):
        total = b.add(total, value)
    drawing = draw(b.finish({"y": total}))
    (sheet,) = drawing["graphs"]
    assert len(sheet["edges"]) == 150 + 2 * 150 + 1
    assert max(len(edge["points"]) for edge in sheet["edges"]) <= 2 * LONGEST_EDGE + 1
    connectors = [node for node in sheet["nodes"] if node["kind"] == "connector"]
    assert len(connectors) == 150 - LONGEST_EDGE // 2
    assert connectors[-1]["lines"] == ["↑ %x"]
    assert drawing["tensors"][connectors[-1]["tensor"]]["names"] == ["x"]
