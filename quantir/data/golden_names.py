"""Names what ONNX does not: the sums of integer products, and the fixed-point constants."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from itertools import count

from quantir.runtime import primitives as p
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.uses import Uses, needed_ops

_PRODUCTS = (p.MATMUL_INTEGER, p.CONV_INTEGER)
_FACTOR = ("multiplier", "shift")


def accumulators(graph: Graph, dumped: Container[str] = ()) -> dict[str, dict[str, Value]]:
    """By each node's first output: its sums, as OUTPUT:accumulator, OUTPUT:accumulator2, ...

    Older dumps also number the bare sums of a layer whose bias is cut back, and so have a name
    more. Where `dumped` has that name, their numbering is used.
    """
    found, uses = {}, Uses(graph)
    for node, products in _products(graph).items():
        numbered = (f"{node}:accumulator{n if n > 1 else ''}" for n in count(1))
        free = (name for name in numbered if name not in graph.tensors)
        names = [next(free) for _ in products]
        sums = [
            _shaped(op, uses)
            for op in products
            if names[-1] in dumped or not _is_bare(op, products)
        ]
        found[node] = dict(zip(names, sums, strict=False))
    return found


def every_tensor(graph: Graph, dumped: Container[str] = ()) -> dict[str, Value]:
    """The ONNX tensors, the accumulators and a lowered graph's constants, by name."""
    sums = {name: v for named in accumulators(graph, dumped).values() for name, v in named.items()}
    return {**graph.tensors, **sums, **fixed_point_constants(graph)}


def fixed_point_constants(graph: Graph) -> dict[str, Value]:
    """OUTPUT:multiplier, :shift, :table, :exponentials, and :input_shift and so on for addends."""
    found: dict[str, Value] = {}
    makers = Uses(graph).producers
    for op in graph.ops:
        if op.primitive is p.TABLE:
            constants = [("table", op["entries"])]
        elif op.primitive in (p.INTEGER_SOFTMAX, p.WIDE_SOFTMAX):
            constants = [("exponentials", op["exponentials"])]
        elif op.primitive is p.RESCALE and op.attributes["scales"]:
            constants = [(name, op[name]) for name in _FACTOR]
        elif op.primitive in (p.ADD, p.SUB):  # by operand, since a layout may reorder the rescales
            addends = filter(None, (_lifted(value, makers) for value in op.inputs))
            constants = [(f"input_{name}", addend[name]) for addend in addends for name in _FACTOR]
        else:
            continue
        for kind, value in constants if op.origin else ():
            names = (
                f"{op.origin and op.origin.output}:{kind}{n if n > 1 else ''}" for n in count(1)
            )
            found[next(n for n in names if n not in found and n not in graph.tensors)] = value
    return found


def _lifted(addend: Value, makers: Mapping[Value, Op]) -> Op | None:
    """The rescale that brought an addend to its sum's scale."""
    while (op := makers.get(addend)) and Trait.REARRANGES in op.primitive.traits:
        addend = op.inputs[0]
    return op if op and op.primitive is p.RESCALE and op.attributes["left_shift"] else None


def _products(graph: Graph) -> dict[str, list[Op]]:
    products = defaultdict(list)
    for op in needed_ops(graph.ops, graph.tensors.values()):
        if op.primitive in _PRODUCTS and op.origin is not None:
            products[op.origin.output].append(op)
    return products


def _shaped(op: Op, uses: Uses) -> Value:
    """A convolution with an open kernel is a matrix product, which is then shaped as an image."""
    is_open = op.primitive is p.MATMUL_INTEGER and op.origin and "Conv" in op.origin.op_type
    shaping = [each for each in uses.readers(op.output) if each.primitive is p.RESHAPE]
    return shaping[0].output if is_open and shaping else op.output


def _is_bare(op: Op, others: Sequence[Op]) -> bool:
    """Sums that serve only the float result, to which a bias too large for int32 is added whole."""
    return any("bias" in other.operands and other.inputs[:-1] == op.inputs for other in others)
