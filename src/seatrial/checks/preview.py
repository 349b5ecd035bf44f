"""`seatrial preview`: shows a few real rollouts in full, and estimates what a whole run of them would take."""

import logging
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from seatrial.base.paths import display_path
from seatrial.checks.no_reward import advice_without_reward
from seatrial.config import Config
from seatrial.data.split import drawn_task
from seatrial.gateway.chat import Chat
from seatrial.reporting.metrics import has_signal, step_metrics
from seatrial.rollout.attempts import Rollout
from seatrial.rollout.pool import RolloutPool, seed_for
from seatrial.rollout.trajectories.reading import load_json
from seatrial.runs.advantages import episode_advantages
from seatrial.runs.episodes import Episode
from seatrial.runs.folder import RunFolder
from seatrial.runs.records import TaskRef
from seatrial.trainer.packing.branches import TurnTree
from seatrial.trainer.turns import count_sampled

logger = logging.getLogger(__name__)

_REPLY_CHARS = 1000


async def preview(config: Config, pool: RolloutPool, tasks: Sequence[TaskRef], count: int, samples: int) -> list[str]:
    """Rolls out the run's first `count` draws, `samples` times each, and logs them. Returns the summary."""
    wanted = [_rollouts_of(config, tasks, draw, samples) for draw in range(min(count, len(tasks)))]
    groups = await pool.collect(wanted, "preview")
    episodes = [episode for group in groups for episode in group]
    chat = pool.model.chat
    first = next((episode for episode in episodes if episode.turns), None)
    if first:
        prompt = first.turns[0].prompt
        logger.info("The first prompt, as rendered (%d tokens):\n%s", len(prompt), _quoted(chat.decode(prompt)))
    for episode in episodes:
        logger.info("%s", "\n".join(_describe_episode(episode, chat, pool.trials_dir / episode.id)))
    lines = _estimate(config, groups, pool.model.context_tokens)
    lines.append(f"The trials are in {display_path(pool.trials_dir)}")
    folder = RunFolder(pool.trials_dir.parent)
    lines += advice_without_reward(config, folder, episodes, pool.model.context_tokens, chat.vocabulary.max_positions)
    for line in lines:
        logger.info("%s", line)
    return lines


def _rollouts_of(config: Config, tasks: Sequence[TaskRef], draw: int, samples: int) -> list[Rollout]:
    task = drawn_task(tasks, config.run.seed, draw)
    rollouts = []
    for member in range(samples):
        seed = seed_for(config.run.seed, draw, member)
        rollouts.append(Rollout(f"p{draw:03}-m{member:02}", task, config.rollout.temperature, seed))
    return rollouts


def _describe_episode(episode: Episode, chat: Chat, trial: Path) -> Iterator[str]:
    outcome = episode.outcome
    if outcome.reward is None:
        result = f"errored, {outcome.cause}: {outcome.detail}"
    else:
        result = f"reward {outcome.reward:g}"
    yield f"{episode.task}, {episode.id}: {result} ({outcome.ending}, {len(episode.turns)} turns)"
    for number, turn in enumerate(episode.turns, 1):
        sampled = turn.sampled
        yield f"  turn {number}: {turn.prompt_length} tokens in, {len(sampled)} out ({turn.finish_reason})"
        yield _quoted(chat.decode(sampled)[:_REPLY_CHARS])
    trajectory = trial / "agent" / "trajectory.json"
    if trajectory.exists():
        for step in load_json(trajectory)["steps"]:
            for call in step.get("tool_calls") or ():
                yield f"  parsed call: {call['function_name']} {call['arguments']}"[:_REPLY_CHARS]


def _estimate(config: Config, groups: Sequence[Sequence[Episode]], context_tokens: int) -> list[str]:
    """Scales these episodes' lengths up to the whole run. Empty if no episode was graded."""
    episodes = [episode for group in groups for episode in group if episode.turns]
    metrics = step_metrics(groups)
    if not episodes or metrics["mean_reward"] is None:
        return []
    advantages = episode_advantages(groups, config.trainer.loss.advantage_estimator())
    groups_with_signal = sum(has_signal(group, advantages) for group in groups)

    steps = config.trainer.max_training_steps
    run_groups = steps * config.rollout.tasks_per_step
    run_rollouts = run_groups * config.rollout.group_size
    sampled = statistics.fmean(count_sampled(episode.turns) for episode in episodes)
    first_prompt = statistics.fmean(episode.turns[0].prompt_length for episode in episodes)
    distinct = statistics.fmean(TurnTree(episode.turns).distinct_tokens for episode in episodes)
    run_distinct = run_rollouts * (distinct - first_prompt) + run_groups * first_prompt  # A group shares that prompt.
    longest = max(turn.length for episode in episodes for turn in episode.turns)
    return [
        f"Mean reward {metrics['mean_reward']:.3f}; the rewards differ in {groups_with_signal} of "
        f"{len(groups)} groups; {metrics['unparsed_tool_calls']} tool calls did not parse.",
        f"The longest context was {longest:,} of {context_tokens:,} tokens.",
        f"At these lengths, {steps} steps make {run_rollouts:,} rollouts, which sample about "
        f"{run_rollouts * sampled:,.0f} tokens and hold about {run_distinct:,.0f} distinct ones to train on.",
    ]


def _quoted(text: str) -> str:
    return "\n".join(f"    | {line}" for line in text.split("\n"))
