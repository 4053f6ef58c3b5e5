"""Gives a scheme the data that it needs, and keeps some apart to measure on."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from quantir.quantizer.calibration.data import MOST_SCORED, Batch, Batches, Data, Split, pieces_of
from quantir.quantizer.planning.plan import Plan
from quantir.quantizer.report.ratios import FLOOR
from quantir.quantizer.report.scoring import ScoredOn, Scorer, Scores
from quantir.quantizer.schemes.scheme import Built, Precision, Scheme
from quantir.quantizer.schemes.static import Static
from quantir.runtime.errors import InputError

_SHARE_LENT = 1 / 3  # held back from calibration until it has been measured on
_SHARE_KEPT = 1 / 5  # held back for good


@dataclass(frozen=True)
class Trial:
    """Of a model that had not yet been calibrated on the batches that it was scored on."""

    layer_count: int
    scores: Scores


@dataclass(frozen=True)
class Fed:
    samples: list[Batch]
    """To score on, if there is no evaluation data."""
    scored_on: ScoredOn
    trial: Trial | None = None

    def scores_of(self, built: Built) -> Scores | None:
        """Those of the trial, if that was the same model but for the last of the data."""
        trial = self.trial
        same = trial and trial.layer_count == built.layer_count and built.precision == Precision()
        return trial.scores if trial and same and trial.scores.worst >= FLOOR else None


def feed(scheme: Scheme[Plan], batches: Data | None, *, evaluated: bool, summarized: bool) -> Fed:
    options = scheme.options
    compensates = options.compensates(batches is not None)
    observes = isinstance(scheme, Static) and options.ranges is None
    if batches is None and (compensates or observes):
        raise InputError("there is no calibration data: give batches")
    if isinstance(scheme, Static) and options.ranges is not None:
        scheme.use(options.ranges)
    if not (compensates or observes):
        if batches is not None and evaluated:
            raise InputError("nothing is calibrated, so give either data or evaluation data")
        samples = [] if batches is None else list(islice(scheme.read(batches), MOST_SCORED))
        return Fed(samples, ScoredOn.CALIBRATION if options.ranges else ScoredOn.EVALUATION)
    # Ranges take in more data at little cost. Compensation or a search would start again.
    for_good = not evaluated and ((options.target_db or 0) > FLOOR or (compensates and summarized))
    source = None if batches is None else scheme.read(batches)
    data = Split(source, _SHARE_KEPT if for_good else _SHARE_LENT, holds_back=observes or for_good)
    seen = list(data) if compensates else data
    trial = None
    if observes and isinstance(scheme, Static):
        if len(data.first) == 1:
            _calibrate_on_one(scheme, data.first[0])
        else:
            scheme.calibrate(seen, data.total)
            trial = _tune(scheme, data.kept, scored=summarized and not evaluated)
            if not for_good:
                scheme.calibrate(data.kept, None)
        scheme.settle()
    if compensates:
        scheme.batches = [*seen, *data.kept * (observes and not for_good)]
    if for_good and data.kept and options.ranges is None:
        return Fed(data.kept, ScoredOn.HELD_BACK)
    return Fed([*data.first[:1], *data.kept], ScoredOn.CALIBRATION, trial)


def _calibrate_on_one(scheme: Static, batch: Batch) -> None:
    """Its own samples are held back, if the model takes them apart."""
    graph = scheme.root.graph
    if (pieces := pieces_of(batch, graph))[1:] and scheme.options.may_choose:
        with suppress(InputError):
            data = Split(Batches(pieces, graph), _SHARE_LENT, holds_back=True)
            scheme.calibrate(data, None)
            _tune(scheme, data.kept, scored=False)
    scheme.forget()
    scheme.calibrate([batch], 1)
    if not (scheme.tuner and scheme.tuner.has_measured):
        _tune(scheme, [batch], scored=False, unseen=False)


def _tune(
    scheme: Static, batches: list[Batch], *, scored: bool, unseen: bool = True
) -> Trial | None:
    """The tuner only estimates, so its choices must also beat plain ranges in the real model."""
    scorer = Scorer(scheme, batches, ScoredOn.HELD_BACK)

    def trial() -> Trial:
        scheme.settle()
        built = scheme.build(Precision())
        return Trial(built.layer_count, scorer.score(built, by_metric=False))

    scheme.tuner = tuner = scheme.new_tuner()
    if not scheme.options.may_choose:
        return trial() if scored else None
    tuner.is_plain = True
    plain = trial()
    tuner.measure(scheme.root, scorer.judged, batches, unseen=unseen)
    tuner.is_plain = False
    tuned = trial()
    tuner.is_plain = plain.scores.worst > tuned.scores.worst
    return plain if tuner.is_plain else tuned
