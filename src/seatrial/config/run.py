"""The `run` section: the run's folder, seed and time limits, and what the run keeps."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from seatrial.base.settings import Settings

VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
BlockName = Annotated[str, Field(pattern=r"^[a-z0-9-]{1,100}$")]


class RunConfig(Settings):
    """Where a run is stored, how long it may take, and what it keeps."""

    dir: Path | None = None
    """The run folder. By default it is the folder in `./runs` that has the same settings, so repeating a command \
resumes its run."""
    seed: NonNegativeInt = 0
    """The seed for the order of tasks, for sampling, and for a LoRA's initial weights."""
    continue_from: Annotated[Literal["last"] | Path | None, Field(union_mode="left_to_right")] = None
    """An earlier run's folder. The new run starts from that run's weights, optimizer state and position in the \
data. On a schedule, `last` means the schedule's previous run."""
    max_hours: PositiveFloat | None = None
    """Stop this many hours after the command started. The run can be resumed."""
    wait_for_gpus_minutes: NonNegativeFloat | None = None
    """Minutes to wait for GPUs that other jobs are using. By default a scheduled run waits 360, and any other run \
does not wait."""
    wait_for_workers_minutes: NonNegativeFloat = 30
    """Minutes to wait while the scheduler in `rollout.workers` has no worker. The run then fails, and can be \
resumed."""
    keep_trials: NonNegativeInt | None = None
    """Keep the trial folders of only this many of the newest steps. Episodes, and the trials of rollouts that \
errored, are always kept."""
    keep_scheduled: PositiveInt | None = None
    """Keep the checkpoints, trials and model of only this many of a schedule's newest runs, and of its best run."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Trackers that also receive the metrics: `tensorboard`, `wandb` or both. Each needs the package extra of the \
same name."""
    secrets: dict[VariableName, BlockName] = Field(default_factory=dict)
    """Environment variables to fill from Prefect's Secret blocks, such as `{HF_TOKEN: name-of-block}`."""
