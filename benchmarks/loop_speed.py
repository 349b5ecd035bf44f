"""The loop around the trainer: what overlap gains, how the driver's CPU and memory grow, and what long episodes cost.

`overlap`, `driver_10x` and `memory` each run the real flow in a process of its own, with Prefect, Harbor and the
gateway, on a backend that only takes time. `speed.py` reports the first two with its own ratios.
`rollout_cpu`, `batch_bytes_per_token` and `turns_10x` need no flow.
"""

import argparse
import asyncio
import heapq
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from speed_parts.long_episodes import batch_bytes_per_token, turns_10x
from speed_parts.rollout_cpu import rollout_cpu

from seatrial.base.telemetry import disable_telemetry
from seatrial.flows.support.server import prefect_api
from seatrial.runs.folder import RunFolder
from tests.support.environments import IDLE, idle_draw

FLOW_PARTS = ("overlap", "driver_10x", "memory")
PARTS = (*FLOW_PARTS, "rollout_cpu", "batch_bytes_per_token", "turns_10x")
SEEDS = ("", "b", "c")
UPDATE_SECONDS = 4
MEDIAN_ROLLOUT_SECONDS = 2
OVERLAP_TASKS_PER_STEP = 8
COMMON_SETTINGS = ["trainer.eval_max_tasks=0", "rollout.concurrency=64", "rollout.group_size=8", "run.keep_trials=1"]

type Readings = list[dict[str, float]]
"""The driver's clock, CPU time and memory: just before step 1, and then at the end of each step's update."""


def overlap(work: Path, steps: int) -> dict[str, Any]:
    """Compares `trainer.max_staleness` at 0 and at 2. One straggler can decide a run, so three runs are added up."""
    settings = [*COMMON_SETTINGS, IDLE, "sandbox.command_timeout_seconds=999"]
    settings += [f"rollout.tasks_per_step={OVERLAP_TASKS_PER_STEP}", f"trainer.max_training_steps={steps}"]

    def run(seed: str, staleness: int) -> Readings:
        own = [f"sandbox.kwargs={{median_seconds: {MEDIAN_ROLLOUT_SECONDS}, seed: '{seed}'}}"]
        own += [f"trainer.max_staleness={staleness}"]
        return _run_flow(work, f"overlap-{seed}-{staleness}", UPDATE_SECONDS, settings + own)

    # The runs mostly sleep. Those with overlap are the busiest, so they run one at a time beside the others.
    with ThreadPoolExecutor(len(SEEDS)) as together, ThreadPoolExecutor(1) as in_turn:
        pools = {0: together, 2: in_turn}
        readings = {(seed, limit): pools[limit].submit(run, seed, limit) for seed, limit in product(SEEDS, pools)}
    found: dict[str, Any] = {}
    for staleness in (0, 2):
        runs = [RunFolder(work / f"overlap-{seed}-{staleness}") for seed in SEEDS]
        found[f"staleness_{staleness}"] = {
            "seconds": [_increase(readings[seed, staleness].result(), "seconds", 0) for seed in SEEDS],
            "ideal_seconds": [round(_ideal_seconds(seed, steps, staleness), 2) for seed in SEEDS],
            "trainer_idle": round(fmean(step["trainer_idle"] for run in runs for step in run.steps()), 3),
        }

    def speedup(key: str) -> float:
        return sum(found["staleness_0"][key]) / sum(found["staleness_2"][key])

    return found | {"ideal_ratio": round(speedup("ideal_seconds"), 3), "ratio": speedup("seconds")}


def _ideal_seconds(seed: str, steps: int, staleness: int) -> float:
    """Returns how long the same schedule would take if nothing but the rollouts and the updates took time."""
    sandbox_free_at = [0.0] * 64
    batch_done_at: list[float] = []
    now = 0.0
    for step in range(steps):
        while len(batch_done_at) <= min(step + staleness, steps - 1):
            first_draw = OVERLAP_TASKS_PER_STEP * len(batch_done_at)
            ends = []
            for draw, member in product(range(first_draw, first_draw + OVERLAP_TASKS_PER_STEP), range(8)):
                seconds = MEDIAN_ROLLOUT_SECONDS * idle_draw(seed, f"d{draw:07}-m{member:02}-a1__env")[0]
                ends.append(max(now, sandbox_free_at[0]) + seconds)
                heapq.heapreplace(sandbox_free_at, ends[-1])
            batch_done_at.append(max(ends))
        now = max(now, batch_done_at[step]) + UPDATE_SECONDS
    return now


def driver_10x(work: Path) -> dict[str, Any]:
    """Compares the driver's CPU time for steps of 64 and of 640 rollouts, in real local sandboxes.

    The first step is left out, because it still imports modules and builds sandboxes.
    """
    cpu = {}
    for rollouts, steps in ((64, 4), (640, 2)):
        settings = [*COMMON_SETTINGS, f"rollout.tasks_per_step={rollouts // 8}", f"trainer.max_training_steps={steps}"]
        readings = _run_flow(work, f"rollouts-{rollouts}", 0, settings)
        cpu[rollouts] = _increase(readings, "cpu", 1) / (steps - 1)
    return {"cpu_seconds_per_step": cpu, "ratio": cpu[640] / cpu[64]}


def memory(work: Path) -> dict[str, Any]:
    """Compares the driver's resident memory after step 200 and after step 20."""
    settings = [*COMMON_SETTINGS, IDLE, "rollout.tasks_per_step=1", "trainer.max_training_steps=200"]
    readings = _run_flow(work, "memory", 0, [*settings, "trainer.max_staleness=1"])
    megabytes = {step: round(readings[step]["bytes"] / 1e6, 1) for step in (20, 50, 100, 150, 200)}
    return {"megabytes_at_step": megabytes, "ratio": megabytes[200] / megabytes[20]}


def _increase(readings: Readings, name: str, first: int) -> float:
    return round(readings[-1][name] - readings[first][name], 2)


def _run_flow(work: Path, name: str, update_seconds: float, settings: list[str]) -> Readings:
    command = [sys.executable, __file__, "--drive", str(work / "job.json"), str(update_seconds)]
    return json.loads(subprocess.check_output([*command, f"run.dir={work / name}", *settings]))


def _drive(job: str, update_seconds: str, *settings: str) -> None:
    """Runs the flow in this process, takes a reading each time that the weights are synced, and prints them all."""
    from seatrial.flows.run import train
    from tests.support.simulated import SimulatedBackend, simulating

    readings: Readings = []

    class MeasuringBackend(SimulatedBackend):
        async def sync(self) -> None:
            await super().sync()
            memory = psutil.Process().memory_info().rss
            readings.append({"seconds": time.monotonic(), "cpu": time.process_time(), "bytes": memory})

    with simulating(MeasuringBackend, update_seconds=float(update_seconds)):
        asyncio.run(train(job, list(settings)))
    print(json.dumps(readings))


@contextmanager
def _simulated_job() -> Iterator[Path]:
    """Yields a folder that holds a job, while a Prefect server runs for the processes that this one starts."""
    from tests.support.simulated import write_simulated_job

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        write_simulated_job(work)
        os.environ |= {"PREFECT_HOME": f"{folder}/prefect", "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "ERROR"}
        with prefect_api():
            from prefect.settings import get_current_settings

            os.environ["PREFECT_API_URL"] = str(get_current_settings().api.url)
            os.environ["PREFECT_API_AUTH_STRING"] = get_current_settings().api.auth_string.get_secret_value()
            yield work


def measure(parts: Sequence[str] = PARTS, steps: int = 20) -> dict[str, Any]:
    """Returns the details of each part, and a `ratios` map with one figure for each."""
    measurements = {
        "overlap": lambda: overlap(work, steps),
        "driver_10x": lambda: driver_10x(work),
        "memory": lambda: memory(work),
        "rollout_cpu": rollout_cpu,
        "batch_bytes_per_token": batch_bytes_per_token,
        "turns_10x": turns_10x,
    }
    found = {}
    with ExitStack() as stack:
        if set(parts) & set(FLOW_PARTS):
            work = stack.enter_context(_simulated_job())
        for part in parts:
            print(f"Measuring {part}.", file=sys.stderr)
            found[part] = measurements[part]()
    ratios = {part: round(found[part].pop("ratio"), 3) for part in parts}
    return found | {"ratios": ratios}


def main() -> None:
    disable_telemetry()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--steps", type=int, default=20, help="the steps of each run of `overlap`")
    parser.add_argument("--drive", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.drive:
        _drive(*options.drive)
    else:
        print(json.dumps(measure(tuple(options.only), options.steps), indent=None if options.json else 1))


if __name__ == "__main__":
    main()
