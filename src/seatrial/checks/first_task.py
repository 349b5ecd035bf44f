"""Tries one task in the real sandbox, with its real verifier and the real agent, before any GPU or model starts."""

import logging
from collections.abc import Sequence
from pathlib import Path

from seatrial.base.errors import SetupError
from seatrial.base.paths import display_path
from seatrial.checks.dispatch import run_agent_check, run_audit
from seatrial.checks.verdicts.cache import record_verdicts
from seatrial.checks.verdicts.findings import ORACLE_OUTPUT, VERIFIER_OUTPUT, CheckedTask, Finding
from seatrial.checks.verdicts.tables import write_verdicts_json
from seatrial.config import Config
from seatrial.rollout.pool import RolloutPool
from seatrial.runs.records import TaskRef
from seatrial.runs.store import RunStore

logger = logging.getLogger(__name__)

_WORKING = ("fine", "hackable")
_QUOTED_LINES = 20
_TASKS_TRIED = 3
"""If one task's first prompt does not fit, that task is too long. If this many in a row do not, the settings are."""


async def check_first_task(
    config: Config,
    store: RunStore,
    pool: RolloutPool,
    tasks: Sequence[TaskRef],
    *,
    tries_cheats: bool = False,
    json_file: Path | None = None,
) -> str:
    """Returns a text for the user. Raises a `SetupError`, which quotes the trial's output, if the task fails.

    A hackable task shows that the set-up works, so it gets a warning, and later runs leave it out.
    """
    checked = await _check(store, pool, tasks, tries_cheats)
    if json_file:
        write_verdicts_json(json_file, [checked])
    task = checked.task
    finding = checked.finding
    if finding.verdict not in _WORKING:
        raise _refusal(task, finding)
    store.record_oracle_reward(task, finding.oracle_reward)
    if finding.verdict == "fine":
        summary = f"First task, {task.name}: {finding.reason}"
        logger.info("%s", summary)
        return summary
    record_verdicts(config, [checked])
    summary = (
        f"The first task, {task.name}, is hackable: {finding.reason}\n  $ {finding.command}\n"
        "Training leaves it out, unless data.allow_hackable is true. `seatrial check --all` tries the other tasks too."
    )
    logger.warning("%s", summary)
    return summary


async def _check(store: RunStore, pool: RolloutPool, tasks: Sequence[TaskRef], tries_cheats: bool) -> CheckedTask:
    finding = await run_audit(pool, tasks[0], "check", tries_cheats=tries_cheats)
    if finding.verdict not in _WORKING or store.has_begun:  # A run's own rollouts show that its agent works.
        return CheckedTask(tasks[0], finding)
    return CheckedTask(tasks[0], finding, await _find_agent_problem(pool, tasks, finding.oracle_reward))


async def _find_agent_problem(
    pool: RolloutPool, tasks: Sequence[TaskRef], oracle_reward: float | None
) -> Finding | None:
    """Returns the agent's problem with the first task, unless that task is only longer than the next ones."""
    problems = []
    for task in tasks[:_TASKS_TRIED]:
        finding = await run_agent_check(pool, task, "check", oracle_reward)
        if finding is None:
            return None
        problems.append(finding)
        if finding.trial is None or finding.trial.outcome.cause != "prompt_too_long":
            break
        logger.warning("%s cannot be used: %s", task.name, finding.reason)
        oracle_reward = None  # It is known only for the first task.
    return problems[0]


def _refusal(task: TaskRef, finding: Finding) -> SetupError:
    folder = display_path(Path(task.path))
    lines = [f"The first task, {folder}, fails its check ({finding.verdict}): {finding.reason.strip()}"]
    if finding.trial is None:
        return SetupError(lines[0])
    for title, pattern in (("The solution's", ORACLE_OUTPUT), ("The verifier's", VERIFIER_OUTPUT)):
        output = finding.trial.output(pattern).strip().splitlines()[-_QUOTED_LINES:]
        if output:
            lines.append(f"{title} output ends:")
            lines += [f"  | {line[:300]}" for line in output]
    lines.append(
        f"The whole trial is in {display_path(finding.trial.folder)}. "
        "If only some tasks are broken, `seatrial check --all` finds them, and training then leaves them out."
    )
    return SetupError("\n".join(lines))
