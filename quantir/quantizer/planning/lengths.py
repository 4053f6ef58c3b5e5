"""Fixes the sizes that a recurrence needs to be unrolled, and leaves all others open."""

from collections.abc import Mapping
from dataclasses import replace

import onnx

from quantir.importer.input_shapes import dimension_names
from quantir.importer.pipeline import import_as_written
from quantir.legalizing.loops import all_steps
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.runtime import primitives as p
from quantir.runtime.ir.graph import Graph
from quantir.runtime.passes.driver import applying
from quantir.runtime.passes.folding import fold_constants


def open_loops(graph: Graph, excluded: set[SourceNode]) -> int:
    """How many have a number of trips that only a run can tell."""
    left_alone = {node.key for node in excluded}
    ops = fold_constants(applying(all_steps)(graph)).ops
    loops = (op for op in ops if op.primitive is p.LOOP and op.inputs[0].constant is None)
    return sum(not (op.origin and op.origin.output in left_alone) for op in loops)


def with_fixed_lengths(
    root: Network, shapes: Mapping[str, tuple[int, ...]], excluded: set[SourceNode]
) -> Network:
    """`shapes` are those of a batch."""
    names = {x.name: dimension_names(x.name, x.shape) for x in root.graph.inputs}
    sizes = {
        dim: size
        for name, dims in names.items()
        for dim, size in zip(dims, shapes.get(name, ()), strict=False)
        if isinstance(dim, str)
    }

    def left_open(sizes: Mapping[str, int]) -> int:
        return open_loops(import_as_written(root.file, sizes), excluded)

    fewest = left_open(sizes)
    for dim in list(sizes):
        if left_open(others := {k: size for k, size in sizes.items() if k != dim}) == fewest:
            sizes = others
    proto = onnx.ModelProto()
    proto.CopyFrom(root.file.proto)
    for info in proto.graph.input:
        for declared, key in zip(
            info.type.tensor_type.shape.dim, names.get(info.name, ()), strict=False
        ):
            if isinstance(key, str) and key in sizes:
                declared.dim_value = sizes[key]
    return Network.read(replace(root.file, proto=proto))
