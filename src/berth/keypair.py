"""Loads a TLS key from memory, which the ssl module cannot do by itself."""

import os
import ssl
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from berth.errors import InputError


def load_key_pair(context: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    with _private_file() as path:
        path.write_bytes(certificate + b"\n" + key)
        try:
            context.load_cert_chain(path, password="")
        except ssl.SSLError:
            raise InputError("the certificate and key are not a matching PEM pair") from None


@contextmanager
def _private_file() -> Iterator[Path]:
    """Give a short-lived file, in memory where possible: a container may have no folder to write to."""
    if sys.platform == "linux":
        with os.fdopen(os.memfd_create("key")) as file:
            yield Path(f"/proc/self/fd/{file.fileno()}")
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "key.pem")
