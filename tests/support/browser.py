"""The Chromium that is installed here, driven by Playwright."""

import os
import shutil
from contextlib import contextmanager

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@contextmanager
def chromium():
    # Only `make test-pages` installs it.
    from playwright.sync_api import sync_playwright  # noqa: PLC0415

    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "install Chromium, or set CHROMIUM to it or to Chrome"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_OFFLINE)
