"""Chooses the episodes whose text the page holds, within limits that do not grow with the run.

Each question that a reader brings has a queue of episodes, and the queues take turns. So a run with thousands of tasks
still has examples for every question.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, zip_longest
from typing import Any

from seatrial.reporting.report.episodes.groups import Round, TaskGroup
from seatrial.reporting.report.episodes.tasks import ShownEpisode, TaskResult
from seatrial.reporting.report.episodes.transcripts import EpisodeReader

MOST_BYTES = 8 << 20
"""How much JSON the episodes' texts may add to the page."""
MOST_EPISODES = 2000
_MOST_BYTES_READ = 128 << 20
"""A page shows a part of a long episode, but all of its file must be read for that."""
_STEPS_SHOWN = 10
_GROUPS_OF_A_STEP = 4
_TURNS_OF_FILTER = {"newly-passing": 4, "never-rewarded": 2, "newly-failing": 2, "gained": 1, "lost": 1, "set-aside": 1}
"""How many tasks a filter's queue gives in each of its turns."""

type Bundle = Sequence[ShownEpisode]
"""Episodes that are shown side by side, and so are embedded together."""


def embedded_episodes(
    tasks: Sequence[TaskResult], groups: Sequence[TaskGroup], wanted: Sequence[TaskResult], most_bytes: int
) -> dict[str, dict[str, Any]]:
    """Returns what the page shows of each chosen episode, by its key. Those of the `wanted` tasks come first."""
    readers: dict[int | None, EpisodeReader] = {}
    embedded: dict[str, dict[str, Any]] = {}
    size = 0
    for bundle in _by_priority(tasks, groups, wanted):
        bytes_read = sum(reader.bytes_read for reader in readers.values())
        if size >= min(most_bytes, MOST_BYTES) or len(embedded) >= MOST_EPISODES or bytes_read >= _MOST_BYTES_READ:
            break
        for group, summary in bundle:
            run = group.round.run
            if run.key(summary.id) in embedded:
                continue
            if run.number not in readers:
                readers[run.number] = EpisodeReader(run.folder)
            shown = readers[run.number].read(group, summary)
            if shown:
                embedded[run.key(summary.id)] = shown
                size += _size_in_page(shown)
    return embedded


def spread[T](items: Sequence[T], most: int) -> list[T]:
    """The first, the last, and others at even gaps between them."""
    if len(items) <= most:
        return list(items)
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]


def take_turns[T](queues: Iterable[Iterable[T]]) -> Iterator[T]:
    """Yields the first item of each queue, then the second of each, and so on."""
    return (item for turn in zip_longest(*queues) for item in turn if item is not None)


def _by_priority(
    tasks: Sequence[TaskResult], groups: Sequence[TaskGroup], wanted: Sequence[TaskResult]
) -> Iterator[Bundle]:
    yield from (task.pair for task in wanted)
    yield from take_turns(_each_episode(reversed(task.groups)) for task in wanted)

    queues: list[Iterable[tuple[Bundle, ...]]] = [
        batched([task.pair for task in tasks if tag in task.tags], count) for tag, count in _TURNS_OF_FILTER.items()
    ]
    queues.append(batched(take_turns([[each] for each in reversed(task.flagged)] for task in tasks if task.flagged), 1))
    queues.append(batched(_examples_of_causes(groups), 1))
    queues.append(batched(_groups_of_steps(groups), 1))
    queues.append(batched((task.pair for task in tasks), 1))
    yield from chain.from_iterable(take_turns(queues))

    compared = [group for task in tasks for group in (task.before, task.after) if group]
    yield from _each_episode(chain(compared, reversed(groups)))


def _each_episode(groups: Iterable[TaskGroup]) -> Iterator[Bundle]:
    return ([(group, episode)] for group in groups for episode in (*group.members, *group.retried))


def _examples_of_causes(groups: Sequence[TaskGroup]) -> Iterator[Bundle]:
    """The three latest failed attempts of each cause."""
    by_cause: dict[str | None, list[Bundle]] = {}
    for group in reversed(groups):
        for episode in group.failed_attempts:
            by_cause.setdefault(episode.outcome.cause, []).append([(group, episode)])
    return take_turns(own[:3] for own in by_cause.values())


def _groups_of_steps(groups: Sequence[TaskGroup]) -> Iterator[Bundle]:
    """The best and the worst episode of a few groups, in evenly spaced steps. The newest step comes first."""
    by_round: dict[Round, list[TaskGroup]] = {}
    for group in groups:
        if group.round.kind != "evaluation":
            by_round.setdefault(group.round, []).append(group)
    finished = [own for each, own in by_round.items() if each.kind == "step"]
    unfinished = [own for each, own in by_round.items() if each.kind != "step"]
    rounds = [*reversed(spread(finished, _STEPS_SHOWN)), *unfinished[-1:]]
    for group in take_turns(widest_first(own)[:_GROUPS_OF_A_STEP] for own in rounds):
        yield [(group, episode) for episode in group.extremes()]


def widest_first(groups: Iterable[TaskGroup]) -> list[TaskGroup]:
    """Sorts groups by the range of their rewards. The widest teaches most."""

    def interest(group: TaskGroup) -> tuple[float, float]:
        rewards = group.rewards or [0]
        return rewards[0] - rewards[-1], rewards[0]

    return sorted(groups, key=interest, reverse=True)


def _size_in_page(shown: dict[str, Any]) -> int:
    text = json.dumps(shown)
    return len(text) + 5 * sum(text.count(character) for character in "<>&'")  # The page has those as escapes.
