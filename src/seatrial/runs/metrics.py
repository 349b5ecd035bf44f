"""What is reported of a step's or an evaluation's episodes, and what the trainer is given of them."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from seatrial.runs.records import Episode
from seatrial.trainer.advantages import group_advantages, has_signal
from seatrial.trainer.protocols import Example, count_sampled

type Group = Sequence[Episode]


def examples(groups: Sequence[Group], *, scale: bool) -> tuple[Example, ...]:
    """An episode counts once in its group's baseline, however many branches it has."""
    found: list[Example] = []
    for group in map(_trainable, groups):
        advantages = group_advantages(_rewards(group), scale=scale)
        found += [Example(episode.turns, advantage) for episode, advantage in zip(group, advantages, strict=True)]
    return tuple(found)


def step_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    episodes = [episode for group in groups for episode in group]
    rewards = [found for group in groups if (found := _rewards(_trainable(group)))]
    flat = [group[0] for group in rewards if not has_signal(group)]
    return {
        "mean_reward": _mean(_rewards(episodes)),
        **_episode_metrics(episodes),
        "groups_with_signal": len(rewards) - len(flat),
        "all_fail_groups": sum(reward <= 0 for reward in flat),
        "all_pass_groups": sum(reward > 0 for reward in flat),
    }


def staleness_metrics(groups: Sequence[Group], version: int) -> dict[str, Any]:
    """How many updates the turns' weights were behind `version`, the one that trains on them."""
    behind = [version - turn.version for group in groups for episode in _trainable(group) for turn in episode.turns]
    return {"mean_staleness": _mean(behind), "max_staleness": max(behind, default=None)}


def eval_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    """Tasks weigh alike, and the standard error is over tasks: samples of one task are not independent."""
    scores = {group[0].task: statistics.fmean(rewards) for group in groups if (rewards := _rewards(group))}
    values = list(scores.values())
    return {
        "avg_score": _mean(values),
        "standard_error": statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None,
        "tasks": len(values),
        **_episode_metrics([episode for group in groups for episode in group]),
        "scores": scores,
    }


def _episode_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    graded = [episode for episode in episodes if episode.outcome.reward is not None]
    turns = [turn for episode in graded for turn in episode.turns]
    parts: dict[str, list[float]] = defaultdict(list)
    counts = Counter(branches=0, summarizations=0, unparsed_tool_calls=0, stale_dropped=0)
    for episode in graded:
        counts.update(episode.counts)
        for name, value in episode.outcome.rewards.items():
            parts[name].append(value)
    return {
        "graded": len(graded),
        "errored": len(episodes) - len(graded),
        "masked": sum(episode.outcome.masked for episode in graded),
        "retried": sum(episode.attempt > 1 for episode in episodes),
        "mean_turns": _mean([len(episode.turns) for episode in graded]),
        "truncation_rate": _mean([turn.finish_reason == "length" for turn in turns]),
        "tokens_sampled": count_sampled(turns),
        **counts,
        "endings": dict(Counter(episode.outcome.ending for episode in episodes)),
        "errors": dict(Counter(episode.outcome.cause for episode in episodes if episode.outcome.reward is None)),
        "rewards": {name: math.fsum(values) / len(graded) for name, values in parts.items()},
    }


def _trainable(group: Group) -> list[Episode]:
    return [episode for episode in group if episode.outcome.reward is not None and not episode.outcome.masked]


def _rewards(episodes: Sequence[Episode]) -> list[float]:
    return [episode.outcome.reward for episode in episodes if episode.outcome.reward is not None]


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
