"""Each command is loaded, and its folder opened, by the code that the command line uses."""

import shutil

import pytest

from seatrial.base.errors import SetupError
from seatrial.config import load_config
from seatrial.runs.folder import RunFolder
from seatrial.runs.resuming.commands import run_command, side_command
from seatrial.runs.store import RunStore
from tests.support.advice import accepted, config_of
from tests.support.recorded import Recorded, played


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "my project/tasks").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "my project")
    return tmp_path / "my project"


def stopped_run(folder, rewards=(1.0, 0.0), **sections):
    run = Recorded(folder, **sections)
    run.add_step([played(reward) for reward in rewards])
    run.checkpoint_path(1).mkdir(parents=True)
    run.close("stopped")
    return run


def test_a_key_that_may_change_resumes_and_extends_a_finished_run(project):
    run = stopped_run(project / "run", trainer={"max_training_steps": 1}, rollout={"stop": ["\n"]})
    assert accepted(run_command(run).text).trainer.max_training_steps == 1
    run.record_model(1)
    command = run_command(run, {"rollout.attempts": 4})
    config = accepted(command.text)
    assert (command.kind, config.run_dir, config.rollout.stop) == ("resumes", run.path, ("\n",))
    assert (config.rollout.attempts, config.trainer.max_training_steps) == (4, 2)


def test_a_key_that_is_fixed_continues_from_the_checkpoint_in_a_new_folder(project):
    run = stopped_run(project / "run", rollout={"max_turns": 3})
    with pytest.raises(SetupError, match="cannot resume"):
        accepted(f"{run_command(run).text} rollout.max_tokens=2048")
    for name in ("run-2", "run-3"):
        command = run_command(run, {"rollout.max_tokens": 2048})
        config = accepted(command.text)
        assert (command.kind, config.run_dir, config.run.continue_from) == ("continues", project / name, run.path)
        assert (config.rollout.max_tokens, config.rollout.max_turns) == (2048, 3)


@pytest.mark.parametrize(
    ("rewards", "changes", "keep_weights"),
    [
        ((0.0, 0.0), {"rollout.max_tokens": 9}, True),
        ((1.0, 0.0), {"trainer.lora.rank": 8}, True),
        ((1.0, 0.0), {"rollout.attempts": 9}, False),
    ],
)
def test_weights_that_are_of_no_use_are_not_continued(project, rewards, changes, keep_weights):
    command = run_command(stopped_run(project / "run", rewards), changes, keep_weights=keep_weights)
    config = accepted(command.text)
    assert (command.kind, config.run_dir.name, config.run.continue_from) == ("starts", "run-2", None)


@pytest.mark.parametrize(("before", "kind"), [(0, "continues"), (1, "resumes")])
def test_staleness_may_change_but_not_from_zero(project, before, kind):
    command = run_command(stopped_run(project / "run", trainer={"max_staleness": before}), {"trainer.max_staleness": 2})
    assert (command.kind, accepted(command.text).trainer.max_staleness) == (kind, 2)


@pytest.mark.parametrize("text", ["null", "True", "12", "", "it's $(a) `b`\n", "[é", "a: b"])
def test_text_survives_the_shell_and_the_parser(project, text):
    command = run_command(stopped_run(project / "run"), {"agent.kwargs.system_prompt": text})
    assert config_of(command.text).agent.kwargs["system_prompt"] == text


def test_a_scheduled_run_resumes_in_place_and_a_new_run_leaves_the_series(project):
    run = stopped_run(project / "nightly/scheduled/20260101-000000-abc")
    assert accepted(run_command(run).text).run_dir == run.path
    assert accepted(run_command(run, {"rollout.max_turns": 2}).text).run_dir == project / "nightly-2"


def test_a_check_stands_for_the_run_that_holds_it(project):
    check = Recorded(project / "run/side/1-check")
    assert accepted(run_command(check, {"rollout.max_turns": 2}).text).run_dir == project / "run"
    command = side_command(check, "check", "--all")
    assert command.endswith(" --all") and config_of(command).run_dir == project / "run"


def test_a_project_that_was_moved_resumes_where_it_is_now(project, tmp_path, monkeypatch):
    (project / "job.yaml").write_text("{model: {name: tiny}, data: {train: tasks}, run: {dir: run}}")
    store = RunStore(load_config(project / "job.yaml"))
    (store.path / "checkpoints/warm-start").mkdir(parents=True)
    store.close("stopped")
    monkeypatch.chdir(tmp_path)
    moved = shutil.move(project, tmp_path / "moved")
    config = accepted(run_command(RunFolder(moved / "run")).text)
    assert (config.run_dir, config.data.train[0].path) == (moved / "run", str(moved / "tasks"))
