"""Makes whatever only moves or selects elements do so on codes. No result changes.

Quantizers differ in where they put their nodes. After these passes a `dequantize` comes just
before arithmetic and a `quantize` just after it, whichever of them made the model.
"""

import math
from dataclasses import replace

import numpy as np

from quantir.lowering.codes import carry, fixed_codes, is_per_tensor
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.patterns import Match, constant, operation, rule, scalar
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.rewriting import Rewrite, Rewriter
from quantir.runtime.ir.types import Dim, static_shape
from quantir.runtime.passes.driver import applying, rule_pass
from quantir.runtime.passes.qdq.quantized import CLAMP, LONGEST_TRACE
from quantir.runtime.passes.tables import function_of_codes
from quantir.runtime.primitives.images.channels_last import spatial_dims
from quantir.runtime.primitives.images.resizing import read_positions

LONGEST_FUNCTION = 256  # operations
_DEEPEST = 64


@rule_pass
def dequantize_late(graph: Graph) -> list[Rewrite]:
    sizes: dict[Dim, tuple[Value, int]] = {
        dim: (v, a) for v in graph.inputs for a, dim in enumerate(v.shape or ()) if dim
    }

    @rule(p.SHAPE("x"))
    def read_sizes_from_inputs(b: Builder, match: Match) -> Value | None:
        """Or a float tensor would be computed just for its shape."""
        shape = match["x"].shape
        if shape is None or match["x"] in graph.inputs:
            return None
        if not all(isinstance(dim, int) or dim in sizes for dim in shape):
            return None
        return b.sizes([dim if isinstance(dim, int) else b.dim(*sizes[dim]) for dim in shape])

    return [read_sizes_from_inputs, _drop_unit_axes, _gather_nearest, _move_codes]


@rule(operation(Trait.ELEMENTWISE))
def _drop_unit_axes(b: Rewriter, match: Match) -> Value | None:
    """A function's constants must be scalars for it to count as one of a single code."""
    op = match.root

    def plain(value: Value) -> Value:
        if not value.shape or set(value.shape) != {1}:
            return value
        if (codes := b.uses.made_by(value, p.DEQUANTIZE)) and codes["x"].constant is not None:
            x, scale, zero_point = (b.reshape(operand, []) for operand in codes.inputs)
            return b.dequantize(x, scale, zero_point)
        return value if value.constant is None else b.reshape(value, [])

    operands = tuple(map(plain, op.inputs))
    if operands == op.inputs or op.output.shape not in [value.shape for value in operands]:
        return None
    return b.emit(op.primitive, *operands, **op.attributes)


@rule(p.RESIZE("x"))
def _gather_nearest(b: Rewriter, match: Match) -> Value | None:
    """Its coordinates are computed in floats, so that is done here."""
    if not match.root.carried or (positions := read_positions(match.root)) is None:
        return None

    def gathered(x: Value) -> Value:
        for axis, indices in sorted(positions.items()):
            x = b.gather(x, b.constant(indices, np.int32), axis)
        return x

    op = b.uses.made_by(match["x"], p.DEQUANTIZE)
    if op is None or op.attributes["blocks"]:
        return gathered(match["x"])
    return b.dequantize(gathered(op["x"]), op["x_scale"], op["x_zero_point"])


@rule(p.SCATTER_ND("x", constant("indices"), "updates", combine=p.Combine.NONE))
def assign_by_gathering(b: Rewriter, match: Match) -> Value | None:
    """With stored indices it only moves elements, so each slice is an old or a new one."""
    x, indices = match["x"], np.asarray(match["indices"].constant)
    if (shape := static_shape(x.shape)) is None or 0 in shape or not indices.size:
        return None
    outer, inner = shape[: indices.shape[-1]], shape[indices.shape[-1] :]
    if not np.all((indices >= np.negative(outer)) & (indices < outer)):
        return None  # which is an error at run time
    sources = np.arange(math.prod(outer)).reshape(outer)
    places = tuple(indices.reshape(-1, len(outer)).T)
    sources[places] = sources.size + np.arange(len(places[0]))
    both = b.concat([b.reshape(each, [-1, *inner]) for each in (x, match["updates"])], 0)
    return b.reshape(b.gather(both, b.constant(sources.ravel(), np.int32), 0), shape)


_CODES = p.DEQUANTIZE("codes", scalar(), scalar()).named("real").shared()


@rule(operation(Trait.NONE, _CODES))
def _move_codes(b: Rewriter, match: Match) -> Value | None:
    op, source = match.root, fixed_codes(match.op("real"), "x", "the input")
    if op.primitive is p.SHAPE:
        return b.shape(source.codes)
    if op.primitive is p.ARG_EXTREME and is_per_tensor(source):
        return b.emit(op.primitive, source.codes, **op.attributes)
    fills = [op.inputs[place] for place in op.carried[1:]]
    if Trait.ELEMENTWISE in op.primitive.traits or 0 not in op.carried:
        return None
    if not is_per_tensor(source) or any(fill.shape or fill.scalar() != 0 for fill in fills):
        return None
    moved = carry(b, op, lambda value: source.zero_point if value in fills else source.codes)
    return b.dequantize(moved, source.scale, source.zero_point)


@rule(p.QUANTIZE("x", scalar(), scalar()))
def _quantize_before_moves(b: Rewriter, match: Match) -> Value | None:
    root, done = match.root, dict[Value, Value]()
    if not is_per_tensor(fixed_codes(root, "y", "the output")):
        return None

    def movable(value: Value) -> bool:
        """A function of one code is left whole, to become a table, unless it only clamps."""
        op, clamped = b.uses.producers.get(value), CLAMP.trace(value, b.uses, LONGEST_TRACE)[0]
        if op is None or not op.carried:
            return False
        function = function_of_codes(replace(root, inputs=(value,)), b.uses, LONGEST_FUNCTION)
        return function is None or b.uses.made_by(clamped, p.DEQUANTIZE) is not None

    def quantized(value: Value, depth: int = 0) -> Value:
        if value not in done:
            done[value] = (
                carry(b, b.uses.producers[value], lambda each: quantized(each, depth + 1))
                if depth < _DEEPEST and movable(value)
                else b.emit(p.QUANTIZE, value, *root.inputs[1:], **root.attributes)
            )
        return done[value]

    return quantized(match["x"]) if movable(match["x"]) else None


quantize_early = applying(_quantize_before_moves)


@rule(operation([p.MAX_POOL, p.AVERAGE_POOL, p.INTEGER_AVERAGE_POOL], "x"))
def trim_window(b: Builder, match: Match) -> Value | None:
    """A back end would pad the image out to a window that is far larger."""
    op, sizes = match.root, static_shape(spatial_dims(match.root))
    window = op.attributes["window"]
    if sizes is None or (trimmed := window.within(sizes)) == window:
        return None
    attributes = {**op.attributes, "window": trimmed}
    if op.attribute("count_pads"):
        if any(each.before or each.after for each in window.extents(sizes)):
            return None
        attributes["count_pads"] = False
    return b.emit(op.primitive, *op.inputs, **attributes)
