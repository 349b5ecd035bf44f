"""A jail's resource limits. Cgroups enforce them where cgroups are writable, and otherwise rlimits and polling do."""

import platform
import re
import subprocess
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

DEFAULT_DISK_MB = 10240

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CPU_PERIOD_MICROSECONDS = 100_000  # The kernel's default.
_LARGEST_CHARGE_BYTES = 4 << 20
"""An allocation that is refused at a cgroup's limit leaves its peak at most this far below the limit."""


@dataclass(frozen=True)
class JailLimits:
    """The resources that one jail may use."""

    memory_mb: int = 2048
    processes: int = 512
    cpus: float | None = None
    disk_mb: int | None = None
    """All that the sandbox may write. With None, it is stopped only if the disk is nearly full."""
    file_mb: int = DEFAULT_DISK_MB
    """The size of any one file."""
    output_bytes: int = 1 << 20
    """How much of each stream of a command is kept."""
    cgroups: bool = True
    """Whether to use cgroups where they are writable."""
    pretends_to_switch_users: bool = False
    """Whether a command that switches to another user seems to succeed, and goes on as root."""

    def for_init_process(self, *, isolated: bool, polling: bool) -> dict[str, Any]:
        """Returns the init process's settings. With `polling`, it checks the memory and the processes itself."""
        rlimits = {"RLIMIT_FSIZE": self.file_mb << 20, "RLIMIT_CORE": 0}
        if polling:
            # These bound what can happen between two polls. They are generous, because address space overstates use.
            rlimits["RLIMIT_DATA"] = (2 * self.memory_mb + 1024) << 20
            # Older kernels would count all of the user's processes, and not only the sandbox's.
            if _kernel_version() >= [5, 14]:
                rlimits["RLIMIT_NPROC"] = 2 * self.processes
        return {
            "rlimits": rlimits,
            "polling": polling,
            "isolated": isolated,
            "pretends_to_switch_users": self.pretends_to_switch_users,
            "memory": self.memory_mb << 20,
            "processes": self.processes,
            # Older kernels cannot let a held system call go on.
            "gate_fallocate": isolated and _kernel_version() >= [5, 5],
        }


def _kernel_version() -> list[int]:
    return [int(part) for part in re.findall(r"\d+", platform.release())[:2]]


@dataclass(frozen=True)
class Cgroups:
    """The folders of one cgroup, one for each controller. In version 2 of cgroups, they are all the same folder."""

    memory: Path
    pids: Path
    cpu: Path | None = None

    @property
    def folders(self) -> list[Path]:
        return list(dict.fromkeys([self.memory, self.pids, self.cpu or self.pids]))

    def child(self, name: str, *, with_cpu: bool = True) -> "Cgroups":
        """Names a cgroup below this one, without creating it."""
        group = f"seatrial-{name}"
        cpu = self.cpu / group if self.cpu and with_cpu else None
        return Cgroups(self.memory / group, self.pids / group, cpu)

    def create(self, limits: JailLimits) -> None:
        """Creates the cgroup, and sets its limits."""
        for folder in self.folders:
            folder.mkdir()
        memory_bytes = limits.memory_mb << 20
        if self._is_version_2:
            (self.memory / "memory.max").write_text(str(memory_bytes))
            _set_if_supported(self.memory / "memory.swap.max", 0)
            cpu_file = "cpu.max"
        else:
            (self.memory / "memory.limit_in_bytes").write_text(str(memory_bytes))
            _set_if_supported(self.memory / "memory.memsw.limit_in_bytes", memory_bytes)
            cpu_file = "cpu.cfs_quota_us"
        (self.pids / "pids.max").write_text(str(limits.processes))
        if self.cpu and limits.cpus:
            _set_if_supported(self.cpu / cpu_file, round(limits.cpus * _CPU_PERIOD_MICROSECONDS))

    def limit_hit(self) -> str | None:
        """Returns `memory` or `processes` if the kernel has had to enforce that limit, and otherwise None."""
        if self._has_lost_a_process() and self._has_reached_memory_limit():
            return "memory"
        if _has_counted(self.pids / "pids.events", "max"):
            return "processes"
        return None

    def is_starved(self) -> bool:
        """Tells whether the kernel has killed a process because the machine, and not this cgroup, ran out of memory."""
        return self._has_lost_a_process() and not self._has_reached_memory_limit()

    def _has_lost_a_process(self) -> bool:
        memory_events = "memory.events" if self._is_version_2 else "memory.oom_control"
        return _has_counted(self.memory / memory_events, "oom_kill")

    def _has_reached_memory_limit(self) -> bool:
        if self._is_version_2:
            return _has_counted(self.memory / "memory.events", "oom")
        peak = int((self.memory / "memory.max_usage_in_bytes").read_text())
        limit = int((self.memory / "memory.limit_in_bytes").read_text())
        return peak >= limit - _LARGEST_CHARGE_BYTES

    @property
    def _is_version_2(self) -> bool:
        return self.memory == self.pids


def _set_if_supported(file: Path, value: int) -> None:
    # Swap is not accounted for on every machine. The CPU controller may not be delegated, or the parent's own limit on
    # CPUs may be lower.
    with suppress(OSError):
        file.write_text(str(value))


def _has_counted(events_file: Path, counter: str) -> bool:
    try:
        with open(events_file, "rb", buffering=0) as file:  # This is read after every command.
            events = file.read(4096).decode()
    except OSError:
        return False
    return re.search(rf"^{counter} [1-9]", events, re.MULTILINE) is not None


@cache
def writable_cgroups() -> Cgroups | None:
    """Finds, by trying, a cgroup below which this user can create the jails' cgroups. Returns None if there is none."""
    own = _own_cgroups()
    candidates = []
    if "memory" in own and "pids" in own:
        separate = Cgroups(_CGROUP_ROOT / "memory" / own["memory"], _CGROUP_ROOT / "pids" / own["pids"])
        if "cpu" in own:
            candidates.append(replace(separate, cpu=_CGROUP_ROOT / "cpu" / own["cpu"]))
        candidates.append(separate)
    if "" in own:
        # A version 2 group that holds processes cannot have limited children, but its siblings can be limited.
        unified = _CGROUP_ROOT / own[""]
        candidates += [Cgroups(folder, folder, folder) for folder in (unified, unified.parent)]
    return next(filter(_can_limit_children, candidates), None)


def _own_cgroups() -> dict[str, str]:
    """Maps each controller to this process's cgroup. In version 2, the one key is the empty string."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return {}
    own = {}
    for line in lines:
        _, controllers, path = line.split(":", 2)
        for controller in controllers.split(","):
            own[controller] = path.lstrip("/")
    return own


def _can_limit_children(parent: Cgroups) -> bool:
    if not all((folder / "cgroup.procs").exists() for folder in parent.folders):
        return False
    probe = parent.child(uuid.uuid4().hex)
    try:
        probe.create(JailLimits())
        join = ["sh", "-c", 'for group; do echo 0 >"$group/cgroup.procs" || exit; done', "sh", *map(str, probe.folders)]
        return subprocess.run(join, capture_output=True).returncode == 0
    except OSError:
        return False
    finally:
        for folder in probe.folders:
            with suppress(OSError):
                folder.rmdir()
