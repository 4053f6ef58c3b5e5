"""Finds out what onnxruntime's option objects hold, where they have no way to be asked.

onnxruntime is given a graph without nodes, and shows what the options do to that. It never sees
the model's nodes or weights.
"""

import os
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper

from quantir.comparison.exact_runtime import import_onnxruntime
from quantir.runtime.errors import UnsupportedError
from quantir.runtime.ir.dtypes import Array
from quantir.session.buffers import array_of


def added_initializers(options: Any, names: Iterable[str]) -> dict[str, Array]:
    """What `add_initializer` was given under any of these names."""
    blanks = [helper.make_tensor(name, TensorProto.BOOL, [0], []) for name in {"blank", *names}]
    values = _session(_model(blanks), options).run_with_ort_values(None, {})
    return {
        blank.name: array_of(value, f"initializer '{blank.name}'")
        for blank, value in zip(blanks, values, strict=True)
        if (value.element_type(), value.shape()) != (TensorProto.BOOL, [0])
    }


def overridden_dimensions(options: Any, inputs: Sequence[onnx.ValueInfoProto]) -> dict[str, int]:
    """The sizes that `add_free_dimension_override_*` fixed, as `load` takes them."""
    free = {
        dim.dim_param or f"{value.name}:{axis}": dim
        for value in inputs
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if not dim.HasField("dim_value")
    }
    if not free:
        return {}
    probe = helper.make_tensor_value_info("x", TensorProto.FLOAT, None)
    probe.type.tensor_type.shape.dim.extend(free.values())
    (seen,) = _session(_model(inputs=[probe]), options).get_inputs()
    return {key: size for key, size in zip(free, seen.shape, strict=True) if isinstance(size, int)}


def refuse_files_in_memory(options: Any) -> None:
    """Once onnxruntime has any such file, it fails on external data that lies on a disk."""
    tensor = TensorProto(name="w", data_type=TensorProto.UINT8, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="probe.data")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.data").write_bytes(b"\0")
        Path(folder, "probe.onnx").write_bytes(_model([tensor]))
        _session(Path(folder, "probe.onnx"), options)


def refuse_adapters(run_options: Any) -> None:
    """An active adapter feeds its weights to every run, and the probe has no such inputs."""
    try:
        _plain_session().run(None, {}, run_options)
    except import_onnxruntime().capi.onnxruntime_pybind11_state.InvalidArgument as error:
        raise UnsupportedError(
            "the RunOptions hold something that is not supported, such as the weights of"
            f" add_active_adapter, which can be fed as inputs instead ({error})"
        ) from error


@cache
def _plain_session() -> Any:
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = 1
    return _session(_model([helper.make_tensor("blank", TensorProto.BOOL, [0], [])]), options)


def _model(
    tensors: Sequence[TensorProto] = (), inputs: Sequence[onnx.ValueInfoProto] = ()
) -> bytes:
    outputs = [*inputs, *(onnx.ValueInfoProto(name=tensor.name) for tensor in tensors)]
    graph = helper.make_graph([], "probe", inputs, outputs, tensors)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return model.SerializeToString()


def _session(model: bytes | Path, options: Any) -> Any:
    # Not `onnxruntime.InferenceSession`, to which a program may have assigned our class.
    real = import_onnxruntime().capi.onnxruntime_inference_collection.InferenceSession
    try:
        session = real(model, options, ["CPUExecutionProvider"], enable_fallback=0, unpatched=True)
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise UnsupportedError(
            "the SessionOptions hold something that is not supported, such as the weights of"
            " add_external_initializers or add_external_initializers_from_files_in_memory"
            f" ({error})"
        ) from error
    if profile := session.end_profiling():
        os.remove(profile)
    return session
