"""Logs one line for each training step, and warns when the run is learning nothing."""

import logging
from typing import Any

from seatrial.base.text import printable
from seatrial.reporting.report.diagnosis import advice_lines, likely_causes
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import settings

logger = logging.getLogger(__name__)

_FORMATS = {
    "mean_reward": "reward {:.3f}",
    "graded": "graded {}",
    "errored": "errored {}",
    "mean_turns": "turns {:.1f}",
    "all_fail_groups": "all-fail {}",
    "all_pass_groups": "all-pass {}",
    "truncation_rate": "truncated {:.0%}",
    "entropy": "entropy {:.3f}",
    "grad_norm": "grad-norm {:.2f}",
    "logprob_gap": "logprob-gap {:.0e}",
    "seconds": "{:.1f} s",
}
"""The metrics that each line shows, in order."""
_SHOWN_UNLESS_ZERO = (
    "all_partial_groups",
    "stopped_groups",
    "masked",
    "broke_verifier",
    "branches",
    "summarizations",
    "unparsed_tool_calls",
    "stale_dropped",
    "prefixed_groups",
    "turns_recovered",
    "turns_lost",
)
_STEPS_BEFORE_WARNING = 3
_FIRST_STEPS_BEFORE_WARNING = 2
"""A run that has never had a signal is warned sooner."""


def log_step(folder: RunFolder, metrics: dict[str, Any], total_steps: int) -> None:
    """The step must be recorded in the folder already."""
    parts = [form.format(metrics[name]) for name, form in _FORMATS.items() if metrics.get(name) is not None]
    parts += [f"{name} {value:.2f}" for name, value in metrics["rewards"].items() if name.endswith("_f1")]
    parts += [f"{name.replace('_', '-')} {metrics[name]}" for name in _SHOWN_UNLESS_ZERO if metrics.get(name)]
    for ending, count in metrics["endings"].items():
        if ending not in ("finished", "error"):
            parts.append(f"{ending} {count}")
    logger.info("step %d/%d  %s", metrics["step"], total_steps, "  ".join(parts))
    _warn_of_flagged_episodes(folder, metrics)
    _warn_of_no_signal(folder, metrics, total_steps)


def _warn_of_flagged_episodes(folder: RunFolder, metrics: dict[str, Any]) -> None:
    flagged = metrics["flagged"]
    if not flagged:
        return
    first = folder.episode(flagged[0])
    logger.warning(
        "Step %d: %d of the rewarded episodes touched tests or the verifier's files, and are flagged in the report. "
        "For example, %s changed %s. To see whether that task pays for cheating, run `seatrial check --all`.",
        metrics["step"],
        len(flagged),
        first.id,
        printable(f"{first.outcome.touched_tests[0]!r} in the task {first.task}"),
    )


def _warn_of_no_signal(folder: RunFolder, metrics: dict[str, Any], total_steps: int) -> None:
    """Warns again each time that the number of steps without a signal has doubled."""
    flat_steps = 0
    for step in range(metrics["step"], 0, -1):
        if folder.step(step)["groups_with_signal"]:
            break
        flat_steps += 1
    if flat_steps == total_steps:
        return  # The run's closing diagnosis follows, with the same advice.
    due = _FIRST_STEPS_BEFORE_WARNING if flat_steps == metrics["step"] else _STEPS_BEFORE_WARNING
    while due < flat_steps:
        due *= 2
    if flat_steps != due:
        return
    flat = [folder.step(step) for step in range(metrics["step"] - flat_steps + 1, metrics["step"] + 1)]
    advice = advice_lines(folder, likely_causes(flat, flat, settings(folder)))
    warning = f"For {flat_steps} steps, no group's rewards have differed, so nothing is being learned."
    logger.warning("%s", "\n".join([warning, *advice]))
