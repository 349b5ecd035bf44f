"""The `seatrial make-tasks` command."""

import asyncio
import signal
from collections.abc import Coroutine
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from seatrial.base.errors import SeatrialError, SetupError
from seatrial.cli.arguments import absolute_path
from seatrial.cli.commands.workers import CertificatesFolder, load_certificates

if TYPE_CHECKING:
    from seatrial.cluster.jobs import SchedulerAddress

commands = typer.Typer()


class BugSource(StrEnum):
    """Where the bugs come from."""

    MUTATIONS = "mutations"
    HISTORY = "history"


@commands.command()
def make_tasks(
    repo: Annotated[Path, typer.Argument(metavar="REPO", help="A folder with a Python package and its pytest suite.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write the tasks into.")],
    count: Annotated[int, typer.Option(min=1, metavar="N", help="How many tasks OUT should have in the end.")] = 100,
    seed: Annotated[int, typer.Option(metavar="S", help="The same seed gives the same mutations.")] = 0,
    source: Annotated[
        BugSource, typer.Option("--from", help="Mutate the code that the tests run, or revert real commits.")
    ] = BugSource.MUTATIONS,
    workers: Annotated[
        str | None,
        typer.Option(
            metavar="N|ADDRESS",
            help="How many sandboxes run tests, or a scheduler whose workers do. The default is one per core, up to 8.",
        ),
    ] = None,
    certificates: CertificatesFolder = None,
    driver_port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="PORT", help="Where a scheduler's workers reach this process.")
    ] = 0,
) -> None:
    """Make bug-fixing tasks, graded by tests, from a Python repository."""
    from seatrial.cli.display import showing_progress
    from seatrial.task_making import making

    suites = None
    scheduler = None
    if workers and workers.isdecimal() and int(workers) > 0:
        suites = int(workers)
    elif workers is not None:
        scheduler = _scheduler(workers, certificates, driver_port)
    work = making.make_tasks(
        absolute_path(repo),
        absolute_path(out),
        count=count,
        seed=seed,
        source=source.value,
        workers=suites,
        scheduler=scheduler,
    )
    try:
        with showing_progress():
            asyncio.run(_until_terminated(work))
    except (KeyboardInterrupt, asyncio.CancelledError):
        raise SeatrialError("Stopped. The finished tasks are kept, and the same command makes the rest.") from None


def _scheduler(text: str, certificates: Path | None, driver_port: int) -> "SchedulerAddress":
    from seatrial.cluster.addresses import scheduler_address
    from seatrial.cluster.jobs import SchedulerAddress

    try:
        address = scheduler_address(text)
    except ValueError as error:
        raise SetupError(f"--workers: give a number from 1 up, or an address: {error}.") from None
    keys = load_certificates("--workers ADDRESS", certificates)
    return SchedulerAddress(address, keys, driver_port, is_from_options=True)


async def _until_terminated(work: Coroutine[Any, Any, object]) -> None:
    """Let SIGTERM and SIGHUP end the work as Ctrl-C does, with its sandboxes stopped and its files removed."""
    task = asyncio.create_task(work)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores SIGHUP.
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    await task
