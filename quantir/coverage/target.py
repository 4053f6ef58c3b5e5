"""A chip or a compiler, as `check` and `ir.partition` both see it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from quantir.coverage.built_in import RELAX, TFLITE, TOSA
from quantir.coverage.placement import Compiler, Verdict, refusals
from quantir.coverage.target_file import TargetFile, read_file, read_mapping
from quantir.importer.pipeline import optimize
from quantir.lowering.lower import lower
from quantir.runtime.errors import InputError
from quantir.runtime.ir.graph import Graph
from quantir.runtime.passes.dead_code import remove_dead_code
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
            graph = lower(graph, rounding=self.rounding, layout=file.layout)
        else:
            graph = remove_dead_code(optimize(graph, fuse_qdq=fuse_qdq).graph)
        return graph, file.primitives.judge(graph)

    def claim(self, graph: Graph) -> Claim:
        """What `ir.partition` asks for."""
        graph, verdict = self.judge(graph)
        refused = refusals(graph, verdict.refused).keys()
        if isinstance(self._description, Compiler):  # its writer does the rest
            return Claim(graph, refused, lambda region: region)
        return Claim(graph, refused, self._description.primitives.spell)


TargetSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Target
