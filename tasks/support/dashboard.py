"""The run at a glance, on its flow run's page: artifacts that are kept current, and events for automations."""

import asyncio
import base64
import json
import shlex
import socket
from collections.abc import Sequence
from typing import Any

from prefect.events import emit_event

from seatrial.base.text import printable
from seatrial.rollout.outcomes import ADVICE_FOR_CAUSE
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import MetricsRecord, tally
from seatrial.tasks.support.artifacts import Artifact, optional_update, put_artifacts
from seatrial.tasks.support.markdown import code_block, from_log_lines, paragraph

_ROWS = 100
_STEP_COLUMNS = ("step", "mean_reward", "graded", "errored", "groups_with_signal", "entropy", "grad_norm", "seconds")


def emit_run_event(folder: RunFolder, event: str, values: dict[str, Any]) -> None:
    """Emits a Prefect event, on which a user's automation can act. Its payload has the numbers among `values`."""
    resource = {"prefect.resource.id": f"seatrial.run.{folder.id}", "prefect.resource.name": folder.path.name}
    numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
    emit_event(f"seatrial.{event}", resource, payload={"dir": str(folder.path), **numbers})


async def show_folder(folder: RunFolder, resume_command: str | None) -> None:
    """Says where the run is, and which commands act on it. It is written first, so a run that is killed has it too."""
    where = shlex.quote(str(folder.path))
    sections = {
        f"The folder, on {socket.gethostname()}:": str(folder.path),
        "To follow its log:": f"tail -f {shlex.quote(str(folder.log))}",
        "To stop it:": f"seatrial stop {where}",
    }
    description = "Its files, and how to stop it"
    if resume_command:
        sections["To resume it after a stop, a failure or a crash:"] = resume_command
        sections["To write its report now:"] = f"seatrial report {where}"
        description = "Its files, and how to resume it"
    page = "\n\n".join(f"{paragraph(title)}\n\n{code_block(text)}" for title, text in sections.items())
    async with optional_update("the folder artifact"):
        await _put(folder, [Artifact("folder", "markdown", page, description)])


async def refresh(folder: RunFolder, total_steps: int) -> None:
    """Updates the progress bar, the reward graph and the tables."""
    async with optional_update("the run's graph and tables"):
        await _put(folder, await asyncio.to_thread(_artifacts, folder, total_steps))


async def show_summary(folder: RunFolder, lines: Sequence[str]) -> None:
    """Shows a training run's first and last held-out score, and its closing lines, which compare the two."""
    async with optional_update("the summary artifact"):
        blocks = [*_score_table(folder.evals()), from_log_lines(lines, folder.path)]
        await _put(folder, [Artifact("summary", "markdown", "\n\n".join(blocks), "The result, and where the model is")])


def _score_table(evals: Sequence[MetricsRecord]) -> list[str]:
    """Returns one block of Markdown, or none if no evaluation has a score."""
    scored = [record for record in evals if record["avg_score"] is not None]
    if not scored:
        return []
    ends = {record["step"]: record for record in (scored[0], scored[-1])}
    rows = [f"| {step} | {_score(record)} | {record['tasks']} |" for step, record in ends.items()]
    return ["\n".join(["| step | held-out score ± standard error | tasks |", "|---|---|---|", *rows])]


async def _put(folder: RunFolder, artifacts: Sequence[Artifact]) -> None:
    await put_artifacts(folder.header()["flow_run"], artifacts)


def _artifacts(folder: RunFolder, total_steps: int) -> list[Artifact]:
    steps = folder.steps()
    evals = folder.evals()
    artifacts = []
    if evals:
        artifacts.append(_evaluations(evals))
    if steps:
        percent = round(min(100.0, 100 * len(steps) / total_steps), 1)
        artifacts.append(Artifact("progress", "progress", percent, f"Step {len(steps)} of {total_steps}"))
        artifacts.append(_steps(steps))
    if steps and folder.graph.exists():
        artifacts.append(_graph(folder))
    causes = tally(steps + evals, "errors").most_common()
    if causes:
        artifacts.append(_errors(causes))
    return artifacts


def _graph(folder: RunFolder) -> Artifact:
    """The image is inside Markdown, because the UI prints the whole address of an image artifact beneath it."""
    encoded = base64.b64encode(folder.graph.read_bytes()).decode()
    image = f"![Reward by step](data:image/svg+xml;base64,{encoded})"
    return Artifact("reward", "markdown", image, "Reward by step, with evaluations")


def _steps(steps: Sequence[MetricsRecord]) -> Artifact:
    rows = [{name: _rounded(step.get(name)) for name in _STEP_COLUMNS} for step in reversed(steps[-_ROWS:])]
    return Artifact("steps", "table", json.dumps(rows), f"Steps {rows[-1]['step']} to {rows[0]['step']}")


def _evaluations(evals: Sequence[MetricsRecord]) -> Artifact:
    rows = [_evaluation_row(record) for record in reversed(evals[-_ROWS:])]
    last = evals[-1]
    return Artifact("evaluation", "table", json.dumps(rows), f"Step {last['step']} scores {_score(last)}")


def _evaluation_row(record: MetricsRecord) -> dict[str, Any]:
    row = {"step": record["step"], "score ± standard error": _score(record)}
    row |= {"tasks": record["tasks"], "errored": record["errored"]}
    pass_at_k = record.get("pass_at_k") or {}
    if pass_at_k:
        for k in sorted({min(pass_at_k, key=int), max(pass_at_k, key=int)}, key=int):
            row[f"pass@{k}"] = _rounded(pass_at_k[k])
    for name, own in record.get("sources", {}).items():
        row[f"score on {printable(name)}"] = _score(own)
    return row


def _errors(causes: Sequence[tuple[str, int]]) -> Artifact:
    """It is not a table, whose cells the UI cuts off after a few words."""
    lines = [f"{count} errored with {cause}. {ADVICE_FOR_CAUSE.get(cause, '')}".strip() for cause, count in causes]
    total = sum(count for _, count in causes)
    return Artifact("errors", "markdown", "\n\n".join(map(paragraph, lines)), f"{total} errored, by cause")


def _score(record: MetricsRecord) -> str:
    if record["avg_score"] is None:
        return "none"
    if record["standard_error"] is None:
        return f"{record['avg_score']:.3f} (one task)"
    return f"{record['avg_score']:.3f} ± {record['standard_error']:.3f}"


def _rounded(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 3)
    return value
