"""Steps that run a chain of elementwise operations in one pass over memory."""

import heapq
from collections.abc import Sequence

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import Match, apply_rules, operation, rule
from quantir.runtime.ir.types import Shape
from quantir.runtime.ir.uses import Uses
from quantir.runtime.native.calls import Calls, native_step
from quantir.runtime.native.interface import Opcode
from quantir.runtime.native.library import Library
from quantir.runtime.native.packing import Packer
from quantir.runtime.native.programs import Chain, Program
from quantir.runtime.native.rules.epilogues import FusedProduct, Fusions
from quantir.runtime.native.rules.normalization import NORMALIZATIONS, Normalization
from quantir.runtime.native.rules.product_steps import ProductCall
from quantir.runtime.native.rules.reductions import moments
from quantir.runtime.native.translation import is_translatable, translate
from quantir.runtime.native.views import View
from quantir.runtime.passes.tables import function_of_codes
from quantir.runtime.plan.steps import Step

_MAX_OPS = 48


def _is_broadcast(shape: Shape | None, result: Shape | None) -> bool:
    """Whether a chain would compute a value of `shape` many times over."""
    if shape is None or result is None:
        return False
    padded = (1,) * (len(result) - len(shape)) + shape
    return any(dim == 1 and size != 1 for dim, size in zip(padded, result, strict=False))


def _needs_a_table(op: Op, uses: Uses) -> bool:
    """Whether it ends a function of one code that no program can say."""
    found = function_of_codes(op, uses, _MAX_OPS) if op.primitive is p.QUANTIZE else None
    return bool(found and found[1].dtype in EIGHT_BIT and not all(map(is_translatable, found[0])))


def _grow(root: Op, uses: Uses, fusions: Fusions) -> tuple[list[Op], Normalization | None]:
    """The producers that only this chain reads, last first. One normalization may be among them."""
    members: list[Op] = []
    covered: set[Op] = set()
    normalization = None
    waiting = [(-uses.positions[root], root)]
    queued = {root}
    while waiting and len(members) < _MAX_OPS:
        _, op = heapq.heappop(waiting)
        result = op.output
        if op is not root and (
            not uses.is_private(result, *covered)
            or (normalization is not None and result is normalization.x)
            or _is_broadcast(result.shape, root.output.shape)
            or fusions.ending_in(op, uses)
            or _needs_a_table(op, uses)
        ):
            continue
        if found := apply_rules(NORMALIZATIONS, op, uses):
            if normalization is None:
                normalization = found
                members.append(op)
                covered.update(found.ops)
        elif is_translatable(op):
            members.append(op)
            covered.add(op)
            for producer in filter(None, map(uses.producers.get, op.inputs)):
                if producer not in queued:
                    queued.add(producer)
                    heapq.heappush(waiting, (-uses.positions[producer], producer))
    return members, normalization


def _translate(
    members: list[Op], normalization: Normalization | None
) -> tuple[Program, list[Value]]:
    """The program, and its inputs that stand for the normalization's moments."""
    program, measured = Program(), []
    for op in reversed(members):
        if normalization is None or op is not normalization.ops[-1]:
            program.registers[op.output] = translate(program, op)
            continue
        x = program.read(normalization.x)
        if normalization.center:
            x = program.emit(Opcode.SUB, x, program.input(FLOAT32))
        program.registers[op.output] = program.emit(Opcode.DIV, x, program.input(FLOAT32))
        measured = program.inputs[-1 - normalization.center :]
    return program, measured


def _source(
    ops: Sequence[Op], inputs: Sequence[Value], uses: Uses, fusions: Fusions
) -> FusedProduct | None:
    """The last product whose result only these operations read, each element once."""
    shape = ops[-1].output.shape
    private = [x for x in inputs if uses.is_private(x, *ops) and not _is_broadcast(x.shape, shape)]
    found = filter(None, (fusions.ending_in(uses.producers.get(x), uses) for x in private))
    return max(found, key=lambda fused: uses.positions[fused.product.ops[-1]], default=None)


@rule(operation())
def chain(packer: Packer, fusions: Fusions, library: Library, match: Match) -> Step | None:
    op, uses, dtype = match.root, match.uses, match.root.output.dtype
    if not (is_translatable(op) or op.primitive is p.NORMALIZE):
        return None
    members, normalization = _grow(op, uses, fusions)
    if not members:
        return None
    program, measured = _translate(members, normalization)
    while not program.fits():
        members.pop()
        program, measured = _translate(members, normalization)
    inputs = [x for x in program.inputs if x.constant is None and x not in measured]
    ops, result = members[::-1], program.registers[op.output]
    if not inputs:
        return None
    if normalization is None or not measured:
        if (fused := _source(ops, inputs, uses, fusions)) is None:
            return native_step(library, "chain", ops, inputs, Chain(program, result, dtype))
        inputs.remove(fused.output)
        epilogue = Chain(program, result, dtype, [fused.output, *inputs])
        return ProductCall(packer, fused).step(library, uses, epilogue, ops, inputs)
    if normalization.x not in inputs:
        return None
    finish, place = Chain(program, result, dtype, inputs + measured), inputs.index(normalization.x)
    settings = normalization.axes, normalization.epsilon, normalization.center, True

    def normalize(calls: Calls, *given: View) -> View:
        return finish(calls, *given, *moments(calls, given[place], *settings))

    ops = sorted({*members, *normalization.ops}, key=uses.positions.__getitem__)
    return native_step(library, "normalize", ops, inputs, normalize)
