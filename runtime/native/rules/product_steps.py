"""Steps that call the product kernel. Stored weights are packed once, at load."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import Match, NoMatchError, apply_rules, operation, rule
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.types import Ints, TensorType
from quantir.runtime.ir.uses import Uses
from quantir.runtime.native.calls import Calls, native_step
from quantir.runtime.native.interface import Slot, in_order
from quantir.runtime.native.library import Library
from quantir.runtime.native.packing import Packer
from quantir.runtime.native.programs import Chain
from quantir.runtime.native.rules.epilogues import (
    PRODUCTS,
    FusedProduct,
    Fusions,
    requantization_table,
)
from quantir.runtime.native.rules.products import Form
from quantir.runtime.native.views import UnsuitedError, View
from quantir.runtime.plan.steps import Step

_FEWEST_PIXELS = 16  # with fewer, starting a program for each panel costs more than another pass


def channels_last(rank: int) -> Ints:
    return 0, *range(2, rank), 1


def _try_matrix(x: View | None, order: Ints) -> View | None:
    x = x and x.transpose(order)
    return x and x.reshaped((math.prod(x.shape[:-1]), x.shape[-1]))


def as_matrix(y: View, order: Ints) -> View:
    """[pixels, filters], with the filters side by side."""
    matrix = _try_matrix(y, order)
    if matrix is None or (matrix.shape[1] > 1 and matrix.strides[1] != y.dtype.itemsize):
        raise UnsuitedError
    return matrix


class ProductCall:
    """Describes a fused product's call. `inputs` are the values that vary by run."""

    def __init__(self, packer: Packer, fused: FusedProduct) -> None:
        self._packer, self._fused, product = packer, fused, fused.product
        self._settings = product.settings._replace(result_size=fused.output.dtype.itemsize)
        self.inputs: list[Value] = []
        self.feeds: list[tuple[Slot, Form | None]] = []
        fixed: dict[Slot, Array | None] = {}
        weights = None if product.settings.stacked else product.sources[Slot.WEIGHTS][0].constant
        packed = None
        if weights is not None and not product.in_place:
            packed = packer.prepare(product)
            weights = packed and weights  # otherwise each run packs them, as it does fed ones
        for slot, (value, form) in product.sources.items():
            array = weights if slot is Slot.WEIGHTS else value.constant
            if slot is Slot.INPUT or array is None:
                self.inputs.append(value)
                self.feeds.append((slot, form))
            elif slot is not Slot.WEIGHTS or product.in_place:
                fixed[slot] = form.of_array(array) if form else array
        if fused.residual:
            self.inputs.append(fused.residual)
            self.feeds.append((Slot.RESIDUAL, None))
        if fused.table:
            fixed[Slot.REQUANTIZATION] = requantization_table(fused.table)
        if fused.entries:
            fixed[Slot.ENTRIES] = fused.entries()
        if packed:
            self._settings = self._settings._replace(**packed.changes)
            fixed |= packed.operands
        stored = {slot: Value.of(x).constant for slot, x in fixed.items() if x is not None}
        self._fixed: list[Any] = in_order(stored, Slot)
        self._weight_shape = (
            packed.shape if packed else (product.settings.filters,) * product.in_place
        )
        self.name = f"{'conv' if product.window else 'matmul'} {self._settings.method.name.lower()}"

    def __call__(self, calls: Calls, *given: View, chain: Chain | None = None) -> View:
        """A `chain` takes the product's result, and then what is `given` after its inputs."""
        operands, others = self._fixed.copy(), given[len(self.feeds) :]
        for (slot, form), x in zip(self.feeds, given, strict=False):
            operands[slot] = form.of_view(calls, x) if form and form.of_view else x
        shape = self._lay_out(calls, operands)
        order = (
            channels_last(len(shape)) if self._fused.product.window else tuple(range(len(shape)))
        )
        if residual := operands[Slot.RESIDUAL]:
            # Broadcasting may change the order of quantized addends, which moves ties.
            if residual.shape != shape and (self._fused.table or not residual.broadcast(shape)):
                raise UnsuitedError
            residual = residual.broadcast(shape)
            dense = calls.contiguous(residual.transpose(order))
            operands[Slot.RESIDUAL] = as_matrix(dense, tuple(range(len(shape))))
        further = chain and self._for_program(chain, others, shape, order)
        if chain and further is None:
            y = calls.empty(shape, self._fused.output.dtype, order)
        else:
            y = calls.result(shape, chain.dtype if chain else self._fused.output.dtype, order)
            operands[Slot.PROGRAM] = chain and chain.code
        operands[Slot.OUTPUT] = as_matrix(y, order)
        calls("product", *operands, *further or ())
        return chain(calls, y, *others) if chain and further is None else y

    def _lay_out(self, calls: Calls, operands: list[Any]) -> Ints:
        """Fills in what depends on the input's shape, and gives the result's."""
        product, settings = self._fused.product, self._settings
        x, w_shape, window = operands[Slot.INPUT], self._weight_shape, product.window
        if not w_shape:
            w = operands[Slot.WEIGHTS]
            if settings.stacked:
                stack = np.broadcast_shapes(x.shape[:-2], w.shape[:-2])
                x, w = (each.broadcast(stack + each.shape[-2:]) for each in (x, w))
            operands[Slot.WEIGHTS], w_shape = self._packer.pack(calls, w, product), w.shape
        filters = settings.filters or w_shape[0 if window else -1]
        operands[Slot.SETTINGS], outputs = settings._replace(filters=filters).encoded(
            window, x.shape[2:]
        )
        if window:
            return x.shape[0], filters, *outputs
        *rows, depth = x.shape
        matrices = (math.prod(rows[:-1]), rows[-1]) if settings.stacked else (1, math.prod(rows))
        operands[Slot.INPUT] = calls.reshape(x, (*matrices, depth))
        return *rows, filters

    def _for_program(
        self, chain: Chain, others: Sequence[View], shape: Ints, order: Ints
    ) -> list[View | Array] | None:
        """The chain's other inputs as matrices, if the kernel can run it on each tile."""
        if math.prod(shape[axis] for axis in order[:-1]) < _FEWEST_PIXELS:
            return None
        constants = (View.of(np.asarray(value.constant)) for value in chain.constants)
        found = [_try_matrix(x.broadcast(shape), order) for x in (*others, *constants)]
        return [x for x in found if x] if all(found) else None

    def step(
        self, library: Library, uses: Uses, chain: Chain | None = None,
        ops: Sequence[Op] = (), others: Sequence[Value] = (),
    ) -> Step:  # fmt: skip
        """With a `chain` of further `ops`, which read `others` too."""
        product, slow = self._fused.product, ""
        if product.sources[Slot.WEIGHTS][0].constant is None:
            slow = _why_slow(
                next(x for x in product.ops if Trait.PRODUCT in x.primitive.traits), uses
            )

        def describe(calls: Calls, *given: View) -> View:
            return self(calls, *given, chain=chain)

        every, inputs = (*product.ops, *ops), [*self.inputs, *others]
        step = native_step(library, self.name, every, inputs, describe, slow=slow)
        forms = [form.of_array if form and not form.of_view else None for _, form in self.feeds]
        if not any(forms):
            return step
        return replace(step, function=_after_numpy(library, self.name, forms, describe), bind=None)


def _after_numpy(
    library: Library, name: str, forms: Sequence[Callable[[Array], Array] | None],
    describe: Callable[..., View],
) -> Callable[..., Any]:  # fmt: skip
    """Some operands come at run time in a form that only numpy can change into the kernel's."""

    def run(*given: Array) -> Any:
        arrays = [form(x) if form else x for form, x in zip(forms, given, strict=False)]
        arrays += given[len(forms) :]
        inputs = [Value(TensorType(x.dtype, None)) for x in arrays]
        return native_step(library, name, (), inputs, describe).function(*arrays)

    return run


def _is_expanded(value: Value, uses: Uses, room: int = 16) -> bool:
    """Whether each run computes the value from stored tensors."""
    op = uses.producers.get(value) if room else None
    inputs = op.inputs if op else ()
    return bool(inputs) and all(
        v.constant is not None or _is_expanded(v, uses, room - 1) for v in inputs
    )


def _why_slow(op: Op, uses: Uses) -> str:
    """Why a product has no native kernel, or one that cannot use its weights as they are stored."""
    misses: list[str] = []
    product = apply_rules(PRODUCTS, op, uses, misses=misses)
    if product is None or (misses and not product.settings.bits):
        return next(iter(misses), "")
    if not _is_expanded(weights := product.sources[Slot.WEIGHTS][0], uses):
        return ""
    made = uses.producers[weights].primitive
    return f"each run computes the weights again: no kernel reads them through this {made}"


@rule(operation())
def fused_product(packer: Packer, fusions: Fusions, library: Library, match: Match) -> Step | None:
    op, uses = match.root, match.uses
    if fused := fusions.ending_in(op, uses):
        return ProductCall(packer, fused).step(library, uses)
    if Trait.PRODUCT in op.primitive.traits and (reason := _why_slow(op, uses)):
        raise NoMatchError(reason)
    return None
