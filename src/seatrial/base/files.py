"""Atomic writes and content digests of files and folders.

Even after a crash, a reader sees either the whole of what was written here, or none of it.
"""

import fcntl
import glob
import hashlib
import json
import os
import shutil
import stat
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PARTIAL = ".partial"
"""The suffix of a file or folder that is still being written."""


def write_json(path: Path, value: Any, *, indent: int | None = None, sync: bool = True) -> None:
    """Write `value` as JSON, atomically. NaN and infinity are refused."""
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n", sync=sync)


def write_text(path: Path, text: str, *, sync: bool = True) -> None:
    """Write a file atomically. Without `sync`, it survives a crash of the process, but perhaps not of the machine."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_name(path)
    try:
        partial.write_text(text, encoding="utf-8")
        if sync:
            _sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if sync:
        _sync(path.parent)


def read_json(path: Path) -> Any:
    """Read a JSON file that Seatrial wrote. A user's file goes through `read_text`."""
    return json.loads(path.read_bytes())


@contextmanager
def new_folder(path: Path, *, replace: bool = True, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary folder to fill, and rename it to `path` when the block ends without an error.

    With `replace=False`, a folder that another writer has put at `path` is kept, and this one is discarded.
    """
    partial = _partial_name(path)
    partial.mkdir(parents=True)
    descriptor = os.open(partial, os.O_RDONLY)
    try:
        # The lock tells `remove_abandoned` that the writer is alive. Not every file system can lock a folder.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield partial
        if sync:
            for entry in [*partial.rglob("*"), partial]:
                _sync(entry)
        if replace:
            remove_folder(path)
        try:
            partial.rename(path)
        except OSError:
            if replace or not path.is_dir():
                raise
        if sync:
            _sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        os.close(descriptor)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Make `target` a hard link to `source` where that is possible, and otherwise a copy."""
    try:
        os.link(source, target)
    except OSError:  # The file system has no hard links, or has run out of them.
        shutil.copyfile(source, target)


def remove_abandoned(folder: Path, *, name: str | None = None) -> None:
    """Remove the temporary folders that `new_folder` left in `folder` because its process died.

    In a folder that is the user's, give the `name` that was being written. Nothing else is then touched.
    """
    pattern = "*" if name is None else f"{glob.escape(name)}.{'[0-9a-f]' * 8}"
    for partial in folder.glob(f".{pattern}{PARTIAL}/"):
        with suppress(OSError):
            descriptor = os.open(partial, os.O_RDONLY)
            try:
                age = time.time() - os.stat(descriptor).st_ctime
                time.sleep(max(0, min(1, 1 - age)))  # The writer of a new folder gets a second to take its lock.
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(partial)
            finally:
                os.close(descriptor)


def remove_folder(path: Path) -> None:
    """Remove a folder if it exists. It is renamed first, so that a crash cannot leave half of it at `path`."""
    if path.exists():
        shutil.rmtree(path.rename(_partial_name(path)))


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


_IGNORED_NAMES = {"__pycache__", ".DS_Store"}
_MAX_KNOWN_DIGESTS = 16384
_LARGE_FILE_BYTES = 1 << 20


def folder_digest(folder: Path) -> str:
    """Return a digest of a folder's names, file contents, executable bits and link targets.

    Run folders identify their tasks by this digest, so the way in which it is computed must not change.
    """
    digest = hashlib.sha256()
    for parent, folders, files in folder.walk():
        folders[:] = sorted(set(folders) - _IGNORED_NAMES)
        digest.update(os.fsencode(parent.relative_to(folder)) + b"/\0")
        for name in sorted(set(files) - _IGNORED_NAMES):
            digest.update(os.fsencode(name) + b"\0" + _entry_bytes(parent / name) + b"\0")
    return digest.hexdigest()[:32]


def file_digest(path: Path) -> bytes:
    """Return the SHA-256 of a file's content."""
    return _file_digest(path, path.stat())


def _entry_bytes(path: Path) -> bytes:
    """Return the bytes that represent a file or a link in its folder's digest."""
    info = path.lstat()
    if stat.S_ISLNK(info.st_mode):
        return os.fsencode(os.readlink(path))
    if not stat.S_ISREG(info.st_mode):
        return b""
    content = _file_digest(path, info)
    if info.st_mode & stat.S_IXUSR:
        return content + b"x"
    return content


@dataclass(frozen=True)
class _KnownDigest:
    """The digest of a file, with the file's status at the time."""

    digest: bytes
    changed_ns: int
    link_count: int


_known_digests: OrderedDict[tuple[int, ...], _KnownDigest] = OrderedDict()
_known_digests_lock = threading.Lock()


def _file_digest(path: Path, info: os.stat_result) -> bytes:
    """Return a file's SHA-256. All hard links to an unchanged file share it, so a shared archive is hashed once."""
    identity = (info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns)
    known = _known_digests.get(identity)
    # A write that restores the file's size and time still shows in its time of change. But so does each new link.
    is_relinked = known and info.st_size >= _LARGE_FILE_BYTES and known.link_count != info.st_nlink
    if known and (known.changed_ns == info.st_ctime_ns or is_relinked):
        digest = known.digest
    else:
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").digest()
    with _known_digests_lock:
        _known_digests[identity] = _KnownDigest(digest, info.st_ctime_ns, info.st_nlink)
        _known_digests.move_to_end(identity)
        if len(_known_digests) > _MAX_KNOWN_DIGESTS:
            _known_digests.popitem(last=False)
    return digest
