"""The CPU time of one rollout apart from its sampling: the demo's tasks and agent, in the local sandbox."""

import asyncio
import os
import tempfile
from pathlib import Path
from typing import Any

import yaml

import seatrial
from seatrial.config.sections import Source
from seatrial.data.python_errors import export_builtin_tasks
from seatrial.data.task_folders import task_folders

TASKS = 4
GROUP_SIZE = 8
_SEARCH = 'git grep -piF "must be"'
_SUBMIT = "submit a.py f"


def rollout_cpu() -> dict[str, Any]:
    """Compares episodes of ten turns with the demo's, which have two."""
    demo = yaml.safe_load(Path(seatrial.__file__).with_name("demo.yaml").read_text())
    tasks = list(task_folders(export_builtin_tasks(Source(path=demo["data"]["train"]))))
    tasks = tasks[:: len(tasks) // TASKS][:TASKS]
    milliseconds = {turns: asyncio.run(_milliseconds(demo, tasks, turns)) for turns in (2, 10)}
    ratio = sum(milliseconds[10].values()) / sum(milliseconds[2].values())
    return {"milliseconds_by_turns": milliseconds, "ratio": ratio}


async def _milliseconds(demo: dict[str, Any], tasks: list[Path], turns: int) -> dict[str, int]:
    """Returns a rollout's mean CPU time. One earlier rollout of each task builds its layers, and is not counted."""
    from tests.support.scripted import in_order, rollouts, scripted_model, scripted_runtime  # This imports torch.

    example_replies = [each["content"] for each in demo["agent"]["kwargs"]["examples"] if each["role"] == "assistant"]
    model = scripted_model(in_order(*example_replies, *[_SEARCH] * (turns - 1), _SUBMIT))
    groups = [rollouts(task, 1 + GROUP_SIZE) for task in tasks]
    sections = {"agent": demo["agent"], "sandbox": demo["sandbox"], "rollout": {"max_turns": turns, "concurrency": 8}}
    with tempfile.TemporaryDirectory() as folder:
        async with scripted_runtime(Path(folder, "run"), model, **sections) as pool:
            await pool.collect([group[:1] for group in groups], "building")
            before = os.times()
            episodes = await pool.collect([group[1:] for group in groups], "measuring")
            after = os.times()
    assert {(len(each.turns), each.outcome.ending) for group in episodes for each in group} == {(turns, "finished")}
    seconds = {
        "driver": after.user + after.system - before.user - before.system,
        "sandbox": after.children_user + after.children_system - before.children_user - before.children_system,
    }
    return {name: round(1000 * total / (TASKS * GROUP_SIZE)) for name, total in seconds.items()}
