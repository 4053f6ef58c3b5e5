"""Checks that `lower` turns the whole model into integer arithmetic."""

from collections import defaultdict
from collections.abc import Sequence

from quantir.exporter.editing import origins_of
from quantir.importer.pipeline import import_as_written
from quantir.lowering.lower import NO_RULE, lower
from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.planning.network import SourceNode
from quantir.quantizer.schemes.scheme import Built
from quantir.runtime.errors import InputError, UnsupportedError
from quantir.runtime.ir.graph import Origin
from quantir.runtime.ir.types import static_shape

NO_INTEGER_FORM = "these nodes have no integer form. Exclude them to leave them in floats:"
_LISTED = 10
_IN_PLAIN_WORDS = {NO_RULE: "this operator, with operands like these, is only computed in floats"}


def check_integer_only(built: Built, batches: Sequence[Batch]) -> None:
    """Lower the model, at the sizes of a batch, and refuse it if anything computes in floats."""
    model = built.serializer
    shapes = {name: x.shape for batch in batches[:1] for name, x in batch.inputs.items()}
    graph = import_as_written(model.file(), shapes or None)
    if not batches and any(
        static_shape(value.shape and value.shape[1:]) is None for value in graph.inputs
    ):
        raise InputError("integer_only needs a batch of data, to learn the sizes of the inputs")
    nodes = {node.origin: node for plan in built.plans for node in plan.network.nodes}
    excluded = {node for plan in built.plans for node in plan.excluded}
    makers: dict[str, list[SourceNode]] = defaultdict(list)  # two subgraphs may use one name
    for tensor, origin in origins_of(model):
        makers[tensor] += [nodes[origin]] if origin else []
    reasons: dict[Origin, str] = {}
    for part, reason in lower(graph).floats.items():
        named = (x.whole or x.origin for x in makers[part.output] if x not in excluded)
        for origin in named if makers[part.output] else [part]:
            reasons.setdefault(origin, _IN_PLAIN_WORDS.get(reason, reason))
    floats = [f"{origin}: {reason}" for origin, reason in reasons.items()]
    if floats:
        more = [f"and {len(floats) - _LISTED} more"] * (len(floats) > _LISTED)
        raise UnsupportedError(NO_INTEGER_FORM, *floats[:_LISTED], *more)
