"""A whole config, which holds all the sections."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import (
    PrivateAttr,
    model_validator,
)

from seatrial.base.settings import Settings
from seatrial.config.run import RunConfig
from seatrial.config.sections.agent import AgentConfig, GatewayConfig
from seatrial.config.sections.data import DataConfig
from seatrial.config.sections.rollout import RolloutConfig
from seatrial.config.sections.sandbox import SandboxConfig
from seatrial.config.warehouse import WarehouseConfig
from seatrial.trainer.config import ModelConfig, TrainerConfig


def _given_values(section: Any) -> dict[str, Any] | None:
    """Return the values that are set in a section which is not validated yet, or None if it is not a section."""
    if isinstance(section, Settings):
        return section.model_dump(exclude_unset=True)
    if isinstance(section, dict | None):
        return section or {}
    return None


@dataclass(frozen=True)
class ConfigOrigins:
    """Where a config's settings came from. This is not a setting itself, and is not stored in config.json."""

    taken: tuple[str, ...] = ()
    """A line for each setting that comes from one of the Arctic recipe's variables."""
    unused: tuple[str, ...] = ()
    """A line for each such variable that is set, and has no effect."""
    log_name: str | None = None
    """The recipe's file name for the log, if the run uses the recipe's folder. It becomes a link to run.log."""
    given: frozenset[str] | None = field(default=None, compare=False)
    """The keys that the file, an override or a variable sets. None for a config that was made in code."""
    inherited: tuple[str, ...] = field(default=(), compare=False)
    """A line for each setting that comes from the run that is resumed."""
    config_name: str = ""
    """The config file's name, after which the run folder is named. It is empty if the user set `run.dir`."""


class Config(Settings):
    """All the settings of a run. `load_config` builds one from a file and overrides."""

    model: ModelConfig
    data: DataConfig
    run: RunConfig = RunConfig()
    agent: AgentConfig = AgentConfig()
    gateway: GatewayConfig = GatewayConfig()
    sandbox: SandboxConfig = SandboxConfig()
    rollout: RolloutConfig = RolloutConfig()
    trainer: TrainerConfig = TrainerConfig()
    warehouse: WarehouseConfig = WarehouseConfig()
    _origins: ConfigOrigins = PrivateAttr(ConfigOrigins())

    @model_validator(mode="before")
    @classmethod
    def _cortex_defaults_to_snowflake_sandboxes(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        trainer = _given_values(values.get("trainer"))
        sandbox = _given_values(values.get("sandbox"))
        if trainer and trainer.get("backend") == "cortex" and sandbox is not None:
            return {**values, "sandbox": {"type": "snowflake", **sandbox}}
        return values

    @property
    def origins(self) -> ConfigOrigins:
        """Where the settings came from."""
        return self._origins

    def with_origins(self, origins: ConfigOrigins) -> Self:
        """Return a copy of the config that has these origins."""
        config = self.model_copy()
        config._origins = origins
        return config

    @property
    def run_dir(self) -> Path:
        """The run folder."""
        assert self.run.dir is not None, "load_config always chooses a run folder"
        return self.run.dir

    @property
    def most_tasks_per_step(self) -> int:
        """How many tasks a step may draw, with those of a refill and those for `rollout.min_signal_groups`."""
        rollout = self.rollout
        if not rollout.curriculum and not rollout.min_signal_groups:
            return rollout.tasks_per_step
        if rollout.max_tasks_per_step:
            return rollout.max_tasks_per_step
        if self.trainer.backend == "cortex" and not rollout.min_signal_groups:
            return rollout.tasks_per_step
        return 4 * rollout.tasks_per_step

    def in_folder(self, folder: Path) -> Self:
        """Return a copy of the config whose `run.dir` is `folder`."""
        return self.model_copy(update={"run": self.run.model_copy(update={"dir": folder})})
