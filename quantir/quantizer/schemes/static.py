"""8-bit weights, and activations whose scales come from calibration."""

import os
from collections.abc import Iterable, Mapping

import numpy as np

from quantir.data.array_files import FilePath
from quantir.exporter.saturation import can_saturate
from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.calibration.observation import Gathered, Observer
from quantir.quantizer.calibration.ranges import Range, Ranges
from quantir.quantizer.calibration.statistics import Method, Probe
from quantir.quantizer.options import Options
from quantir.quantizer.planning.alignment import Groups, read_policies
from quantir.quantizer.planning.channels import find_channels
from quantir.quantizer.planning.ends import uneven_layers, with_parts_apart
from quantir.quantizer.planning.layers import Layer
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.quantizer.planning.steps import StaticPlan
from quantir.quantizer.rounding.compensation import with_moments
from quantir.quantizer.rounding.equalization import equalize_layers
from quantir.quantizer.rounding.parameters import Activations, Parameters
from quantir.quantizer.rounding.weights import (
    IntegerWeight,
    WeightRange,
    quantize_bias,
    quantize_weight,
)
from quantir.quantizer.schemes.integer_only import IntegerPlan
from quantir.quantizer.schemes.scheme import Built, Scheme, by_channel, layers_of
from quantir.quantizer.schemes.static_writer import Solution, StaticWriter
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import Array

NOT_TAKEN = "no calibration batch took its branch"


class Static(Scheme[StaticPlan]):
    def __init__(self, root: Network, options: Options) -> None:
        super().__init__(root, options)
        self.ranges = Ranges({})
        self.levels = 0 if options.integer_only or options.equalize else 1
        self._method = Method(options.method, options.symmetric, options.percentile)
        self._policies = read_policies(options.align)
        self._wide = root.select(options.sixteen_bit, "give 16 bits to")
        steps = {node for plan in self.plans.values() for node in plan.steps}
        for pattern in options.sixteen_bit:
            if steps.isdisjoint(root.select([pattern], "")):
                raise InputError(f"cannot give 16 bits to {pattern!r}: it has no codes of its own")
        self._channels = {network: find_channels(network) for network in root.walk()}
        self._gains = {
            network: equalize_layers(plan) if options.equalize else {}
            for network, plan in self.plans.items()
        }
        self._gathered: Gathered = {}
        self._weights: dict[tuple[SourceNode, bytes], IntegerWeight] = {}
        self._solutions: dict[Network, Solution] = {}

    def plan(self, network: Network, excluded: Mapping[SourceNode, str]) -> StaticPlan:
        return (IntegerPlan if self.options.integer_only else StaticPlan)(network, excluded)

    def calibrate(self, batches: Iterable[Batch], count: int | None) -> None:
        """Take in more data."""
        executor, progress = self.options.executor, self.options.progress
        self.ranges = self._observer().observe(self._gathered, batches, count, executor, progress)

    def use(self, given: Mapping[str, Range] | FilePath) -> None:
        ranges = Ranges.load(given) if isinstance(given, str | os.PathLike) else given
        if not isinstance(ranges, Mapping):
            raise InputError(
                f"ranges must come from calibrate, or be a path, not {type(given).__name__}"
            )
        groups = self._groups(self.plans[self.root])
        self.ranges, names = Ranges(ranges), groups.deciders.values()
        seen = self._seen(self.root, names)
        if groups.per_channel and not any(seen[name].low.ndim for name in names):
            raise InputError("per-channel activations need ranges that were calibrated per channel")

    def _groups(self, plan: StaticPlan) -> Groups:
        per_channel = self.options.per_channel_activations
        return Groups(plan, self._policies, self._channels[plan.network] if per_channel else {})

    def _observer(self) -> Observer:
        probes = {}
        for network, plan in self.plans.items():
            groups, channels = self._groups(plan), self._channels[network]
            # A layer that goes back to floats breaks groups up, so any member may have to decide.
            owners = {name: name for name in plan.quantized}
            owners |= {observed: name for name, observed in groups.deciders.items()}
            by_channels = groups.per_channel.union(uneven_layers(plan))
            for name in filter(owners.__contains__, network.tensors):
                owner, gain = owners[name], self._gains[network].get(name)
                axis = channels[owner].axis if owner in channels else None
                probes[network.prefix + name] = Probe(axis, owner in by_channels, gain)
        return Observer(self.root, probes, self._method)

    def _seen(self, network: Network, needed: Iterable[str]) -> dict[str, Range]:
        found = {name: self.ranges.get(network.prefix + name) for name in network.tensors}
        for name in needed:
            if not isinstance(found[name], Range):
                raise InputError(
                    f"the ranges lack tensor '{network.prefix}{name}':"
                    " calibrate this model, all of it"
                )
        return {name: entry for name, entry in found.items() if isinstance(entry, Range)}

    def _fitted(self, plan: StaticPlan) -> StaticPlan:
        """The plan, changed by what calibration has shown."""
        network, seen = plan.network, self._seen(plan.network, ())
        if network is not self.root and not seen.keys() >= {*self._groups(plan).deciders.values()}:
            return self.plan(network, dict.fromkeys(network.nodes, NOT_TAKEN))
        return with_parts_apart(plan, seen, coded=self.options.integer_only)

    def build(self, raised: Mapping[SourceNode, int]) -> Built:
        plans = {
            network: self._fitted(plan) for network, plan in self.plans_without(raised).items()
        }
        solutions = {network: self._solve(plan) for network, plan in plans.items()}
        layers = list(layers_of(plans.values()))
        sources = {x: solutions[x.node.network].parameters[x.input] for x in layers}
        keys = {layer: (layer.node, source.scale.tobytes()) for layer, source in sources.items()}
        new = (layer for layer in layers if keys[layer] not in self._weights)
        for layer, moments in with_moments(self.root, new, self.batches, self.options.progress):
            self._weights[keys[layer]] = self._round(layer, sources[layer], moments)
        saturating = 0
        for layer, source in sources.items():
            weight = self._weights[keys[layer]]
            bias = quantize_bias(layer, weight, source, self._input_mean(layer))
            solutions[layer.node.network].layers[layer.node] = weight, bias
            if self.options.full_range and not source.is_wide:
                saturating += can_saturate(weight.codes, layer.groups)
        if not raised:
            self._solutions = solutions
        qlinear = self.options.is_qoperator
        serializer = self.write(lambda w, graph: StaticWriter(w, solutions[graph], qlinear).write)
        widened = [layer.node for layer in layers if layer.node in self._wide]
        activations = {
            network.prefix + name: parameters
            for network, solution in solutions.items()
            for name, parameters in solution.parameters.items()
        }
        return Built(serializer, list(plans.values()), saturating, widened, activations)

    def _solve(self, plan: StaticPlan) -> Solution:
        groups, options = self._groups(plan), self.options
        steps = (step for node, step in plan.steps.items() if node in self._wide)
        wide = {name for step in steps for name in (*step.inputs, step.output)}
        activations = Activations(np.dtype(options.activations), options.symmetric)
        seen = self._seen(plan.network, groups.deciders.values())
        parameters = groups.solve(seen, activations, wide)
        read = {name for step in plan.steps.values() for name in step.inputs}
        for name, layer in uneven_layers(plan).items():
            if name not in read and (seen[name].axis, seen[name].low.size) == layer.writes:
                parameters[name] = activations.apart(
                    seen[name].low, seen[name].high, layer.writes.axis
                )
        return Solution(plan, parameters, groups.aligned, {})

    def _round(self, layer: Layer, source: Parameters, moments: Array | None) -> IntegerWeight:
        allowed = self.options.weight_range
        if source.is_wide and allowed is WeightRange.SAFE:  # only bytes are summed in 16 bits
            allowed = WeightRange.FULL
        if moments is not None:  # they are the float model's, whose channels have other scales
            factors = self._gains[layer.node.network].get(layer.input, 1) / source.relative
            terms = np.resize(factors, len(moments)).astype(moments.dtype)
            moments = moments * terms * terms[:, None]
        return quantize_weight(layer, source, allowed, moments)

    def _input_mean(self, layer: Layer) -> Array | None:
        """A transposed convolution gets none, as its taps do not all meet in one sum."""
        seen = self.ranges.get(layer.node.network.prefix + layer.input)
        if not (self.options.bias_correction and layer.product and seen) or seen.mean is None:
            return None
        return seen.mean if (seen.axis, seen.mean.size) == layer.reads else None

    def simulate(self, layer: Layer, x: Array) -> Array:
        solution, gains = self._solutions[layer.node.network], self._gains[layer.node.network]
        step, source = solution.plan.steps[layer.node], solution.parameters[layer.input]
        weight, bias = solution.layers[layer.node]
        real = weight.real(layer) / layer.along_inputs(np.resize(source.relative, layer.reads.size))
        before, after = (
            by_channel(layer, gains.get(name, np.ones(1))) for name in (layer.input, layer.output)
        )
        offsets = bias * weight.scale * source.widest
        y = layer.compute(source.rounded(x * before), real, offsets).clip(*step.bounds)
        if step.output in solution.plan.coded:
            y = solution.parameters[step.output].rounded(y)
        return np.asarray(y / after)
