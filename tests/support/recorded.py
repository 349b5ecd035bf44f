"""Run folders written through `RunStore`, with no flow, no model and no torch."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from seatrial.config import Config
from seatrial.reporting.metrics import eval_metrics, group_metrics, step_metrics
from seatrial.runs.advantages import episode_advantages
from seatrial.runs.episodes import Episode
from seatrial.runs.records import BatchRecord, Outcome
from seatrial.runs.store import RunStore
from seatrial.trainer.turns import Turn

BYTES = Tokenizer(
    models.BPE({word: index for index, word in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
)
BYTES.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
BYTES.decoder = decoders.ByteLevel()
BYTES.add_special_tokens(["<|im_start|>", "<|im_end|>"])


def ids(text):
    return tuple(BYTES.encode(text).ids)


def turn(prompt, sampled, finish_reason="stop"):
    return Turn(ids(prompt), ids(sampled), None, finish_reason, 0)


def chat(*texts):
    """Turns that each extend the one before, from contexts and replies in alternation."""
    return tuple(turn("".join(texts[:index]), texts[index]) for index in range(1, len(texts), 2))


def played(reward, turns=None, *, task="task", cause="sandbox", detail="", ending="finished", attempt=1, **outcome):
    """An episode's fields, less its place in the run. It is errored if it has no reward."""
    if reward is None:
        outcome = Outcome("error", cause=cause, detail=detail)
    else:
        outcome = Outcome(ending, reward, {"reward": reward}, detail=detail, **outcome)
    return {"attempt": attempt, "task": task, "outcome": outcome, "turns": chat("Q", "A") if turns is None else turns}


class Recorded(RunStore):
    def __init__(self, folder, *, model="tiny", **sections):
        sections["rollout"] = {"curriculum": False, **sections.get("rollout", {})}
        config = Config(
            model={"name": model}, data={"train": "builtin:python-errors/train"}, run={"dir": folder}, **sections
        )
        super().__init__(config)
        self.estimator = config.trainer.loss.advantage_estimator()
        (self.path / "tokenizer.json").write_text(BYTES.to_str())
        self.draws = 0

    def add_group(self, name, members):
        group = [Episode(f"{name}-m{index:02}", seed=0, seconds=1.5, **each) for index, each in enumerate(members)]
        for episode in group:
            self.record_episode(episode)
        return group

    def add_draw(self, members):
        self.draws += 1
        return self.add_group(f"d{self.draws - 1:07}", members)

    def add_step(self, *groups, **metrics):
        step, groups = self.steps_done() + 1, [self.add_draw(members) for members in groups]
        advantages = episode_advantages(groups, self.estimator)
        names = [[each.id for each in group] for group in groups]
        self.record_batch(BatchRecord(step, names, advantages, 1e-6, self.draws, 3.0))
        kinds = group_metrics(groups, advantages, {})
        times = {"seconds": 4.0, "rollout_seconds": 3.0, "update_seconds": 1.0}
        self.record_step({"step": step, **step_metrics(groups), **kinds, "optimizer_steps": 1, **times, **metrics})

    def add_eval(self, step, *groups):
        groups = [self.add_group(f"e{step:06}-t{index:05}", members) for index, members in enumerate(groups)]
        self.record_eval({"step": step, **eval_metrics(groups), "seconds": 2.0})
