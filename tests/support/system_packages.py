"""Checks for the programs that the tests take from the system. As root on a system with apt, it installs them."""

import os
import shutil
import subprocess
import sys

from tests.support.browser import MISSING_BROWSER, find_chromium


def missing_packages():
    """Return a message for each Debian package whose program is missing."""
    missing = {
        name: f"The tests of the pull-request jobs need {name}." for name in ("curl", "jq") if not shutil.which(name)
    }
    return missing if find_chromium() else missing | {"chromium": MISSING_BROWSER}


def main():
    if (packages := list(missing_packages())) and shutil.which("apt-get") and os.geteuid() == 0:
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        for arguments in (["update"], ["install", "--no-install-recommends", *packages, "fonts-dejavu-core"]):
            subprocess.run(["apt-get", "-qq", "-y", *arguments], env=environment, stdout=subprocess.DEVNULL)
    return "\n".join(missing_packages().values()) or 0


if __name__ == "__main__":
    sys.exit(main())
