"""Honours or refuses each of a session's options that could change a result.

onnxruntime's option objects cannot be asked which weights, sizes or adapters they hold, so those
are found by applying them to a graph without nodes. That is done once for each `RunOptions`, whose
`add_active_adapter` is wrapped to learn of a change. Config entries cannot be listed either, so the
ones below are asked for by name.
"""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from quantir.importer.files.external_data import data_locations
from quantir.importer.files.loading import ModelFile
from quantir.importer.ordering import subgraphs
from quantir.model import Model, load
from quantir.runtime.errors import InputError, UnsupportedError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph
from quantir.runtime.limits import Limits
from quantir.session import probing

PROVIDER = "CPUExecutionProvider"

_ALLOWED_ENTRIES = {
    # Other arithmetic.
    "ep.cpu.qmoe_deferred_scale": ("0",),
    "mlas.enable_gemm_fastmath_arm64_bfloat16": ("0",),
    "mlas.qnbit.force_fp32": ("0",),
    "mlas.use_lut_gemm": ("0",),
    "optimization.enable_cast_chain_elimination": ("0",),
    "optimization.enable_gelu_approximation": ("0",),
    "session.enable_dq_matmulnbits_fusion": ("0",),
    "session.enable_quant_qdq_cleanup": ("0",),
    "session.moe.offload.min_expert_weight": ("0",),
    "session.moe.offload.tail_substitution_threshold": ("0",),
    "session.qdq_matmulnbits_accuracy_level": ("0", "1"),
    "session.set_denormal_as_zero": ("0",),
    # Another layout of the inputs and outputs, another device, or a file to write.
    "session.gqa_value_layout": ("BNSH",),
    "session.disable_cpu_ep_fallback": ("0",),
    "ep.context_enable": ("0",),
    "session.compile_only": ("0",),
}
"""The configuration entries that are refused, unless they have one of these values."""

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_FUSING_LEVEL = 2  # ORT_ENABLE_EXTENDED
_FUSING_OPTIMIZER = "QDQSelectorActionTransformer"


def from_onnxruntime(options: object, class_name: str) -> bool:
    return isinstance(options, getattr(sys.modules.get("onnxruntime"), class_name, ()))


def load_with_options(
    file: ModelFile | Graph,
    options: Any,
    *,
    kernels: str,
    fuse_qdq: bool,
    limits: Limits | None,
    round_halves: bool,
) -> Model:
    shapes = None
    if from_onnxruntime(options, "SessionOptions"):
        _refuse_settings(options)
        if not isinstance(file, Graph):
            file = _with_given_weights(file, options)
            shapes = probing.overridden_dimensions(options, _fed_inputs(file.proto.graph)) or None
    threads = max(getattr(options, "intra_op_num_threads", None) or 0, 0) or None
    return load(
        file,
        kernels=kernels,
        threads=threads,
        fuse_qdq=fuse_qdq,
        limits=limits,
        shapes=shapes,
        round_halves=round_halves,
    )


def allows_fusion(options: Any, disabled_optimizers: Any) -> bool:
    """Whether onnxruntime would compute QDQ groups in integers."""
    if _FUSING_OPTIMIZER in (disabled_optimizers or ()):
        return False
    return not from_onnxruntime(options, "SessionOptions") or (
        int(options.graph_optimization_level) >= _FUSING_LEVEL
        and _entry(options, "session.disable_quant_qdq") != "1"
        and _FUSING_OPTIMIZER not in _entry(options, "optimization.disable_specified_optimizers")
    )


def warn_of_providers(providers: Any, options: Any = None) -> None:
    """A provider that is missing gives way to the CPU, options and all, as in onnxruntime."""
    listed = [providers] if isinstance(providers, str) else providers or ()
    names = [str(each[0] if isinstance(each, tuple) else each) for each in listed]
    if from_onnxruntime(options, "SessionOptions") and options.has_providers():
        names.append("the providers of the SessionOptions")
    if others := [name for name in names if name != PROVIDER]:
        warnings.warn(f"quantir runs on the CPU, in place of {', '.join(others)}", stacklevel=3)


def refuse_stored_config(properties: Mapping[str, str], read_config_from_model: object) -> None:
    asked = read_config_from_model
    if asked is None:
        asked = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL")
    if asked in (1, "1") and "ort_config" in properties:
        raise UnsupportedError(
            "read_config_from_model is not supported: pass the model's ort_config as SessionOptions"
        )


def _entry(options: Any, key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:  # not set
        return ""


def _refuse_settings(options: Any) -> None:
    if options.optimized_model_filepath:
        raise UnsupportedError(
            "SessionOptions.optimized_model_filepath is not supported: use quantir.export"
        )
    for key, allowed in _ALLOWED_ENTRIES.items():
        if (value := _entry(options, key)) and value not in allowed:
            raise UnsupportedError(f"the session config entry {key}={value!r} is not supported")


def _fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


def _with_given_weights(file: ModelFile, options: Any) -> ModelFile:
    if folder := _entry(options, _DATA_FOLDER):
        file = replace(file, path=Path(folder, "model.onnx").absolute())
    elif data_locations(file.proto):
        probing.refuse_files_in_memory(options)
    names = (name for name, _ in _constants(file.proto.graph) if name and isinstance(name, str))
    if given := probing.added_initializers(options, names):
        proto = onnx.ModelProto()  # the one that was read may be the caller's
        proto.CopyFrom(file.proto)
        for name, tensor in _constants(proto.graph):
            if name in given:
                _overwrite(name, tensor, given[name])
        return replace(file, proto=proto)
    return file


def _constants(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto | None]]:
    """All that onnxruntime counts as an initializer, with its tensor if it really is one."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    yield from ((sparse.values.name, None) for sparse in graph.sparse_initializer)
    for node in graph.node:
        yield from ((name, None) for name in node.output if node.op_type == "Constant")
        for nested in subgraphs(node):
            yield from _constants(nested)


def _overwrite(name: str, tensor: onnx.TensorProto | None, array: Array) -> None:
    if tensor is None:
        raise UnsupportedError(f"add_initializer cannot replace '{name}': no dense initializer")
    given = numpy_helper.from_array(array, name)
    if (given.data_type, given.dims) != (tensor.data_type, tensor.dims):
        raise InputError(
            f"add_initializer gave '{name}' as {array.dtype}{list(array.shape)},"
            " which is not its type and shape in the model"
        )
    tensor.CopyFrom(given)
