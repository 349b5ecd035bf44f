"""Measures how long the report of a large run takes to write, to open and to use, against one a tenth of its size.

python benchmarks/report.py [--json] [--episodes 50000] [--keep DIR]

The run folders are made up. It needs Chromium.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser
from tokenizers import Tokenizer, decoders, models

from seatrial.base.files import write_json
from seatrial.config import Config
from seatrial.reporting.metrics import eval_metrics, group_metrics, step_metrics
from seatrial.reporting.report import write_report
from seatrial.runs.episodes import Episode
from seatrial.runs.folder import FORMAT
from seatrial.runs.records import BatchRecord, Outcome

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.browser import browser, visit

GROUP_SIZE = 8
GROUPS_PER_STEP = 12
EPISODES_PER_TRAINING_TASK = 16
EPISODES_PER_HELD_OUT_TASK = 50
ERROR_RATE = 0.02
WORDS = [
    " def",
    " self",
    ".path",
    "(name",
    "):\n   ",
    " return",
    " if",
    " <",
    " None",
    " 'x'",
    " import",
    "\n",
    " =",
    " 0",
]
OPENINGS = 3


class MadeUpRun:
    """A run in which each task has its own difficulty, and the model improves.

    Evaluation episodes have 10,000 tokens, more than the page shows of one. Training episodes have 500, to spare the
    disk: the report reads only the start of an episode's file, unless it shows that episode.
    """

    def __init__(self, path: Path, episodes: int) -> None:
        self._path = path
        self._random = random.Random(0)
        held_out = max(2, episodes // EPISODES_PER_HELD_OUT_TASK)
        self._steps = max(1, (episodes - 2 * held_out) // (GROUP_SIZE * GROUPS_PER_STEP))
        self._held_out = self._tasks("held", held_out)
        self._training = self._tasks("train", max(1, episodes // EPISODES_PER_TRAINING_TASK))
        self._turns = {"d": self._turns_json(2, 250), "e": self._turns_json(10, 1000)}

    def write(self) -> None:
        (self._path / "episodes").mkdir(parents=True)
        config = Config.model_validate({"model": {"name": "made-up"}, "data": {"train": "tasks"}})
        self._record("config.json", config.model_dump(mode="json"))
        self._record("run.json", {"format": FORMAT, "id": "0" * 32, "state": "completed"})
        tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}))
        tokenizer.decoder = decoders.Fuse()
        tokenizer.save(str(self._path / "tokenizer.json"))
        for step in range(1, self._steps + 1):
            self._write_step(step)
        for step in (0, self._steps):
            names = {f"e{step:06}-t{number:05}": task for number, task in enumerate(self._held_out)}
            groups = [self._write_group(name, task, step, size=1) for name, task in names.items()]
            self._record(f"evals/{step:06}.json", {"step": step, **eval_metrics(groups), "seconds": 600})

    def _tasks(self, prefix: str, count: int) -> list[tuple[str, float]]:
        return [
            (f"{prefix}__repo{number % 40}-{number:05}", self._random.uniform(-0.5, 0.8)) for number in range(count)
        ]

    def _turns_json(self, count: int, tokens: int) -> str:
        def some_tokens(length: int) -> list[int]:
            return self._random.choices(range(len(WORDS)), k=length)

        turns = [
            {"prompt": some_tokens(tokens * 4 // 5), "sampled": some_tokens(tokens // 5), "shared": number * tokens}
            | {"logprobs": [-0.5] * (tokens // 5), "finish_reason": "stop", "version": 0}
            for number in range(count)
        ]
        return json.dumps(turns)

    def _write_step(self, step: int) -> None:
        draws = range((step - 1) * GROUPS_PER_STEP, step * GROUPS_PER_STEP)
        tasks = [self._training[draw % len(self._training)] for draw in draws]
        groups = [
            self._write_group(f"d{draw:07}", task, step, GROUP_SIZE) for draw, task in zip(draws, tasks, strict=True)
        ]
        advantages = {}
        for group in groups:
            rewards = {each.id: each.outcome.reward for each in group if each.outcome.reward is not None}
            mean = statistics.fmean(rewards.values())
            advantages |= {name: reward - mean for name, reward in rewards.items()}
        batch = BatchRecord(step, [[each.id for each in group] for group in groups], advantages, 1e-6, draws.stop, 90)
        recorded = {name: value for name, value in asdict(batch).items() if value is not None}
        self._record(f"batches/{step:06}.json", recorded)
        metrics = {"step": step, **step_metrics(groups), **group_metrics(groups, advantages, {}), "optimizer_steps": 1}
        self._record(f"steps/{step:06}.json", metrics | {"rollout_seconds": 90, "update_seconds": 30, "seconds": 120})

    def _write_group(self, name: str, task: tuple[str, float], step: int, size: int) -> list[Episode]:
        task_name, ease = task
        group = []
        for member in range(size):
            reward = float(self._random.random() < ease + 0.3 * step / self._steps)
            outcome = Outcome("finished", reward, {"reward": reward})
            if self._random.random() < ERROR_RATE:
                outcome = Outcome("error", cause="sandbox", detail="The sandbox ended before its command did.")
            episode = Episode(f"{name}-m{member:02}", 1, task_name, 0, outcome, (), 60)
            text = json.dumps(episode.to_json()).replace('"turns": []', f'"turns": {self._turns[name[0]]}')
            (self._path / "episodes" / f"{episode.id}.json").write_text(text)
            group.append(episode)
        return group

    def _record(self, name: str, values: dict[str, Any]) -> None:
        write_json(self._path / name, values, sync=False)


def timed(work: Callable[[], object], cpu_seconds: Callable[[], float]) -> dict[str, float]:
    wall = time.monotonic()
    cpu = cpu_seconds()
    work()
    return {"seconds": round(time.monotonic() - wall, 3), "cpu_seconds": round(cpu_seconds() - cpu, 3)}


def measure_page(chromium: Browser, page_file: Path) -> dict[str, dict[str, float]]:
    """Each time runs until the result has been painted. The CPU time is that of Chromium's renderers."""
    session = chromium.new_browser_cdp_session()

    def cpu_seconds() -> float:
        processes = session.send("SystemInfo.getProcessInfo")["processInfo"]
        return float(sum(each["cpuTime"] for each in processes if each["type"] == "renderer"))

    with visit(chromium, "about:blank") as seen:
        page = seen.page

        def until_painted(action: Callable[[], object], selector: str) -> dict[str, float]:
            def work() -> None:
                action()
                page.wait_for_selector(selector)
                page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

            return timed(work, cpu_seconds)

        times = {
            "open": until_painted(lambda: page.goto(page_file.as_uri()), "#opening"),
            "table": until_painted(lambda: page.click("nav >> text=Tasks"), "#task-table tbody tr"),
            "sort": until_painted(lambda: page.click("#task-table >> text=Pass rate"), "th[aria-sort]"),
        }
        page.click("#task-table >> text=Change")
        times["task"] = until_painted(lambda: page.click("#task-table tbody a >> nth=0"), ".episode .turns")
        if seen.problems:
            sys.exit(f"The page has problems: {seen.problems}")
    return times


def measure(chromium: Browser, folder: Path, episodes: int) -> dict[str, Any]:
    MadeUpRun(folder, episodes).write()
    # A run keeps its index of episodes up to date, so only a folder of an earlier version lacks one.
    without_index = timed(lambda: write_report(folder), time.process_time)
    with_index = timed(lambda: write_report(folder), time.process_time)
    page_file = folder / "report.html"
    visits = [measure_page(chromium, page_file) for _ in range(OPENINGS)]
    medians = {
        action: {unit: statistics.median(each[action][unit] for each in visits) for unit in times}
        for action, times in visits[0].items()
    }
    return {
        "episodes": len(list(folder.glob("episodes/*.json"))),
        "page_mb": round(page_file.stat().st_size / 1e6, 2),
        "write_without_index": without_index,
        "write": with_index,
        **medians,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the result on one line")
    parser.add_argument("--episodes", type=int, default=50_000, help="about how many episodes the larger run has")
    parser.add_argument("--keep", type=Path, help="a new folder to write the runs into, which is kept")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, browser() as chromium:
        folder = (arguments.keep or Path(temporary)).absolute()
        small = measure(chromium, folder / "small", arguments.episodes // 10)
        large = measure(chromium, folder / "large", arguments.episodes)
    ratios = {
        "size_10x": large["page_mb"] / small["page_mb"],
        "open_10x": large["open"]["cpu_seconds"] / small["open"]["cpu_seconds"],
        "write_10x": large["write"]["cpu_seconds"] / small["write"]["cpu_seconds"],
        "write_with_index": large["write"]["cpu_seconds"] / large["write_without_index"]["cpu_seconds"],
    }
    print(json.dumps({"runs": [small, large], "ratios": ratios}, indent=None if arguments.json else 1))


if __name__ == "__main__":
    main()
