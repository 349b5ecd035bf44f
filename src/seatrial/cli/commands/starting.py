"""The commands that a new project starts with: `init` and `skill`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()

SKILL = Path(__file__).parents[2] / "skills" / "seatrial"


@commands.command()
def init(
    file: Annotated[
        Path, typer.Argument(metavar="[FILE]", help="The file to write. Its suffix chooses YAML, TOML or JSON.")
    ] = Path("seatrial.yaml"),
) -> None:
    """Write a new config file, with a comment on each setting."""
    from seatrial.config.template import write_config

    write_config(file)
    print(f"Wrote {file}. Set model.name, data.train and agent.name in it, then run: seatrial check {file}")


@commands.command()
def skill(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder in which your coding agent looks for skills.")
    ],
) -> None:
    """Install the skill that teaches a coding agent to use Seatrial."""
    target = shutil.copytree(SKILL, folder.expanduser() / SKILL.name, dirs_exist_ok=True, copy_function=shutil.copyfile)
    print(f"Wrote {target / 'SKILL.md'}")
