"""What quantizing did to a model: its size, what stayed in floats, and its error."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from quantir.exporter.editing import graphs_within
from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.calibration.ranges import Precision, Ranges
from quantir.quantizer.planning.integer_plan import IntegerPlan
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.quantizer.planning.plan import Plan
from quantir.quantizer.report.normalization import normalization_warning
from quantir.quantizer.report.ratios import POOR, worst
from quantir.quantizer.report.scoring import ScoredOn, Scores
from quantir.quantizer.schemes.scheme import Built, Scheme, layers_of
from quantir.quantizer.schemes.static import NOT_TAKEN, Static
from quantir.runtime.ir.dtypes import from_onnx
from quantir.runtime.ir.printer import printable
from quantir.runtime.primitives.casting import packed_bytes

_LISTED = 5
_PHRASES = {
    ScoredOn.EVALUATION: "of the evaluation data",
    ScoredOn.HELD_BACK: "held back from calibration",
    ScoredOn.CALIBRATION: "of the calibration data",
    ScoredOn.MADE_UP: "of made-up inputs",
}


@dataclass(frozen=True)
class FloatNode:
    name: str
    operator: str
    reason: str


@dataclass(frozen=True)
class RankedLayer:
    name: str
    operator: str
    decibels: float
    """The worst output's signal-to-noise ratio if only this layer is quantized."""


@dataclass(frozen=True)
class Summary:
    float_bytes: int
    quantized_bytes: int
    quantized: Mapping[str, int]
    """How many nodes of each operator were quantized."""
    floats: Sequence[FloatNode]
    decibels: Mapping[str, float]
    """Each output's signal-to-noise ratio."""
    batches: int
    """How many batches that was measured on."""
    ranges: Ranges
    scored_on: str = ScoredOn.CALIBRATION
    """What those were: "evaluation", "held back", "calibration" or "made up"."""
    layers: Sequence[RankedLayer] = ()
    """From the one that adds the most error. Empty unless they were ranked."""
    widened: Sequence[str] = ()
    """The layers with more bits than the others."""
    warnings: Sequence[str] = ()
    agreement: Mapping[str, float] = field(default_factory=dict)
    """By output, how often the two models have the same top choice, or the same integer."""
    metric: tuple[float, float] | None = None
    """The user's, of the float model and of the quantized one."""
    accuracy: tuple[float, float] | None = None
    """Or else their top-1 accuracy in percent, on data with a folder for each class."""

    def __str__(self) -> str:
        sizes = f"{_size(self.float_bytes)} -> {_size(self.quantized_bytes)}"
        lines = [f"Size: {sizes} ({self.quantized_bytes / self.float_bytes:.0%})"]
        lines.append(f"Quantized: {_counted(self.quantized)}")
        if self.widened:
            lines.append(f"With more bits: {', '.join(self.widened)}")
        lines.append("Stayed in float:" if self.floats else "Stayed in float: nothing")
        by_reason: dict[str, Counter[str]] = defaultdict(Counter)
        for node in self.floats:
            by_reason[node.reason][node.operator] += 1
        lines += [f"  {_counted(counts)}: {reason}" for reason, counts in by_reason.items()]
        lines += self._error_lines()
        lines += [f"Warning: {text}." for text in self.warnings]
        return "\n".join(map(printable, lines))

    def _error_lines(self) -> Iterator[str]:
        if not self.decibels:
            return
        batches = "1 batch" if self.batches == 1 else f"{self.batches} batches"
        yield f"Signal-to-noise ratio on {batches} {_PHRASES[ScoredOn(self.scored_on)]}:"
        outputs = list(self.decibels.items())
        shown = outputs if len(outputs) <= _LISTED else outputs[:1]  # a decoder has many caches
        yield from (f"  {name}: {ratio:.1f} dB" for name, ratio in shown)
        if rest := dict(outputs[len(shown) :]):
            yield f"  the worst of {len(rest)} more outputs: {worst(rest.values()):.1f} dB"
        if self.accuracy:
            yield "Top-1 accuracy: {:.1f}% -> {:.1f}%".format(*self.accuracy)
        elif self.metric:
            yield "Metric: {:.4g} -> {:.4g}".format(*self.metric)
        elif self.agreement and self.scored_on != ScoredOn.MADE_UP:
            name, share = next(iter(self.agreement.items()))
            yield f"The two models agree on the top choice of {name} in {share:.1%} of the cases."
        if self.layers:
            yield "The layers that add the most error, each quantized alone:"
            for layer in self.layers[:_LISTED]:
                yield f"  {layer.name} ({layer.operator}): {layer.decibels:.1f} dB"
        else:
            yield "The layers are not ranked by their error: --rank, or rank=True, does that."


def summarize(
    scheme: Scheme[Plan], built: Built, scores: Scores, samples: Sequence[Batch], float_bytes: int
) -> Summary:
    quantized = Counter(x.origin.operator for plan in built.plans for x in plan.quantized_nodes())
    floats = [
        FloatNode(node.label, node.origin.operator, reason)
        for plan in built.plans
        for node, reason in _in_floats(plan).items()
    ]
    ranking = (scores.ranking or {}).items()
    return Summary(
        float_bytes,
        built.serializer.size(),
        dict(quantized),
        floats,
        scores.decibels,
        scores.batches,
        _ranges(scheme, built),
        scores.scored_on.value,
        [RankedLayer(x.label, (x.whole or x.origin).operator, ratio) for x, ratio in ranking],
        list(dict.fromkeys(node.label for node in built.widened)),
        list(_warnings(scheme, built, scores, samples, floats)),
        scores.agreement,
        metric=scores.metric if scheme.options.metric else None,
        accuracy=None if scheme.options.metric else scores.metric,
    )


def _in_floats(plan: Plan) -> Mapping[SourceNode, str]:
    if not isinstance(plan, IntegerPlan):
        return plan.float_nodes()
    nodes = (x for x in plan.network.nodes if x in plan.excluded)  # the others only move codes
    return {x: plan.excluded[x] for x in nodes if not x.reads_only_sizes}


def _ranges(scheme: Scheme[Plan], built: Built) -> Ranges:
    if not isinstance(scheme, Static):
        return Ranges({})
    is_measured = scheme.options.ranges is None and scheme.options.may_choose
    has_choices = is_measured or scheme.given or built.precision != Precision()
    return Ranges(scheme.ranges, built.precision if has_choices else None)


def _warnings(
    scheme: Scheme[Plan],
    built: Built,
    scores: Scores,
    samples: Sequence[Batch],
    floats: Sequence[FloatNode],
) -> Iterator[str]:
    if built.saturating:
        yield (
            f"with full-range weights, {built.saturating} of the layers can saturate in ONNX"
            " Runtime and OpenVINO on x86 processors without VNNI, which these figures leave out"
        )
    real = () if scores.scored_on is ScoredOn.MADE_UP else samples
    if text := normalization_warning(layers_of(scheme.plans.values()), real):
        yield text
    if any(node.reason == NOT_TAKEN for node in floats):
        yield "a branch of an If stayed in floats: calibrate on data that takes each branch"
    if scores.decibels and scores.scored_on is ScoredOn.CALIBRATION:
        yield "new data may score lower: give data that calibration did not see (--evaluate)"
    if scores.scored_on is ScoredOn.MADE_UP and built.precision != (scheme.given or Precision()):
        yield "made-up inputs have decided what is widened. Data may need less: give --evaluate"
    if scores.unlabelled:
        yield f"there is no accuracy, since {scores.unlabelled}"
    is_proven = scheme.given and scores.scored_on is ScoredOn.MADE_UP
    if scores.worst < POOR and scheme.options.scheme != "weights" and not is_proven:
        yield "the error is large" + _remedy(scores)


def _remedy(scores: Scores) -> str:
    if scores.scored_on is ScoredOn.MADE_UP:
        return " on made-up inputs. Score it on data, with --evaluate"
    if scores.within_reach is None:
        return ""
    return f". With --target-db {scores.within_reach} the worst layers get more precision"


def source_bytes(network: Network) -> int:
    file = network.file
    outside = sum(
        packed_bytes(math.prod(tensor.dims), from_onnx(tensor.data_type))
        for graph in graphs_within(file.proto.graph)
        for tensor in graph.initializer
        if tensor.data_location == onnx.TensorProto.EXTERNAL
    )
    if file.path and file.path.is_file():
        return file.path.stat().st_size + outside
    # Weight by weight, since protobuf cannot measure a message of over 2 GB.
    parts = (*file.proto.graph.initializer, *file.proto.graph.node)
    return sum(part.ByteSize() for part in parts) + outside


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common())
