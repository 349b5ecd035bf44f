"""Runs a recorded episode again, in a folder of its own inside the run's, and reports the result."""

import asyncio
import signal
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from seatrial.base.paths import display_path
from seatrial.base.resuming import resumed_by
from seatrial.checks.replay.differences import TurnDifference, find_differences, find_text_differences
from seatrial.checks.replay.endpoints import RecordedEndpoint
from seatrial.checks.replay.finding import RecordedEpisode
from seatrial.config import Config
from seatrial.driver.open_run import opened, side_run
from seatrial.driver.stopping import Stopper
from seatrial.gateway.chat import Chat
from seatrial.gateway.endpoints.model import EndpointModel
from seatrial.gateway.endpoints.session import new_session
from seatrial.gateway.replay import GivenTurns
from seatrial.gateway.replies import ReplyParser
from seatrial.gateway.server import without_keys
from seatrial.gateway.session import ServedModel
from seatrial.rollout.attempts import AttemptRunner
from seatrial.rollout.outcomes import classify
from seatrial.rollout.recovery import at_run_date
from seatrial.runs.folder import RunFolder
from seatrial.runs.records import Outcome
from seatrial.trainer.protocols import Backend, SampleRequest
from seatrial.trainer.turns import TextTurn, Turn

_SHOWN_TURNS = 10
_SHOWN_LINES = 20
_SHOWN_CHARS = 200


@dataclass(frozen=True)
class ReplayResult:
    """How the replay of an episode went."""

    recorded: RecordedEpisode
    outcome: Outcome
    turns_served: int
    differences: list[TurnDifference]
    trial: Path

    @property
    def has_same_reward(self) -> bool:
        """It compares the verifier's rewards, from before `rollout.reward_function` and a source's `max_reward`."""
        return self.outcome.reward == self.recorded.episode.outcome.verifier_reward

    def to_json(self) -> dict[str, Any]:
        episode = self.recorded.episode
        return {
            "episode": episode.id,
            "run": str(self.recorded.folder.path),
            "task": episode.task,
            "task_has_changed": self.recorded.task_has_changed,
            "turns": len(episode.turns),
            "turns_served": self.turns_served,
            "reward": self.outcome.reward,
            "recorded_reward": episode.outcome.verifier_reward,
            "same_reward": self.has_same_reward,
            "outcome": asdict(self.outcome),
            "recorded_outcome": asdict(episode.outcome),
            "differences": [asdict(difference) for difference in self.differences],
            "trial": str(self.trial),
        }

    def lines(self) -> Iterator[str]:
        """Yields the result as text for a terminal. It holds the model's words and the commands' output."""
        episode = self.recorded.episode
        yield f"Replayed {episode.id} of {display_path(self.recorded.folder.path)}, on the task {episode.task}."
        if self.recorded.task_has_changed:
            yield "The task's files are not those that the episode ran on."
        yield f"The agent took {self.turns_served} of the {len(episode.turns)} recorded replies."
        if self.outcome.ending == "max_turns" and episode.outcome.ending != "max_turns":
            yield "It then asked for another, and was stopped."
        for difference in self.differences[:_SHOWN_TURNS]:
            yield from ["", *_describe(difference), ""]
        if len(self.differences) > _SHOWN_TURNS:
            yield f"The output differs before {len(self.differences) - _SHOWN_TURNS} more turns. --json has them all."
        if not self.differences and self.turns_served:
            yield "No output differs."
        yield f"Recorded: {_grade(episode.outcome)}"
        yield f"Replayed: {_grade(self.outcome)}"
        yield "The reward is the same." if self.has_same_reward else "The reward differs."
        yield f"The trial is in {display_path(self.trial)}"


async def replay_episode(recorded: RecordedEpisode) -> ReplayResult:
    """Serves the episode's replies in order to its agent in a fresh sandbox, and runs the verifier."""
    config = side_run(recorded.config, "replay")
    episode = recorded.episode
    given = GivenTurns(episode.turns)
    endpoints_turns = _text_turns(episode.turns)
    with resumed_by("The same command replays the episode from its start."):
        async with opened(config, "Replay done.", listen_for_stops=_stopping_on_signals) as run:
            model = await _model_without_weights(config, recorded.folder, run.backend)
            if endpoints_turns:
                model = EndpointModel(**vars(model), endpoint=RecordedEndpoint(endpoints_turns))
            runner = await AttemptRunner.start(config, run.store, model)
            run.resources.add(runner.stop)
            session = new_session(model, config.rollout, temperature=1.0, seed=episode.seed, given=given)
            session.max_turns = len(episode.turns)
            facts = await runner.run_agent(session, recorded.task, episode.id)
    # A verifier that fails is judged as it was in the run, which has tried it without the policy.
    facts = replace(facts, verifier_works=episode.outcome.broke_verifier)
    outcome = classify(facts, config.rollout, config.data.reward_key)
    outcome = replace(outcome, detail=without_keys(outcome.detail))
    if endpoints_turns:
        differences = find_text_differences(endpoints_turns, _text_turns(session.turns))
    else:
        differences = find_differences(episode.turns, session.turns, given.served, model.chat.decode)
    return ReplayResult(recorded, outcome, len(session.turns), differences, run.store.trials / episode.id)


def _text_turns(turns: Sequence[Turn]) -> list[TextTurn]:
    return [turn for turn in turns if isinstance(turn, TextTurn)]


class _NoSampler:
    async def sample(self, request: SampleRequest) -> Turn:
        raise RuntimeError("A replay has no model.")


async def _model_without_weights(config: Config, folder: RunFolder, backend: Backend) -> ServedModel:
    """An older run folder has no chat template. The backend then reads it from the model's files."""
    tokenizer = folder.tokenizer_spec()
    if tokenizer is None:
        tokenizer = await backend.tokenizer()
        await backend.close()
    chat = Chat(config.model, at_run_date(tokenizer, folder))
    return ServedModel(chat, ReplyParser(chat), _NoSampler(), chat.context_tokens(config.rollout.max_context))


@asynccontextmanager
async def _stopping_on_signals(stopper: Stopper) -> AsyncIterator[None]:
    """Ctrl-C needs no handler, because asyncio turns it into a cancellation."""
    loop = asyncio.get_running_loop()
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    for number in numbers:
        loop.add_signal_handler(number, stopper.stop, number.name)
    try:
        yield
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)


def _describe(difference: TurnDifference) -> Iterator[str]:
    if difference.after is None:
        yield f"The prompt of turn {difference.turn} differs (- recorded, + replayed):"
    else:
        reply = _shortened(" ".join(difference.after.split()))
        yield f"Before turn {difference.turn}, the output differs (- recorded, + replayed). It answers: {reply}"
    for line in difference.diff[:_SHOWN_LINES]:
        yield f"    {_shortened(line)}"
    if len(difference.diff) > _SHOWN_LINES:
        yield f"    ... and {len(difference.diff) - _SHOWN_LINES} more lines"


def _shortened(line: str) -> str:
    if len(line) <= _SHOWN_CHARS:
        return line
    return f"{line[: _SHOWN_CHARS // 2]} ... {line[-_SHOWN_CHARS // 2 :]}"


def _grade(outcome: Outcome) -> str:
    detail = _shortened(" ".join(outcome.detail.split()))
    if outcome.verifier_reward is None:
        return f"no reward, for an error ({outcome.cause}). {detail}".rstrip()
    return f"reward {outcome.verifier_reward:g} ({outcome.ending}). {detail}".rstrip()
