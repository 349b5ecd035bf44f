"""Turns a likely cause into whole commands for the run that has it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.base.text import printable
from seatrial.reporting.report.diagnosis.causes import LikelyCause
from seatrial.reporting.report.diagnosis.rules import diagnose_records
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import settings
from seatrial.runs.resuming.commands import run_command, side_command

_PURPOSES = {"check": "This audits the tasks", "preview": "This shows some rollouts"}


@dataclass(frozen=True)
class AdvisedCommand:
    """A command that can be pasted into a shell, and the start of a sentence that says what it does."""

    purpose: str
    text: str


def diagnose(folder: RunFolder) -> list[str]:
    """Returns the advice on each likely cause of a flat or falling reward.

    The list is empty if the reward is rising, or if the run is too short to tell.
    """
    diagnosis = diagnose_records(folder.steps(), folder.evals(), settings(folder))
    if diagnosis is None:
        return []
    return advice_lines(folder, diagnosis.causes)


def advice_lines(folder: RunFolder, causes: Sequence[LikelyCause]) -> list[str]:
    """Returns a text for each cause. Each of its commands has a line to itself, so that it can be copied."""
    texts = []
    for cause, commands in with_commands(folder, causes):
        lines = [f"{cause.symptom} {cause.advice}"]
        lines += [f"  {command.purpose}:\n    {command.text}" for command in commands]
        texts.append(printable("\n".join(lines)))
    return texts


def with_commands(folder: RunFolder, causes: Sequence[LikelyCause]) -> list[tuple[LikelyCause, list[AdvisedCommand]]]:
    """Each cause's new run has a folder of its own, so the user can try one command after another."""
    advised = []
    folders_taken = 0
    for cause in causes:
        advised.append((cause, _commands_for(folder, cause, folders_taken)))
        if cause.changes:
            folders_taken += 1
    return advised


def _commands_for(folder: RunFolder, cause: LikelyCause, folders_taken: int) -> list[AdvisedCommand]:
    """The list is empty if this version cannot read the run's settings, and so could not train on from them."""
    commands = []
    try:
        if cause.look:
            verb, *options = cause.look
            commands.append(AdvisedCommand(_PURPOSES[verb], side_command(folder, verb, *options)))
        if cause.changes:
            commands.append(_training_command(folder, cause, folders_taken))
    except (OSError, ValueError):
        return []
    return commands


def _training_command(folder: RunFolder, cause: LikelyCause, folders_taken: int) -> AdvisedCommand:
    command = run_command(folder, cause.changes, keep_weights=cause.keep_weights, skip_folders=folders_taken)
    has_published = folder.header().get("model_step") == folder.steps_done()
    if folder.state() != "running" or has_published:
        return AdvisedCommand(command.effect, command.text)
    # A run that goes on holds its folder and its GPUs.
    stop = shlex.join(["seatrial", "stop", str(folder.path.absolute())])
    purpose = command.effect.replace("This", "This stops the run, and then", 1)
    return AdvisedCommand(purpose, f"{stop} && {command.text}")
