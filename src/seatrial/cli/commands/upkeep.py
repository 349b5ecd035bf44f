"""The commands that act on a run from another process: `stop`, `cleanup` and `sync`."""

from pathlib import Path
from typing import Annotated

import typer

from seatrial.cli.arguments import Overrides, RunDir, run_folder

commands = typer.Typer()


@commands.command()
def stop(run_dir: RunDir) -> None:
    """Stop a run, so that it can be resumed later.

    The command waits until the run has released its sandboxes and GPUs.
    """
    from seatrial.cli import control

    control.stop(run_folder(run_dir))


@commands.command()
def cleanup(
    run_dir: Annotated[
        Path | None,
        typer.Argument(metavar="[RUN_DIR]", help="The run to clean up. The default is every run on this machine."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be released, and release nothing.")
    ] = False,
) -> None:
    """Release the sandboxes and GPU jobs that dead runs have left.

    A run that is still running is not touched.
    """
    from seatrial.cli import control

    control.cleanup(run_dir and run_folder(run_dir), dry_run=dry_run)


@commands.command()
def sync(run_dir: RunDir, overrides: Overrides = None) -> None:
    """Write a run's missing rows to its Snowflake tables.

    Overrides can change the `warehouse` settings, for example to write to another schema.
    """
    from seatrial.cli import control

    control.sync(run_folder(run_dir), overrides or [])
