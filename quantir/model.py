"""Loading a model and running it."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from quantir.accumulators import every_tensor
from quantir.feeds import checked_inputs
from quantir.importer.input_shapes import Shapes
from quantir.importer.loading import ModelFile, Source
from quantir.importer.passes.dead_code import remove_dead_code
from quantir.importer.pipeline import import_as_written, optimize
from quantir.runtime.engine import Engine
from quantir.runtime.errors import InputError
from quantir.runtime.interpreter import Interpreter, Timer
from quantir.runtime.ir.dtypes import Array, DType, is_integer
from quantir.runtime.ir.graph import Graph
from quantir.runtime.ir.types import Shape, format_shape, plain
from quantir.runtime.limits import Limits, enforcing

_KEPT_SELECTIONS = 4  # each selection of outputs has its own prepared weights


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. None stands for an unknown size, or for a shape of unknown rank."""

    name: str
    dtype: DType
    shape: Shape | None

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{format_shape(self.shape)}"


class Model:
    """A loaded model, made by `load`. It runs at any input size, from any number of threads."""

    def __init__(self, graph: Graph, engine: Engine) -> None:
        self._whole_graph = graph  # with the dead code that other choices of outputs may need
        self._engine = engine
        self._interpreter = engine.compile(graph)
        # No lock guards these: one that another thread holds during a fork is held for ever.
        self._select = lru_cache(_KEPT_SELECTIONS)(partial(_compile_selection, graph, engine))
        self._live_graph = cache(partial(remove_dead_code, graph))

    @property
    def graph(self) -> Graph:
        """The typed IR that computes the outputs."""
        return self._live_graph()

    @property
    def inputs(self) -> list[TensorInfo]:
        return [TensorInfo(v.name, v.dtype, plain(v.shape)) for v in self._whole_graph.inputs]

    @property
    def outputs(self) -> list[TensorInfo]:
        return output_infos(self._whole_graph)

    @property
    def kernels(self) -> str:
        """The kernels in use: "numpy", or "native" with the instruction set."""
        return self._engine.kernels

    def run(
        self, inputs: Mapping[str, ArrayLike], outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """Compute the model's outputs in order, or the ONNX tensors that `outputs` names."""
        return self._run(inputs, outputs, None)

    def dump(
        self, inputs: Mapping[str, ArrayLike], *, integers_only: bool = False
    ) -> dict[str, Array]:
        """The golden vectors: every named tensor, and the int32 sums of each integer product.

        A lowered graph adds its multipliers, shifts and tables.
        """
        tensors = {
            name: value
            for name, value in every_tensor(self._whole_graph).items()
            if not integers_only or is_integer(value.dtype)
        }
        values, names = tuple(tensors.values()), tuple(tensors)
        graph = replace(self._whole_graph, outputs=values, output_names=names)
        return Model(graph, self._engine).run(inputs)

    def _run(
        self, inputs: Mapping[str, ArrayLike], outputs: Sequence[str] | None, timer: Timer | None
    ) -> dict[str, Array]:
        arrays = checked_inputs(self._whole_graph, inputs)
        interpreter = self._interpreter if outputs is None else self._selection(outputs)
        results = self._engine.run(interpreter, arrays, timer)
        return dict(zip(interpreter.graph.output_names, _independent(results), strict=True))

    def _selection(self, outputs: Sequence[str]) -> Interpreter:
        names = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        graph = self._whole_graph
        if names == graph.output_names:
            return self._interpreter
        for name in names:
            if name not in graph.tensors:
                close = difflib.get_close_matches(str(name), graph.tensors) or graph.output_names
                raise InputError(
                    f"the model has no tensor {name!r}; it has {', '.join(close)}, ..."
                )
        return self._select(names)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._whole_graph, self._engine)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, infos)) for infos in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs})>"


def _compile_selection(graph: Graph, engine: Engine, names: tuple[str, ...]) -> Interpreter:
    values = tuple(graph.tensors[name] for name in names)
    return engine.compile(replace(graph, outputs=values, output_names=names))


def output_infos(graph: Graph) -> list[TensorInfo]:
    """The inferred types. Where a size is unknown, the file's name for it is kept."""
    infos = []
    for name, value in zip(graph.output_names, graph.outputs, strict=True):
        shape, declared = value.shape, graph.metadata.output_shapes.get(name)
        if shape is not None and declared is not None and len(shape) == len(declared):
            pairs = zip(shape, declared, strict=True)
            shape = tuple(
                its if ours is None and isinstance(its, str) else ours for ours, its in pairs
            )
        infos.append(TensorInfo(name, value.dtype, plain(shape)))
    return infos


def _independent(results: list[Array]) -> list[Array]:
    """Plain arrays that share memory with no input, weight or each other.

    Inputs and weights are read-only during a run, and so is every view of them.
    """
    owners = set()
    independent = []
    for array in results:
        owner = id(array.base if isinstance(array.base, np.ndarray) else array)
        shared = owner in owners or not (array.flags.writeable and array.flags.c_contiguous)
        independent.append(np.array(array, order="C") if shared else array)
        owners.add(owner)
    return independent


def import_whole(
    source: Source | ModelFile | Graph,
    fuse_qdq: bool,
    limits: Limits | None,
    shapes: Shapes | None = None,
) -> Graph:
    """The optimised graph, with the dead code from which any ONNX tensor can be computed."""
    with enforcing(limits):
        return optimize(import_as_written(source, shapes), fuse_qdq=fuse_qdq).graph


def from_onnx(
    source: Source | Graph,
    *,
    fuse_qdq: bool = True,
    limits: Limits | None = None,
    shapes: Shapes | None = None,
) -> Graph:
    """Import a model from a path, bytes or a `ModelProto`. `str()` of the result prints the IR."""
    return remove_dead_code(import_whole(source, fuse_qdq, limits, shapes))


def load(
    source: Source | ModelFile | Graph,
    *,
    kernels: str = "auto",
    threads: int | None = None,
    fuse_qdq: bool = True,
    limits: Limits | None = None,
    shapes: Shapes | None = None,
) -> Model:
    """Import a model and make it ready to run.

    `kernels` is "numpy", "native", or "auto" for native ones where they are built. `threads`
    defaults to the cores that the process may use. `fuse_qdq` computes groups of DequantizeLinear,
    operator and QuantizeLinear in integers, which may move a result by one step. `shapes` fixes
    sizes at import: those of a named dimension, or an input's whole shape.
    """
    engine = Engine(kernels, threads, limits)
    return Model(import_whole(source, fuse_qdq, limits, shapes), engine)
