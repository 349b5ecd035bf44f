"""Builds what `seatrial compare --json` prints: the paired difference of two evaluations, and what to beware of."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from seatrial.base.errors import SetupError
from seatrial.reporting.comparison.paired import TaskChange, paired_difference
from seatrial.reporting.comparison.sides import Side, read_side
from seatrial.runs.folder import RunFolder

_SETTINGS_THAT_SHAPE_SCORES = (
    "agent.name",
    "agent.kwargs.*",
    "agent.summarize",
    "data.reward_key",
    "model.chat_template_kwargs.*",
    "rollout.max_context",
    "rollout.max_tokens",
    "rollout.max_turns",
    "rollout.on_verifier_error",
    "rollout.reject_summarization",
    "rollout.stop",
    "rollout.timeout_seconds",
    "rollout.top_p",
    "sandbox.command_timeout_seconds",
    "sandbox.cpus",
    "sandbox.keep_processes",
    "sandbox.max_output_bytes",
    "sandbox.memory_mb",
    "sandbox.network",
    "sandbox.type",
    "trainer.eval_samples",
    "trainer.eval_temperature",
)
_NAMES_SHOWN = 3
_VALUE_CHARACTERS = 40


def compare(a: str | Path, b: str | Path) -> dict[str, Any]:
    """Returns B minus A on the tasks that both have scored. The keys are public.

    Each is a run's folder or config, `RUN_DIR@STEP`, a schedule's folder, or the `dir` of an evaluation.
    """
    before = read_side(a)
    after = read_side(b)
    shared = before.tasks.keys() & after.tasks.keys()
    paired = paired_difference(
        {after.tasks[digest].name: before.tasks[digest].rewards for digest in shared},
        {after.tasks[digest].name: after.tasks[digest].rewards for digest in shared},
    )
    warnings = [*_task_warnings(before, after), *_error_warnings(before, after)]
    if paired is None:
        advice = "Score both models on the same tasks with `seatrial eval`."
        raise SetupError(" ".join(["No task has a score in both A and B.", *warnings, advice]))
    warnings += _setting_warnings(before, after)
    if before.folder.samefile(after.folder) and before.step == after.step:
        warnings.append("A and B are the same evaluation. To compare two steps of one run, write RUN_DIR@STEP.")
    for label, side in (("A", before), ("B", after)):
        warnings += [f"{label}: {warning}" for warning in side.warnings]
    return {
        "difference": paired.difference,
        "interval": list(paired.interval),
        "tasks": paired.tasks,
        "verdict": paired.verdict,
        "summary": paired.sentence(),
        "a": _describe_side(before, paired.before),
        "b": _describe_side(after, paired.after),
        "gained": [_describe_change(change) for change in paired.gained],
        "lost": [_describe_change(change) for change in paired.lost],
        "warnings": warnings,
    }


def _describe_side(side: Side, score: float) -> dict[str, Any]:
    return {"dir": str(side.folder), "step": side.step, "model": side.model, "avg_score": score}


def _describe_change(change: TaskChange) -> dict[str, Any]:
    return {"name": change.name, "a": change.before, "b": change.after, "difference": change.difference}


def _task_warnings(before: Side, after: Side) -> list[str]:
    only_before = {task.name for digest, task in before.tasks.items() if digest not in after.tasks}
    only_after = {task.name for digest, task in after.tasks.items() if digest not in before.tasks}
    edited = only_before & only_after
    rescaled = [
        task.name
        for digest, task in after.tasks.items()
        if digest in before.tasks and (task.max_reward or 1) != (before.tasks[digest].max_reward or 1)
    ]
    kinds = (
        ("Tasks left out because their content differs between A and B", sorted(edited)),
        ("Tasks left out because only A has them", sorted(only_before - edited)),
        ("Tasks left out because only B has them", sorted(only_after - edited)),
        ("Tasks whose rewards were divided by another max_reward in A than in B", rescaled),
    )
    return [f"{text}: {_count_and_names(names)}." for text, names in kinds if names]


def _error_warnings(before: Side, after: Side) -> list[str]:
    warnings = []
    shared = [digest for digest in after.tasks if digest in before.tasks]
    for label, side in (("A", before), ("B", after)):
        tasks = [side.tasks[digest] for digest in shared]
        unscored = [task.name for task in tasks if not task.rewards]
        if unscored:
            warnings.append(f"Tasks left out because every rollout errored in {label}: {_count_and_names(unscored)}.")
        errors = sum(task.errors for task in tasks if task.rewards)
        if errors:
            warnings.append(f"Errored rollouts of {label} left out of their tasks' means: {errors}.")
    return warnings


def _setting_warnings(before: Side, after: Side) -> list[str]:
    warnings = []
    for key in sorted(before.settings.keys() | after.settings.keys()):
        if not any(fnmatchcase(key, pattern) for pattern in _SETTINGS_THAT_SHAPE_SCORES):
            continue
        is_newer_than_a_run = key not in before.settings or key not in after.settings
        if is_newer_than_a_run and "kwargs." not in key:
            continue
        old = before.settings.get(key)
        new = after.settings.get(key)
        if old == new:
            continue
        if key.startswith("agent.kwargs."):  # These are long prompts, or addresses and variables that may be private.
            warnings.append(f"Settings differ: {key}.")
        else:
            warnings.append(f"Settings differ: {key} is {_shown(old)} in A and {_shown(new)} in B.")
    if _own_template(before) != _own_template(after):
        warnings.append("Settings differ: model.chat_template.")
    return warnings


def _own_template(side: Side) -> bytes | None:
    """The run's copy of `model.chat_template`. The setting is only a path, whose file may have been edited."""
    file = RunFolder(side.folder).chat_template
    if not file.exists():
        return None
    return file.read_bytes()


def _count_and_names(names: Sequence[str]) -> str:
    shown = list(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        shown.append("...")
    return f"{len(names)} ({', '.join(shown)})"


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:_VALUE_CHARACTERS]
