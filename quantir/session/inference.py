"""A loaded model behind onnxruntime's calling convention."""

import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

from numpy.typing import ArrayLike

from quantir.data.array_files import FilePath
from quantir.importer.files.loading import Source, read_model
from quantir.oracles.exact_runtime import import_onnxruntime
from quantir.runtime.errors import InputError, UnsupportedError, explain
from quantir.runtime.ir.containers import Kind
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph
from quantir.runtime.limits import Limits
from quantir.runtime.plan.steps import Step
from quantir.runtime.plan.stopping import check_stop, stopping_when
from quantir.session import buffers, options, probing
from quantir.session.binding import BoundOutput, IOBinding, SharedBuffers, deliver, shared_buffers
from quantir.session.buffers import ArgumentError, OrtValue
from quantir.session.descriptions import (
    AssignedSubgraph,
    ModelMetadata,
    NodeArg,
    model_metadata,
    node_arg,
)
from quantir.session.options import PROVIDER
from quantir.session.profiling import Profile
from quantir.session.recording import Recorder
from quantir.session.values import as_returned, packed, unpacked

_BRIEF_SECONDS = 0.1


class InferenceSession:
    """Takes the place of `onnxruntime.InferenceSession`.

    An option that could change a result is honoured or refused. The arguments from `kernels` on
    are those of `quantir.load`, and unknown ones are ignored, as onnxruntime does. Only the methods
    that return onnxruntime's own objects need it installed.
    """

    def __init__(
        self,
        path_or_bytes: Source | Graph,
        sess_options: Any = None,
        providers: object = None,
        provider_options: object = None,
        *,
        disabled_optimizers: object = None,
        enable_fallback: object = None,
        read_config_from_model: object = None,
        kernels: str = "auto",
        fuse_qdq: bool = True,
        round_halves: bool = True,
        limits: Limits | None = None,
        record: FilePath | None = None,
        **_: object,
    ) -> None:
        options.warn_of_providers(providers, sess_options)
        fuse_qdq = fuse_qdq and options.allows_fusion(sess_options, disabled_optimizers)
        source = path_or_bytes
        file = source if isinstance(source, Graph) else read_model(source, detach=True)
        # Two underscores, because a library's subclass may well have a `_model` of its own.
        self.__model = model = options.load_with_options(
            file,
            sess_options,
            kernels=kernels,
            fuse_qdq=fuse_qdq,
            limits=limits,
            round_halves=round_halves,
        )
        options.refuse_stored_config(model.graph.metadata.properties, read_config_from_model)
        self.__output_names = [info.name for info in model.outputs]
        self.__required = {x.name for x in model.inputs if Kind.OPTIONAL not in x.containers}
        self.__brief_size = -1  # inputs of up to so many elements are expected to run briefly
        profiles = getattr(sess_options, "enable_profiling", False)
        self.__profile = Profile(sess_options.profile_file_prefix) if profiles else None

        # onnxruntime's private attributes, which its clients read.
        self._model_path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        self.__recorder = None if record is None else Recorder(record, model, self._model_path)
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = sess_options
        self._providers = [PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {PROVIDER: {}}
        self._enable_fallback = enable_fallback not in (0, "0")
        self._profiling_start_time_ns = self.__profile.start_ns if self.__profile else 0
        declared = model.graph.metadata.output_shapes
        self._inputs_meta = [node_arg(info) for info in model.inputs]
        self._outputs_meta = [node_arg(info, declared.get(info.name)) for info in model.outputs]
        self._overridable_initializers = list(map(node_arg, model.overridable_initializers))
        self._model_meta = model_metadata(model.graph, file)

    def __getstate__(self) -> dict[str, Any]:
        # onnxruntime's options cannot be pickled, and the files that it writes are its own.
        own = "_sess_options", "_InferenceSession__profile", "_InferenceSession__recorder"
        return vars(self) | dict.fromkeys(own)

    # Running.

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike | None],
        run_options: object = None,
    ) -> list[Any]:
        """The named tensors in order, or all the outputs if none are named."""
        names = self.__names(output_names, input_feed)
        return list(map(as_returned, self.__run(names, input_feed, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        callback: Callable[[list[Array], Any, str], object],
        user_data: object,
        run_options: object = None,
    ) -> None:
        """A new thread runs, and calls back with the results, `user_data` and an error or ""."""
        names, feed = self.__names(output_names, input_feed), dict(input_feed)

        def work() -> None:
            try:
                results, failure = InferenceSession.run(self, names, feed, run_options), ""
            except Exception as error:
                results, failure = [], explain(error)
            callback(results, user_data, failure)

        threading.Thread(target=work).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: object = None,
    ) -> list[OrtValue]:
        names = self.__names(output_names, input_dict_ort_values)
        results = self.__run(names, input_dict_ort_values, run_options)
        return list(map(self._ort_value, names, results))

    def run_with_ortvaluevector(
        self,
        run_options: object,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Sequence[Any],
    ) -> None:
        """An empty `fetches` gains the results. A full one holds the buffers to write them to."""
        if len(feeds) != len(feed_names) or len(fetches) not in (0, len(fetch_names)):
            raise InputError("feeds and fetches must be as many as their names")
        if any(device.device_type() != device.cpu() for device in fetch_devices):
            raise UnsupportedError("fetch_devices may hold only the CPU")
        results = self.__run(fetch_names, dict(zip(feed_names, feeds, strict=True)), run_options)
        if len(fetches):
            given = zip(fetch_names, fetches, strict=True)
            views = {name: buffers.array_of(value, f"output '{name}'") for name, value in given}
            deliver({name: BoundOutput(view) for name, view in views.items()}, results)
        else:
            for name, array in zip(fetch_names, results, strict=True):
                fetches.push_back(self._ort_value(name, array)._get_c_value())

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        if not isinstance(iobinding, IOBinding) or iobinding.session is not self:
            raise ArgumentError("the binding must come from this session's io_binding()")
        if not iobinding.outputs:
            raise InputError("no output is bound")
        names, shared = [*iobinding.outputs], shared_buffers(iobinding)
        deliver(iobinding.outputs, self.__run(names, iobinding.inputs, run_options, shared))

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: object,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        buffers.require_cpu(device_type, "the OrtValue")
        return import_onnxruntime().OrtValue.ortvalue_from_shape_and_type(shape, element_type)

    def _ort_value(self, name: str, result: Any) -> OrtValue:
        return packed(result, self.__model._whole_graph.tensors[name].dtype, f"output '{name}'")

    def __names(self, output_names: Sequence[str] | None, feed: object) -> Sequence[str]:
        """The outputs to give, once the feed is known to be complete."""
        if isinstance(feed, Mapping) and (missing := self.__required.difference(feed)):
            raise ArgumentError(f"the inputs {sorted(missing)} are missing from {list(feed)}")
        names = [output_names] if isinstance(output_names, str) else output_names
        return names or self.__output_names

    def __run(
        self,
        names: Sequence[str],
        feed: Mapping[str, Any],
        run_options: Any,
        in_place: SharedBuffers | None = None,
    ) -> list[Array]:
        if isinstance(feed, Mapping) and any(map(buffers.is_ort_value, feed.values())):
            feed = {
                name: unpacked(x, f"input '{name}'") if buffers.is_ort_value(x) else x
                for name, x in feed.items()
            }
        if self.__recorder and isinstance(feed, Mapping):  # first, as a run may write into a cache
            self.__recorder.save(feed)
        # Any other selection prepares the weights a second time.
        selection = None if set(names) <= set(self.__output_names) else names
        if run_options is None and self.__profile is None:
            results = self.__model._run(feed, selection, None, in_place)
        else:
            results = self.__run_watched(feed, selection, run_options, in_place)
        return [results[name] for name in names]

    def __run_watched(
        self,
        feed: Mapping[str, ArrayLike],
        selection: Sequence[str] | None,
        run_options: Any,
        in_place: SharedBuffers | None,
    ) -> dict[str, Array]:
        """Only a run without tapes can stop after any step, but a brief one has no need to."""
        profile, start = self.__profile, perf_counter()
        size = _size(list(feed.values())) if isinstance(feed, Mapping) else 0
        is_brief = size <= self.__brief_size and not (profile or selection)

        def after_step(step: Step, seconds: float) -> None:
            if profile:
                profile.record_step(step, seconds)
            check_stop()

        with stopping_when(lambda: getattr(run_options, "terminate", False)):
            if options.from_onnxruntime(run_options, "RunOptions"):
                probing.refuse_adapters(run_options)
            results = self.__model._run(feed, selection, None if is_brief else after_step, in_place)
            check_stop()
        seconds = perf_counter() - start
        if not selection:
            self.__brief_size = max(self.__brief_size, 2 * size) if seconds < _BRIEF_SECONDS else -1
        if profile:
            profile.record("Session", "model_run", seconds, {})
        return results

    # The model.

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    # Options and profiles.

    def get_session_options(self) -> Any:
        return self._sess_options or import_onnxruntime().SessionOptions()

    def end_profiling(self) -> str:
        """Write the profile and give its path, or "" if none is being taken."""
        profile, self.__profile = self.__profile, None
        if profile:
            profile.end()
        return profile.path if profile else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    # Providers and devices. There is only the CPU, and these answer as onnxruntime's does.

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        options.warn_of_providers(providers)

    def get_provider_graph_assignment_info(self) -> list[AssignedSubgraph]:
        return [AssignedSubgraph(PROVIDER, self.__model.graph)]

    def get_input_memory_infos(self) -> list[Any]:
        return [buffers.cpu_memory_info() for _ in self._inputs_meta]

    def get_output_memory_infos(self) -> list[Any]:
        return [buffers.cpu_memory_info() for _ in self._outputs_meta]

    def get_input_epdevices(self) -> list[Any]:
        devices = import_onnxruntime().get_ep_devices()
        return [next(d for d in devices if d.ep_name == PROVIDER)] * len(self._inputs_meta)

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def disable_fallback(self) -> None:
        self._enable_fallback = False

    def get_tuning_results(self) -> list[dict[str, Any]]:
        return []

    def set_tuning_results(self, results: object, *, error_on_invalid: bool = False) -> None:
        if results and error_on_invalid:
            raise InputError("the tuning results are invalid: the CPU takes none")

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """The CPU has no such options."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """The CPU captures no graphs."""


def _size(fed: object) -> int:
    if isinstance(fed, list | tuple):
        return sum(map(_size, fed))
    return math.prod(getattr(fed, "shape", ()))
