"""Runs the examples of the README and the manual, and follows their links."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from quantir.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = "adding-a-converter.md"  # test_new_converter.py follows it from start to finish


def examples(page):
    """Python blocks, and the `quantir` commands of shell blocks with their statuses, in order."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    for language, code in blocks:
        if language == "python":
            yield code
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                words = shlex.split(line, comments=True)
                if words[:1] == ["quantir"]:
                    yield words[1:], int(line.endswith("# exits 1"))


def exit_status(arguments):
    try:
        return main(arguments)
    except SystemExit as leaving:  # how argparse ends `--version`
        return leaving.code


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name != GUIDE and any(examples(page))],
    ids=lambda p: p.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """As typed in a fresh clone, so a page may read only what it has made or `examples/` holds."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example in examples(page):
        if isinstance(example, str):
            exec(compile(example, page.name, "exec"), names)
        else:
            arguments, status = example
            assert exit_status(arguments) == status, arguments


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w\- ]", "", t.lower()).replace(" ", "-") for t in titles]
