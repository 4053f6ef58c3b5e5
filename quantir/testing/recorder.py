"""A pytest plugin that makes rows of the coverage table from the tests marked `covers`."""

import difflib
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from quantir.coverage.lookup import as_record, plugin_converters, record_of
from quantir.data.files import atomic_write
from quantir.scaffolding.schemas import qualified_name
from quantir.testing.rows import Outcome, make_row

_SHOWN_LINES = 20


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--coverage-table",
        choices=("check", "write"),
        help="compare the coverage table with this run's results, or rewrite it from them",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "covers(*operators, oracle): counts for these rows")
    Recorder.start(config)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        for marker in item.iter_markers("covers"):
            for operator in marker.args:  # user_properties travel with a worker's reports
                item.user_properties.append(("covers", (operator, marker.kwargs["oracle"])))


def plain_reason(text: str) -> str:
    """An expected failure's reason. Of an importer's error: the first blocker, without names."""
    lines = [line.strip() for line in text.removeprefix("reason: ").splitlines()]
    first = next((line for line in lines if not line.endswith("blockers:")), "a case is refused")
    return re.sub(r"^(the node that makes|node|input|tensor) '.*?: | \(likewise .*", "", first)


class Recorder:
    """Keeps the rows of each plugin that the tests import, in a file beside it."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.outcomes: dict[str, list[Outcome]] = defaultdict(list)
        self.faults: list[str] = []

    @classmethod
    def start(cls, config: pytest.Config) -> None:
        options = config.option
        if options.coverage_table and not hasattr(config, "workerinput"):  # xdist's only report
            narrowed = options.keyword or options.deselect or options.ignore or options.collectonly
            if narrowed or any("::" in argument for argument in config.args):
                raise pytest.UsageError("--coverage-table needs all the tests, not a selection")
            config.pluginmanager.register(cls(config))

    def texts(self) -> dict[Path, str]:
        texts = {}
        for file, converters in plugin_converters().items():
            tested = {key: self.outcomes.get(qualified_name(*key), []) for key in converters}
            if any(tested.values()):
                rows = (make_row(key, converters[key], tested[key]) for key in tested)
                texts[record_of(file)] = as_record(
                    file, [replace(r, converter=file.name) for r in rows]
                )
        if not texts:
            raise ValueError("no test that is marked `covers` ran a plugin in this process")
        return texts

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        properties: list[tuple[str, Any]] = report.user_properties
        cases = [Outcome(**case) for name, each in properties if name == "cases" for case in each]
        for operator, oracle in {tuple(value) for name, value in properties if name == "covers"}:
            found = []
            if report.skipped and hasattr(report, "wasxfail"):
                found = [Outcome(oracle, report.wasxfail or "a case is refused")]
            elif report.skipped:
                self.faults.append(f"{report.nodeid} skipped, so it must not be marked `covers`")
            elif report.passed and report.when == "call":
                found = cases or [Outcome(oracle)]
            for each in found:
                refusal = each.refusal and plain_reason(each.refusal)
                self.outcomes[operator].append(replace(each, refusal=refusal))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus != pytest.ExitCode.OK:
            self.faults.append("the table was neither checked nor written: the run did not pass")
            return
        try:
            for path, text in ({} if self.faults else self.texts()).items():
                self._settle(path, text)
        except ValueError as error:
            self.faults.append(str(error))
        if self.faults:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _settle(self, path: Path, text: str) -> None:
        old = path.read_text("utf-8") if path.exists() else ""
        if self.config.option.coverage_table == "write":
            with atomic_write(path) as file:
                file.write(text.encode())
        elif old != text:
            self.faults.append(f"{path.name} is stale: run with --coverage-table=write")
            changes = difflib.unified_diff(old.splitlines(), text.splitlines(), n=0)
            self.faults += list(changes)[2 : 2 + _SHOWN_LINES]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.faults:
            terminalreporter.section("coverage table", red=True)
            for fault in self.faults:
                terminalreporter.line(fault)
