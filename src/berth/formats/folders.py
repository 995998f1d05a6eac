"""Lists the files of a folder or an archive. An archive is read in place, and nothing is unpacked to disk."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import IO, cast

from berth.base.errors import InputError, accessing
from berth.formats.documents import opened
from berth.formats.text import MAX_FILE_BYTES

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

MAX_MEMBERS = 1_000_000
_ARCHIVES = (".tar.gz", ".tgz", ".tar", ".zip")


def is_archive(name: str) -> bool:
    return name.lower().endswith(_ARCHIVES) and Path(name).is_file()


@contextmanager
def files_in(name: str) -> Iterator[dict[PurePath, Opener]]:
    """Yield what opens each file that is not hidden, by its path, which starts with `name`."""
    if not is_archive(name):
        yield {path: partial(opened, path) for path in _walk(name)}
        return
    try:
        with opened(name) as stream:
            if name.lower().endswith(".zip"):
                with zipfile.ZipFile(stream) as zipped:
                    entries = (
                        (member.filename, member.file_size, partial(zipped.open, member))
                        for member in zipped.infolist()
                    )
                    yield _members(name, (entry for entry in entries if not entry[0].endswith("/")))
            else:
                with tarfile.open(fileobj=stream) as tar:
                    files = (member for member in tar if member.isfile())
                    yield _members(name, ((file.name, file.size, partial(_extracted, tar, file)) for file in files))
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError):
        raise InputError("the archive is damaged or cut short", file=name) from None


def _extracted(tar: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    return cast("IO[bytes]", tar.extractfile(member))


def _members(archive: str, entries: Iterator[tuple[str, int, Opener]]) -> dict[PurePath, Opener]:
    found, total = {}, 0
    for count, (name, size, opener) in enumerate(entries):
        total += size
        if total > MAX_FILE_BYTES or count >= MAX_MEMBERS:
            limits = f"{MAX_FILE_BYTES // 2**30} GiB or {MAX_MEMBERS:,} files"
            raise InputError(f"holds more than the limit of {limits}; unpack it first", file=archive)
        path = PurePath(name.lstrip("/"))
        if not any(part.startswith(".") for part in path.parts):
            found[archive / path] = opener
    return found


def _walk(folder: str) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        with accessing():
            raise error

    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        yield from (path for path in paths if path.is_file() or not path.exists())  # Opening a broken link fails.
