"""Refuses a command line on which an output would replace an input, or another output."""

import argparse
import os
import sys
from collections.abc import Iterator, Mapping
from itertools import permutations
from pathlib import Path
from typing import Any

from quantir.importer.external_data import data_locations
from quantir.importer.hub import SCHEME
from quantir.importer.loading import read_model
from quantir.op_converters.registry import all_converters
from quantir.quantizer.data import find_batches
from quantir.runtime.errors import InputError


def refuse_overwriting(arguments: argparse.Namespace) -> None:
    """Arguments are known by their names, which mean the same in every command."""
    given = {name: value for name, value in vars(arguments).items() if value}
    outputs = [(flag, path) for flag, path in _outputs(given) if "\0" not in str(path)]
    for (flag, path), (other_flag, other) in permutations(outputs, 2):
        within = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(other))
        if within or _same_file(path, other):
            raise InputError(f"{flag} and {other_flag} both write '{other}': give each its own")
    if existing := [(flag, path) for flag, path in outputs if os.path.isfile(path)]:
        for source in _inputs(given):
            for flag, path in existing:
                if _same_file(path, source):
                    raise InputError(
                        f"{flag} would replace '{source}', which this command reads:"
                        " outputs need a file of their own"
                    )


def _same_file(first: Path, second: Path) -> bool:
    return os.path.exists(first) and os.path.exists(second) and first.samefile(second)


def _outputs(given: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    for name in ("output", "dump", "html", "save_ranges"):
        if name in given:
            yield f"--{name.replace('_', '-')}", Path(given[name])
    if "save_case" in given:
        for name in ("model.onnx", "test_data_set_0"):
            yield "--save-case", Path(given["save_case"], name)


def _inputs(given: Mapping[str, Any]) -> Iterator[Path]:
    paths = [Path(given[name]) for name in ("inputs", "against", "ranges") if name in given]
    for text in given.get("input", ()):  # only the model knows at which sign the name ends
        paths += [Path(text[place + 1 :]) for place, sign in enumerate(text) if sign == "="]
    for name, purpose in (("data", "calibration"), ("evaluate", "evaluation")):
        if name in given:
            paths += find_batches(Path(given[name]), purpose).batches
    for path in paths:
        yield from path.glob("*.pb") if os.path.isdir(path) else [path]
    for name in ("model", "float_model"):
        if name in given:
            yield from _model_files(given[name])
    all_converters()  # imports the installed plugins; those of --plugin are imported already
    for module in list(sys.modules.values()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            yield Path(file)


def _model_files(source: str) -> Iterator[Path]:
    if os.path.isfile(source) or source.startswith(SCHEME):  # a pipe can be read only once
        file = read_model(source, detach=True)
        if file.path is not None:
            yield file.path
            yield from (file.path.parent / name for name in data_locations(file.proto))
