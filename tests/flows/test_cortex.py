"""The whole flow with its weights in the Cortex stand-in, and its rollouts in local sandboxes."""

import os
import signal
import subprocess
import threading
import time

import pytest
import torch
from prefect.settings import temporary_settings

from seatrial import save
from seatrial.base.errors import SeatrialError, SetupError
from seatrial.checks.live_check import live_check
from seatrial.checks.preflight import preflight
from seatrial.config import load_config
from seatrial.driver.open_run import opened
from seatrial.flows.run import train
from seatrial.gateway.chat import Chat
from seatrial.reporting.status import run_status
from seatrial.runs.folder import RunFolder
from tests.standins.cortex import CortexStandIn, workers
from tests.support.processes import eventually
from tests.support.runs import SEATRIAL, seatrial
from tests.support.startup.fork_server import forking
from tests.support.tasks import write_task
from tests.support.training import plain_model, sampler_gap, weights_of

pytestmark = pytest.mark.slow


@pytest.fixture
def cortex(job, monkeypatch):
    with CortexStandIn(job.parent / "model") as service:
        for name, value in service.env.items():
            monkeypatch.setenv(name, value)
        yield service


@pytest.fixture
def settings(cortex, tmp_path):
    return [*cortex.overrides, "sandbox.type=local", f"run.dir={tmp_path / 'run'}"]


def bytes_under(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_reward_rises_through_faults_and_nothing_is_left(cortex, job, settings, tmp_path, shared_server, private_home):
    # The second step's reply is lost. The fourth is refused in words that quote the token, which costs the job.
    cortex.fail("step", None, "lost reply", None, 401)
    cortex.fail("generate", 429, 503, "lost reply")
    arguments = ["trainer.checkpoint_interval=2", "trainer.cortex.comment=colours"]
    result = seatrial("run", job, *settings, *arguments, env=shared_server | cortex.env | forking("seatrial"))
    assert result.returncode == 0 and result.stdout.endswith("Training done!\n"), result.stdout + result.stderr
    found, folder = run_status(tmp_path / "run"), tmp_path / "run"
    assert found["steps"][-1]["mean_reward"] > found["steps"][0]["mean_reward"] + 0.4
    assert found["evals"][-1]["avg_score"] > found["evals"][0]["avg_score"] + 0.5
    assert all(step["errored"] == 0 and step.get("logprob_gap", 0) < 1e-4 for step in found["steps"])

    first, second = cortex.jobs
    assert "Restored the checkpoint of step 2" in result.stdout and first.steps == 3
    assert second.trainer.global_steps == sum(step["optimizer_steps"] for step in found["steps"])
    assert torch.equal(weights_of(plain_model(folder / "model")), weights_of(second.trainer.model))
    assert (first.status, second.status, found["leases"]) == ("cancelled", "cancelled", [])
    assert first.comment == "colours" and first.body["idle_timeout_seconds"] == 1800

    prefect = private_home / "prefect"
    assert eventually(lambda: b"Bearer [secret]" in bytes_under(prefect)), "the refusal is stored, without the token"
    written = (result.stdout + result.stderr).encode() + bytes_under(folder) + bytes_under(prefect)
    assert cortex.token.encode() not in written and "POST operation" not in result.stdout

    with pytest.raises(SetupError, match="--start-job"):
        save(folder, tmp_path / "earlier", checkpoint=4)
    assert (save(folder, tmp_path / "last") / "model.safetensors").exists() and len(cortex.jobs) == 2
    with temporary_settings({"PREFECT_API_URL": shared_server["PREFECT_API_URL"]}):
        earlier = save(folder, tmp_path / "earlier", checkpoint=4, start_job=True)
    assert sampler_gap(earlier, RunFolder(folder), step=4) < 1e-4 < sampler_gap(folder / "model", RunFolder(folder), 4)
    assert len(cortex.jobs) == 3 and not cortex.live_jobs


def test_a_stop_while_the_job_waits_for_gpus_cancels_it(cortex, job, settings, tmp_path, shared_server):
    cortex.limits.start_seconds = 3600
    command, env = [*SEATRIAL, "run", str(job), *settings], shared_server | cortex.env | forking("seatrial")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=env) as driver:
        try:
            assert eventually(lambda: cortex.calls["get"] or driver.poll() is not None, 300)
            began = time.monotonic()
            os.kill(driver.pid, signal.SIGTERM)
            assert "Traceback" not in driver.communicate(timeout=60)[1] and time.monotonic() - began < 20
        finally:
            driver.kill()
    found = run_status(tmp_path / "run")
    assert (found["state"], found["leases"], [each.status for each in cortex.jobs]) == ("stopped", [], ["cancelled"])


async def test_a_killed_run_loses_its_job_at_once_and_resumes(cortex, job, settings, tmp_path, shared_server):
    cortex.fail("step", None, None, threading.Event())
    settings += ["trainer.checkpoint_interval=1", "trainer.max_training_steps=4", "trainer.max_staleness=1"]
    command, env = [*SEATRIAL, "run", str(job), *settings], shared_server | cortex.env | forking("seatrial")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=env) as driver:
        eventually(lambda: cortex.calls["step"] == 3 or driver.poll() is not None, 300)
        assert cortex.live_jobs
        driver.kill()
    assert eventually(lambda: not cortex.live_jobs and not run_status(tmp_path / "run")["leases"], 30)
    with temporary_settings({"PREFECT_API_URL": shared_server["PREFECT_API_URL"]}):
        await train(str(job), settings)
    steps = run_status(tmp_path / "run")["steps"]
    assert len(steps) == 4 and any(step.get("tokens_stale") for step in steps)
    assert cortex.jobs[1].trainer.global_steps == sum(step["optimizer_steps"] for step in steps)
    assert [(each.status, len(each.checkpoints)) for each in cortex.jobs] == [("cancelled", 0), ("cancelled", 3)]


@pytest.mark.parametrize("fault", ["preflight", "first task", "loss"])
async def test_no_job_is_asked_for_when_a_check_fails(cortex, job, settings, tmp_path, prefect_url, fault):
    write_task(tmp_path / "broken/one", solution="true")
    change, message = {
        "preflight": ("agent.name=no-such-agent", "agent.name"),
        "loss": ("trainer.loss.algorithm=os:getcwd", "the cortex backend cannot run os:getcwd"),
        "first task": (f"data.train={tmp_path / 'broken'}", "fails its check"),
    }[fault]
    with temporary_settings({"PREFECT_API_URL": prefect_url}), pytest.raises(SetupError, match=message):
        await train(str(job), [*settings, change])
    assert cortex.calls["capacity"] and not cortex.calls["create"]


async def checked_live(job, settings):
    async with opened(load_config(str(job), settings), "Check done!") as run:
        findings = await preflight(run.config, run.store, run.backend)
        await run.backend.close()
        return await live_check(run.config, run.store, Chat(run.config.model, findings.tokenizer))


async def test_the_live_check_takes_the_smallest_job_and_leaves_nothing(cortex, job, settings):
    lines = await checked_live(job, [*settings, "rollout.temperature=0.6"])
    assert [(each.gpus, each.status, each.checkpoints) for each in cortex.jobs] == [(2, "cancelled", {})]
    assert any("restoring the checkpoint brought it back" in line for line in lines)


@pytest.mark.parametrize(
    ("worker", "method", "message"),
    [(workers.Sampler, "take", "the sampler is the same"), (workers.Trainer, "load", "did not bring its weights back")],
)
async def test_the_live_check_finds_an_operation_with_no_effect(
    cortex, job, settings, monkeypatch, worker, method, message
):
    monkeypatch.setattr(worker, method, lambda *_: None)
    with pytest.raises(SeatrialError, match=message):
        await checked_live(job, settings)
    assert not cortex.live_jobs


async def test_the_live_check_works_on_the_torch_backend(job, tmp_path):
    assert any("brought it back" in line for line in await checked_live(job, [f"run.dir={tmp_path}"]))
