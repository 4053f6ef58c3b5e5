"""Lists seeds: single cases, which `quantir.testing.verify` varies by their operators' schemas."""

import re
from dataclasses import dataclass, field

import numpy as np
import pytest
from onnx import NodeProto, helper, numpy_helper

from quantir.importer.pipeline import import_as_written
from quantir.op_converters.formulas import mark_formula
from quantir.runtime.ir.graph import Graph
from quantir.scaffolding.schemas import all_schemas, qualified_name
from quantir.testing import verify
from quantir.testing.cases import Case
from tests.support.coverage_oracles import OUTSIDE
from tests.support.coverage_rows import group_of
from tests.support.fuzz_corpus import contrib_operators

_OPTIONS = ("fed", "types", "rtol")


@dataclass
class Seed:
    node: NodeProto
    opset: int
    operands: dict
    oracles: dict
    options: dict = field(default_factory=dict)
    refuses: str | None = None
    """A pattern of the reasons for which a variation may be refused."""

    @property
    def param(self):
        name = qualified_name(self.node.domain, self.node.op_type)
        marks = pytest.mark.covers(name, oracle="numpy")  # each case names its own oracle
        return pytest.param(self, id=f"{name}-{self.opset}", marks=marks)

    @property
    def fed(self):
        return self.options.get("fed", list(self.operands)[:1])

    def check(self, record_property):
        cases = verify(self.node, self.operands, self.oracles, opset=self.opset, **self.options)
        record_property("cases", cases)
        assert is_marked(Case(self.node, self.opset, None, self.operands, self.fed).model)
        for reason in filter(None, (case["refusal"] for case in cases)):
            assert self.refuses, reason
            assert re.search(self.refuses, reason), reason


def seed(
    operator, *operands, version=None, outputs=1, numpy=None, oracles=None, refuses=None, **more
):
    """The operands are named as in the schema, or else x0, x1 and so on. None omits one.

    `numpy` is a formula of the operands, for the cases that no outside oracle runs. The other
    keywords are options of `verify`, or attributes.
    """
    domain, _, op_type = operator.rpartition(".")
    *_, schema = all_schemas().get((domain, op_type), [None])
    ports = [port.name for port in schema.inputs if not port.variadic] if schema else []
    ports += [f"x{index}" for index in range(len(ports), len(operands))]
    names = ["" if x is None else port for port, x in zip(ports, operands, strict=False)]
    arrays = {name: np.asarray(x) for name, x in zip(names, operands, strict=True) if name}
    options = {name: more.pop(name) for name in _OPTIONS if name in more}
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(op_type, names, results, domain=domain, **more)
    oracles = dict(oracles or (OUTSIDE if schema else {}))
    if numpy:
        oracles["numpy"] = lambda _, given: _listed(numpy(*map(given.get, names)))
    version = version or (schema.version if schema else 1)
    return Seed(node, version, arrays, oracles, options, refuses).param


def _listed(results):
    return results if results is None or isinstance(results, list) else [results]


def from_the_corpus(group):
    """The node and the operands of each of the fuzzer's models in a group of rows."""
    for model, inputs in contrib_operators():
        (node,) = model.graph.node
        if group_of(node.domain, node.op_type, standard=False) == group:
            stored = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
            yield node, {name: (inputs | stored)[name] for name in node.input if name}


def is_marked(model):
    """Whether the converter has said `@formula`, if it rounds to codes or from them inside."""

    def flags(ops):
        return [op.attributes.get("fixed", False) for op in Graph((), tuple(ops), ()).walk()]

    ops = import_as_written(model).ops
    return len(ops) < 2 or flags(ops) == flags(mark_formula(ops))
