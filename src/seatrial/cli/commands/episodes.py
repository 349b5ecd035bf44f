"""The commands that are about one episode."""

import json
from pathlib import Path
from typing import Annotated

import typer

from seatrial.cli.arguments import (
    absolute_path,
)

commands = typer.Typer()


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
