"""Every way to stop a run leaves it resumable, with nothing running."""

import asyncio
import os
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest
from prefect.exceptions import CancelledRun

from seatrial.base.paths import cache_dir
from seatrial.flows.run import train
from seatrial.runs.folder import RunFolder
from tests.support.outages import Relay
from tests.support.processes import descendants, eventually, gone, until, working_process
from tests.support.runs import ROOT, seatrial, status
from tests.support.simulated import SIMULATED, simulating, write_simulated_job
from tests.support.startup.fork_server import FORKED_COMMAND

pytestmark = pytest.mark.slow

NO_EVAL = "trainer.eval_max_tasks=0"


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A job whose every command hangs."""
    return write_simulated_job(tmp_path_factory.mktemp("endless"), [">x; sleep 7005"])


@contextmanager
def started(job, folder, env, *overrides):
    command = [*SIMULATED, "run", str(job), f"run.dir={folder}", NO_EVAL, *overrides]
    with psutil.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, cwd=ROOT, env=env | FORKED_COMMAND
    ) as driver:
        try:
            yield driver
        finally:
            if driver.poll() is None:
                driver.kill()


def hanging(driver):
    assert eventually(lambda: len(descendants(driver, "sleep 7005")) >= 6, 120)
    return descendants(driver)


def assert_stopped(folder, children):
    assert gone(children) and not list(cache_dir().glob("sandboxes/*"))
    assert (RunFolder(folder).state(), RunFolder(folder).leases.still_open()) == ("stopped", [])
    assert not RunFolder(folder).episode_ids(), "a rollout that is cut short spends no attempt"


@pytest.mark.parametrize(("number", "name"), [(signal.SIGINT, "Ctrl-C"), (signal.SIGHUP, "SIGHUP")])
def test_a_signal_stops_the_run_with_no_hook(endless, tmp_path, shared_server, api, number, name):
    with started(
        endless, tmp_path, shared_server | {"PREFECT__ENABLE_CANCELLATION_AND_CRASHED_HOOKS": "false"}
    ) as driver:
        children = hanging(driver)
        # Importing torch or litellm would hold up the event loop, and so a stop, for ten seconds.
        libraries = [each.path for each in working_process(driver).memory_maps()]
        assert not [path for path in libraries if "/torch/" in path or "/tiktoken/" in path]
        driver.send_signal(number)
        assert driver.communicate(timeout=60)[1] == f"Error: Stopped by {name}. The same command resumes the run.\n"
    assert_stopped(tmp_path, children)
    flow_run = RunFolder(tmp_path).header()["flow_run"]
    assert driver.returncode == 1 and api.state(flow_run) == api.steps(flow_run)[0]["state_type"] == "CANCELLED"


def test_a_run_outlasts_a_server_that_is_away_and_can_be_stopped_meanwhile(light_job, tmp_path, shared_server):
    relay, folder = Relay(shared_server["PREFECT_API_URL"]), RunFolder(tmp_path)
    with started(
        light_job, tmp_path, shared_server | {"PREFECT_API_URL": relay.url}, "trainer.max_training_steps=999"
    ) as driver:
        assert eventually(folder.steps_done, 120)
        relay.cut()
        assert not eventually(lambda: driver.poll() is not None, 5)
        relay.connect()
        before = folder.steps_done()
        assert eventually(lambda: folder.steps_done() > before + 1, 120)
        relay.cut()
        children = descendants(driver)
        driver.terminate()
        assert "Traceback" not in driver.communicate(timeout=60)[1]  # Prefect's client would try for eight minutes.
    assert gone(children) and folder.state() == "stopped" and driver.returncode == 1


def test_stop_kills_a_driver_that_is_hung(endless, tmp_path, shared_server):
    with started(endless, tmp_path, shared_server) as driver:
        children = hanging(driver)
        working_process(driver).suspend()
        assert seatrial("stop", tmp_path).returncode == 0 and driver.wait(10) == -signal.SIGKILL
    assert gone(children) and (status(tmp_path)["state"], status(tmp_path)["leases"]) == ("interrupted", [])


@pytest.mark.parametrize("target", ["run", "step", "budget"])
async def test_cancel_in_the_ui_or_the_budget_stops_a_direct_run(endless, tmp_path, api, target):
    budget = ["run.max_hours=0.003"] if target == "budget" else []
    with simulating():
        running = asyncio.create_task(train(str(endless), [f"run.dir={tmp_path}", NO_EVAL, *budget]))
        children = await until(lambda: running.done() or descendants(psutil.Process(), "sleep 7005"))
        flow_run = RunFolder(tmp_path).header()["flow_run"]
        if not budget:
            # Prefect's own handler would raise inside whatever happens to be running.
            assert signal.getsignal(signal.SIGTERM).__module__ == "seatrial.flows.support.cancellation"
            api.cancel(flow_run if target == "run" else api.steps(flow_run)[0]["id"])
        with pytest.raises(CancelledRun, match="max_hours" if budget else "Cancel in Prefect"):
            await asyncio.wait_for(running, 60)
    assert_stopped(tmp_path, [] if children is True else children)
    assert {api.state(flow_run), *(step["state_type"] for step in api.steps(flow_run))} == {"CANCELLED"}


def test_a_kill_after_32_rollouts_leaves_no_terminal_or_working_copy(tmp_path, shared_server):
    job = write_simulated_job(tmp_path / "job", [">x; tmux new-session -d 'sleep 7026'"])
    folder = RunFolder(tmp_path / "run")
    with started(
        job,
        folder.path,
        shared_server,
        "rollout.group_size=200",
        "rollout.concurrency=8",
        "sandbox.keep_processes=true",
    ) as driver:
        assert eventually(lambda: descendants(driver, "sleep 7026"), 120)
        assert eventually(lambda: len(folder.episode_ids()) >= 32, 400)
        children, groups = descendants(driver), [each.details["cgroups"] for each in folder.leases.still_open()]
        driver.kill()
    assert gone(children) and gone(
        [each for each in psutil.process_iter(["cmdline"]) if "sleep 7026" in " ".join(each.info["cmdline"] or ())]
    )
    assert not folder.leases.still_open() and not list(cache_dir().glob("sandboxes/*"))
    assert not any(os.path.exists(group) for found in groups for group in found)
