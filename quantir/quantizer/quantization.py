"""From a float model, and sample data where it is needed, to a quantized one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from tempfile import TemporaryFile

import onnx

from quantir.data.array_files import FilePath
from quantir.exporter.serializing import Serializer
from quantir.importer.files.loading import Source
from quantir.model import Model
from quantir.quantizer.calibration.data import Data, Spooled, first_shapes
from quantir.quantizer.calibration.ranges import Range
from quantir.quantizer.feeding import feed
from quantir.quantizer.options import Options
from quantir.quantizer.planning.lengths import open_loops, with_fixed_lengths
from quantir.quantizer.planning.network import Network
from quantir.quantizer.planning.plan import Plan
from quantir.quantizer.report.ratios import POOR
from quantir.quantizer.report.scoring import ScoredOn, Scorer
from quantir.quantizer.report.summary import Summary, source_bytes, summarize
from quantir.quantizer.report.widening import Search
from quantir.quantizer.schemes.dynamic import Dynamic
from quantir.quantizer.schemes.integer_only import check_integer_only
from quantir.quantizer.schemes.scheme import Scheme
from quantir.quantizer.schemes.spelling import respelled
from quantir.quantizer.schemes.static import Static
from quantir.quantizer.schemes.weights_only import WeightsOnly
from quantir.runtime.errors import InputError, UnsupportedError
from quantir.runtime.limits import Limits, enforcing

_SCHEMES: dict[str, Callable[[Network, Options], Scheme[Plan]]] = {
    "static": Static,
    "dynamic": Dynamic,
    "weights": WeightsOnly,
}


def quantize(
    source: Source,
    batches: Data | None = None,
    *,
    method: str | None = None,
    per_channel_activations: bool | None = None,
    activations: str = "uint8",
    symmetric: bool = False,
    percentile: float | None = None,
    format: str | None = None,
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
    scheme: str = "static",
    weight_bits: int = 8,
    block_size: int = 32,
    evaluation: Data | None = None,
    target_db: float | None = None,
    rank: bool | None = None,
    error_compensation: bool | None = None,
    full_range: bool = False,
    sixteen_bit: Iterable[str] = (),
    integer_only: bool = False,
    metric: Callable[[Model], float] | None = None,
    max_drop: float | None = None,
    states: Mapping[str, str] | None = None,
) -> onnx.ModelProto:
    """A quantized model. The source is not changed. docs/quantizing.md explains every option.

    The `scheme` "static" calibrates activations on `batches`, or takes `ranges`. "dynamic" needs no
    data. "weights" has `weight_bits` in blocks, and rounds better with `batches`. `format` is "qdq"
    or "qoperator". `exclude` and `sixteen_bit` have names, operators or wildcard patterns of nodes.
    The result is scored on `evaluation`, on a share of `batches`, or on made-up inputs. If an
    output is below `target_db`, or 10 dB without one, the worst layers keep more precision, or else
    it is an error. So it is if `metric`, or the accuracy on folders of classes, falls by more than
    `max_drop`. `states` maps outputs to the inputs that they feed in a stream. `report=print`
    prints a summary.
    """
    given = locals()
    options = Options(**{each.name: given[each.name] for each in fields(Options)})
    result = prepare(source, batches, evaluation, options, limits, summarized=bool(report))
    if report and result.summary:
        report(result.summary)
    return result.serializer.model()


@dataclass(frozen=True)
class Outcome:
    serializer: Serializer
    summary: Summary | None


def prepare(
    source: Source,
    batches: Data | None,
    evaluation: Data | None,
    options: Options,
    limits: Limits | None,
    *,
    summarized: bool,
) -> Outcome:
    if options.rank and not summarized:
        raise InputError("rank needs a report to go to")
    if options.metric and options.max_drop is None and not summarized:
        raise InputError("metric needs a max_drop to hold, or a report to go to")
    with enforcing(limits), ExitStack() as stack:
        root = Network.read(source, options.opset)
        float_bytes = source_bytes(root) if summarized else 0
        excluded = root.select(options.exclude, "exclude")
        if options.integer_only and batches is not None and open_loops(root.graph, excluded):
            shapes, batches = first_shapes(batches, root.graph)
            root = with_fixed_lengths(root, shapes, excluded)
        scheme = _SCHEMES[options.scheme](respelled(root, options), options)
        scorer = None if evaluation is None else stack.enter_context(_evaluator(scheme, evaluation))
        if options.max_drop is not None and not (options.metric or (scorer and scorer.folders[1:])):
            raise InputError(
                "max_drop needs a metric, or an evaluation folder with a sub-folder for each class"
            )
        fed = feed(scheme, batches, evaluated=bool(scorer), summarized=summarized)
        if isinstance(scheme, Static) and (fault := scheme.unseen_fill()):
            raise UnsupportedError(fault)
        scorer = scorer or Scorer(scheme, fed.samples, fed.scored_on)
        search = Search(scorer)
        built, scores = search.result()
        if options.integer_only:
            check_integer_only(built, scorer.samples)
        if not summarized:
            return Outcome(built.serializer, None)
        if evaluation is None and (unseen := fed.scores_of(built, scores)):
            scores = replace(unseen, metric=scores.metric)
        has_data = scorer.on is not ScoredOn.MADE_UP
        if has_data and scores.worst < POOR and options.scheme != "weights":
            scores = replace(scores, within_reach=search.within_reach(scores.worst))
        if scores.batches and (has_data if options.rank is None else options.rank):
            scores = replace(scores, ranking=search.ranking(always=bool(options.rank)))
        summary = summarize(scheme, built, scores, scorer.samples, float_bytes)
        return Outcome(built.serializer, summary)


@contextmanager
def _evaluator(scheme: Scheme[Plan], evaluation: Data) -> Iterator[Scorer]:
    data = scheme.read(evaluation, "evaluation")
    if data.serves_once:
        with TemporaryFile() as file:
            yield Scorer(scheme, Spooled(data, file), ScoredOn.EVALUATION)
    else:
        yield Scorer(scheme, data, ScoredOn.EVALUATION, data.folders)
