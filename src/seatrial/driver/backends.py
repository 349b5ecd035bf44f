"""Builds the backend that `trainer.backend` and `trainer.sampler` name."""

from importlib.util import find_spec

from seatrial.base.errors import SetupError, missing_extra_message
from seatrial.config import Config
from seatrial.config.resuming import has_begun
from seatrial.runs.folder import RunFolder
from seatrial.runs.schedules.series import Series
from seatrial.trainer.backends.local.backend import TorchBackend
from seatrial.trainer.backends.local.messages import TorchSpec
from seatrial.trainer.backends.machine import visible_gpus
from seatrial.trainer.backends.vllm.backend import VllmBackend
from seatrial.trainer.backends.vllm.plan import VllmSpec
from seatrial.trainer.config import TrainerConfig
from seatrial.trainer.protocols import Backend

_SCHEDULED_WAIT_SECONDS = 6 * 3600


def make_backend(config: Config, folder: RunFolder) -> Backend:
    """Returns a backend that has started no process and no job yet."""
    if config.trainer.backend == "cortex":
        return _cortex_backend(config, folder)
    worker = TorchSpec(config.model, config.trainer, config.run.seed, resumes=has_begun(folder.path))
    if not uses_vllm(config.trainer):
        return TorchBackend(worker, folder.trainer_log)
    weights_dir = folder.path / "sampler-weights"
    if config.trainer.vllm.weights_dir:
        weights_dir = config.trainer.vllm.weights_dir.expanduser() / f"seatrial-{folder.id}"
    spec = VllmSpec(worker, config.rollout.temperature, folder.path, weights_dir.absolute())
    return VllmBackend(spec, folder.trainer_log)


def uses_vllm(trainer: TrainerConfig) -> bool:
    """With `trainer.sampler=auto`, vLLM samples if the config sets it up or the run is on a GPU."""
    if trainer.sampler != "auto":
        return trainer.sampler == "vllm"
    if trainer.vllm.urls or trainer.vllm.program or trainer.vllm.gpus or trainer.device.startswith("cuda"):
        return True
    return trainer.device == "auto" and bool(visible_gpus())


def gpu_wait_seconds(config: Config, folder: RunFolder) -> float:
    """How long the run waits for GPUs that others are using. By default only a scheduled run waits."""
    if config.run.wait_for_gpus_minutes is not None:
        return 60 * config.run.wait_for_gpus_minutes
    if Series.of(folder.path):
        return _SCHEDULED_WAIT_SECONDS
    return 0


def _cortex_backend(config: Config, folder: RunFolder) -> Backend:
    if find_spec("cortex_training") is None:
        raise SetupError(missing_extra_message("trainer.backend: cortex", "snowflake"))
    # Imported here, because Cortex's client imports torch, which the driver otherwise does without.
    from seatrial.trainer.backends.cortex.backend import CortexBackend
    from seatrial.trainer.backends.cortex.plan import CortexSpec

    rollout = config.rollout
    most_episodes = rollout.group_size * max(rollout.tasks_per_step, config.most_tasks_per_step)
    may_queue = gpu_wait_seconds(config, folder) > 0
    spec = CortexSpec(config.model, config.trainer, config.run.seed, rollout.temperature, most_episodes, may_queue)
    return CortexBackend(spec, folder.id, folder.leases, folder.checkpoint_path(0).parent)
