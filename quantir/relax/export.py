"""From a model to a Relax module. Choosing what is written needs no TVM."""

import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import quantir
from quantir import Limits, QuantirError, UnsupportedError, ir, legalizing
from quantir.ir import primitives as p

Shapes = Mapping[str, int | Sequence[int]]
TABLE = {
    p.ADD: "R.add", p.SUB: "R.subtract", p.MUL: "R.multiply", p.POW: "R.power", p.ABS: "R.abs",
    p.EQUAL: "R.equal", p.LESS: "R.less", p.WHERE: "R.where", p.AND: "R.bitwise_and",
    p.OR: "R.bitwise_or", p.XOR: "R.bitwise_xor", p.FLOOR: "R.floor", p.ROUND: "R.round",
    p.SQRT: "R.sqrt", p.EXP: "R.exp", p.LOG: "R.log", p.SIN: "R.sin", p.COS: "R.cos",
    p.ATAN: "R.atan", p.ERF: "R.erf", p.SIGMOID: "R.sigmoid", p.TRANSPOSE: "R.permute_dims",
    p.DIV: "divide", p.MOD: "divide", p.MAX: "extreme", p.MIN: "extreme", p.TANH: "tanh",
    p.CAST: "cast", p.BITCAST: "bitcast", p.UNPACK: "unpack", p.SHAPE: "track", p.PAD: "pad",
    p.RESHAPE: "reshape", p.BROADCAST: "broadcast", p.CONCAT: "concat", p.SLICE: "slice_",
    p.RANGE: "range_", p.GATHER: "gather", p.GATHER_ND: "gather_nd", p.SCATTER_ND: "scatter_nd",
    p.NONZERO: "nonzero", p.TOP_K: "top_k", p.MATMUL: "matmul", p.CONV: "conv", p.CHECK: "check",
    p.MATMUL_INTEGER: "integer_product", p.CONV_INTEGER: "integer_product", p.REDUCE: "reduce",
    p.MAX_POOL: "max_pool", p.AVERAGE_POOL: "average_pool", p.CUMULATE: "cumulate",
    p.SOFTMAX: "softmax", p.IF: "if", p.LOOP: "loop",
}  # fmt: skip
"""An elementwise operator of Relax, or the function that spells it. `_refusal` has exceptions."""


def to_relax(source: Any, *, shapes: Shapes | None = None, limits: Limits | None = None) -> Any:
    """A `tvm.IRModule`, whose function "main" takes the inputs in the model's order.

    It gives a tensor, or a tuple of several. `source` is what `load` takes. The sizes that
    `shapes` does not fix are symbolic.
    """
    if not importlib.util.find_spec("tvm"):
        raise QuantirError("writing Relax needs quantir's extra 'tvm': see docs/installing.md")
    selection = select(quantir.from_onnx(source, shapes=shapes, limits=limits))
    selection.check()
    from quantir.relax.functions import write_module  # noqa: PLC0415 (an optional extra)

    return write_module(selection.graph)


def select(graph: ir.Graph) -> legalizing.Selection:
    """The graph that would be written. Unlike in `legalizing.select`, sizes and loops stay open."""
    graph = ir.rewrite(ir.decompose(graph, TABLE.keys() - p.CORE), legalizing.rounded_products)
    rules = *legalizing.conversions, legalizing.narrow_floats_by_table, legalizing.halves_in_float32
    graph = legalizing.legalize(graph, *rules, _decompose)
    found = legalizing.Selection("Relax", graph)
    for op in graph.walk():
        if reason := _refusal(op):
            found.refused.setdefault(legalizing.node_of(op), reason)
    for value in () if found.refused else (*graph.inputs, *graph.outputs):
        if value.shape is None or value.dtype.names or is_narrow(value.dtype):
            raise UnsupportedError(f"{value.label} is {value.type}, which TVM cannot be handed")
    return found


@ir.rule(ir.operation())
def _decompose(b: ir.Builder, match: ir.Match) -> tuple[ir.Value, ...] | None:
    return b.decompose(match.root, exact=False) if _refusal(match.root) else None


def is_narrow(dtype: Any) -> bool:
    """Whether TVM cannot compute in the type, so that each element travels in a byte."""
    return dtype.itemsize == 1 and dtype.name not in ("bool", "int8", "uint8")


def _refusal(op: ir.Op) -> str | None:
    primitive, x, y = op.primitive, op.inputs[0] if op.inputs else op.output, op.output
    if reason := legalizing.left_open(op):
        return reason
    if primitive not in TABLE:
        return f"no Relax is written for {primitive}"
    window = op.attribute("window")
    moves = primitive is p.WHERE or primitive.traits & (ir.Trait.MOVES | ir.Trait.CONVERTS)
    faults = {
        f"TVM does not compute in {x.dtype}": is_narrow(x.dtype) and not moves,
        "Relax has no windows of more than three axes": window and window.rank > 3,
        "it counts its padding, but not what ceil_mode adds": op.attribute("count_pads")
        and window.ceil_mode and any(window.pads),
        "TVM sorts no uint64": primitive is p.TOP_K and x.dtype == np.uint64,
        "TVM's would lose NaN": op.attribute("combine") in (p.Combine.MAX, p.Combine.MIN)
        and "float" in x.dtype.name,
        "Relax has no powers of integers": primitive is p.POW and x.dtype.kind in "iu",
        "its index tuples may be empty": primitive in (p.GATHER_ND, p.SCATTER_ND)
        and not (isinstance(depth := op["indices"].dim(-1), int) and depth),
        f"TVM does not convert {x.dtype} to {y.dtype}": primitive is p.CAST
        and any(is_narrow(each.dtype) and "float" in each.dtype.name for each in (x, y)),
        "its elements cross bytes": primitive is p.UNPACK and "float6" in y.dtype.name,
        "Relax's log_softmax loses the small terms": op.attribute("log"),
    }  # fmt: skip
    return next((reason for reason, applies in faults.items() if applies), None)
