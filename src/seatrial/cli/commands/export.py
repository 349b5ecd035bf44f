"""The `seatrial export` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from seatrial.cli.arguments import absolute_path

commands = typer.Typer()


@commands.command()
def export(
    rows: Annotated[Path, typer.Argument(metavar="ROWS", help="A file of rows in Parquet, JSON Lines, JSON or CSV.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write the tasks into.")],
    kind: Annotated[
        Literal["localize", "fix"],
        typer.Option(help="localize: the agent names the code that must change. fix: it changes the code, for tests."),
    ] = "localize",
    repos: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Use the git clones at DIR/<owner>/<name>, and not GitHub.")
    ] = None,
    use_images: Annotated[
        bool, typer.Option("--use-images", help="Run fix tasks in their rows' images, instead of building with uv.")
    ] = False,
) -> None:
    """Turn SWE-smith, SWE-bench or SWE-Gym rows into Harbor tasks."""
    from seatrial.cli.display import showing_progress
    from seatrial.fix_tasks.rows.files import export_file

    if repos:
        repos = absolute_path(repos)
    with showing_progress():
        export_file(absolute_path(rows), absolute_path(out), kind=kind, repos=repos, use_images=use_images)
