"""Waiting on conditions. Deadlines are generous: they only matter when a test is about to fail."""

import asyncio
import inspect
import time

TIMEOUT = 90


def wait_until(condition, what="", *, timeout=TIMEOUT):
    """Return the first true value of `condition()`. An AssertionError in it means "not yet", and shows on timeout."""
    last = None
    for pause in _pauses(timeout):
        try:
            if last := condition():
                return last
        except AssertionError as error:
            last = error
        time.sleep(pause)
    raise _timed_out(condition, what, timeout, last)


async def until(condition, what="", *, timeout=TIMEOUT):
    """`wait_until` for async tests: the event loop runs meanwhile, and `condition` may be async."""
    last = None
    for pause in _pauses(timeout):
        try:
            last = condition()
            if inspect.isawaitable(last):
                last = await last
            if last:
                return last
        except AssertionError as error:
            last = error
        await asyncio.sleep(pause)
    raise _timed_out(condition, what, timeout, last)


def _pauses(timeout):
    deadline = time.monotonic() + timeout
    pause = 0.01
    while time.monotonic() < deadline:
        yield pause
        pause = min(pause * 1.5, 0.25)
    yield 0  # One more look, in case this process was the one that stalled.


def _timed_out(condition, what, timeout, last):
    if not what:
        try:
            what = f"`{inspect.getsource(condition).strip()}`"
        except (OSError, TypeError):
            what = repr(condition)
    return AssertionError(f"waited {timeout} s for {what}; last saw: {last!r}")
