"""The forms of GroupQueryAttention's cache: quantized, and sliding with its window."""

from collections.abc import Sequence
from typing import NamedTuple

from quantir.op_converters.shared.checks import at_most, checked
from quantir.op_converters.shared.unpacking import unpack_codes
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, UnsupportedError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, INT8, INT32, UINT4, UINT8
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype
from quantir.runtime.ir.types import element_count


class _Codes(NamedTuple):
    """Symmetric codes: int8, or 4 bits with 8 added, two to a byte and the low half first."""

    scale: Value
    blocks: p.Blocks
    size: int | None
    """Of a head, if its codes are packed."""

    @staticmethod
    def of(b: Builder, x: Value, scale: Value | None, kind: str, bits: int) -> "_Codes":
        """For the keys or the values `x`, which are in heads."""
        check_choice("kv_cache_bit_width", bits, [4, 8])
        if scale is None:
            raise ModelError("a quantized cache needs k_scale and v_scale")
        check_dtype(scale, [FLOAT32], "the cache's scale")
        size = x.size(3) if bits == 4 else None
        if size and size % 2:
            raise ModelError(f"a 4-bit cache needs an even head size, not {size}")
        if kind == "PER_TENSOR":
            return _Codes(b.scalar(scale, "a PER_TENSOR scale"), (), size)
        counts = element_count(scale.shape), element_count((x.dim(1), x.dim(3)))
        if None not in counts and counts[0] != counts[1]:
            raise ModelError(f"a PER_CHANNEL scale needs {counts[1]} elements, not {counts[0]}")
        scale = b.reshape(scale, [b.dim(x, 1), b.dim(x, 3)])
        return _Codes(scale, ((1, 1), (3, 1)), size)

    def _zero_point(self, b: Builder) -> Value:
        return b.constant(8, UINT4) if self.size else b.constant(0, INT8)

    def encode(self, b: Builder, x: Value) -> Value:
        """ONNX Runtime multiplies by the reciprocal, and takes that of 0 to be 1."""
        inverse = b.div(1, b.where(b.equal(self.scale, 0), b.like(1, self.scale), self.scale))
        scaled = b.mul(b.cast(x, FLOAT32), b.unsqueeze(inverse, [1]) if self.blocks else inverse)
        codes = b.quantize(scaled, b.like(1, scaled), self._zero_point(b))
        if not self.size:
            return codes
        low, high = (b.slice(b.cast(codes, INT32), 3, half, step=2) for half in (0, 1))
        return b.cast(b.add(low, b.mul(high, 16)), UINT8)

    def decode(self, b: Builder, stored: Value) -> Value:
        check_choice("the cache's type", stored.dtype.name, ["uint8" if self.size else "int8"])
        if self.size:
            fits = b.equal(b.dim(stored, 3), self.size // 2)
            stored = checked(b, stored, fits, "a 4-bit cache must have half the head size")
            stored = unpack_codes(b, stored, 4, self.size)
        return b.dequantize(stored, self.scale, self._zero_point(b), self.blocks)


class Cache(NamedTuple):
    """Each field holds the keys' and then the values'. The rows are as the cache stores them."""

    new: Sequence[Value]
    past: Sequence[Value]
    codes: Sequence[_Codes]
    """Empty unless it is quantized."""

    @staticmethod
    def of(
        b: Builder, new: Sequence[Value], past: Sequence[Value | None],
        scales: Sequence[Value | None], kind: str, bits: int,
    ) -> "Cache":  # fmt: skip
        codes = []
        if kind == "NONE":
            check_choice("kv_cache_bit_width", bits, [0])
            if any(old and old.dtype != x.dtype for old, x in zip(past, new, strict=True)):
                raise UnsupportedError("a cache that is not quantized must have the query's type")
        else:
            codes = [_Codes.of(b, x, s, kind, bits) for x, s in zip(new, scales, strict=True)]
            new = [each.encode(b, x) for each, x in zip(codes, new, strict=True)]
        earlier = [old or b.slice(x, 2, 0, 0) for old, x in zip(past, new, strict=True)]
        return Cache(new, earlier, codes)

    def reals(self, b: Builder) -> list[Value]:
        """The new rows, then the past ones. Attention sees even the new ones as they are stored."""
        rows = [*self.new, *self.past]
        return [self.codes[i % 2].decode(b, x) for i, x in enumerate(rows)] if self.codes else rows

    def updated(self, b: Builder, *span: Value) -> list[Value]:
        pairs = zip(self.past, self.new, strict=True)
        return [b.emit(p.UPDATE_CACHE, *pair, *span) for pair in pairs]


def evicted_rows(b: Builder, tokens: Value, capacity: Value, window: int) -> Value:
    """How many of a sequence's tokens a sliding cache has lost. It frees all spare rows at once."""
    message = "a sliding cache must have at least local_window_size rows"
    spare = b.sub(checked(b, capacity, at_most(b, window, capacity), message), window - 1)
    excess = b.clamp(b.sub(tokens, capacity), 0)
    return b.mul(b.div(b.add(excess, b.sub(spare, 1)), spare), spare)
