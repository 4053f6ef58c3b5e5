"""Holds a difference against its bounds."""

from collections.abc import Iterable
from dataclasses import dataclass

from quantir.comparison.bounds import Bound
from quantir.comparison.differences import Difference, measure
from quantir.comparison.results import Status
from quantir.runtime.ir.dtypes import Array


@dataclass(frozen=True)
class Finding:
    status: Status
    difference: Difference | None = None
    note: str = ""


def worst(findings: Iterable[Finding]) -> Finding:
    return max(
        findings,
        key=lambda f: (list(Status).index(f.status), f.difference.relative if f.difference else 0),
    )


def judge(name: str, ours: Array, theirs: Array, bound: Bound, doubt: Bound | None) -> Finding:
    difference = measure(name, ours, theirs)
    if not (difference.differing or difference.conflict):
        return Finding(Status.IDENTICAL, difference)
    if bound.admits(difference, ours.dtype):
        needed = not Bound().admits(difference, ours.dtype)
        return Finding(Status.CLOSE, difference, bound.reason if needed else "")
    if doubt is not None and doubt.admits(difference, ours.dtype):
        return Finding(Status.UNCHECKED, difference, doubt.reason)
    return Finding(Status.MISMATCH, difference)
