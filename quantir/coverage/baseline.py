"""Holds the JSON of `coverage` against an earlier one, and says what has got worse."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from quantir.coverage.report import IN_FLOATS, without_names
from quantir.coverage.target import BUILT_IN
from quantir.runtime.errors import InputError

Json: TypeAlias = Mapping[str, Any]
FORMAT_VERSION = 1
_THE_MODEL = "the model"
"""The JSON of a single model has no path."""


@dataclass(frozen=True)
class _State:
    """Of one model. Nodes are counted by operator, since an exporter renames them."""

    error: str | None
    blockers: set[str]
    floats: Counter[str] | None
    placement: Json | None

    def nodes(self, key: str, *, products: bool = False) -> Counter[str]:
        listed = self.placement[key] if self.placement else ()
        return Counter(x["operator"] for x in listed if not products or x["multiply_adds"] != 0)


class Baseline:
    def __init__(self, path: str, target: str | None) -> None:
        self._target = target
        try:
            content = json.loads(Path(path).read_bytes())
            if (version := content["version"]) != FORMAT_VERSION:
                raise InputError(f"'{path}' has version {version!r}, not {FORMAT_VERSION}")
            self._models = _states(content, _THE_MODEL)
            for state in self._models.values():  # so that a broken one is refused before the work
                list(self._changes(state, state))
        except OSError as error:
            raise InputError(f"cannot read baseline '{path}': {error.strerror}") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"'{path}' is not what 'quantir coverage MODELS --json' writes: {error!r}"
            ) from error
        imported = [each for each in self._models.values() if not (each.error or each.blockers)]
        if imported and bool(target) != any(each.placement for each in imported):
            raise InputError(f"the baseline was made {'without' if target else 'with'} --target")

    def worse(self, now: Json, path: str) -> list[str]:
        """A model that the baseline lacks must be wholly fine. One that is gone does not count.

        `path` is the model's, if `now` is of a single one.
        """
        models = _states(now, path)
        if len(models) > 1 and _THE_MODEL in self._models:
            raise InputError("the baseline is of one model, and these are several")
        if len(self._models) == 1 and ("nodes" in now or _THE_MODEL in self._models):
            earlier = dict(zip(models, self._models.values(), strict=True))
        else:
            earlier = self._paired(list(models))
        return [
            f"{name}{'' if name in earlier else ' (new)'}: {change}"
            for name, state in models.items()
            for change in self._changes(earlier.get(name, _State(None, set(), None, None)), state)
        ]

    def _paired(self, names: list[str]) -> dict[str, _State]:
        """By path. If the folder has moved, by the path within it."""
        old = {Path(os.path.abspath(name)): state for name, state in self._models.items()}
        new = {Path(os.path.abspath(name)): name for name in names}
        if not old or old.keys() & new.keys():
            return {name: old[path] for path, name in new.items() if path in old}
        root = os.path.commonpath([path.parent for path in old])
        within = {path.relative_to(root): state for path, state in old.items()}
        moves: dict[Path, dict[str, _State]] = {}
        for path, name in new.items():
            for folder in path.parents:
                if state := within.get(path.relative_to(folder)):
                    moves.setdefault(folder, {})[name] = state
        return moves[max(moves, key=lambda x: (len(moves[x]), -len(x.parts)))] if moves else {}

    def _changes(self, old: _State, new: _State) -> Iterator[str]:
        if old.error:
            return
        if new.error:
            yield f"it cannot be checked: {new.error}"
        yield from (f"it is blocked by {each}" for each in sorted(new.blockers - old.blockers))
        if old.blockers:
            return
        yield from _more("nodes on the host", old.nodes("host"), new.nodes("host"))
        if old.floats is not None and new.floats is not None and not new.placement:
            yield from _more("nodes in floats", old.floats, new.floats)
        if not (old.placement and new.placement):
            return
        left_host = old.nodes("host") - new.nodes("host")
        if "gaps" in old.placement or self._target in BUILT_IN:  # older JSON has no file's floats
            for what, products in (("nodes in floats", False), ("products in floats", True)):
                then, now = (each.nodes("in_floats", products=products) for each in (old, new))
                if changes := list(_more(what, then, now, excused=left_host)):
                    yield from changes
                    break
        yield from _more_work(old.placement, new.placement)
        before, after = old.placement["regions"], new.placement["regions"]
        if after > before and not left_host:
            yield f"the regions rose from {before} to {after}"


def _states(content: Json, path: str) -> dict[str, _State]:
    def text(blocker: Json) -> str:
        return f"{blocker['operator'] or 'the graph'}: {without_names(blocker['reason'])}"

    if "nodes" in content:
        floats = Counter(x["operator"] for x in content["nodes"] if x["arithmetic"] in IN_FLOATS)
        blockers = set(map(text, content["blockers"]))
        return {path: _State(None, blockers, floats, content["placement"])}
    floats_of = {name: Counter(each) for name, each in content.get("floats", {}).items()}
    return {
        name: _State(
            content["errors"].get(name),
            {text(each) for each in content["blockers"] if name in each["models"]},
            floats_of.get(name),
            content["placements"].get(name),
        )
        for name in (*content["importable"], *content["blocked"], *content["errors"])
    }


def _more_work(old: Json, new: Json) -> Iterator[str]:
    """By the host's share, or without a total, by as much of its work as can be counted."""
    before, after = old["host_share"], new["host_share"]
    if before is not None and after is not None:
        if after > before:
            yield f"the host's share of the multiply-adds rose from {before:.4%} to {after:.4%}"
        return
    then, now = ([node["multiply_adds"] for node in each["host"]] for each in (old, new))
    before, after = sum(filter(None, then)), sum(filter(None, now))
    if None in now and None not in then:
        yield "the multiply-adds on the host can no longer be counted: give the same --dim"
    elif after > before and now.count(None) >= then.count(None):
        yield f"the multiply-adds on the host rose from {before:,} to {after:,}"


def _more(
    what: str, old: Counter[str], new: Counter[str], *, excused: Counter[str] | None = None
) -> Iterator[str]:
    for operator in new - old - Counter(excused):
        yield f"{operator} {what} rose from {old[operator]} to {new[operator]}"
