"""A loop's stored states that never change become constants of its body.

TensorFlow's exporter passes a recurrent layer's weights so, and only constants are packed at load.
"""

from quantir.runtime import primitives as p
from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.patterns import Match, rule
from quantir.runtime.passes.driver import applying


@rule(p.LOOP())
def _without_stored_states(b: Builder, match: Match) -> list[Value] | None:
    op = match.root
    body, carried = op.attributes["body"], op.attributes["carried"]
    # The body takes the iteration's number first, and gives the condition first.
    states = zip(op.inputs[2 : 2 + carried], body.inputs[1:], body.outputs[1:], strict=False)
    same = {n for n, (x, old, new) in enumerate(states, 1) if x.constant is not None and old is new}
    if not same or len(same) == len(op.outputs):
        return None

    def others(values: tuple[Value, ...], start: int = 0) -> tuple[Value, ...]:
        return tuple(x for n, x in enumerate(values, start) if n not in same)

    inner = Builder(op.origin)
    inputs = [op.inputs[n + 1] if n in same else x for n, x in enumerate(body.inputs)]
    try:
        results = inner.inline(body, inputs)
    except QuantirError:  # left for run time, which may never enter the body
        return None
    shorter = Graph(others(body.inputs), tuple(inner.ops), others(results))
    made = iter(
        b.emit_many(p.LOOP, *others(op.inputs, -1), body=shorter, carried=carried - len(same))
    )
    return [op.inputs[n + 1] if n in same else next(made) for n in range(1, 1 + len(op.outputs))]


fix_stored_states = applying(_without_stored_states)
