"""From a float model and sample data to a model that computes in 8-bit integers."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from itertools import islice

import numpy as np
import onnx

from quantir.array_files import FilePath
from quantir.importer.loading import Source
from quantir.model import load
from quantir.quantizer.alignment import Groups, read_policies
from quantir.quantizer.channels import Channels, find_channels
from quantir.quantizer.data import Batch, Batches, Data
from quantir.quantizer.equalization import equalize_layers
from quantir.quantizer.layers import Layer
from quantir.quantizer.network import Network
from quantir.quantizer.observation import Observer
from quantir.quantizer.parameters import Scheme
from quantir.quantizer.plan import Plan
from quantir.quantizer.qdq_writer import QdqWriter
from quantir.quantizer.qlinear_writer import QLinearWriter
from quantir.quantizer.ranges import Range, Ranges
from quantir.quantizer.statistics import Method, Probe
from quantir.quantizer.summary import Summary, signal_to_noise, summarize
from quantir.quantizer.weights import quantize_layer
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.limits import Limits, enforcing

ACTIVATION_TYPES = ("uint8", "int8")
WRITERS = {"qdq": QdqWriter, "qoperator": QLinearWriter}
_OPSET = 13  # the first with per-axis QuantizeLinear
_MEASURED_BATCHES = 16  # kept for the summary, as the data may not be readable twice


def quantize(
    source: Source,
    batches: Data | None = None,
    *,
    method: str = "minmax",
    per_channel_activations: bool = False,
    activations: str = "uint8",
    symmetric: bool = False,
    percentile: float = 99.999,
    format: str = "qdq",
    align: str | Mapping[str, str] | None = None,
    equalize: bool = False,
    bias_correction: bool = True,
    reduce_range: bool = False,
    exclude: Iterable[str] = (),
    ranges: Mapping[str, Range] | FilePath | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    report: Callable[[Summary], object] | None = None,
    limits: Limits | None = None,
) -> onnx.ModelProto:
    """A model with 8-bit activations and per-channel int8 weights. The source is not changed.

    `format` is "qdq" or "qoperator". `align` is "largest_input", "output" or "none", or a dict of
    those by operator. `exclude` has names, operators or wildcard patterns of nodes to leave in
    floats. `ranges` from an earlier calibration take the place of `batches`. `reduce_range` keeps
    weights to 7 bits, for runtimes whose sums saturate. `report=print` prints a summary.
    """
    chosen, policies = Method(method, symmetric, percentile), read_policies(align)
    _check_option("activations", activations, ACTIVATION_TYPES)
    _check_option("format", format, tuple(WRITERS))
    if ranges is not None and equalize:
        raise InputError("equalizing changes the ranges, so it cannot start from given ones")
    with enforcing(limits):
        network = Network(source, _OPSET)
        plan = Plan(network, exclude)
        _check_not_empty(plan)
        channels = find_channels(network)
        groups = Groups(plan, policies, channels if per_channel_activations else {})
        original = load(network.graph, fuse_qdq=False, limits=limits)
        data = Batches(() if batches is None else batches, network.graph)
        samples: list[Batch] = []
        if ranges is None:
            probes = _probes(plan, groups, channels, equalize_layers(plan) if equalize else {})
            stream = _keeping_first(data, samples) if report else data
            found = Observer(original, probes, chosen).ranges(
                stream, data.count, executor, progress
            )
        else:
            found = _given_ranges(ranges, groups)
            if report and batches is not None:
                samples += islice(data, _MEASURED_BATCHES)

        parameters = groups.solve(found, Scheme(np.dtype(activations), symmetric))
        layers = {
            name: quantize_layer(
                layer,
                parameters[layer.input],
                _input_mean(layer, found) if bias_correction else None,
                63 if reduce_range else 127,
            )
            for name, layer in plan.layers.items()
        }
        result = WRITERS[format](plan, parameters, layers, groups.aligned).write()
        if report:
            decibels = signal_to_noise(original, load(result, limits=limits), samples)
            report(summarize(plan, result, found, decibels, len(samples)))
        return result


def _check_option(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _check_not_empty(plan: Plan) -> None:
    if not plan.layers:
        raise InputError(
            "there is nothing to quantize: the model needs a Conv, Gemm or MatMul that is not"
            " excluded and has stored float32 weights. Is it quantized already?"
        )


def _probes(
    plan: Plan, groups: Groups, channels: Mapping[str, Channels], gains: Mapping[str, Array]
) -> dict[str, Probe]:
    """In the graph's order, so that an error names the first tensor that goes wrong."""
    owners = {layer.input: layer.input for layer in plan.layers.values()}
    owners |= {observed: name for name, observed in groups.deciders.items()}
    probes = {}
    for name in filter(owners.__contains__, plan.network.tensors):
        owner = owners[name]
        axis = channels[owner].axis if owner in channels else None
        probes[name] = Probe(axis, owner in groups.per_channel, gains.get(name))
    return probes


def _keeping_first(batches: Iterable[Batch], kept: list[Batch]) -> Iterator[Batch]:
    for batch in batches:
        if len(kept) < _MEASURED_BATCHES:
            kept.append(batch)
        yield batch


def _given_ranges(given: Mapping[str, Range] | FilePath, groups: Groups) -> Ranges:
    ranges = Ranges.load(given) if isinstance(given, str | os.PathLike) else given
    if not isinstance(ranges, Mapping):
        raise InputError(
            f"ranges must come from calibrate, or be a path, not {type(given).__name__}"
        )
    for name in groups.deciders.values():
        if not isinstance(ranges.get(name), Range):
            raise InputError(f"the ranges lack tensor '{name}': calibrate this model, all of it")
    if groups.per_channel and not any(ranges[name].low.ndim for name in groups.deciders.values()):
        raise InputError("per-channel activations need ranges that were calibrated per channel")
    return Ranges(ranges)


def _input_mean(layer: Layer, ranges: Ranges) -> Array | None:
    seen = ranges.get(layer.input)
    if seen is None or seen.mean is None or (seen.axis, seen.mean.size) != layer.reads:
        return None
    return seen.mean
