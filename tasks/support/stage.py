"""The Prefect options that every stage shares."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State

from seatrial.base.errors import TransientError
from seatrial.tasks.support.context import current_run_if_any

logger = logging.getLogger(__name__)

BACKOFF_SECONDS = [1.0, 4.0, 16.0]
_TRANSIENT = (TransientError, ConnectionError, TimeoutError)


async def is_transient(_task: Any, _run: Any, state: State[Any]) -> bool:
    error = await state.aresult(raise_on_failure=False)
    return isinstance(error, _TRANSIENT)


@contextmanager
def _recording(name: str) -> Iterator[None]:
    """Records the stage's name, its time and any transient fault in the run folder. The janitor has no folder."""
    run = current_run_if_any()
    if run is None:
        yield
        return
    run.store.record_stage(name)
    try:
        with run.clock.during(name):
            yield
    except _TRANSIENT as error:
        run.clock.note_stage_fault(name, error)
        raise


def stage[F: Callable[..., Any]](
    name: str, *, retries: int = len(BACKOFF_SECONDS), run_name: str | None = None
) -> Callable[[F], F]:
    """Defines a Prefect task that records its name in the run folder, and is retried after a transient fault.

    The run folder alone decides what is skipped, so Prefect neither caches nor stores a result.
    `run_name` is the name that the UI shows, in which `{argument}` stands for an argument's value.
    """
    decorator: Any = task(
        name=name,
        task_run_name=run_name,
        retries=retries,
        retry_delay_seconds=BACKOFF_SECONDS[:retries],
        retry_jitter_factor=0.2,
        retry_condition_fn=is_transient,
        cache_policy=NO_CACHE,
        persist_result=False,
    )

    def decorate(body: F) -> F:
        @functools.wraps(body)
        async def recorded(*args: Any, **kwargs: Any) -> Any:
            try:
                with _recording(name):
                    return await body(*args, **kwargs)
            except TransientError as error:
                logger.warning("The %s stage met a fault that may pass: %s", name, error)
                raise

        return cast(F, decorator(recorded))

    return decorate
