"""The commands that show the results of runs."""

import json
from typing import Annotated

import typer

from seatrial.base.paths import display_path
from seatrial.base.text import printable
from seatrial.cli.arguments import (
    RunDir,
    run_folder,
)

commands = typer.Typer()


@commands.command()
def status(
    run_dir: RunDir, as_json: Annotated[bool, typer.Option("--json", help="Print the status as JSON.")] = False
) -> None:
    """Show a run's state, steps and evaluations."""
    from seatrial.cli.tables import print_status
    from seatrial.reporting.status import run_status

    summary = run_status(run_folder(run_dir))
    if as_json:
        print(json.dumps(summary, indent=1))
    else:
        print_status(summary)


@commands.command()
def report(run_dir: RunDir) -> None:
    """Write reward_graph.svg and report.html into the run folder."""
    from seatrial.reporting.report import diagnose, write_report
    from seatrial.runs.reading import find_run

    folder = find_run(run_folder(run_dir))
    write_report(folder.path)
    for line in [*diagnose(folder), display_path(folder.graph), display_path(folder.report)]:
        print(printable(line))
