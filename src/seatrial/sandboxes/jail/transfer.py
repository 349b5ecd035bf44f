"""Copies files into and out of a jail.

The jail's own commands read and write the files, so a link that the agent has planted leads nowhere outside.
"""

import asyncio
import io
import shutil
import tarfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from seatrial.sandboxes.disk.usage import BYTES_PER_FILE
from seatrial.sandboxes.jail.process import Jail, SandboxError

MAX_DOWNLOAD_BYTES = 64 << 20
_TIMEOUT_SECONDS = 600
_SMALL_DOWNLOAD_BYTES = 1 << 20
_SHARE_OF_FREE_SPACE = 64
"""A download that is not small may take a 64th of what is free, so that many at once cannot fill the run's disk."""
# tar's status is 1 when a file changed as it was read, which is to be expected of logs. An image may have BusyBox's
# tar, which lacks GNU's options.
_PACK_FOLDER = """
cd -- "$1" || exit
options="--hard-dereference --ignore-failed-read"
[ ! /bin/tar -ef /bin/busybox ] || options=
tar -cf - $options . || [ $? = 1 ]
"""


@contextmanager
def inbox_file(jail: Jail) -> Iterator[tuple[Path, str]]:
    """Yields two paths of one temporary file: the one that the driver writes, and the one that commands read."""
    name = uuid.uuid4().hex
    try:
        yield jail.inbox / name, f"{jail.inbox_inside}/{name}"
    finally:
        (jail.inbox / name).unlink(missing_ok=True)


async def upload_file(jail: Jail, source: Path, target: str) -> None:
    with inbox_file(jail) as (driver_path, jail_path):
        await asyncio.to_thread(shutil.copy, source, driver_path)
        script = 'mkdir -p -- "$3" && rm -f -- "$2" && cp -p -- "$1" "$2"'
        await run_script(jail, f"write {target}", script, jail_path, target, str(PurePosixPath(target).parent))


async def upload_dir(jail: Jail, source: Path, target: str) -> None:
    """Copies the contents of `source` into `target`. Links stay links."""
    if not any(source.iterdir()) and (await jail.look_at(target)).is_folder:
        return
    with inbox_file(jail) as (driver_path, jail_path):
        await asyncio.to_thread(_pack, source, driver_path)
        script = 'mkdir -p -- "$2" && exec tar -xof "$1" -C "$2"'
        await run_script(jail, f"write {target}", script, jail_path, target)


async def download_file(jail: Jail, source: str, target: Path) -> None:
    script = '[ -f "$1" ] || { echo "not a file" >&2; exit 1; }; exec cat -- "$1"'
    data = await run_script(jail, f"read {source}", script, source)
    target.parent.mkdir(parents=True, exist_ok=True)
    _count_download(jail, source, len(data), target.parent)
    await asyncio.to_thread(target.write_bytes, data)


async def download_dir(jail: Jail, source: str, target: Path) -> None:
    if (await jail.look_at(source)).is_empty:
        target.mkdir(parents=True, exist_ok=True)
        return
    data = await run_script(jail, f"read {source}", _PACK_FOLDER, source)
    target.mkdir(parents=True, exist_ok=True)
    _count_download(jail, source, await asyncio.to_thread(_unpacked_bytes, data), target)
    await asyncio.to_thread(unpack_plain, data, target)


def _unpacked_bytes(archive: bytes) -> int:
    """Returns the disk space that an archive's files would take. Counting stops past the limit of a download."""
    total = 0
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
        for member in tar:
            total += max(member.size, BYTES_PER_FILE)
            if total > MAX_DOWNLOAD_BYTES:
                break
    return total


def _count_download(jail: Jail, source: str, size: int, folder: Path) -> None:
    """Adds a download to the jail's total, or refuses it. Downloads stay in the run folder, so they have limits."""
    disk_mb = jail.limits.disk_mb
    if size > MAX_DOWNLOAD_BYTES:
        problem = f"it is larger than the limit of {MAX_DOWNLOAD_BYTES >> 20} MiB"
    elif disk_mb is not None and jail.downloaded_bytes + size > disk_mb << 20:
        problem = f"the sandbox's downloads add up to more than its disk limit of {disk_mb} MB (sandbox.disk_mb)"
    elif size > max(_SMALL_DOWNLOAD_BYTES, shutil.disk_usage(folder).free // _SHARE_OF_FREE_SPACE):
        problem = f"the run's disk is too full for its {size >> 20} MiB. Free some space"
    else:
        jail.downloaded_bytes += size
        return
    jail.hit_disk_limit = True
    raise SandboxError(f"Could not read {source}: {problem}.")


async def run_script(jail: Jail, purpose: str, script: str, *arguments: str) -> bytes:
    """Runs one of Seatrial's shell scripts in the jail, and returns its output. Raises a `SandboxError` if it fails.

    `purpose` completes the message "Could not ...". Pass paths as `arguments`, and never as part of the script's text.
    """
    argv = ["/bin/sh", "-c", script, "sh", *arguments]
    result = await jail.run(argv, timeout=_TIMEOUT_SECONDS, max_output=MAX_DOWNLOAD_BYTES)
    if result.stdout_was_cut:
        jail.hit_disk_limit = True
        raise SandboxError(f"Could not {purpose}: it is larger than the limit of {MAX_DOWNLOAD_BYTES >> 20} MiB.")
    if result.code != 0:
        raise SandboxError(f"Could not {purpose} in the sandbox: {result.stderr.decode(errors='replace')[-500:]}")
    return result.stdout


def _pack(source: Path, archive: Path) -> None:
    with tarfile.open(archive, "w") as tar:
        for entry in sorted(source.iterdir()):
            tar.add(entry, entry.name)


def unpack_plain(data: bytes, target: Path) -> None:
    """Unpacks only the plain files and the folders of a sandbox's tar archive.

    A link could point at the driver's own files, and a sparse file could unpack to any size.
    """

    def plain(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
        if member.isdir() or (member.isfile() and not member.issparse()):
            return tarfile.data_filter(member, folder)
        return None

    target.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
        tar.extractall(target, filter=plain)
