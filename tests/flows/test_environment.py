"""Seatrial leaves its caller's process as it was, and still no dependency calls home."""

import json
import os
import subprocess
import sys

import pytest

from seatrial.base.environment import set_defaults, temporary_changes
from seatrial.base.telemetry import SWITCHES
from tests.support.isolated import run_isolated

IMPORT_THE_FLOWS = """
import logging, threading
import seatrial

for name in seatrial.__all__:
    getattr(seatrial, name)
assert not logging.root.handlers
import seatrial.flows.run, seatrial.flows.evaluation, seatrial.flows.check, seatrial.flows.preview
import seatrial.flows.janitor

assert [thread.name for thread in threading.enumerate()] == ["MainThread"]  # Prefect's analytics would start one.
assert logging.getLogger("harbor.utils.logger").propagate
"""

TRAIN = """
import asyncio
import seatrial
from seatrial.flows.run import train
from tests.support.simulated import SimulatedBackend, simulating
from huggingface_hub import constants
from prefect.settings import get_current_settings

starts = []

class Watching(SimulatedBackend):
    async def start(self):
        from snowflake.connector.platform_detection import detect_platforms

        assert "AWS_EC2_METADATA_DISABLED" not in os.environ
        assert os.environ["HARBOR_TELEMETRY"] == "off" and os.environ["VLLM_NO_USAGE_STATS"] == "1"
        assert os.environ["FASTMCP_CHECK_FOR_UPDATES"] == "stable"
        assert constants.HF_HUB_DISABLE_TELEMETRY
        assert not get_current_settings().cloud.enable_orchestration_telemetry
        assert detect_platforms(None) == ["disabled"]
        starts.append(self)
        os.environ["SET_BY_THE_CALLER"] = environment["SET_BY_THE_CALLER"] = str(len(starts))
        return await super().start()

os.environ["FASTMCP_CHECK_FOR_UPDATES"] = environment["FASTMCP_CHECK_FOR_UPDATES"] = "stable"
job, folder, *overrides = sys.argv[1:]
with simulating(Watching):
    asyncio.run(train(job, [f"run.dir={folder}/as-on-a-worker", *overrides]))
    assert dict(os.environ) == environment, dict(os.environ).items() ^ environment.items()
    seatrial.train(job, [f"run.dir={folder}/from-python", *overrides])
assert len(starts) == 2
"""
ONE_ROLLOUT = ["trainer.max_training_steps=1", "trainer.eval_max_tasks=0", "rollout.tasks_per_step=1"]


@pytest.mark.slow
def test_importing_changes_nothing_and_calls_nobody(tmp_path):
    run_isolated(IMPORT_THE_FLOWS, env=os.environ | {"PREFECT_HOME": str(tmp_path)})


@pytest.mark.slow
@pytest.mark.parametrize("module", ["mini_swe_agent", "openhands.agent", "openhands.tools"])
def test_nor_does_importing_an_agent_which_prints_nothing_either(module):
    assert run_isolated(f"import seatrial.agents.{module}", env=os.environ) == ""


@pytest.mark.slow
def test_a_run_has_the_switches_and_the_caller_gets_its_environment_back(light_job, tmp_path, shared_server, api):
    """The run has a secret, and an agent that uses litellm. Both set variables."""
    from prefect.blocks.system import Secret

    Secret(value="a value of some length").save("for-the-run", overwrite=True)
    config = json.loads(light_job.read_text())
    config["agent"] = {"name": "terminus-2"}
    config["data"] = {"train": str(light_job.parent / "train"), "eval": str(light_job.parent / "eval")}
    config["rollout"] |= {"max_context": 32000, "max_turns": 1}
    job = tmp_path / "job.json"
    job.write_text(json.dumps(config))
    run_isolated(TRAIN, job, tmp_path, *ONE_ROLLOUT, "run.secrets={A_TOKEN: for-the-run}", env=shared_server)


def test_a_run_keeps_its_variables_when_an_earlier_one_ends():
    first = temporary_changes()
    first.__enter__()
    set_defaults({"FOR_BOTH_RUNS": "1"})
    with temporary_changes():
        first.__exit__(None, None, None)
        assert os.environ["FOR_BOTH_RUNS"] == "1"
    assert "FOR_BOTH_RUNS" not in os.environ


@pytest.mark.parametrize("module", ["seatrial", "seatrial.trainer.join"])
def test_a_command_sets_the_switches_unless_the_user_has_chosen(module):
    env = {name: value for name, value in os.environ.items() if name not in SWITCHES} | {"DO_NOT_TRACK": "0"}
    del env["AWS_EC2_METADATA_DISABLED"]
    names = ["HARBOR_TELEMETRY", "DO_NOT_TRACK", "AWS_EC2_METADATA_DISABLED"]
    code = (
        f"import atexit, os, runpy; atexit.register(lambda: print(*map(os.getenv, {names})));"
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    output = subprocess.check_output([sys.executable, "-c", code, "--help"], env=env, text=True)
    assert output.endswith("off 0 None\n")
