"""Gives a scheme the data that it needs, and keeps some apart to measure on."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from quantir.quantizer.calibration.data import MOST_SCORED, Batch, Batches, Data, Split, pieces_of
from quantir.quantizer.calibration.ranges import Precision
from quantir.quantizer.calibration.streams import Stream
from quantir.quantizer.planning.plan import Plan
from quantir.quantizer.report.ratios import FLOOR, GOOD
from quantir.quantizer.report.scoring import ScoredOn, Scorer, Scores
from quantir.quantizer.schemes.scheme import Built, Scheme
from quantir.quantizer.schemes.static import Static
from quantir.runtime.errors import InputError

_SHARE = 2 / 5  # of the batches, which are held back to tune on or to judge by
_HARM = 2  # dB, that more data may cost before it is taken for an outlier
_GREAT_HARM = 6  # or a good model, which has more to lose by clipping than by rounding


@dataclass(frozen=True)
class Trial:
    """Of a model that had been neither calibrated nor tuned on the batches that scored it."""

    layer_count: int
    scores: Scores


@dataclass(frozen=True)
class Fed:
    samples: list[Batch]
    """To score on, if there is no evaluation data."""
    scored_on: ScoredOn
    trial: Trial | None = None

    def scores_of(self, built: Built, seen: Scores) -> Scores | None:
        """The trial's, if it was this model but for the last of the data, and no better."""
        trial = self.trial
        same = trial and trial.layer_count == built.layer_count and built.precision == Precision()
        is_fair = trial and FLOOR <= trial.scores.worst <= seen.worst + _HARM
        return trial.scores if trial and same and is_fair else None


def feed(scheme: Scheme[Plan], batches: Data | None, *, evaluated: bool, summarized: bool) -> Fed:
    options = scheme.options
    compensates = options.compensates(batches is not None)
    observes = isinstance(scheme, Static) and options.ranges is None
    if batches is None and (compensates or observes):
        raise InputError("there is no calibration data: give batches")
    if isinstance(scheme, Static) and options.ranges is not None:
        scheme.use(options.ranges)
    source = None if batches is None else scheme.read(batches)
    if not (compensates or observes):
        if batches is not None and evaluated:
            raise InputError("nothing is calibrated, so give either data or evaluation data")
        samples = (
            source.liveliest()
            if isinstance(source, Stream)
            else list(islice(source or (), MOST_SCORED))
        )
        return Fed(samples, ScoredOn.CALIBRATION if options.ranges else ScoredOn.EVALUATION)
    # Ranges take in more data at little cost. Compensation or a search would start again.
    for_good = not (evaluated or options.states) and (
        (options.target_db or 0) > FLOOR or (compensates and summarized)
    )
    tunes = observes and options.may_choose
    share = _SHARE / 2 if for_good and not tunes else _SHARE
    data = Split(source, share, holds_back=observes or for_good)
    seen = list(data) if compensates else data
    trial = None
    if observes and isinstance(scheme, Static):
        if len(data.first) == 1:
            _calibrate_on_one(scheme, data.first[0])
        else:
            scheme.calibrate(seen, data.total)
            trial = _finish(scheme, data, for_good=for_good, scored=summarized and not evaluated)
    tuning, judging = _roles(data, tunes=tunes, for_good=for_good)
    if compensates:
        scheme.batches = [*seen, *(tuning if for_good else data.kept * observes)]
    if isinstance(source, Stream):
        return Fed(source.liveliest(), ScoredOn.CALIBRATION)
    if for_good and judging and options.ranges is None:
        return Fed(judging, ScoredOn.HELD_BACK)
    return Fed([*data.first[:1], *data.kept], ScoredOn.CALIBRATION, trial)


def _roles(data: Split, *, tunes: bool, for_good: bool) -> tuple[list[Batch], list[Batch]]:
    """The held-back batches to tune on, and others to judge the result by."""
    kept = data.kept
    if not tunes or (for_good and len(kept) == 1):
        return [], kept
    period = 2 if for_good else 3
    return [x for n, x in enumerate(kept) if n % period != 1], kept[1::period]


def _finish(scheme: Static, data: Split, *, for_good: bool, scored: bool) -> Trial | None:
    """Tunes, and then calibrates on the held-back batches too, unless an outlier does harm."""
    tuning, judging = _roles(data, tunes=scheme.options.may_choose, for_good=for_good)
    judges = judging or tuning or data.first[:1]
    trial = _tune(
        scheme, tuning or data.first[:1], judges, scored=scored, others=data.passed * bool(tuning)
    )
    before, was_blind = scheme.ranges, scheme.unseen_fill()
    if more := tuning if for_good else data.kept:
        scheme.calibrate(more, None)
        scheme.settle()
        after = _try(scheme, judges) if trial and scheme.options.clips and not was_blind else None
        # A held-back batch may also have taken a new branch, with more layers.
        is_alike = trial and after and after.layer_count == trial.layer_count
        if trial and after and is_alike:
            harm = _GREAT_HARM if after.scores.worst >= GOOD else _HARM
            if after.scores.worst < trial.scores.worst - harm:
                scheme.ranges = before
    return trial if judging else None


def _calibrate_on_one(scheme: Static, batch: Batch) -> None:
    """Its own samples are held back, if the model takes them apart."""
    graph = scheme.root.graph
    if (pieces := pieces_of(batch, graph))[1:] and scheme.options.may_choose:
        with suppress(InputError):
            data = Split(Batches(pieces, graph), _SHARE, holds_back=True)
            scheme.calibrate(data, None)
            tuning, judging = _roles(data, tunes=True, for_good=False)
            if tuning:
                _tune(scheme, tuning, judging or tuning, scored=False, others=data.passed)
    scheme.forget()  # the samples may act on each other in the whole batch
    scheme.calibrate([batch], 1)
    if scheme.tuner and scheme.tuner.has_measured:
        scheme.settle()
    else:
        _tune(scheme, [batch], [batch], scored=False, others=0)


def _try(scheme: Static, batches: list[Batch]) -> Trial:
    built = scheme.build(Precision())
    scores = Scorer(scheme, batches, ScoredOn.HELD_BACK).score(built, final=False)
    return Trial(built.layer_count, scores)


def _tune(
    scheme: Static, batches: list[Batch], judges: list[Batch], *, scored: bool, others: int
) -> Trial | None:
    """The tuner only estimates, so its choices must also beat plain ranges in the real model."""
    scheme.tuner = tuner = scheme.new_tuner()
    tuner.is_plain = scheme.options.may_choose
    scheme.settle()
    if not scheme.options.may_choose:
        return _try(scheme, judges) if scored else None
    plain, outputs = _try(scheme, judges), Scorer(scheme, judges, ScoredOn.HELD_BACK).judged
    tuner.measure(scheme.root, outputs, batches, others=others)
    tuner.is_plain = False
    scheme.settle()
    tuned = _try(scheme, judges)
    tuner.is_plain = plain.scores.worst > tuned.scores.worst
    scheme.settle()
    return plain if tuner.is_plain else tuned
