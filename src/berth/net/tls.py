"""Builds TLS contexts from PEM data in memory. They verify certificates as Go programs do."""

import os
import ssl
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from berth.base.errors import InputError

_LARGEST_RECORD = 16 << 10


class _RecordReader(ssl.SSLObject):
    """Allocates only one TLS record for each read, which is all that a read can return. Event loops ask for 256 KiB."""

    def read(self, len: int = 1024, buffer: Any = None) -> bytes:
        return super().read(min(len, _LARGEST_RECORD), buffer)


def client_context(
    ca: bytes, certificate: bytes = b"", key: bytes = b"", *, verify: bool = True, trust_system: bool = False
) -> ssl.SSLContext:
    """Return a client's TLS context. It trusts the system's CAs if `ca` is empty, or as well with `trust_system`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.sslobject_class = _RecordReader
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Go accepts any trusted certificate as a root.
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif trust_system or not ca:
        context.load_default_certs()
    if verify and ca:
        try:
            # Bundles have comments in any alphabet, and `cadata` must be ASCII.
            context.load_verify_locations(cadata=ca.decode("ascii", errors="ignore"))
        except (ssl.SSLError, ValueError):
            raise InputError("the certificate authority is not a PEM certificate") from None
    if certificate:
        load_key_pair(context, certificate, key)
    return context


def load_key_pair(context: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    """Load a certificate and its key. They pass through a private file, because the ssl module reads only files."""
    with _private_file() as path:
        path.write_bytes(certificate + b"\n" + key)
        try:
            context.load_cert_chain(path, password="")
        except ssl.SSLError:
            raise InputError("the certificate and key are not a matching PEM pair") from None


@contextmanager
def _private_file() -> Iterator[Path]:
    """Yield a temporary file. On Linux it is in memory, because a container may have no writable folder."""
    if sys.platform == "linux":
        with os.fdopen(os.memfd_create("key")) as file:
            yield Path(f"/proc/self/fd/{file.fileno()}")
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "key.pem")
