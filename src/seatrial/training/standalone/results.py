"""The result of `seatrial eval`: as data, and as text with tables by task and by source."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from seatrial.base.text import printable
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import parse_episode_id, read_summary

_TASKS_SHOWN = 100
_REWARDS_SHOWN = 10
_DETAIL_CHARS = 300


def evaluation_result(folder: RunFolder, job: Mapping[str, Any]) -> dict[str, Any]:
    """The evaluation's record, with its folder, what was scored, and each rollout that ended in an error."""
    scored = {name: value for name, value in job.items() if name != "identity"}
    record = {name: value for name, value in folder.evals()[-1].items() if name != "scores"}
    return {"dir": str(folder.path), **scored, **record, "errored_rollouts": list(_errored_rollouts(folder))}


def describe_result(result: Mapping[str, Any]) -> list[str]:
    """The lines that end the log of `seatrial eval`."""
    tasks = result["per_task"]
    lines = _table(["task", "mean", "passed", "rewards", "errors"], [_task_row(task) for task in tasks[:_TASKS_SHOWN]])
    if len(tasks) > _TASKS_SHOWN:
        lines.append(f"The other {len(tasks) - _TASKS_SHOWN} tasks are in the report, and in the output of --json.")

    ks = _telling_ks(result["pass_at_k"])
    header = ["source", "tasks", "avg_score", "standard error", *(f"pass@{k}" for k in ks), "errored"]
    rows = [_summary_row(name, metrics, ks) for name, metrics in result.get("sources", {}).items()]
    lines += ["", *_table(header, [*rows, _summary_row("all", result, ks)])]

    for k in ks:
        counted = result["pass_at_k_tasks"][k]
        if counted < result["tasks"]:
            lines.append(f"pass@{k} is over the {counted} tasks that have {k} graded samples.")
    lines += _describe_errors(result)
    if result["flagged"]:
        lines.append(
            f"{len(result['flagged'])} rewarded rollouts changed the tests, and may have cheated. "
            f"They count in the score. See trials/{result['flagged'][0]}."
        )
    return lines


def _errored_rollouts(folder: RunFolder) -> Iterator[dict[str, Any]]:
    by_attempt = sorted(folder.episode_ids(), key=lambda name: parse_episode_id(name).attempt)
    last_attempts = {name.rpartition("-a")[0]: name for name in by_attempt}
    for name in sorted(last_attempts.values()):
        episode = read_summary(folder, name)
        if episode and episode.outcome.reward is None:
            outcome = episode.outcome
            yield {"episode": name, "task": episode.task, "cause": outcome.cause, "detail": outcome.detail}


def _describe_errors(result: Mapping[str, Any]) -> Iterator[str]:
    errored = result["errored_rollouts"]
    if not errored:
        return
    yield f"{len(errored)} of {len(errored) + result['graded']} rollouts errored, and count in no score:"
    for cause, count in Counter(each["cause"] for each in errored).most_common():
        example = next(each for each in errored if each["cause"] == cause)
        detail = _one_line(example["detail"])[:_DETAIL_CHARS]
        yield f"  {count} {cause}, as on {_one_line(example['task'])} in trials/{example['episode']}: {detail}"


def _telling_ks(pass_at_k: Mapping[str, float]) -> list[str]:
    """The powers of two, and the number of samples."""
    return [k for k in pass_at_k if int(k).bit_count() == 1 or int(k) == len(pass_at_k)]


def _task_row(task: Mapping[str, Any]) -> list[str]:
    rewards = task["rewards"]
    mean = statistics.fmean(rewards) if rewards else None
    shown = [f"{reward:.3g}" for reward in rewards[:_REWARDS_SHOWN]]
    if len(rewards) > _REWARDS_SHOWN:
        shown.append("...")
    errors = ", ".join(f"{count} {cause}" for cause, count in Counter(task["errors"]).items())
    return [_one_line(task["name"]), _number(mean), f"{task['passes']}/{len(rewards)}", " ".join(shown), errors]


def _summary_row(name: str, metrics: Mapping[str, Any], ks: Sequence[str]) -> list[str]:
    numbers = [metrics["avg_score"], metrics["standard_error"], *(metrics["pass_at_k"].get(k) for k in ks)]
    return [name, str(metrics["tasks"]), *map(_number, numbers), str(metrics["errored"])]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}"


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
