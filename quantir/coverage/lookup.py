"""The rows of the coverage table: those that are shipped, and those of plugins."""

import hashlib
import json
from dataclasses import asdict, replace
from difflib import get_close_matches
from pathlib import Path

from onnx.defs import has

import quantir
from quantir.coverage.table import FORMAT_VERSION, Row, shipped_rows
from quantir.op_converters.registry import Converter, all_converters
from quantir.runtime.errors import DATA_ERRORS, InputError, explain
from quantir.scaffolding.schemas import qualified_name

PLUGINS = "Plugins"


def rows_named(name: str) -> list[Row]:
    """A name without a domain stands for the operator of that name in every domain."""
    by_name: dict[str, list[Row]] = {}
    for row in all_rows():
        for key in (row.operator, qualified_name(row.domain or "ai.onnx", row.operator)):
            by_name.setdefault(key, []).append(row)
    if name in by_name:
        return by_name[name]
    spellings = {key.lower(): key for key in by_name if ("." in key) == ("." in name)}
    close = [spellings[key] for key in get_close_matches(name.lower(), spellings, cutoff=0.7)]
    hint = f": did you mean {' or '.join(close)}?" if close else ""
    raise InputError(f"'{name}' is neither a file nor a known operator{hint}")


def all_rows() -> list[Row]:
    """A plugin's operator has a row of its own. A shipped row keeps only its other versions."""
    added = [row for file in plugin_converters() for row in _plugin_rows(file)]
    rows = {(row.domain, row.operator): row for row in shipped_rows()}
    for row in added:
        if shipped := rows.get(key := (row.domain, row.operator)):
            versions = [version for version in shipped.versions if version not in row.versions]
            rows[key] = replace(shipped, versions=versions)
            if not versions:
                del rows[key]
    return [*rows.values(), *added]


def plugin_converters() -> dict[Path, dict[tuple[str, str], dict[int, Converter]]]:
    """By the plugin's file, then as `all_converters` has them."""
    found: dict[Path, dict[tuple[str, str], dict[int, Converter]]] = {}
    for key, versions in sorted(all_converters().items()):
        for version, converter in versions.items():
            if not converter.built_in:
                found.setdefault(Path(converter.file), {}).setdefault(key, {})[version] = converter
    return found


def record_of(plugin: Path) -> Path:
    return plugin.with_suffix(".coverage.json")


def as_record(plugin: Path, rows: list[Row]) -> str:
    record = {"version": FORMAT_VERSION, "tested": _digest(plugin), "rows": [*map(asdict, rows)]}
    return json.dumps(record, indent=1) + "\n"


def _digest(plugin: Path) -> str:
    """Results hold for one text of the plugin and one release of quantir."""
    return hashlib.sha256(quantir.__version__.encode() + plugin.read_bytes()).hexdigest()


def _plugin_rows(plugin: Path) -> list[Row]:
    path, note = record_of(plugin), "no results of its tests are recorded"
    if path.exists():
        try:
            record = json.loads(path.read_bytes())
            if record["tested"] == _digest(plugin):
                return [Row(**row) for row in record["rows"]]
        except (OSError, *DATA_ERRORS) as error:
            raise InputError(f"cannot read '{path}': {explain(error)}") from error
        note = "it or quantir has changed since its tests were recorded"
    rows = []
    for (domain, operator), converters in plugin_converters()[plugin].items():
        identity = PLUGINS, domain, operator, has(operator, domain), sorted(converters)
        rows.append(Row(*identity, "untested", [], 0, 0, [note], plugin.name))
    return rows
