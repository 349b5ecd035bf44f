"""Trains the demo with and without the curriculum, and compares what each run spends to reach a held-out score.

python benchmarks/learning.py [--json] [KEY=VALUE ...] [--seeds 4 5 6] [--sets demo mixed] [--out DIR]
"""

import argparse
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from seatrial.base.files import read_json
from seatrial.config.sections import Source
from seatrial.data.python_errors import export_builtin_tasks
from seatrial.runs.folder import RunFolder
from seatrial.trainer.turns import count_sampled

ARMS = {"plain": ["rollout.curriculum=false"], "ours": ["rollout.curriculum=true"]}
SETTINGS = [
    "trainer.max_training_steps=14",
    "trainer.eval_before_train=false",
    "trainer.eval_interval=2",
    "trainer.eval_temperature=0.6",
    "trainer.eval_max_tasks=48",
    "trainer.checkpoint_interval=0",
]
"""The evaluation samples as training does. The greedy score nears its ceiling within two steps of the first reward, so
it would measure only how soon that reward came."""
MIXED_TASKS_OF_EACH_KIND = 16
TRAINING_STAGES = ("roll out", "update", "sync", "record")
ALWAYS_PAYS = """#!/bin/sh
echo '{"reward": 3}' > /logs/verifier/reward.json
"""


@dataclass(frozen=True)
class Point:
    """A held-out score, and what the run had spent on training when it got it."""

    step: float
    tokens: float
    seconds: float
    score: float


def write_mixed_set(folder: Path) -> None:
    """Copy some of the demo's training tasks, and make a third of them trivial and a third impossible.

    A trivial task pays for any answer. An impossible one has the error message of another package.
    """
    source = export_builtin_tasks(Source(path="builtin:python-errors/train"))
    originals = sorted(path.parent for path in source.glob("*/task.toml"))
    chosen = random.Random(0).sample(originals, 3 * MIXED_TASKS_OF_EACH_KIND)
    tasks = [shutil.copytree(task, folder / task.name) for task in sorted(chosen)]
    for task in tasks[1::3]:
        (task / "tests/test.sh").write_text(ALWAYS_PAYS)
    impossible = tasks[2::3]
    messages = [(task / "instruction.md").read_text() for task in impossible]
    half = len(messages) // 2
    for task, message in zip(impossible, messages[half:] + messages[:half], strict=True):
        (task / "instruction.md").write_text(message)


def cpu_seconds(driver: psutil.Process) -> float:
    """The CPU time of a process and its descendants, with the descendants that have ended."""
    seconds = 0.0
    for process in [driver, *driver.children(recursive=True)]:
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def train_until(score: float, folder: RunFolder, overrides: list[str]) -> Counter[int]:
    """Run the demo until an evaluation reaches `score`. Returns the CPU seconds of each training step."""
    seconds: Counter[int] = Counter()
    spent = 0.0
    command = [sys.executable, "-m", "seatrial", "demo", f"run.dir={folder.path}", *overrides]
    with psutil.Popen(command, stdout=sys.stderr) as driver:
        while driver.poll() is None:
            if any(evaluation["avg_score"] >= score for evaluation in folder.evals()):
                driver.terminate()
                return seconds
            step = folder.steps_done() + 1
            is_training = folder.stage() in TRAINING_STAGES
            time.sleep(0.5)
            spent_before = spent
            spent = max(spent, cpu_seconds(driver))
            if is_training:
                seconds[step] += spent - spent_before
    if driver.returncode:
        sys.exit(f"The run in {folder.path} failed.")
    return seconds


def tokens_up_to(folder: RunFolder, step: int) -> int:
    """Every token that was sampled for the draws of the steps up to `step`, in any attempt, trained on or not."""
    batch = folder.batch(step)
    if batch is None:
        return 0
    training = [name for name in folder.episode_ids() if name.startswith("d")]
    drawn = [name for name in training if int(name[1:].partition("-")[0]) < batch.cursor]
    return sum(count_sampled(folder.episode(name).turns) for name in drawn)


def learning_curve(folder: RunFolder, seconds: Counter[int]) -> list[Point]:
    """The untrained model is not evaluated, to save time. It scores about 0.1, and counts as 0."""
    points = [Point(0, 0, 0, 0)]
    for evaluation in folder.evals():
        step = evaluation["step"]
        spent = sum(seconds[each] for each in range(1, step + 1))
        points.append(Point(step, tokens_up_to(folder, step), round(spent, 1), evaluation["avg_score"]))
    return points


def first_reaching(score: float, curve: list[Point]) -> Point:
    """Where the straight lines between the evaluations first rise to `score`."""
    for before, after in pairwise(curve):
        if before.score < score <= after.score:
            share = (score - before.score) / (after.score - before.score)
            return Point(
                step=before.step + share * (after.step - before.step),
                tokens=before.tokens + share * (after.tokens - before.tokens),
                seconds=before.seconds + share * (after.seconds - before.seconds),
                score=score,
            )
    sys.exit("A run never scored above 0, so there is nothing to compare.")


def measure(out: Path, name: str, score: float, overrides: list[str]) -> list[Point]:
    """Returns a run's learning curve. The curve is kept in `out`, and a run that has one there is not repeated."""
    kept = out / f"{name}.json"
    if not kept.exists():
        folder = RunFolder(out / name)
        shutil.rmtree(folder.path, ignore_errors=True)  # The CPU time of a run that was cut short is unknown.
        curve = learning_curve(folder, train_until(score, folder, overrides))
        kept.write_text(json.dumps([asdict(point) for point in curve]))
    return [Point(**point) for point in read_json(kept)]


def compare_arms(score: float, curves: dict[str, list[Point]]) -> dict[str, Any]:
    """One seed's result. If a run never reaches the score, the highest score that both have reached stands for it."""
    best = {arm: max(point.score for point in curve) for arm, curve in curves.items()}
    common = min(score, *best.values())
    plain = first_reaching(common, curves["plain"])
    ours = first_reaching(common, curves["ours"])
    return {
        "plain": asdict(plain),
        "ours": asdict(ours),
        "fell_short": [arm for arm in curves if best[arm] < score],
        "tokens_to_score": plain.tokens / ours.tokens,
        "time_to_score": plain.seconds / ours.seconds,
    }


def run_set(out: Path, name: str, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    settings = [*SETTINGS, *arguments.overrides]
    if name == "mixed":
        tasks = out / "mixed-tasks"
        if not tasks.exists():
            write_mixed_set(tasks)
        settings.append(f"data.train={tasks}")
    results = []
    for seed in arguments.seeds:
        curves = {}
        for arm, own_settings in ARMS.items():
            overrides = [*settings, *own_settings, f"run.seed={seed}"]
            curves[arm] = measure(out, f"{name}-{arm}-{seed}", arguments.score, overrides)
        results.append({"seed": seed, **compare_arms(arguments.score, curves)})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[4, 5, 6])
    parser.add_argument("--sets", nargs="+", choices=["demo", "mixed"], default=["demo", "mixed"])
    parser.add_argument("--score", type=float, default=1.5, help="the held-out score to reach, of 3")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep the runs here, and skip those that are done")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Threads that wait for each other would count as CPU time.
    result: dict[str, Any] = {"score": arguments.score, "ratios": {}, "spread": {}}
    with tempfile.TemporaryDirectory() as temporary:
        out = (arguments.out or Path(temporary)).absolute()
        out.mkdir(parents=True, exist_ok=True)
        for name in arguments.sets:
            result[name] = run_set(out, name, arguments)
            suffix = {"demo": "", "mixed": "_mixed"}[name]
            for key in ("tokens_to_score", "time_to_score"):
                by_seed = [each[key] for each in result[name]]
                result["ratios"][key + suffix] = statistics.geometric_mean(by_seed)
                result["spread"][key + suffix] = [min(by_seed), max(by_seed)]
    print(json.dumps(result, indent=None if arguments.json else 1))


if __name__ == "__main__":
    main()
