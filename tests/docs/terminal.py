"""A reader's terminal, in which the manual's commands run as they are written."""

import gc
import os
import re
import shlex
import subprocess
from pathlib import Path

import typer
from typer.testing import CliRunner

from berth.base.errors import BerthError
from berth.cli.main import EXIT_FAULT, app
from tests.support.processes import free_port
from tests.support.waiting import TIMEOUT, wait_until

_BERTH = re.compile(r"(?:^|(?<=[|;&] ))(?:kubectl )?berth((?: [a-z][a-z-]*(?= |$))*)")
_ONE_BERTH = re.compile(r"berth [^|;&<>$*~]*")
_PLACEHOLDERS = {"REGISTRY": "registry.example", "TAG": "0.2.0"}


def find_command(words):
    """Return the command of `berth` that the words start with, and how many of them name it."""
    command = typer.main.get_command(app)
    for count, word in enumerate(words):
        if not hasattr(command, "get_command") or not (inner := command.get_command(typer.Context(command), word)):
            return command, count
        command = inner
    return command, len(words)


def flags_of(command):
    return {"--help", *(flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts))}


class Terminal:
    """Runs commands in the current folder, with the current environment.

    A `berth` command gets the flags that keep it to that folder and to loopback. On its own it runs in this process,
    which is far quicker. A command that would not end by itself runs in the background, until `stop`.
    """

    def __init__(self, processes):
        self._processes = processes
        self._serving = []

    def run(self, text):
        """Return the exit status and all that was printed."""
        address = f"127.0.0.1:{free_port()}"
        text = re.sub(rf"\b({'|'.join(_PLACEHOLDERS)})\b", lambda found: _PLACEHOLDERS[found[0]], text)
        text = _BERTH.sub(lambda found: _confined(found, address), text)
        if address in text or text.endswith("--watch"):
            return 0, self._serve(text, address)
        if _ONE_BERTH.fullmatch(text):
            return _in_process(shlex.split(text)[1:])
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(["bash", "-o", "pipefail", "-c", text], timeout=2 * TIMEOUT, **options)
        return done.returncode, done.stdout

    def must(self, text):
        status, printed = self.run(text)
        assert status == 0, f"$ {text}\n{printed}"
        return printed

    def stop(self):
        """Stop what runs in the background. It must have lasted until now."""
        while self._serving:
            process = self._serving.pop()
            assert process.running, process.log
            status = process.stop()
            assert (status == 0 or not process.address) and "Traceback" not in process.log, process.log

    def _serve(self, text, address):
        is_part = address in text
        options = {"cwd": Path.cwd(), "address": address if is_part else None}
        process = self._processes.command("bash", "-c", f"exec {text}", **options)
        self._serving.append(process)
        if is_part:
            process.wait_ready()
        wait_until(lambda: process.log)
        return process.log


def _confined(found, address):
    words = found[1].split()
    command, count = find_command(words)
    values = {
        "--address": address,
        "--listen": f"127.0.0.1:{free_port()}",
        "--webhook-address": f"127.0.0.1:{free_port()}",
        "--registries-conf": os.environ["REGISTRIES_CONF"],
        "--root": Path("host").absolute(),
    }
    extra = [shlex.quote(f"{flag}={value}") for flag, value in values.items() if flag in flags_of(command)]
    return " ".join([found[0].removesuffix(found[1]), *words[:count], *extra, *words[count:]])


def _in_process(arguments):
    try:
        result = CliRunner().invoke(app, arguments, prog_name="berth", catch_exceptions=False)
    except BerthError as error:
        return EXIT_FAULT, f"error: {error}"
    finally:
        gc.enable()  # A what-if turns it off, because its process is short.
    return result.exit_code, result.output
