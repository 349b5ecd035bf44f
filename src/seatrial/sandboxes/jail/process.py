"""Starts a jail's processes, and sends commands to them. This module imports no Harbor.

A running jail is a chain of processes: `supervisor.sh` starts bubblewrap, which starts `init_process.py`, which runs
the commands. The driver talks to the init process over their lifeline (see `base/lifeline.py`). When the lifeline
closes, the init process exits and takes all commands with it, and the supervisor removes the jail's files and cgroups.
"""

import ast
import asyncio
import itertools
import marshal
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from seatrial.base.leases import Lease, Leases
from seatrial.base.lifeline import start_async_child
from seatrial.base.paths import cache_dir
from seatrial.sandboxes.disk.watch import DiskAccount
from seatrial.sandboxes.jail.bubblewrap import PYTHON, find_bubblewrap, system_mounts
from seatrial.sandboxes.jail.init_code import SCRIPT, init_code_folder
from seatrial.sandboxes.jail.init_process import HEADER, MARSHAL_VERSION
from seatrial.sandboxes.jail.limits import Cgroups, JailLimits, writable_cgroups

LEASE_KIND = "local-sandbox"

INNER_ROOT = "/task"
"""Where a root file system with software of its own is mounted. The jail's commands see it as `/`."""
MOUNT_POINTS = ("/proc", "/dev", "/.seatrial")
"""The folders of the commands' root on which every jail mounts something."""

_INBOX = "/.seatrial/inbox"
_INIT_CODE = "/.seatrial/init"
_WRITABLE_FOLDERS = ("root", "work", "logs", "shm")
_HERE = Path(__file__).parent
_TOOLS_ENV = {"PATH": "/usr/bin:/bin"}
_REPLY_SECONDS = 60
"""How long the init process may take to start, or to reply once a command's own time is up."""
_READY_ID = 0
"""The id of the message by which the init process says that it has started."""

type _Reply = tuple[dict[str, Any], bytes]


class SandboxError(RuntimeError):
    """The sandbox did not start, was lost, or could not do what the driver asked."""


@dataclass(frozen=True)
class JailResult:
    """The exit status and the output of one command."""

    code: int
    stdout: bytes
    stderr: bytes
    timed_out: bool
    stdout_was_cut: bool


@dataclass(frozen=True)
class PathFacts:
    """What a path in a jail leads to."""

    is_folder: bool
    is_empty: bool
    """Whether it is a folder that could be read, and holds nothing."""


class Jail:
    """Runs commands on this machine under limits. Call `reserve`, then `start`, then `run`, and always `stop`.

    The driver never opens a path that the commands can write, because they may have replaced it with a link. Files go
    in and out through `transfer.py`.
    """

    def __init__(self, limits: JailLimits, leases: Leases | None, *, isolated: bool = True) -> None:
        """A jail that is not `isolated` has no bubblewrap. Its processes and scratch folder are still cleaned up."""
        name = uuid.uuid4().hex
        self.scratch = cache_dir() / "sandboxes" / name
        """The folder that holds all of the jail's files."""
        self.inbox = self.scratch / "inbox"
        """The folder in which the driver puts files for the commands, which cannot write there."""
        self.inbox_inside = _INBOX if isolated else str(self.inbox)
        """The path at which the commands see `inbox`."""
        self.limits = limits
        self.hit_disk_limit = False
        self.downloaded_bytes = 0
        self._leases = leases
        self._isolated = isolated
        self._disk: DiskAccount | None = None
        self._end_reason: str | None = None
        self._cgroups: Cgroups | None = None
        self._cgroup_folders: list[str] = []
        parent_cgroups = writable_cgroups() if limits.cgroups else None
        if parent_cgroups:
            self._cgroups = parent_cgroups.child(name, with_cpu=limits.cpus is not None)
            self._cgroup_folders = [str(folder) for folder in self._cgroups.folders]
        self._lease = Lease(name, LEASE_KIND, {"scratch": str(self.scratch), "cgroups": self._cgroup_folders})
        self._has_replied = False
        self._request_ids = itertools.count(_READY_ID + 1)
        self._pending: dict[int, asyncio.Future[_Reply | None]] = {}
        self._supervisor: asyncio.subprocess.Process | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None

    def reserve(self) -> None:
        """Opens the lease and makes the scratch folder, in which the caller then prepares the root file system."""
        if self._leases:
            self._leases.open(self._lease, sync=False)
        self.scratch.mkdir(mode=0o700, parents=True)
        self.scratch.chmod(0o700)  # Drops an inherited set-group-ID bit: we cannot measure another group's folders.
        self.inbox.mkdir()

    async def start(self, mounts: Sequence[str], *, copied: Sequence[Path] = (), has_inner_root: bool = False) -> None:
        """Starts the init process. `mounts` are bubblewrap's arguments for the root file system.

        `copied` names the paths of which the scratch folder holds a copy. The copy does not count as disk use.
        With `has_inner_root`, the mounts put the root at `INNER_ROOT`. The init process then starts on this machine's
        Python, outside that root, so the root needs no Python, and commands can neither see nor break that one.
        """
        if self._cgroups:
            self._cgroups.create(self.limits)
        (self.scratch / "shm").mkdir()
        init_command = self._init_command(mounts, has_inner_root=has_inner_root)
        command = _supervised_command(self.scratch, self._cgroup_folders, init_command)
        self._supervisor, lifeline = await start_async_child(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=_TOOLS_ENV, cwd="/"
        )
        reader, self._writer = await asyncio.open_connection(sock=lifeline)
        self._listener = asyncio.create_task(self._listen(reader))
        await self._wait_for_reply(_READY_ID, _REPLY_SECONDS)
        folders = [self.scratch / name for name in _WRITABLE_FOLDERS]
        self._disk = DiskAccount(self, folders, limit_mb=self.limits.disk_mb, copied=copied, isolated=self._isolated)

    @property
    def pid(self) -> int:
        """The supervisor's process id. Every process of the jail descends from the supervisor."""
        assert self._supervisor
        return self._supervisor.pid

    @property
    def root(self) -> Path:
        """The root as the commands see it. Read it only while no command runs, and follow none of its links."""
        init_process = psutil.Process(self.pid).children(recursive=True)[-1]
        return Path(f"/proc/{init_process.pid}/root")

    @property
    def alive(self) -> bool:
        return self._listener is not None and not self._listener.done() and self._end_reason is None

    async def run(
        self,
        argv: Sequence[str],
        *,
        cwd: str = "/",
        env: Mapping[str, str] = _TOOLS_ENV,
        timeout: float | None = None,
        max_output: int | None = None,
    ) -> JailResult:
        """Runs a command to its end. On a time-out or a cancellation, it and all its descendants are killed."""
        if self._disk:
            await self._disk.wait_while_paused()
        max_output = max_output or self.limits.output_bytes
        # `marshal` takes no subclass of `str`, which an agent may pass.
        argv = [str(argument) for argument in argv]
        env = {str(name): str(value) for name, value in env.items()}
        request_id = self._send("run", argv=argv, cwd=str(cwd), env=env, timeout=timeout, max_output=max_output)
        reply_seconds = timeout + _REPLY_SECONDS if timeout else None
        try:
            reply, output = await self._wait_for_reply(request_id, reply_seconds)
        except asyncio.CancelledError:
            if self.alive:
                self._send("cancel", id=request_id)
            raise
        if reply["disk_limit_hit"]:
            self.hit_disk_limit = True
        if self._disk:
            await self._disk.check(reply["written_bytes"])
        if self._cgroups and self._cgroups.is_starved():  # The policy is not to blame, so this must not be graded.
            self._end("this machine ran out of memory")
        self._raise_if_ended()
        return JailResult(
            code=reply["code"],
            stdout=output[: reply["stdout_bytes"]],
            stderr=output[reply["stdout_bytes"] :],
            timed_out=reply["timed_out"],
            stdout_was_cut=reply["stdout_was_cut"],
        )

    async def reset(self, *, kill: bool, folders: Sequence[str] = ()) -> str | None:
        """Makes `folders` accessible again, after killing every command if `kill` is set.

        Returns `memory` or `processes` if the jail has hit that limit so far, and otherwise None.
        """
        request_id = self._send("reset", kill=kill, folders=list(folders))
        reply, _ = await self._wait_for_reply(request_id, _REPLY_SECONDS)
        return self._cgroups.limit_hit() if self._cgroups else reply["limit_hit"]

    async def look_at(self, path: str) -> PathFacts:
        """Costs far less than a command, because the init process answers by itself."""
        request_id = self._send("look", path=path)
        reply, _ = await self._wait_for_reply(request_id, _REPLY_SECONDS)
        return PathFacts(is_folder=reply["is_folder"], is_empty=reply["is_empty"])

    async def send_listener(self, port: int, address: str) -> None:
        """Makes a socket that listens on the jail's loopback, and sends it to the Unix socket at `address`."""
        request_id = self._send("listen", port=port, address=address)
        reply, _ = await self._wait_for_reply(request_id, _REPLY_SECONDS)
        if reply["error"]:
            raise SandboxError(f"Could not forward port {port}: {reply['error']}")

    def pause(self, is_paused: bool) -> None:
        """Suspends all commands, or lets them go on."""
        if self.alive:
            self._send("pause", paused=is_paused)

    def end_for_disk(self, reason: str) -> None:
        """Ends the jail to free its disk space."""
        self.hit_disk_limit = True
        self._end(reason)

    def _end(self, reason: str) -> None:
        """All later calls raise a `SandboxError` that gives `reason`."""
        self._end_reason = reason
        if self._writer:
            self._writer.transport.abort()

    async def wait_until_removed(self) -> None:
        """Waits until the supervisor has removed the files of a jail that has ended."""
        if self._supervisor:
            await self._supervisor.wait()

    async def stop(self) -> None:
        """Ends every process, removes the jail's files and cgroups, and closes the lease."""
        if self._disk:
            self._disk.close()
        if self._writer:
            self._writer.close()
        if self._supervisor:
            await self._end_supervisor(self._supervisor)
        if self._listener:
            await self._listener
        is_released = await asyncio.to_thread(release, self._lease)
        if is_released and self._leases:
            self._leases.close(self._lease)

    async def _end_supervisor(self, supervisor: asyncio.subprocess.Process) -> None:
        # An init process that has never replied may not be reading its lifeline, so it is hardly waited for.
        seconds = 5 if self._has_replied else 0.1
        try:
            await asyncio.wait_for(supervisor.wait(), seconds)
        except TimeoutError:
            with suppress(ProcessLookupError):
                os.killpg(supervisor.pid, signal.SIGKILL)
            await supervisor.wait()

    def _init_command(self, mounts: Sequence[str], *, has_inner_root: bool) -> list[str]:
        polling = self._isolated and self._cgroups is None
        settings = self.limits.for_init_process(isolated=self._isolated, polling=polling)
        limits = marshal.dumps(settings, MARSHAL_VERSION).hex()
        if not self._isolated:
            script = init_code_folder(sys.executable) / SCRIPT
            return [sys.executable, "-I", "-S", "-X", "utf8", str(script), limits, ""]
        root = ""
        if has_inner_root:
            root = INNER_ROOT
            # The init process gives up these capabilities as it enters the inner root.
            mounts = ["--cap-add", "CAP_SYS_CHROOT", "--cap-add", "CAP_SETPCAP", *system_mounts(), *mounts]
        return [
            *find_bubblewrap().isolation,
            *mounts,
            *("--proc", f"{root}/proc"),
            *("--dev", f"{root}/dev"),
            *("--bind", str(self.scratch / "shm"), f"{root}/dev/shm"),
            *("--remount-ro", f"{root}/dev"),
            *("--tmpfs", f"{root}/.seatrial"),
            *("--ro-bind", str(self.inbox), f"{root}{_INBOX}"),
            *("--ro-bind", str(init_code_folder(PYTHON)), _INIT_CODE),
            *("--remount-ro", f"{root}/.seatrial"),
            *(PYTHON, "-I", "-S", "-X", "utf8", f"{_INIT_CODE}/{SCRIPT}", limits, root),
        ]

    def _raise_if_ended(self) -> None:
        if self._end_reason:
            raise SandboxError(f"The sandbox was stopped because {self._end_reason}.")

    def _send(self, operation: str, **fields: Any) -> int:
        """Sends a request to the init process, and returns the request's id."""
        self._raise_if_ended()
        if self._writer is None or not self.alive:
            raise SandboxError("The sandbox is not running.")
        request = {"op": operation, "id": next(self._request_ids), **fields}
        body = marshal.dumps(request, MARSHAL_VERSION)
        self._writer.write(HEADER.pack(len(body), 0) + body)
        return int(request["id"])

    async def _wait_for_reply(self, request_id: int, seconds: float | None) -> _Reply:
        self._pending[request_id] = asyncio.get_running_loop().create_future()
        try:
            reply = await asyncio.wait_for(self._pending[request_id], seconds)
        except TimeoutError:
            raise SandboxError(f"The sandbox gave no answer within its deadline of {seconds:g} s.") from None
        finally:
            del self._pending[request_id]
        if reply is None:
            self._raise_if_ended()
            raise SandboxError(f"The sandbox ended unexpectedly. {await self._read_stderr()}".strip())
        self._has_replied = True
        return reply

    async def _read_stderr(self) -> str:
        """Returns what bubblewrap or the init process printed before the jail ended."""
        assert self._supervisor and self._supervisor.stderr
        try:
            printed = await asyncio.wait_for(self._supervisor.stderr.read(4096), 1)
        except (TimeoutError, RuntimeError):  # A RuntimeError means that another caller is reading the stream.
            return ""
        return printed.decode(errors="replace")

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                message_size, output_size = HEADER.unpack(await reader.readexactly(HEADER.size))
                literal = await reader.readexactly(message_size)
                message = ast.literal_eval(literal.decode())
                output = await reader.readexactly(output_size)
                self._finish_request(message["id"], (message, output))
        for request_id in self._pending:
            self._finish_request(request_id, None)

    def _finish_request(self, request_id: int, reply: _Reply | None) -> None:
        future = self._pending.get(request_id)
        if future and not future.done():
            future.set_result(reply)


def release(lease: Lease) -> bool:
    """Removes the files and cgroups that a jail's supervisor has not removed. Returns whether nothing is left."""
    scratch = Path(lease.details["scratch"])
    cgroups = [Path(cgroup) for cgroup in lease.details["cgroups"]]
    paths = [scratch, *cgroups]
    if not all(path.name.endswith(lease.id) for path in paths):
        return False  # No jail would have written this lease, so the paths are not ours to delete.
    if any(path.exists() for path in paths):
        _clean_up(scratch, [str(cgroup) for cgroup in cgroups if cgroup.exists()])
    return not any(path.exists() for path in paths)


def remove_tree(folder: Path) -> None:
    """Removes a folder that a sandbox has written, however deep it is and whatever its permissions."""
    _clean_up(folder, [])


def _clean_up(folder: Path, cgroups: Sequence[str]) -> None:
    """Runs the supervisor around a command that does nothing, so that only its cleanup takes place."""
    subprocess.run(_supervised_command(folder, cgroups, ["true"]), env=_TOOLS_ENV, capture_output=True)


def _supervised_command(scratch: Path, cgroups: Sequence[str], command: Sequence[str]) -> list[str]:
    three_cgroups = [*cgroups, "", "", ""][:3]
    return ["/bin/sh", str(_HERE / "supervisor.sh"), str(scratch), *three_cgroups, *command]
