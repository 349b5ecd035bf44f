"""What the flows of an evaluation and of a teacher share: reaching an endpoint, and opening a folder that resumes."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from seatrial.base.environment import restore_later, temporary_changes
from seatrial.config import Config
from seatrial.driver.endpoint_backend import EndpointBackend
from seatrial.driver.open_run import OpenRun, side_run
from seatrial.flows.support.lifetime import running
from seatrial.gateway.endpoints.addresses import whole_url
from seatrial.gateway.endpoints.client import Endpoint
from seatrial.gateway.endpoints.connecting import EndpointChoice, connect
from seatrial.tasks.support.secrets import load_secrets
from seatrial.training.standalone.folders import SamplingJob

logger = logging.getLogger(__name__)


async def reach_endpoint(config: Config, choice: EndpointChoice) -> Endpoint:
    """Comes before a folder is made, so a wrong URL, key or name leaves nothing behind."""
    with temporary_changes():
        restore_later(config.run.secrets)
        await load_secrets(config.run.secrets)  # One of them may be the key.
        return await connect(replace(choice, url=whole_url(choice.url)))


@asynccontextmanager
async def sampling(job: SamplingJob, *, completion_message: str) -> AsyncIterator[OpenRun]:
    """Opens the folder in which an earlier launch of this job has worked, or else a new one."""
    config = side_run(job.config, job.kind)
    earlier = job.folder_to_resume()
    if earlier:
        config = config.in_folder(earlier)
    backend = None
    if job.endpoint:
        backend = EndpointBackend(job.endpoint)
    async with running(config, completion_message=completion_message, backend=backend) as run:
        job.record(run.store)
        if run.store.has_begun:
            logger.info("Resuming, with the %d episodes of an earlier launch.", len(run.store.episode_ids()))
        yield run
