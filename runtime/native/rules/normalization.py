"""Finds normalizations, whole or as exporters spell them out."""

from dataclasses import dataclass

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, Array
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import (
    Match,
    Operand,
    Pattern,
    constant,
    rule,
    scalar,
)
from quantir.runtime.ir.types import Ints
from quantir.runtime.native.rules.rowwise import in_float32


@dataclass(frozen=True)
class Normalization:
    """`(x - mean) / deviation`, or `x / deviation` without `center`."""

    ops: tuple[Op, ...]
    x: Value
    axes: Ints
    epsilon: Array
    center: bool


@rule(in_float32(p.NORMALIZE("x")))
def _whole(match: Match) -> Normalization | None:
    axes, epsilon, center = (match.root.attributes[key] for key in ("axes", "epsilon", "center"))
    whole = Normalization(match.ops, match["x"], axes, np.array(epsilon, FLOAT32), center)
    return whole if axes else None


def _mean(x: Operand, axes: str) -> Pattern:
    return p.REDUCE(x, constant(axes), kind=p.Reduction.MEAN, keepdims=True)


def _over_deviation(x: Operand, name: str) -> Pattern:
    """`x / sqrt(mean(x * x) + epsilon)`, or `x` times the reciprocal."""
    root = p.SQRT(p.ADD(_mean(p.MUL(name, name), "axes"), scalar("epsilon", rank=1)))
    one = scalar("one", rank=1).where(lambda match: match["one"].scalar() == 1, "no reciprocal")
    return p.DIV(x, root) | p.MUL(x, p.DIV(one, root))


_CENTERED = (
    p.SUB("x", _mean("x", "centered axes"))
    .named("centered")
    .where(lambda match: match["axes"].ints() == match["centered axes"].ints(), "the axes differ")
)


@rule(in_float32(_over_deviation(_CENTERED, "centered") | _over_deviation("x", "x")).shared())
def _spelled_out(match: Match) -> Normalization | None:
    axes, epsilon = match["axes"].ints(), np.array(match["epsilon"].scalar(), FLOAT32)
    center = "centered" in match.values
    return Normalization(match.ops, match["x"], axes, epsilon, center) if axes else None


NORMALIZATIONS = (_whole, _spelled_out)
