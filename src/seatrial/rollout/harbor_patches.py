"""The patches of Harbor's `Trial`, and the uses of its private parts. Those that load a task are in `task_patches.py`.

`tests/rollout/test_harbor_patches.py` fails when the Harbor code that a patch relies on changes. The patches of
Harbor's Terminus-2 agent are in `agents/patches.py`.
"""

import logging
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seatrial.base.paths import diagnose_full_disk

if TYPE_CHECKING:
    from harbor.trial.trial import Trial
    from harbor.verifier.base import BaseVerifier

type AgentRun = Callable[..., Awaitable[None]]
"""An agent's `run` method, which Harbor calls with keyword arguments only."""

_HARBOR_LOGGER_NAME = "harbor.utils.logger"
_NULL_HANDLER = logging.NullHandler()
# Harbor names each trial's logger after the trial, below this one. Getting it here makes it a real logger. Otherwise
# `logging` would keep a placeholder for it, and a placeholder holds a reference to every child that it ever had.
_PARENT_OF_TRIAL_LOGGERS = logging.getLogger(f"{_HARBOR_LOGGER_NAME}.harbor.trial.trial")


def capture_exceptions(trial: "Trial") -> list[BaseException]:
    """Returns a list to which each exception that Harbor records is appended, as the trial runs.

    Harbor keeps only the text of an exception. From text alone, a full disk on the host cannot be told from a command
    whose output mentions one.
    """
    exceptions: list[BaseException] = []
    original_record = trial._record_exception

    def record(exc: BaseException) -> None:
        exceptions.append(exc)
        original_record(exc)

    trial._record_exception = record  # type: ignore[method-assign]
    return exceptions


def wrap_agent_run(trial: "Trial", wrap: Callable[[AgentRun], AgentRun]) -> None:
    """Replaces the `run` method of the trial's agent with `wrap(run)`.

    Harbor's hooks fire before and after the agent runs, but none can stop it. The wrapper stops it at the limits that
    only the gateway knows.
    """
    trial.agent.run = wrap(trial.agent.run)  # type: ignore[method-assign, assignment]


def read_reward_json_with(trial: "Trial", read: Callable[[Path], dict[str, float]]) -> None:
    """Makes each of the trial's verifiers read reward.json with `read`, which gets the file's path.

    Harbor can load a subclass of its verifier, but does not tell one whether the tests are in the image already.
    """

    def patch(verifier: Any) -> None:
        verifier._parse_reward_json = partial(read, verifier.trial_paths.reward_json_path)

    before_each_verifier(trial, patch)


def before_each_verifier(trial: "Trial", callback: Callable[["BaseVerifier"], None]) -> None:
    """Calls `callback` just before a verifier runs. Unlike Harbor's hooks, it sees a verifier's separate sandbox."""
    original_verify = trial._verify_with_timeout

    async def verify(verifier: "BaseVerifier", timeout_sec: float | None) -> Any:
        callback(verifier)
        return await original_verify(verifier, timeout_sec)

    trial._verify_with_timeout = verify  # type: ignore[method-assign]


def isolate_trial_logs() -> None:
    """Stops Harbor's log records from reaching the root logger. Each trial still writes its own log file.

    Without this, a Prefect worker's log would get several lines for every rollout.
    """
    harbor_logger = logging.getLogger(_HARBOR_LOGGER_NAME)
    harbor_logger.propagate = False
    harbor_logger.addHandler(_NULL_HANDLER)


def capture_full_disk_log_errors(trial_name: str) -> list[BaseException]:
    """Returns a list to which an error is appended whenever the trial's log cannot be written for a full disk.

    Python's logging would print a traceback for each such line and continue. With this list, the run can stop and say
    why. Call this before creating the trial, because Harbor adds the log's handler then and may use it at once.
    """
    errors: list[BaseException] = []
    trial_logger = _PARENT_OF_TRIAL_LOGGERS.getChild(trial_name)
    original_add_handler = trial_logger.addHandler

    def add_handler(hdlr: logging.Handler) -> None:
        _divert_full_disk_errors(hdlr, errors)
        original_add_handler(hdlr)

    trial_logger.addHandler = add_handler  # type: ignore[method-assign]
    return errors


def _divert_full_disk_errors(handler: logging.Handler, errors: list[BaseException]) -> None:
    print_traceback = handler.handleError

    def handle_error(record: logging.LogRecord) -> None:
        error = sys.exception()
        if error and diagnose_full_disk(error=error):
            errors.append(error)
        else:
            print_traceback(record)

    handler.handleError = handle_error  # type: ignore[method-assign]


def delete_trial_loggers(trial_name: str) -> None:
    """Deletes the loggers that Harbor created for a finished trial. `logging` never frees a logger by itself."""
    trial_logger_name = f"{_PARENT_OF_TRIAL_LOGGERS.name}.{trial_name}"
    loggers = logging.root.manager.loggerDict
    for name in list(loggers):
        if name == trial_logger_name or name.startswith(f"{trial_logger_name}."):
            del loggers[name]
