"""A headless Chromium, driven by Playwright. `python -m tests.support.browser` installs one if it can."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
_MISSING = "The page's tests need Chromium or Chrome. Install one, or set CHROMIUM to the path of its program."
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
        raise FileNotFoundError(_MISSING)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser:
        yield browser


def main():
    """Only root on a system with apt, as in a CI container, gets a package installed."""
    if not (find_chromium() or os.environ.get("CHROMIUM")) and shutil.which("apt-get") and os.geteuid() == 0:
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        for arguments in (["update"], ["install", "--no-install-recommends", "chromium", "fonts-dejavu-core"]):
            subprocess.run(["apt-get", "-qq", "-y", *arguments], env=environment, stdout=subprocess.DEVNULL)
    return 0 if find_chromium() else _MISSING


if __name__ == "__main__":
    sys.exit(main())
