"""What a file declares about its inputs, its outputs and itself."""

from dataclasses import replace

import onnx

from quantir.runtime.errors import ModelError, UnsupportedError
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.containers import Kind, container_of, layers, without_sizes
from quantir.runtime.ir.graph import Metadata
from quantir.runtime.ir.types import MAX_RANK, Dim, Shape, TensorType

_ANONYMOUS = ("", "?", "None", "-1")  # written for sizes that need not agree with each other


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in _ANONYMOUS else str(dim.dim_param)


def _shape(tensor: onnx.TypeProto.Tensor) -> Shape | None:
    return tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None


def declared_shape(info: onnx.ValueInfoProto) -> Shape | None:
    return _shape(info.type.tensor_type)


def declared_type(info: onnx.ValueInfoProto) -> TensorType:
    """That of a tensor. Anything else is refused."""
    return _tensor_type(info.type)


def read_type(proto: onnx.TypeProto) -> TensorType:
    """The type of a tensor, a sequence of tensors, or an optional one of those."""
    if proto.HasField("optional_type"):
        inner = proto.optional_type.elem_type
        element = read_type(inner) if inner.HasField("sequence_type") else _tensor_type(inner)
        return replace(container_of(Kind.OPTIONAL, element), declared=layers(element)[1].shape)
    if proto.HasField("sequence_type"):
        # Exporters declare the first tensor's sizes for all, and rank 0 where they know nothing.
        element = _tensor_type(proto.sequence_type.elem_type)
        trusted = without_sizes(TensorType(element.dtype, element.shape or None))
        return replace(container_of(Kind.SEQUENCE, trusted), declared=element.shape)
    return _tensor_type(proto)


def _tensor_type(proto: onnx.TypeProto) -> TensorType:
    kind = proto.WhichOneof("value")
    if kind is None:
        raise ModelError("no type is declared")
    if kind != "tensor_type":
        raise UnsupportedError(f"values of {kind.replace('_', ' ')} are not supported")
    shape = _shape(proto.tensor_type)
    if len(shape or ()) > MAX_RANK:
        raise UnsupportedError(f"ranks above {MAX_RANK} are not supported")
    return TensorType(dtypes.from_onnx(proto.tensor_type.elem_type), shape)


def read_metadata(model: onnx.ModelProto) -> Metadata:
    return Metadata(
        graph_name=str(model.graph.name),
        producer_name=str(model.producer_name),
        domain=str(model.domain),
        model_version=model.model_version,
        description=str(model.doc_string),
        graph_description=str(model.graph.doc_string),
        properties={str(entry.key): str(entry.value) for entry in model.metadata_props},
        output_shapes={info.name: declared_shape(info) for info in model.graph.output},
    )
