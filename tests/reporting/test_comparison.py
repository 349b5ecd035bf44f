"""`seatrial compare`, `list`, and the status of a schedule."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import seatrial
from benchmarks.comparison import measure
from seatrial import SetupError
from seatrial.cli.app import app
from seatrial.reporting.comparison.paired import FEWEST_TASKS, detectable_difference, paired_difference
from seatrial.runs.records import TaskRef, TaskSplit
from seatrial.runs.schedules.series import Series
from tests.support.recorded import Recorded, played

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1/run"


def alike(count, *rewards):
    return {f"task-{number}": list(rewards) for number in range(count)}


def evaluated_run(folder, evaluations, digests=None, **sections):
    """A finished run. `evaluations` has each step's rewards by task. A task's content is its name, unless given."""
    run = Recorded(folder, **sections)
    names = next(iter(evaluations.values()), {})
    run.record_tasks(TaskSplit((), tuple(TaskRef(name, "", (digests or {}).get(name, name), name) for name in names)))
    for step, rewards in evaluations.items():
        run.add_eval(step, *([played(reward, task=name) for reward in own] for name, own in rewards.items()))
    run.close("completed")
    return run


def output(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def strict_json(*arguments):
    return json.loads(output(*arguments, "--json"), parse_constant=pytest.fail)


def test_equal_models_seldom_differ_and_the_interval_covers_a_planted_difference():
    result = measure(trials=100, task_counts=(20,))
    ratios = result["ratios"]
    # The bounds on the worst case are three standard errors of 100 trials from 5%, and from its coverage of 89%.
    assert ratios["false_alarms_mean"] <= 0.05 and ratios["false_alarms_worst"] <= 0.115
    assert ratios["coverage_mean"] >= 0.94 and ratios["coverage_worst"] >= 0.8
    assert ratios["power_mean"] > 0.75 * ratios["student_power_mean"], "a wide interval covers anything"
    assert min(result["power_at_detectable_difference"].values()) >= 0.68  # Three standard errors below 80%.


@pytest.mark.parametrize(("before", "after"), [([0], [1]), ([0.5], [0.6]), ([0] * 16, [1] * 16), ([-40], [70])])
def test_tasks_that_all_move_alike_prove_nothing_until_there_are_enough(before, after):
    for count in range(1, FEWEST_TASKS):
        result = paired_difference(alike(count, *before), alike(count, *after))
        assert result.verdict == "no clear difference" and detectable_difference(count) is None
    result = paired_difference(alike(10, *before), alike(10, *after))
    opposite = paired_difference(alike(10, *after), alike(10, *before))
    assert (result.verdict, opposite.verdict) == ("better", "worse")
    assert opposite.interval == pytest.approx((-result.interval[1], -result.interval[0]))


def test_no_success_on_either_side_leaves_room_for_rare_ones():
    low, high = paired_difference(alike(50, 0), alike(50, 0)).interval
    assert (low, high) == pytest.approx((-0.0711, 0.0711), abs=1e-4)  # The exact upper bound for 0 successes in 50.


def test_two_steps_of_one_run(tmp_path):
    after = alike(12, 1, 1) | {"task-0": [0, 0], "task-1": [1, 0]}
    run = evaluated_run(tmp_path / "me@work", {0: alike(12, 0, 0) | {"task-0": [0, 1]}, 5: after, 9: alike(12, 0, 0)})
    found = strict_json("compare", f"{run.path}@0", f"{run.path}@5")
    assert (found["difference"], found["tasks"], found["verdict"]) == (pytest.approx(10 / 12), 12, "better")
    assert 0 < found["interval"][0] < found["difference"] < found["interval"][1] <= 1 and found["warnings"] == []
    assert found["lost"] == [{"name": "task-0", "a": 0.5, "b": 0.0, "difference": -0.5}]
    assert found["gained"][-1]["name"] == "task-1"
    text = output("compare", f"{run.path}@best", run.path)
    assert "is worse than" in text and "0 gained, 11 lost, 1 unchanged" in text and "optimistic" in text


def test_tasks_are_matched_by_content_and_every_omission_is_told(tmp_path):
    a = {"renamed": [0], "edited": [0], "gone": [0], "broken": [None], "flaky": [0, None], "twin": [1]}
    b = {"new-name": [1], "edited": [1], "broken": [1], "flaky": [1]}
    first = evaluated_run(tmp_path / "a", {0: a}, {"twin": "renamed"}, agent={"kwargs": {"system_prompt": "private"}})
    second = evaluated_run(tmp_path / "b", {0: b}, {"new-name": "renamed", "edited": "other"}, rollout={"max_turns": 3})
    found = seatrial.compare(first.path, second.path)
    assert {each["name"]: each["difference"] for each in found["gained"]} == {"flaky": 1, "new-name": 0.5}
    assert found["warnings"] == [
        "Tasks left out because their content differs between A and B: 1 (edited).",
        "Tasks left out because only A has them: 1 (gone).",
        "Tasks left out because every rollout errored in A: 1 (broken).",
        "Errored rollouts of A left out of their tasks' means: 1.",
        "Settings differ: agent.kwargs.system_prompt.",
        "Settings differ: rollout.max_turns is 10 in A and 3 in B.",
    ]


def test_a_run_of_format_1_with_one_task_gives_valid_json(tmp_path):
    run = shutil.copytree(FIXTURE, tmp_path / "run")
    found = strict_json("compare", f"{run}@0", run)
    assert (found["difference"], found["interval"], found["verdict"]) == (1, [-1, 1], "no clear difference")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("run@4", r"not evaluated at step 4, only at \[0\]"),
        ("run@last", "must be followed by a step"),
        ("rum@0", "does not exist. Did you mean"),
        ("unscored", "no finished evaluation"),
        ("other", "No task has a score in both"),
        ("torn", "is damaged"),
    ],
)
def test_what_cannot_be_compared_is_refused(tmp_path, name, message):
    run = evaluated_run(tmp_path / "run", {0: alike(1, 0)})
    evaluated_run(tmp_path / "unscored", {})
    evaluated_run(tmp_path / "other", {0: {"other": [1]}})
    (shutil.copytree(run.path, tmp_path / "torn") / "evals/000000.json").write_text("{")
    with pytest.raises(SetupError, match=message):
        seatrial.compare(run.path, tmp_path / name)


@pytest.fixture
def schedule(tmp_path):
    """The second run is the best. The third was stopped at step 0, and the fourth is damaged."""
    series = Series(tmp_path / "runs/nightly")
    evaluated_run(series.path / "1-a", {0: alike(6, 0.25)})
    series.record_best(evaluated_run(series.path / "2-b", {0: alike(6, 1)}), {})
    Recorded(series.path / "3-c").close("stopped")
    (evaluated_run(series.path / "4-d", {}).path / "run.json").write_text("[")
    return series.path.parent


def test_a_schedule_shows_its_whole_series_and_stands_for_its_best_model(schedule):
    found = strict_json("status", schedule)
    assert (found["state"], found["dir"]) == ("stopped", str(schedule / "scheduled/3-c"))
    assert [(run["state"], run["avg_score"], run["is_best"]) for run in found["series"]["runs"]] == [
        ("completed", 0.25, False),
        ("completed", 1, True),
        ("stopped", None, False),
        ("unreadable", None, False),
    ]
    assert found["series"]["best"]["model"] == str(schedule / "scheduled/best")
    assert strict_json("status", schedule / "scheduled") == found
    assert strict_json("status", schedule / "scheduled/1-a")["series"] is None
    text = output("status", schedule)
    assert "1-a" in text and "of the run 2-b" in text and "optimistic" in text
    assert seatrial.compare(schedule / "scheduled/1-a", schedule)["difference"] == 0.75


def test_list_shows_runs_schedules_and_evaluations_beside_foreign_folders(schedule, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = schedule.parent
    evaluated_run(runs / "sweep/[red]\x1b[2J", {0: alike(2, 1)})
    evaluated_run(runs / "untrained/side/1-eval", {0: alike(2, 0.5)})
    Recorded(runs / "untrained/side/2-check").close("completed")
    (runs / "foreign").mkdir()
    (runs / "foreign/run.json").write_text('{"format": 2, "state": "done", "origin": 3}')
    (runs / "notes.txt").touch()
    (runs / "sweep/loop").symlink_to(runs / "sweep")
    found = strict_json("list")["runs"]
    assert sorted((Path(run["dir"]).name, run["kind"], run["state"]) for run in found) == [
        ("1-a", "scheduled", "completed"),
        ("1-eval", "evaluation", "completed"),
        ("2-b", "scheduled", "completed"),
        ("3-c", "scheduled", "stopped"),
        ("4-d", "scheduled", "unreadable"),
        ("[red]\x1b[2J", "run", "completed"),
        ("foreign", "run", "unreadable"),
    ]
    assert [Path(run["dir"]).name for run in seatrial.list_runs(runs / "untrained/side")] == ["1-eval"]
    assert "./runs/sweep/[red]\\x1b[2J" in output("list")
    assert seatrial.compare(runs / "untrained", runs / "sweep/[red]\x1b[2J")["difference"] == 0.5


def test_an_evaluation_of_a_checkpoint_on_its_training_tasks_gets_a_warning(tmp_path):
    a, b = (evaluated_run(tmp_path / name, {0: alike(2, 1)}).path for name in "ab")
    (b / "evaluation.json").write_text(json.dumps({"model": "tiny", "checkpoint": "step-000002", "split": "all"}))
    (warning,) = seatrial.compare(a, b)["warnings"]
    assert warning.startswith("B: This checkpoint was scored on training tasks")
