"""The `rollout` section of a config."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from seatrial.base.settings import Settings
from seatrial.cluster.addresses import scheduler_address
from seatrial.config.sections.fields import Text

_MAX_LOCAL_WORKERS = 512


def _count_or_address(value: Any) -> Any:
    if value is None:
        return 0
    if isinstance(value, str) and not value.strip().lstrip("-").isdecimal():
        return scheduler_address(value)
    if type(value) not in (int, str) or not 0 <= int(value) <= _MAX_LOCAL_WORKERS:
        raise ValueError(f"give a number of processes up to {_MAX_LOCAL_WORKERS}, or an address like tls://HOST:8786")
    return int(value)


class RolloutConfig(Settings):
    """How many rollouts a step has, their limits, and how their outcomes are treated."""

    tasks_per_step: PositiveInt = 8
    """The number of tasks in a step. Each task gives one group of rollouts."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """The number of rollouts of each task. The group's mean reward is the baseline for its advantages."""
    min_signal_groups: NonNegativeInt = 0
    """Draw more tasks until a step has this many groups whose rewards are not all equal."""
    max_tasks_per_step: PositiveInt | None = None
    """The most tasks that a step may draw to reach `rollout.min_signal_groups`, or to refill its batch under \
`rollout.curriculum`. By default it is four times `rollout.tasks_per_step`. Cortex limits a batch's size, so there a \
step refills only if you set this or `rollout.min_signal_groups`."""
    curriculum: bool = True
    """Draw the tasks whose rewards differ more often, stop a group whose first members all agree, and refill a \
batch that is left with little signal. See docs/curriculum.md."""
    curriculum_from: Path | None = None
    """The folder of an earlier run, evaluation or preview, whose rewards the curriculum starts from. By default it is \
the run in `run.continue_from`, if there is one."""
    probe_size: Annotated[int, Field(ge=2)] | None = None
    """With `rollout.curriculum`, how many members of a group run first. The others run only if these differ. By \
default it is a third of `rollout.group_size`, and at least 2."""
    prefixes: bool = False
    """When all of a task's rollouts fail alike, start its next group from the first turns of a successful episode. \
See docs/replay.md."""
    prefixes_from: Path | None = None
    """With `rollout.prefixes`, a folder of a teacher's Harbor trials, for the tasks that the run has never solved."""
    concurrency: PositiveInt = 32
    """The number of rollouts that run at the same time. Each has its own sandbox."""
    workers: Annotated[int | str, BeforeValidator(_count_or_address)] = 0
    """Where agents and their sandboxes run. 0 is the run's own process, and a number is that many processes on this \
machine. An address such as `tls://head:8786` is a scheduler that `seatrial scheduler` runs. See docs/workers.md."""
    certificates: Path | None = None
    """The folder that `seatrial certificates` made. It is required if `rollout.workers` is an address."""
    driver_port: Annotated[int, Field(ge=0, le=65535)] = 0
    """The port at which a scheduler's workers reach the run's process. 0 picks a free port."""
    max_turns: PositiveInt = 10
    """The most model calls in one rollout. The steps of a multi-step task share them."""
    max_tokens: PositiveInt = 1024
    """The most tokens that the model may generate in one turn."""
    max_context: Annotated[int, Field(ge=16)] | None = None
    """The most tokens in a prompt and its reply together. By default it is the model's own limit, up to 32768."""
    timeout_seconds: PositiveFloat | None = None
    """Seconds that the agent may take, not counting its waits for the sampler. By default it is the task's \
`timeout_sec`, or else 1800."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. It overrides the agent's own, and the loss uses it too."""
    top_p: float = 1.0
    """The nucleus sampling threshold. Only 1 is accepted, because the loss assumes that tokens are sampled from the \
whole distribution."""
    stop: tuple[Text, ...] = ()
    """Strings that end a turn, in addition to the stop strings that the agent sends."""
    on_limit: Literal["grade", "mask", "mask_max_turns"] = "grade"
    """What to do with a rollout that hits a limit or gives no answer. `grade` trains on its reward. `mask` leaves it \
out of the baseline and the loss. `mask_max_turns` is `grade`, except that a rollout which ran out of turns \
counts only in the baseline."""
    on_verifier_error: Literal["auto", "error", "zero"] = "auto"
    """What to do when the verifier times out or writes no valid reward. `error` leaves the episode out of training. \
`zero` grades it 0. `auto` grades it 0 if the verifier works without the policy's changes, and is `error` otherwise."""
    reward_function: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")] | None = None
    """Your function, as `module:function`, that adjusts the reward of each training episode. See docs/python.md."""
    reject_summarization: bool = False
    """Leave episodes in which the agent summarised its history out of the baseline and the loss."""
    attempts: PositiveInt = 2
    """The total number of attempts at a rollout that fails through no fault of the policy."""
    max_error_fraction: Annotated[float, Field(ge=0, le=1)] = 0.25
    """A step or an evaluation fails when more than this share of its rollouts end in errors."""

    @property
    def first_members(self) -> int:
        """How many members of a group start at once: the probe under the curriculum, and otherwise all."""
        if not self.curriculum:
            return self.group_size
        return min(self.group_size, self.probe_size or max(2, round(self.group_size / 3)))

    @model_validator(mode="after")
    def _scheduler_needs_certificates(self) -> Self:
        if isinstance(self.workers, str) and self.certificates is None:
            raise ValueError(
                "rollout.workers names a scheduler, so set rollout.certificates to the folder with its certificates"
            )
        return self

    @field_validator("top_p")
    @classmethod
    def _whole_distribution(cls, top_p: float) -> float:
        if top_p != 1:
            raise ValueError(
                "only 1 is accepted, because any other value would bias the gradient. Lower rollout.temperature"
            )
        return top_p
