"""Says what to try when a preview finds no reward, from how its episodes ended."""

import math
from collections.abc import Sequence
from typing import Any

from seatrial.config import Config
from seatrial.runs.episodes import Episode
from seatrial.runs.folder import RunFolder
from seatrial.runs.resuming.commands import side_command

_ENOUGH_ROLLOUTS = 32
"""With fewer, a model that would learn well can show no reward by chance."""
_MORE_ROLLOUTS = ("--tasks", "8", "--samples", "8")
_EXAMPLE_ENDPOINT = "http://localhost:8000/v1"


def advice_without_reward(
    config: Config, folder: RunFolder, episodes: Sequence[Episode], context_tokens: int, model_tokens: int | None
) -> list[str]:
    """Returns lines for the user, or none if an episode was rewarded. `model_tokens` is the model's longest context."""
    graded = [episode for episode in episodes if episode.outcome.reward is not None]
    if not graded or any((episode.outcome.verifier_reward or 0) > 0 for episode in graded):
        return []
    lines = [f"None of the {len(graded)} rollouts was rewarded. Training learns nothing from such groups. What to try:"]
    if config.data.warm_start:
        lines.append("- A preview shows the model before its warm start. The run's first steps show it afterwards.")

    findings, changes = _limits_hit(config, graded, context_tokens, model_tokens or math.inf)
    if changes:
        lines.append(f"- {' '.join(findings)} Raise the limits:")
        lines.append(f"    {side_command(folder, 'preview', changes=changes)}")
    elif findings:
        lines.append(f"- {' '.join(findings)} The model has no longer context, so choose an agent that writes less.")
    wrong = sum(episode.outcome.ending == "finished" for episode in graded)
    if wrong:
        lines.append(f"- {wrong} finished with a wrong answer. See whether the tasks' own solutions are rewarded:")
        lines.append(f"    {side_command(folder, 'check', '--all')}")
    if len(graded) < _ENOUGH_ROLLOUTS:
        lines.append("- So few rollouts can miss a reward that training would find. Sample more:")
        lines.append(f"    {side_command(folder, 'preview', *_MORE_ROLLOUTS, changes=changes)}")

    invalid = sum(map(_made_no_valid_call, graded))
    need = "If there is still no reward, a stronger model can show this one how."
    if invalid:
        need = f"{invalid} made no valid call or command. A stronger model can show this one the agent's format."
    lines.append(f"- {need} Serve one, and put its URL here:")
    lines.append(f"    {side_command(folder, 'teach', '--endpoint', _EXAMPLE_ENDPOINT, changes=changes)}")
    return lines


def _limits_hit(
    config: Config, episodes: Sequence[Episode], context_tokens: int, model_tokens: float
) -> tuple[list[str], dict[str, Any]]:
    """Returns a sentence for each limit that stopped an episode, and the settings that give them more room."""
    rollout = config.rollout
    findings = []
    changes: dict[str, Any] = {}
    wanted_context = context_tokens

    cut = sum(_is_cut_at(episode, rollout.max_tokens) for episode in episodes)
    if cut:
        findings.append(f"{cut} had a turn cut off at rollout.max_tokens={rollout.max_tokens}.")
        changes["rollout.max_tokens"] = 4 * rollout.max_tokens
        longest_prompt = max(turn.prompt_length for episode in episodes for turn in episode.turns)
        wanted_context = max(wanted_context, longest_prompt + 4 * rollout.max_tokens)
    out_of_turns = sum(episode.outcome.ending == "max_turns" for episode in episodes)
    if out_of_turns:
        findings.append(f"{out_of_turns} ran out of turns at rollout.max_turns={rollout.max_turns}.")
        changes["rollout.max_turns"] = 2 * rollout.max_turns
    out_of_context = sum(_filled_context(episode, context_tokens) for episode in episodes)
    if out_of_context:
        findings.append(f"{out_of_context} filled the context of {context_tokens} tokens.")
        wanted_context = max(wanted_context, 2 * context_tokens)
    out_of_time = [episode for episode in episodes if episode.outcome.ending == "time"]
    if out_of_time:
        findings.append(f"{len(out_of_time)} ran out of time.")
        seconds = rollout.timeout_seconds or max(episode.seconds for episode in out_of_time)
        changes["rollout.timeout_seconds"] = math.ceil(2 * seconds)

    if min(wanted_context, model_tokens) > context_tokens:
        changes["rollout.max_context"] = min(wanted_context, model_tokens)
    return findings, changes


def _is_cut_at(episode: Episode, max_tokens: int) -> bool:
    return any(turn.finish_reason == "length" and turn.sampled_length >= max_tokens for turn in episode.turns)


def _filled_context(episode: Episode, context_tokens: int) -> bool:
    return episode.outcome.ending == "context" or any(turn.length >= context_tokens for turn in episode.turns)


def _made_no_valid_call(episode: Episode) -> bool:
    """A reply that was cut off is no evidence of that."""
    if any(turn.finish_reason == "length" for turn in episode.turns):
        return False
    return episode.outcome.ending == "no_answer" or bool(episode.counts.get("unparsed_tool_calls"))
