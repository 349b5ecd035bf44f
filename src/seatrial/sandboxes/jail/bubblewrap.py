"""Finds out what this machine's bubblewrap can do, and builds its arguments for a sandbox's root file system."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from seatrial.base.errors import SetupError
from seatrial.base.paths import cache_dir

PYTHON = "/usr/bin/python3"
HOSTS = "127.0.0.1 localhost sandbox\n::1 localhost\n"
"""The text of a sandbox's /etc/hosts."""

# The machine's installed software. /usr/local and /usr/src hold what its users put there, so the sandbox has its own.
_SYSTEM_PATHS = (
    *("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib32", "/usr/lib64"),
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64"),
    *("/usr/include", "/usr/libexec", "/usr/share"),
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs", "/etc/terminfo", "/etc/protocols", "/etc/services"),
)

_SKELETON_FOLDERS = ("etc", "home", "opt", "root", "run", "tmp", "usr/local/bin", "usr/local/lib", "usr/src", "var/tmp")
_SKELETON_FILES = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/hosts": HOSTS,
}

_NAMESPACE_ADVICE = """\
Unprivileged user namespaces may be disabled here.
  Ubuntu 24.04 and later: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0, or give bwrap an AppArmor profile
  Debian and RHEL: sudo sysctl kernel.unprivileged_userns_clone=1 user.max_user_namespaces=15000
  In Docker: --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined
  Or choose another sandbox, such as sandbox.type=docker."""


@dataclass(frozen=True)
class Bubblewrap:
    """How to run bubblewrap on this machine."""

    isolation: tuple[str, ...]
    """The program, with the arguments that every sandbox has."""
    has_overlays: bool
    """Whether it can mount an overlay file system whose layers are in Seatrial's cache."""


@cache
def find_bubblewrap() -> Bubblewrap:
    """Tries bubblewrap out, once in a process. Raises a `SetupError` if no sandbox can start here."""
    program = shutil.which("bwrap")
    if program is None:
        raise SetupError(
            "sandbox.type: the local sandbox needs Linux and bubblewrap, and bwrap is not on the PATH. "
            "Install it (sudo apt-get install bubblewrap), or set sandbox.type=docker."
        )
    if not Path(PYTHON).exists():
        raise SetupError(f"sandbox.type: the local sandbox needs {PYTHON}. Run: sudo apt-get install python3")
    isolation = [program, "--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--cap-drop", "ALL"]
    isolation += ["--hostname", "sandbox", "--as-pid-1", "--new-session", "--die-with-parent"]
    failure = _start_failure(isolation)
    if failure is not None:
        raise SetupError(f"sandbox.type: bubblewrap cannot start a sandbox ({failure}). {_NAMESPACE_ADVICE}")
    if _start_failure([*isolation, "--disable-userns"]) is None:
        isolation.append("--disable-userns")
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_dir()) as folder:
        lower = Path(folder, "lower")
        lower.mkdir()
        has_overlays = _start_failure([*isolation, *overlay_mount([lower], Path(folder))]) is None
    return Bubblewrap(tuple(isolation), has_overlays)


def _start_failure(arguments: list[str]) -> str | None:
    """Starts a sandbox that does nothing. Returns why that failed, or None if it worked."""
    command = [*arguments, *system_mounts(), "--proc", "/proc", "--dev", "/dev", "/bin/true"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=20, stdin=subprocess.DEVNULL)
    except subprocess.TimeoutExpired:
        return "it gave no answer within 20 s"
    if result.returncode == 0:
        return None
    return result.stderr.strip() or f"status {result.returncode}"


def overlay_mount(layers: Sequence[Path], scratch: Path, target: str = "/") -> list[str]:
    """Returns the arguments that stack `layers`, lowest first, at `target`. Changes go to `scratch/root`."""
    for name in ("root", "work"):
        (scratch / name).mkdir()
    sources = []
    for layer in layers:
        sources += ["--overlay-src", str(layer)]
    return [*sources, "--overlay", str(scratch / "root"), str(scratch / "work"), target]


def system_mounts(hidden: Sequence[Path] = ()) -> list[str]:
    """Returns the arguments that mount this machine's software read-only. Any `hidden` folder in it appears empty.

    Even /bin is a mount and not a link, so that an agent's `rm -rf /` still leaves a shell for the verifier.
    """
    hidden_folders = sorted({os.path.realpath(folder) for folder in hidden if folder.is_dir()}, reverse=True)
    mounts = []
    for path, real in _real_system_paths().items():
        mounts += ["--ro-bind", real, path]
        for folder in hidden_folders:
            if folder.startswith(f"{real}/"):
                mounts += ["--tmpfs", path + folder.removeprefix(real)]
    return mounts


@cache
def _real_system_paths() -> dict[str, str]:
    return {path: os.path.realpath(path) for path in _SYSTEM_PATHS if os.path.exists(path)}


def write_skeleton(root: Path) -> None:
    """Writes the few folders and files that a root file system needs besides the machine's software."""
    for folder in _SKELETON_FOLDERS:
        (root / folder).mkdir(parents=True, exist_ok=True)
    for name, text in _SKELETON_FILES.items():
        (root / name).write_text(text)
    (root / "usr/local/bin/python").symlink_to(PYTHON)
