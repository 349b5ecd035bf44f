"""Runs the skill's commands and the manual's Python, as they are written."""

import json
import os
import subprocess

import pytest

import seatrial
from seatrial.runs.folder import RunFolder
from seatrial.runs.processes import find_process
from tests.support.manual import SKILL, blocks, commands
from tests.support.processes import descendants, eventually, gone
from tests.support.repos import smith_row, write_repo
from tests.support.runs import ROOT
from tests.support.simulated import SIMULATED, simulating, write_simulated_job

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path, monkeypatch):
    config = json.loads(write_simulated_job(tmp_path).read_text())
    config["trainer"] |= {"max_training_steps": 2, "eval_before_train": False}
    (tmp_path / "seatrial.yaml").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path)
    return config


def test_the_skill_from_export_to_release(project, tmp_path, new_home):
    """With no Prefect server of the user's, so the run has an embedded one, which it replaces when it dies.

    test_tutorials.py runs the commands that the skill shares with the first tutorial.
    """
    project["trainer"]["max_training_steps"] = 999
    project["rollout"]["tasks_per_step"] = 1
    project["run"] = {"dir": "runs/first"}
    in_tutorial = commands(ROOT / "docs/tutorial-repository.md")
    own_commands = [arguments for arguments in commands(SKILL) if arguments not in in_tutorial]
    (tmp_path / "seatrial.yaml").write_text(json.dumps(project))
    (tmp_path / "rows.jsonl").write_text(json.dumps(smith_row(write_repo(tmp_path / "repos/acme/geo"))))
    env = new_home | {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))}
    folder, said, processes = RunFolder(tmp_path / "runs/first"), [], []
    try:
        for arguments in [["skill", "skills"], *own_commands]:
            result = subprocess.run([*SIMULATED, *arguments], capture_output=True, text=True, env=env)
            assert result.returncode == 0, result.stderr
            said.append(result.stdout)
            if "--detach" in arguments:
                driver = find_process(folder.header()["driver"])
                assert os.getsid(driver.pid) == driver.pid and eventually(folder.steps_done, 180)
                descendants(driver, "seatrial.flows.support.embedded_server")[0].kill()
                before = folder.steps_done()
                assert eventually(lambda: folder.steps_done() > before + 1, 180)  # noqa: B023
                processes = [driver, *descendants(driver)]
    finally:
        if folder.exists:
            folder.stop_request.touch()
    _, _, launch, running, stop, _, stopped = said
    assert (tmp_path / "skills/seatrial/SKILL.md").read_text() == SKILL.read_text()
    assert (tmp_path / "exported/bug/task.toml").exists()
    assert "seatrial stop ./runs/first" in launch and "stopped after" in stop and gone(processes)
    assert json.loads(running)["state"] == "running" and json.loads(running)["steps"][0]["step"] == 1
    assert (json.loads(stopped)["state"], json.loads(stopped)["leases"]) == ("stopped", [])


def test_the_manuals_python(project, tmp_path, api, capsys):
    training, as_subflow, shaping = blocks(ROOT / "docs/python.md", "python")
    (tmp_path / "my_rewards.py").write_text(shaping)
    project["rollout"]["reward_function"] = "my_rewards:brief"
    (tmp_path / "seatrial.yaml").write_text(json.dumps(project))
    names = {"__name__": "__main__"}
    with simulating():
        exec(training, names)
        exec(as_subflow, names)
    run = names["run"]
    score = run.evals["avg_score"].iloc[-1]
    assert list(run.steps["step"]) == [1, 2] and capsys.readouterr().out.split()[-2:] == [str(score)] * 2
    trained, held_out = (run.episodes.query(f"kind == '{kind}'") for kind in ("train", "eval"))
    assert list(trained["reward"]) == pytest.approx(list(trained["rewards.unshaped"] - 0.001))
    assert len(trained) == 12 and set(held_out["reward"]) <= {0, 1}
    assert api.call("GET", f"flow_runs/{RunFolder(run.path).header()['flow_run']}")["parent_task_run_id"]
    (tmp_path / "runs/my-run").symlink_to(run.path)
    exec(*blocks(ROOT / "docs/metrics.md", "python"), names)


async def test_the_api_works_inside_an_event_loop_and_names_a_wrong_reward_function(project, api):
    config = seatrial.load_config("seatrial.yaml")
    with simulating():
        with pytest.raises(seatrial.SetupError, match="reward_function: absent:f cannot be imported"):
            seatrial.train(config, {"rollout.reward_function": "absent:f"})
        with pytest.raises(seatrial.SeatrialError, match="must return a finite number"):
            seatrial.train(config, {"rollout.reward_function": "builtins:str"})
