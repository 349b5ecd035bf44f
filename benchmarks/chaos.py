"""Injects seeded faults into every stage of one run of a tiny model, and compares that run with one that had none.

The run and its cache lie on a small tmpfs, so that the disk can really fill. The exit code is 1 if anything was lost,
sampled twice or left behind, or if a driver printed or logged a traceback.
"""

import argparse
import atexit
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from seatrial.base.telemetry import disable_telemetry
from seatrial.flows.support.server import prefect_api
from seatrial.runs.folder import RunFolder
from seatrial.runs.resuming.journal import journaled_rollouts
from seatrial.sandboxes.jail.limits import writable_cgroups
from tests.support.outages import Relay
from tests.support.processes import descendants, eventually, gone, is_dead
from tests.support.startup.fork_server import FORKED_COMMAND

ROOT = Path(__file__).parents[1]
SIGNALS = {"SIGKILL": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "SIGHUP": signal.SIGHUP}
CHILDREN = {"trainer": "seatrial.trainer.backends.local.worker", "sandbox": "init.py"}
"""A word from the command line of each kind of child process that is killed."""
KINDS = (*SIGNALS, *CHILDREN, "disk")
OPENING = ("preflight", "export", "first-task check", "provision")
IN_STEPS = ("roll out", "update", "sync", "record", "evaluate")
CLOSING = ("publish", "cleanup")
WITH_SANDBOXES = ("first-task check", "roll out", "evaluate")
WITH_TURNS = ("roll out", "evaluate")
"""In these stages a fault waits for newly sampled turns: up to half as many as the stage has."""
LONGEST_DELAYS = {"preflight": 3, "provision": 0.5, "first-task check": 0.2}
"""How many seconds into a stage without turns a fault may come. The others are so short that they get 0.02."""
GROUP_SIZE = 4
DISK_BYTES = 1 << 30
TRIES = 3
"""How often a fault may find no victim before it is given up. It is then not counted as a fault."""
MARK = "SEATRIAL_CHAOS"
"""Every process of a run inherits this variable, except the sandboxes, whose command lines name the disk."""


@dataclass(frozen=True)
class Fault:
    kind: str
    stage: str
    lateness: float
    """The share of the longest wait after which the fault comes. It comes earlier if the stage ends."""


def plan(count: int, seed: int, chosen: Sequence[str] = KINDS, stages: Sequence[str] = ()) -> list[Fault]:
    """Return `count` faults, which take the kinds and the stages in turn, in a seeded order."""
    rng = random.Random(seed)
    every_stage = stages or (*OPENING, *IN_STEPS, *IN_STEPS, *CLOSING)
    unused_stages: list[str] = []
    faults = []
    for kind in islice(cycle(rng.sample(chosen, len(chosen))), count):
        allowed = WITH_SANDBOXES if kind == "sandbox" else every_stage
        if not set(allowed) & set(every_stage):
            sys.exit(f"Only these stages have a sandbox to kill: {', '.join(WITH_SANDBOXES)}.")
        if not set(unused_stages) & set(allowed):
            unused_stages += rng.sample(every_stage, len(every_stage))
        stage = next(stage for stage in unused_stages if stage in allowed)
        unused_stages.remove(stage)
        faults.append(Fault(kind, stage, rng.random()))
    return sorted(faults, key=lambda fault: fault.stage in CLOSING)


class RunUnderTest:
    """One training run, whose driver is started again after each fault that ends it."""

    def __init__(self, name: str, job: Path, disk: Path, prefect: str, *, steps: int, tasks: int, turns: int) -> None:
        self.folder = RunFolder(disk / name)
        self.disk = disk
        self.steps = steps
        self.turns_of_stage = {"roll out": tasks * GROUP_SIZE * turns, "evaluate": tasks * turns}
        self.events_file = job.parent / f"{name}.events"
        self.events_file.touch()
        self.env = os.environ | {
            "PREFECT_API_URL": prefect,
            "SEATRIAL_CACHE": str(disk / "cache"),
            MARK: str(self.events_file),
            **FORKED_COMMAND,  # It saves each driver its imports under pytest, and has no effect elsewhere.
        }
        settings = {
            "run.dir": self.folder.path,
            "agent.name": "tests.support.counting:CountingAgent",
            "agent.kwargs.allow": '""',  # Every reply is run, and none ends the episode before its last turn.
            "agent.kwargs.finish": "never",
            "agent.kwargs.max_line_chars": 1,
            "agent.kwargs.cut_note": '""',
            "rollout.max_context": 128,
            "rollout.attempts": 6,
            "rollout.max_turns": turns,
            "rollout.tasks_per_step": tasks,
            "rollout.group_size": GROUP_SIZE,
            "rollout.concurrency": 6,
            "trainer.learning_rate": 0.001,  # Low enough that the last steps still have something to learn.
            "trainer.warmup_steps": 5,
            "trainer.eval_interval": 1,
            "trainer.eval_max_tasks": tasks,
            "trainer.checkpoint_interval": 3,
        }
        self.command = [sys.executable, "-m", "seatrial", "run", str(job), *(f"{k}={v}" for k, v in settings.items())]
        self.output = job.parent / f"{name}.output"
        self.driver: psutil.Popen | None = None
        self.driver_starts = 0
        self._earlier_pid: int | None = None
        atexit.register(self.kill)
        self.snapshots: list[tuple[int, set[str]]] = []

    @property
    def alive(self) -> bool:
        return self.driver is not None and self.driver.poll() is None

    def start(self) -> None:
        """Start the driver, unless it is running."""
        if self.alive:
            return
        self._earlier_pid = self._recorded_pid()
        command = [*self.command, f"trainer.max_training_steps={self.steps}"]
        with self.output.open("a") as output:
            self.driver = psutil.Popen(command, stdout=output, stderr=output, cwd=ROOT, env=self.env)
        self.driver_starts += 1

    def kill(self) -> None:
        if self.driver and self.alive:
            self.driver.kill()
            self.driver.wait()

    def stage(self) -> str | None:
        """The stage that the present driver is in, or None if it has not opened the run yet."""
        if self._recorded_pid() == self._earlier_pid:
            return None
        return self.folder.stage()

    def process(self) -> psutil.Process:
        """The process that has opened the run. Under pytest it is a fork, and `driver` only passes on its status."""
        return psutil.Process(self._recorded_pid())

    def _recorded_pid(self) -> int | None:
        if not self.folder.exists:
            return None
        return self.folder.header().get("driver", {}).get("pid")

    def finish(self) -> None:
        """Let the run go on to its end."""
        for _ in range(3):  # An earlier fault may still end the present driver.
            self.start()
            assert self.driver
            if self.driver.wait() == 0:
                return
        sys.exit(f"The run does not finish:\n{self.output.read_text()[-3000:]}")

    def tracebacks(self) -> list[str]:
        """The tracebacks that the drivers have printed or logged, each with the line before it."""
        text = self.output.read_text(errors="replace") + self.folder.log.read_text(errors="replace")
        return re.findall(r"^.*\n?.*Traceback \(most recent call last\):\n(?: .*\n)*.*", text, re.MULTILINE)

    def note_durable(self) -> None:
        """Remember the rollouts that are graded and on disk now. None of them may ever start again."""
        graded = {name for name in self.folder.episode_ids() if self.folder.episode(name).outcome.reward is not None}
        self.snapshots.append((len(self.started()), {name.rpartition("-a")[0] for name in graded}))

    def events(self) -> list[list[str]]:
        """What the agent has noted, in order: the event, the rollout, and a digest of the turn's prompt."""
        events = [line.split() for line in self.events_file.read_text().split("\n")[:-1]]
        return [event for event in events if event[1] != "check"]  # The first-task check runs the agent too.

    def started(self) -> list[str]:
        """Each rollout that the agent has started, in order and with repeats."""
        return [rollout for event, rollout, _ in self.events() if event == "started"]

    def count(self, kind: str) -> int:
        return sum(event == kind for event, _, _ in self.events())

    def repeated_turns(self) -> Counter[str]:
        """Count the turns that were `asked` of the sampler, or `got` by the agent, after it had had them before."""
        had = set()
        repeats = Counter[str]()
        for event, rollout, prompt in self.events():
            repeats[event] += (rollout, prompt) in had
            if event == "got":
                had.add((rollout, prompt))
        return repeats

    def ran_again(self) -> int:
        """The number of rollouts that started again after their episode was on disk."""
        started = self.started()
        return len({name for position, done in self.snapshots for name in started[position:] if name in done})

    def leftovers(self) -> Counter[str]:
        """Count the leases, processes and scratch folders that are still there 30 s after the driver's end."""
        eventually(lambda: not self._leftovers().total(), 30)
        for folder in self._folders_left():
            print(f"Left behind: {folder}", file=sys.stderr)
        return self._leftovers()

    def _folders_left(self) -> list[Path]:
        return [*self.disk.glob("cache/sandboxes/*"), *self.disk.rglob("*.partial")]

    def _leftovers(self) -> Counter[str]:
        return Counter(
            leases=len(self.folder.leases.still_open()),
            processes=sum(map(self._owns, psutil.process_iter())),
            folders=len(self._folders_left()),
        )

    def _owns(self, process: psutil.Process) -> bool:
        """Whether the process is alive and belongs to this run."""
        try:
            has_mark = process.environ().get(MARK) == str(self.events_file)
            is_sandbox = f"{self.disk}/cache" in " ".join(process.cmdline())
        except psutil.Error:
            return False
        return (has_mark or is_sandbox) and not is_dead(process)


def inject(run: RunUnderTest, fault: Fault) -> float | None:
    """Return the seconds until the fault's victim had ended, or None if the fault found no victim."""
    for _ in range(TRIES):
        while not _wait_for_moment(run, fault):
            pass
        began = time.monotonic()
        if strike(run, fault.kind):
            return time.monotonic() - began
    return None


def _wait_for_moment(run: RunUnderTest, fault: Fault) -> bool:
    """Wait until the run is at the fault's stage and delay. Returns False if that moment was missed."""
    if fault.stage in IN_STEPS and not run.alive and run.folder.steps_done() == run.steps:
        run.steps += 1  # The run has used up its steps before its faults.
    run.start()
    if fault.stage in OPENING and run.stage() not in (None, *OPENING[: OPENING.index(fault.stage) + 1]):
        run.kill()  # Only a new driver goes through that stage again.
        run.note_durable()
        return False
    while run.stage() != fault.stage:
        if not run.alive:
            return False
        is_urgent = run.stage() and fault.stage not in WITH_TURNS  # A driver's imports take seconds, and so do turns.
        time.sleep(0.002 if is_urgent else 0.05)
    if fault.stage in WITH_TURNS:
        _wait_for_new_turns(run, fault.stage, 1 + int(fault.lateness * run.turns_of_stage[fault.stage] / 2))
        return run.alive
    deadline = time.monotonic() + fault.lateness * LONGEST_DELAYS.get(fault.stage, 0.02)
    while fault.kind != "sandbox" and time.monotonic() < deadline and run.stage() == fault.stage:
        time.sleep(0.002)
    return run.alive


def _wait_for_new_turns(run: RunUnderTest, stage: str, count: int) -> None:
    """Wait until the agents have `count` replies that were sampled from now on, or until the stage ends."""
    known = len(run.events())
    while run.alive and run.stage() == stage:
        turns: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for event, rollout, prompt in run.events()[known:]:
            turns[event].add((rollout, prompt))
        if len(turns["asked"] & turns["got"]) >= count:
            return
        time.sleep(0.02)


def strike(run: RunUnderTest, kind: str) -> bool:
    """Inject a fault now, and return whether it ended a process. A driver that ends with success was no victim."""
    assert run.driver
    if kind in CHILDREN:
        return _kill_child(run, CHILDREN[kind])
    if not run.alive:
        return False
    if kind == "disk":
        return _fill_disk(run)
    with suppress(psutil.NoSuchProcess):
        run.process().send_signal(SIGNALS[kind])
    status = run.driver.wait(300)
    if kind == "SIGKILL":
        return status == -signal.SIGKILL
    return status != 0


def _kill_child(run: RunUnderTest, word: str) -> bool:
    """Kill the driver's next descendant whose command line holds `word`. Returns False if the driver ends first."""
    while run.alive:
        with suppress(psutil.Error):
            found = descendants(run.process(), word)
            if found and _suspend(found[-1]):
                found[-1].kill()
                return gone(found[-1:])  # Until then, the next fault could take the same victim.
        time.sleep(0.002)
    return False


def _suspend(process: psutil.Process) -> bool:
    """Return whether the process has stopped. A signal also succeeds on a process that has just ended by itself."""
    process.suspend()
    eventually(lambda: is_dead(process) or process.status() == psutil.STATUS_STOPPED)
    return not is_dead(process)


def _fill_disk(run: RunUnderTest) -> bool:
    """Keep the disk full until the driver ends. Returns whether the driver failed."""
    assert run.driver
    filler = run.disk / "filler"
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(run.disk).free - (1 << 20))
        file.seek(0, os.SEEK_END)
        while True:
            file.write(bytes(4096))
    status = run.driver.wait(300)
    filler.unlink(missing_ok=True)
    return status != 0


def optimizer_steps(folder: RunFolder) -> tuple[int, int]:
    """Return the weights' version and AdamW's step count, as the last checkpoint has them."""
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with tempfile.NamedTemporaryFile() as file:
        dcp_to_torch_save(folder.checkpoint_path(folder.checkpoints()[-1]), file.name)
        state = torch.load(file.name)
    return int(state["version"]), int(next(iter(state["optimizer"].values()))["step"])


def measure(options: argparse.Namespace, work: Path, prefect: str) -> dict[str, object]:
    """Train once with faults and once without them, and return the comparison."""
    from tests.support.runs import write_job
    from tests.support.training import plain_model, weights_of

    faults = plan(options.faults, options.seed, options.kinds, options.stages)
    relay = Relay(prefect)
    steps = options.steps or 2 + sum(fault.stage in IN_STEPS for fault in faults) + 3 * bool(options.outage)
    job = write_job(work)
    groups = _cgroups()
    new_run = partial(RunUnderTest, job=job, disk=work / "disk", prefect=relay.url)
    broken = new_run("broken", steps=steps, tasks=options.tasks, turns=options.turns)
    left = Counter[str]()
    stops = []
    struck = []
    for number, fault in enumerate(faults, 1):
        if options.outage and number == len(faults) // 2:
            _outage(broken, relay, options.outage)
        seconds = inject(broken, fault)
        broken.note_durable()
        if seconds is None:
            print(f"{number}: {fault.kind} in {fault.stage} found no victim", file=sys.stderr)
            continue
        struck.append(fault)
        if fault.kind not in CHILDREN:
            left += broken.leftovers()
        if fault.kind in ("SIGTERM", "SIGHUP"):
            stops.append(seconds)
        print(f"{number}: {fault.kind} in {fault.stage}, {broken.folder.steps_done()} steps done", file=sys.stderr)
    broken.finish()
    left += broken.leftovers()
    if options.cgroups:
        left["folders"] += len(_cgroups() - groups)
    unbroken = new_run("unbroken", steps=broken.steps, tasks=options.tasks, turns=options.turns)
    unbroken.finish()
    ours, right = (weights_of(plain_model(each.folder.model)) for each in (broken, unbroken))
    tracebacks = unbroken.tracebacks() + broken.tracebacks()
    for text in tracebacks:
        print(text, end="\n\n", file=sys.stderr)
    counts = [optimizer_steps(each.folder) for each in (broken, unbroken)]
    repeats = broken.repeated_turns()
    return {
        "ratios": {
            "rollouts_started_over_unbroken": round(len(broken.started()) / len(unbroken.started()), 3),
            "turns_asked_over_unbroken": round(broken.count("asked") / unbroken.count("asked"), 3),
        },
        "turns_per_episode": unbroken.count("got") / len(unbroken.started()),
        "turns_unbroken": unbroken.count("asked"),
        "turns_served_again": repeats["got"] - repeats["asked"],
        "faults": dict(Counter(fault.kind for fault in struck)),
        "stages": dict(Counter(fault.stage for fault in struck)),
        "faults_without_victim": len(faults) - len(struck),
        "steps": broken.steps,
        "optimizer_steps": counts[1][1],
        "driver_starts": broken.driver_starts,
        "longest_stop_seconds": round(max(stops, default=0), 1),
        "largest_weight_difference": (ours - right).abs().max().item(),
        "tracebacks_printed": len(tracebacks),
        "must_be_zero": {
            "tracebacks": len(tracebacks),
            "ran_again": broken.ran_again(),
            "turns_sampled_twice": repeats["asked"],
            "journals_left": len(journaled_rollouts(broken.folder.path)),
            "updates_lost_or_doubled": max(abs(a - b) for a, b in zip(*counts, strict=True)),
            **{f"{name}_left": left[name] for name in ("leases", "processes", "folders")},
        },
    }


def _outage(run: RunUnderTest, relay: Relay, seconds: float) -> None:
    """Cut the run off from its Prefect server for `seconds`, and exit if it does not go on afterwards."""
    while not _wait_for_moment(run, Fault("outage", "roll out", 0)):
        pass
    relay.cut()
    time.sleep(seconds)
    relay.connect()
    before = run.folder.steps_done()
    eventually(lambda: not run.alive or run.folder.steps_done() > before + 1, 600)
    if not run.alive:
        sys.exit(f"The run did not outlast {seconds:g} s without its Prefect server.")


def _cgroups() -> set[Path]:
    parent = writable_cgroups()
    if not parent:
        return set()
    return {group for folder in parent.child("*").folders for group in folder.parent.glob(folder.name)}


def _run_with_small_disk() -> int:
    """Run this script again where it has a small tmpfs, and return its exit code."""
    with tempfile.TemporaryDirectory() as work:
        disk = Path(work, "disk")
        disk.mkdir()
        mounts = ["--dev-bind", "/", "/", "--size", str(DISK_BYTES), "--tmpfs", str(disk)]
        return subprocess.call(["bwrap", "--die-with-parent", *mounts, sys.executable, *sys.argv, "--inside", work])


def main() -> None:
    disable_telemetry()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="By default, all.")
    stages = (*OPENING, *IN_STEPS, *CLOSING)
    parser.add_argument("--stages", nargs="+", choices=stages, default=(), help="By default, all.")
    parser.add_argument("--turns", type=int, default=10, help="The turns of each episode.")
    parser.add_argument("--tasks", type=int, default=3, help="The tasks of each step and of each evaluation, up to 3.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="The run gets more if it ends before its faults do.")
    parser.add_argument(
        "--outage", type=float, default=0, help="Seconds for which the Prefect server is also away, once."
    )
    parser.add_argument("--cgroups", action="store_true", help="Count new cgroups too. No other run may be going on.")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        sys.exit(_run_with_small_disk())
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the runs would inherit its being ignored.
    os.environ |= {"OMP_NUM_THREADS": "1", "PREFECT_HOME": str(options.inside / "prefect")}
    with prefect_api():
        from prefect.settings import get_current_settings

        api = get_current_settings().api
        os.environ["PREFECT_API_AUTH_STRING"] = api.auth_string.get_secret_value()
        result = measure(options, options.inside, str(api.url))
    print(json.dumps(result, indent=None if options.json else 1))
    sys.exit(any(result["must_be_zero"].values()) or result["largest_weight_difference"] > 1e-5)


if __name__ == "__main__":
    main()
