"""`quantir.compare`: node by node, end to end, and against saturation and the float original."""

import os
from collections.abc import Mapping
from dataclasses import replace

import onnx.inliner
from numpy.typing import ArrayLike

from quantir.accumulators import every_tensor
from quantir.comparison.baselines import Dump, ExactRuntime
from quantir.comparison.cases import CaseCutter, is_constant
from quantir.comparison.differences import Difference, measure
from quantir.comparison.float_original import quantization_errors
from quantir.comparison.free_run import FreeRun
from quantir.comparison.node_checks import NodeChecker
from quantir.comparison.results import Comparison, NodeComparison, Status
from quantir.comparison.saturation import Saturation, diagnose
from quantir.comparison.stepping import Stepper
from quantir.feeds import checked_inputs
from quantir.importer.loading import ModelFile, Source, read_model
from quantir.importer.ordering import sorted_nodes
from quantir.importer.passes.dead_code import remove_dead_code
from quantir.importer.pipeline import import_as_written, optimize
from quantir.model import Model, load
from quantir.runtime.engine import Engine
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph
from quantir.runtime.limits import Limits, enforcing


def compare(
    source: Source | ModelFile,
    inputs: Mapping[str, ArrayLike],
    *,
    against: Mapping[str, ArrayLike] | None = None,
    float_model: Source | None = None,
    save_case: str | os.PathLike[str] | None = None,
    kernels: str = "auto",
    threads: int | None = None,
    fuse_qdq: bool = True,
    limits: Limits | None = None,
) -> Comparison:
    """Compare each node with onnxruntime made exact, giving both sides the same inputs.

    `against` takes onnxruntime's place with tensors from elsewhere, by ONNX name. `float_model`
    adds each layer's quantization error. `save_case` names a new folder for the first node that
    differs, as a model with test data. The other options are those of `load`.
    """
    engine = Engine(kernels, threads, limits)
    with enforcing(engine.limits):
        file, written = _imported(source)
        names = [value.name for value in written.inputs]
        arrays = dict(zip(names, checked_inputs(written, inputs), strict=True))
        model = Model(optimize(written, fuse_qdq=fuse_qdq).graph, engine)
        errors: dict[str, Difference] = {}
        if float_model is not None:
            original = load(float_model, kernels=kernels, threads=threads, limits=limits)
            errors = quantization_errors(written, model, original, arrays)
        cutter = CaseCutter(file)
        notes: list[str] = []
        if against is None:
            checker = _runtime_checker(cutter, written, model, arrays)
        else:
            checker, notes = _dump_checker(cutter, against, model, arrays)
        nodes = [checker.check(node) for node in _nodes(file.proto.graph)]

        run = FreeRun(model._interpreter, checker.tensors)
        outputs, saturation = {}, Saturation()
        try:
            outputs = run.run(arrays)
            fused = model.graph if fuse_qdq else remove_dead_code(optimize(written).graph)
            saturation = diagnose(fused, arrays)
        except InputError as error:  # a wrong result, saturated ones too, may stop a later node
            explained = run.kernel_faults or any(n.status is Status.MISMATCH for n in nodes)
            if not (outputs or explained):
                raise
            notes.append(f"The {'saturating' if outputs else 'end-to-end'} run failed: {error}")
        nodes = [_completed(node, run, errors) for node in nodes]
        if save_case is not None:
            _save_first_mismatch(save_case, file, nodes, checker)
    drift = (measure(n, x, checker.tensors[n]) for n, x in outputs.items() if n in checker.tensors)
    return Comparison(
        checker.baseline.name, model.kernels, tuple(nodes), tuple(drift), saturation, tuple(notes)
    )


def _imported(source: Source | ModelFile) -> tuple[ModelFile, Graph]:
    """Local functions are inlined, so that their nodes are checked one by one too."""
    file = read_model(source)
    graph = import_as_written(file)  # first, since only this bounds the expansion
    if not file.proto.functions:
        return file, graph
    try:
        inlined = replace(file, proto=onnx.inliner.inline_local_functions(file.proto))
    except (RuntimeError, onnx.checker.ValidationError):
        return file, graph
    return inlined, import_as_written(inlined)


def _nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    given = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    ordered = sorted_nodes(graph.node, given)
    return [node for node in ordered if any(node.output) and not is_constant(node)]


def _runtime_checker(
    cutter: CaseCutter, written: Graph, model: Model, inputs: Mapping[str, Array]
) -> NodeChecker:
    baseline, engine = ExactRuntime(written), model._engine
    main = Stepper.by_definition(written, every_tensor(written).values(), inputs, engine)
    fused = Stepper.by_definition(model.graph, model.graph.tensors.values(), inputs, engine)
    return NodeChecker(baseline, cutter, main, fused)


def _dump_checker(
    cutter: CaseCutter, against: Mapping[str, ArrayLike], model: Model, inputs: Mapping[str, Array]
) -> tuple[NodeChecker, list[str]]:
    """A dump is held against the fused graph, which is the one that has the accumulators."""
    if not isinstance(against, Mapping):
        raise InputError(f"against must be a dict from name to array, not {type(against).__name__}")
    graph, dump = model._whole_graph, Dump(against)
    tensors = every_tensor(graph)
    if not any(name in tensors and name not in inputs for name in against):
        examples = ", ".join(map(repr, graph.output_names[:3]))
        raise InputError(f"the dump has none of the model's tensors, such as {examples}")
    for name in inputs.keys() & against.keys():
        difference = measure(name, inputs[name], dump.like(name, inputs[name]))
        if difference.differing or difference.conflict:
            raise InputError(f"the dump was made from another input '{name}': {difference}")
    notes = []
    if unknown := [name for name in against if name not in tensors]:
        listed = ", ".join(map(repr, unknown[:5])) + ", ..." * (len(unknown) > 5)
        notes.append(f"The model lacks {len(unknown)} of the dumped tensors: {listed}")
    main = Stepper.by_definition(graph, tensors.values(), inputs, model._engine)
    return NodeChecker(dump, cutter, main, None), notes


def _completed(
    node: NodeComparison, run: FreeRun, errors: Mapping[str, Difference]
) -> NodeComparison:
    fault = run.kernel_faults.get(node.outputs[0])
    if fault is not None and node.status is not Status.MISMATCH:
        node = replace(node, status=fault.status, difference=fault.difference, note=fault.note)
    return replace(
        node,
        drift=next((run.drift[name] for name in node.outputs if name in run.drift), None),
        quantization_error=next((errors[name] for name in node.outputs if name in errors), None),
    )


def _save_first_mismatch(
    folder: str | os.PathLike[str],
    file: ModelFile,
    nodes: list[NodeComparison],
    checker: NodeChecker,
) -> None:
    for node, result in zip(_nodes(file.proto.graph), nodes, strict=True):
        if result.status is Status.MISMATCH:
            checker.save_case(node, folder)
            return
