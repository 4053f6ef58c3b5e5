"""Writes weights that are quantized in blocks: for ONNX Runtime's operators, or standard ones."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from quantir.exporter.editing import Editor
from quantir.exporter.products import with_zeros
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import INT8, UINT4, UINT8, Array
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import TensorType, with_dim
from quantir.runtime.primitives.casting import write_elements

_INT4 = np.dtype(ml_dtypes.int4)


@dataclass(frozen=True)
class Blockwise:
    """A matrix with a scale for each run of `block_size` in a row. The last run may be short."""

    name: str
    codes: Array
    """[rows, columns] of uint8, whatever the number of bits."""
    scale: Array
    """[rows, blocks], in the type of the matrix."""
    zero_point: Array | None
    """None stands for the middle code."""
    bits: int
    block_size: int

    def real(self) -> Array:
        offset = 2 ** (self.bits - 1) if self.zero_point is None else self.zero_point
        operands = self.codes, self.scale, np.asarray(offset, UINT8)
        return np.asarray(p.DEQUANTIZE.compute(*operands, blocks=((0, 1), (1, self.block_size))))

    def whole(self) -> Array:
        """The codes, filled up to whole blocks."""
        return np.pad(self.codes, [(0, 0), (0, -self.codes.shape[1] % self.block_size)])

    def packed(self, codes: Array) -> Array:
        """Each row in whole bytes, low bits first."""
        if self.bits == 8:
            return codes
        even = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
        return np.asarray(even[:, ::2] | even[:, 1::2] << 4)


def write_dequantized_product(w: Editor, x: Value, matrix: Blockwise) -> Value:
    """`x` times the transposed matrix, as DequantizeLinear and MatMul."""
    name, codes, zero_point = matrix.name, matrix.whole().T, None
    if matrix.zero_point is None:  # signed codes need none
        codes = (codes ^ 2 ** (matrix.bits - 1)).view(_INT4 if matrix.bits == 4 else INT8)
    else:
        codes = codes.view(UINT4 if matrix.bits == 4 else UINT8)
        zero_point = w.weight(f"{name}_zero_point", matrix.zero_point.T.view(codes.dtype))
    inputs = w.weight(name, codes), w.weight(f"{name}_scale", matrix.scale.T), zero_point
    types, size = [TensorType(matrix.scale.dtype, codes.shape)], matrix.block_size
    (real,) = w.nodes("DequantizeLinear", *inputs, types=types, axis=0, block_size=size)
    return w.matmul(with_zeros(w, x, len(codes) - matrix.codes.shape[1]), real)


def write_nbits_product(w: Editor, x: Value, matrix: Blockwise) -> Value:
    """The same as MatMulNBits."""
    rows, columns = matrix.codes.shape
    return w.contrib(
        "MatMulNBits", x, *_contrib_operands(w, matrix),
        result=replace(x.type, shape=x.shape and with_dim(x.shape, -1, rows)),
        K=columns, N=rows, bits=matrix.bits, block_size=matrix.block_size,
    )  # fmt: skip


def write_dequantized_rows(w: Editor, table: Blockwise, indices: Value) -> Value:
    """Gathers bytes and dequantizes only those, since runtimes cannot gather 4-bit elements."""
    columns = table.codes.shape[1]

    def rows(role: str, array: Array) -> Value:
        return w.gather(w.weight(f"{table.name}{role}", array), indices, 0)

    codes, scale = rows("", table.packed(table.codes)), rows("_scale", table.scale)
    if table.bits == 4:
        codes = write_elements(w, codes, UINT4, columns)
    blocks = w.constant(np.arange(columns) // table.block_size)
    offset = w.like(2 ** (table.bits - 1), scale)
    if table.zero_point is not None:
        offset = w.gather(w.cast(rows("_zero_point", table.zero_point), scale.dtype), blocks, -1)
    return w.mul(w.sub(w.cast(codes, scale.dtype), offset), w.gather(scale, blocks, -1))


def write_nbits_rows(w: Editor, table: Blockwise, indices: Value) -> Value:
    """GatherBlockQuantized, on what MatMulNBits would store, so that tied weights stay tied."""
    rows, columns = table.codes.shape
    if columns % table.block_size:  # its rows cannot be padded
        return write_dequantized_rows(w, table, indices)
    data, *parameters = _contrib_operands(w, table)
    flat = TensorType(UINT8, (rows, columns * table.bits // 8))
    (data,) = w.nodes("Reshape", data, w.sizes([rows, -1]), types=[flat])
    shape = None if indices.shape is None else (*indices.shape, columns)
    return w.contrib(
        "GatherBlockQuantized", data, indices, *parameters,
        result=TensorType(table.scale.dtype, shape),
        bits=table.bits, block_size=table.block_size, gather_axis=0, quantize_axis=1,
    )  # fmt: skip


def _contrib_operands(w: Editor, matrix: Blockwise) -> tuple[Value, Value, Value | None]:
    name, offsets = matrix.name, matrix.zero_point
    return (
        w.weight(name, matrix.packed(matrix.whole()).reshape(*matrix.scale.shape, -1)),
        w.weight(f"{name}_scale", matrix.scale),
        None if offsets is None else w.weight(f"{name}_zero_point", matrix.packed(offsets)),
    )
