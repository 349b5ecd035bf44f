"""Moves files between machines that share no disk: the driver's folders to a worker, and a worker's logs back."""

import asyncio
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from filelock import FileLock

from seatrial.base.errors import SeatrialError
from seatrial.base.files import file_digest, link_or_copy, new_folder
from seatrial.base.paths import cache_dir
from seatrial.cluster.link import Link

type PackedFolder = list[tuple[str, bytes | None]]
"""The relative path and the content of each file. A folder has no content, and comes before what it holds."""

MAX_PACKED_BYTES = 64 << 20
MAX_PACKED_FILES = 10_000
_CHUNK_BYTES = 1 << 20
_MIN_SHARED_BYTES = 1 << 16
"""A file of this size is stored once, and linked into each folder that has it."""
_FOLLOWED_LINKS = ("environment", "environment/Dockerfile")
"""Tasks share these by links that lead out of their folders."""


@dataclass(frozen=True)
class ListedFile:
    """A file, a folder or a link in one of the driver's folders."""

    path: str
    mode: int
    size: int = 0
    digest: str = ""
    link: str = ""


class FileSender:
    """The driver's side: lists its folders, and reads their files by digest."""

    def __init__(self) -> None:
        self.sent_bytes = 0
        self._listings: dict[Path, list[ListedFile]] = {}
        self._files: dict[str, Path] = {}

    async def list_files(self, source: Path) -> list[ListedFile]:
        if source not in self._listings:
            self._listings[source] = await asyncio.to_thread(lambda: list(self._list(source, source)))
        return self._listings[source]

    async def read_chunk(self, digest: str, offset: int) -> bytes:
        chunk = await asyncio.to_thread(_read_chunk, self._files[digest], offset)
        self.sent_bytes += len(chunk)
        return chunk

    def _list(self, path: Path, source: Path) -> Iterator[ListedFile]:
        """Paths begin with the name of `source`, which may be a single file."""
        name = str(path.relative_to(source.parent))
        if path.is_symlink() and path != source and str(path.relative_to(source)) not in _FOLLOWED_LINKS:
            yield ListedFile(name, stat.S_IFLNK, link=_portable_link(path, source))
        elif path.is_dir():
            yield ListedFile(name, stat.S_IFDIR)
            for child in sorted(path.iterdir()):
                if child.name != "__pycache__":
                    yield from self._list(child, source)
        elif path.is_file() or path == source:
            info = path.stat()
            digest = file_digest(path).hex()
            self._files[digest] = path
            yield ListedFile(name, info.st_mode, info.st_size, digest)


def _portable_link(path: Path, source: Path) -> str:
    """An absolute link to another file of the folder becomes relative, because the copy lies elsewhere."""
    target = path.readlink()
    if target.is_absolute() and target.is_relative_to(source):
        return os.path.relpath(target, path.parent)
    return str(target)


def _read_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_CHUNK_BYTES)


class FileReceiver:
    """A worker's side: copies the driver's folders into the cache, unless it has the same content already.

    Workers that share a cache wait for each other, so a machine gets each folder once.
    """

    def __init__(self, driver: Link) -> None:
        self._driver = driver
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="files")
        self._copies: dict[Path, Path] = {}

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def fetch(self, source: Path) -> Path:
        """Returns this machine's copy of one of the driver's folders or files. The copy has the same name."""
        if source not in self._copies or not self._copies[source].exists():
            listing = await self._driver.call("list_files", source)
            digest = hashlib.sha256(ascii(listing).encode()).hexdigest()[:32]
            folder = cache_dir() / "received" / digest
            await self._loop.run_in_executor(self._threads, self._copy, listing, folder, Path())
            self._copies[source] = folder / source.name
        return self._copies[source]

    async def fetch_to(self, source: Path, target: Path) -> None:
        """Makes `target` a copy of one of the driver's folders, unless it exists. Its name must fix its content."""
        if not target.exists():
            listing = await self._driver.call("list_files", source)
            await self._loop.run_in_executor(self._threads, self._copy, listing[1:], target, Path(source.name))

    def _copy(self, listing: list[ListedFile], folder: Path, top: Path) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if folder.exists():
                return
            with new_folder(folder, replace=False, sync=False) as partial:
                # Links come last, so that no file is written through one.
                for file in sorted(listing, key=lambda file: bool(file.link)):
                    self._create(file, partial / _inside(file.path).relative_to(top))

    def _create(self, file: ListedFile, path: Path) -> None:
        if file.link:
            path.symlink_to(file.link)
        elif stat.S_ISDIR(file.mode):
            path.mkdir()
            path.chmod(0o755)  # Whatever the umask, a container's user must be able to enter.
        elif file.size < _MIN_SHARED_BYTES:
            self._download(file, path)
        else:
            link_or_copy(self._shared_copy(file), path)
            path.chmod(stat.S_IMODE(file.mode))

    def _shared_copy(self, file: ListedFile) -> Path:
        folder = cache_dir() / "received" / f"file-{file.digest[:32]}-{stat.S_IMODE(file.mode):o}"
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                with new_folder(folder, sync=False) as partial:
                    self._download(file, partial / "content")
        return folder / "content"

    def _download(self, file: ListedFile, path: Path) -> None:
        digest = hashlib.sha256()
        with path.open("xb") as copy:
            for offset in range(0, file.size, _CHUNK_BYTES):
                reading = self._driver.call("read_chunk", file.digest, offset)
                chunk = asyncio.run_coroutine_threadsafe(reading, self._loop).result()
                digest.update(chunk)
                copy.write(chunk)
            copy.flush()
            os.fsync(copy.fileno())
        if digest.hexdigest() != file.digest:
            raise SeatrialError(f"{file.path} was changed while the run was using it. Start the run again.")
        path.chmod(stat.S_IMODE(file.mode))


def pack_folder(folder: Path) -> PackedFolder:
    """Reads a folder of logs. A sandbox wrote some of them, so links and special files are left out.

    So are the largest files of a folder that is past the limits. The file `left_out.txt` then names them.
    """
    packed: PackedFolder = []
    files = []
    for parent, _, names in folder.walk():
        packed.append((str(parent.relative_to(folder)), None))
        for name in names:
            info = (parent / name).lstat()
            if stat.S_ISREG(info.st_mode) and os.access(parent / name, os.R_OK):
                files.append((info.st_size, str((parent / name).relative_to(folder))))
    del packed[MAX_PACKED_FILES:]
    folders = {name for name, _ in packed}
    total = 0
    left_out = []
    for size, name in sorted(files):
        total += size
        if total > MAX_PACKED_BYTES or len(packed) >= MAX_PACKED_FILES or str(Path(name).parent) not in folders:
            left_out.append(f"{name!r}: {size:,} bytes")
        else:
            packed.append((name, (folder / name).read_bytes()))
    if left_out:
        heading = f"A worker sends back at most {MAX_PACKED_BYTES >> 20} MiB in {MAX_PACKED_FILES:,} files. Left out:"
        packed.append(("left_out.txt", "\n".join([heading, *left_out[-100:], ""]).encode()))
    return packed


def unpack_folder(packed: PackedFolder, folder: Path) -> None:
    """Replaces `folder` with the packed one. It gets only plain files and folders, and nothing is written outside."""
    if folder.exists():
        shutil.rmtree(folder)
    for name, content in packed:
        path = folder / _inside(name)
        if content is None:
            path.mkdir(parents=True, exist_ok=True)
        else:
            path.write_bytes(content)


def _inside(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise SeatrialError(f"A file from another machine is refused, because {name!r} leads out of its folder.")
    return path
