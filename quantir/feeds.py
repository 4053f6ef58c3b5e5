"""Checks the arrays that a caller passes against a graph's inputs."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import BOOL, Array, integer_range, is_float, is_integer
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.types import format_shape, shapes_conflict


def checked_inputs(graph: Graph, inputs: Mapping[str, ArrayLike]) -> list[Array]:
    """Read-only, contiguous arrays of the declared types, in the graph's order."""
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must be a dict from name to array, not {type(inputs).__name__}")
    if len(inputs) != len(graph.inputs) or any(value.name not in inputs for value in graph.inputs):
        raise _wrong_names(graph, inputs)
    sizes: dict[str, tuple[int, str]] = {}
    arrays = []
    for value in graph.inputs:
        array = _converted(value, inputs[value.name])
        if shapes_conflict(array.shape, value.shape):
            raise InputError(
                f"input '{value.name}' has shape {format_shape(array.shape)}; expected {value.type}"
            )
        for symbol, size in zip(value.shape or (), array.shape, strict=False):
            if isinstance(symbol, str):
                first_size, first = sizes.setdefault(symbol, (size, value.name))
                if size != first_size:
                    raise InputError(
                        f"dimension '{symbol}' is {first_size} in input '{first}'"
                        f" but {size} in input '{value.name}'"
                    )
        arrays.append(array)
    return arrays


def _wrong_names(graph: Graph, inputs: Mapping[str, ArrayLike]) -> InputError:
    expected = {value.name: value for value in graph.inputs}
    faults = [
        f"{name!r} is {'internal to the model' if name in graph.tensors else 'not an input'}"
        for name in inputs
        if name not in expected
    ]
    faults += [f"input '{name}' is missing" for name in expected if name not in inputs]
    listed = ", ".join(f"'{name}' ({value.type})" for name, value in expected.items())
    return InputError(f"{', '.join(faults)}; the model takes {listed or 'no inputs'}")


def _converted(value: Value, given: ArrayLike) -> Array:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input '{value.name}' is not an array: {error}") from error
    if array.dtype != value.dtype:
        _check_convertible(value, array, typed=hasattr(given, "dtype"))
    flags = array.flags
    if array.dtype != value.dtype or not (flags.c_contiguous and flags.aligned):
        with np.errstate(over="ignore"):
            array = array.astype(value.dtype, order="C")
    view = array.view()
    view.flags.writeable = False
    return view


def _check_convertible(value: Value, array: Array, typed: bool) -> None:
    """Allow what changes no value. Plain Python numbers have no width, so floats may round."""
    given, wanted = array.dtype, value.dtype
    if given.newbyteorder("=") == wanted or (array.size == 0 and not typed):
        return
    if is_integer(given) and (is_integer(wanted) or (wanted == BOOL and not typed)):
        low, high = (0, 1) if wanted == BOOL else integer_range(wanted)
        for extreme in (int(array.min()), int(array.max())) if array.size else ():
            if not low <= extreme <= high:
                raise InputError(
                    f"input '{value.name}' holds {extreme}, which does not fit {wanted}"
                )
    elif typed or not (is_float(wanted) and given.kind in "iuf"):
        raise InputError(f"input '{value.name}' has type {given}; expected {value.type}")
