"""The location of Seatrial's cache, and messages about a path: how it is shown, is missing, or has a full disk."""

import difflib
import errno
import os
import shutil
from pathlib import Path

from seatrial.base.errors import DiskFullError
from seatrial.base.resuming import how_to_resume


def cache_dir() -> Path:
    """Return the folder that holds exported tasks, sandbox layers and the files of running sandboxes."""
    chosen = os.environ.get("SEATRIAL_CACHE")
    if chosen:
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seatrial"


def display_path(path: Path) -> str:
    """Return the path for a message: relative to the working directory if it is inside it, and otherwise as it is."""
    if path.is_relative_to(Path.cwd()):
        return f"./{path.relative_to(Path.cwd())}"
    return str(path)


def describe_missing(path: Path) -> str:
    """Return a message which says that `path` does not exist, and suggests a similar path that does."""
    path = path.absolute()
    message = f"{display_path(path)} does not exist."
    nearest = Path(path.anchor)
    for part in path.parts[1:]:
        if os.path.exists(nearest / part):
            nearest /= part
            continue
        try:
            similar = difflib.get_close_matches(part, os.listdir(nearest), n=1)
        except OSError:
            return message
        if not similar:
            return message
        nearest /= similar[0]
    return f"{message} Did you mean {display_path(nearest)}?"


DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
"""The error numbers of a full disk and of an exceeded quota."""

_MIN_FREE_BYTES = 16 << 20
"""A disk with less free space counts as full: a write may have failed out of our sight, such as in a sandbox."""


def diagnose_full_disk(*places: Path, error: BaseException | None = None) -> DiskFullError | None:
    """Return the error to raise if the disk of any of `places` is full, or if a full disk caused `error`."""
    for place in places:
        if _is_full(place):
            return disk_full_error(display_path(place))
    while error is not None:
        if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
            return disk_full_error(str(error.filename or "the run"))
        error = error.__cause__ or error.__context__
    return None


def disk_full_error(where: str) -> DiskFullError:
    """Return the error which tells the user that the disk of `where` is full."""
    return DiskFullError(
        f"The disk of {where} is full. Nothing is lost: free some space. "
        f"Set run.keep_trials and trainer.keep_checkpoints to make a run use less. {how_to_resume()}"
    )


def _is_full(place: Path) -> bool:
    try:
        return shutil.disk_usage(place).free < _MIN_FREE_BYTES
    except OSError:  # The folder does not exist yet.
        return False
