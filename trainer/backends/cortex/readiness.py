"""Preflight for Cortex: finds what would stop a run, before any job is requested.

Each `*_problems` function gives one message for each problem, which begins with the config key to change.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from seatrial.base.errors import SetupError, did_you_mean
from seatrial.base.text import printable
from seatrial.trainer.backends.cortex.client.accounts import CONNECTION_KEY, Account
from seatrial.trainer.backends.cortex.client.failures import UNSUPPORTED_HARDWARE, ErrorResponse, Outage
from seatrial.trainer.backends.cortex.client.library import in_thread, make_client
from seatrial.trainer.backends.cortex.client.session import CortexSession
from seatrial.trainer.backends.cortex.leases import marked_jobs
from seatrial.trainer.backends.cortex.models import CATALOGUE, SAMPLING_ONLY
from seatrial.trainer.backends.cortex.plan import OWN_FIELDS, CortexSpec, JobPlan
from seatrial.trainer.backends.cortex.pointers import CheckpointPointer
from seatrial.trainer.backends.cortex.updates.payloads import REPLY_BYTES, REPLY_BYTES_PER_TOKEN
from seatrial.trainer.config import CortexConfig, TrainerConfig

logger = logging.getLogger(__name__)

_UNSUPPORTED_SETTINGS = {
    "device": "the GPUs are chosen by trainer.cortex.hardware",
    "kv_cache_tokens": "the sampler's memory is set in trainer.cortex.inference_config",
    "ranks": "the GPUs are counted by trainer.cortex.training_gpus",
    "sampler": "the job has its own sampler",
    "vllm": "the sampler is set in trainer.cortex.inference_config",
    "stall_seconds": "a job shows no progress, so the limit is trainer.cortex.operation_timeout_seconds",
    "freeze": "Cortex trains all the weights, or a LoRA",
    "updates_per_batch": "a step is one optimizer step there",
    "loss.kl_coefficient": "a job keeps no copy of the initial model",
}
_H200_LOGIT_BYTES = 37 << 30
"""The most float32 logits that one pass on an H200 may have. A pass with 38 GiB did not fit."""


def setting_problems(spec: CortexSpec) -> Iterator[str]:
    """Yields the settings that Cortex would ignore or refuse."""
    trainer = spec.trainer
    defaults = TrainerConfig()
    for key, reason in _UNSUPPORTED_SETTINGS.items():
        value_in = attrgetter(key)
        if value_in(trainer) != value_in(defaults):
            yield f"trainer.{key}: this does not work with trainer.backend=cortex: {reason}. Remove it."
    if trainer.precision == "float32":
        yield "trainer.precision: Cortex computes in bfloat16. Remove the setting."
    if spec.model.revision:
        yield "model.revision: Cortex runs its own copy of a model, and takes no revision. Remove the setting."
    for section in ("training_config", "inference_config"):
        for field in sorted(OWN_FIELDS.keys() & getattr(trainer.cortex, section).keys()):
            yield f"trainer.cortex.{section}.{field}: this follows from {OWN_FIELDS[field]}. Set that instead."
    if trainer.cortex.training_config.get("attn_implementation") == "flash_attention_2":
        yield "trainer.cortex.training_config.attn_implementation: Cortex has flash_attention_3 and sdpa, and not 2."
    match trainer.cortex.training_config:
        case {"ds_config": {"zero_optimization": {"stage": int(stage)}}} if stage > 2:
            yield "trainer.cortex.training_config.ds_config: Cortex has no ZeRO stage 3. Use stage 0, 1 or 2."


async def model_problems(spec: CortexSpec, account: Account, *, trains: bool) -> list[str]:
    """Returns a problem if Cortex does not offer the model to this account, or cannot train it."""
    name = spec.model.name
    if spec.trainer.cortex.any_model:
        return []
    override = "To ask for it anyway, set trainer.cortex.any_model=true."
    if trains and name in SAMPLING_ONLY:
        return [f"model.name: Cortex samples from {name}, and does not train it. {override}"]
    with _preflight_session(spec.trainer.cortex, account) as session:
        offered = await _ask_cortex(account, _offered_models, session)
    if name in offered:
        return []
    hint = did_you_mean(name, offered) or f" It offers: {printable(', '.join(offered)) or 'none'}."
    return [f"model.name: Cortex does not offer {name} to this account.{hint} {override}"]


def _offered_models(session: CortexSession) -> list[str]:
    account = session.account
    try:
        listing = session.get(f"{account.origin}/api/v2/{account.endpoint}/models").json()
    except ErrorResponse as refusal:
        if refusal.status != 404:
            raise
        logger.info("Cortex does not list its models here, so Seatrial's own list is used. %s", refusal)
        return [*CATALOGUE, *SAMPLING_ONLY]
    return [str(model["name"]) for model in listing.get("models", [])]


def size_problems(plan: JobPlan) -> Iterator[str]:
    """Yields the problems that depend on the model's layers and on the size of a batch."""
    yield from _lora_problems(plan)
    if plan.has_trainer:
        yield from _reply_size_problems(plan)
        yield from _head_problems(plan)


def _lora_problems(plan: JobPlan) -> Iterator[str]:
    lora = plan.spec.trainer.lora
    if not lora.rank:
        return
    layers = plan.facts.linear_layers
    for module in lora.modules:
        if module != "lm_head" and not any(f".{layer}".endswith(f".{module}") for layer in layers):
            hint = did_you_mean(module, {layer.rpartition(".")[2] for layer in layers})
            yield f"trainer.lora.modules: the model has no linear layer {module}.{hint}"


def _reply_size_problems(plan: JobPlan) -> Iterator[str]:
    episodes = plan.spec.episodes_per_step
    reply_bytes = episodes * plan.context_tokens * REPLY_BYTES_PER_TOKEN
    if reply_bytes > REPLY_BYTES:
        yield (
            f"rollout.tasks_per_step: {episodes} episodes of {plan.context_tokens} tokens can make a reply of "
            f"{reply_bytes >> 20} MiB, and Cortex delivers {REPLY_BYTES >> 20}. Keep tasks "
            "(rollout.max_tasks_per_step, if a step may draw more) x rollout.group_size x "
            f"rollout.max_context within {REPLY_BYTES // REPLY_BYTES_PER_TOKEN:,}."
        )


def _head_problems(plan: JobPlan) -> Iterator[str]:
    """Yields what goes wrong in a job that computes the logits of a whole pass at once."""
    spec = plan.spec
    settings = spec.trainer.cortex
    if spec.temperature != 1 and not plan.head_chunk_tokens and not plan.has_expert_parallelism:
        yield (
            "rollout.temperature: Cortex applies a temperature in its chunked head (fused_lm_head_token_chunk_size), "
            "and this job has none. Set rollout.temperature=1."
        )
    splits_logits = plan.head_chunk_tokens or settings.training_config.get("sp_size") not in (None, 1)
    max_tokens = _H200_LOGIT_BYTES // (4 * plan.facts.vocabulary_size)
    if settings.hardware == "H200" and not splits_logits and plan.pass_tokens > max_tokens:
        key = "rollout.max_context" if plan.context_tokens > max_tokens else "trainer.micro_batch_tokens"
        yield (
            f"{key}: the logits of {plan.pass_tokens} tokens do not fit an H200. Set it below {max_tokens}, or spread "
            "rows over GPUs with trainer.cortex.training_config.sp_size. This job has no chunked head "
            "(fused_lm_head_token_chunk_size)."
        )


def checkpoint_problems(
    pointer: CheckpointPointer, spec: CortexSpec, account: Account, *, trains: bool
) -> Iterator[str]:
    """Yields the reasons why a job with these settings could not load the checkpoint."""
    trainer = spec.trainer
    if pointer.origin != account.origin:
        yield (
            f"{CONNECTION_KEY}: the checkpoint is in {pointer.origin}, and {account.source} leads to {account.origin}."
        )
    if pointer.model != spec.model.name:
        yield f"model.name: the checkpoint is of {pointer.model}. Set that."
    if pointer.lora_rank != trainer.lora.rank:
        yield f"trainer.lora.rank: the checkpoint was trained with {pointer.lora_rank}. Set that."
    resized = pointer.training_gpus != trainer.cortex.training_gpus
    if resized and trains and pointer.version and not trainer.cortex.allow_new_optimizer:
        yield (
            f"trainer.cortex.training_gpus: the checkpoint's optimizer is spread over {pointer.training_gpus} GPUs, "
            "and cannot be resized. Set that number, or go on without it: trainer.cortex.allow_new_optimizer=true."
        )


async def await_capacity(
    settings: CortexConfig, account: Account, run: str, needed: int, seconds: float
) -> tuple[bool, str]:
    """Waits up to `seconds` for `needed` free GPUs. Returns whether a job can be requested, and the counts in words.

    Raises a `SetupError` if the account's quota is too small, since waiting cannot help then.
    """
    began = time.monotonic()
    is_first_check = True
    with _preflight_session(settings, account) as session:
        client = make_client(session, settings)
        while True:
            capacity = await _ask_cortex(account, client.get_capacity, settings.hardware)
            free = capacity["available_gpus"]
            quota = capacity["max_total_gpus"]
            state = f"{needed} {settings.hardware} GPUs are needed, and {free} are free"
            if free >= needed:
                return True, state
            if 0 <= quota < needed:
                raise SetupError(
                    f"trainer.cortex.training_gpus: {needed} {settings.hardware} GPUs are needed, and the account may "
                    f"hold {quota}. Lower it or trainer.cortex.sampling_gpus, or ask Snowflake for more."
                )
            if is_first_check and await _ask_cortex(account, marked_jobs, session, run):
                return True, f"{state}; the job will wait for those that this run had before"
            waited = time.monotonic() - began
            if waited >= seconds:
                return False, f"{state} ({capacity['in_use_gpus']} in use, {capacity['pending_gpus']} queued for)"
            if is_first_check:
                logger.info("Cortex: %s. Waiting for up to %d s.", state, seconds)
                is_first_check = False
            await asyncio.sleep(min(seconds - waited, 15, 0.25 + waited / 10))


def _preflight_session(settings: CortexConfig, account: Account) -> CortexSession:
    return CortexSession(account, retry_seconds=min(settings.retry_seconds, 10), read_seconds=30)


async def _ask_cortex(account: Account, call: Any, *arguments: Any) -> Any:
    """Makes a blocking call to Cortex in a thread, and turns its failure into a `SetupError`."""
    try:
        return await in_thread(call, *arguments)
    except (Outage, ErrorResponse) as error:
        if isinstance(error, ErrorResponse) and error.code == UNSUPPORTED_HARDWARE:
            raise SetupError(f"trainer.cortex.hardware: the account has no GPUs of this kind. {error}") from None
        reason = str(error)
    except ValueError:
        reason = "Its answer is not JSON."
    raise SetupError(
        f"{CONNECTION_KEY}: Cortex Training cannot be reached at {account.origin}, in {account.database}."
        f"{account.schema}. {reason} Check {account.source}, and that the account has Cortex Training."
    )
