"""Measures how often `seatrial compare` is right, on simulated models whose true difference is known.

python benchmarks/comparison.py [--trials N] [--json]

Each trial draws new tasks and new samples. The baseline is Student's paired interval on the same rewards.
"""

import argparse
import itertools
import json
import math
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import numpy as np

from seatrial.reporting.comparison.paired import detectable_difference, paired_difference, student_quantile

TASK_SETS = {"even": (1, 1), "rare": (2, 48), "polarised": (0.2, 0.6), "partial credit": (2, 3)}
"""The Beta distribution of the tasks' mean rewards under model A. Rewards are 0 or 1, except with partial credit."""
GAINS = {"none": (0, 0), "every task": (1, 0.2), "few tasks": (0.1, 1)}
"""The share of the tasks on which model B is better, and how much of the way to 1 it gains on those."""
SAMPLES = ((1, 1), (8, 8), (1, 8))
TASK_COUNTS = (3, 10, 30, 100)


@dataclass(frozen=True)
class Case:
    task_set: str
    gain: str
    samples: tuple[int, int]
    tasks: int


def draw_rewards(rng: np.random.Generator, means: np.ndarray, samples: int, task_set: str) -> np.ndarray:
    """A row of rewards for each task. Partial credit is the share of five checks that pass."""
    checks = 5 if task_set == "partial credit" else 1
    return rng.binomial(checks, means[:, None], (len(means), samples)) / checks


def simulate(case: Case, trials: int, rng: np.random.Generator) -> dict[str, float]:
    """How often each interval holds the true difference, and how often it leaves out 0."""
    alpha, beta = TASK_SETS[case.task_set]
    share, gain = GAINS[case.gain]
    true_difference = share * gain * beta / (alpha + beta)
    outcomes: dict[str, list[bool]] = {"covers": [], "finds": [], "student_covers": [], "student_finds": []}
    for _ in range(trials):
        means_a = rng.beta(alpha, beta, case.tasks)
        means_b = means_a + (rng.random(case.tasks) < share) * gain * (1 - means_a)
        a = draw_rewards(rng, means_a, case.samples[0], case.task_set)
        b = draw_rewards(rng, np.minimum(means_b, 1), case.samples[1], case.task_set)
        names = [str(number) for number in range(case.tasks)]
        result = paired_difference(dict(zip(names, a.tolist(), strict=True)), dict(zip(names, b.tolist(), strict=True)))
        assert result is not None
        outcomes["covers"].append(result.interval[0] <= true_difference <= result.interval[1])
        outcomes["finds"].append(result.verdict != "no clear difference")

        differences = b.mean(axis=1) - a.mean(axis=1)
        margin = student_quantile(case.tasks - 1) * differences.std(ddof=1) / math.sqrt(case.tasks)
        outcomes["student_covers"].append(abs(differences.mean() - true_difference) <= margin)
        outcomes["student_finds"].append(abs(differences.mean()) > margin)
    return {name: fmean(values) for name, values in outcomes.items()}


def power_at_detectable_difference(tasks: int, samples: int, trials: int, rng: np.random.Generator) -> float:
    """How often `compare` finds the gain that `detectable_difference` names, which must be below a half."""
    gain = detectable_difference(tasks, samples)
    assert gain is not None and gain < 0.5
    names = [str(number) for number in range(tasks)]
    found = 0
    for _ in range(trials):
        means = rng.random(tasks)
        a = draw_rewards(rng, means, samples, "even").tolist()
        b = draw_rewards(rng, means + 2 * gain * (1 - means), samples, "even").tolist()
        result = paired_difference(dict(zip(names, a, strict=True)), dict(zip(names, b, strict=True)))
        found += result is not None and result.verdict == "better"
    return found / trials


def summarize(rows: list[dict[str, Any]]) -> dict[str, float]:
    equal = [row for row in rows if row["gain"] == "none"]
    planted = [row for row in rows if row["gain"] != "none"]
    ratios = {}
    for method in ("", "student_"):
        ratios[f"{method}false_alarms_mean"] = fmean(row[f"{method}finds"] for row in equal)
        ratios[f"{method}false_alarms_worst"] = max(row[f"{method}finds"] for row in equal)
        ratios[f"{method}coverage_mean"] = fmean(row[f"{method}covers"] for row in planted)
        ratios[f"{method}coverage_worst"] = min(row[f"{method}covers"] for row in planted)
        ratios[f"{method}power_mean"] = fmean(row[f"{method}finds"] for row in planted)
    return {name: round(value, 3) for name, value in ratios.items()}


def measure(trials: int, task_counts: tuple[int, ...] = TASK_COUNTS) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    cases = itertools.starmap(Case, itertools.product(TASK_SETS, GAINS, SAMPLES, task_counts))
    rows = [asdict(case) | simulate(case, trials, rng) for case in cases]
    sizes = itertools.product((20, 100), (1, 8))
    return {
        "ratios": summarize(rows),
        "by_tasks": {count: summarize([row for row in rows if row["tasks"] == count]) for count in task_counts},
        "power_at_detectable_difference": {
            f"{tasks}x{samples}": power_at_detectable_difference(tasks, samples, trials, rng)
            for tasks, samples in sizes
        },
        "cases": rows,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help="trials of each case")
    parser.add_argument("--json", action="store_true", help="print the result on one line, with every case")
    arguments = parser.parse_args()
    report = measure(arguments.trials)
    if arguments.json:
        print(json.dumps(report))
    else:
        del report["cases"]
        print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
