"""A file of version 1 can list convolutions of open kernel size, now gathers and a product."""

from collections.abc import Iterator

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import is_float
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.types import TensorType
from quantir.runtime.ir.uses import Uses


def open_convolutions(graph: Graph, uses: Uses) -> Iterator[tuple[Op, list[Op]]]:
    """Each as the one operation that a file's limits are about, and those that it stands for."""
    for product in graph.ops:
        operator = product.origin and product.origin.op_type
        if product.primitive not in (p.MATMUL, p.MATMUL_INTEGER):
            continue
        if operator not in ("Conv", "FusedConv", "ConvInteger", "QLinearConv"):
            continue
        ops = [op for op in graph.ops if op.origin == product.origin]
        filters, reshape = product["x"], uses.made_by(product["x"], p.RESHAPE)
        w, group = reshape["x"] if reshape else filters, {"group": filters.dim(0)}
        if product.primitive is p.MATMUL:  # which may be wider than the node
            x = Value(TensorType(ops[-1].output.dtype, w.shape))
            yield Op(p.CONV, (x, x, x), group, (x,)), ops
        else:
            _, w_zero_point, x, x_zero_point, *bias = product.inputs
            operands = x, x_zero_point, w, w_zero_point, *bias
            own = [op for op in ops if _makes_sums(op, w.rank)]
            yield Op(p.CONV_INTEGER, operands, group, product.outputs), own


def _makes_sums(op: Op, rank: int) -> bool:
    """Not what scales them, or turns the image."""
    scales = op.primitive is p.RESCALE or any(is_float(x.dtype) for x in (*op.inputs, op.output))
    return not scales and not (op.primitive is p.TRANSPOSE and op.output.rank == rank)
