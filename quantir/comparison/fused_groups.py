"""Which parts of the graph as written have been fused into integer operations."""

from dataclasses import dataclass, field

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import INT32, Array
from quantir.runtime.ir.graph import Graph, Op, Origin, Value
from quantir.runtime.ir.uses import Uses


@dataclass
class FusedGroups:
    operators: dict[str, Origin] = field(default_factory=dict)
    """By the output of each group's QuantizeLinear: the node that it was fused with."""
    floats: set[Value] = field(default_factory=set)
    """The written graph's values that an integer kernel need never compute."""
    biases: dict[Value, Array] = field(default_factory=dict)
    """What became of the written graph's int32 biases. Fusion may cut one back to fit."""


def fused_groups(written: Graph, fused: Graph) -> FusedGroups:
    groups, before, after = FusedGroups(), Uses(written).producers, Uses(fused).producers
    for quantize in written.ops:
        if quantize.primitive is not p.QUANTIZE or (node := quantize.origin) is None:
            continue
        maker = after.get(fused.tensors[node.output]) if node.output in fused.tensors else None
        if node.op_type != "QuantizeLinear" or maker is None or maker.origin is None:
            continue
        if maker.origin.op_type == "QuantizeLinear":
            continue
        groups.operators[node.output] = maker.origin
        pending, bias = [quantize.inputs[0]], _bias_behind(maker, after)
        while pending:
            if (op := before.get(pending.pop())) is None or op.output.dtype != quantize.inputs[
                0
            ].dtype:
                continue
            groups.floats.add(op.output)
            if op.primitive is not p.DEQUANTIZE:
                pending += op.inputs
            elif op.inputs[0].dtype == INT32 and bias is not None:
                groups.biases[op.inputs[0]] = bias
    return groups


def _bias_behind(op: Op | None, producers: dict[Value, Op]) -> Array | None:
    while op is not None and op.primitive in (p.MIN, p.MAX, p.REQUANTIZE):
        op = producers.get(op.inputs[0])
    summing = op is not None and op.primitive in (p.CONV_INTEGER, p.MATMUL_INTEGER)
    return op.inputs[4].constant if op and summing and len(op.inputs) > 4 else None
