"""Gives freed memory back to the system."""

import asyncio
import ctypes
import sys

_PERIOD = 10.0


async def keep_trimmed() -> None:
    """glibc keeps the pages of freed network buffers, so under churn a process would slowly grow without leaking."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    while trim:
        await asyncio.sleep(_PERIOD)
        trim(0)
