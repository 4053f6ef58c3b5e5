"""A pytest plugin that turns the outcomes of the tests marked `covers` into quantir's own table.

pytest -p tests.support.coverage_plugin --coverage-table=check    # fail if it is stale
pytest -p tests.support.coverage_plugin --coverage-table=write    # regenerate it

An expected failure is a refused case, and its reason goes under Limits. The oracle is whatever
gives the expected values: a node test of ONNX's whose stored values are not used is none. A test
that passes what `verify` returns to `record_property("cases", ...)` counts with those cases. A
marked test may not skip, so that every machine with the same onnx and onnxruntime gives one table.
"""

import json

import pytest

from quantir.coverage import table
from quantir.op_converters.registry import all_converters
from quantir.scaffolding.schemas import qualified_name
from quantir.testing import recorder
from tests.support.coverage_rows import lacking_pairings, make_rows

_COVERED = "coverage-table/files"
"""In pytest's cache: when each test file was changed, and the operators that it then covered."""


def pytest_addoption(parser):
    recorder.pytest_addoption(parser)
    parser.addoption(
        "--coverage-row",
        action="append",
        default=[],
        metavar="OPERATOR",
        help="run only this operator's cases, and leave the other rows as they are",
    )


def pytest_configure(config):
    if config.option.coverage_table and config.args_source is pytest.Config.ArgsSource.ARGS:
        raise pytest.UsageError("--coverage-table needs all the tests, not a selection")
    _Recorder.start(config)


def _is_chosen(config, operator):
    """A name without a domain stands for the operator of that name in every domain."""
    chosen = config.option.coverage_row
    return not chosen or operator in chosen or operator.rpartition(".")[2] in chosen


def _stamp(config, path):
    """What a file's marks depend on. Helpers make some, and some follow from the converters."""
    helpers = (config.rootpath / "tests" / "support").glob("*.py")
    times = [each.stat().st_mtime_ns for each in (path, *sorted(helpers))]
    return [*times, sum(map(len, all_converters().values()))]


def pytest_ignore_collect(collection_path, config):
    """Collecting takes longer than a row's cases, so skip the files known to have none."""
    if config.option.coverage_row and collection_path.name.startswith("test_"):
        stamp, operators = config.cache.get(_COVERED, {}).get(str(collection_path), (None, ()))
        if stamp == _stamp(config, collection_path):
            return not any(_is_chosen(config, operator) for operator in operators) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    recorder.pytest_collection_modifyitems(items)
    covered = {
        item: {v[0] for name, v in item.user_properties if name == "covers"} for item in items
    }
    if config.option.coverage_table and hasattr(config, "cache"):
        files = {}
        for item, operators in covered.items():
            files.setdefault(item.path, set()).update(operators)
        stamped = {str(path): (_stamp(config, path), sorted(files[path])) for path in files}
        config.cache.set(_COVERED, config.cache.get(_COVERED, {}) | stamped)
    if config.option.coverage_row:
        items[:] = [item for item in items if any(_is_chosen(config, o) for o in covered[item])]


class _Recorder(recorder.Recorder):
    def texts(self):
        stored = self.config.rootpath / "quantir" / "coverage" / table.FILE_NAME
        rows = make_rows(self.outcomes)
        chosen = [r for r in rows if _is_chosen(self.config, qualified_name(r.domain, r.operator))]
        if self.config.option.coverage_row:
            old = [table.Row(**row) for row in json.loads(stored.read_bytes())["rows"]]
            kept = {(row.domain, row.operator): row for row in old}
            rows = [r if r in chosen else kept.get((r.domain, r.operator), r) for r in rows]
        for operator in lacking_pairings(row for row in chosen if row.total):
            self.faults.append(
                f"{operator} lacks a case for a pairing of its types: give it a seed in"
                " tests/op_converters/quantized/test_generated.py"
            )
        return {
            self.config.rootpath / "coverage_table.md": table.as_markdown(rows),
            stored: table.as_json(rows),
        }
