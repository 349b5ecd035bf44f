"""The commands that train: `demo` and `run`."""

from pathlib import Path
from typing import Annotated

import typer

from seatrial.cli.arguments import (
    ConfigArguments,
    FromEnv,
    OptionalConfig,
    Overrides,
    config_arguments,
    run_configured_flow,
)

commands = typer.Typer()

DEMO_CONFIG = Path(__file__).parents[2] / "demo.yaml"

Detach = Annotated[bool, typer.Option("--detach", help="Run in the background, and continue if the terminal closes.")]


@commands.command()
def demo(overrides: Overrides = None, detach: Detach = False) -> None:
    """Train on the built-in tasks, with no account and no GPU."""
    run(str(DEMO_CONFIG), overrides, detach=detach)


@commands.command()
def run(
    config: OptionalConfig = None, overrides: Overrides = None, from_env: FromEnv = False, detach: Detach = False
) -> None:
    """Start a training run, or resume an unfinished one."""
    if detach:
        _run_detached(config_arguments(config, overrides, from_env))
    else:
        run_configured_flow("train", config, overrides, from_env)


def _run_detached(arguments: ConfigArguments) -> None:
    from seatrial.cli import control

    command = ["run"]
    if arguments.from_env:
        command.append("--from-env")
    command.append("--")
    if arguments.config:
        command.append(arguments.config)
    control.detach([*command, *arguments.overrides], arguments.load().run_dir)
