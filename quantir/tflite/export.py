"""From a model to a .tflite file, by way of `lower`."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import quantir
from quantir import Limits, QuantirError, UnsupportedError
from quantir.legalizing import Selection
from quantir.tflite.instructions import Quantization
from quantir.tflite.selection import select
from quantir.tflite.tensors import Program, arrange
from quantir.tflite.wide_inputs import with_int64_inputs


@dataclass(frozen=True)
class Conversion:
    selection: Selection
    program: Program

    def serialize(self) -> bytes:
        if not all(map(importlib.util.find_spec, ("tflite", "flatbuffers"))):
            raise QuantirError(
                ".tflite files need the extra 'tflite': pip install flatbuffers tflite"
            )
        from quantir.tflite.flatbuffer import serialize  # noqa: PLC0415 (an optional extra)

        return serialize(self.program, self.selection.graph.metadata.graph_name)


def export_tflite(
    source: Any,
    *,
    io: str = "original",
    functions: str = "tables",
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    limits: Limits | None = None,
) -> bytes:
    """A .tflite file with the model's own weights, scales and zero points.

    `source` is what `load` takes. The file has the model's inputs and outputs, or with `io="int8"`
    their codes with the channels last. `functions="builtin"` writes TFLite's own LOGISTIC and so on
    in the place of tables. A warning names the nodes that have to go into floats.
    """
    graph = quantir.lower(
        source, layout="nhwc", io=io, functions=functions, shapes=shapes, limits=limits
    )
    converted = convert(graph, io)
    converted.selection.warn()
    return converted.serialize()


def convert(graph: Any, io: str) -> Conversion:
    """`graph` is what `lower` gives with double rounding and the channels last."""
    selection = select(graph)
    selection.check()
    if io == "original":
        selection.graph = with_int64_inputs(selection.graph, graph)
    names = *(value.name for value in graph.inputs), *graph.output_names
    stated = [_quantization(name, graph.edges[name]) for name in names]
    return Conversion(selection, arrange(selection.graph, stated))


def _quantization(name: str, edge: Any) -> Quantization | None:
    if not isinstance(edge.scale, np.ndarray):
        return None if edge.scale is None else Quantization((edge.scale,), edge.zero_point)
    if edge.scale.size > max(edge.scale.shape):
        raise UnsupportedError(
            f"output '{name}' has scales along several axes, which a .tflite file cannot state:"
            " keep io='original'"
        )
    scales, zero_points = (tuple(x.ravel().tolist()) for x in (edge.scale, edge.zero_point))
    return Quantization(scales, axis=int(np.argmax(edge.scale.shape)), zero_points=zero_points)
