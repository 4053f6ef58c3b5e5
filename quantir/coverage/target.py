"""A chip or a compiler, as `check` and `ir.partition` both see it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from quantir.coverage.built_in import RELAX, TFLITE, TOSA
from quantir.coverage.placement import Compiler, Verdict, refusals
from quantir.coverage.primitive_list import LAYOUT, spell
from quantir.coverage.target_file import TargetFile, read_file, read_mapping
from quantir.importer.pipeline import optimize
from quantir.lowering.lower import lower
from quantir.runtime import primitives as p
from quantir.runtime.errors import InputError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Graph, Origin, Value
from quantir.runtime.ir.patterns import Match, operation, rule
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.passes.driver import applying
from quantir.runtime.passes.partitioning import Claim
from quantir.runtime.primitives.fixed_point.rescaling import ROUNDINGS

BUILT_IN: dict[str, Compiler] = {"tflite": TFLITE, "tosa": TOSA, "relax": RELAX}
"""By name. A file of such a name is reached as ./NAME."""


@dataclass(frozen=True)
class Target:
    """What a chip or a compiler takes. Make one with `Target.load`."""

    _description: TargetFile | Compiler
    rounding: str | None = None
    """If there is one, a model is lowered with it before it is judged."""

    @staticmethod
    def load(source: "TargetSource", *, rounding: str | None = None) -> "Target":
        """From a TOML file, its content as a mapping, or the name of a built-in target.

        `rounding` is for a target that does not state its own.
        """
        if isinstance(source, Target):
            description, rounding = source._description, rounding or source.rounding
        elif isinstance(source, Mapping):
            description = read_mapping(source)
        elif isinstance(source, str | os.PathLike):
            built_in = isinstance(source, str) and BUILT_IN.get(source)
            description = built_in or read_file(source)
        else:
            raise InputError(f"a target must be a path or a mapping, not {type(source).__name__}")
        if rounding not in (None, *ROUNDINGS):
            raise InputError(f"rounding must be {' or '.join(ROUNDINGS)}, not {rounding!r}")
        if rounding and description.rounding not in (None, rounding):
            raise InputError(f"the target's rounding is {description.rounding}, not {rounding}")
        rounding = rounding or description.rounding
        if isinstance(description, TargetFile) and description.layout == "nhwc" and not rounding:
            raise InputError(
                "the target's layout needs a rounding, since lowering turns the images"
            )
        return Target(description, rounding)

    @property
    def needs_fusion(self) -> bool:
        return bool(self.rounding) or isinstance(self._description, Compiler)

    def judge(self, graph: Graph, *, fuse_qdq: bool = True) -> tuple[Graph, Verdict]:
        """The graph in the target's arithmetic and layout, and what the target says of that."""
        file, graph = self._description, graph.written or graph
        if not fuse_qdq and self.needs_fusion:
            raise InputError("this target computes QDQ groups in integers, so they must be fused")
        if isinstance(file, Compiler):
            return file.compile(graph, self.rounding)
        if self.rounding:
            lowered = lower(graph, rounding=self.rounding, layout=file.layout)
            graph = _own_layout_changes(lowered, graph) if file.layout == "nhwc" else lowered
        else:
            graph = remove_dead_code(optimize(graph, fuse_qdq=fuse_qdq).graph)
        has_floats = not self.rounding or file.version == 1
        return graph, replace(file.primitives, has_floats=has_floats).judge(graph)

    def claim(self, graph: Graph) -> Claim:
        """What `ir.partition` asks for."""
        graph, verdict = self.judge(graph)
        return Claim(graph, refusals(graph, verdict.refused).keys(), partial(spell, verdict))


def _own_layout_changes(lowered: Graph, written: Graph) -> Graph:
    """Lowering books them on a neighbour, which would seem to stay on the host with them."""
    turned = {None, *(op.origin for op in lowered.walk() if op.attribute(LAYOUT))}
    transposing = {op.origin for op in written.walk() if op.primitive is p.TRANSPOSE}

    @rule(operation([p.TRANSPOSE, p.RESHAPE]))
    def as_a_node(b: Builder, match: Match) -> Value | None:
        op = match.root
        is_new = op.primitive is p.TRANSPOSE and op.origin not in transposing
        if not (is_new or op.origin in turned):
            return None
        tensor = op["x"].name or op.output.name or (op.origin.output if op.origin else "")
        b.origin = Origin("layout change", output=tensor)
        return b.emit(op.primitive, *op.inputs, **op.attributes)

    return applying(as_a_node)(lowered)


TargetSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Target
