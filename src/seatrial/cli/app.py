"""The `seatrial` program: its groups of commands, and its exit codes."""

import io
import sys
from typing import Annotated

import typer

from seatrial.base.errors import SeatrialError
from seatrial.base.telemetry import disable_telemetry
from seatrial.base.text import printable
from seatrial.cli.commands import (
    check,
    episodes,
    export,
    make_tasks,
    results,
    sampling,
    schedules,
    starting,
    training,
    upkeep,
    workers,
)

app = typer.Typer(
    help="Train coding agents by reinforcement learning, on their exact tokens.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (starting, make_tasks, export, check, training, sampling, results, episodes, upkeep, schedules, workers):
    app.add_typer(group.commands)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"seatrial {version('seatrial')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line. An expected failure prints one message, with no traceback, and sets the exit code."""
    disable_telemetry()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A character that the terminal lacks must not end a run.
    try:
        app()
    except SeatrialError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:  # Such as a full disk.
        sys.exit(f"Error: {printable(str(error))}")
