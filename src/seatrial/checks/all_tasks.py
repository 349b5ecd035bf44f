"""`seatrial check --all`: audits every task, and reports those that cannot teach."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

from seatrial.base.errors import SetupError
from seatrial.base.progress import Progress
from seatrial.checks.dispatch import run_agent_check, run_audit
from seatrial.checks.task_problems import find_problems
from seatrial.checks.verdicts.cache import is_usable, record_verdicts
from seatrial.checks.verdicts.findings import CheckedTask, Finding
from seatrial.checks.verdicts.tables import summary_lines, write_csv, write_verdicts_json
from seatrial.config import Config
from seatrial.rollout.pool import RolloutPool
from seatrial.runs.records import TaskRef
from seatrial.runs.store import RunStore

logger = logging.getLogger(__name__)


async def check_all_tasks(
    config: Config,
    store: RunStore,
    pool: RolloutPool,
    tasks: Sequence[TaskRef],
    repeats: int,
    json_file: Path | None = None,
) -> list[str]:
    """Writes `tasks.csv`, and caches the verdicts so that training leaves out the bad tasks. Returns a summary."""
    problems = await asyncio.to_thread(find_problems, config, [Path(task.path) for task in tasks])
    slots = asyncio.Semaphore(config.rollout.concurrency)

    async def check(task: TaskRef, name: str) -> CheckedTask:
        async with slots:
            if Path(task.path) in problems:
                checked = CheckedTask(task, Finding("cannot start", str(problems[Path(task.path)])))
            else:
                checked = await _check_task(config, pool, task, name, repeats)
        progress.advance()
        return checked

    with Progress("checking tasks", len(tasks)) as progress:
        async with asyncio.TaskGroup() as group:
            running = [group.create_task(check(task, f"check-{number}")) for number, task in enumerate(tasks)]
    results = [each.result() for each in running]

    # Every run finds by itself the problems that show without a trial, so those need no place in the cache.
    await asyncio.to_thread(record_verdicts, config, [each for each in results if Path(each.task.path) not in problems])
    table = store.path / "tasks.csv"
    write_csv(table, results)
    if json_file:
        write_verdicts_json(json_file, results)
    lines = summary_lines(config, results, table)
    if not any(is_usable(each.finding.verdict, config) for each in results):
        raise SetupError("\n".join(["No task is fine.", *lines]))
    for line in lines:
        logger.info("%s", line)
    return lines


async def _check_task(config: Config, pool: RolloutPool, task: TaskRef, name: str, repeats: int) -> CheckedTask:
    finding = await run_audit(pool, task, name, repeats, tries_cheats=True)
    if not is_usable(finding.verdict, config):
        return CheckedTask(task, finding)
    agent_problem = await run_agent_check(pool, task, name, finding.oracle_reward)
    if agent_problem is None:
        return CheckedTask(task, finding)
    return CheckedTask(task, finding, agent_problem)
