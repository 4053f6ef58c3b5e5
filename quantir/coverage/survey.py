"""Checks many models, and ranks their blockers by how many models each stops."""

import gc
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from quantir.coverage.placement import Placement
from quantir.coverage.report import Blocker, Report
from quantir.runtime.errors import QuantirError

# The names of tensors in a reason, which would keep one blocker of two models apart.
_TENSOR_NAMES = re.compile(
    r"^(?:input|tensor) '.*?': |(?<=\d) \(.*\)(?= is not supported$)", re.DOTALL
)


@dataclass
class RankedBlocker:
    operator: str | None
    cause: str
    reason: str
    command: str | None
    models: list[str] = field(default_factory=list)
    only_blocker_of: int = 0
    """The number of models in which no other blocker was found."""
    occurrences: int = 0


@dataclass
class Survey:
    importable: list[str] = field(default_factory=list)
    blocked: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    """Why a file or folder could not be checked."""
    blockers: list[RankedBlocker] = field(default_factory=list)
    """The one that stops the most models comes first."""
    placements: dict[str, Placement] = field(default_factory=dict)
    """With a target: what each importable model leaves on the host."""

    @property
    def ok(self) -> bool:
        on_host = any(placement.host for placement in self.placements.values())
        return not (self.blocked or self.errors or on_host)


def survey(sources: Iterable[str], check: Callable[[str], Report]) -> Survey:
    """Check models and folders of them. Only counts and names outlast a model's turn."""
    result = Survey()
    ranked: dict[Blocker, RankedBlocker] = {}
    for model in _models(sources, result.errors):
        gc.collect()  # the last model is in reference cycles, and its weights would pile up
        try:
            report = check(model)
        except QuantirError as error:
            result.errors[model] = str(error)
            continue
        except Exception as error:  # a plugin's fault or ours must not cost the other results
            result.errors[model] = f"{error!r}: check this model alone to see the traceback"
            continue
        if report.placement:
            result.placements[model] = report.placement
        counts = Counter(map(_without_names, report.blockers))
        (result.blocked if counts else result.importable).append(model)
        for key, count in counts.items():
            new = RankedBlocker(key.operator, key.cause, key.reason, key.command)
            entry = ranked.setdefault(key, new)
            entry.models.append(model)
            entry.only_blocker_of += len(counts) == 1
            entry.occurrences += count
    result.blockers = sorted(
        ranked.values(), key=lambda e: (len(e.models), e.only_blocker_of), reverse=True
    )
    return result


def _without_names(blocker: Blocker) -> Blocker:
    return replace(blocker, node=None, reason=_TENSOR_NAMES.sub("", blocker.reason))


def _models(sources: Iterable[str], errors: dict[str, str]) -> list[str]:
    """Each model once, however many names or links lead to it."""
    models: dict[str, str] = {}
    for source in sources:
        found = list(_in_folder(source, errors)) if os.path.isdir(source) else [source]
        if not found:
            errors.setdefault(source, "the folder holds no .onnx file")
        for path in found:
            models.setdefault(os.path.realpath(path), path)
    return list(models.values())


def _in_folder(top: str, errors: dict[str, str]) -> Iterator[str]:
    def record(error: OSError) -> None:
        errors[error.filename] = f"cannot list the folder: {error.strerror}"

    visited = set()
    for folder, subfolders, names in os.walk(top, onerror=record, followlinks=True):
        if os.path.realpath(folder) in visited:  # links can form a cycle
            subfolders.clear()
            continue
        visited.add(os.path.realpath(folder))
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in sorted(names):
            path = os.path.join(folder, name)
            special = os.path.exists(path) and not os.path.isfile(path)  # a pipe would block
            if name.lower().endswith(".onnx") and not (name.startswith(".") or special):
                yield path
