"""Writes some of a float model's nodes anew, where they cannot be quantized as they are."""

from quantir.exporter.editing import Editor, origins_of
from quantir.exporter.patterns import resize_along_all_axes
from quantir.legalizing.loops import unroll_loops
from quantir.quantizer.options import Options
from quantir.quantizer.planning.integer_plan import IntegerPlan
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.quantizer.planning.plan import Plan
from quantir.quantizer.planning.steps import Role
from quantir.quantizer.schemes.integer_only import NO_INTEGER_FORM
from quantir.runtime import primitives as p
from quantir.runtime.errors import UnsupportedError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import is_float
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.patterns import Match, Rule, constant, operation, rule, scalar
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.types import static_shape
from quantir.runtime.ir.uses import Uses
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.passes.driver import applying, run_passes, until_stable
from quantir.runtime.passes.folding import fold_constants

_LAYER = operation([p.CONV, p.MATMUL], "x", constant("w"))
_GATE = p.DIV("x", p.ADD(p.EXP(), scalar(rank=8))).shared()
"""A sigmoid that is spelled out. Its divisor spans more than any codes do."""


def respelled(network: Network, options: Options) -> Network:
    """A layer inside a larger node, such as an Einsum or a FusedConv, becomes a node of its own.

    With `integer_only` each piece of arithmetic does, since it needs its own scale.
    """
    excluded = dict.fromkeys(network.select(options.exclude, "exclude"), "")
    graphs = {}
    for node in Plan(network, excluded).float_nodes().keys() - excluded.keys():
        if parts := _with_layer(node):
            graphs[node] = parts
    if options.scheme == "static":
        graphs |= {node: _graph(node) for node in network.nodes if _lists_axes(node)}
    if options.integer_only:
        plan = IntegerPlan(network, excluded)
        kinds = Role.OTHER, Role.AVERAGE_POOL
        steps = (node for node, step in plan.steps.items() if step.kind in kinds)
        several = (node for node in plan.float_nodes() if node.result is None)
        for node in (*steps, *several):
            if node not in excluded and (parts := _parts(node)):
                graphs.setdefault(node, parts)
    if not graphs:
        return network
    w = Editor.of(network.file, network.graph, [resize_along_all_axes])
    for node in network.nodes:
        w.origin = node.origin
        if graph := graphs.get(node):
            operands = [w.tensor(str(node.name_of(value))) for value in graph.inputs]
            taken = set(operands)
            for name, value in zip(graph.output_names, w.inline(graph, operands), strict=True):
                is_new = value not in taken and value.constant is None
                w.define(
                    name, value if is_new else w.nodes("Identity", value, types=[value.type])[0]
                )
                taken.add(value)
        else:
            w.keep(node.proto)
    serializer = w.serializer(network.graph)
    network, origins = Network.read(serializer.file()), dict(origins_of(serializer))
    for node in network.nodes:
        node.whole = origins[node.key]
    return network


def _lists_axes(node: SourceNode) -> bool:
    """ONNX Runtime overlooks these lists when it puts a quantized model's channels last."""
    if node.origin.operator == "Pad":
        return any(node.proto.input[3:])
    return node.origin.operator == "Resize" and any(a.name == "axes" for a in node.proto.attribute)


def _graph(node: SourceNode) -> Graph:
    network = node.network
    names = [x for x in node.proto.output if x and (network.readers[x] or x in network.outputs)]
    outputs = tuple(network.tensors[name] for name in names)
    read = *(value for op in node.ops for value in op.inputs), *outputs
    inputs = tuple({x: None for x in read if x.constant is None and x not in node.uses.producers})
    return Graph(inputs, tuple(node.ops), outputs, tuple(names))


def _with_layer(node: SourceNode) -> Graph | None:
    """Its operations, if one is a layer. Attention and recurrence run faster as they are."""
    products = [op for op in node.ops if Trait.PRODUCT in op.primitive.traits]
    is_plain = all(op.primitive is not p.COL2IM and not op.subgraphs() for op in node.ops)
    if node.result is None or len(products) != 1 or not is_plain:
        return None
    graph = run_passes(_graph(node), [applying(_einsum_in_parts), fold_constants, remove_dead_code])
    uses = Uses(graph)
    layers = (_LAYER.match(op, uses) for op in graph.ops if graph.ops[1:] or op not in node.ops)
    return (
        graph
        if any(x and (x.root.primitive is p.CONV or x["w"].rank == 2) for x in layers)
        else None
    )


@rule(p.EINSUM())
def _einsum_in_parts(b: Builder, match: Match) -> tuple[Value, ...] | None:
    return b.decompose(match.root)


def _parts(node: SourceNode) -> Graph | None:
    """A loop is unrolled, so that each of its steps has its own scales."""
    is_gate = any(_GATE.match(op, node.network.uses) for op in node.ops)
    dividing = Rule(p.DIV("x", "divisor" if is_gate else constant("divisor")), _by_reciprocal)
    simpler = applying(_in_parts, dividing, _as_two_halves, _padded_first)
    graph = until_stable(unroll_loops, simpler)(whole := _graph(node))
    if any(op.primitive is p.LOOP for op in graph.ops):
        reason = "its number of steps depends on the data, or is too large to unroll"
        raise UnsupportedError(NO_INTEGER_FORM, f"{node.origin}: {reason}")
    if graph is whole and node.result and sum(map(_computes, graph.ops)) < 2:
        return None
    return run_passes(graph, [fold_constants, remove_dead_code])


def _computes(op: Op) -> bool:
    return Trait.MOVES not in op.primitive.traits and is_float(op.output.dtype)


@rule(operation([p.NORMALIZE, p.ATTENTION]))
def _in_parts(b: Builder, match: Match) -> tuple[Value, ...] | None:
    return b.decompose(match.root)


def _by_reciprocal(b: Builder, match: Match) -> Value | None:
    """Not for every divisor, since a reciprocal saturates at one below those of calibration."""
    x, divisor = match["x"], match["divisor"]
    if not is_float(x.dtype) or x.constant is not None or divisor.scalar() is not None:
        return None
    return b.mul(x, b.div(1, divisor))


@rule(p.WHERE(p.LESS("x", 0), p.MUL("x", constant("slope")), "x"))
def _as_two_halves(b: Builder, match: Match) -> Value | None:
    """PRelu."""
    x, slope = match["x"], match["slope"]
    if slope.scalar() is not None:
        return None
    return b.add(b.clamp(x, 0), b.mul(b.clamp(x, None, 0), slope))


@rule(p.AVERAGE_POOL("x", count_pads=True))
def _padded_first(b: Builder, match: Match) -> Value | None:
    """A pool that counts its padding would get a fence, which has no integer form."""
    x, window = match["x"], match.root.attributes["window"]
    pads, overhangs = window.pads, (0,) * window.rank
    if sizes := static_shape(x.shape and x.shape[2:]):
        before, after, overhangs, _ = zip(*window.extents(sizes), strict=True)
        pads = (*before, *after)
    elif window.ceil_mode:  # the last window may hang over, but must start within the image
        ends = zip(window.strides, pads[window.rank :], strict=True)
        overhangs = tuple(min(s, window.span(axis) - pad) - 1 for axis, (s, pad) in enumerate(ends))
    if not any(pads):
        return None
    amounts = b.sizes([0, 0, *pads[: window.rank], 0, 0, *pads[window.rank :]])
    x = b.emit(p.PAD, x, amounts, b.like(0, x), mode=p.PadMode.CONSTANT)
    rest = p.Window(window.kernel, window.strides, window.dilations, (0,) * window.rank + overhangs)
    return b.emit(p.AVERAGE_POOL, x, window=rest, count_pads=False)
