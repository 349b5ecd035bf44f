"""The commands that train on a schedule, `serve` and `deploy`, and `ui`, which shows runs in Prefect's UI."""

from pathlib import Path
from typing import Annotated

import typer

from seatrial.cli.arguments import ConfigFile, Overrides, absolute_path, config_arguments

commands = typer.Typer()

Cron = Annotated[
    str | None,
    typer.Option(
        help="The schedule as a cron expression, such as '0 2 * * *'. Without it, runs start only on request."
    ),
]
Timezone = Annotated[str | None, typer.Option(help="The time zone of --cron, such as Europe/Oslo. The default is UTC.")]
DeploymentName = Annotated[
    str | None, typer.Option(help="The name of the Prefect deployments. The default is the config file's name.")
]
Port = Annotated[
    int, typer.Option(min=0, max=65535, help="The port of Prefect's UI. It is ignored if PREFECT_API_URL is set.")
]


@commands.command()
def serve(
    config: ConfigFile,
    overrides: Overrides = None,
    cron: Cron = None,
    timezone: Timezone = None,
    name: DeploymentName = None,
    port: Port = 4200,
) -> None:
    """Train on a schedule, with Prefect's UI.

    No other server or worker needs to be running.
    """
    from seatrial.cli import launch

    launch.serve(name or config.stem, _validated_path(config, overrides), overrides or [], cron, timezone, port)


@commands.command()
def deploy(
    config: ConfigFile,
    pool: Annotated[str, typer.Option(help="The name of a work pool on the server at PREFECT_API_URL.")],
    overrides: Overrides = None,
    cron: Cron = None,
    timezone: Timezone = None,
    name: DeploymentName = None,
) -> None:
    """Schedule training on a Prefect work pool.

    The evaluation flow is deployed too, and so is the janitor, which cleans up after dead runs.
    """
    from seatrial.cli import launch

    launch.deploy(name or config.stem, _validated_path(config, overrides), overrides or [], cron, timezone, pool)


@commands.command()
def ui(port: Port = 4200) -> None:
    """Show your runs in Prefect's UI, behind a password.

    It works through a forwarded port, such as that of `ssh -L`.
    """
    from seatrial.cli import launch

    launch.show_ui(port)


def _validated_path(config: Path, overrides: list[str] | None) -> Path:
    """Return the config's absolute path, after checking that it loads with these overrides."""
    config_arguments(str(config), overrides).load()
    return absolute_path(config)
