"""The base class of the local and the host sandbox."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, override

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentResourceCapabilities

from seatrial.base.leases import Leases
from seatrial.config.sections import SandboxConfig
from seatrial.sandboxes.dockerfiles.support import read_plan
from seatrial.sandboxes.harbor_patches import command_variables
from seatrial.sandboxes.jail import transfer
from seatrial.sandboxes.jail.limits import DEFAULT_DISK_MB, JailLimits
from seatrial.sandboxes.jail.process import Jail, SandboxError

LOG_FOLDERS = ("logs/agent", "logs/verifier", "logs/artifacts")

_MAX_ARGUMENT_BYTES = 100_000  # Linux refuses a single argument past 128 KiB.
# Its arguments are /logs/verifier, which is emptied; /tests, which is removed; and the working folder, which is remade
# if the agent has removed it.
_RESET_FOLDERS_SCRIPT = """
{ rm -rf "$1" "$2" || { chmod -R u+rwX "$1" "$2"; rm -rf "$1" "$2"; }; } 2>/dev/null
mkdir "$1" && { [ -d "$3" ] || { rm -f -- "$3" && mkdir -p -- "$3"; }; }
"""


class JailedSandbox(BaseEnvironment):
    """A Harbor environment whose commands run in a `Jail`. A subclass prepares the root file system in `start`."""

    isolated: ClassVar[bool]
    """Whether the jail uses bubblewrap."""

    def __init__(
        self, *args: Any, settings: Mapping[str, Any] | None = None, leases_dir: str | None = None, **kwargs: Any
    ) -> None:
        """`settings` holds the config's `sandbox` section. All other arguments but `leases_dir` are Harbor's."""
        self._settings = SandboxConfig.model_validate(settings or {})
        super().__init__(*args, **kwargs)
        disk_mb = self._settings.disk_mb or self.task_env_config.storage_mb or DEFAULT_DISK_MB
        self._limits = JailLimits(
            memory_mb=self.task_env_config.memory_mb or JailLimits.memory_mb,
            processes=self._settings.max_processes,
            cpus=self.task_env_config.cpus,
            disk_mb=disk_mb,
            file_mb=disk_mb,
            output_bytes=self._settings.max_output_bytes,
            cgroups=self._settings.cgroups,
        )
        self._leases = Leases(Path(leases_dir)) if leases_dir else None
        self._workdir = self.task_env_config.workdir or self._plan.workdir
        self._jail = Jail(self._limits, self._leases, isolated=self.isolated)
        self._limit_hit: str | None = None
        self._agent_has_started = False

    @property
    def limit_hit(self) -> str | None:
        """The limit that the agent ran into: `memory`, `processes`, `disk`, or `files` if it wrecked the file system.

        A sandbox that runs out of disk while it is being set up has failed, and the agent is not to blame.
        """
        if self._agent_has_started and self._jail.hit_disk_limit:
            return "disk"
        return self._limit_hit

    @classmethod
    @override
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @override
    def _validate_definition(self) -> None:
        """Reads the task's Dockerfile. Every Harbor environment implements this, and its constructor calls it."""
        self._plan = read_plan(
            self.environment_dir, self.task_env_config.docker_image, any_image=self._settings.any_image
        )

    @override
    async def stop(self, delete: bool) -> None:
        await self._jail.stop()

    async def prepare_for_verifier(self, *, keep_processes: bool) -> None:
        """Undoes what the agent may have done to forge a reward, or to avoid a bad one by breaking the verifier."""
        self._agent_has_started = True
        workdir_parents = [str(parent) for parent in reversed(PurePosixPath(self._workdir).parents)]
        folders = ["/", "/usr", "/tmp", "/logs", *workdir_parents, self._workdir]
        jail_folders = [self._jail_path(folder) for folder in folders]
        self._limit_hit = await self._jail.reset(kill=not keep_processes, folders=jail_folders)
        paths = [self._jail_path(path) for path in ("/logs/verifier", "/tests", self._workdir)]
        try:
            await transfer.run_script(self._jail, "clear the verifier's folders", _RESET_FOLDERS_SCRIPT, *paths)
        except SandboxError:
            if self._jail.alive:
                self._limit_hit = self._limit_hit or "files"
            raise

    @override
    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Runs a bash command. One that runs out of time is killed with all its descendants, and has status 124."""
        with ExitStack() as stack:
            argv = ["/bin/bash", "-c", command]
            script = command.encode(errors="replace")
            if len(script) > _MAX_ARGUMENT_BYTES:
                driver_path, jail_path = stack.enter_context(transfer.inbox_file(self._jail))
                driver_path.write_bytes(script)
                argv = ["/bin/bash", jail_path]
            variables = self._command_env(self._plan.env | command_variables(self, env))
            result = await self._jail.run(argv, cwd=self._jail_path(cwd or "."), env=variables, timeout=timeout_sec)
        stdout = result.stdout.decode(errors="replace")
        stderr = result.stderr.decode(errors="replace")
        if result.timed_out:
            return ExecResult(stdout=stdout, stderr=f"{stderr}Timed out after {timeout_sec} s.\n", return_code=124)
        return ExecResult(stdout=stdout, stderr=stderr, return_code=result.code)

    @override
    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await transfer.upload_file(self._jail, Path(source_path), self._jail_path(target_path))

    @override
    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await transfer.upload_dir(self._jail, Path(source_dir), self._jail_path(target_dir))

    @override
    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await transfer.download_file(self._jail, self._jail_path(source_path), Path(target_path))

    @override
    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await transfer.download_dir(self._jail, self._jail_path(source_dir), Path(target_dir))

    @override
    async def download_dir_filtered(self, *, source_dir: str, target_dir: Path | str, **filters: Any) -> None:
        if (await self._jail.look_at(self._jail_path(source_dir))).is_empty:
            Path(target_dir).mkdir(parents=True, exist_ok=True)
            return
        await super().download_dir_filtered(source_dir=source_dir, target_dir=target_dir, **filters)

    @override
    async def is_dir(self, path: str, user: str | int | None = None) -> bool:
        return (await self._jail.look_at(self._jail_path(path))).is_folder

    def _jail_path(self, path: str) -> str:
        """Returns the absolute path at which the jail's commands find one of the task's paths."""
        return str(PurePosixPath(self._workdir, path))

    def _command_env(self, requested: dict[str, str]) -> dict[str, str]:
        """Returns the environment variables that a command gets, given those that the task and the agent request."""
        return requested
