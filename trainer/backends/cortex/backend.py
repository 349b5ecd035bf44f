"""The backend that trains and samples on Snowflake's Cortex Training service."""

import asyncio
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from seatrial.base.errors import SeatrialError, SetupError, TransientError
from seatrial.base.files import read_json, write_json
from seatrial.base.leases import Leases
from seatrial.trainer.algorithms.off_policy import refuse_large_gaps
from seatrial.trainer.backends.cortex import readiness
from seatrial.trainer.backends.cortex.client.accounts import Account, find_account
from seatrial.trainer.backends.cortex.client.downloads import download_checkpoint
from seatrial.trainer.backends.cortex.client.failures import ErrorResponse
from seatrial.trainer.backends.cortex.client.library import in_thread, make_client
from seatrial.trainer.backends.cortex.client.session import CortexSession
from seatrial.trainer.backends.cortex.jobs import CortexJob
from seatrial.trainer.backends.cortex.models import model_facts
from seatrial.trainer.backends.cortex.plan import CortexSpec, JobPlan
from seatrial.trainer.backends.cortex.pointers import CheckpointPointer, pointers_in, read_pointer
from seatrial.trainer.backends.cortex.sampler import CortexSampler
from seatrial.trainer.backends.cortex.updates.losses import CORTEX_LOSSES, loss_problems
from seatrial.trainer.backends.cortex.updates.payloads import make_payload
from seatrial.trainer.backends.cortex.updates.rows import TokenRow, rows_of
from seatrial.trainer.model.loading import load_tokenizer_spec
from seatrial.trainer.model.saving import write_tokenizer
from seatrial.trainer.protocols import Batch, Metrics, Readiness, Sampler, SupportedLosses
from seatrial.trainer.tokenizer import TokenizerSpec
from seatrial.trainer.turns import count_sampled

logger = logging.getLogger(__name__)


class CortexBackend:
    """Implements `Backend`. The weights live in a Cortex job, which is replaced whenever its state is in doubt."""

    losses = SupportedLosses(tuple(CORTEX_LOSSES), custom=False)

    def __init__(self, spec: CortexSpec, run: str, leases: Leases, checkpoints: Path) -> None:
        """Starts nothing. `run` is the run's id, and `checkpoints` the folder of its checkpoints.

        A checkpoint's folder only points to weights that are stored in Snowflake. Once the folder has been deleted, the
        backend deletes those weights.
        """
        self._spec = spec
        self._run = run
        self._leases = leases
        self._checkpoints = checkpoints
        self._sampler = CortexSampler()
        self._plan: JobPlan | None = None
        self._session: CortexSession | None = None
        self._job: CortexJob | None = None
        self._version = 0
        self._untouched = True
        """Whether the job still holds the initial model."""
        self._in_sync = True
        """Whether the job's sampler has the trainer's weights."""
        self._warned_of_no_gap = False
        self._loaded: CheckpointPointer | None = None
        """The checkpoint that was loaded last. None once an update has changed the weights."""
        self._stored = {each for each in pointers_in(checkpoints) if each.run == run}
        """This run's checkpoints whose weights are stored in Snowflake."""

    @property
    def sampler(self) -> Sampler:
        return self._sampler

    @property
    def alive(self) -> bool:
        return self._job is not None and self._job.usable

    async def tokenizer(self) -> TokenizerSpec:
        return await in_thread(load_tokenizer_spec, self._spec.model.to_spec())

    async def inspect(self, context_tokens: int, concurrency: int, *, trains: bool) -> Readiness:
        spec = self._spec
        settings = spec.trainer.cortex
        problems = list(readiness.setting_problems(spec))
        if trains:
            problems += loss_problems(spec.trainer.to_spec())
        lines = []
        parameters = 0
        needed = settings.sampling_gpus + settings.training_gpus * trains
        with _collecting(problems):
            facts = await in_thread(model_facts, spec.model)
            self._plan = JobPlan(spec, facts, context_tokens, has_trainer=trains)
            problems += readiness.size_problems(self._plan)
            lines += self._plan.summary()
            parameters = facts.parameters
        with _collecting(problems):
            account = find_account(settings.connection)
            for pointer in pointers_in(self._checkpoints)[-1:]:
                problems += readiness.checkpoint_problems(pointer, spec, account, trains=trains)
            problems += await readiness.model_problems(spec, account, trains=trains)
            seconds = 0 if problems else settings.capacity_wait_seconds
            enough, state = await readiness.await_capacity(settings, account, self._run, needed, seconds)
            lines.append(f"Cortex: {account.origin}, {account.database}.{account.schema}, by {account.source}; {state}")
            if not enough and not spec.queues:
                problems.append(
                    f"trainer.cortex.training_gpus: {state}. Ask for fewer, or wait for them with "
                    "trainer.cortex.capacity_wait_seconds=3600. A cancelled job's GPUs take minutes to come back."
                )
        return Readiness(
            tuple(lines),
            tuple(problems),
            model_bytes=0 if spec.trainer.lora.rank else 2 * parameters,
            parameters=parameters,
            training_gpus=settings.training_gpus * trains,
            gpus=needed,
        )

    async def wait_for_device(self, seconds: float) -> None:
        if self._plan is None or self._job is not None:
            return
        settings = self._spec.trainer.cortex
        enough, state = await readiness.await_capacity(settings, self._account(), self._run, self._plan.gpus, seconds)
        if not enough:
            raise SeatrialError(f"After {seconds / 60:g} minutes, {state}. Raise run.wait_for_gpus_minutes.")

    async def start(self) -> None:
        if self._plan is None:
            raise SeatrialError("The Cortex backend sizes its job in `inspect`, which must come before `start`.")
        newest = pointers_in(self._checkpoints)[-1:]
        plan = replace(self._plan, loads_optimizer=all(map(self._keeps_moments, newest)))
        can_keep_job = self._job and self._job.usable and self._untouched and self._job.plan == plan
        if not plan.has_trainer:
            await self._end_job()  # Whether the job needs a trainer is known only at `restore` or `sync`.
        elif not can_keep_job:
            await self._new_job(plan)
        self._version = 0
        self._sampler.version = 0

    async def update(self, batch: Batch) -> Metrics:
        if batch.supervised:  # At a ratio of 1, an advantage of 1 gives the gradient of the cross-entropy.
            rows = rows_of([replace(example, advantage=1.0) for example in batch.examples], by_sequence=False)
        else:
            loss = self._spec.trainer.loss
            rows = rows_of(batch.examples, by_sequence=loss.averages_by_sequence, constant_length=loss.constant_length)
        metrics = {"optimizer_steps": 0.0, "tokens_trained": 0.0}
        if rows:
            metrics = await self._train(rows, batch)
        if not batch.supervised:
            self._version += 1
        return metrics

    async def sync(self) -> None:
        if self._job is None and self._plan and not self._plan.has_trainer:
            await self._new_job(self._plan)
        job = self._running_job()
        if self._in_sync:
            self._sampler.version = self._version
            return
        async with self._sampler.paused():
            try:
                await self._send_weights_to_sampler(job)
            except BaseException:
                job.usable = False  # The sampler may hold a mix of old and new weights.
                raise
            self._sampler.version = self._version
            self._in_sync = True

    async def checkpoint(self, folder: Path) -> None:
        job = self._running_job()
        name, _ = await job.save("resumable")
        pointer = CheckpointPointer(
            self._account().origin,
            self._run,
            job.id,
            name,
            self._version,
            self._spec.model.name,
            self._spec.trainer.lora.rank,
            self._spec.trainer.cortex.training_gpus,
        )
        pointer.write(folder)
        if folder.parent == self._checkpoints:
            self._stored.add(pointer)
        await self._prune()

    async def begin_checkpoint(self, folder: Path) -> None:
        """A Cortex job runs one operation at a time, so this saves the whole checkpoint."""
        await self.checkpoint(folder)

    async def finish_checkpoint(self) -> None:
        """Has nothing to wait for."""

    async def restore(self, folder: Path) -> None:
        """Raises a `TransientError` if a new job may succeed. Any other error gives Cortex's reason."""
        pointer = read_pointer(folder)
        plan = self._plan
        if plan is None or (plan.has_trainer and not self.alive):
            raise TransientError("The Cortex job is not running.")
        problems = list(readiness.checkpoint_problems(pointer, self._spec, self._account(), trains=plan.has_trainer))
        if problems:
            raise SetupError(*problems)
        resized = pointer.training_gpus != self._spec.trainer.cortex.training_gpus
        if not self._job or not self._job.plan.has_trainer or (resized and self._job.plan.loads_optimizer):
            try:
                await self._new_job(replace(plan, has_trainer=True, loads_optimizer=False))
            except SeatrialError as error:
                if not plan.has_trainer:
                    raise
                raise TransientError(str(error)) from None
        await self._load(pointer)

    async def export(self, folder: Path) -> None:
        """Downloads the model. A LoRA comes as its adapter alone, which `from_pretrained` puts on the base model."""
        job = self._running_job()
        model = self._spec.model.to_spec()
        name, _ = await job.save("weights-only")
        config_name = "adapter_config.json" if self._spec.trainer.lora.rank else "config.json"
        folder.mkdir(parents=True, exist_ok=True)
        logger.info("Downloading the checkpoint %s of the Cortex job %s.", name, job.id)
        await in_thread(download_checkpoint, partial(job.client.export_checkpoint, job.id, name), config_name, folder)
        if self._spec.trainer.lora.rank:  # Cortex names the base by a path on its own disks.
            adapter = read_json(folder / config_name) | {"base_model_name_or_path": model.name}
            write_json(folder / config_name, adapter, indent=2)
        await in_thread(write_tokenizer, model, folder)

    async def close(self) -> None:
        try:
            await self._end_job()
        except SeatrialError as error:
            logger.debug("%s", error)  # The lease stays open, and the next attempt to release it reports this.
        else:
            await self._prune()
        session = self._session
        self._session = None
        if session:
            with suppress(TimeoutError):
                await asyncio.wait_for(in_thread(session.close), 2)

    def _running_job(self) -> CortexJob:
        if self._job is None or not self._job.usable:
            raise TransientError("The Cortex job is not running.")
        return self._job

    def _account(self) -> Account:
        return self._open_session().account

    def _open_session(self) -> CortexSession:
        if self._session is None:
            settings = self._spec.trainer.cortex
            self._session = CortexSession(find_account(settings.connection), retry_seconds=settings.retry_seconds)
        return self._session

    def _keeps_moments(self, pointer: CheckpointPointer) -> bool:
        """Whether AdamW's moments are to be loaded from this checkpoint.

        A warm start's belong to another loss, and those that were saved on another number of GPUs cannot be loaded.
        """
        return pointer.version > 0 and pointer.training_gpus == self._spec.trainer.cortex.training_gpus

    async def _new_job(self, plan: JobPlan) -> CortexJob:
        await self._end_job()
        job = CortexJob(plan, self._open_session(), self._leases)
        self._job = job
        try:
            await job.start(self._run)
        except Exception:
            with suppress(SeatrialError):
                await self._end_job()
            raise
        self._untouched = True
        self._in_sync = True
        self._loaded = None
        self._sampler.job = job
        self._sampler.version = 0
        return job

    async def _end_job(self) -> None:
        self._sampler.job = None
        if self._job:
            await self._job.end()
            self._job = None

    async def _load(self, pointer: CheckpointPointer) -> None:
        job = self._running_job()
        self._untouched = False
        self._in_sync = False
        job.steps = None
        source_job = None if pointer.job == job.id else pointer.job
        what = f"load of the checkpoint {pointer.checkpoint} (saved by the job {pointer.job})"
        try:
            await job.run(what, lambda: job.client.load(job.id, pointer.checkpoint, source_job))
        except ErrorResponse:
            self._stored.discard(pointer)  # Keep its weights for inspection, even if its folder is deleted.
            raise
        self._version = pointer.version
        self._loaded = pointer

    async def _send_weights_to_sampler(self, job: CortexJob) -> None:
        source = f"{job.id}:training:0"
        target = f"{job.id}:sampling:0"
        form = "lora" if self._spec.trainer.lora.rank else None
        await job.run("weight sync", lambda: job.client.weight_sync(job.id, source, [target], weight_format=form))
        answer = await job.call("cache reset", lambda: job.client.reset_prefix_cache(job.id, sub_job_id=target))
        if answer.get("request_id"):
            await job.run("cache reset", lambda: str(answer["request_id"]))

    async def _job_with_right_optimizer(self) -> CortexJob:
        """Returns the job to train on, after replacing one that has the wrong optimizer state for its checkpoint.

        Whether a job loads AdamW's moments is fixed when the job is created, before the checkpoint is known for sure.
        A wrong choice matters only to an update, so the job is not replaced any earlier.
        """
        job = self._running_job()
        pointer = self._loaded
        if pointer and job.plan.loads_optimizer != self._keeps_moments(pointer):
            logger.info("The checkpoint's optimizer needs a job with other settings.")
            async with self._sampler.paused():
                job = await self._new_job(replace(job.plan, loads_optimizer=self._keeps_moments(pointer)))
                await self._load(pointer)
                await self.sync()
        return job

    async def _train(self, rows: list[TokenRow], batch: Batch) -> Metrics:
        """Computes the gradient, checks the gap to the sampler, and only then makes the optimizer step."""
        job = await self._job_with_right_optimizer()
        payload = await in_thread(make_payload, rows, batch, job.plan, self._version)
        self._untouched = False
        self._loaded = None
        try:
            reply = await job.run("update", lambda: job.client.forward_backward(job.id, payload.body))
        except ErrorResponse as error:
            raise SeatrialError(f"{error}{_memory_advice(str(error))}") from None
        metrics = await in_thread(payload.metrics, reply)
        if not batch.supervised and not batch.replayed:
            self._check_logprob_gaps(metrics)
        steps = math.isfinite(reply.get("avg_loss", 0.0))
        if steps:
            self._in_sync = False
            metrics["grad_norm"] = _grad_norm(await job.step(batch.learning_rate))
        turns = [turn for row in rows for turn in row.turns]
        measured = {name: value for name, value in metrics.items() if math.isfinite(value)}
        return measured | {
            "optimizer_steps": int(steps),
            "non_finite_steps": int(not steps),
            "tokens_trained": count_sampled(turns),
            "tokens_in_rows": sum(turn.length for turn in turns),
        }

    def _check_logprob_gaps(self, metrics: Metrics) -> None:
        """Raises if the sampler and the trainer run different policies. A gap that was not measured is NaN."""
        limit = self._spec.trainer.max_logprob_gap
        if limit is None:
            return
        refuse_large_gaps(metrics, limit, suggested_setting="rollout.temperature=1")
        gaps = (metrics.get("logprob_gap", math.nan), metrics.get("stale_logprob_gap", math.nan))
        if all(map(math.isnan, gaps)) and not self._warned_of_no_gap:
            self._warned_of_no_gap = True
            logger.warning(
                "Cortex returned no log-probabilities, so trainer.max_logprob_gap could not be checked. With "
                "trainer.loss.importance_cap=2, its loss reports the gap."
            )

    async def _prune(self) -> None:
        """Deletes the weights of this run's checkpoints whose folders have gone. A failure only costs storage."""
        gone = self._stored - set(pointers_in(self._checkpoints))
        if not gone or not self._session:
            return
        self._stored -= gone
        client = make_client(self._session, self._spec.trainer.cortex)
        for pointer in gone:
            try:
                await asyncio.wait_for(in_thread(client.delete_checkpoint, pointer.job, pointer.checkpoint), 5)
            except (SeatrialError, TimeoutError) as error:
                logger.warning("The checkpoint %s of the job %s stays. %s", pointer.checkpoint, pointer.job, error)


@contextmanager
def _collecting(problems: list[str]) -> Iterator[None]:
    """Adds the problems of a `SetupError` to the list instead of raising it, so that preflight can go on."""
    try:
        yield
    except SetupError as error:
        problems += error.problems


def _memory_advice(failure: str) -> str:
    if "out of memory" in failure.lower():
        return " Raise trainer.cortex.training_gpus, or set trainer.cortex.training_config.sp_size."
    return ""


def _grad_norm(result: dict[str, Any]) -> float:
    """The gradient's norm from a step's result, or NaN. Cortex may report one, one for each GPU, or none."""
    value: Any = (result.get("metrics") or result).get("grad_norm")
    try:
        if isinstance(value, list):
            return fmean(value)
        return float(value)
    except (TypeError, ValueError):
        return math.nan
