"""Real Chromium with its background networking disabled: the one on PATH, or else Playwright's own."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
TIMEOUT_MS = 120_000


@contextmanager
def launch_chromium():
    """Yield a Playwright browser. Skips the test if Chromium is not installed."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        if not path and not Path(playwright.chromium.executable_path).exists():
            pytest.skip("Chromium is absent; install it, or run `playwright install chromium`")
        instance = playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)
        yield instance
        instance.close()


# Not session-scoped: while Playwright runs, no other test can start an event loop in this thread.
@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as instance:
        yield instance


@pytest.fixture
def page(browser):
    """A new page. An uncaught error in one of its scripts fails the test."""
    context, errors = browser.new_context(viewport={"width": 1280, "height": 900}), []
    context.set_default_timeout(TIMEOUT_MS)
    context.on("weberror", lambda error: errors.append(error.error))
    yield context.new_page()
    context.close()
    assert not errors
