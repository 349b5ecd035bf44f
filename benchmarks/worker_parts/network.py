"""Trains a tiny model on two workers that have network namespaces and folders of their own, and breaks things.

One worker is killed, the other's link is cut for a while, and the driver is killed. The run is then compared with one
that had no workers and no faults. All the namespaces are new and have no name, so the machine's own network is not
touched, and they vanish with their processes. It needs `ip`, `unshare` and `nsenter`.
"""

import hashlib
import json
import os
import re
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
from safetensors.numpy import load_file

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from seatrial.flows.support.server import prefect_api  # noqa: E402
from seatrial.runs.folder import RunFolder  # noqa: E402
from tests.support.processes import descendants, eventually, is_dead  # noqa: E402
from tests.support.runs import SEATRIAL, write_job  # noqa: E402

HEAD = "192.0.2.1"
"""An address of the range that is reserved for examples. The namespaces have no route to anywhere else."""
SCHEDULER = f"tls://{HEAD}:8786"
DRIVER_PORT = 8790
WORKER_PORT = 8791
STEPS = 4
SETTINGS = [f"trainer.max_training_steps={STEPS}", "trainer.eval_max_tasks=0", "rollout.tasks_per_step=2"]
SETTINGS += ["rollout.group_size=4", "rollout.concurrency=4", "rollout.attempts=1"]
PATIENCE_SECONDS = 600


def run_trial() -> dict[str, Any]:
    """Runs this file in a new network namespace, which stands for the head node."""
    as_root = ["--user", "--map-root-user"] * (os.geteuid() != 0)
    command = ["unshare", *as_root, "--net", sys.executable, __file__]
    result: dict[str, Any] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return result


def ip(arguments: str, inside: list[str] | None = None) -> None:
    subprocess.run([*(inside or []), "ip", *arguments.split()], check=True)


def wait_for(what: str, condition: Callable[[], Any]) -> None:
    print(f"{time.strftime('%X')} Waiting for {what}.", file=sys.stderr)
    if not eventually(condition, PATIENCE_SECONDS):
        raise TimeoutError(f"Gave up waiting for {what}.")


class Program:
    """A `seatrial` command whose output is kept, and which is ended when the trial is."""

    def __init__(self, stack: ExitStack, command: list[str], home: Path) -> None:
        home.mkdir(exist_ok=True)
        self._log = home / "output"
        variables = os.environ | {"SEATRIAL_CACHE": str(home / "cache")}
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                command, cwd=home, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        stack.callback(self.stop)

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_for(self, words: str, times: int = 1) -> None:
        """Waits until it has printed the words that often."""

        def has_printed() -> bool:
            assert self.process.poll() is None, self.output()
            return self.output().count(words) >= times

        wait_for(f'{self._log.parent.name} to print "{words}"', has_printed)

    def sandboxes(self) -> list[psutil.Process]:
        return descendants(self.process, "bwrap")

    def is_verifying(self) -> bool:
        """The tasks' verifiers sleep, so that a fault finds rollouts under way whose turns are recorded."""
        return bool(descendants(self.process, "sleep 3"))

    def kill(self) -> list[psutil.Process]:
        """Returns the processes that it had started."""
        children = descendants(self.process)
        self.process.kill()
        self.process.wait()
        return children

    def stop(self) -> None:
        if self.process.poll() is None:
            self.process.terminate()
            self.process.wait(60)


class Node:
    """A network namespace with one link to the head's bridge. Its programs see no other machine's folder."""

    def __init__(self, stack: ExitStack, work: Path, number: int) -> None:
        self.name = f"node{number}"
        self.address = f"192.0.2.{10 + number}"
        self.home = work / self.name
        self._stack = stack
        self._work = work
        holding = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = stack.enter_context(subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        holder.stdout.readline()
        self.inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        ip(f"link add {self.name} type veth peer name eth0 netns {holder.pid}")
        ip(f"link set {self.name} master bridge0 up")
        for arguments in ("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up"):
            ip(arguments, self.inside)
        self.home.mkdir()
        subprocess.run(["cp", "-a", work / "head/certificates", self.home], check=True)

    def start_worker(self) -> Program:
        others = [folder for folder in self._work.iterdir() if folder != self.home]
        hide = "".join(f"mount -t tmpfs none {folder} && " for folder in others)
        command = [*self.inside, "unshare", "--mount", "sh", "-c", f'{hide}exec "$@"', "sh", *SEATRIAL, "worker"]
        command += [
            SCHEDULER,
            "--certificates=certificates",
            f"--name={self.name}",
            f"--port={WORKER_PORT}",
            "--slots=2",
        ]
        worker = Program(self._stack, command, self.home)
        worker.wait_for("has joined")
        return worker

    def leftovers(self) -> list[Path]:
        return [*self.home.glob("cache/sandboxes/*/"), *self.home.glob("cache/workers/*/leases/*")]


class EpisodeWatch:
    """Notices an episode's file that goes missing, or is written again."""

    def __init__(self, run: RunFolder) -> None:
        self._folder = run.path / "episodes"
        self._seen: dict[str, tuple[int, str]] = {}
        self.lost: set[str] = set()
        self.rewritten: set[str] = set()

    def look(self) -> int:
        """Returns how many episodes there are."""
        files = list(self._folder.glob("*.json"))
        self.lost |= self._seen.keys() - {file.name for file in files}
        for file in files:
            identity = (file.stat().st_mtime_ns, hashlib.sha256(file.read_bytes()).hexdigest())
            if self._seen.setdefault(file.name, identity) != identity:
                self.rewritten.add(file.name)
        return len(files)


def serves_a_stranger(host: str, port: int) -> bool:
    """Whether a TLS client with no certificate gets anything but a refusal. A server that waits for more counts."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    with socket.create_connection((host, port), timeout=60) as connection:
        try:
            with context.wrap_socket(connection) as encrypted:
                return bool(encrypted.recv(1))
        except (ssl.SSLError, ConnectionError):
            return False
        except TimeoutError:
            return True


def write_slow_job(folder: Path) -> Path:
    job = write_job(folder)
    for script in folder.glob("train/*/tests/test.sh"):
        script.write_text(f"{script.read_text()}sleep 3\n")
    return job


def measure(stack: ExitStack, work: Path) -> dict[str, Any]:
    head = work / "head"
    job = write_slow_job(head)
    subprocess.run([*SEATRIAL, "certificates", head / "certificates"], check=True, stdout=subprocess.DEVNULL)
    keys = f"--certificates={head}/certificates"
    scheduler = Program(stack, [*SEATRIAL, "scheduler", f"--host={HEAD}", keys], head / "scheduler")
    first_node = Node(stack, work, 1)
    second_node = Node(stack, work, 2)
    first = first_node.start_worker()
    second = second_node.start_worker()
    run = RunFolder(head / "run")
    watch = EpisodeWatch(run)
    command = [*SEATRIAL, "run", str(job), *SETTINGS, f"run.dir={run.path}", f"rollout.workers={SCHEDULER}"]
    command += [f"rollout.certificates={head}/certificates", f"rollout.driver_port={DRIVER_PORT}"]
    driver = Program(stack, command, head / "driver")

    def wait_for_rollout_on(worker: Program, after: int) -> None:
        def is_under_way() -> bool:
            assert driver.process.poll() is None, driver.output()
            return watch.look() > after and worker.is_verifying()

        wait_for("a rollout", is_under_way)

    wait_for_rollout_on(first, after=0)
    orphans = first.kill()
    outputs = first.output()
    first = first_node.start_worker()
    doors = [(HEAD, 8786), (HEAD, DRIVER_PORT), (second_node.address, WORKER_PORT)]
    strangers_served = sum(serves_a_stranger(*door) for door in doors)

    wait_for_rollout_on(second, after=watch.look())
    orphans += second.sandboxes()
    ip(f"link set {second_node.name} down")
    cut_at = time.monotonic()
    driver.wait_for("The worker node2 is gone")
    noticed_seconds = time.monotonic() - cut_at
    second.wait_for("has lost the scheduler")
    wait_for("node2 to end its sandboxes", lambda: not second.sandboxes())
    ip(f"link set {second_node.name} up")
    second.wait_for("has joined", times=2)

    wait_for_rollout_on(second, after=watch.look())
    orphans += [*first.sandboxes(), *second.sandboxes(), *driver.kill()]
    killed_at = time.monotonic()
    eventually(lambda: not first.sandboxes() and not second.sandboxes(), 60)
    ended_seconds = time.monotonic() - killed_at
    sandboxes_after_driver = len(first.sandboxes() + second.sandboxes())
    episodes_before_resume = watch.look()
    outputs += driver.output()

    plain = RunFolder(head / "plain")
    reference = Program(stack, [*SEATRIAL, "run", str(job), *SETTINGS, f"run.dir={plain.path}"], head / "reference")
    driver = Program(stack, command, head / "driver")
    wait_for("the resumed run", lambda: watch.look() and driver.process.poll() is not None)
    assert driver.process.returncode == 0, driver.output()
    for program in (first, second, scheduler):
        orphans += descendants(program.process)
        program.stop()
    eventually(lambda: all(map(is_dead, orphans)), 30)
    outputs += driver.output() + first.output() + second.output()

    assert reference.process.wait() == 0, reference.output()
    episodes = [run.episode(name) for name in run.episode_ids()]
    ours = load_file(run.model / "model.safetensors")
    right = load_file(plain.model / "model.safetensors")
    untrained = load_file(head / "model/model.safetensors")
    difference = max(float(abs(ours[name] - right[name]).max()) for name in right)
    return {
        "episodes": len(episodes),
        "episodes_before_the_driver_was_killed": episodes_before_resume,
        "rollouts_that_lost_a_worker": sum("lost_workers" in episode.counts for episode in episodes),
        "turns_recovered": sum(episode.counts.get("turns_recovered", 0) for episode in episodes),
        "seconds_to_notice_the_cut": round(noticed_seconds, 1),
        "seconds_to_end_a_dead_drivers_sandboxes": round(ended_seconds, 1),
        "largest_weight_change": max(float(abs(untrained[name] - right[name]).max()) for name in right),
        "largest_weight_difference": difference,
        "must_be_zero": {
            "episodes_lost": len(watch.lost),
            "episodes_recorded_twice": len(watch.rewritten),
            "episodes_that_differ": len(summaries(run) ^ summaries(plain)),
            "weights_differ": int(difference > 1e-5),
            "sandboxes_after_the_driver_died": sandboxes_after_driver,
            "processes_left": sum(not is_dead(process) for process in orphans),
            "sandbox_folders_and_leases_left": len(first_node.leftovers() + second_node.leftovers()),
            "strangers_served": strangers_served,
            "tracebacks": len(re.findall("Traceback", outputs)),
        },
    }


def summaries(run: RunFolder) -> set[tuple[Any, ...]]:
    """Each episode's id, which has its attempt's number, with its reward and its tokens."""
    episodes = map(run.episode, run.episode_ids())
    return {(each.id, each.outcome.reward, *((turn.prompt, turn.sampled) for turn in each.turns)) for each in episodes}


def main() -> None:
    if psutil.net_if_stats()["lo"].isup:  # In a new namespace, it is down.
        sys.exit("This would change the machine's own network. Run: python benchmarks/workers.py --only network")
    for arguments in ("link set lo up", "link add bridge0 up type bridge", f"address add {HEAD}/24 dev bridge0"):
        ip(arguments)
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ |= {"OMP_NUM_THREADS": "1", "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s"}
        os.environ["PREFECT_HOME"] = str(work / "prefect")
        stack.enter_context(prefect_api())
        from prefect.settings import get_current_settings

        api = get_current_settings().api
        os.environ |= {"PREFECT_API_URL": str(api.url), "PREFECT_API_AUTH_STRING": api.auth_string.get_secret_value()}
        try:
            print(json.dumps(measure(stack, work)))
        except BaseException:
            for log in work.rglob("output"):
                print(f"--- {log.parent.name}\n{log.read_text()[-3000:]}", file=sys.stderr)
            raise


if __name__ == "__main__":
    main()
