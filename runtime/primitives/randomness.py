"""Random numbers. The standard prescribes their distributions, but no generator."""

import numpy as np

from quantir.runtime.ir.dtypes import FLOAT64, Array
from quantir.runtime.ir.primitive import Primitive
from quantir.runtime.ir.types import TensorType
from quantir.runtime.limits import reserve
from quantir.runtime.primitives.shaping import as_shape


def _random(shape: Array, *, normal: bool, seed: int | None) -> Array:
    """Standard normal, or uniform in [0, 1). With a seed, every call gives the same numbers."""
    sizes = shape.tolist()
    reserve(sizes, FLOAT64)
    generator = np.random.RandomState(seed)  # the one whose stream numpy promises never to change
    return np.asarray(generator.standard_normal(sizes) if normal else generator.random(sizes))


RANDOM = Primitive(
    "random",
    lambda shape, normal, seed: TensorType(FLOAT64, as_shape(shape)),
    _random,
    foldable=False,
    deterministic=False,
)
