"""Steps that call the product kernel: weights are packed once, and geometry once per size."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from quantir.runtime.ir.dtypes import FLOAT32, Array
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.types import Ints
from quantir.runtime.ir.uses import Uses
from quantir.runtime.native.epilogues import FusedProduct, find_fused_product
from quantir.runtime.native.library import Library, empty
from quantir.runtime.native.packing import Packer
from quantir.runtime.native.products import Method, Settings, Slot
from quantir.runtime.plan.steps import Step, run_ops
from quantir.runtime.primitives.window import Window

_PACKED = (Method.CODES, Method.FLOATS, Method.DEPTHWISE)
_SETTINGS, _INPUT, _OUTPUT, _WEIGHTS, _RESIDUAL = (
    int(Slot[name]) for name in ("SETTINGS", "INPUT", "OUTPUT", "WEIGHTS", "RESIDUAL")
)


def requantization_table(rows: tuple[Array, ...]) -> Array:
    table = np.empty((len(rows), max(row.size for row in rows)), FLOAT32)
    for index, row in enumerate(rows):
        table[index] = row
    return table


def _geometry(
    settings: Settings, window: Window | None
) -> Callable[[Ints, Ints], tuple[Array, Ints, Ints | None]]:
    """From the shapes of input and weights: the settings, the output's shape, and the input's."""

    @lru_cache(maxsize=8)
    def geometry(x: Ints, w: Ints) -> tuple[Array, Ints, Ints | None]:
        filters = settings.filters or w[0 if window else -1]
        encoded, outputs = settings._replace(filters=filters).encoded(window, x[2:])
        if window:
            return encoded, (x[0], *outputs, filters), None
        stack = math.prod(x[:-2])
        rows = (stack, x[-2]) if settings.stacked else (1, stack * x[-2])
        return encoded, (*x[:-1], filters), (*rows, x[-1])

    return geometry


def _launcher(
    library: Library, packer: Packer, fused: FusedProduct
) -> tuple[Method, list[Value], Callable[..., Any]]:
    """The method, the values that vary by run, and a function of their arrays and the residual."""
    product, dtype = fused.product, fused.output.dtype
    settings, window = product.settings, product.window
    template: list[Any] = [None] * len(Slot)
    inputs, feeds = [], []
    for slot, (value, prepare) in product.sources.items():
        if value.constant is None:
            inputs.append(value)
            feeds.append((int(slot), prepare))
        else:
            template[slot] = prepare(value.constant) if prepare else value.constant
    if fused.table:
        template[Slot.REQUANTIZATION] = requantization_table(fused.table)
    stored, pack = template[_WEIGHTS], None
    panels = stored
    if settings.method in _PACKED and (stored is None or settings.stacked):
        pack = partial(packer.pack, product=product)
    elif settings.method in _PACKED:
        changes, prepared = packer.prepare(product)
        settings, panels = settings._replace(**changes), prepared[Slot.WEIGHTS]
        for slot in prepared.keys() - {Slot.WEIGHTS}:
            template[slot] = prepared[slot]
    kernel, geometry = library("product"), _geometry(settings, window)
    rank = window.rank + 2 if window else 0
    to_last, to_first = (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))
    stacked = settings.stacked

    def launch(*arrays: Array) -> Any:
        operands = template.copy()
        for (slot, prepare), array in zip(feeds, arrays):  # noqa: B905 (a residual is left over)
            operands[slot] = prepare(array) if prepare else array
        x, w = operands[_INPUT], operands[_WEIGHTS]
        if stacked and x.shape[:-2] != w.shape[:-2]:
            stack = np.broadcast_shapes(x.shape[:-2], w.shape[:-2])
            x, w = (np.broadcast_to(array, stack + array.shape[-2:]) for array in (x, w))
        operands[_SETTINGS], shape, rows = geometry(x.shape, w.shape)
        if len(arrays) > len(feeds):
            residual = arrays[-1].transpose(to_last) if window else arrays[-1]
            if residual.shape != shape:
                return None
            operands[_RESIDUAL] = np.ascontiguousarray(residual)
        operands[_INPUT] = x if window else x.reshape(rows)
        operands[_WEIGHTS] = w = pack(w) if pack else panels
        operands[_OUTPUT] = result = empty(shape, dtype)
        if w is None or not kernel(*operands):
            return NotImplemented
        return result.transpose(to_first) if window else result

    return settings.method, inputs, launch


def fused_product(library: Library, packer: Packer, op: Op, uses: Uses) -> Step | None:
    fused = find_fused_product(op, uses)
    if fused is None:
        return None
    ops = fused.product.ops
    kind = "conv" if fused.product.window else "matmul"
    method, inputs, launch = _launcher(library, packer, fused)
    name = f"native {kind} {method.name.lower()}"
    residual, plain = fused.residual, fused.plain
    if residual is None or plain is None:
        return Step(name, ops, tuple(inputs), launch)

    def launch_with_residual(*arrays: Array) -> Any:
        result = launch(*arrays)
        if result is not None:
            return result
        result = launch_plain()(*arrays[:-1])  # the addend broadcasts, so it is added afterwards
        if result is NotImplemented:
            return result
        return run_ops(ops[len(plain.product.ops) :], {plain.output: result, residual: arrays[-1]})

    @lru_cache(maxsize=1)
    def launch_plain() -> Callable[..., Any]:
        return _launcher(library, packer, plain)[2]

    return Step(name, ops, (*inputs, residual), launch_with_residual)
