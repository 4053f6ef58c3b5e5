"""Writes a plan as float operators between DequantizeLinear and QuantizeLinear.

A layer never sees per-channel activation scales. It reads and writes codes with the widest scale,
and the rest is in its weight, so any runtime's ordinary integer kernels can compute it.
"""

from collections.abc import Mapping

import numpy as np
import onnx

from quantir.importer.ordering import names_read
from quantir.quantizer.assembly import Assembly
from quantir.quantizer.layers import Layer
from quantir.quantizer.network import key, operator
from quantir.quantizer.parameters import Parameters
from quantir.quantizer.plan import MOVES, Plan, Step
from quantir.quantizer.weights import IntegerLayer, quantize_table
from quantir.runtime.ir.dtypes import FLOAT32, Array, integer_range

COPIES = (*MOVES, "Concat", "MaxPool")
"""With one scale on both sides, these only select codes."""


class QdqWriter:
    def __init__(
        self,
        plan: Plan,
        parameters: Mapping[str, Parameters],
        layers: Mapping[str, IntegerLayer],
        aligned: set[str],
    ) -> None:
        self.plan, self.parameters, self.layers, self.aligned = plan, parameters, layers, aligned
        self.out = Assembly(plan.network)
        self._codes: dict[str, str] = {}
        self._operands: dict[tuple[str, bool], list[str]] = {}
        self._tables: dict[str, tuple[str, Parameters]] = {}
        self._restored: set[str] = set()
        self._has_per_tensor_codes = any(parameters[name].axis is None for name in plan.coded)

    def write(self) -> onnx.ModelProto:
        plan = self.plan
        for node in plan.network.nodes:
            if step := plan.steps.get(key(node)):
                if step.layer:
                    self.write_layer(step, step.layer, self._with_output_scales(step))
                else:
                    self.write_step(step)
            elif key(node) in plan.tables:
                self._write_lookup(node)
            elif operator(node) == "Shape" and node.input[0] in plan.coded:
                self.out.add("Shape", [self.codes(node.input[0])], key(node), node)
            elif key(node) not in plan.absorbed:
                for name in names_read(node):
                    self._restore(name)
                self.out.keep(node)
        for name in plan.network.graph.output_names:
            self._restore(name)
        return self.out.model()

    def write_layer(self, step: Step, layer: Layer, integers: IntegerLayer) -> None:
        node, out = step.node, self.out
        x = self._dequantized(layer.input, widest=True)
        matmul = node.op_type == "MatMul"
        weight = integers.weight.T if matmul else integers.weight
        operands = [x, self._stored(f"{key(node)}_weight", weight, integers.scale, int(matmul))]
        if integers.bias.any():
            scale = integers.scale * self.parameters[layer.input].widest
            operands.append(self._stored(f"{key(node)}_bias", integers.bias, scale, 0))
        y = self.float_name(step)
        if matmul and len(operands) == 3:
            product = out.add("MatMul", operands[:2], out.fresh(f"{y}_product"), node)
            out.add("Add", [product, operands[2]], y)
        else:
            attributes = {"transB": 1} if node.op_type == "Gemm" else {}
            out.add(node.op_type, operands, y, node, **attributes)
        if step.output in self.plan.coded:
            self.quantize_result(step, y, widest=True)

    def write_step(self, step: Step) -> None:
        node = step.node
        per_channel = any(self.parameters[n].axis for n in (*step.inputs, step.output))
        if per_channel and self.is_copy(step):
            self.write_copy(step)
            return
        widest = self.has_one_ratio(step)
        operands = [self._dequantized(name, widest) for name in step.inputs]
        operands += node.input[len(operands) :]
        y = self.out.add(node.op_type, operands, self.float_name(step), node)
        self.quantize_result(step, y if widest else self._fenced(y), widest)

    def is_copy(self, step: Step) -> bool:
        return step.node.op_type in COPIES and step.output in self.aligned

    def write_copy(self, step: Step) -> None:
        operands = [*map(self.codes, step.inputs), *step.node.input[len(step.inputs) :]]
        self.finish(step, step.node.op_type, operands, step.node)

    def has_one_ratio(self, step: Step) -> bool:
        """Whether the step computes the same codes if every tensor has only its widest scale."""
        result, *sources = (self.parameters[name] for name in (step.output, *step.inputs))
        if step.node.op_type in ("Concat", "Mul"):
            return all(parameters.axis is None for parameters in (result, *sources))
        return all(
            source.axis == result.axis and np.array_equal(source.relative, result.relative)
            for source in sources
        )

    def codes(self, name: str) -> str:
        if name not in self._codes:  # it is computed in floats
            per_axis = self.parameters[name].axis is not None
            x = self._fenced(name) if per_axis and self._has_per_tensor_codes else name
            self._codes[name] = self._convert("QuantizeLinear", x, name, f"{name}_codes", False)
        return self._codes[name]

    def operands(self, name: str, widest: bool = True) -> list[str]:
        """A tensor's stored scale and zero point."""
        parameters = self.parameters[name]
        widest = widest or parameters.axis is None
        if (name, widest) not in self._operands:
            chosen = parameters.per_tensor() if widest else parameters
            self._operands[name, widest] = self.store_parameters(name, chosen)
        return self._operands[name, widest]

    def store_parameters(self, name: str, parameters: Parameters) -> list[str]:
        zero_point = np.broadcast_to(parameters.zero_point, parameters.scale.shape)
        scale = self.out.store(f"{name}_scale", parameters.scale)
        return [scale, self.out.store(f"{name}_zero_point", zero_point)]

    def float_name(self, step: Step) -> str:
        coded = step.output in self.plan.coded
        return self.out.fresh(f"{step.unclamped}_float") if coded else step.output

    def quantize_result(self, step: Step, y: str, widest: bool) -> None:
        name, axis = step.output, self.parameters[step.output].axis
        if widest and axis is not None:  # `y` is rescaled, so the bounds as written do not apply
            self.finish(step, "QuantizeLinear", [y, *self.operands(name)])
            return
        for clamp in step.clamps:
            clamped = self.out.fresh(f"{key(clamp)}_float")
            y = self.out.add(clamp.op_type, [y, *clamp.input[1:]], clamped, clamp)
        self._codes[name] = self._convert("QuantizeLinear", y, name, f"{name}_codes", widest)

    def finish(
        self,
        step: Step,
        operator: str,
        operands: list[str],
        like: onnx.NodeProto | None = None,
        **attributes: int,
    ) -> None:
        """Add the node that makes a step's codes, and clamp them unless saturation has done so."""
        name, out = step.output, self.out
        parameters = self.parameters[name]
        codes = out.add(operator, operands, out.fresh(f"{name}_codes"), like, **attributes)
        dtype = parameters.zero_point.dtype
        ends = integer_range(dtype)
        for clamp, bound, end in zip(("Max", "Min"), step.bounds, ends, strict=True):
            limit = np.clip(np.rint(bound / parameters.scale) + parameters.zero_point, *ends)
            if np.any(limit != end):
                shaped = np.expand_dims(limit, tuple(range(1, -(parameters.axis or -1))))
                stored = out.store(f"{name}_limit", shaped.astype(dtype))
                codes = out.add(clamp, [codes, stored], out.fresh(f"{name}_codes"))
        self._codes[name] = codes

    def _with_output_scales(self, step: Step) -> IntegerLayer:
        integers = self.layers[key(step.node)]
        relative = self.parameters[step.output].relative if step.output in self.plan.coded else 1
        return integers._replace(scale=(integers.scale / relative).astype(FLOAT32))

    def _convert(self, operator: str, x: str, name: str, wish: str, widest: bool) -> str:
        axis = None if widest else self.parameters[name].axis
        operands = [x, *self.operands(name, widest)]
        return self.out.add(operator, operands, self.out.fresh(wish), axis=axis)

    def _dequantized(self, name: str, widest: bool) -> str:
        """Each reader gets its own, as runtimes fuse a DequantizeLinear with just one node."""
        return self._convert("DequantizeLinear", self.codes(name), name, f"{name}_read", widest)

    def _stored(self, name: str, codes: Array, scale: Array, axis: int) -> str:
        parameters = Parameters(scale, np.zeros((), codes.dtype))
        operands = [self.out.store(name, codes), *self.store_parameters(name, parameters)]
        return self.out.add("DequantizeLinear", operands, self.out.fresh(f"{name}_read"), axis=axis)

    def _restore(self, name: str) -> None:
        """Give a tensor that was made as codes its own name and floats back."""
        if name in self.plan.coded and name not in self._restored:
            self._restored.add(name)
            if self.parameters[name].axis is None:
                self.out.add("DequantizeLinear", [self._codes[name], *self.operands(name)], name)
            else:
                self._fenced(self._dequantized(name, widest=False), name)

    def _write_lookup(self, node: onnx.NodeProto) -> None:
        name, out = node.input[0], self.out
        if name not in self._tables:
            codes, parameters = quantize_table(np.asarray(self.plan.network.constant(name)))
            self._tables[name] = out.store(f"{name}_codes", codes), parameters
        table, parameters = self._tables[name]
        rows = out.add("Gather", [table, node.input[1]], out.fresh(f"{key(node)}_codes"), node)
        operands = [rows, *self.store_parameters(name, parameters)]
        read = out.add("DequantizeLinear", operands, out.fresh(f"{key(node)}_read"), axis=-1)
        self._fenced(read, key(node))

    def _fenced(self, x: str, name: str = "") -> str:
        """A Max that changes nothing, to stand between an operator and a per-axis conversion.

        Without it onnxruntime fuses the two into a QLinear operator, which then refuses the scales.
        """
        lowest = self.out.store(f"{x}_lowest", np.array(-np.inf, FLOAT32))
        return self.out.add("Max", [x, lowest], name or self.out.fresh(f"{x}_fenced"))
