"""The commands that show, compare and save the results of runs."""

import json
from pathlib import Path
from typing import Annotated

import typer

from seatrial.base.paths import display_path
from seatrial.base.text import printable
from seatrial.cli.arguments import (
    RunDir,
    absolute_path,
    run_folder,
)

commands = typer.Typer()

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_SIDE_HELP = "a run's folder or config, RUN_DIR@STEP, a schedule's folder, or an evaluation's folder."


@commands.command()
def status(run_dir: RunDir, as_json: AsJson = False) -> None:
    """Show a run's state, steps and evaluations, or all the runs of a schedule."""
    from seatrial.cli.tables import print_status
    from seatrial.reporting.status import run_status

    summary = run_status(run_folder(run_dir))
    if as_json:
        print(json.dumps(summary, indent=1))
    else:
        print_status(summary)


@commands.command()
def report(
    run_dir: RunDir,
    tasks: Annotated[
        list[str] | None,
        typer.Option("--task", metavar="NAME", help="Embed this task's episodes first. It may be repeated."),
    ] = None,
) -> None:
    """Write reward_graph.svg and report.html for a run, an evaluation, or all the runs of a schedule."""
    from seatrial.reporting.report import diagnose, read_history, write_report

    path = run_folder(run_dir)
    page = write_report(path, tasks or ())
    advice = diagnose(read_history(path).latest_trained.folder)
    for line in [*advice, display_path(page.with_name("reward_graph.svg")), display_path(page)]:
        print(printable(line))


@commands.command("list")
def list_folder(
    folder: Annotated[Path, typer.Argument(help="The folder that holds the runs.")] = Path("runs"),
    as_json: AsJson = False,
) -> None:
    """List the runs, scheduled runs and evaluations in a folder."""
    from seatrial.cli.tables import print_runs
    from seatrial.reporting.status import list_runs

    runs = list_runs(folder)
    if as_json:
        print(json.dumps({"dir": str(absolute_path(folder)), "runs": runs}, indent=1))
    else:
        print_runs(runs, absolute_path(folder))


@commands.command()
def compare(
    a: Annotated[str, typer.Argument(help=f"The baseline: {_SIDE_HELP}")],
    b: Annotated[str, typer.Argument(help="What is compared with the baseline, in any of the same forms.")],
    as_json: AsJson = False,
) -> None:
    """Say whether B scores better than A on the tasks that both have, and which tasks changed."""
    from seatrial.cli.tables import print_comparison
    from seatrial.reporting.comparison import result

    comparison = result.compare(a, b)
    if as_json:
        print(json.dumps(comparison, indent=1))
    else:
        print_comparison(comparison)


@commands.command()
def save(
    run_dir: RunDir,
    out: Annotated[Path, typer.Argument(help="The new folder for the model.")],
    checkpoint: Annotated[str, typer.Option(metavar="STEP|latest|best", help="The checkpoint to save.")] = "latest",
    adapter: Annotated[bool, typer.Option("--adapter", help="Save a LoRA as its adapter alone, unmerged.")] = False,
    base_model: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Where the run's model.name is now, if it has moved.")
    ] = None,
    start_job: Annotated[
        bool, typer.Option("--start-job", help="Start a Cortex job if the checkpoint's weights are in Snowflake.")
    ] = False,
) -> None:
    """Write a checkpoint as a model folder, with a model card. This works during a run too."""
    import asyncio

    from seatrial.cli.launch import run_flow
    from seatrial.training.saving.checkpoint_model import needs_cortex_job, plan_save, save_model

    request = plan_save(run_dir, out, checkpoint, as_adapter=adapter, base_model=base_model, start_job=start_job)
    if request.note:
        print(printable(request.note))
    print(printable(f"Saving step {request.step} of {display_path(request.run.path)}."), flush=True)
    if needs_cortex_job(request):
        run_flow("save", run_dir=str(request.run.path), out=str(request.out), step=request.step, adapter=adapter)
    else:
        asyncio.run(save_model(request))
    print(printable(f"The {'adapter' if adapter else 'model'} is in {display_path(request.out)}"))
