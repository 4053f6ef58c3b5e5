"""The module's functions: "main", and those of branches and loops."""

from collections.abc import Sequence
from typing import Any

from tvm import relax
from tvm.relax import op as R

from quantir import ir
from quantir.relax import spellings
from quantir.relax.export import TABLE
from quantir.relax.writer import Size, Tensor, Writer, carrier, constant, known


def write_module(graph: ir.Graph) -> Any:
    w = Writer(relax.BlockBuilder())
    # Names are trusted here, because TVM checks at each call that their sizes are equal.
    named: dict[str, Size] = {}
    inputs = [relax.Var(x.name, _type(w, x, named)) for x in graph.inputs]
    with w.builder.function("main", inputs):
        outputs = _write(w, graph, inputs)
        w.builder.emit_func_output(outputs[0] if len(outputs) == 1 else outputs)
    module = relax.transform.ConvertToDataflow(1)(w.builder.finalize())
    return relax.transform.DeadCodeElimination()(module)


def _write(w: Writer, graph: ir.Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    w.bind(graph.inputs, inputs)
    for op in graph.ops:
        w.op = op
        results = w.track(op) or _spell(w, op)
        w.bind(op.outputs, results if isinstance(results, tuple) else [results])
    return [w[value] for value in graph.outputs]


def _spell(w: Writer, op: ir.Op) -> Any:
    name, operands = TABLE[op.primitive], [w[value] for value in op.inputs]
    if name.startswith("R."):
        return getattr(R, name[2:])(*spellings.guarded(w, *operands), *op.attributes.values())
    spell: Any = {"if": _if, "loop": _loop}.get(name) or getattr(spellings, name)
    return spell(w, *operands, **op.attributes)


def _type(w: Writer, value: ir.Value, named: dict[str, Size] | None = None) -> Any:
    """With a variable for each open size: a new one, unless it is among the `named`."""
    shape = [dim if isinstance(dim, int) else w.variable(dim or "size") for dim in value.dims]
    for axis, dim in enumerate(value.dims):
        if named is not None and isinstance(dim, str):
            shape[axis] = named.setdefault(str(dim), shape[axis])
    return relax.TensorType(shape, carrier(value.dtype))


def _either(w: Writer, condition: Tensor, inputs: Sequence[Tensor], *branches: Any) -> Tensor:
    """Each branch is a function, as TVM would let one use the memory that another allocates."""
    calls = []
    for branch in branches:
        inner, parameters = Writer(w.builder, w.op), []
        for x in inputs:
            shape = [inner.variable() if known(size) is None else size for size in w.shape(x)]
            parameters.append(relax.Var("x", relax.TensorType(shape, w[x].ty.dtype)))
        with w.builder.function(w.builder.get_unique_name("branch"), parameters, private=True):
            calls.append(w.builder.emit_func_output(branch(inner, *parameters)))
    return relax.If(condition, *(call(*(w[x] for x in inputs)) for call in calls))


def _sized(w: Writer, results: Tensor, values: Sequence[ir.Value]) -> list[Tensor]:
    """Relax forgets the sizes that a function has found, so they get new names."""
    results = w.builder.emit(results)
    return [w.builder.match_cast(results[n], _type(w, value)) for n, value in enumerate(values)]


def _if(w: Writer, condition: Tensor, *captured: Tensor, **graphs: ir.Graph) -> tuple[Tensor, ...]:
    split = len(graphs["then_branch"].inputs)
    branches = (
        lambda w, *captured: _write(w, graphs["then_branch"], captured[:split]),
        lambda w, *captured: _write(w, graphs["else_branch"], captured[split:]),
    )
    return tuple(_sized(w, _either(w, condition, captured, *branches), w.op.outputs))


def _loop(w: Writer, *operands: Tensor, body: ir.Graph, carried: int) -> tuple[Tensor, ...]:
    """Relax loops by recursion, on the machine's stack. Halving the count keeps that shallow."""
    op, given, zero = w.op, [w.op["condition"], *w.op.outputs], constant(0, "int64")

    def none(w: Writer, count: Tensor, first: Tensor, *operands: Tensor) -> list[Tensor]:
        empty = [([n if isinstance(n, int) else 0 for n in y.dims], y.dtype) for y in op.outputs]
        stacks = [R.zeros(shape, carrier(dtype)) for shape, dtype in empty[carried:]]
        return [constant(False, "bool"), *operands[:carried], *stacks]

    def one(w: Writer, count: Tensor, *inputs: Tensor) -> list[Tensor]:
        results = _write(w, body, inputs)
        return [R.expand_dims(y, 0) if n > carried else y for n, y in enumerate(results)]

    def some(w: Writer, *inputs: Tensor) -> list[Tensor]:
        return _sized(w, iterate(*inputs), given)

    def halves(w: Writer, count: Tensor, first: Tensor, *operands: Tensor) -> list[Tensor]:
        half = w[R.floor_divide(count, constant(2, "int64"))]
        early = some(w, half, first, *operands)
        inputs = [*early, count - half, first + half, *early[1 : 1 + carried], *operands[carried:]]
        return _sized(w, _either(w, early[0], inputs, rest, lambda w, *x: x[: len(given)]), given)

    def rest(w: Writer, *inputs: Tensor) -> list[Tensor]:
        pairs = enumerate(zip(inputs, some(w, *inputs[len(given) :]), strict=False))
        return [spellings.concat(w, a, b, axis=0) if n > carried else b for n, (a, b) in pairs]

    inner, name = Writer(w.builder, w.op), w.builder.get_unique_name("loop")
    inputs = [relax.Var("x", _type(inner, x)) for x in (op["trips"], *body.inputs)]
    gives = relax.TupleType([relax.TensorType(None, carrier(y.dtype), ndim=y.rank) for y in given])
    declared = relax.Function.create_empty(inputs, gives).with_attr("name", name)
    iterate = w.builder.add_func(declared, name)
    step = _either(inner, inputs[0] < constant(2, "int64"), inputs, one, halves)
    w.builder.update_func(iterate, w.builder.normalize(relax.Function(inputs, step, gives)))
    trips, condition, *others = operands
    results = _either(w, R.logical_and(condition, zero < trips), [trips, zero, *others], some, none)
    return tuple(_sized(w, results, given)[1:])
