"""The commands that are about one episode."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from seatrial.base.errors import SeatrialError, redacted
from seatrial.base.text import printable
from seatrial.cli.arguments import Overrides, RunDir, absolute_path, run_folder

commands = typer.Typer()


@commands.command()
def replay(
    run_dir: RunDir,
    episode: Annotated[
        str, typer.Argument(metavar="EPISODE", help="An episode's id, such as d0000012-m03-a1, or d12-m3 for short.")
    ],
    overrides: Overrides = None,
    task: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Use this task folder, such as a repaired copy.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Run an episode again with its recorded replies and no model. Show what output differs, and grade it again."""
    from seatrial.checks.replay.finding import find_episode
    from seatrial.cli.display import printing_to_stderr

    if task:
        task = absolute_path(task)
    recorded = find_episode(run_folder(run_dir), episode, overrides or (), task)
    print(f"Replaying {recorded.episode.id} in a fresh sandbox.", file=sys.stderr)
    from seatrial.checks.replay.running import replay_episode  # It is slow to import, so a mistake is reported first.

    try:
        with printing_to_stderr():  # Some agents' libraries print.
            result = asyncio.run(replay_episode(recorded))
    except KeyboardInterrupt:
        raise SeatrialError("Stopped before the end.") from None
    if as_json:
        print(redacted(json.dumps(result.to_json(), indent=1)))
    else:
        for line in result.lines():
            print(printable(line))
    if result.outcome.reward is None:
        raise typer.Exit(1)


@commands.command()
def trajectory(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="An ATIF file, a JSON file with `all_messages`, or a trial's folder.")
    ],
) -> None:
    """Print an agent's trajectory as chat messages, in JSON."""
    from seatrial.rollout.trajectories.reading import read_conversation

    conversation = read_conversation(absolute_path(file))
    print(json.dumps(vars(conversation), indent=1))
