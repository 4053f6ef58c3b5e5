"""Runs the type rules again on real shapes, so that no kernel meets operands that do not fit."""

from collections.abc import Sequence

from quantir.runtime.errors import InputError, ModelError, QuantirError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import TensorType, static_shape
from quantir.runtime.limits import reserve
from quantir.runtime.plan.steps import Step


def check_step(step: Step, arrays: Sequence[Array]) -> None:
    """Raise unless the arrays' shapes suit the step and its results are within the limits."""
    known = {
        value: Value(TensorType(value.dtype, array.shape), value.name)
        for value, array in zip(step.inputs, arrays, strict=True)
        if value.constant is None
    }
    for op in step.ops:
        try:
            operands = (known.get(value, value) for value in op.inputs)
            types = op.primitive.result_types(*operands, **op.attributes)
            for result in types:
                if (sizes := static_shape(result.shape)) is not None:
                    reserve(sizes, result.dtype)
        except QuantirError as error:
            # The graph was well typed for all that was known, so the inputs' sizes are at fault.
            kind = InputError if isinstance(error, ModelError) else type(error)
            raise kind(f"{op.where}: {error}") from error
        known.update(zip(op.outputs, map(Value, types), strict=True))
