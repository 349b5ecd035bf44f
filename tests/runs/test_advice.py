"""Advice that names a setting is followed on a run that has begun, as a user would follow it."""

import json
import shlex

import pytest

from seatrial.base.errors import SeatrialError, SetupError
from seatrial.config import load_config, read_config
from seatrial.config.resuming import with_stored_settings
from seatrial.driver.open_run import opened
from seatrial.rollout.outcomes import ADVICE_FOR_CAUSE
from seatrial.runs.resuming.advice import advice_for_begun_run
from seatrial.runs.store import RunStore
from tests.support.advice import accepted
from tests.support.recorded import Recorded, played
from tests.support.simulated import simulating


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/replies.json").write_text("[]")
    run = Recorded(tmp_path / "run", model=str(tmp_path / "model"), agent={"kwargs": {"finish": "done"}})
    run.add_step([played(1.0), played(0.0)])
    run.checkpoint_path(1).mkdir(parents=True)
    run.close("stopped")
    return run


def commands_in(text):
    return [line[line.index("seatrial run ") :] for line in text.splitlines() if "seatrial run " in line]


async def test_a_failure_gives_the_command_that_takes_its_advice(run):
    with simulating(), pytest.raises(SeatrialError) as failure:
        async with opened(load_config(run.path / "config.json"), "Done"):
            raise SeatrialError(ADVICE_FOR_CAUSE["prompt_too_long"])
    assert run.header()["error"] == str(failure.value)
    (command,) = commands_in(str(failure.value))
    config = accepted(f"{command} rollout.max_context=4096")
    assert (config.run.continue_from, config.rollout.max_context) == (run.path, 4096)


def test_a_setting_that_the_checkpoint_does_not_fit_gets_a_command_of_its_own(run):
    advice = advice_for_begun_run(run, "Lower rollout.max_context or rollout.concurrency, or set trainer.lora.rank=16.")
    keeps_weights, starts_anew = commands_in(advice)
    assert "rollout.concurrency" not in advice
    assert accepted(f"{keeps_weights} rollout.max_context=512").run.continue_from == run.path
    assert accepted(f"{starts_anew} trainer.lora.rank=16").run.continue_from is None


@pytest.mark.parametrize(
    "message",
    [ADVICE_FOR_CAUSE["sandbox"], "model.name: the hub cannot be reached.", "See trainer.log and ./data.train."],
)
def test_advice_that_a_resume_accepts_is_left_alone(run, message):
    assert advice_for_begun_run(run, message) == ""


def test_a_refused_resume_gives_the_command_with_all_the_new_settings(run):
    with pytest.raises(SetupError, match=r"rollout\.max_tokens: .* cannot resume with 9") as refusal:
        RunStore(load_config(run.path / "config.json", ["rollout.max_tokens=9", "trainer.max_training_steps=7"]))
    config = accepted(*commands_in(str(refusal.value)))
    assert (config.run.continue_from, config.rollout.max_tokens, config.trainer.max_training_steps) == (run.path, 9, 7)


def test_another_agent_does_not_get_the_old_agents_settings(run, tmp_path):
    settings = {"model": {"name": "model"}, "data": {"train": "builtin:python-errors/train"}, "run": {"dir": "run"}}
    (tmp_path / "job.json").write_text(json.dumps(settings | {"agent": {"name": "terminus-2"}}))
    with pytest.raises(SetupError) as refusal:
        RunStore(load_config("job.json"))
    overrides = shlex.split(str(refusal.value).partition("add this to your command:")[2])
    config = accepted(shlex.join(["seatrial", "run", "job.json", *overrides]))
    assert (config.run.continue_from, config.agent.kwargs) == (run.path, {})


def test_a_begun_run_and_a_running_schedule_keep_the_held_out_share_that_was_the_default(tmp_path):
    (tmp_path / "job.yaml").write_text("{model: {name: tiny}, data: {train: 'builtin:python-errors/train'}}")

    def begin(name, default):
        config = read_config(tmp_path / "job.yaml", [f"run.dir={tmp_path / name}"])
        store = RunStore(with_stored_settings(config))
        (store.path / "episodes").mkdir()
        (store.path / "episodes/d0-m0-a1.json").touch()
        store.close("stopped")
        stored = store.path / "config.json"
        stored.write_text(stored.read_text().replace('"eval_fraction": null', f'"eval_fraction": {default}'))

    def share(name, *overrides):
        return load_config(tmp_path / "job.yaml", [f"run.dir={tmp_path / name}", *overrides]).data.eval_fraction

    begin("run", default=0.1)
    begin("nightly/scheduled/1", default=0.1)
    begin("nightly/scheduled/2", default="null")
    assert [share(name) for name in ("run", "nightly", "nightly/scheduled/3", "new")] == [0.1, 0.1, 0.1, None]
    assert share("nightly/scheduled/3", "data.eval_fraction=0.3") == 0.3
