"""The commands that set up a cluster of workers: `certificates`, `scheduler` and `worker`."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, override

import typer

from seatrial.base.errors import SetupError
from seatrial.base.lifeline import on_parent_exit
from seatrial.base.paths import display_path
from seatrial.base.text import printable
from seatrial.cli.arguments import absolute_path

if TYPE_CHECKING:
    from seatrial.cluster.certificates import Certificates

commands = typer.Typer()

_EXIT_SECONDS = 20
"""After a stop, the process exits within this time. Its watchdog then releases any sandbox that is left."""

CertificatesFolder = Annotated[
    Path | None, typer.Option("--certificates", metavar="DIR", help="The folder that `seatrial certificates` made.")
]
_IsChild = Annotated[
    bool, typer.Option("--child", hidden=True, help="A run started this process, and gives it the certificates.")
]


@commands.command()
def certificates(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write the three files into.")],
    days: Annotated[int, typer.Option(min=1, max=3650, metavar="N", help="How long they are valid.")] = 365,
) -> None:
    """Make the certificates that a scheduler, its workers and a run must all have."""
    from seatrial.cluster.certificates import Certificates, require_extra

    require_extra("seatrial certificates")
    folder = absolute_path(folder)
    Certificates.generate(days).write(folder)
    print(
        f"The certificates are in {printable(display_path(folder))}, and are valid for {days} days. Copy the folder "
        "to each machine of the cluster. Whoever can read key.pem can run code on all of them."
    )


@commands.command()
def scheduler(
    folder: CertificatesFolder = None,
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", min=0, max=65535, metavar="PORT", help="The port.")] = 8786,
    is_child: _IsChild = False,
) -> None:
    """Run the Dask scheduler that workers and runs connect to."""
    keys = load_certificates("seatrial scheduler", folder, is_child)
    from seatrial.cluster.nodes.scheduler import run_scheduler
    from seatrial.cluster.processes import announce_to_parent

    def announce(address: str) -> None:
        if is_child:
            announce_to_parent(address)
        else:
            print(f"The scheduler is listening at {address}", flush=True)

    _run_until_stopped(run_scheduler(host, port, keys, announce), is_child)


@commands.command()
def worker(
    address: Annotated[str, typer.Argument(metavar="ADDRESS", help="The scheduler, such as tls://head:8786.")],
    folder: CertificatesFolder = None,
    slots: Annotated[int, typer.Option(min=1, metavar="N", help="How many rollouts it runs at the same time.")] = 32,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Its name in logs. The default is HOSTNAME-PID.")
    ] = None,
    host: Annotated[
        str | None,
        typer.Option("--host", metavar="HOST", help="Its own address. The default is the one towards the scheduler."),
    ] = None,
    port: Annotated[int, typer.Option("--port", min=0, max=65535, metavar="PORT", help="0 is any free port.")] = 0,
    wait: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Exit when no scheduler has answered for this long.")
    ] = 600,
    is_child: _IsChild = False,
) -> None:
    """Run agents and their sandboxes for the runs that use a scheduler. Start one for every core or two."""
    from seatrial.cluster.addresses import scheduler_address

    try:
        address = scheduler_address(address)
    except ValueError as error:
        raise SetupError(f"ADDRESS: {error}.") from None
    keys = load_certificates("seatrial worker", folder, is_child)
    from seatrial.cluster.nodes.worker import WorkerSettings, run_worker

    name = name or f"{socket.gethostname()}-{os.getpid()}"
    _run_until_stopped(run_worker(WorkerSettings(address, keys, name, slots, host, port, wait)), is_child)


def load_certificates(command: str, folder: Path | None, is_child: bool = False) -> "Certificates":
    from seatrial.cluster.certificates import Certificates, require_extra
    from seatrial.cluster.processes import certificates_from_parent

    require_extra(command)
    if is_child:
        return certificates_from_parent()
    if folder is None:
        raise SetupError(
            "--certificates is required, because Dask runs whatever it is sent. `seatrial certificates DIR` makes them."
        )
    return Certificates.read(absolute_path(folder), "--certificates")


class _PrintableFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _run_until_stopped(work: Coroutine[Any, Any, None], is_child: bool) -> None:
    """Runs `work`, and cancels it at a signal, or when the driver whose child this is has gone."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("seatrial").addHandler(handler)
    logging.getLogger("seatrial").setLevel(logging.INFO)

    async def main() -> None:
        loop = asyncio.get_running_loop()
        task = asyncio.create_task(work)

        def stop() -> None:
            if not task.cancelling():
                task.cancel()
                threading.Timer(_EXIT_SECONDS, os._exit, [1]).start()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores SIGHUP.
                loop.add_signal_handler(number, stop)
        if is_child:
            on_parent_exit(lambda: loop.call_soon_threadsafe(stop))
        await asyncio.wait([task])
        if task.cancelled():
            os._exit(0)  # All is cleaned up, and an agent's thread might never end.
        task.result()

    asyncio.run(main())
