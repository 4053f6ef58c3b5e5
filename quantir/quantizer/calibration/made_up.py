"""Inputs to score a model on, if it is quantized without data."""

from collections.abc import Mapping

import numpy as np

from quantir.data.array_files import flattened
from quantir.data.random_inputs import random_inputs
from quantir.quantizer.calibration.data import MOST_SCORED, Batch
from quantir.quantizer.calibration.ranges import Range
from quantir.quantizer.calibration.taps import Tapped
from quantir.runtime import primitives as p
from quantir.runtime.errors import NUMERIC_ERRORS, InputError, QuantirError
from quantir.runtime.ir.dtypes import Array, is_float, is_integer
from quantir.runtime.ir.graph import Graph

_ENOUGH = 32  # values of each output


def made_up(graph: Graph, model: Tapped, ranges: Mapping[str, Range]) -> list[Batch]:
    """An error if the float `model` does not accept them."""

    def batch(seed: int) -> Batch:
        arrays = random_inputs(graph, {}, seed, {})
        fitted = {name: _within(x, ranges[name]) for name, x in arrays.items() if name in ranges}
        return Batch("made-up inputs", arrays | fitted)

    try:
        outputs = flattened(model.run(batch(0), lambda *_: None)).values()
        if any(is_float(y.dtype) and np.isnan(y).any() for y in outputs):
            raise InputError("made-up inputs give NaN")
    except (QuantirError, *NUMERIC_ERRORS) as error:
        raise InputError(
            "the result cannot be scored, since the model takes no made-up inputs. Give data with"
            f" --evaluate, or do without a floor by --target-db 0. The cause: {error}"
        ) from error
    fewest = min((y.size for y in outputs if y.size), default=_ENOUGH)
    return [batch(seed) for seed in range(min(-(-_ENOUGH // fewest), MOST_SCORED))]


def takes_tokens(graph: Graph) -> bool:
    """Whether it is fed integers, and has an embedding to look them up in."""
    tables = (op["x"] for op in graph.walk() if op.primitive is p.GATHER)
    embeds = any(x.constant is not None and x.rank == 2 and is_float(x.dtype) for x in tables)
    return embeds and any(is_integer(value.dtype) for value in graph.inputs)


def _within(x: Array, seen: Range) -> Array:
    """Normal values, moved to each channel's mean and narrowed to fit the nearer end."""
    mean = (seen.low + seen.high) / 2 if seen.mean is None else seen.mean
    spread = np.minimum(mean - seen.low, seen.high - mean) / 3
    after = (1,) * (-1 - seen.axis) if seen.axis else ()
    mean, spread = (np.reshape(each, (*np.shape(each), *after)) for each in (mean, spread))
    return np.asarray(mean + spread * x, x.dtype)
