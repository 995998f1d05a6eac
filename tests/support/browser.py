"""A headless Chromium, driven by Playwright."""

import os
import shutil
from contextlib import contextmanager

_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
MISSING_BROWSER = "The page's tests need Chromium or Chrome. Install one, or set CHROMIUM to the path of its program."
_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
"""These keep the browser off the network."""


def find_chromium():
    names = [os.environ["CHROMIUM"]] if os.environ.get("CHROMIUM") else _NAMES
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def chromium():
    """Yield a browser. Until the block ends, an event loop runs in this thread, so `asyncio.run` fails in it."""
    from playwright.sync_api import sync_playwright

    if not (program := find_chromium()):
        raise FileNotFoundError(MISSING_BROWSER)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser:
        yield browser
