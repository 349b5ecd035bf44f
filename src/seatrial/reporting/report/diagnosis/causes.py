"""The causes that a run's metrics can show, each with the settings that answer it."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from seatrial.config.keys import all_keys
from seatrial.runs.reading import MetricsRecord, series, tally, total
from seatrial.trainer.algorithms.losses import loss_options

_AUDIT = ("check", "--all")
_PREVIEW = ("preview",)
_LIMITS = {
    "max_turns": "ran out of turns",
    "context": "ran out of context",
    "time": "ran out of time",
    "sandbox_limit": "hit a limit of the sandbox",
    "no_answer": "gave no valid answer",
}
_LONGEST_DEFAULT_CONTEXT = 32768
_DEFAULT_TIMEOUT_SECONDS = 1800
_USUAL_MEMORY_MB = 4096


@dataclass(frozen=True)
class LikelyCause:
    """One thing in the metrics that may explain the reward, and what the user can do about it."""

    symptom: str
    advice: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The new settings to train with, by dotted key."""
    look: tuple[str, ...] = ()
    """The verb and the options of a command that shows more of the cause."""
    keep_weights: bool = True
    """False if the run's updates have done harm, so that a new run should not build on them."""


def likely_causes(
    recent: Sequence[MetricsRecord], all_steps: Sequence[MetricsRecord], config: MetricsRecord
) -> list[LikelyCause]:
    """The faults of the rollouts come first, because they often explain why groups have no signal."""
    return [
        *_rollout_causes(recent, config),
        *_group_causes(recent, config),
        *_update_causes(recent, all_steps, config),
    ]


def updates_too_large(config: MetricsRecord) -> LikelyCause:
    rate = _setting(config, "trainer.learning_rate")
    return LikelyCause(
        "The updates may be too large.",
        f"Lower trainer.learning_rate (now {rate:g}).",
        _scaled(config, "trainer.learning_rate", 0.3),
        keep_weights=False,
    )


def updates_too_small(config: MetricsRecord) -> LikelyCause:
    rate = _setting(config, "trainer.learning_rate")
    return LikelyCause(
        "No metric shows a fault, so the updates may be too small or too few to show through the noise.",
        f"Raise trainer.learning_rate (now {rate:g}), trainer.max_training_steps or rollout.tasks_per_step.",
        _scaled(config, "trainer.learning_rate", 3),
    )


def _group_causes(steps: Sequence[MetricsRecord], config: MetricsRecord) -> Iterator[LikelyCause]:
    """Yields a cause if most groups had equal rewards, which give no gradient."""
    failed = total(steps, "all_fail_groups")
    partial = total(steps, "all_partial_groups")
    passed = total(steps, "all_pass_groups")
    without_signal = failed + partial + passed
    groups = without_signal + total(steps, "groups_with_signal")
    if not groups or without_signal < 0.75 * groups:
        return
    symptom = f"{without_signal / groups:.0%} of recent groups gave no gradient"
    signal_groups = max(_setting(config, "rollout.min_signal_groups"), _setting(config, "rollout.tasks_per_step") // 4)
    more_draws = {"rollout.min_signal_groups": signal_groups + 1}
    if failed >= max(partial, passed):
        yield LikelyCause(
            f"{symptom}, mostly because every rollout failed.",
            "Audit the tasks. If they are sound, put easier ones in data.train, set data.warm_start or "
            "rollout.prefixes, or try more rollouts with rollout.group_size and rollout.min_signal_groups.",
            _scaled(config, "rollout.group_size", 2) | more_draws,
            look=_AUDIT,
        )
    elif partial >= passed:
        yield LikelyCause(
            f"{symptom}, mostly because every rollout earned the same part of the reward.",
            "Raise rollout.temperature and rollout.min_signal_groups, or set data.warm_start.",
            _scaled(config, "rollout.temperature", 1.25) | more_draws,
        )
    else:
        yield LikelyCause(
            f"{symptom}, mostly because every rollout passed.",
            "Put harder tasks in data.train, or draw more tasks with rollout.min_signal_groups.",
            more_draws,
        )


def _rollout_causes(steps: Sequence[MetricsRecord], config: MetricsRecord) -> Iterator[LikelyCause]:
    """Yields the causes that lie in the rollouts: errors, truncated turns, limits, masking and malformed tool calls."""
    errored = total(steps, "errored")
    graded = total(steps, "graded")
    rollouts = errored + graded
    if not rollouts:
        return

    if errored >= 0.1 * rollouts:
        symptom = f"{errored / rollouts:.0%} of recent rollouts errored"
        errors = tally(steps, "errors")
        if errors:
            commonest, _ = errors.most_common(1)[0]
            symptom += f", most often with {commonest}"
        yield LikelyCause(
            f"{symptom}.",
            "Audit the tasks to find broken ones. For transient faults, raise rollout.attempts and lower "
            "rollout.concurrency.",
            _scaled(config, "rollout.attempts", 2) | _scaled(config, "rollout.concurrency", 0.5),
            look=_AUDIT,
        )

    truncation_rate = _mean(steps, "truncation_rate")
    if truncation_rate >= 0.2:
        yield LikelyCause(
            f"{truncation_rate:.0%} of recent turns were cut short.",
            "Raise rollout.max_tokens, or turn thinking off in model.chat_template_kwargs.",
            _scaled(config, "rollout.max_tokens", 4 if truncation_rate >= 0.8 else 2),
        )

    limits = {ending: count for ending, count in tally(steps, "endings").most_common() if ending in _LIMITS}
    if sum(limits.values()) >= 0.3 * rollouts:
        for ending, count in limits.items():
            if count >= 0.1 * rollouts:
                yield _limit_cause(f"{count / rollouts:.0%} of recent rollouts {_LIMITS[ending]}.", ending, config)

    masked = total(steps, "masked")
    if masked >= 0.3 * rollouts:
        yield LikelyCause(
            f"{masked / rollouts:.0%} of recent rollouts were masked, and so taught nothing.",
            "Train on them, with rollout.on_limit=grade and rollout.reject_summarization=false.",
            {"rollout.on_limit": "grade", "rollout.reject_summarization": False},
        )

    turns = _mean(steps, "mean_turns") * graded
    unparsed = total(steps, "unparsed_tool_calls")
    if turns and unparsed >= 0.2 * turns:
        yield LikelyCause(
            f"{unparsed / turns:.0%} of recent turns had a tool call that did not parse.",
            "Read some rollouts. Teach the format with data.warm_start, or choose a simpler agent.name.",
            look=_PREVIEW,
        )


def _limit_cause(symptom: str, ending: str, config: MetricsRecord) -> LikelyCause:
    if ending == "max_turns":
        return LikelyCause(symptom, "Raise rollout.max_turns.", _scaled(config, "rollout.max_turns", 2))
    if ending == "context":
        return _context_cause(symptom, config)
    if ending == "time":
        seconds = config.get("rollout.timeout_seconds") or _DEFAULT_TIMEOUT_SECONDS
        advice = "Raise rollout.timeout_seconds, or lower sandbox.command_timeout_seconds."
        return LikelyCause(symptom, advice, {"rollout.timeout_seconds": 2 * seconds})
    if ending == "sandbox_limit":
        memory_mb = config.get("sandbox.memory_mb") or _USUAL_MEMORY_MB
        changes = {"sandbox.memory_mb": 2 * memory_mb} | _scaled(config, "sandbox.max_processes", 2)
        return LikelyCause(symptom, "Raise sandbox.memory_mb or sandbox.max_processes.", changes)
    advice = "Read some rollouts. Teach the format with data.warm_start, or choose a larger model.name."
    return LikelyCause(symptom, advice, look=_PREVIEW)


def _context_cause(symptom: str, config: MetricsRecord) -> LikelyCause:
    """The run folder does not say how far the model reaches, and a longer context is refused. The default never is."""
    chosen = config.get("rollout.max_context")
    if chosen and chosen < _LONGEST_DEFAULT_CONTEXT:
        advice = "Raise rollout.max_context. With null it is the model's own limit, up to 32768."
        return LikelyCause(symptom, advice, {"rollout.max_context": None})
    if not _setting(config, "agent.summarize"):
        return LikelyCause(symptom, "Let the agent summarize its history.", {"agent.summarize": True})
    advice = "Read some rollouts to see what fills it. Raise rollout.max_context if the model reaches further."
    return LikelyCause(symptom, advice, look=_PREVIEW)


def _update_causes(
    steps: Sequence[MetricsRecord], all_steps: Sequence[MetricsRecord], config: MetricsRecord
) -> Iterator[LikelyCause]:
    """Yields the causes that lie in the updates: bad gradients, entropy collapse, off-policy drift and clipping."""
    lower_rate = _scaled(config, "trainer.learning_rate", 0.5)

    skipped = sum(bool(step.get("non_finite_steps")) for step in steps)
    if skipped >= max(1, 0.2 * len(steps)):
        symptom = f"{skipped} of the last {len(steps)} steps skipped an update, as its gradient was not finite."
        if config.get("trainer.backend") == "cortex" or config.get("trainer.precision") == "float32":
            yield LikelyCause(symptom, "Lower trainer.learning_rate.", lower_rate)
        else:
            advice = "Set trainer.precision=float32, or lower trainer.learning_rate."
            yield LikelyCause(symptom, advice, {"trainer.precision": "float32"})

    first_entropy = _mean(all_steps[:3], "entropy")
    entropy = _mean(steps[-3:], "entropy", default=float("inf"))
    if entropy < max(0.02, 0.2 * first_entropy):
        yield LikelyCause(
            f"Entropy is {entropy:.2g} nats, from {first_entropy:.2g} at the start, so a group's rollouts hardly "
            "differ.",
            "Raise rollout.temperature, and lower trainer.learning_rate.",
            _scaled(config, "rollout.temperature", 1.25) | lower_rate,
            keep_weights=False,
        )

    logprob_gap = _mean(steps, "logprob_gap")
    is_weighted = (
        config.get("trainer.loss.importance_cap")
        or config.get("trainer.loss.correction")
        or loss_options(config.get("trainer.loss.algorithm", "")).corrects_itself
    )
    if logprob_gap >= 0.05 and not is_weighted:
        yield LikelyCause(
            f"The sampler's and the trainer's log-probabilities differ by {logprob_gap:.2g} on average.",
            "Weight each token for the gap, with trainer.loss.importance_cap=2.",
            {"trainer.loss.importance_cap": 2},
        )

    clip_fraction = _mean(steps, "clip_fraction")
    if clip_fraction >= 0.3:
        symptom = f"{clip_fraction:.0%} of recent tokens were clipped, and so gave no gradient."
        wider_range = "or raise trainer.loss.clip_low and trainer.loss.clip_high."
        if _setting(config, "trainer.updates_per_batch") > 1:
            fewer_updates = _scaled(config, "trainer.updates_per_batch", 0.5)
            yield LikelyCause(symptom, f"Lower trainer.updates_per_batch, {wider_range}", fewer_updates)
        else:
            yield LikelyCause(symptom, f"Lower trainer.learning_rate, {wider_range}", lower_rate)


def _setting(config: MetricsRecord, key: str) -> Any:
    return config.get(key, all_keys()[key].default)


def _scaled(config: MetricsRecord, key: str, factor: float) -> dict[str, Any]:
    """Returns the change that multiplies a setting. A count stays a count, and any other number keeps two digits."""
    value = _setting(config, key) * factor
    if isinstance(all_keys()[key].default, int):
        return {key: max(1, round(value))}
    return {key: float(f"{value:.2g}")}


def _mean(steps: Sequence[MetricsRecord], name: str, default: float = 0.0) -> float:
    """Returns the mean of a metric over the steps that recorded it, or `default` if none did."""
    values = [value for _, value in series(steps, name)]
    if not values:
        return default
    return statistics.fmean(values)
