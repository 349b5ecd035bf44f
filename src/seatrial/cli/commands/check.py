"""The `seatrial check` command."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from seatrial.cli.arguments import FromEnv, OptionalConfig, Overrides, run_configured_flow

commands = typer.Typer()


@commands.command()
def check(
    config: OptionalConfig = None,
    overrides: Overrides = None,
    from_env: FromEnv = False,
    all_tasks: Annotated[bool, typer.Option("--all", help="Check every task, and not only the first.")] = False,
    repeats: Annotated[
        int, typer.Option(min=1, help="With --all, how often to repeat each check, to find flaky tasks.")
    ] = 2,
    live: Annotated[
        bool, typer.Option("--live", help="Also try the trainer, with the smallest job. This uses GPUs.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the verdicts as one JSON object, and the log on standard error.")
    ] = False,
) -> None:
    """Check the config, the set-up and the first task, and say what the held-out tasks can detect.

    After a preview with the same settings, it also estimates the run's tokens, disk space and GPU hours.
    Nothing is trained and no GPU is used, unless you pass --live.
    """
    from seatrial.cli.display import printing_to_stderr

    run_check = partial(
        run_configured_flow, "check", config, overrides, from_env, all_tasks=all_tasks, repeats=repeats, live=live
    )
    if not as_json:
        run_check()
        return
    with tempfile.TemporaryDirectory() as folder:
        verdicts = Path(folder, "verdicts.json")
        try:
            with printing_to_stderr():
                run_check(json_file=str(verdicts))
        finally:
            if verdicts.exists():  # A check that fails for its verdicts still prints them.
                print(verdicts.read_text(), end="")
