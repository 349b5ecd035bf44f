"""The arguments that several commands share, and how they become a config."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from seatrial.base.paths import display_path

if TYPE_CHECKING:
    from seatrial.config import Config

_CONFIG_HELP = "The run's config: a YAML, TOML or JSON file."

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help=_CONFIG_HELP)]
OptionalConfig = Annotated[str | None, typer.Argument(metavar="CONFIG", help=_CONFIG_HELP)]
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run's folder, or its config file.")]
FromEnv = Annotated[
    bool,
    typer.Option(
        "--from-env",
        help="Read all of the Arctic recipe's environment variables. With no CONFIG, start from the recipe's defaults.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Settings that override the config, such as trainer.max_training_steps=3."
    ),
]


@dataclass(frozen=True)
class ConfigArguments:
    """The arguments that choose a config. The flows have parameters of the same names."""

    config: str | None
    overrides: list[str]
    from_env: bool = False

    def load(self) -> "Config":
        """Load the config. Raises a `SetupError` that names every wrong key, value and path."""
        from seatrial.config import load_config

        return load_config(self.config, self.overrides, from_env=self.from_env)


def config_arguments(config: str | None, overrides: list[str] | None, from_env: bool = False) -> ConfigArguments:
    overrides = overrides or []
    if not config:
        return ConfigArguments(config, overrides, from_env)
    # CONFIG is optional with --from-env, so the parser may have taken the first override for it.
    if from_env and "=" in config and not os.path.exists(config):
        return ConfigArguments(None, [config, *overrides], from_env)
    return ConfigArguments(display_path(absolute_path(config)), overrides, from_env)


def run_configured_flow(
    name: str, config: str | None, overrides: list[str] | None, from_env: bool, **parameters: object
) -> Any:
    """Run the flow of this name on the config that the arguments choose, and return its result."""
    from seatrial.cli.launch import run_flow
    from seatrial.reporting.launches import note_command_start

    note_command_start()
    arguments = config_arguments(config, overrides, from_env)
    arguments.load()  # A mistake in the config is reported at once, before Prefect's server starts.
    return run_flow(name, **asdict(arguments), **parameters)


def absolute_path(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


def run_folder(run_dir: Path) -> Path:
    """Return the folder that RUN_DIR means. A default folder has a hash in its name, so its config may be given too."""
    from seatrial.runs.schedules.folders import resolve_folder

    return resolve_folder(run_dir)
