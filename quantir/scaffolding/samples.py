"""The expression that makes one input of a generated test."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, numpy_helper

from quantir.runtime.errors import DATA_ERRORS
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.dtypes import Array, DType, integer_range, is_float, is_integer
from quantir.runtime.ir.types import TensorType
from quantir.scaffolding.schemas import Port, role_of

_PREFERRED = (dtypes.FLOAT32, dtypes.INT64, dtypes.INT32, dtypes.UINT8, dtypes.INT8)
_MOST_COPIED = 8  # so few may be axes, sizes or factors, which cannot be drawn


@dataclass(frozen=True)
class Sample:
    """Random data of the type that a model declares, or else of one that the schema allows."""

    port: Port
    declared: TensorType | None = None
    stored: TensorProto | None = None

    @property
    def dtype(self) -> DType:
        if self.declared and self.declared.dtype.names is None:
            return self.declared.dtype
        allowed = self.port.dtypes or _PREFERRED
        return next((dtype for dtype in _PREFERRED if dtype in allowed), allowed[0])

    @property
    def shape(self) -> tuple[int, ...]:
        if self.declared and self.declared.shape is not None:
            return tuple(dim if isinstance(dim, int) else 2 for dim in self.declared.shape)
        return () if role_of(self.port.name) else (3, 4)

    def __str__(self) -> str:
        name = self.dtype.name
        dtype = f"np.{name}" if hasattr(np, name) else f'"{name}"'
        shape, role, values = self.shape, role_of(self.port.name), self._values()
        if is_integer(self.dtype) and self.dtype.itemsize <= 2:
            low, high = integer_range(self.dtype)
            if role == "zero_point" or (self.stored and len(shape) < 2):
                margin = (high - low) * 15 // 32  # one far from the middle saturates every result
                low, high = low + margin, high - margin
            drawn = f"rng.integers({low}, {high + 1}, {shape})"
        elif values is not None and values.size <= _MOST_COPIED and values.ndim < 2:
            listed = ", ".join(map(str, values.flat))
            return f"np.array({f'[{listed}]' if values.ndim else listed}, {dtype})"
        elif values is not None and is_float(self.dtype):
            drawn = f"rng.uniform({float(values.min()):.4g}, {float(values.max()):.4g}, {shape})"
        elif values is not None:
            drawn = f"rng.integers({int(values.min())}, {int(values.max()) + 1}, {shape})"
        elif is_float(self.dtype):
            drawn = f"rng.uniform(0.01, 0.03, {shape})" if role else f"rng.standard_normal({shape})"
        else:
            drawn = f"rng.integers(0, 2, {shape})"
        return f"{drawn}.astype({dtype})"

    def _values(self) -> Array | None:
        """The model's own, if they are few enough to lie in its file, and all finite."""
        if self.stored and not self.stored.external_data:
            with suppress(*DATA_ERRORS):
                values = numpy_helper.to_array(self.stored)
                return values if values.size and np.isfinite(values).all() else None
        return None
