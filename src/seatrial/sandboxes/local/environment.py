"""The local sandbox: a Harbor environment on bubblewrap."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, override

from harbor.environments.base import SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities
from harbor.models.task.config import NetworkMode

from seatrial.sandboxes.dockerfiles.support import read_local_plan
from seatrial.sandboxes.harbor_patches import upload_environment_folder
from seatrial.sandboxes.jail.bubblewrap import find_bubblewrap
from seatrial.sandboxes.jail.environment import LOG_FOLDERS, JailedSandbox
from seatrial.sandboxes.jail.limits import DEFAULT_DISK_MB
from seatrial.sandboxes.jail.process import Jail
from seatrial.sandboxes.local.assembly import Assembler
from seatrial.sandboxes.local.builds import LayerBuilder
from seatrial.sandboxes.local.layers import HeldLayers
from seatrial.sandboxes.local.roots import RootFiles
from seatrial.sandboxes.network.addresses import AllowedHost
from seatrial.sandboxes.network.forward import PortForward
from seatrial.sandboxes.network.mirrors import PackageMirrors, users_mirrors
from seatrial.sandboxes.network.proxy import SandboxProxy

_FOLDER_TIME = 1_577_836_800
"""The start of 2020. If `ls -la` showed when a sandbox started, a resumed rollout would lose its recorded turns."""
_NO_PROGRAM_STATUS = 126
"""The status of a command whose program the jail cannot start."""
# Checks for the programs that run commands and copy files, and makes the working folder.
_PREPARE_SCRIPT = f"""
for program in /bin/bash tar; do
    command -v $program >/dev/null || {{ printf %s $program; exit {_NO_PROGRAM_STATUS}; }}
done
[ -d "$1" ] && exit
mkdir -p -- "$1" || exit
touch -c -d @{_FOLDER_TIME} -- / "$1" "$1/.." 2>/dev/null || true
"""


class LocalSandbox(JailedSandbox):
    """Runs a trial's commands in bubblewrap, on layers that are built from the task's Dockerfile.

    The commands see none of the user's files, variables or processes, and no network unless the config grants one.
    """

    isolated = True

    def __init__(self, *args: Any, hidden: Sequence[str] = (), **kwargs: Any) -> None:
        """`hidden` names folders that must stay invisible, even if they lie among the machine's software."""
        super().__init__(*args, **kwargs)
        self._hidden = [*map(Path, hidden), self.environment_dir.parent, Path.home(), Path.cwd()]
        self._read_only = {mount["target"]: Path(mount["source"]) for mount in kwargs.get("mounts") or ()}
        self._layers = HeldLayers(self._settings.layer_cache_gb)
        self._proxy = SandboxProxy()
        self._network_env: dict[str, str] = {}
        self._mirrors = PackageMirrors(frozenset(), {})
        self.forward: PortForward | None = None
        """Set this before `start` if an agent that runs inside the sandbox must reach the gateway."""

    @staticmethod
    @override
    def type() -> str:
        return "local"

    @property
    @override
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(disable_internet=True)

    @override
    def _validate_definition(self) -> None:
        """Reads the task's Dockerfile. Whether its images can be had shows only in `start`."""
        self._plan = read_local_plan(self.environment_dir, self.task_env_config.docker_image)

    @override
    async def start(self, force_build: bool) -> None:
        await asyncio.to_thread(find_bubblewrap)
        if self._settings.network:
            self._mirrors = await asyncio.to_thread(users_mirrors)
        assembled = await self._assembler().assemble(self._plan)
        self._plan = replace(self._plan, env=assembled.env, workdir=assembled.workdir)
        self._workdir = self.task_env_config.workdir or assembled.workdir
        await self._start_jail(assembled.files)
        await self._start_network(assembled.files)
        await upload_environment_folder(self)

    @override
    async def stop(self, delete: bool) -> None:
        self._proxy.stop()
        if self.forward:
            self.forward.stop()
        try:
            await super().stop(delete)
        finally:
            self._layers.release()

    @override
    async def prepare_for_verifier(self, *, keep_processes: bool) -> None:
        await super().prepare_for_verifier(keep_processes=keep_processes)
        self._open_network_to("verifier")

    def prepare_for_agent(self) -> None:
        """Marks the end of the set-up, and gives the sandbox the network that the config grants the agent."""
        self._agent_has_started = True
        self._open_network_to("agent")

    def _assembler(self) -> Assembler:
        builder = LayerBuilder(
            context=self.environment_dir,
            held=self._layers,
            new_jail=self._new_build_jail,
            has_network="build" in self._settings.network,
            allowed_hosts=self._allowed_hosts,
            index_variables=self._mirrors.variables,
        )
        return Assembler(self._settings, self.task_env_config.docker_image, self._hidden, self._leases, builder)

    @property
    def _rollout_has_network(self) -> bool:
        return "agent" in self._settings.network or "verifier" in self._settings.network

    @property
    def _allowed_hosts(self) -> frozenset[AllowedHost]:
        return self._mirrors.hosts | {AllowedHost.parse(entry) for entry in self._settings.private_hosts}

    async def _start_jail(self, files: RootFiles) -> None:
        self._jail.reserve()
        for name in LOG_FOLDERS:
            (self._jail.scratch / name).mkdir(parents=True)
        logs = self._jail.scratch / "logs"
        await files.start(self._jail, logs=logs, has_network=self._rollout_has_network, read_only=self._read_only)
        _fix_folder_times(self._jail.scratch / "root")
        if not (files.base.uses_machine_software and files.has_folder(self._workdir)):
            await self._prepare_root()

    async def _prepare_root(self) -> None:
        result = await self._jail.run(["/bin/sh", "-c", _PREPARE_SCRIPT, "sh", self._workdir])
        if result.code == _NO_PROGRAM_STATUS:
            missing = result.stdout.decode(errors="replace") or "/bin/sh"
            raise SandboxBuildFailedError(
                f"The task's image has no {missing}, which Harbor's tasks need. Install it in the task's Dockerfile."
            )
        if result.code != 0:
            raise SandboxBuildFailedError(f"Could not make {self._workdir}: {result.stderr.decode(errors='replace')}")

    async def _start_network(self, files: RootFiles) -> None:
        gateway_port = None
        if self.forward:
            await self.forward.start(self._jail)
            gateway_port = self.forward.port
        if self._rollout_has_network:
            await self._proxy.start(self._jail, self._allowed_hosts, taken_port=gateway_port)
            self._network_env = files.network_env
            self._open_network_to("agent")

    def _new_build_jail(self) -> Jail:
        """Returns a jail in which to build the layer. As in Docker, a build is not held to the disk limit."""
        file_mb = max(self._limits.file_mb, DEFAULT_DISK_MB)
        limits = replace(self._limits, disk_mb=None, file_mb=file_mb, cpus=None, pretends_to_switch_users=True)
        return Jail(limits, self._leases)

    def _open_network_to(self, phase: str) -> None:
        """Opens the proxy if the config grants `phase` a network. A task can decline one, but cannot ask for one."""
        if "__verifier__" in self.session_id:  # This is a verifier's separate sandbox, in which no agent runs.
            phase = "verifier"
        task_declines = self.network_policy.network_mode == NetworkMode.NO_NETWORK
        self._proxy.set_open(phase in self._settings.network and not task_declines)

    @override
    def _command_env(self, requested: dict[str, str]) -> dict[str, str]:
        if not self._proxy.is_open:
            return requested
        return self._mirrors.variables | requested | self._network_env


def _fix_folder_times(root: Path) -> None:
    """Gives the root and the folders in it a fixed time. No command may have run yet, and no link is followed."""
    with os.scandir(root) as entries:
        folders = [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
    for folder in (root, *folders):
        os.utime(folder, (_FOLDER_TIME, _FOLDER_TIME), follow_symlinks=False)
