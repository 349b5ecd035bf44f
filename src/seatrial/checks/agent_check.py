"""Tries the run's agent on a task, with a scripted model.

The chat template must take the agent's first request, that prompt must fit, and a right answer must pay.
"""

import asyncio
from pathlib import Path

from seatrial.agents.launch import localization_reply
from seatrial.checks.verdicts.diagnosis import with_offline_advice
from seatrial.checks.verdicts.findings import AuditTrial, Finding
from seatrial.data.localization.answers import is_localization, read_gold
from seatrial.gateway.chat import ChatRequest, Message, TemplateError
from seatrial.gateway.replies.calls.schemas import ToolSchemas
from seatrial.gateway.session import ServedModel
from seatrial.rollout.outcomes import ADVICE_FOR_CAUSE, classify
from seatrial.rollout.scripted_model import END_OF_SCRIPT, scripted_session
from seatrial.rollout.workbench import Workbench
from seatrial.runs.records import TaskRef


async def find_agent_problem(
    workbench: Workbench, task: TaskRef, name: str, oracle_reward: float | None
) -> Finding | None:
    """Returns None if the agent works on the task. The task's own audit must have found it fine."""
    config = workbench.config
    model = workbench.runner.model
    folder = Path(task.path)
    reply = None
    if is_localization(folder):
        reply = await asyncio.to_thread(localization_reply, config, model, read_gold(folder).best_answer())
    try:
        trial, request = await _run_scripted_trial(workbench, task, f"{name}-agent", reply)
    except TemplateError as error:
        return Finding("unsolvable", f"the model has no way to give its answer. {error}")

    mismatch = None
    if request:
        mismatch = await asyncio.to_thread(find_template_mismatch, model, request)
    if mismatch:
        reason = (
            f"the model cannot take the first request of {config.agent.name}. {mismatch} "
            "Set model.chat_template to a file with a template that can, or choose another model or agent."
        )
        return Finding("cannot start", reason, trial)

    outcome = trial.outcome
    if outcome.cause == END_OF_SCRIPT:
        return None
    if outcome.cause == "prompt_too_long":
        reason = f"its first prompt does not fit. {outcome.detail} {ADVICE_FOR_CAUSE['prompt_too_long']}"
        return Finding("cannot start", reason, trial)
    if outcome.cause:
        advice = ADVICE_FOR_CAUSE.get(outcome.cause, "")
        reason = f"with {config.agent.name}, it ends in {outcome.cause}: {outcome.detail}\n{advice}"
        finding = Finding("cannot start", reason, trial, is_transient=outcome.retryable)
        if is_localization(folder):
            return with_offline_advice(finding)
        return finding

    reward = outcome.reward or 0.0
    if reply is None or oracle_reward is None or reward >= oracle_reward:
        return None
    reason = (
        f"the right answer scores {reward:g} when {config.agent.name} sends it, and its oracle "
        f"solution scores {oracle_reward:g}. Check that agent.kwargs and rollout.stop let the answer through."
    )
    return Finding("unsolvable", reason, trial)


def find_template_mismatch(model: ServedModel, request: ChatRequest) -> str | None:
    """Renders a real request, and tries a call of the tool that has the most parameters. Returns what fails."""
    try:
        prompt = model.chat.render(request.messages, request.tools)
    except TemplateError as error:
        return f"{str(error).rstrip('.')}."
    if not request.tools:
        return None
    if model.parser.why_no_calls:
        return model.parser.why_no_calls
    schemas = ToolSchemas(request.tools)
    left_out = [name for name in schemas.names if name not in prompt]
    if left_out:
        return f"The chat template of {model.chat.name} leaves out the tool {left_out[0]}."
    if not schemas.names:
        return None
    name = max(schemas.names, key=lambda name: len(schemas.parameters_of(name).keys))
    arguments = schemas.parameters_of(name).sample_arguments()
    return model.parser.why_call_fails(request.messages, request.tools, name, arguments)


async def _run_scripted_trial(
    workbench: Workbench, task: TaskRef, name: str, reply: Message | None
) -> tuple[AuditTrial, ChatRequest | None]:
    """The model answers with `reply`. With no reply, the trial ends at the agent's first request.

    Also returns the last request that the agent sent, if it sent any.
    """
    config = workbench.config
    for _ in range(config.rollout.attempts):
        session = scripted_session(workbench.runner.model, config.rollout, reply)
        evidence = await workbench.runner.run_agent(session, task, name)
        outcome = classify(evidence, config.rollout, config.data.reward_key)
        if not outcome.retryable or outcome.cause == END_OF_SCRIPT:
            break
    return AuditTrial(outcome, workbench.store.trials / name), session.last_request
