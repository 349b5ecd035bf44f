"""Which tasks an evaluation scores, which folder it resumes, and what a warm start may imitate."""

import json
import threading
from dataclasses import replace

import pytest

from seatrial.base.errors import SetupError
from seatrial.checks.no_reward import advice_without_reward
from seatrial.config import load_config
from seatrial.driver.open_run import side_run
from seatrial.gateway.endpoints.addresses import read_address
from seatrial.gateway.endpoints.client import Endpoint
from seatrial.runs.episodes import Episode
from seatrial.runs.records import Outcome, TaskRef, TaskSplit
from seatrial.runs.store import RunStore
from seatrial.trainer.turns import Turn
from seatrial.training.finding_checkpoints import check_settings_fit, find_checkpoint
from seatrial.training.standalone.folders import SamplingJob
from seatrial.training.standalone.settings import with_samples
from seatrial.training.standalone.tasks import export_scored_tasks, export_teachers_tasks
from seatrial.training.standalone.teaching import training_command
from seatrial.training.warm_start import demonstrations
from tests.support.advice import accepted, config_of
from tests.support.tasks import write_task


@pytest.fixture
def load(tmp_path):
    for name in "abcdef":
        write_task(tmp_path / "tasks" / name, instruction=name)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").write_text("1")
    (tmp_path / "job.json").write_text(json.dumps({"model": {"name": "model"}, "run": {"dir": "run"}}))

    def load_with(*overrides, part="train", only_scores=True):
        return load_config(
            tmp_path / "job.json", [f"data.{part}={tmp_path}/tasks", *overrides], only_scores=only_scores
        )

    return load_with


def episode(name, task="a", ending="finished", reward=0.0, turn=None, **outcome):
    turns = (turn or Turn([1], [2], None, "stop", 0),)
    return Episode(name, 1, task, 0, Outcome(ending, reward, **outcome), turns, 1.0)


def scored(config, split):
    store = RunStore(side_run(config, "eval"))
    return {task.name for task in export_scored_tasks(config, store, split, None, threading.Event()).eval}


def test_the_tasks_that_each_split_scores(load):
    held_out = scored(load(), "held-out")
    training = export_teachers_tasks(load(), RunStore(side_run(load(), "teach")), threading.Event())
    assert held_out == {task.name for task in training.eval} and 0 < len(held_out) < 6
    assert scored(load(), "train") == set("abcdef") - held_out == {task.name for task in training.train}
    assert scored(load(), "all") == scored(load("trainer.eval_max_tasks=0", part="eval"), "held-out") == set("abcdef")
    with pytest.raises(SetupError, match="--split all"):
        scored(load("data.eval_fraction=0"), "held-out")
    with pytest.raises(SetupError, match=r"no data\.train"):
        scored(load(part="eval"), "train")
    with pytest.raises(SetupError, match=r"data\.train is required"):
        load(part="eval", only_scores=False)
    with pytest.raises(SetupError, match=r"data\.train: the list is empty"):
        load("data.train=[]")


def test_several_samples_are_not_greedy_unless_an_override_says_so(load):
    def temperature(samples, *overrides):
        return with_samples(load("rollout.temperature=0.7", *overrides), samples, overrides).trainer.eval_temperature

    assert [temperature(None), temperature(1), temperature(4)] == [0, 0, 0.7]
    assert temperature(4, "trainer.eval_temperature=0") == 0


def test_only_the_same_unfinished_evaluation_is_resumed(load, tmp_path):
    def begin(job):
        store = RunStore(side_run(job.config, "eval"))
        job.record(store)
        assert job.folder_to_resume() is None, "it is still running"
        store.unlock()
        assert job.folder_to_resume() == store.path
        return store

    local = SamplingJob("eval", load(), "held-out")
    store = begin(local)
    assert replace(local, config=load("rollout.concurrency=3")).folder_to_resume() == store.path
    for other in ("run.seed=1", "rollout.max_turns=3", "trainer.eval_samples=2", "sandbox.command_timeout_seconds=1"):
        assert replace(local, config=load(other)).folder_to_resume() is None
    assert replace(local, split="all").folder_to_resume() is None

    (tmp_path / "manifest.json").write_text("{}")
    checkpoint = replace(local, checkpoint=tmp_path)
    begin(checkpoint)
    (tmp_path / "manifest.json").write_text('{"other": 1}')
    assert checkpoint.folder_to_resume() is None

    endpoint = Endpoint(read_address("http://127.0.0.1:8000"), "model")
    begin(replace(local, endpoint=endpoint))
    for change in (
        {"address": read_address("http://127.0.0.1:8001")},
        {"extra_body": {"a": 1}},
        {"listing": {"root": "b"}},
    ):
        assert replace(local, endpoint=replace(endpoint, **change)).folder_to_resume() is None

    store.record_end("completed")
    assert local.folder_to_resume() is None
    begin(local)
    (tmp_path / "model/weights").write_text("22")
    assert local.folder_to_resume() is None


def test_a_checkpoint_is_not_scored_in_silence_on_another_base_or_scale(load, tmp_path, caplog):
    lora = ("trainer.lora.rank=4", "trainer.lora.alpha=8")
    store = RunStore(load(*lora))
    store.record_episode(episode("d0-m0"))
    store.close("stopped")
    with pytest.raises(SetupError, match=r"add trainer\.lora\.alpha=8$"):
        check_settings_fit(load(lora[0], "run.dir=elsewhere"), store.path)
    check_settings_fit(load(*lora, "run.dir=elsewhere", part="eval"), store.path)
    assert not caplog.messages
    check_settings_fit(load(*lora, "model.name=acme/other"), store.path)
    assert f"model.name={tmp_path}/model, and this config has acme/other" in caplog.text


def test_an_override_that_means_another_folder_gets_the_way_back_to_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text("{model: {name: org/model}, data: {train: builtin:python-errors/train}}")
    store = RunStore(load_config("job.yaml"))
    store.record_episode(episode("d0-m0"))
    store.checkpoint_path(2).mkdir(parents=True)
    store.close("stopped")
    with pytest.raises(SetupError, match="holds no run") as refusal:
        find_checkpoint(load_config("job.yaml", ["trainer.eval_temperature=1"]).run_dir, "latest")
    advised = load_config("job.yaml", ["trainer.eval_temperature=1", str(refusal.value).split()[-1]])
    assert find_checkpoint(advised.run_dir, "latest") == (store.checkpoint_path(2), 2)


def test_an_edited_task_is_scored_again_and_no_other(load):
    store = RunStore(side_run(load(), "eval"))
    first, second = TaskRef("a", "", "1", ""), TaskRef("b", "", "2", "")
    store.replace_tasks(TaskSplit((), (first, second)))
    for place in range(2):
        store.record_episode(episode(f"e000000-t{place:05}-m00"))
    store.replace_tasks(TaskSplit((), (first, replace(second, digest="3"))))
    assert store.episode_ids() == ["e000000-t00000-m00-a1"]


def test_a_warm_start_skips_flagged_trials_and_held_out_tasks(load, tmp_path):
    store = RunStore(load())
    tasks = TaskSplit((TaskRef("a", "", "1", ""),), (TaskRef("a", "", "2", ""),))
    store.record_tasks(tasks)
    for each in (episode("d0-m0", reward=1.0, touched_tests=["test_a.py"]), episode("e0-t0-m0", reward=1.0)):
        store.record_episode(each)
        (store.trials / each.id).mkdir(parents=True)
        (store.trials / each.id / "result.json").write_text('{"verifier_result": {"rewards": {"reward": 1}}}')
    with pytest.raises(SetupError, match="1 flagged for changing the tests, 1 of a held-out task"):
        demonstrations(store.path, None, tasks=tasks)

    taught = tmp_path / "taught/trial"
    taught.mkdir(parents=True)
    (taught / "result.json").write_text("{}")
    (taught / "demonstration.json").write_text('{"task": "renamed", "digest": "2"}')
    with pytest.raises(SetupError, match="1 of a held-out task"):
        demonstrations(taught.parent, None, tasks=tasks)

    store.close("stopped")
    arguments = [str(tmp_path / "job.json"), f"data.train={tmp_path}/tasks"]
    assert accepted(training_command(load(), arguments, str(taught.parent))).run_dir == tmp_path / "run-2"


@pytest.mark.parametrize(
    ("ending", "turn", "said", "changes"),
    [
        ("no_answer", Turn([1] * 90, [2] * 8, None, "length", 0), "cut off", {"max_tokens": 32, "max_context": 122}),
        ("max_turns", None, "ran out of turns", {"max_turns": 20}),
        ("context", None, "filled the context", {"max_context": 150}),
        ("time", None, "ran out of time", {"timeout_seconds": 2}),
        ("no_answer", None, "no valid call", {}),
        ("finished", None, "wrong answer", {}),
    ],
)
def test_a_preview_without_reward_gives_commands_for_what_went_wrong(load, ending, turn, said, changes):
    config = side_run(load("rollout.max_tokens=8", "rollout.max_context=100"), "preview")
    store = RunStore(config)
    failed = episode("p0-m0", ending=ending, turn=turn)
    lines = advice_without_reward(config, store, [failed], context_tokens=100, model_tokens=150)
    commands = [line.strip() for line in lines if line.startswith("    ")]
    assert said in " ".join(lines) and commands[-1].startswith("seatrial teach")
    assert (
        config_of(commands[0]).rollout == config_of(commands[-1]).rollout == config.rollout.model_copy(update=changes)
    )
    assert not advice_without_reward(config, store, [failed, episode("p0-m1", reward=0.1)], 100, 150)
