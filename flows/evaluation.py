"""Scores a model, a checkpoint or an endpoint, with no training."""

import logging
from typing import Any, Literal

from seatrial.config import load_config
from seatrial.config.loading import UNNAMED_MODEL
from seatrial.flows.support.defining import deployment, run_flow
from seatrial.flows.support.lifetime import with_components
from seatrial.flows.support.sampling import reach_endpoint, sampling
from seatrial.gateway.endpoints.connecting import EndpointChoice
from seatrial.gateway.endpoints.options import check_options
from seatrial.runs.schedules.folders import folder_of
from seatrial.tasks.checks import check_setup, try_first_task
from seatrial.tasks.prepare import provision
from seatrial.tasks.sampling import export_for_scoring
from seatrial.tasks.step import evaluate
from seatrial.training.finding_checkpoints import check_settings_fit, find_checkpoint
from seatrial.training.standalone.folders import SamplingJob
from seatrial.training.standalone.results import describe_result, evaluation_result
from seatrial.training.standalone.settings import log_sampling, served_by, with_samples, without_warm_start

logger = logging.getLogger(__name__)


@run_flow("seatrial-eval")
async def score(
    config: str | None,
    overrides: list[str] | None = None,
    checkpoint: str | None = None,
    from_env: bool = False,
    samples: int | None = None,
    split: Literal["held-out", "train", "all"] = "held-out",
    endpoint: str | None = None,
    model: str | None = None,
    key_variable: str | None = None,
    extra_body: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Scores `model.name`, or else `checkpoint`: a folder, a step of the config's run, `latest` or `best`.

    With `endpoint`, it scores the model of that server. Prefect stores the URL, so its key belongs in a variable.
    """
    check_options(endpoint, checkpoint=checkpoint, endpoint_options=[model, key_variable, extra_body], counts=[samples])
    settings = load_config(config, overrides or (), from_env=from_env, only_scores=True, is_served=bool(endpoint))
    settings = with_samples(without_warm_start(settings), samples, overrides or ())
    job = SamplingJob("eval", settings, split)
    trained_run = None
    step = 0
    if checkpoint:
        settings = settings.in_folder(folder_of(settings, deployment.name))
        checkpoint_dir, step = find_checkpoint(settings.run_dir, checkpoint)
        trained_run = checkpoint_dir.parents[1]
        check_settings_fit(settings, trained_run)
        job = SamplingJob("eval", settings, split, checkpoint=checkpoint_dir)
    if endpoint is not None:
        if model is None and settings.model.name != UNNAMED_MODEL:
            model = settings.model.name
        choice = EndpointChoice(endpoint, model, key_variable, extra_body, settings.model.chat_template_kwargs)
        served = await reach_endpoint(settings, choice)
        job = SamplingJob("eval", served_by(settings, served), split, endpoint=served)

    async with sampling(job, completion_message="Evaluation done!") as run:
        findings = await check_setup(trains=False)
        tasks = await export_for_scoring(split, trained_run)
        log_sampling(run.config.trainer, len(tasks.eval))
        async with with_components(run, findings.tokenizer, tasks, job.checkpoint):
            await try_first_task(held_out=True)
            await provision()
            await evaluate(step, version=0)
        result = evaluation_result(run.store, job.describe())
        logger.info("%s", "\n".join(describe_result(result)))
    return result
