"""Gives as few layers as it must more precision, until a model is as good as was asked."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate

from quantir.quantizer.calibration.made_up import takes_tokens
from quantir.quantizer.calibration.ranges import Precision
from quantir.quantizer.planning.network import SourceNode
from quantir.quantizer.planning.quotients import divided_sums
from quantir.quantizer.planning.steps import StaticPlan
from quantir.quantizer.report.ratios import FLOOR, GOOD, POOR, worst
from quantir.quantizer.report.scoring import ScoredOn, Scorer, Scores
from quantir.quantizer.schemes.scheme import Built, Widening
from quantir.quantizer.schemes.static import Static
from quantir.runtime.errors import InputError

_FLOOR_ON_NOISE = 1  # dB: a sound language model of 4 bits keeps little more on random tokens
_DOMINANT = 0.2  # of the noise
_LITTLE_WORK, _SOME_WORK = 0.05, 0.15  # of the multiply-adds
_SPARE = 2  # dB, since a higher target is measured on other batches
_SLACK = 1e-9  # a drop of just max_drop, between two sums of floats


class Search:
    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._scheme, self._options = scorer, scorer.scheme, scorer.scheme.options
        self._target = _target(scorer)
        self._plain = self._scheme.build(Precision())
        if not self._plain.layer_count:
            raise InputError("there is nothing to quantize: no batch takes a branch with a layer")
        self._ranking: dict[SourceNode, float] | None = None
        self._tried: dict[tuple[int, int], Scores] = {}
        self._last: tuple[Built, Scores] | None = None

    def result(self) -> tuple[Built, Scores]:
        """The model that reaches the target, or else the floor, within `max_drop`."""
        self._suffices(0, 0)
        if self._options.integer_only and self._is_mediocre():
            self._target = max(self._target, self._aim())
        if not self._suffices(0, 0):
            self._last, most, floats = None, len(self._widenings), 0
            if not self._suffices(most, 0) and not self._options.integer_only:
                # The last count would leave nothing quantized.
                floats = _fewest(1, len(self._ranked()), partial(self._suffices, most))
            if self._last:
                _fewest(int(not floats), most, lambda wide: self._suffices(wide, floats))
        elif count := self._worth_widening():
            self._suffices(count, 0, self._tried[0, 0].worst)
        if self._last is None:
            raise InputError(self._refusal())
        return self._last

    def ranking(self, *, always: bool) -> dict[SourceNode, float] | None:
        if self._ranking is None:
            self._ranking = self._scorer.rank(self._plain, always=always)
        return self._ranking

    def within_reach(self, decibels: float) -> int | None:
        """A target well above `decibels` that more bits, or a layer in floats, do meet."""
        most = len(self._widenings)
        floats = int(not self._options.integer_only and self._plain.layer_count > 1)
        for counts in (most, 0), (most, floats):
            if (best := self._scores(*counts)[1].worst) >= decibels + 2 * _SPARE:
                return math.floor(min(best - _SPARE, 2 * FLOOR))
        return None

    def _is_mediocre(self) -> bool:
        """And whether it is left to the quantizer what to do about that."""
        options = self._options
        is_free = options.target_db is None and options.max_drop is None and options.clips
        return is_free and options.scheme == "static" and self._tried[0, 0].worst < GOOD

    def _worth_widening(self) -> int:
        """Unasked, only the few tensors that give much of a mediocre model's noise."""
        if self._options.integer_only or not self._is_mediocre():
            return 0
        count, noise, work = 0, 1.0, 0.0
        for each in self._widenings:
            work += each.work
            if not each.noise > _DOMINANT * noise or work > _LITTLE_WORK:
                break
            count, noise = count + 1, noise - each.noise
        return count

    def _aim(self) -> float:
        """What an integer-only model is widened to unasked, since it rounds many more tensors.

        That is good if it is cheap, and not poor at any cost.
        """
        works = list(accumulate(each.work for each in self._widenings))
        counts = bisect_left(works, _SOME_WORK), len(works)
        cheap, best = (self._scores(count, 0)[1].worst - 1 for count in counts)
        return min(max(cheap, POOR + _SPARE), best, GOOD)

    @cached_property
    def _widenings(self) -> list[Widening]:
        return self._scheme.widenings(self._scorer.judged, self._scorer.samples, self._ranked)

    @cached_property
    def _always_wide(self) -> frozenset[str]:
        """What the data need not show to be too coarse."""
        plans = (plan for plan in self._plain.plans if isinstance(plan, StaticPlan))
        names = frozenset(x.network.prefix + name for x in plans for name in divided_sums(x))
        return names if names and self._widenings else frozenset()

    def _ranked(self) -> list[str]:
        tables = (node for plan in self._plain.plans for node in plan.tables)
        return [node.path for node in (*(self.ranking(always=True) or ()), *tables)]

    def _scores(self, wide: int, floats: int) -> tuple[Built, Scores]:
        """With so many of the widenings, and so many layers in floats."""
        widened = frozenset(each.name for each in (self._widenings[:wide] if wide else ()))
        kept = frozenset(self._ranked()[:floats] if floats else ())
        given = self._scheme.given or Precision(self._always_wide)
        precision = Precision(widened | given.wide, kept | given.floats)
        built = self._plain if precision == Precision() else self._scheme.build(precision)
        return built, self._scorer.score(built)

    def _suffices(self, wide: int, floats: int, least: float = -math.inf) -> bool:
        if (wide, floats) not in self._tried:
            built, scores = self._scores(wide, floats)
            self._tried[wide, floats] = scores
            if not self._shortfall(scores) and scores.worst >= least:
                self._last = built, scores
        return not self._shortfall(self._tried[wide, floats])

    def _shortfall(self, scores: Scores) -> str:
        """How the scores fall short, if they do."""
        drop = self._options.max_drop
        if drop is not None and scores.metric is None:
            raise InputError(f"max_drop has no accuracy to hold, since {scores.unlabelled}")
        if scores.worst < self._target:
            name = min(scores.decibels, key=lambda name: worst([scores.decibels[name]]))
            return f"output {name!r} has {scores.worst:.1f} dB"
        if drop is None or scores.metric is None:
            return ""
        before, after = scores.metric
        if not math.isfinite(before):
            raise InputError(f"the metric of the float model is {before}")
        return "" if before - after <= drop + _SLACK else f"{before:.4g} falls to {after:.4g}"

    def _refusal(self) -> str:
        options, best = self._options, max(self._tried.values(), key=lambda scores: scores.worst)
        how = "even with 16 bits" if options.integer_only else "with any layer quantized"
        text = f"is out of reach {how}: {self._shortfall(best)}"
        if best.worst >= self._target:
            return f"a max_drop of {options.max_drop:g} {text}"
        if self._scorer.on is ScoredOn.MADE_UP:
            text += " on made-up inputs"
        if options.target_db is not None:
            return f"{self._target:g} dB {text}"
        text += self._cause()
        if math.isfinite(best.worst):
            text += f". A target_db of {math.floor(best.worst)} accepts that"
        return f"the model would be ruined. The floor of {self._target:g} dB {text}"

    def _cause(self) -> str:
        for fill, seen in self._scheme.fills() if isinstance(self._scheme, Static) else ():
            if fill.is_huge(seen):
                return f". If {fill.nodes[0].origin} makes a mask, {fill.remedy}"
        noisy = (each.name for each in self._widenings if each.noise > 1 / 2)
        return "".join(f". Most of the noise comes from tensor {name!r}" for name in noisy)


def _target(scorer: Scorer) -> float:
    scheme, target = scorer.scheme, scorer.scheme.options.target_db
    if scorer.on is not ScoredOn.MADE_UP:
        return FLOOR if target is None else target
    if (target or 0) > FLOOR:
        raise InputError("a target needs data to measure on: give batches or evaluation")
    if scheme.given and target is None:  # they have passed on data, which says more
        return -math.inf
    noisy = scheme.options.weight_bits == 4 and takes_tokens(scheme.root.graph)
    return (_FLOOR_ON_NOISE if noisy else FLOOR) if target is None else target


def _fewest(low: int, end: int, suffices: Callable[[int], bool]) -> int:
    """The least count before `end`, or else that. Few usually do, so it starts from below.

    The last count that sufficed is the one returned.
    """
    high = low
    while high < end and not suffices(high):
        low, high = high + 1, 2 * high or 1
    return low + bisect_left(range(low, min(high, end)), True, key=suffices)
