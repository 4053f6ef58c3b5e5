"""Dropout, which passes its input through unless `training_mode` is set."""

from quantir.op_converters.registry import Node, Results, converter
from quantir.op_converters.shared.checks import at_most, both, checked
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT64
from quantir.runtime.ir.graph import Value


@converter("Dropout", versions=(7, 10))
def dropout_by_attribute(b: Builder, x: Value, /, *, node: Node, ratio: float = 0.5) -> Results:
    mask = b.broadcast(b.constant(True), b.shape(x))
    return [x, mask if node.version >= 10 else b.cast(mask, x.dtype)]


@converter("Dropout", versions=(12, 13, 22))
def dropout(
    b: Builder, x: Value, ratio: Value | None = None, training_mode: Value | None = None, /, *,
    seed: int | None = None,
) -> Results:  # fmt: skip
    if training_mode is None or training_mode.scalar() == 0:
        return [x, b.broadcast(b.constant(True), b.shape(x))]
    chance = b.cast(b.scalar(ratio or b.constant(0.5), "ratio"), FLOAT64)
    chance = b.where(b.scalar(training_mode, "training_mode"), chance, 0)
    valid = both(b, at_most(b, 0, chance), b.less(chance, 1))
    chance = checked(b, chance, valid, "the ratio must be in [0, 1)")
    draws = b.emit(p.RANDOM, b.shape(x), normal=False, seed=seed and seed % 2**32)
    kept = at_most(b, chance, draws)
    return [b.where(kept, b.cast(b.div(b.cast(x, FLOAT64), b.sub(1, chance)), x.dtype), 0), kept]
