"""What a file declares about its inputs, its outputs and itself."""

import onnx

from quantir.runtime.errors import ModelError, UnsupportedError
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.graph import Metadata
from quantir.runtime.ir.types import MAX_RANK, Dim, Shape, TensorType

_ANONYMOUS = ("", "?", "None", "-1")  # written for sizes that need not agree with each other


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in _ANONYMOUS else str(dim.dim_param)


def declared_shape(info: onnx.ValueInfoProto) -> Shape | None:
    tensor = info.type.tensor_type
    return tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None


def declared_type(info: onnx.ValueInfoProto) -> TensorType:
    kind = info.type.WhichOneof("value")
    if kind is None:
        raise ModelError("no type is declared")
    if kind != "tensor_type":
        raise UnsupportedError(f"values of {kind.replace('_', ' ')} are not supported")
    shape = declared_shape(info)
    if len(shape or ()) > MAX_RANK:
        raise UnsupportedError(f"ranks above {MAX_RANK} are not supported")
    return TensorType(dtypes.from_onnx(info.type.tensor_type.elem_type), shape)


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
