"""Submits Slurm jobs that run Seatrial's workers, and cancels them when this program is stopped.

    python -m seatrial.deployments.slurm.workers tls://HOST:8786 --certificates DIR --jobs 4

dask-jobqueue writes and submits the jobs. Its `jobqueue.slurm` settings apply, such as `queue`, `account`,
`job-extra-directives` and `job-script-prologue`. Its `SLURMCluster` is not used, because that would start a scheduler
with an open dashboard.
"""

import argparse
import asyncio
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

from dask_jobqueue.slurm import SLURMJob

from seatrial.base.errors import SeatrialError, SetupError
from seatrial.cluster.addresses import scheduler_address
from seatrial.cluster.certificates import Certificates

_JOB_BODY = """\
# Sandboxes need a local disk: overlays do not work on network file systems.
SEATRIAL_CACHE=$(mktemp -d -p {scratch} seatrial.XXXXXXXX) || exit 1
export SEATRIAL_CACHE
trap 'chmod -R u+rwX "$SEATRIAL_CACHE"; rm -rf "$SEATRIAL_CACHE"' EXIT
# Slurm kills whatever is left when this script ends, so it waits until the workers have ended their sandboxes.
trap 'kill $(jobs -p) 2>/dev/null; wait' TERM
for _ in $(seq {processes}); do
    {worker} &
done
wait"""


class WorkerJob(SLURMJob):
    """A Slurm job whose processes are `seatrial worker`, where dask-jobqueue would start `dask worker`."""

    def __init__(self, scheduler: str, *, certificates: Path, slots: int, scratch: str | None, **options: Any) -> None:
        super().__init__(scheduler, job_name="seatrial-workers", **options)
        worker = [sys.executable, "-m", "seatrial", "worker", scheduler]
        worker += ["--certificates", str(certificates), "--slots", str(slots)]
        self._command_template = _JOB_BODY.format(
            scratch=shlex.quote(scratch) if scratch else '"${SLURM_TMPDIR:-${TMPDIR:-/tmp}}"',
            processes=self.worker_processes,
            worker=shlex.join(worker),
        )


def make_job(arguments: argparse.Namespace) -> WorkerJob:
    """Returns a job that has not been submitted. Each of its workers has two cores."""
    return WorkerJob(
        arguments.scheduler,
        certificates=arguments.certificates.absolute(),
        slots=arguments.slots,
        scratch=arguments.scratch,
        cores=arguments.cores,
        processes=max(1, arguments.cores // 2),
        memory=arguments.memory,
        walltime=arguments.time,
        queue=arguments.partition,
        log_directory=arguments.logs,
    )


async def hold_jobs(jobs: list[WorkerJob]) -> None:
    """Submits the jobs, and waits for a signal. Then, or if a submission fails, it cancels those that it submitted."""
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    try:
        for job in jobs:
            if stopped.is_set():
                return
            await _submit(job)
            print(f"Submitted the worker job {job.job_id}.", flush=True)
        await stopped.wait()
    finally:
        await asyncio.gather(*(job.close() for job in jobs))


async def _submit(job: WorkerJob) -> None:
    try:
        await job.start()
    except FileNotFoundError:
        raise SetupError("There is no sbatch here. Run this on a machine of the Slurm cluster.") from None
    except RuntimeError as error:
        raise SetupError(f"Slurm refused a worker job. {error}") from None


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=__spec__.name, description="Run Seatrial's workers as Slurm jobs.")
    parser.add_argument("scheduler", type=scheduler_address, help="the scheduler, such as tls://head:8786")
    parser.add_argument("--certificates", type=Path, required=True, help="a folder that every node can read")
    parser.add_argument("--jobs", type=_positive, default=1, help="how many jobs to submit (default: 1)")
    parser.add_argument("--cores", type=_positive, default=32, help="the cores of each job (default: 32)")
    parser.add_argument("--memory", default="128GiB", help="the memory of each job (default: 128GiB)")
    parser.add_argument("--slots", type=_positive, default=4, help="the rollouts for every two cores (default: 4)")
    parser.add_argument("--time", default="24:00:00", help="the time limit of each job (default: 24:00:00)")
    parser.add_argument("--partition", help="the jobs' partition (default: jobqueue.slurm.queue, or else Slurm's)")
    parser.add_argument("--scratch", help="a folder on each node's own disk (default: SLURM_TMPDIR, TMPDIR or /tmp)")
    parser.add_argument("--logs", help="a folder for the jobs' output (default: the working directory)")
    parser.add_argument("--print", action="store_true", help="print a job's script, and submit nothing")
    return parser.parse_args(words)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def main(words: list[str]) -> int:
    arguments = parse_arguments(words)
    try:
        # Otherwise each job would find a wrong folder only after its time in the queue.
        Certificates.read(arguments.certificates, "--certificates")
        jobs = [make_job(arguments) for _ in range(arguments.jobs)]
        if arguments.print:
            print(jobs[0].job_script())
        else:
            asyncio.run(hold_jobs(jobs))
    except (SeatrialError, ValueError) as error:  # dask-jobqueue raises a ValueError for a wrong size of memory.
        print(f"Error: {error}", file=sys.stderr)
        return SetupError.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
