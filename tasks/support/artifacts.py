"""Artifacts for the Prefect UI. They are a view of the run, so failing to write one never fails a stage."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.runtime import flow_run

from seatrial.base.errors import first_line
from seatrial.tasks.support import markdown
from seatrial.tasks.support.context import current_run_if_any

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 20
_DESCRIPTIONS = {
    "preflight": "The model, sandbox and agent",
    "first-task": "The check of the first task",
    "tasks": "The verdicts on all tasks",
    "live-check": "The check of the trainer",
    "outlook": "The run's cost, and its noise",
    "preview": "A few real rollouts",
    "janitor": "What dead runs had left",
}


@dataclass(frozen=True)
class Artifact:
    """One entry of a flow run's Artifacts tab."""

    name: str
    type: Literal["markdown", "table", "progress"]
    data: str | float
    description: str | None
    """A line of Markdown. The tab shows its first 32 characters, and nothing else before a click."""

    @property
    def key(self) -> str:
        return f"seatrial-{self.name}"


@asynccontextmanager
async def optional_update(what: str) -> AsyncIterator[None]:
    """For calls that only change what the UI shows. If they fail or hang, the run goes on with a warning."""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            yield
    except Exception as error:
        logger.warning("Prefect did not take %s: %s", what, first_line(error))


async def write_artifact(name: str, lines: Sequence[str]) -> None:
    """Shows lines of plain text on the current flow run's page."""
    run = current_run_if_any()
    async with optional_update(f"the {name} artifact"):
        page = markdown.from_log_lines(lines, run.store.path if run else None)
        await put_artifacts(str(flow_run.id), [Artifact(name, "markdown", page, _DESCRIPTIONS.get(name))])


async def put_artifacts(flow_run_id: str, artifacts: Sequence[Artifact]) -> None:
    """Creates the artifacts, or updates those that the flow run has. So steps and retries do not pile them up."""
    keys = [artifact.key for artifact in artifacts]
    ours = ArtifactFilter.model_validate({"flow_run_id": {"any_": [flow_run_id]}, "key": {"any_": keys}})
    async with get_client() as client:
        stored = {(each.key, each.type): each for each in await client.read_artifacts(artifact_filter=ours)}
        for new in artifacts:
            old = stored.get((new.key, new.type))
            if old is None:
                await client.create_artifact(
                    ArtifactCreate(
                        key=new.key,
                        type=new.type,
                        data=new.data,
                        description=new.description,
                        flow_run_id=UUID(flow_run_id),
                    )
                )
            elif (old.data, old.description) != (new.data, new.description):
                await client.update_artifact(old.id, ArtifactUpdate(data=new.data, description=new.description))
