"""From a float model, and sample data where it is needed, to a quantized one."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, fields, replace
from itertools import islice

import onnx

from quantir.data.array_files import FilePath
from quantir.exporter.serializing import Serializer
from quantir.importer.files.loading import Source
from quantir.quantizer.calibration.data import MOST_SCORED, Batch, Batches, Data, Split
from quantir.quantizer.calibration.ranges import Range
from quantir.quantizer.options import Options
from quantir.quantizer.planning.network import Network
from quantir.quantizer.planning.plan import Plan
from quantir.quantizer.report.ratios import FLOOR
from quantir.quantizer.report.scoring import ScoredOn, Scorer, Scores
from quantir.quantizer.report.summary import Summary, source_bytes, summarize
from quantir.quantizer.schemes.dynamic import Dynamic
from quantir.quantizer.schemes.integer_only import check_integer_only
from quantir.quantizer.schemes.scheme import Scheme
from quantir.quantizer.schemes.spelling import respelled
from quantir.quantizer.schemes.static import Static
from quantir.quantizer.schemes.weights_only import WeightsOnly
from quantir.runtime.errors import InputError
from quantir.runtime.limits import Limits, enforcing

_SCHEMES: dict[str, Callable[[Network, Options], Scheme[Plan]]] = {
    "static": Static,
    "dynamic": Dynamic,
    "weights": WeightsOnly,
}
_SHARE_LENT = 1 / 3  # held back from calibration only for a summary's figures
_SHARE_KEPT = 1 / 5  # held back for good


def quantize(
    source: Source,
    batches: Data | None = None,
    *,
    method: str = "minmax",
    per_channel_activations: bool = False,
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
) -> onnx.ModelProto:
    """A quantized model. The source is not changed. docs/quantizing.md explains every option.

    The `scheme` "static" calibrates activations on `batches`, or takes `ranges`. "dynamic" needs no
    data. "weights" has `weight_bits` in blocks, and rounds better with `batches`. `format` is "qdq"
    or "qoperator". `exclude` and `sixteen_bit` have names, operators or wildcard patterns of nodes.
    The result is scored on `evaluation`, on a share of `batches`, or on made-up inputs. If an
    output is below `target_db`, or 10 dB without one, the worst layers keep more precision, or else
    it is an error. `report=print` prints a summary.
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


@dataclass(frozen=True)
class _Trial:
    """Of a model that had not yet been calibrated on the batches that it was scored on."""

    layer_count: int
    scores: Scores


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
    with enforcing(limits):
        root = Network.read(source, options.opset)
        float_bytes = source_bytes(root) if summarized else 0
        scheme = _SCHEMES[options.scheme](respelled(root, options), options)
        tests = [] if evaluation is None else list(Batches(evaluation, root.graph, "evaluation"))
        samples, scored_on, trial = _calibrate(scheme, batches, bool(tests), summarized)
        scorer = Scorer(scheme, tests or samples, ScoredOn.EVALUATION if tests else scored_on)
        built, scores = scorer.measure()
        if options.integer_only:
            check_integer_only(built.serializer, scheme, samples or tests)
        if not summarized:
            return Outcome(built.serializer, None)
        ranks = scorer.on is not ScoredOn.MADE_UP if options.rank is None else options.rank
        if ranks and scores.batches and scores.ranking is None:
            scores = replace(scores, ranking=scorer.rank(built, always=bool(options.rank)))
        if trial and trial.layer_count == built.layer_count and trial.scores.worst >= FLOOR:
            scores = replace(trial.scores, ranking=scores.ranking)
        return Outcome(built.serializer, summarize(scheme, built, scores, float_bytes))


def _calibrate(
    scheme: Scheme[Plan], batches: Data | None, has_tests: bool, summarized: bool
) -> tuple[list[Batch], ScoredOn, _Trial | None]:
    """Give the scheme the data that it needs. Returns batches to score on, and what they are."""
    options, graph = scheme.options, scheme.root.graph
    compensates = options.compensates(batches is not None)
    observes = isinstance(scheme, Static) and options.ranges is None
    if batches is None and (compensates or observes):
        raise InputError("there is no calibration data: give batches")
    if isinstance(scheme, Static) and options.ranges is not None:
        scheme.use(options.ranges)
    if not (compensates or observes):
        if batches is not None and has_tests:
            raise InputError("nothing is calibrated, so give either data or evaluation data")
        samples = [] if batches is None else list(islice(Batches(batches, graph), MOST_SCORED))
        return samples, ScoredOn.CALIBRATION if options.ranges else ScoredOn.EVALUATION, None
    # Ranges take in more data at little cost. Compensation or a search would start again.
    for_good = (options.target_db or 0) > FLOOR or (compensates and summarized)
    share = 0 if has_tests else _SHARE_KEPT if for_good else _SHARE_LENT
    data = Split(batches, graph, share, holds_back=for_good or summarized)
    scheme.batches = list(data) if compensates else []
    trial = None
    if observes and isinstance(scheme, Static):
        scheme.calibrate(scheme.batches or data, data.count)
        if summarized and data.kept and not for_good:
            built, scorer = scheme.build({}), Scorer(scheme, data.kept, ScoredOn.HELD_BACK)
            trial = _Trial(built.layer_count, scorer.score(built))
            scheme.calibrate(data.kept, None)  # so that asking for a summary changes nothing
    if for_good and data.kept and options.ranges is None:
        return data.kept, ScoredOn.HELD_BACK, None
    return [*data.first, *data.kept], ScoredOn.CALIBRATION, trial
