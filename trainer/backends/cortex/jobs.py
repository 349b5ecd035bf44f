"""Manages one Cortex job: creates it under a lease, runs operations in it, and confirms its end."""

import asyncio
import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import requests
import tenacity

from seatrial.base.errors import SeatrialError, SetupError, TransientError, first_line
from seatrial.base.leases import Lease, Leases
from seatrial.base.resuming import how_to_resume
from seatrial.trainer.backends.cortex import leases
from seatrial.trainer.backends.cortex.client.failures import JOB_NOT_FOUND, ErrorResponse, Outage
from seatrial.trainer.backends.cortex.client.library import in_thread, make_client
from seatrial.trainer.backends.cortex.client.session import NOT_FOUND_SECONDS, CortexSession
from seatrial.trainer.backends.cortex.client.states import describe_state, ended_part, reason_of, shortened, status_of
from seatrial.trainer.backends.cortex.plan import JobPlan

logger = logging.getLogger(__name__)

_RELEASE_SECONDS = 8
_STEP_ATTEMPTS = 11
"""The first attempt at an optimizer step, and as many retries as Cortex's own client makes."""


class _RetryCreate(Exception):
    """A request to create a job failed in a way that may pass. The message is the cause."""


class CortexJob:
    """One job, with a training and a sampling sub-job. Once it is no longer `usable`, the backend replaces it."""

    def __init__(self, plan: JobPlan, session: CortexSession, lease_folder: Leases) -> None:
        self.plan = plan
        self.client = make_client(session, plan.spec.trainer.cortex)
        self.id = ""
        self.usable = False
        """False until the job runs, and again from the moment that its state is in doubt."""
        self.steps: int | None = 0
        """Cortex's count of optimizer steps, or None if it is not known."""
        self._session = session
        self._settings = plan.spec.trainer.cortex
        self._lease_folder = lease_folder
        self._leases: list[Lease] = []
        """One open lease for each request that may have created a job. The last is the newest."""
        self._unconfirmed: Lease | None = None
        """The lease of the latest request to create the job, if that request may have worked despite its failure."""
        self._waiting_for = "the answer to the request"

    async def start(self, run: str) -> None:
        """Creates the job for the run with this id, and waits until it is running."""
        try:
            async with asyncio.timeout(self.plan.startup_seconds):
                await self._create(run)
                await self._wait_until_running()
        except TimeoutError:
            limit = self._settings.startup_timeout_seconds
            raise SeatrialError(
                f"The Cortex job did not start within trainer.cortex.startup_timeout_seconds={limit}, for want of "
                f"{self._waiting_for}. Raise that, or ask for fewer GPUs. {how_to_resume()}"
            ) from None
        for lease in self._leases[:-1]:  # A request that went unanswered may have created a job since.
            with suppress(SeatrialError):
                await self._release(lease, seconds=0)
        self.usable = True

    async def end(self) -> None:
        """Cancels the job. If Cortex does not confirm the end, this raises and the lease stays open."""
        self.usable = False
        for lease in reversed(self._leases):
            is_earlier_request = self.id and "job" not in lease.details
            if is_earlier_request:
                await self._release(lease, seconds=0)
            elif not await self._release(lease, _RELEASE_SECONDS):
                raise TransientError(f"Cortex has not confirmed the end of the job {lease.details['mark']}.")

    async def run(self, what: str, submit: Callable[[], str]) -> dict[str, Any]:
        """Submits an operation that is safe to repeat, and waits for its result. `submit` returns its request id."""
        return await self.call(what, lambda: self._wait_for_result(submit()))

    async def call[T](self, what: str, call: Callable[[], T]) -> T:
        """Makes a blocking call to the job in a thread. `what` names the call in error messages.

        Raises a `TransientError` if the job is lost, and an `ErrorResponse` if the job runs but refuses this call.
        """
        if not self.usable:
            raise TransientError("The Cortex job is not running.")
        try:
            return await in_thread(call)
        except (Outage, TimeoutError, SetupError) as error:
            if isinstance(error, Outage) and error.status == 409:
                await self._require_running()  # If the job has ended, its own reason says more.
            self.usable = False
            raise TransientError(f"The {what} in the Cortex job {self.id} failed: {_summary(error)}") from None
        except (ErrorResponse, RuntimeError, ValueError, KeyError, requests.RequestException) as error:
            reason = _summary(error)
        await self._require_running()
        raise ErrorResponse(f"The {what} in the Cortex job {self.id} failed: {reason}")

    async def step(self, learning_rate: float) -> dict[str, Any]:
        """Applies the gradient exactly once, or raises a `TransientError` and leaves the job unusable.

        If the answer is lost, the job's count of steps shows whether the step was applied.
        """
        for _ in range(_STEP_ATTEMPTS):
            answer = await self.call("optimizer step", partial(self._submit_step, learning_rate))
            if isinstance(answer, str):
                result = await self.call("optimizer step", partial(self._wait_for_result, answer))
                return self._record_step(result)
            logger.warning("An optimizer step went unconfirmed, so the job is asked for its count. %s", answer)
            if self.steps is None:
                break
            count = await self._read_step_count()
            if count == self.steps + 1:
                return self._record_step({"global_steps": count})
            is_safe_to_resend = count == self.steps and not answer.in_flight
            if not is_safe_to_resend:
                break
        self.usable = False
        raise TransientError(f"The Cortex job {self.id} may or may not apply an optimizer step, so it is replaced.")

    async def save(self, kind: str) -> tuple[str, int | None]:
        """Saves a `resumable` or `weights-only` checkpoint. Returns its id and, if known, its count of steps."""
        result = await self.run("save", lambda: self.client.save(self.id, checkpoint_type=kind))
        checkpoint_id = result.get("checkpoint_id")
        id_in_path = re.search(r"/checkpoints/(cp_[0-9a-fA-F-]+)/", f"{result.get('stage_path')}/")
        if id_in_path:
            checkpoint_id = id_in_path[1]
        if not checkpoint_id:
            raise SeatrialError(f"The Cortex job {self.id} saved a checkpoint, and did not say under which id.")
        tag = re.fullmatch(r"global_step(\d+)", str(result.get("checkpoint_tag")))
        if not tag:
            return str(checkpoint_id), None
        return str(checkpoint_id), int(tag[1])

    def _wait_for_result(self, request_id: str) -> dict[str, Any]:
        return dict(self.client.poll_request(self.id, request_id))

    def _submit_step(self, learning_rate: float) -> str | Outage:
        """Returns the step's request id, or the outage that leaves it unknown whether the step was applied."""
        try:
            return str(self.client.step(self.id, learning_rate))
        except Outage as error:
            if not error.delivered:
                raise
            return error

    def _record_step(self, result: dict[str, Any]) -> dict[str, Any]:
        """Checks that the job's count of steps has gone up by one, and remembers the new count."""
        if result.get("global_steps") is None:
            self.steps = None
            return result
        count = int(result["global_steps"])
        if self.steps is not None and count != self.steps + 1:
            self.usable = False
            raise TransientError(
                f"The Cortex job {self.id} counts {count} optimizer steps for {self.steps + 1}, so it is replaced."
            )
        self.steps = count
        return result

    async def _read_step_count(self) -> int | None:
        """Only a step and a save report the count, so this saves a checkpoint and deletes it again."""
        checkpoint_id, count = await self.save("weights-only")
        with suppress(SeatrialError):
            await in_thread(self.client.delete_checkpoint, self.id, checkpoint_id)
        return count

    async def _require_running(self) -> None:
        try:
            job = await in_thread(self.client.get_job, self.id)
        except SeatrialError as error:
            self.usable = False
            raise TransientError(f"The state of the Cortex job {self.id} cannot be read. {error}") from None
        ended = ended_part(job)
        if ended:
            self.usable = False
            raise TransientError(f"The Cortex job {self.id} is {describe_state(ended)}")

    async def _create(self, run: str) -> None:
        """Requests a job until there is one. The time-out in `start` ends the retries."""
        retry_404_until = time.monotonic() + min(NOT_FOUND_SECONDS, self._settings.retry_seconds)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_RetryCreate),
            wait=tenacity.wait_exponential(max=15),
            before_sleep=self._log_create_retry,
        )
        lease: Lease = await retrying(self._find_or_request_job, run, retry_404_until)
        self._session.note_new_job(self.id)
        self._save_lease(leases.amended(lease, job=self.id))

    async def _find_or_request_job(self, run: str, retry_404_until: float) -> Lease:
        """Makes one attempt to get a job. Sets `self.id` and returns the job's lease, or raises.

        Each request has a lease and a mark of its own, so that its job can be found even if the answer is lost.
        """
        if self._unconfirmed:
            jobs = await in_thread(leases.marked_jobs, self._session, self._unconfirmed.details["mark"])
            if jobs:
                self.id = str(jobs[0]["job_id"])
                return self._unconfirmed
            self._unconfirmed = None
        lease = leases.new_lease(self._session.account, run)
        self._save_lease(lease)
        try:
            created = await in_thread(self.client.create_job_from_body, self.plan.request(lease.details["mark"]))
        except SetupError as error:
            self._close_lease(lease)
            raise SetupError(f"Cortex made no job. {error}") from None
        except ErrorResponse as refusal:
            self._close_lease(lease)
            may_pass = refusal.status == 404 and refusal.code != JOB_NOT_FOUND
            if may_pass and time.monotonic() < retry_404_until:
                raise _RetryCreate(str(refusal)) from None
            raise SetupError(f"Cortex made no job. {refusal} Check model.name and trainer.cortex.") from None
        except Outage as outage:
            self._update_lease_after_outage(lease, outage)
            raise _RetryCreate(str(outage)) from None
        self.id = str(created["job_id"])
        return lease

    def _update_lease_after_outage(self, lease: Lease, outage: Outage) -> None:
        if not outage.delivered:
            self._close_lease(lease)
            return
        if not outage.in_flight:  # The request has had its effect or never will, so a release need not wait for it.
            lease = leases.amended(lease, due=0)
            self._save_lease(lease)
        self._unconfirmed = lease

    def _log_create_retry(self, state: tenacity.RetryCallState) -> None:
        assert state.outcome is not None
        cause = str(state.outcome.exception())
        logger.info("Retrying the request for a job in %d s: %s", state.upcoming_sleep, cause)
        self._waiting_for = f"a job ({cause.rstrip('.')})"

    async def _wait_until_running(self) -> None:
        logger.info("Cortex job %s: %d %s GPUs.", self.id, self.plan.gpus, self._settings.hardware)
        began = time.monotonic()
        while True:
            job = await in_thread(self.client.get_job, self.id)
            ended = ended_part(job)
            if ended:
                raise SeatrialError(
                    f"The Cortex job {self.id} did not start. It is {describe_state(ended)} {self._advice(ended)}"
                )
            if status_of(job) == "running":
                return
            waiting_for = _what_job_waits_for(job)
            if waiting_for != self._waiting_for:
                logger.info("Waiting for %s.", waiting_for)
                self._waiting_for = waiting_for
            await asyncio.sleep(min(5, 0.1 + (time.monotonic() - began) / 10))

    def _advice(self, ended: dict[str, Any]) -> str:
        if ended.get("reason") == "pending_timeout":
            return "Raise trainer.cortex.pending_timeout_seconds, or ask for fewer GPUs."
        return f"`cortex-training download-log {self.id}` fetches its log."

    async def _release(self, lease: Lease, seconds: float) -> bool:
        if not await in_thread(leases.release, lease, seconds):
            return False
        self._close_lease(lease)
        if "job" in lease.details:
            logger.info("Cortex job %s has ended.", lease.details["job"])
        return True

    def _save_lease(self, lease: Lease) -> None:
        self._lease_folder.open(lease)
        self._leases = [other for other in self._leases if other.id != lease.id] + [lease]

    def _close_lease(self, lease: Lease) -> None:
        self._lease_folder.close(lease)
        self._leases = [other for other in self._leases if other.id != lease.id]


def _what_job_waits_for(job: dict[str, Any]) -> str:
    if status_of(job) == "initializing":
        return "the model to load"
    reason = shortened(reason_of(job)).rstrip(".")
    if reason:
        return f"free GPUs ({reason})"
    return "free GPUs"


def _summary(error: Exception) -> str:
    return shortened(str(error).strip() or first_line(error))
