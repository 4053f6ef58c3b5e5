"""How fine the scales and zero points of an operand are."""

from collections.abc import Iterator

from quantir.runtime import primitives as p
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.uses import Uses
from quantir.runtime.passes.qdq.stored import is_stored
from quantir.runtime.primitives.images.channels_last import channel_axis

GRANULARITIES = ("per-tensor", "per-channel", "per-block")
_KEEP_THE_SCALE = (p.CAST, p.ADD, p.SUB, p.MIN, p.MAX, p.MAX_POOL)


def granularity(op: Op, name: str, uses: Uses) -> str:
    own = [x for key, x in op.operands.items() if key in (f"{name}_scale", f"{name}_zero_point")]
    if op.primitive is p.RESCALE:
        own += _of_rescale(op, name)
    axes = max((len(_varying_axes(x)) for x in own), default=0)
    if axes > 1 or (axes and any(size != 1 for _, size in op.attributes.get("blocks", ()))):
        return GRANULARITIES[2]
    is_product = op.primitive in (p.CONV_INTEGER, p.MATMUL_INTEGER)
    return GRANULARITIES[bool(axes) or (is_product and _varies_behind(op, name, uses))]


def _of_rescale(op: Op, name: str) -> list[Value]:
    """The multiplier stands for the input's scale, unless the result's is what varies."""
    scales = op.attributes["scales"]
    if scales and _varying_axes(Value.of(scales.output)):
        return list(map(Value.of, scales.inputs if name == "x" else [scales.output]))
    return [op["multiplier"], op["shift"]] if name == "x" else []


def _varies_behind(product: Op, name: str, uses: Uses) -> bool:
    """An integer product leaves its scales to whatever scales its sums."""
    w = product["w"]
    if product.primitive is p.CONV_INTEGER:
        of_w = {-1 if channel_axis(product) == -1 else -1 - product.attributes["window"].rank}
    else:
        of_w = {-1, *(axis for axis in range(-len(w.shape or ()), -2) if w.dim(axis) != 1)}
    for scale, is_weights in _scales(product.output, uses, moved=False):
        for axis in _varying_axes(scale):
            if is_weights:  # which a decomposition may have put on the left
                if name == "w" or is_stored(product["x"], uses):
                    return True
            elif (axis in of_w) == (name == "w"):
                return True
    return False


def _scales(sums: Value, uses: Uses, *, moved: bool) -> Iterator[tuple[Value, bool]]:
    """Each with whether it is the weights', where the axes have moved and cannot tell whose."""
    for op in uses.readers(sums):
        if op.primitive is p.REQUANTIZE:
            yield from ((op["x_scale"], False), (op["w_scale"], moved))
        elif op.primitive is p.RESCALE:
            yield from ((scale, moved) for scale in _of_rescale(op, "x"))
        elif op.primitive is p.DEQUANTIZE:
            yield op["x_scale"], True
        elif op.primitive in (p.MUL, p.DIV):
            factor = op["b" if op["a"] is sums else "a"]
            yield factor, moved and is_stored(factor, uses)
            if not is_stored(factor, uses):  # the weights' scale may follow in a step of its own
                later = _scales(op.output, uses, moved=moved) if _is_factor(op, uses) else ()
                yield from (each for each in later if is_stored(each[0], uses))
        elif op.primitive in _KEEP_THE_SCALE:
            yield from _scales(op.output, uses, moved=moved)
        elif Trait.MOVES in op.primitive.traits and op.output.dtype == sums.dtype:
            yield from _scales(op.output, uses, moved=True)


def _is_factor(op: Op, uses: Uses) -> bool:
    return all(reader.primitive is p.MUL for reader in uses.readers(op.output))


def _varying_axes(scale: Value) -> list[int]:
    """Counted from the end, as they broadcast."""
    if scale.shape is None:
        return [-1]
    axes = [axis for axis in range(-scale.rank, 0) if scale.dim(axis) not in (0, 1)]
    if (array := scale.constant) is None:
        return axes
    return [axis for axis in axes if (array != array.take([0], axis)).any()]
