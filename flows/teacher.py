"""Collects a served model's rewarded episodes, for a warm start."""

import logging
from typing import Any

from seatrial.config import load_config
from seatrial.flows.support.defining import run_flow
from seatrial.flows.support.lifetime import with_components
from seatrial.flows.support.sampling import reach_endpoint, sampling
from seatrial.gateway.endpoints.connecting import EndpointChoice
from seatrial.gateway.endpoints.options import check_options
from seatrial.tasks.checks import check_setup, try_first_task
from seatrial.tasks.prepare import provision
from seatrial.tasks.sampling import ask_teacher, export_for_teacher
from seatrial.training.standalone.folders import SamplingJob
from seatrial.training.standalone.settings import served_by, without_warm_start
from seatrial.training.standalone.teaching import describe_teaching, training_command

logger = logging.getLogger(__name__)


@run_flow("seatrial-teach")
async def teach(
    config: str | None,
    endpoint: str,
    overrides: list[str] | None = None,
    model: str | None = None,
    tasks: int = 256,
    tries: int = 4,
    key_variable: str | None = None,
    extra_body: dict[str, Any] | None = None,
    from_env: bool = False,
) -> dict[str, Any]:
    """The config is the student's. `endpoint` serves the teacher, under the name `model` if it serves several."""
    check_options(endpoint, counts=[tasks, tries])
    student = load_config(config, overrides or (), from_env=from_env)
    teacher = await reach_endpoint(student, EndpointChoice(endpoint, model, key_variable, extra_body))
    job = SamplingJob("teach", served_by(without_warm_start(student), teacher), "train", endpoint=teacher)

    async with sampling(job, completion_message="Teaching done!") as run:
        findings = await check_setup(trains=False)
        split = await export_for_teacher()
        async with with_components(run, findings.tokenizer, split):
            await try_first_task()
            await provision()
            result = await ask_teacher(tasks, tries)
        arguments = filter(None, [config, *(overrides or ()), "--from-env" if from_env else None])
        result["command"] = training_command(student, list(arguments), result["warm_start"])
        logger.info("%s", "\n".join(describe_teaching(result)))
    return result
