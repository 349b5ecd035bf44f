"""Keeps a run's reward graph, report, trackers and warehouse tables up to date."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context

from seatrial.base.errors import first_line
from seatrial.base.files import write_text
from seatrial.config import Config
from seatrial.reporting.report import EpisodeIndex, reward_graph, write_report
from seatrial.reporting.trackers import Trackers
from seatrial.runs.folder import RunFolder
from seatrial.warehouse import Mirror

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 10
_REPORT_BYTES_PER_SECOND = 400_000
"""A stopped run has little time for its report, so that report holds fewer episodes."""


class Outputs:
    """Updates the reward graph, report, trackers and warehouse. A failure or a delay in them never fails the run."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._folder = folder
        self._trackers = Trackers(config.run.trackers, folder)
        self._mirror = Mirror(config, folder)
        self._index = EpisodeIndex(folder)
        self._has_begun = False

    def begin(self) -> None:
        """Turns the outputs on. `seatrial check` has nothing to show, and never calls this."""
        self._has_begun = True
        self._mirror.start()

    async def refresh(self) -> None:
        """Adds the records that are new. Call it after each step and each evaluation."""
        self._mirror.notify()
        await _run_in_threads(
            _REFRESH_SECONDS, graph=self._draw, index=self._index.catch_up, trackers=self._trackers.catch_up
        )

    async def close(self, seconds: float) -> None:
        """Writes the report and sends the last records. Call it once the folder has the run's final state."""
        if self._has_begun:
            await _run_in_threads(
                seconds + 0.5,
                report=lambda: write_report(self._folder.path, text_bytes=int(seconds * _REPORT_BYTES_PER_SECOND)),
                trackers=self._trackers.close,
                warehouse=lambda: self._mirror.close(seconds),
            )

    def _draw(self) -> None:
        write_text(self._folder.graph, reward_graph(self._folder), sync=False)


async def _run_in_threads(seconds: float, **jobs: Callable[[], object]) -> None:
    """Waits up to `seconds` for the jobs. A slower one goes on, and delays neither the run nor the process's exit."""

    def run_job(name: str, done: Future[None]) -> None:
        try:
            jobs[name]()
        except Exception as error:
            logger.warning("Could not bring the %s up to date: %s", name, first_line(error))
        done.set_result(None)

    futures = {name: Future[None]() for name in jobs}
    for name, done in futures.items():
        threading.Thread(target=copy_context().run, args=[run_job, name, done], name=name, daemon=True).start()
    await asyncio.wait(list(map(asyncio.wrap_future, futures.values())), timeout=seconds)
