"""What `seatrial check` predicts, from previews that are written here. The tutorials' tests have a real one."""

import json
import re

import pytest

from seatrial.checks.outlook.summary import report_outlook
from seatrial.config import load_config
from seatrial.driver.open_run import side_run
from seatrial.runs.episodes import Episode
from seatrial.runs.records import Outcome, TaskRef, TaskSplit
from seatrial.runs.store import RunStore
from seatrial.trainer.protocols import Readiness
from seatrial.trainer.turns import Turn

TRAINER = Readiness((), checkpoint_bytes=10**9, model_bytes=5 * 10**8, parameters=10**9, training_gpus=2, gpus=3)


def split(held_out=4, edited=""):
    tasks = [TaskRef(f"t{number}", f"/t{number}", f"{edited}{number}", "repo") for number in range(20 + held_out)]
    return TaskSplit(tuple(tasks[:20]), tuple(tasks[20:]))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = {
        "model": {"name": "tiny"},
        "data": {"train": "builtin:python-errors/train"},
        "rollout": {"tasks_per_step": 2, "group_size": 4},
        "trainer": {"max_training_steps": 10, "eval_interval": 4, "checkpoint_interval": 0},
    }
    (tmp_path / "job.json").write_text(json.dumps(config))


def preview(*overrides, state="completed"):
    """Two rollouts of 36 s, with a prompt of 100 tokens and 10 or 30 sampled. A third one errored."""
    store = RunStore(side_run(load_config("job.json", overrides), "preview"))
    store.record_tasks(split())
    for number, (sampled, outcome) in enumerate([(10, Outcome("finished", 0.0)), (30, Outcome("finished", 1.0))]):
        turn = Turn((1,) * 100, (2,) * sampled, None, "stop", 0)
        store.record_episode(Episode(f"p{number:03}-m00", 1, f"t{number}", 0, outcome, (turn,), 36.0))
    store.record_episode(Episode("p000-m00", 2, "t0", 0, Outcome("error", cause="sandbox"), (turn,), 9000.0))
    store.close(state)


def check(*overrides, tasks=None):
    config = side_run(load_config("job.json", overrides), "check")
    store = RunStore(config)
    verdicts = store.path / "verdicts.json"
    verdicts.write_text('{"tasks": []}')
    lines = report_outlook(config, store, tasks or split(), TRAINER, verdicts)
    store.close("completed")
    return "\n".join(lines), json.loads(verdicts.read_text())


def test_a_preview_is_scaled_to_the_run_with_its_evaluations():
    preview()
    text, printed = check("trainer.learning_rate=0.5")  # That gives the run another default folder.
    estimate = printed["estimate"]
    assert estimate["rollouts"] == 10 * 8 + 4 * 4, "evaluations follow steps 0, 4, 8 and 10"
    assert estimate["sampled_tokens"] == 96 * 20
    assert estimate["trained_tokens"] == 10 * (8 * 19 + 2 * 100), "an episode's last token is no input"
    assert estimate["disk_bytes"] == pytest.approx(3.5e9, rel=0.01), "each evaluated step may be the best so far"
    assert estimate["hours"] == pytest.approx([14 * 0.01, 96 / 2 * 0.01], rel=0.01)
    assert estimate["gpu_hours"] == pytest.approx([3 * hours for hours in estimate["hours"]])
    assert "0.42 to 1.4 GPU hours" in text and "standard error of 50%" in text and "--tasks 2 --samples 4" in text


@pytest.mark.parametrize(("steps", "time"), [(200, "2 to 4 hours"), (10, "6 to 12 minutes"), (1, "36 to 72 seconds")])
def test_the_time_has_a_unit_that_suits_it(steps, time):
    preview()
    text, _ = check(f"trainer.max_training_steps={steps}", "rollout.tasks_per_step=1", tasks=split(held_out=0))
    assert f"Time: {time} on 3 GPUs" in text


def test_only_a_finished_preview_of_the_same_set_up_counts():
    preview(state="stopped")
    assert check()[1]["estimate"] is None and "run `seatrial preview`" in check()[0]
    preview("run.dir=runs/mine")
    assert check()[1]["estimate"] and check(tasks=split(edited="new"))[1]["estimate"] is None
    for key, value in {"model.name": "other", "agent.name": "terminus-2", "rollout.max_tokens": 5}.items():
        text, printed = check("run.dir=runs/mine", f"{key}={value}")
        assert printed["estimate"] is None and f"The last preview had another {key}." in text


def test_the_advice_on_a_small_held_out_set_gives_the_resolution_that_it_promises():
    text, printed = check(tasks=split(held_out=2))
    assert printed["held_out"] == {"tasks": 2, "detectable_difference": None} and "too few" in text
    alone, sampled, overrides = re.search(r"score (\d+) tasks, or (\d+) with (.*)\.", text).groups()
    for count, settings in ((int(alone), []), (int(sampled), overrides.split())):
        text, printed = check(*settings, tasks=split(held_out=count))
        assert printed["held_out"]["detectable_difference"] <= 0.2 and "To detect" not in text
        assert "To detect" in check(*settings, tasks=split(held_out=count - 1))[0]
    assert "trainer.eval_max_tasks=40 scores all" in check("trainer.eval_max_tasks=8", tasks=split(held_out=40))[0]
