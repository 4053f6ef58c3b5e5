"""8-bit weights, and activations whose scales come from calibration."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from quantir.data.array_files import FilePath
from quantir.exporter.saturation import can_saturate
from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.calibration.observation import Gathered, Observer
from quantir.quantizer.calibration.ranges import Precision, Range, Ranges
from quantir.quantizer.calibration.statistics import Masked, Method, Probe
from quantir.quantizer.options import Options
from quantir.quantizer.planning.alignment import Alignment, Family, read_policies
from quantir.quantizer.planning.channels import find_channels
from quantir.quantizer.planning.ends import uneven_layers, with_parts_apart
from quantir.quantizer.planning.fills import Fill
from quantir.quantizer.planning.integer_plan import IntegerPlan, masked_in
from quantir.quantizer.planning.layers import Layer
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.quantizer.planning.steps import StaticPlan
from quantir.quantizer.rounding.compensation import with_moments
from quantir.quantizer.rounding.parameters import Parameters, along
from quantir.quantizer.rounding.pinning import coarsen, empty_row_levels, pinned, refine_zeros
from quantir.quantizer.rounding.weights import (
    IntegerWeight,
    WeightRange,
    quantize_bias,
    quantize_weight,
)
from quantir.quantizer.schemes.scheme import Built, Scheme, Widening, layers_of
from quantir.quantizer.schemes.static_writer import Solution, StaticWriter
from quantir.quantizer.tuning.tuner import Tuner
from quantir.runtime.errors import InputError, UnsupportedError
from quantir.runtime.ir.dtypes import FLOAT32, Array

NOT_TAKEN = "no calibration batch took its branch"
_WIDE_OPSET = 21


class Static(Scheme[StaticPlan]):
    def __init__(self, root: Network, options: Options) -> None:
        super().__init__(root, options)
        self.ranges = Ranges({})
        """What the next model is built from."""
        self.tuner: Tuner | None = None
        self._method = Method(options.method or "minmax", options.symmetric, options.percentile)
        self._policies = read_policies(options.align)
        self._wide = root.select(options.sixteen_bit, "give 16 bits to")
        steps = {node for plan in self.plans.values() for node in plan.steps}
        for pattern in options.sixteen_bit:
            if steps.isdisjoint(root.select([pattern], "")):
                raise InputError(f"cannot give 16 bits to {pattern!r}: it has no codes of its own")
        self._channels = {network: find_channels(network) for network in root.walk()}
        self._gathered: Gathered = {}
        self._observed = Ranges({})
        self._weights: dict[SourceNode, tuple[object, IntegerWeight]] = {}
        self._solutions: dict[Network, Solution] = {}

    def plan(self, network: Network, excluded: Mapping[SourceNode, str]) -> StaticPlan:
        plan = (IntegerPlan if self.options.integer_only else StaticPlan)(network, excluded)
        if network is self.root and self.options.states:
            plan.shared += self.options.states.items()
        return plan

    def calibrate(self, batches: Iterable[Batch], count: int | None) -> None:
        """Take in more data."""
        executor, progress = self.options.executor, self.options.progress
        self.ranges = self._observed = self._observer().observe(
            self._gathered, batches, count, executor, progress
        )

    def forget(self) -> None:
        """The data so far."""
        self._gathered = {}

    def use(self, given: Mapping[str, Range] | FilePath) -> None:
        ranges = Ranges.load(given) if isinstance(given, str | os.PathLike) else given
        if not isinstance(ranges, Mapping):
            raise InputError(
                f"ranges must come from calibrate, or be a path, not {type(given).__name__}"
            )
        chosen, ranges = getattr(ranges, "chosen", None), dict(ranges)
        for network, plan in self.plans.items():
            for name, masked in masked_in(plan).items():
                if isinstance(entry := ranges.get(path := network.prefix + name), Range):
                    ranges[path] = _without_mask(path, entry, masked)
        self.ranges = self._observed = Ranges(ranges)
        alignment, options = self._alignment(self.plans[self.root]), self.options
        seen = self._seen(self.root, alignment.deciders.values()).values()
        if chosen:
            self.given = replace(chosen, floats=frozenset()) if options.integer_only else chosen
        if chosen or any(entry.ratios is not None for entry in seen):
            return  # `quantize` has chosen them
        wanted = any(
            x.size > 1 and options.needs_ratios(folded=x.is_folded) for x in alignment.families
        )
        if wanted and all(entry.channels().size == 2 for entry in seen):
            raise InputError("per-channel activations need ranges that were calibrated per channel")
        self.tuner = self.new_tuner()
        self.settle()

    def fills(self) -> Iterator[tuple[Fill, Mapping[str, Range]]]:
        """Each with what has been observed of its graph."""
        for network, plan in self.plans.items():
            for fill in plan.fills if isinstance(plan, IntegerPlan) else ():
                yield fill, network.own(self._observed)

    def unseen_fill(self) -> str:
        """What is wrong, if the data so far leaves no room for a mask or a state."""
        return next(filter(None, (fill.fault(seen) for fill, seen in self.fills())), "")

    def new_tuner(self) -> Tuner:
        plans = map(self._fitted, self.plans.values())
        families = (family for plan in plans for family in self._alignment(plan).families)
        apart = {x.prefix + name for x, plan in self.plans.items() for name in self._apart(plan)}
        tuned = (x for x in families if apart.isdisjoint(x.network.prefix + n for n in x.places))
        return Tuner(tuned, self._observed, self.options)

    def settle(self) -> None:
        """Apply the tuner's choices to all that has been observed."""
        self.ranges = Ranges(self.tuner.ranges(self._observed)) if self.tuner else self._observed

    def widenings(
        self, outputs: Collection[str], samples: Sequence[Batch], ranked: Callable[[], list[str]]
    ) -> list[Widening]:
        if self.options.is_wide or self._with_16_bits is None:
            return []
        tuner = self.tuner
        if not (tuner and tuner.has_measured):
            tuner = self.new_tuner()
            tuner.measure(self.root, outputs, samples, others=0)
        return tuner.widenings()

    @cached_property
    def _with_16_bits(self) -> "Static | None":
        """Itself, at an opset that has such codes. A model keeps its own unless it needs them."""
        try:
            root = self.root.upgraded(_WIDE_OPSET)
        except UnsupportedError:
            return None
        return self if root is self.root else Static(root, self.options)

    def _alignment(self, plan: StaticPlan) -> Alignment:
        return Alignment(plan, self._policies, self._channels[plan.network])

    def _observer(self) -> Observer:
        probes = {}
        for network, plan in self.plans.items():
            alignment, channels = self._alignment(plan), self._channels[network]
            masked = masked_in(plan)
            for family in alignment.families:
                # Each channel's extremes are always seen, but a histogram of its own is large.
                apart = family.size > 1 and self.options.needs_ratios(folded=family.is_folded)
                for group in family.groups:
                    # Layers that go back to floats break groups up, so any member may decide.
                    for owner in group.members:
                        axis = channels[owner].axis if owner in channels else None
                        for name in (owner, group.deciders.get(owner, owner)):
                            probes[network.prefix + name] = Probe(axis, apart, masked.get(name))
            if isinstance(plan, IntegerPlan):  # these count even where they stay floats
                fills = (name for fill in plan.fills for name in (fill.name, *fill.inputs))
                for name in (*plan.masking.measured, *fills):
                    probes.setdefault(network.prefix + name, Probe(None, False, masked.get(name)))
                for path in probes.keys() & {network.prefix + x.key for x in plan.guarded.values()}:
                    probes[path] = replace(probes[path], drops_nan=True)
        order = (network.prefix + name for network in self.plans for name in network.tensors)
        probes = {x: probes[x] for x in order if x in probes}
        return Observer(self.root, probes, self._method, self.options.integer_only)

    def _seen(self, network: Network, needed: Iterable[str]) -> Mapping[str, Range]:
        found = {k: x for k, x in network.own(self.ranges).items() if isinstance(x, Range)}
        for name in needed:
            if name not in found:
                node = next((x for x in network.nodes if x.key == name), None)
                remedy = "calibrate this model, all of it"
                if node and node.whole and node.whole.output != name:
                    remedy = f"it lies inside {node.whole}, so use ranges that quantize has saved"
                raise InputError(f"the ranges lack tensor '{network.prefix}{name}': {remedy}")
        return found

    def _fitted(self, plan: StaticPlan) -> StaticPlan:
        """The plan, changed by what calibration has shown."""
        network, seen = plan.network, self._seen(plan.network, ())
        if network.prefix and not seen.keys() >= {*self._alignment(plan).deciders.values()}:
            return self.plan(network, dict.fromkeys(network.nodes, NOT_TAKEN))
        return with_parts_apart(plan, seen, coded=self.options.integer_only)

    def _apart(self, plan: StaticPlan) -> dict[str, Layer]:
        """The results whose channels no step reads, and may so have any scales."""
        plan = self._fitted(plan)
        read = {name for step in plan.steps.values() for name in step.inputs}
        return {name: layer for name, layer in uneven_layers(plan).items() if name not in read}

    def build(self, precision: Precision) -> Built:
        if precision.wide and (twin := self._with_16_bits) and twin is not self:
            twin.ranges, twin.batches = self.ranges, self.batches
            return twin.build(precision)
        plans = {x: self._fitted(plan) for x, plan in self.plans_without(precision.floats).items()}
        solutions = {network: self._solve(plan, precision.wide) for network, plan in plans.items()}
        layers = list(layers_of(plans.values()))
        sources = {x: solutions[x.node.network].parameters[x.input] for x in layers}
        keys = {
            layer: (source.steps.tobytes(), len(self.batches)) for layer, source in sources.items()
        }
        new = (x for x in layers if self._weights.get(x.node, [None])[0] != keys[x])
        for layer, moments in with_moments(self.root, new, self.batches, self.options.progress):
            self._weights[layer.node] = keys[layer], self._round(layer, sources[layer], moments)
        saturating = 0
        for layer, source in sources.items():
            weight = self._weights[layer.node][1]
            bias = quantize_bias(layer, weight, source, self._input_mean(layer))
            solutions[layer.node.network].layers[layer.node] = weight, bias
            if self.options.full_range and not source.is_wide:
                saturating += can_saturate(weight.codes, layer.groups)
        if precision == Precision():
            self._solutions = solutions
        qlinear = self.options.is_qoperator
        serializer = self.write(lambda w, graph: StaticWriter(w, solutions[graph], qlinear).write)
        widened = [
            node
            for solution in solutions.values()
            for node, step in solution.plan.steps.items()
            if solution.is_wide(step) and not self.options.is_wide
        ]
        activations = {
            network.prefix + name: parameters
            for network, solution in solutions.items()
            for name, parameters in solution.parameters.items()
        }
        return Built(serializer, list(plans.values()), precision, saturating, widened, activations)

    def _solve(self, plan: StaticPlan, widened: Collection[str]) -> Solution:
        network, alignment, options = plan.network, self._alignment(plan), self.options
        steps = (step for node, step in plan.steps.items() if node in self._wide)
        wide = {name for step in steps for name in (*step.inputs, step.output)}
        wide.update(name for name in plan.quantized if network.prefix + name in widened)
        seen = self._seen(network, alignment.deciders.values())
        groups = [group for family in alignment.families for group in family.groups]
        wide.update(*(group.members for group in groups if not wide.isdisjoint(group.members)))
        if isinstance(plan, IntegerPlan):
            if plan.steps:  # a branch that no batch took has none
                self._seen(network, plan.masking.measured)
            wide |= plan.masking.widened_with(wide)
            wide.update(*(x.members for x in groups if not wide.isdisjoint(x.members)))
        ends, ratios = dict[str, tuple[float, float]](), dict[str, Array]()
        for group in groups:
            ranges = [seen[name] for name in group.deciders.values()]
            union = (
                min(float(x.low.min()) for x in ranges),
                max(float(x.high.max()) for x in ranges),
            )
            ends |= dict.fromkeys(group.members, union)
        for family in alignment.families:
            ratios |= self._ratios(family, seen)
        parameters: dict[str, Parameters] = {}
        for group in groups:
            first = group.members[0]
            codes = options.wide_codes if first in wide else options.codes
            if isinstance(plan, IntegerPlan):
                found = pinned(plan, group, ends[first], seen, codes)
            else:
                found = codes.solve(*ends[first])
            parameters |= {name: replace(found, ratios=ratios.get(name)) for name in group.members}
        for name, layer in self._apart(plan).items():
            low, high = seen[name].channels()
            if seen[name].axis == layer.writes.axis and low.size == layer.writes.size:
                codes = options.wide_codes if name in wide else options.codes
                parameters[name] = codes.apart(low, high, layer.writes.axis)
        empty_below = {}
        if isinstance(plan, IntegerPlan):
            refine_zeros(plan, groups, seen, parameters)
            coarsen(plan, groups, parameters)
            empty_below = dict(empty_row_levels(plan, seen, parameters))
        return Solution(plan, parameters, alignment, empty_below, {})

    def _ratios(self, family: Family, seen: Mapping[str, Range]) -> dict[str, Array]:
        """Those that the ranges have, if they suit the plan. A range holds without them too."""
        if family.size == 1 or not self.options.allows_ratios(folded=family.is_folded):
            return {}
        slots, axes = np.zeros(family.size, FLOAT32), {}
        for name, places in family.places.items():
            entry = seen.get(name)
            if not (entry and entry.axis and entry.ratios is not None):
                return {}
            if (entry.axis, entry.ratios.size) != family.channels[name]:
                return {}
            axes[name] = entry.axis
            np.maximum.at(slots, places, entry.ratios)
        return {name: along(axis, slots[family.places[name]]) for name, axis in axes.items()}

    def _round(self, layer: Layer, source: Parameters, moments: Array | None) -> IntegerWeight:
        allowed = self.options.weight_range
        if source.is_wide and allowed is WeightRange.SAFE:  # only bytes are summed in 16 bits
            allowed = WeightRange.FULL
        if moments is not None:  # they are the float model's, whose channels have other scales
            terms = np.resize(1 / source.relative, len(moments)).astype(moments.dtype)
            moments = moments * terms * terms[:, None]
        return quantize_weight(layer, source, allowed, moments)

    def _input_mean(self, layer: Layer) -> Array | None:
        """A transposed convolution gets none, as its taps do not all meet in one sum."""
        seen = self.ranges.get(layer.node.network.prefix + layer.input)
        if not (self.options.bias_correction and layer.product and seen) or seen.mean is None:
            return None
        return seen.mean if (seen.axis, seen.mean.size) == layer.reads else None

    def simulate(self, layer: Layer, x: Array) -> Array:
        solution = self._solutions[layer.node.network]
        step, source = solution.plan.steps[layer.node], solution.parameters[layer.input]
        weight, bias = solution.layers[layer.node]
        real = weight.real(layer) / layer.along_inputs(np.resize(source.relative, layer.reads.size))
        offsets = bias * weight.scale * source.scale
        y = layer.compute(source.rounded(x), real, offsets).clip(*step.bounds)
        return (
            solution.parameters[step.output].rounded(y) if step.output in solution.plan.coded else y
        )


def _without_mask(name: str, entry: Range, masked: Masked) -> Range:
    if entry.unmasked is not None:
        return Range(entry.unmasked.min(), entry.unmasked.max())
    if np.min(entry.channels() * masked.sign) < masked.fill_level:
        raise InputError(
            f"the range of '{name}' has a mask in it: give batches in place of the ranges"
        )
    return entry
