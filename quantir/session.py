"""A loaded model behind onnxruntime's calling convention."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
from numpy.typing import ArrayLike

from quantir.importer.loading import Source
from quantir.model import TensorInfo, load
from quantir.runtime.ir.dtypes import Array, to_onnx
from quantir.runtime.ir.types import Dim
from quantir.runtime.limits import Limits


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    """As in "tensor(float)"."""
    shape: list[Dim]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Takes the place of `onnxruntime.InferenceSession` in ordinary scripts.

    Of `sess_options`, only `intra_op_num_threads` has a meaning here. Providers, run options and
    onnxruntime's keywords have no effect. The last three arguments are those of `quantir.load`.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        *,
        disabled_optimizers: object = None,
        enable_fallback: object = None,
        read_config_from_model: object = None,
        kernels: str = "auto",
        fuse_qdq: bool = True,
        limits: Limits | None = None,
    ) -> None:
        _warn_of_unseen_weights(sess_options, "add_initializer", "add_external_initializers")
        threads = getattr(sess_options, "intra_op_num_threads", None) or None
        self._model = load(
            path_or_bytes, kernels=kernels, threads=threads, fuse_qdq=fuse_qdq, limits=limits
        )
        self._output_names = [info.name for info in self._model.outputs]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: object = None,
    ) -> list[Array]:
        """The named tensors in order, or all the outputs if none are named."""
        _warn_of_unseen_weights(run_options, "add_active_adapter")
        names = [output_names] if isinstance(output_names, str) else output_names
        names = names or self._output_names
        # Any other selection prepares the weights a second time.
        selection = None if set(names) <= set(self._output_names) else names
        results = self._model.run(input_feed, selection)
        return [results[name] for name in names]

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(info) for info in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(info) for info in self._model.outputs]

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider"]

    def get_modelmeta(self) -> ModelMetadata:
        metadata = self._model.graph.metadata
        return ModelMetadata(
            producer_name=metadata.producer_name,
            graph_name=metadata.graph_name,
            domain=metadata.domain,
            description=metadata.description,
            graph_description=metadata.graph_description,
            version=metadata.model_version,
            custom_metadata_map=dict(metadata.properties),
        )


def _warn_of_unseen_weights(options: object, *methods: str) -> None:
    """onnxruntime's options do not tell whether these were called, so they cannot be refused."""
    if hasattr(options, methods[0]):
        warnings.warn(
            f"quantir runs the model's own weights: it cannot see any that were given to"
            f" {type(options).__name__} with {' or '.join(methods)}",
            stacklevel=3,
        )


def _node_arg(info: TensorInfo) -> NodeArg:
    element = onnx.TensorProto.DataType.Name(to_onnx(info.dtype)).lower()
    return NodeArg(info.name, f"tensor({element})", list(info.shape or ()))
