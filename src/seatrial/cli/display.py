"""Shows a run's log lines as they come and, on a terminal, live progress bars beneath them."""

import logging
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import override

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from seatrial.base.progress import Progress
from seatrial.base.text import printable

_PLAIN_PROGRESS_SECONDS = 30
"""Without a terminal, progress is printed as a plain line after this many seconds with no other output."""


class _ConsoleHandler(logging.Handler):
    """Prints log records, and turns those that carry a `Progress` into bars."""

    def __init__(self, live: bars.Progress) -> None:
        super().__init__(logging.INFO)
        self._live = live
        self._spinner = live.add_task("starting", total=None, detail="")
        self._bars: dict[Progress, bars.TaskID] = {}
        self._last_printed_at = time.monotonic()

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "fatal", False):  # The command prints the final error itself, on standard error.
            return
        progress = getattr(record, "progress", None)
        try:
            if progress:
                self._show_progress(progress)
            elif record.levelno >= logging.WARNING:
                self._print(f"Warning: {record.getMessage()}", "yellow")
            else:
                self._print(record.getMessage())
        except OSError:
            pass  # The terminal has been closed. The run continues, and run.log still gets every line.

    def _print(self, line: str, style: str = "") -> None:
        self._last_printed_at = time.monotonic()
        self._live.console.print(Text(printable(line), style), soft_wrap=True)

    def _show_progress(self, progress: Progress) -> None:
        detail = f"{progress.done}/{progress.total}"
        if progress.rewards:
            detail += f"  reward {statistics.fmean(progress.rewards):.2f}"
        if self._live.disable:
            silent_seconds = time.monotonic() - self._last_printed_at
            if silent_seconds > _PLAIN_PROGRESS_SECONDS and not progress.finished:
                self._print(f"{progress.label}: {detail}")
            return
        if progress not in self._bars:
            self._bars[progress] = self._live.add_task(progress.label, total=progress.total, detail="")
        self._live.update(self._bars[progress], completed=progress.done, detail=detail)
        if progress.finished:
            self._live.remove_task(self._bars.pop(progress))
        self._live.update(self._spinner, description="working", visible=not self._bars)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show Seatrial's log and progress on standard output while the block runs."""
    console = Console(highlight=False)
    live = bars.Progress(
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        bars.TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_interactive,
    )
    handler = _ConsoleHandler(live)
    loggers = [logging.getLogger("seatrial"), logging.getLogger("seatrial.progress")]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    live.start()
    try:
        yield
    finally:
        if not live.disable:  # Stopping a bar that never showed would print an empty line.
            live.stop()
        for logger in loggers:
            logger.removeHandler(handler)


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Keep standard output free for a command's result. This covers the programs that a user's agent starts, too."""
    sys.stdout.flush()
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()  # A library may have kept the original stream, and written to it.
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)
