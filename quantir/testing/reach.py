"""How far a case gets: into integer arithmetic, through `lower`, and into each writer."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from quantir import check, lower
from quantir.coverage.target import BUILT_IN, Target
from quantir.importer.pipeline import import_as_written
from quantir.op_converters.registry import MICROSOFT
from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.dtypes import FLOAT32, INT8, Array
from quantir.runtime.ir.graph import Graph
from quantir.testing.cases import Case, converted, has_codes

_SCALE = np.array(2**-5, FLOAT32)


def reach(case: Case, results: Sequence[Array]) -> dict[str, Any]:
    """An operator that has no codes of its own is measured in a QDQ group, if it takes one."""
    graph = None
    if not has_codes([*case.operands.values(), *results]):
        with suppress(QuantirError):
            graph = import_as_written(_as_qdq_group(case, results))
    return measure(graph or import_as_written(case.model))


def measure(graph: Graph) -> dict[str, Any]:
    kinds = {node.arithmetic for node in check(graph).nodes}
    some = "partly" if kinds & {"integer", "mixed"} else "no"
    return {
        "integers": "yes" if kinds <= {"integer", "movement"} else some,
        "lowers": "no" if lower(graph).floats else "yes",
        "writers": {name: _written(graph, name) for name in BUILT_IN},
    }


def _written(graph: Graph, target: str) -> str:
    try:
        _, verdict = Target.load(target).judge(graph)
    except QuantirError:
        return "no"
    return "no" if verdict.refused else "floats" if verdict.in_floats else "yes"


def _as_qdq_group(case: Case, results: Sequence[Array]) -> ModelProto:
    """With int8 activations and weights. Stored vectors, such as a bias, stay as they are."""
    operands, fed, before = {"scale:": _SCALE, "zero:": np.array(0, INT8)}, list(case.fed), []
    parameters = list(operands)
    for name, x in case.operands.items():
        if x.dtype == FLOAT32 and (name in case.fed or x.ndim > 1):
            operands[codes := f"codes:{name}"] = converted(np.nan_to_num(x), INT8)
            fed += [codes] * (name in case.fed)
            inputs = [codes, *parameters]
            before.append(helper.make_node("DequantizeLinear", inputs, [name], domain=MICROSOFT))
        else:
            operands[name] = x
    model = replace(case, operands=operands, fed=fed).model
    model.graph.node.extend(before)
    for output, result in zip(model.graph.output, results, strict=True):
        if result.dtype == FLOAT32:
            inputs, output.name = [output.name, *parameters], f"codes:{output.name}"
            node = helper.make_node("QuantizeLinear", inputs, [output.name], domain=MICROSOFT)
            model.graph.node.append(node)
    return model
