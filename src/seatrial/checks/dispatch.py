"""Runs a task's checks where the run's rollouts run: in this process, or on a worker."""

from dataclasses import replace
from functools import partial

from seatrial.checks.agent_check import find_agent_problem
from seatrial.checks.audit import audit_task
from seatrial.checks.verdicts.findings import Finding
from seatrial.rollout.pool import RolloutPool
from seatrial.rollout.workbench import Workbench
from seatrial.runs.records import TaskRef


async def run_audit(pool: RolloutPool, task: TaskRef, name: str, repeats: int = 1, *, tries_cheats: bool) -> Finding:
    """Returns what `audit_task` finds."""
    finding = await pool.run_check(partial(_audit, repeats, tries_cheats), task, name)
    return _with_drivers_trial(finding, pool)


async def run_agent_check(pool: RolloutPool, task: TaskRef, name: str, oracle_reward: float | None) -> Finding | None:
    """Returns what `find_agent_problem` finds."""
    finding = await pool.run_check(partial(find_agent_problem, oracle_reward=oracle_reward), task, name)
    if finding is None:
        return None
    return _with_drivers_trial(finding, pool)


async def _audit(repeats: int, tries_cheats: bool, workbench: Workbench, task: TaskRef, name: str) -> Finding:
    return await audit_task(workbench.config, workbench.store, task, name, repeats, tries_cheats=tries_cheats)


def _with_drivers_trial(finding: Finding, pool: RolloutPool) -> Finding:
    """A worker names its own trial folder, which has since moved to the run folder."""
    if finding.trial is None:
        return finding
    return replace(finding, trial=replace(finding.trial, folder=pool.trials_dir / finding.trial.folder.name))
