import pytest

from quantir.cli.main import main
from tests.support.browser import chromium


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the page that a command writes. It must run without an error, and load nothing."""
    tab, problems = browser.new_page(viewport={"width": 1200, "height": 700}), []
    tab.set_default_timeout(10_000)
    tab.on("pageerror", lambda error: problems.append(str(error)))
    tab.on("console", lambda message: problems.append(message.text))
    tab.on("request", lambda request: request.is_navigation_request() or problems.append(request))

    def open_page(*command):
        path = tmp_path / f"{command[0]}.html"
        main([*map(str, command), "--html", str(path)])
        tab.goto(path.as_uri())
        return tab

    yield open_page
    tab.close()
    assert not problems
