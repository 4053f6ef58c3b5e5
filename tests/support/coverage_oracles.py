"""The oracles of the generated cases. Each gives None for a case that it cannot run."""

import warnings

import ml_dtypes
import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.shape_inference import infer_shapes
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from quantir.oracles.exact_runtime import exact_session
from quantir.scaffolding.schemas import all_schemas

_CANNOT = (
    ort.Fail,
    ort.InvalidArgument,
    ort.InvalidGraph,
    ort.NotImplemented,
    ort.RuntimeException,
)
_TYPES = {
    f"tensor({name.lower()})": helper.tensor_dtype_to_np_dtype(code)
    for name, code in TensorProto.DataType.items()
    if code
}
_OTHER_FLOATS = (np.float16, ml_dtypes.bfloat16, np.float64)


def stored(model, operands):
    copy = ModelProto.FromString(model.SerializeToString())
    del copy.graph.input[:]
    copy.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in operands.items())
    if model.opset_import[0].domain:
        copy.opset_import.append(helper.make_opsetid("", 25))
    return copy


def onnxruntime(model, operands):
    """Its Python interface has only numpy's own types, so operands are stored and results cast."""
    model, dtypes = stored(model, operands), {name: x.dtype for name, x in operands.items()}
    if (node := model.graph.node[0]).op_type in ("QLinearLeakyRelu", "QLinearSigmoid"):
        node.input.extend([""] * (5 - len(node.input)))  # it aborts on a shorter list
    try:
        session = exact_session(model, dtypes)
        types = [_TYPES[output.type] for output in session.get_outputs()]
        if all(dtype.isbuiltin == 1 for dtype in types):
            return session.run(None, {})
        for output, dtype in zip(model.graph.output, types, strict=True):
            to = helper.np_dtype_to_tensor_dtype(dtype) if dtype.isbuiltin == 1 else 1
            model.graph.node.append(
                helper.make_node("Cast", [output.name], [f"{output.name}:"], to=to)
            )
            output.name += ":"
        results = exact_session(model, dtypes).run(None, {})
    except _CANNOT:
        return None
    return [y.astype(dtype) for y, dtype in zip(results, types, strict=True)]


def reference(model, operands):
    try:
        with warnings.catch_warnings(action="ignore"):
            return ReferenceEvaluator(model).run(None, operands)
    except Exception:  # it has no error of its own for a type that it lacks
        return None


def in_float32(oracle):
    """The oracle on the same numbers in float32, with its results rounded to their own types."""

    def converted(model, operands):
        same = {n: x.astype(np.float32) for n, x in operands.items() if x.dtype in _OTHER_FLOATS}
        results = oracle(with_operands(model, operands | same), operands | same) if same else None
        if results is None:
            return None
        pairs = zip(results, _result_types(model, operands), strict=True)
        return [y.astype(dtype) if y.dtype == np.float32 else y for y, dtype in pairs]

    return converted


def _result_types(model, operands):
    """As ONNX infers them or the schema binds them. Else the first float operand's."""
    (node,) = model.graph.node
    schema = all_schemas()[node.domain, node.op_type][-1]
    given = zip(schema.inputs, node.input, strict=False)
    types = {port.variable: operands[name].dtype for port, name in given if name}
    first = next(x.dtype for x in operands.values() if x.dtype in (np.float32, *_OTHER_FLOATS))
    ports = schema.outputs + schema.outputs[-1:] * len(node.output)
    for port, output in zip(ports, infer_shapes(model).graph.output, strict=False):
        if code := output.type.tensor_type.elem_type:
            yield helper.tensor_dtype_to_np_dtype(code)
        else:
            yield port.dtypes[0] if len(port.dtypes) == 1 else types.get(port.variable, first)


def with_operands(model, operands):
    copy = ModelProto.FromString(model.SerializeToString())
    for info in copy.graph.input:
        info.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(operands[info.name].dtype)
    return copy


def first_of(*oracles):
    def chained(model, operands):
        results = (oracle(model, operands) for oracle in oracles)
        return next((each for each in results if each is not None), None)

    return chained


def in_uint8(oracle):
    """The oracle on the same real numbers as unsigned codes. Each tensor needs its zero point."""

    def shifted(model, operands):
        (node,), signed = model.graph.node, [n for n, x in operands.items() if x.dtype == np.int8]
        schema = all_schemas()[node.domain, node.op_type][-1]
        zero_points = [port.name for port in schema.inputs if "zero_point" in port.name]
        if not (signed and zero_points and operands.keys() >= set(zero_points)):
            return None
        unsigned = operands | {
            name: np.asarray(operands[name].view(np.uint8) ^ 128) for name in signed
        }
        results = oracle(with_operands(model, unsigned), unsigned)
        if results and "y_zero_point" in signed:
            return [(results[0] ^ 128).view(np.int8)]
        return results

    return shifted


def with_zeros(oracle):
    """The oracle with a 0 for each omitted zero point, which is what the schemas say it means."""

    def filled(model, operands):
        model, zeros = ModelProto.FromString(model.SerializeToString()), {}
        (node,) = model.graph.node
        ports = all_schemas()[node.domain, node.op_type][-1].inputs
        types = {
            port.variable: operands[port.name].dtype for port in ports if port.name in operands
        }
        for index, (port, name) in enumerate(zip(ports, node.input, strict=False)):
            if not name and port.name.endswith("zero_point") and port.variable in types:
                node.input[index], zeros[port.name] = port.name, np.zeros((), types[port.variable])
        return oracle(model, operands | zeros) if zeros else None

    return filled


_WIDENING = first_of(onnxruntime, in_float32(onnxruntime))
_SHIFTING = first_of(_WIDENING, in_uint8(_WIDENING))
OUTSIDE = {"onnxruntime": first_of(_SHIFTING, with_zeros(_SHIFTING)), "onnx.reference": reference}


def needing(*names):
    """For optional inputs without which ONNX Runtime crashes or guesses."""

    def guarded(model, operands):
        return OUTSIDE["onnxruntime"](model, operands) if operands.keys() >= set(names) else None

    return {"onnxruntime": guarded}
