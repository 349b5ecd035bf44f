"""The decorators that define our flows. Import this module before anything else that imports Prefect.

In a terminal, Prefect reports its first import and the first flow that is defined. Here it does neither, so a user can
import our flows without that.
"""

import functools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from seatrial.base.environment import set_defaults, temporary_changes

__all__ = ["deployment", "flow", "flow_run", "run_flow", "step_flow"]


@contextmanager
def _without_analytics() -> Iterator[None]:
    """Sets only this switch. Prefect would keep its own switches as settings, for the user's flows too."""
    with temporary_changes():
        set_defaults({"DO_NOT_TRACK": "1"})
        yield


with _without_analytics():
    from prefect import Flow
    from prefect.runtime import deployment, flow_run

    from seatrial.flows.support.cancellation import cancellable
    from seatrial.flows.support.hooks import release_leases
    from seatrial.flows.support.ui.labels import label_step, name_from_parameters


def flow[**P, R](name: str, **options: Any) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Defines a flow. Prefect stores no result, because a retried flow would reuse its subflows' by position."""

    def define(body: Callable[P, R]) -> Flow[P, R]:
        with _without_analytics():
            return Flow(body, name=name, persist_result=False, **options)

    return define


def run_flow[**P, R](name: str) -> Callable[[Callable[P, Awaitable[R]]], Flow[P, Awaitable[R]]]:
    """Defines a flow that opens a run folder. A stop ends it as cancelled, and its hooks release its leases."""
    hooks = {"on_cancellation": [release_leases], "on_crashed": [release_leases]}
    return lambda body: flow(name, flow_run_name=name_from_parameters, **hooks)(cancellable(body))


def step_flow[**P, R](body: Callable[P, Awaitable[R]]) -> Flow[P, Awaitable[R]]:
    """Defines the subflow of one training step, which takes the step's number as `step`."""

    @functools.wraps(body)
    async def tagged(*args: P.args, **kwargs: P.kwargs) -> R:
        await label_step()
        return await body(*args, **kwargs)

    return flow("seatrial-step", flow_run_name="step-{step}")(cancellable(tagged))
