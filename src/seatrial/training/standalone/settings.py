"""Derives the settings of an evaluation, or of a teacher, from a run's config."""

import logging
from collections.abc import Sequence

from seatrial.config import Config
from seatrial.gateway.endpoints.client import Endpoint
from seatrial.trainer.config import ModelConfig, TrainerConfig

logger = logging.getLogger(__name__)

_EVALUATION_KEYS = {"eval_max_tasks", "eval_samples", "eval_temperature"}


def with_samples(config: Config, samples: int | None, overrides: Sequence[str]) -> Config:
    """Greedy samples of a task are all alike. So several take `rollout.temperature`, unless an override says not to."""
    if samples is None:
        return config
    changes: dict[str, float] = {"eval_samples": samples}
    is_chosen = any(override.strip().startswith("trainer.eval_temperature") for override in overrides)
    if samples > 1 and config.trainer.eval_temperature == 0 and not is_chosen:
        changes["eval_temperature"] = config.rollout.temperature
    return config.model_copy(update={"trainer": config.trainer.model_copy(update=changes)})


def log_sampling(trainer: TrainerConfig, tasks: int) -> None:
    samples = trainer.eval_samples
    logger.info("Scoring %d tasks; samples of each: %d; temperature: %g.", tasks, samples, trainer.eval_temperature)
    if samples > 1 and trainer.eval_temperature == 0:
        logger.warning(
            "At temperature 0 the samples of a task are all alike, so pass@k says no more than pass@1. "
            "Set trainer.eval_temperature=1."
        )


def without_warm_start(config: Config) -> Config:
    """Nothing is trained, so the trials need not be read."""
    return config.model_copy(update={"data": config.data.model_copy(update={"warm_start": None})})


def served_by(config: Config, endpoint: Endpoint) -> Config:
    """Returns the config with the endpoint's model, and without the settings of a trainer."""
    model = ModelConfig(name=endpoint.model, chat_template_kwargs=endpoint.template_variables)
    trainer = TrainerConfig(**config.trainer.model_dump(include=_EVALUATION_KEYS))
    return config.model_copy(update={"model": model, "trainer": trainer})
