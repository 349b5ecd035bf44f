"""Sends the `seatrial` logger's records to Prefect."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, override

from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging.handlers import APILogHandler

from seatrial.base.text import printable

_main_flow_run: ContextVar[Any] = ContextVar("main_flow_run", default=None)


def log_to_prefect() -> None:
    """Shows each record in the log of the flow run that it comes from."""
    logger = logging.getLogger("seatrial")
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    logger.addHandler(_HANDLER)


@contextmanager
def collecting_step_logs() -> Iterator[None]:
    """Shows the records of the current flow's steps in its own log too, which then reads like run.log."""
    token = _main_flow_run.set(_current_flow_run())
    try:
        yield
    finally:
        _main_flow_run.reset(token)


def main_flow_run() -> Any:
    """The flow run that is collecting the logs of its steps, or None."""
    return _main_flow_run.get()


def _current_flow_run() -> Any:
    context = FlowRunContext.get()
    return context and context.flow_run


class _PrefectLogHandler(APILogHandler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        if not FlowRunContext.get() and not TaskRunContext.get():
            return
        record = copy.copy(record)
        record.name = "seatrial"  # The UI's narrow column would break a module's name over several lines.
        super().emit(record)
        main = main_flow_run()
        current = _current_flow_run()
        if main and current and current.id != main.id:
            record.flow_run_id = main.id
            super().emit(record)

    @override
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


_HANDLER = _PrefectLogHandler(logging.INFO)
