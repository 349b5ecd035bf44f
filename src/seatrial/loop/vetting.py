"""Tries a task with its oracle and with an agent that does nothing, and says whether it is of use for training."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harbor.models.trial.config import AgentConfig

from seatrial.config import Config
from seatrial.data.task_folders import load_task
from seatrial.errors import SetupError
from seatrial.loop.active import ActiveRun
from seatrial.paths import shown
from seatrial.rollout.outcomes import CURES, classify
from seatrial.rollout.trials import run_trial
from seatrial.runs.records import Outcome, TaskRef
from seatrial.sandboxes.registry import unsupported

type Verdict = Literal["fine", "unsolvable", "free reward", "flaky", "cannot start", "needs network"]

_TASKS_NAMED = 5
_DOWNLOAD_FAILED = re.compile(
    r"could not resolve (host|')|temporary failure (in name resolution|resolving)|name or service not known"
    r"|network is unreachable|unable to resolve host|dns error|getaddrinfo (EAI_AGAIN|ENOTFOUND)"
    r"|failed to fetch:? `?http|tunnel (connection )?failed",
    re.IGNORECASE,
)
_NETWORK_CURE = (
    "Grant it one with sandbox.network=[build, verifier], or put what it needs into the task. "
    "On Snowflake, set sandbox.kwargs.egress_eai."
)


@dataclass(frozen=True)
class Attempt:
    outcome: Outcome
    trial: Path

    def output(self, pattern: str) -> str:
        return "".join(log.read_text(errors="replace") for log in sorted(self.trial.glob(pattern))[-1:])

    @property
    def failed_download(self) -> str:
        texts = [self.outcome.detail, self.output("**/verifier/test-stdout.txt"), self.output("**/agent/oracle.txt")]
        return next(
            (line.strip()[:200] for text in texts for line in text.splitlines() if _DOWNLOAD_FAILED.search(line)), ""
        )


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    reason: str
    evidence: Attempt | None = None


async def vet(run: ActiveRun, task: TaskRef, name: str, repeats: int = 1) -> Finding:
    folder = Path(task.path)
    has_oracle = any(folder.glob("solution/solve.*")) or any(folder.glob("steps/*/solution/solve.*"))
    idle = [await _try(run, task, f"{name}-nop{n or ''}", "nop") for n in range(repeats)]
    solved = [await _try(run, task, f"{name}-oracle{n or ''}", "oracle") for n in range(repeats if has_oracle else 0)]
    finding = _judge(idle, solved)
    # A verifier whose own downloads failed writes 0 for everyone. With no oracle, only its output tells.
    suspect = finding.evidence or idle[0]
    if (finding.verdict != "fine" or not solved) and not suspect.outcome.reward and (line := suspect.failed_download):
        return Finding("needs network", f"a download failed ({line}). {_NETWORK_CURE}", suspect)
    return finding


def _judge(idle: Sequence[Attempt], solved: Sequence[Attempt]) -> Finding:
    for attempts, who in ((idle, "an agent that does nothing"), (solved, "its oracle solution")):
        rewards = [attempt.outcome.reward for attempt in attempts]
        if len(set(rewards)) > 1:
            worst = min(attempts, key=lambda attempt: attempt.outcome.reward or 0)
            return Finding("flaky", f"{who} scores {' and then '.join(map(str, rewards))}.", worst)
        if None in rewards:
            outcome = attempts[0].outcome
            reason = f"with {who}, it ends in {outcome.cause}: {outcome.detail}\n{CURES.get(outcome.cause or '', '')}"
            return Finding("cannot start" if outcome.retryable else "unsolvable", reason, attempts[0])
    nothing = idle[0].outcome.reward or 0.0
    if not solved:
        reason = f"doing nothing scores {nothing:g}; there is no oracle solution to compare with."
        return Finding("free reward", reason, idle[0]) if nothing >= 1 else Finding("fine", reason)
    best = solved[0].outcome.reward or 0.0
    if best > nothing:
        return Finding("fine", f"the oracle scores {best:g}, and doing nothing {nothing:g}.")
    reason = f"its oracle solution scores {best:g}, and doing nothing scores {nothing:g}. Mend it, or the verifier."
    return Finding("free reward" if nothing > 0 else "unsolvable", reason, solved[0])


async def _try(run: ActiveRun, task: TaskRef, name: str, agent: str) -> Attempt:
    strict = run.config.rollout.model_copy(update={"on_verifier_error": "error"})
    for _ in range(strict.attempts):
        evidence = await run_trial(run.config, run.store, task, name, AgentConfig(name=agent))
        outcome = classify(evidence, strict, run.config.data.reward_key)
        if not outcome.retryable or outcome.cause == "sandbox_build":
            break
    return Attempt(outcome, run.store.trials / name)


def task_problems(config: Config, folders: Iterable[Path]) -> list[str]:
    """What can be seen to be wrong with tasks without running them."""
    broken: list[str] = []
    refused: dict[str, list[Path]] = defaultdict(list)
    for folder in folders:
        try:
            if reason := unsupported(config.sandbox, load_task(folder)):
                refused[reason].append(folder)
        except SetupError as error:
            broken.append(str(error))
    for reason, (first, *others) in refused.items():
        more = f" (nor {len(others)} more)" if others else ""
        cure = "" if config.sandbox.type == "snowflake" else " Set sandbox.type=docker."
        broken.append(f"the {config.sandbox.type} sandbox cannot run {shown(first)}{more}: {reason}.{cure}")
    if len(broken) > _TASKS_NAMED:
        rest = len(broken) - _TASKS_NAMED
        return [*broken[:_TASKS_NAMED], f"{rest} more. After `seatrial check --all`, training leaves such tasks out."]
    return broken
