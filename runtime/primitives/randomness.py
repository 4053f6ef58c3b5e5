"""Random numbers. The standard prescribes their distributions, but no generator."""

import numpy as np

from quantir.runtime.ir.dtypes import FLOAT64, Array
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Primitive
from quantir.runtime.ir.types import TensorType
from quantir.runtime.ir.writer import Writer
from quantir.runtime.limits import reserve
from quantir.runtime.primitives.shaping import as_shape


def _random(shape: Array, *, normal: bool, seed: int | None) -> Array:
    sizes = shape.tolist()
    reserve(sizes, FLOAT64)
    generator = np.random.RandomState(seed)  # the one whose stream numpy promises never to change
    return np.asarray(generator.standard_normal(sizes) if normal else generator.random(sizes))


def _export_random(w: Writer, shape: Value, *, normal: bool, seed: int | None) -> Value:
    w.caveat("each runtime draws its own random numbers")
    op_type = "RandomNormalLike" if normal else "RandomUniformLike"
    template = w.broadcast(w.constant(0, FLOAT64), shape)
    return w.node(op_type, template, seed=None if seed is None else float(seed))


RANDOM = Primitive(
    "random",
    lambda shape, *, normal, seed: TensorType(FLOAT64, as_shape(shape)),
    _random,
    foldable=False,
    deterministic=False,
    export=_export_random,
    meaning="Standard `normal` numbers, or uniform ones in [0, 1). With a `seed`, every call"
    " gives the same numbers.",
)
