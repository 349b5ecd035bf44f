"""The commands that a new project starts with: `init` and `skill`."""

import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from seatrial.base.errors import SetupError
from seatrial.cli.commands.training import DEMO_CONFIG

commands = typer.Typer()

SKILL = Path(__file__).parents[2] / "skills" / "seatrial"


@commands.command()
def init(
    file: Annotated[
        Path, typer.Argument(metavar="[FILE]", help="The file to write. Its suffix chooses YAML, TOML or JSON.")
    ] = Path("seatrial.yaml"),
    all_settings: Annotated[
        bool, typer.Option("--all", help="Write every setting, with its meaning and its default.")
    ] = False,
    demo: Annotated[bool, typer.Option("--demo", help="Write the demo's config, whose tasks are built in.")] = False,
) -> None:
    """Write a short config for a first run."""
    from seatrial.config.template import copy_config, write_config

    if demo and all_settings:
        raise SetupError("Pass either --demo or --all.")
    file = file.expanduser()
    next_command = f"seatrial check {shlex.quote(str(file))}"
    if demo:
        copy_config(DEMO_CONFIG, file)
    else:
        write_config(file, all_settings=all_settings)
    tasks = file.parent / "tasks"
    if demo or tasks.exists():
        print(f"Wrote {file}. Look it over, and then run: {next_command}")
        return
    print(
        f"Wrote {file}. It trains on the folder {tasks}, which does not exist yet. Do one of these:\n"
        f"  - Make tasks from a Python repository: seatrial make-tasks REPO {shlex.quote(str(tasks))}\n"
        "  - Put your Harbor tasks there, or set data.train to where they are.\n"
        "  - Start with the built-in tasks instead: seatrial init --demo demo.yaml\n"
        f"Then run: {next_command}"
    )


@commands.command()
def skill(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder in which your coding agent looks for skills.")
    ],
) -> None:
    """Install the skill that teaches a coding agent to use Seatrial."""
    target = shutil.copytree(SKILL, folder.expanduser() / SKILL.name, dirs_exist_ok=True, copy_function=shutil.copyfile)
    print(f"Wrote {target / 'SKILL.md'}")
