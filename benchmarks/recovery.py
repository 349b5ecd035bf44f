"""Measures the share of a killed rollout's recorded turns that a resume recovers on fix tasks.

python benchmarks/recovery.py [--json] [--package NAME==VERSION | --tasks DIR] [--count 4] [--agent NAME]

The tasks come from `seatrial make-tasks`. The agent, the sandbox, the commands and pytest are real. The model follows a
script, in one of two orders that real trajectories have: it edits before it first runs the tests, or it runs them at
the start to see the failure. Each episode runs once to record its turns, and again in a later minute with all of them
offered. If the second run is served n turns, a kill after k turns would have recovered the smaller of k and n. The
share is taken over every k, since a kill is as likely at any turn. The verifier is left out, as it comes after them.
"""

import argparse
import asyncio
import difflib
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import tomlkit

sys.path.insert(0, str(Path(__file__).parents[1]))

from seatrial.base.telemetry import disable_telemetry
from seatrial.checks.replay.differences import find_differences
from seatrial.config import Config
from seatrial.data.sources import FIX_TASK_MARK
from seatrial.fix_tasks.grader.changes import read_changes
from seatrial.gateway.session import ServedModel
from seatrial.rollout.attempts import Attempt, AttemptResult, AttemptRunner, Rollout
from seatrial.rollout.recovery import open_journal
from seatrial.runs.records import TaskRef
from seatrial.runs.store import RunStore

AGENTS = {"mini-swe-agent": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", "shell": "exit"}
"""The agents that the script can play, each with the command that ends its episode."""
ORDERS = ("edit_first", "test_first")


def commands_for(task: Path, order: str) -> list[str]:
    """Return the commands with which a model might fix the task, knowing its solution."""
    path, fixed = next(iter(read_changes(task / "solution/fix.json").items()))
    buggy = read_changes(task / "environment/bug.json")[path]
    before, after = ((change.content or b"").decode().splitlines(keepends=True) for change in (buggy, fixed))
    patch = "".join(difflib.unified_diff(before, after, f"a/{path}", f"b/{path}"))
    line = int(re.findall(r"@@ -(\d+)", patch)[0])
    name = ["import", *re.findall(r"def (\w+)", "".join(before[: line + 3]))][-1]
    test_file = json.loads((task / FIX_TASK_MARK).read_text())["fail_to_pass"][0].partition("::")[0]
    run_tests = f"python -m pytest {test_file} 2>&1 | tail -n 25"
    look_around = ["ls -la", "git log --oneline | head -n 5 && git status", "find . -name '*.py' | head -n 40"]
    read_code = [
        f"grep -rn {name} --include='*.py' . | head -n 30",
        f"nl -ba {path} | sed -n '{max(1, line - 20)},{line + 30}p'",
        f"sed -n '1,40p' {test_file}",
    ]
    edit = [f"printf %s {shlex.quote(patch)} | git apply", f"python -m py_compile {path} && echo compiled"]
    check = [run_tests, "git diff", "git status --short"]
    if order == "test_first":
        return [*look_around, run_tests, *read_code, *edit, *check]
    return [*look_around, *read_code, *edit, *check]


def scripted(agent: str, commands: list[str]) -> ServedModel:
    """Return a model that answers with the commands in order. The caller may change the list between rollouts."""
    from tests.support.models import published_template
    from tests.support.scripted import scripted_model

    def reply(prompt: str, _: object) -> str:
        command = [*commands, AGENTS[agent]][prompt.count("<|im_start|>assistant") - 1]
        if agent == "shell":
            return command
        return f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'command': command}})}\n</tool_call>"

    return scripted_model(reply, published_template("qwen2_5"), context_tokens=200_000)


def without_verifier(task: Path, folder: Path) -> TaskRef:
    """Return a copy of the task whose verifier does nothing. Its environment is the same, and so is built once."""
    copy = shutil.copytree(task, folder / task.name)
    settings = tomlkit.loads((copy / "task.toml").read_text())
    settings.pop("verifier", None)
    (copy / "task.toml").write_text(tomlkit.dumps(settings))
    (copy / "tests/test.sh").write_text("#!/bin/sh\necho 0 > /logs/verifier/reward.txt\n")
    return TaskRef(task.name, str(copy), task.name, task.name)


async def measure(tasks: Sequence[Path], agent: str, work: Path, *, waits: bool = True) -> dict[str, Any]:
    """`waits` lets the clock reach a new minute before the second runs, so that a time in `ls -l` cannot pass."""
    limits = {"max_turns": 20, "max_tokens": 8000}
    config = Config(
        model={"name": "script"}, data={"train": "-"}, run={"dir": work / "run"}, agent={"name": agent}, rollout=limits
    )
    commands: list[str] = []
    model = scripted(agent, commands)
    store = RunStore(config)
    runner = await AttemptRunner.start(config, store, model)

    async def attempt(rollout: Rollout, order: str, number: int) -> AttemptResult:
        commands[:] = commands_for(Path(rollout.task.path), order)
        journal = open_journal(store, config, rollout)
        result = await runner.run(Attempt(rollout, f"{rollout.name}-a{number}", journal.read()), journal.append)
        if len(result.turns) != len(commands) + 1:
            sys.exit(f"{rollout.name} did not follow its script: {result.facts}")
        return result

    try:
        plays = []
        for task in tasks:
            reference = without_verifier(task, work / "tasks")
            plays += [(Rollout(f"{task.name}-{order}", reference, 1.0, 0), order) for order in ORDERS]
        firsts = [await attempt(rollout, order, 1) for rollout, order in plays]
        if waits:
            await asyncio.sleep(60 - time.time() % 60)
        seconds = [await attempt(rollout, order, 2) for rollout, order in plays]
    finally:
        await runner.stop()
        store.close("completed")

    episodes = []
    for (rollout, order), first, second in zip(plays, firsts, seconds, strict=True):
        differences = find_differences(first.turns, second.turns, range(len(first.turns)), model.chat.decode)
        changed = [line for difference in differences[:1] for line in difference.diff if line[0] in "+-"]
        episode = {"task": rollout.task.name, "order": order, "turns": len(first.turns)}
        episodes.append(episode | {"served": second.counts["turns_recovered"], "first_difference": changed[:4]})
    ratios = {"turns_recovered": recovered_share(episodes)}
    for order in ORDERS:
        ratios[f"turns_recovered_{order}"] = recovered_share([each for each in episodes if each["order"] == order])
    return {"ratios": ratios, "agent": agent, "episodes": episodes}


def recovered_share(episodes: Sequence[dict[str, Any]]) -> float:
    """Of the turns that were recorded at a kill, over a kill after each turn of each episode."""
    kills = [(recorded, each["served"]) for each in episodes for recorded in range(1, each["turns"] + 1)]
    return round(sum(min(kill) for kill in kills) / sum(recorded for recorded, _ in kills), 3)


def make_tasks(package: str, count: int, work: Path) -> Path:
    from benchmarks.make_tasks import source_folder

    command = ["make-tasks", source_folder(package, work), work / "made", "--count", str(count)]
    subprocess.run([sys.executable, "-m", "seatrial", *command], stdout=sys.stderr, check=True)
    return work / "made"


def main() -> None:
    disable_telemetry()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--package", default="tinydb==4.8.2", help="What to make the tasks from.")
    parser.add_argument("--tasks", type=Path, help="A folder of fix tasks to use instead.")
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--agent", choices=AGENTS, default="mini-swe-agent")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, redirect_stdout(sys.stderr):
        folder = options.tasks or make_tasks(options.package, options.count, Path(work))
        tasks = sorted(file.parent for file in folder.glob("*/task.toml"))[: options.count]
        if not tasks:
            sys.exit(f"{folder} has no tasks.")
        result = asyncio.run(measure(tasks, options.agent, Path(work)))
    print(json.dumps(result, indent=None if options.json else 1))


if __name__ == "__main__":
    main()
