"""Makes an operator's row of the coverage table from the outcomes of its cases."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from quantir.coverage.lookup import PLUGINS
from quantir.coverage.table import Row
from quantir.scaffolding.schemas import all_schemas, has_cpu_kernel

_LISTED_REFUSALS = 3


@dataclass(frozen=True)
class Outcome:
    oracle: str
    refusal: str | None = None
    """Why the case was refused. None if it passed."""
    version: int = 0
    pairing: str | None = None
    """Its types, if it has one for each of the schema's type variables."""
    allowed: int = 0
    """For a seed: how many pairings there are."""
    reach: dict[str, Any] | None = None
    """For a seed: what `reach` has found."""


def make_row(key: tuple[str, str], converted: Collection[int], outcomes: Sequence[Outcome]) -> Row:
    """`key` is the domain and the operator, and `converted` has the versions with a converter."""
    schemas = all_schemas().get(key, ())
    versions = sorted({*converted, *(schema.version for schema in schemas if schema.has_body)})
    refusals = Counter(outcome.refusal for outcome in outcomes if outcome.refusal is not None)
    passed = len(outcomes) - refusals.total()
    if not versions or (outcomes and not passed):
        status = "missing"
    else:
        status = "partial" if refusals else "verified" if passed else "untested"
    limits = sorted(refusals, key=lambda reason: (-refusals[reason], reason))
    if len(limits) > _LISTED_REFUSALS:
        limits[_LISTED_REFUSALS:] = [f"{len(limits) - _LISTED_REFUSALS} more reasons"]
    oracles = sorted({outcome.oracle for outcome in outcomes if outcome.refusal is None})
    standard = any(schema.standard for schema in schemas)
    newest = [outcome for outcome in outcomes if [outcome.version] == versions[-1:]]
    allowed = max((outcome.allowed for outcome in newest), default=0)
    pairings = {outcome.pairing for outcome in newest} - {None}
    reached = [outcome.reach for outcome in outcomes if outcome.reach]
    writers = [each["writers"] for each in reached] or [{}]
    return Row(
        PLUGINS, *key, standard, versions, status, oracles, passed, len(outcomes), limits,
        pairings=[len(pairings), allowed] if allowed else [],
        integers=_joined(each["integers"] for each in reached),
        lowers=_joined(each["lowers"] for each in reached),
        writers={name: _joined(each[name] for each in writers) for name in writers[0]},
        onnxruntime_cpu=any(has_cpu_kernel(*key, schema.version) for schema in schemas),
    )  # fmt: skip


def _joined(answers: Iterable[str]) -> str:
    return " or ".join(sorted(set(answers), key=["yes", "partly", "floats", "no"].index))
