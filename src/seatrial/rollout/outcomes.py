"""Decides whether an episode is graded or errored, and with which reward.

An errored episode is left out of training. So a failure that the policy can cause must be graded, or the policy could
escape a bad reward by breaking its rollout. A failure of the infrastructure must be an error, or the policy would be
blamed for it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from seatrial.base.errors import did_you_mean
from seatrial.config.sections import RolloutConfig
from seatrial.runs.records import VERIFIER_CAUSES, Limit, Outcome

_LIMIT_OF_EXCEPTION: dict[str, Limit] = {
    "AgentTimeoutError": "time",
    "ContextLengthExceededError": "context",
    "ContextWindowExceededError": "context",
    "MemoryLimitExceededError": "sandbox_limit",
    "OutputLengthExceededError": "no_answer",
    "OutputTokenExceededError": "no_answer",
    "SandboxLikelyOutOfMemoryError": "sandbox_limit",
    "TamperedSandboxError": "sandbox_limit",
}
"""The exceptions, by class name, which mean that the policy reached a limit."""

_CAUSE_OF_EXCEPTION = {
    "AddTestsDirError": "sandbox",
    "DownloadVerifierDirError": "sandbox",
    "EnvironmentStartTimeoutError": "sandbox_start_timeout",
    "HealthcheckError": "sandbox",
    "ImageUnavailableError": "sandbox_build",
    "NeedsNetworkError": "sandbox_build",
    "RewardFileEmptyError": "no_reward",
    "RewardFileNotFoundError": "no_reward",
    "SandboxBuildFailedError": "sandbox_build",
    "SandboxError": "sandbox",
    "SetupError": "invalid_task",
    "SnowflakeError": "snowflake",
    "SnowflakeImageError": "snowflake_image",
    "SnowflakeLoginError": "snowflake_login",
    "SnowflakeQuotaError": "snowflake_quota",
    "SnowflakeStartTimeoutError": "sandbox_start_timeout",
    "VerifierOutputParseError": "no_reward",
    "VerifierTimeoutError": "verifier_timeout",
    "WreckedSandboxError": "sandbox",
}
"""The cause that is recorded for an exception, by class name. For any other, the cause is the class name itself."""

_PERMANENT_CAUSES = VERIFIER_CAUSES | {"invalid_task", "no_model_call", "prompt_too_long", "reward_key"}
"""The causes for which a rollout is not tried again, because another attempt would fail in the same way."""

_MAX_DETAIL_CHARS = 2000

ADVICE_FOR_CAUSE = {
    "endpoint": "See the log of the endpoint's server, or lower rollout.concurrency.",
    "invalid_task": "Repair the task, and resume the run.",
    "mcp_server": "Check that the task's MCP server starts, and lists its tools.",
    "no_model_call": "An agent must call the `api_base` that it is given, with its `api_key`.",
    "no_reward": "The verifier must write a finite number to /logs/verifier/reward.txt or reward.json. "
    "`seatrial check --all` shows its output.",
    "prompt_too_long": "Raise rollout.max_context, or shorten the task's instruction.md or the agent's prompt.",
    "reward_key": "Set data.reward_key to one of the verifier's keys.",
    "sampler": "See trainer.log in the run folder.",
    "sandbox": "Check the sandbox's memory and disk, or lower rollout.concurrency.",
    "sandbox_build": "Fix the task's Dockerfile. To download, it needs sandbox.network=build, or on Snowflake "
    "sandbox.kwargs.egress_eai.",
    "sandbox_start_timeout": "Raise sandbox.start_timeout_seconds, or lower rollout.concurrency.",
    "snowflake": "Check that Snowflake is reachable, and that the role may use the image and "
    "sandbox.kwargs.egress_eai.",
    "snowflake_image": "Check sandbox.kwargs.image_repo, or set sandbox.kwargs.base_image=sandbox-base.",
    "snowflake_login": "Fix the connection that sandbox.kwargs.connection names, or replace its token.",
    "snowflake_quota": "Stop some of your other sandboxes, or raise sandbox.kwargs.quota_wait_seconds.",
    "verifier_timeout": "Raise the task's [verifier] timeout_sec, or lower rollout.concurrency.",
}
"""For each cause of an errored episode, what the user should do about it."""


@dataclass(frozen=True)
class TrialFacts:
    """What happened in a finished trial, according to Harbor, the gateway and the sandbox."""

    rewards: Mapping[str, float] | None = None
    """Each number that the verifier wrote."""
    exception: tuple[str, str] | None = None
    """The class name and the message of the first exception that Harbor recorded."""
    limit: Limit | None = None
    """The limit at which the gateway, the agent or the sandbox stopped the policy."""
    fault: tuple[str, str] | None = None
    """The cause and the detail of a failure in the gateway or the sampler."""
    turns: int | None = None
    """The number of model calls. It is None for an agent that uses no model, such as the oracle."""
    summarizations: int = 0
    """How often the agent summarized its history."""
    verifier_works: bool = False
    """Whether another trial has shown that the task's verifier gives a reward without this policy's changes."""
    touched_tests: Sequence[str] = ()
    """The tests, test configuration and verifier's files that the agent changed."""
    prefix_turns: int = 0
    """How many replies of a successful episode the rollout started from."""


def classify(trial: TrialFacts, settings: RolloutConfig, reward_key: str | None = None) -> Outcome:
    """Decides a trial's outcome."""
    return replace(_outcome_by_rules(trial, settings, reward_key), prefix_turns=trial.prefix_turns)


def _outcome_by_rules(trial: TrialFacts, settings: RolloutConfig, reward_key: str | None) -> Outcome:
    """The first rule that applies wins; docs/architecture.md has the rules as a table."""
    # The gateway or the sampler failed. This outranks whatever exception the agent raised as a result.
    if trial.fault:
        return _errored(*trial.fault)

    limit = trial.limit or _limit_from_exception(trial)
    cause, detail = _cause_from_exception(trial)

    # The agent ended without an error, but never called the model.
    if not cause and trial.turns == 0:
        return _errored("no_model_call", "The agent ended without calling the gateway.")

    # The verifier gave a reward, whether the policy finished or reached a limit.
    if not cause and trial.rewards:
        return _graded(trial, limit, detail, settings, reward_key)

    # The verifier timed out or gave no reward. That is graded if the policy may have caused it, or the user says so.
    if not cause:
        cause = "no_reward"
        detail = "The verifier gave no number."
    if cause in VERIFIER_CAUSES:
        if limit or trial.verifier_works or settings.on_verifier_error == "zero":
            return _graded(trial, limit, detail, settings, reward_key, broke_verifier=True)
        return _errored(cause, detail)

    # The policy hit a limit of the sandbox, which can explain any later failure in that sandbox.
    if limit == "sandbox_limit":
        return _graded(trial, limit, detail, settings, reward_key)

    # The sandbox failed, the task is invalid, or the exception is unknown.
    return _errored(cause, detail)


def main_reward_key(rewards: Mapping[str, object], chosen: str | None) -> str:
    """Returns which of the verifier's numbers is the reward: the `chosen` key, else the only key, else `reward`."""
    if chosen:
        return chosen
    if len(rewards) == 1:
        return next(iter(rewards))
    return "reward"


def _limit_from_exception(trial: TrialFacts) -> Limit | None:
    """Returns the limit that the trial's exception stands for, or None if it has no such exception."""
    if trial.exception is None:
        return None
    exception_type, _ = trial.exception
    # The model's own commands can kill an agent that runs inside the sandbox.
    if exception_type == "NonZeroAgentExitCodeError" and trial.turns:
        return "no_answer"
    return _LIMIT_OF_EXCEPTION.get(exception_type)


def _cause_from_exception(trial: TrialFacts) -> tuple[str | None, str]:
    """Returns the cause of the trial's failure, and its message. An exception that stands for a limit has no cause."""
    if trial.exception is None:
        return None, ""
    exception_type, message = trial.exception
    if _limit_from_exception(trial):
        return None, message
    return _CAUSE_OF_EXCEPTION.get(exception_type, exception_type), message


def _graded(
    trial: TrialFacts,
    limit: Limit | None,
    detail: str,
    settings: RolloutConfig,
    reward_key: str | None,
    *,
    broke_verifier: bool = False,
) -> Outcome:
    """Grades with the verifier's reward, or with 0 if it gave none. Rewards that lack the main key are an error."""
    rewards = {name: float(value) for name, value in (trial.rewards or {}).items()}
    key = main_reward_key(rewards, reward_key)
    if rewards and key not in rewards:
        return _errored("reward_key", f"The verifier wrote {sorted(rewards)}, not {key}.{did_you_mean(key, rewards)}")
    masking = _masking(trial, limit, settings)
    return Outcome(
        ending=limit or "finished",
        reward=rewards.get(key, 0.0),
        rewards=rewards,
        masked=masking != "none",
        stays_in_baseline=masking == "loss",
        detail=detail,
        broke_verifier=broke_verifier,
        touched_tests=list(trial.touched_tests),
    )


def _masking(
    trial: TrialFacts, limit: Limit | None, settings: RolloutConfig
) -> Literal["none", "loss", "loss_and_baseline"]:
    """Returns what a graded episode is left out of: nothing, the loss, or both the loss and its group's baseline."""
    if trial.summarizations > 0 and settings.reject_summarization:
        return "loss_and_baseline"
    if limit and settings.on_limit == "mask":
        return "loss_and_baseline"
    ran_out_of_turns = limit == "max_turns" or (limit == "no_answer" and trial.turns == settings.max_turns)
    if ran_out_of_turns and settings.on_limit == "mask_max_turns":
        return "loss"
    return "none"


def _errored(cause: str, detail: str) -> Outcome:
    retryable = cause not in _PERMANENT_CAUSES
    return Outcome("error", cause=cause, detail=detail[-_MAX_DETAIL_CHARS:], retryable=retryable)
