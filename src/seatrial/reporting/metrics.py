"""Computes the metrics of a step or an evaluation from its episodes.

To add a metric, add a key in `_episode_metrics`. The run folder, the DataFrames and the trackers then have it.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from seatrial.runs.episodes import Episode
from seatrial.runs.records import Outcome, TaskRef
from seatrial.trainer.turns import count_sampled

type EpisodeGroup = Sequence[Episode]

_KINDS_OF_GROUP = ("groups_with_signal", "all_fail_groups", "all_partial_groups", "all_pass_groups")
_ROUNDING = 1e-6


def step_metrics(groups: Sequence[EpisodeGroup]) -> dict[str, Any]:
    """The metrics of a step that depend on its episodes alone. Rewards after a prefix have a mean of their own."""
    episodes = [episode for group in groups for episode in group]
    metrics = {"mean_reward": _mean(_rewards(_unaided(episodes))), **_episode_metrics(episodes)}
    prefixed = [group for group in groups if _has_prefix(group)]
    if prefixed:
        metrics["prefixed_groups"] = len(prefixed)
        metrics["prefixed_mean_reward"] = _mean(_rewards([episode for group in prefixed for episode in group]))
    return metrics


def group_metrics(
    groups: Sequence[EpisodeGroup], advantages: Mapping[str, float], full_rewards: Mapping[str, float]
) -> dict[str, int]:
    """Counts the groups that teach, and those that do not because all failed, all passed, or all scored in between.

    `full_rewards` has the reward that passes each task. For a task that it lacks, that is 1.
    """
    kinds = Counter(_kind_of_group(group, advantages, full_rewards) for group in groups)
    return {kind: kinds[kind] for kind in _KINDS_OF_GROUP}


def probe_metrics(groups: Sequence[EpisodeGroup], group_size: int) -> dict[str, int]:
    """Counts the groups that the curriculum stopped after their first members, and the tokens that those sampled."""
    stopped = [group for group in groups if len(group) < group_size]
    turns = [turn for group in stopped for episode in group for turn in episode.turns]
    return {"stopped_groups": len(stopped), "tokens_in_stopped_groups": count_sampled(turns)}


def groups_by_source(groups: Sequence[EpisodeGroup], tasks: Sequence[TaskRef]) -> dict[str, list[EpisodeGroup]]:
    """Sorts the groups of a mixture by the name of their task's source."""
    source_of = {task.name: task.source or "" for task in tasks}
    by_source = defaultdict(list)
    for group in groups:
        by_source[source_of[group[0].task]].append(group)
    return dict(sorted(by_source.items()))


def has_signal(group: EpisodeGroup, advantages: Mapping[str, float]) -> bool:
    """Whether any of the group's episodes has an advantage other than 0."""
    return any(advantages.get(episode.id) for episode in group)


def _kind_of_group(
    group: EpisodeGroup, advantages: Mapping[str, float], full_rewards: Mapping[str, float]
) -> str | None:
    """Returns None for a group with no episode in its baseline, or for one that failed or passed after a prefix."""
    if has_signal(group, advantages):
        return "groups_with_signal"
    rewards = [episode.outcome.verifier_reward or 0.0 for episode in group if episode.outcome.in_baseline]
    if not rewards or _has_prefix(group):
        return None
    if max(rewards) <= 0:
        return "all_fail_groups"
    if min(rewards) >= full_rewards.get(group[0].task, 1.0) - _ROUNDING:
        return "all_pass_groups"
    return "all_partial_groups"


def staleness_metrics(groups: Sequence[EpisodeGroup], version: int) -> dict[str, Any]:
    """How many updates older the weights that sampled each turn were than `version`, which trains on it."""
    turns = [turn for group in groups for episode in _trainable(group) for turn in episode.turns]
    behind = [version - turn.version for turn in turns if turn.trained]
    return {"mean_staleness": _mean(behind), "max_staleness": max(behind, default=None)}


def eval_metrics(groups: Sequence[EpisodeGroup]) -> dict[str, Any]:
    """Each task counts equally. The standard error is over tasks, because samples of one task are not independent."""
    scores = {}
    for group in groups:
        rewards = _rewards(group)
        if rewards:
            scores[group[0].task] = statistics.fmean(rewards)
    standard_error = None
    if len(scores) > 1:
        standard_error = statistics.stdev(scores.values()) / math.sqrt(len(scores))
    return {
        "avg_score": _mean(list(scores.values())),
        "standard_error": standard_error,
        "tasks": len(scores),
        **_episode_metrics([episode for group in groups for episode in group]),
        "scores": scores,
    }


def task_results(
    groups: Sequence[EpisodeGroup], tasks: Sequence[TaskRef], full_rewards: Mapping[str, float]
) -> list[dict[str, Any]]:
    """The rewards of each task's samples, and how many of them passed. An errored sample has a cause instead."""
    results = []
    for task, group in zip(tasks, groups, strict=True):
        pass_reward = full_rewards[task.name]
        result = {
            "name": task.name,
            "source": task.source,
            "rewards": _rewards(group),
            "passes": sum(has_passed(episode.outcome, pass_reward) for episode in group),
            "pass_reward": pass_reward,
            "errors": [episode.outcome.cause for episode in group if episode.outcome.reward is None],
        }
        results.append(result)
    return results


def has_passed(outcome: Outcome, full_reward: float) -> bool:
    """Whether the verifier gave the task's full reward. Partial credit is no pass, and neither is a reward of 0."""
    reward = outcome.verifier_reward or 0.0
    return reward > 0 and reward >= full_reward - _ROUNDING


def pass_at_k(samples: int, passes: int, k: int) -> float:
    """The chance that a random `k` of a task's samples hold a pass. It estimates pass@k without bias."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def pass_metrics(results: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, float]]:
    """The mean pass@k of `task_results` for each k, and over how many tasks.

    A task with fewer than k graded samples has no unbiased estimate, and is left out for that k.
    """
    estimates = defaultdict(list)
    for result in results:
        samples = len(result["rewards"])
        for k in range(1, samples + 1):
            estimates[str(k)].append(pass_at_k(samples, result["passes"], k))
    return {
        "pass_at_k": {k: statistics.fmean(values) for k, values in estimates.items()},
        "pass_at_k_tasks": {k: len(values) for k, values in estimates.items()},
    }


def _episode_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    graded = [episode for episode in episodes if episode.outcome.reward is not None]
    turns = [turn for episode in graded for turn in episode.turns if turn.was_sampled]
    parts: dict[str, list[float]] = defaultdict(list)
    counts = Counter(branches=0, summarizations=0, unparsed_tool_calls=0, stale_dropped=0)
    for episode in graded:
        counts.update(episode.counts)
    unaided = _unaided(graded)
    for episode in unaided:
        for name, value in episode.outcome.rewards.items():
            parts[name].append(value)
    return {
        "graded": len(graded),
        "errored": len(episodes) - len(graded),
        "masked": sum(episode.outcome.masked for episode in graded),
        "broke_verifier": sum(episode.outcome.broke_verifier for episode in graded),
        "flagged": [episode.id for episode in graded if episode.outcome.is_flagged],
        "retried": sum(episode.attempt > 1 for episode in episodes),
        "retries": dict(Counter(cause for episode in episodes for cause in episode.retried_for)),
        "mean_turns": _mean([len(episode.turns) for episode in graded]),
        "truncation_rate": _mean([turn.finish_reason == "length" for turn in turns]),
        "tokens_sampled": count_sampled(turns),
        **counts,
        "endings": dict(Counter(episode.outcome.ending for episode in episodes)),
        "errors": dict(Counter(episode.outcome.cause for episode in episodes if episode.outcome.reward is None)),
        "rewards": {name: math.fsum(values) / len(unaided) for name, values in parts.items()},
    }


def _has_prefix(group: EpisodeGroup) -> bool:
    return any(episode.outcome.prefix_turns for episode in group)


def _unaided(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if not episode.outcome.prefix_turns]


def _trainable(group: EpisodeGroup) -> list[Episode]:
    return [episode for episode in group if episode.outcome.reward is not None and not episode.outcome.masked]


def _rewards(episodes: Sequence[Episode]) -> list[float]:
    return [episode.outcome.reward for episode in episodes if episode.outcome.reward is not None]


def _mean(values: Sequence[float]) -> float | None:
    if not values:
        return None
    return statistics.fmean(values)
