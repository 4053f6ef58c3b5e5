"""Loading a model and running it."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

from numpy.typing import ArrayLike

from quantir.data.array_files import flattened
from quantir.data.feeds import checked_inputs, handed_back
from quantir.data.golden_names import every_tensor
from quantir.importer.defaults import Defaults, with_fed_initializers
from quantir.importer.files.loading import ModelFile, Source, read_model
from quantir.importer.input_shapes import Shapes
from quantir.importer.pipeline import import_as_written, optimize
from quantir.runtime.collection import without_collection
from quantir.runtime.engine import Engine
from quantir.runtime.errors import InputError
from quantir.runtime.interpreter import Interpreter
from quantir.runtime.ir.containers import kind_of, layers
from quantir.runtime.ir.dtypes import Array, DType, is_integer
from quantir.runtime.ir.graph import Graph
from quantir.runtime.ir.types import Shape, TensorType, format_shape, plain
from quantir.runtime.limits import Limits, enforcing
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.plan.instructions import Timer

_KEPT_SELECTIONS = 4  # each selection of outputs has its own prepared weights


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. None stands for an unknown size, or for a shape of unknown rank."""

    name: str
    dtype: DType
    shape: Shape | None
    containers: tuple[str, ...] = ()
    """What holds such tensors, from the outside in: "optional", "seq", or both."""

    def __str__(self) -> str:
        text = f"{self.dtype}{format_shape(self.shape)}"
        for kind in reversed(self.containers):
            text = f"{kind}({text})"
        return f"{self.name}: {text}"


def _info(name: str, known: TensorType) -> TensorInfo:
    kinds, tensor = layers(known)
    return TensorInfo(name, tensor.dtype, plain(tensor.shape), tuple(map(str, kinds)))


class Model:
    """A loaded model, made by `load`. It runs at any input size, from any number of threads."""

    def __init__(self, graph: Graph, engine: Engine, reimport: "_Reimport | None" = None) -> None:
        self._whole_graph = graph  # with the dead code that other choices of outputs may need
        self._engine = engine
        self._interpreter = engine.compile(graph)
        # No lock guards these: one that another thread holds during a fork is held for ever.
        self._select = lru_cache(_KEPT_SELECTIONS)(partial(_compile_selection, graph, engine))
        self._live_graph = cache(partial(remove_dead_code, graph))
        self._reimport = reimport
        self._variant = reimport and lru_cache(_KEPT_SELECTIONS)(partial(reimport.model, engine))

    @property
    def graph(self) -> Graph:
        """The typed IR that computes the outputs."""
        return self._live_graph()

    @property
    def inputs(self) -> list[TensorInfo]:
        return [_info(value.name, value.type) for value in self._whole_graph.inputs]

    @property
    def overridable_initializers(self) -> list[TensorInfo]:
        """The stored tensors that the file also lists as inputs. `run` takes others for them."""
        types = self._reimport.defaults.types if self._reimport else {}
        return [_info(name, known) for name, known in types.items()]

    @property
    def outputs(self) -> list[TensorInfo]:
        return output_infos(self._whole_graph)

    @property
    def kernels(self) -> str:
        """The kernels in use: "numpy", or "native" with the instruction set."""
        return self._engine.kernels

    def run(
        self, inputs: Mapping[str, ArrayLike | None], outputs: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Compute the model's outputs in order, or the ONNX tensors that `outputs` names.

        A sequence is a list of arrays, and an optional without an element is None.
        """
        return self._run(inputs, outputs, None)

    def dump(
        self, inputs: Mapping[str, ArrayLike | None], *, integers_only: bool = False
    ) -> dict[str, Array]:
        """The golden vectors: every named tensor, and the int32 sums of each integer product.

        A lowered graph adds its multipliers, shifts and tables. The tensors of a sequence `s` are
        `s[0]`, `s[1]` and so on. Seeded random nodes give the numbers of the model's first run.
        """
        if (model := self._taking(inputs)) is not self:
            return model.dump(inputs, integers_only=integers_only)
        tensors = {
            name: value
            for name, value in every_tensor(self._whole_graph).items()
            if not integers_only or is_integer(layers(value.type)[1].dtype)
        }
        values, names = tuple(tensors.values()), tuple(tensors)
        graph = replace(self._whole_graph, outputs=values, output_names=names)
        return flattened(Model(graph, self._engine.restarted()).run(inputs))

    def _run(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None,
        timer: Timer | None,
        in_place: Mapping[tuple[str, str], Array] | None = None,
    ) -> dict[str, Any]:
        if (model := self._taking(inputs)) is not self:
            return model._run(inputs, outputs, timer, in_place)
        arrays = checked_inputs(self._whole_graph, inputs)
        interpreter = self._interpreter if outputs is None else self._selection(outputs)
        if in_place:
            interpreter.donate(arrays, in_place)
        results = self._engine.run(interpreter, arrays, timer)
        return dict(zip(interpreter.graph.output_names, handed_back(results), strict=True))

    def _taking(self, inputs: Mapping[str, Any]) -> "Model":
        """This model has folded its initializers, so feeding some takes another."""
        if not (self._reimport and self._variant and isinstance(inputs, Mapping)):
            return self
        fed = frozenset(filter(self._reimport.defaults.types.__contains__, inputs))
        return self._variant(fed) if fed else self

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
        return Model, (self._whole_graph, self._engine, self._reimport)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, infos)) for infos in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs})>"


@dataclass(frozen=True)
class _Reimport:
    defaults: Defaults
    fuse_qdq: bool

    def model(self, engine: Engine, fed: frozenset[str]) -> Model:
        file = with_fed_initializers(self.defaults.file, fed)
        graph = import_whole(file, self.fuse_qdq, engine.limits, self.defaults.shapes)
        return Model(graph, engine)


def _compile_selection(graph: Graph, engine: Engine, names: tuple[str, ...]) -> Interpreter:
    values = tuple(graph.tensors[name] for name in names)
    return engine.compile(replace(graph, outputs=values, output_names=names))


def output_infos(graph: Graph) -> list[TensorInfo]:
    """The inferred types. Where a size is unknown, the file's name for it is kept."""
    infos = []
    for name, value in zip(graph.output_names, graph.outputs, strict=True):
        if kind_of(value.dtype):
            infos.append(_info(name, value.type))
            continue
        shape, declared = value.shape, graph.metadata.output_shapes.get(name)
        if shape is not None and declared is not None and len(shape) == len(declared):
            pairs = zip(shape, declared, strict=True)
            shape = tuple(
                its if ours is None and isinstance(its, str) else ours for ours, its in pairs
            )
        infos.append(TensorInfo(name, value.dtype, plain(shape)))
    return infos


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
    with enforcing(limits):
        written = import_as_written(source, shapes)
        graph = replace(remove_dead_code(optimize(written, fuse_qdq=fuse_qdq).graph))
    object.__setattr__(graph, "written", written.written or written)
    return graph


@without_collection()
def load(
    source: Source | ModelFile | Graph,
    *,
    kernels: str = "auto",
    threads: int | None = None,
    fuse_qdq: bool = True,
    limits: Limits | None = None,
    shapes: Shapes | None = None,
    round_halves: bool = True,
) -> Model:
    """Import a model and make it ready to run.

    `kernels` is "numpy", "native", or "auto" for native ones where they are built. `threads`
    defaults to the cores that the process may use. `fuse_qdq` computes groups of DequantizeLinear,
    operator and QuantizeLinear in integers, which may move a result by one step. `shapes` fixes
    sizes at import: those of a named dimension, or an input's whole shape. Without
    `round_halves`, float16 and bfloat16 stay float32 between operations, as in ONNX Runtime.
    """
    engine = Engine(kernels, threads, limits, round_halves)
    if isinstance(source, Graph):
        return Model(import_whole(source, fuse_qdq, limits, shapes), engine)
    file = read_model(source, detach=True)
    graph = import_whole(file, fuse_qdq, limits, shapes)
    defaults = Defaults.of(file, graph, shapes)
    return Model(graph, engine, _Reimport(defaults, fuse_qdq) if defaults else None)
