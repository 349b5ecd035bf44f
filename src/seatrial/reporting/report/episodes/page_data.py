"""Builds the JSON from which the page's script draws its tables. assets/scripts/data.js reads it.

The counts on the page cover the whole run. The rows are bounded, so that the page does not grow with the run.
"""

import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice
from typing import Any

from seatrial.reporting.report.episodes.groups import TaskGroup
from seatrial.reporting.report.episodes.selection import take_turns, widest_first
from seatrial.reporting.report.episodes.tasks import FILTERS, TaskResult, part_of
from seatrial.reporting.report.faults import FailedAttempt
from seatrial.reporting.report.templates import escape_invisible
from seatrial.runs.reading import EpisodeSummary

MOST_TASKS = 10_000
MOST_REWARDS = 100_000
"""How many episodes the page lists by their reward, with or without their text."""
MOST_FAILED_ATTEMPTS = 2000
_DETAIL_CHARACTERS = 400


def page_data(
    tasks: Sequence[TaskResult],
    groups: Sequence[TaskGroup],
    failures: Sequence[FailedAttempt],
    wanted: Sequence[TaskResult],
    embedded: Collection[str],
) -> dict[str, Any]:
    """`embedded` has the keys of the episodes whose text the page holds. The `wanted` tasks always get a row."""
    keys_with_text = {key.rpartition("-m")[0] for key in embedded}
    with_text = {group for group in groups if group.key in keys_with_text}
    listed_tasks = _listed_tasks(tasks, wanted, with_text)
    listed_groups = _listed_groups(listed_tasks, groups, wanted, with_text)
    rounds = Counter(group.round for group in groups)
    round_places = {each: place for place, each in enumerate(rounds)}
    task_places = {(task.part, task.name): place for place, task in enumerate(listed_tasks)}
    in_order = sorted(widest_first(listed_groups), key=lambda group: round_places[group.round])
    return {
        "filters": list(FILTERS.items()),
        "taskCount": len(tasks),
        "tasks": [_task_row(task, embedded) for task in listed_tasks],
        "rounds": [
            {"key": each.key, "label": each.label, "kind": each.kind, "size": size} for each, size in rounds.items()
        ],
        "groupRows": [
            _group_row(group, round_places[group.round], task_places[part_of(group), group.task]) for group in in_order
        ],
        "failureCount": len(failures),
        "failures": [_failure_row(each, round_places[each.group.round]) for each in _listed_failures(failures)],
    }


def _listed_tasks(
    tasks: Sequence[TaskResult], wanted: Sequence[TaskResult], with_text: set[TaskGroup]
) -> list[TaskResult]:
    """Past the limit, the page keeps the tasks with a text, and the first of each filter."""
    shown = [task for task in tasks if not with_text.isdisjoint(task.groups)]
    queues = [[task for task in tasks if tag in task.tags] for tag in FILTERS]
    by_priority = dict.fromkeys(chain(wanted, shown, take_turns([*queues, tasks])))
    kept = set(islice(by_priority, MOST_TASKS))
    return [task for task in tasks if task in kept]


def _listed_groups(
    tasks: Sequence[TaskResult], groups: Sequence[TaskGroup], wanted: Sequence[TaskResult], with_text: set[TaskGroup]
) -> list[TaskGroup]:
    """Past the limit, the page keeps the groups with a text, those that tasks' views open with, and the newest."""
    listed = {group for task in tasks for group in task.groups}
    by_priority = chain(
        (group for group in groups if group in with_text),
        (group for task in wanted for group in task.groups),
        (group for task in tasks for group, _ in task.pair),
        reversed(groups),
    )
    kept = set()
    room = MOST_REWARDS
    for group in by_priority:
        if room <= 0:
            break
        if group in listed and group not in kept:
            kept.add(group)
            room -= len(group.members) + len(group.retried)
    return [group for group in groups if group in kept]


def _task_row(task: TaskResult, embedded: Collection[str]) -> dict[str, Any]:
    pair = [group.round.run.key(episode.id) for group, episode in task.pair]
    row = {
        "name": escape_invisible(task.name),
        "part": task.part,
        "source": escape_invisible(task.source or ""),
        "before": _side(task.before),
        "after": _side(task.after),
        "mean": _rounded(statistics.fmean(task.rewards)) if task.rewards else None,
        "change": _rounded(task.change),
        "graded": len(task.rewards),
        "passes": task.passes,
        "groupCount": len(task.groups),
        "tags": task.tags,
        "pair": pair,
        "hasText": bool(pair) and all(key in embedded for key in pair),
        "setAside": escape_invisible(task.set_aside)[: 2 * _DETAIL_CHARACTERS],
        "paidCommand": escape_invisible(task.paid_command or "")[: 2 * _DETAIL_CHARACTERS],
    }
    return {name: value for name, value in row.items() if value not in (None, "")}


def _side(group: TaskGroup | None) -> dict[str, Any] | None:
    if group is None:
        return None
    return {"group": group.key, "mean": _rounded(group.mean_reward)}


def _group_row(group: TaskGroup, round_place: int, task_place: int) -> list[Any]:
    errored = [each for each in group.members if each.outcome.reward is None]
    members = [_member_row(group, each, "") for each in (*group.graded, *errored)]
    members += [_member_row(group, each, "r") for each in group.retried]
    return [escape_invisible(group.key), round_place, task_place, int(group.is_aided), members]


def _member_row(group: TaskGroup, episode: EpisodeSummary, marks: str) -> list[Any]:
    """The end of the episode's id, its reward or the cause of its error, and the letters that mark it."""
    outcome = episode.outcome
    if episode.id in group.passed:
        marks += "p"
    if outcome.is_flagged:
        marks += "f"
    result = escape_invisible(outcome.cause or "unknown") if outcome.reward is None else _rounded(outcome.reward)
    return [episode.id.removeprefix(group.name), result, marks]


def _listed_failures(failures: Sequence[FailedAttempt]) -> Iterable[FailedAttempt]:
    """Past the limit, each cause keeps its latest attempts."""
    by_cause: dict[str, list[FailedAttempt]] = {}
    for failure in reversed(failures):
        by_cause.setdefault(failure.cause, []).append(failure)
    kept = set(islice(take_turns(by_cause.values()), MOST_FAILED_ATTEMPTS))
    return [failure for failure in reversed(failures) if failure in kept]


def _failure_row(failure: FailedAttempt, round_place: int) -> dict[str, Any]:
    group = failure.group
    return {
        "episode": group.round.run.key(failure.episode.id),
        "round": round_place,
        "task": escape_invisible(group.task),
        "part": part_of(group),
        "cause": escape_invisible(failure.cause),
        "wasRetried": failure.was_retried,
        "detail": escape_invisible(failure.detail)[-_DETAIL_CHARACTERS:],
    }


def _rounded(value: float | None) -> float | None:
    if value is None:
        return None
    return float(f"{value:.4g}")
