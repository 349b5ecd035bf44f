"""Seatrial trains coding agents by reinforcement learning, on their exact tokens. See docs/python.md."""

from typing import TYPE_CHECKING, Any

from seatrial.base.errors import RunStoppedError, SeatrialError, SetupError

if TYPE_CHECKING:
    from seatrial.api import evaluate, export, load_config, save, teach, train
    from seatrial.reporting.comparison.result import compare
    from seatrial.reporting.frames import open_run
    from seatrial.reporting.status import list_runs
    from seatrial.rollout.shaping import Graded

__all__ = [
    "Graded",
    "RunStoppedError",
    "SeatrialError",
    "SetupError",
    "compare",
    "evaluate",
    "export",
    "list_runs",
    "load_config",
    "open_run",
    "save",
    "teach",
    "train",
]


def __getattr__(name: str) -> Any:
    """Imports each name when it is first used, so that the command line and the trainer process start quickly."""
    if name in ("evaluate", "export", "load_config", "save", "teach", "train"):
        from seatrial import api

        return getattr(api, name)
    if name == "Graded":
        from seatrial.rollout.shaping import Graded

        return Graded
    if name == "open_run":
        from seatrial.reporting.frames import open_run

        return open_run
    if name == "compare":
        from seatrial.reporting.comparison.result import compare

        return compare
    if name == "list_runs":
        from seatrial.reporting.status import list_runs

        return list_runs
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
