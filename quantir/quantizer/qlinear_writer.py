"""Writes a plan as QLinear operators. What they cannot express keeps its QDQ form."""

import numpy as np
import onnx
from onnx import TensorProto

from quantir.op_converters.registry import MICROSOFT
from quantir.quantizer.layers import Layer
from quantir.quantizer.network import key
from quantir.quantizer.parameters import Parameters
from quantir.quantizer.plan import Step
from quantir.quantizer.qdq_writer import QdqWriter
from quantir.quantizer.weights import IntegerLayer
from quantir.runtime.ir.dtypes import INT8


class QLinearWriter(QdqWriter):
    def write_layer(self, step: Step, layer: Layer, integers: IntegerLayer) -> None:
        node, out = step.node, self.out
        name = f"{key(node)}_weight"
        weight = out.store(name, integers.weight.T if node.op_type == "MatMul" else integers.weight)
        operands = [*self._triple(layer.input), weight]
        operands += self.store_parameters(name, Parameters(integers.scale, np.zeros((), INT8)))
        bias = out.store(f"{key(node)}_bias", integers.bias)
        result = self.operands(step.output) if step.output in self.plan.coded else []
        if node.op_type == "Conv":
            self.finish(step, "QLinearConv", [*operands, *result, bias], node)
        elif node.op_type == "Gemm" and result:
            self.finish(step, f"{MICROSOFT}.QGemm", [*operands, bias, *result], node, transB=1)
        elif node.op_type == "Gemm":
            out.add(f"{MICROSOFT}.QGemm", [*operands, bias], step.output, node, transB=1)
        elif result and not integers.bias.any():
            self.finish(step, "QLinearMatMul", [*operands, *result], node)
        else:  # QLinearMatMul has no bias and no float result
            x, _, x_zero_point = operands[:3]
            y = self.float_name(step)
            sums = out.add("MatMulInteger", [x, weight, x_zero_point], out.fresh(f"{y}_sums"), node)
            sums = out.add("Add", [sums, bias], out.fresh(f"{y}_biased"))
            sums = out.add("Cast", [sums], out.fresh(f"{y}_cast"), to=TensorProto.FLOAT)
            scale = out.store(f"{y}_scale", integers.scale * self.parameters[layer.input].widest)
            out.add("Mul", [sums, scale], y)
            if result:
                self.quantize_result(step, y, widest=True)

    def write_step(self, step: Step) -> None:
        node = step.node
        if self.is_copy(step):
            self.write_copy(step)
        elif node.op_type == "MaxPool" or not self.has_one_ratio(step):
            super().write_step(step)
        else:
            sources = [operand for name in step.inputs for operand in self._triple(name)]
            result = self.operands(step.output)
            operands = [*result, *sources] if node.op_type == "Concat" else [*sources, *result]
            self.finish(step, f"{MICROSOFT}.QLinear{node.op_type}", operands, _undilated(node))

    def _triple(self, name: str) -> list[str]:
        return [self.codes(name), *self.operands(name)]


def _undilated(node: onnx.NodeProto) -> onnx.NodeProto:
    """The plan lets only dilations of 1 through, but QLinearAveragePool lacks the attribute."""
    kept = [attribute for attribute in node.attribute if attribute.name != "dilations"]
    return onnx.NodeProto(name=node.name, attribute=kept)
