"""The curriculum and mixtures, on a pool that makes up its episodes. tests/flows/test_curriculum.py has a real run."""

import json
import random
from collections import Counter

import pytest

from seatrial.base.errors import SeatrialError, SetupError
from seatrial.config import Config, read_config
from seatrial.config.sections import DataConfig, source_names
from seatrial.reporting.report.diagnosis import diagnose_records
from seatrial.runs.episodes import Episode
from seatrial.runs.records import BatchRecord, Origin, Outcome, TaskRef, TaskSplit
from seatrial.runs.store import RunStore
from seatrial.trainer.algorithms.advantages import AdvantageEstimator
from seatrial.training.batches import BatchCollector
from seatrial.training.steps import record_step
from seatrial.training.task_selection.curriculum import Curriculum
from seatrial.training.task_selection.earlier_rewards import copy_inherited_rewards, copy_named_rewards
from seatrial.training.task_selection.mixture import Mixture
from seatrial.training.task_selection.selector import TaskSelector
from tests.support.recorded import Recorded, chat, played

REWARDS = {"easy": [3.0], "hard": [0.0], "half": [1.5], "teach": [0.0, 1.0, 3.0]}
"""What a rollout may score, by the start of its task's name."""


def tasks_of(count, kinds=REWARDS):
    return tuple(TaskRef(f"{kind}-{n}", "", f"#{kind}-{n}", "", kind) for kind in kinds for n in range(count))


class KilledError(Exception):
    pass


class Run:
    """Collects batches as a run does, and stands in for its pool. It is killed after `lives` episodes."""

    def __init__(self, folder, tasks, lives=-1, trainer=None, reward=None, **rollout):
        rollout = {"curriculum": True, "tasks_per_step": 4, "group_size": 8, **rollout}
        self.config = Config(
            model={"name": "m"}, data={"train": "t"}, run={"dir": folder}, rollout=rollout, trainer=trainer
        )
        self.store = RunStore(self.config)
        self.store.unlock()
        self.tasks = self.store.record_tasks(TaskSplit(tasks, ()))
        copy_named_rewards(self.config.rollout, self.store, self.tasks)
        self.lives = lives
        self.reward = reward or (lambda each: random.Random(each.seed).choice(REWARDS[each.task.source]))
        staleness = self.config.trainer.max_staleness
        self.selector = TaskSelector(self.store, self.tasks, 0, staleness, curriculum=rollout["curriculum"])

    async def steps(self, last):
        batches = BatchCollector(self.config, self.store, self, self.selector, AdvantageEstimator("grpo", scale=True))
        for step in range(1, last + 1):
            if self.store.batch(step) is None:
                await batches.collect(step)
        return [(batch.groups, batch.task_rewards, batch.advantages) for batch in self.store.batches()]

    async def collect(self, groups, label, **options):
        return [[self.store.last_attempt(each.name) or self.roll_out(each) for each in group] for group in groups]

    def roll_out(self, rollout):
        if self.lives == 0:
            raise KilledError
        self.lives -= 1
        reward = self.reward(rollout)
        outcome = Outcome("finished", reward)
        if reward is None:
            outcome = Outcome("error", cause="sandbox", retryable=True)
        episode = Episode(rollout.name, 1, rollout.task.name, rollout.seed, outcome, chat("Q", "AB"), 0.0)
        self.store.record_episode(episode)
        return episode


def draws_by_rule(tasks, steps, rewards=REWARDS):
    """The tasks of steps of four groups of four."""
    curriculum = Curriculum(tasks, seed=0)
    rng = random.Random(0)
    drawn = []
    for _ in range(steps):
        pending = Counter()
        for _ in range(4):
            drawn.append(curriculum.choose(len(drawn), pending))
            pending[drawn[-1].name] += 1
        for task in drawn[-4:]:
            curriculum.observe(task.name, rng.choices(rewards[task.source], k=4))
    return drawn


def test_tasks_whose_rewards_differ_get_most_draws_and_all_others_are_revisited():
    late = draws_by_rule(tasks_of(3), 400)[100:]
    assert sum(task.source == "teach" for task in late) > 0.8 * len(late)
    assert set(late) == set(tasks_of(3))


def test_a_short_run_on_a_large_set_repeats_teachable_tasks_but_none_more_than_four_times():
    drawn = draws_by_rule(tasks_of(500), 50)
    repeated = {task: times for task, times in Counter(drawn).items() if times > 1}
    assert {task.source for task in repeated} == {"teach"} and max(repeated.values()) == 4
    assert sum(task.source == "teach" for task in drawn) > 0.45 * len(drawn)


def test_a_set_in_which_every_task_teaches_is_drawn_without_repeats():
    assert len(set(draws_by_rule(tasks_of(40, ["teach"]), 10, {"teach": range(100)}))) == 40


def test_a_task_that_begins_to_teach_is_drawn_often_again():
    curriculum = Curriculum(tasks_of(10, ["hard"]), seed=0)
    for task in tasks_of(10, ["hard"]) * 20:
        curriculum.observe(task.name, [0, 0, 0, 0])
    curriculum.observe("hard-3", [0, 1, 0, 0, 1, 0, 0, 0])
    assert [curriculum.choose(draw, Counter()).name for draw in range(200)].count("hard-3") > 100


async def test_a_group_stops_if_its_first_members_agree_and_every_token_is_counted(tmp_path):
    rewards = {0: [0, 0, 0, 1, 1, 1, 1, 1], 1: [1.5] * 8, 2: [0, 0, 3] + [0] * 5, 3: [0, None] + [0] * 6}
    run = Run(tmp_path, tasks_of(3), reward=lambda each: rewards[int(each.name[1:8])][int(each.name[-2:])])
    ((groups, _, _),) = await run.steps(1)
    assert [len(group) for group in groups] == [3, 3, 8, 8]  # An error is no agreement.
    assert [name for group in groups for name in group] == run.store.episode_ids()
    metrics = await record_step(run.config, run.store, run.tasks, 1, {}, {"update_seconds": 0, "sync_seconds": 0})
    assert (metrics["stopped_groups"], metrics["tokens_in_stopped_groups"]) == (2, 2 * 6)
    assert (metrics["tokens_sampled"], metrics["tokens_discarded"]) == (2 * 21, 2)


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, [3] * 11),
        ({"probe_size": 2}, [2] * 16),
        ({"probe_size": 99}, [8] * 4),
        ({"group_size": 2}, [2] * 4),
        ({"max_tasks_per_step": 4}, [3] * 4),
        ({"min_signal_groups": 1, "max_tasks_per_step": 14}, [3] * 14),
    ],
)
async def test_the_refill_spends_what_was_saved_within_the_cap(tmp_path, settings, sizes):
    ((groups, _, _),) = await Run(tmp_path, tasks_of(2, ["hard"]), **settings).steps(1)
    assert [len(group) for group in groups] == sizes


@pytest.mark.parametrize(("teaching", "draws"), [(1, 18), (2, 8)])
async def test_a_batch_is_refilled_only_if_under_a_quarter_of_its_groups_go_on(tmp_path, teaching, draws):
    def reward(rollout):
        return float(int(rollout.name[1:8]) < teaching and rollout.name.endswith("m00"))

    ((groups, _, _),) = await Run(tmp_path, tasks_of(3), reward=reward, tasks_per_step=8).steps(1)
    assert [len(group) for group in groups] == [8] * teaching + [3] * (draws - teaching)


@pytest.mark.parametrize("staleness", [0, 2])
async def test_a_run_that_is_killed_or_extended_makes_the_batches_of_an_unbroken_one(tmp_path, staleness):
    trainer = {"max_staleness": staleness, "max_training_steps": 7}
    unbroken = await Run(tmp_path / "unbroken", tasks_of(3), trainer=trainer, group_size=6).steps(7)
    await Run(tmp_path / "run", tasks_of(3), trainer=trainer | {"max_training_steps": 3}, group_size=6).steps(3)
    for lives in (5, 9, 13, 7):
        with pytest.raises(KilledError):
            await Run(tmp_path / "run", tasks_of(3), lives, trainer, group_size=6).steps(7)
    assert await Run(tmp_path / "run", tasks_of(3), trainer=trainer, group_size=6).steps(7) == unbroken


@pytest.mark.parametrize(("changed_step", "matters"), [(1, True), (2, False)])
def test_with_a_staleness_of_one_step_three_depends_on_the_rewards_of_step_one_only(tmp_path, changed_step, matters):
    found = []
    for rewards in ([0, 0, 0, 0], [0, 1, 0, 1]):
        run = Run(tmp_path / str(rewards), tasks_of(1), trainer={"max_staleness": 1})
        for step in (1, 2):
            results = [(draw.task.name, [0, 0, 0, 0]) for draw in run.selector.draws(step, 4)]
            if step == changed_step:
                results[0] = (results[0][0], rewards)
            run.store.record_batch(BatchRecord(step, [], {}, 0.0, 4 * step, 0.0, task_rewards=results))
        found.append(run.selector.draws(3, 20))
    assert (found[0] != found[1]) == matters


async def test_a_plain_run_records_nothing_of_the_curriculum(tmp_path):
    run = Run(tmp_path, (TaskRef("a", "", "", ""),), curriculum=False, reward=lambda each: 0.0)
    ((groups, _, _),) = await run.steps(1)
    assert [len(group) for group in groups] == [8] * 4
    assert "task_rewards" not in (tmp_path / "batches/000001.json").read_text()
    assert list(json.loads((tmp_path / "tasks.json").read_text())["train"][0]) == ["name", "path", "digest", "family"]


def teachable_share(run):
    return sum(draw.task.source == "teach" for draw in run.selector.draws(1, 20)) / 20


async def test_it_starts_from_a_named_run_or_the_one_that_it_continues_and_then_needs_neither(tmp_path):
    await Run(tmp_path / "earlier", tasks_of(5), curriculum=False, tasks_per_step=20).steps(1)
    continuing = Run(tmp_path / "continuing", tasks_of(5))
    continuing.store.record_origin(Origin(str(tmp_path / "earlier"), 1, 1, 20))
    copy_inherited_rewards(continuing.config.rollout, continuing.store)
    named = Run(tmp_path / "named", tasks_of(5), curriculum_from=tmp_path / "earlier")
    assert teachable_share(Run(tmp_path / "cold", tasks_of(5))) == 0.25
    assert teachable_share(named) >= 0.5 and teachable_share(continuing) >= 0.5

    await named.steps(1)
    (tmp_path / "earlier").rename(tmp_path / "gone")
    resumed = Run(tmp_path / "named", tasks_of(5), curriculum_from=tmp_path / "earlier")
    assert len(resumed.store.earlier_rewards()) == 20


@pytest.mark.parametrize(("temperature", "rewards"), [(0, [1, 1]), (1, [1]), (1, [1, None])])
def test_an_evaluation_that_cannot_show_whether_rollouts_differ_is_refused(tmp_path, temperature, rewards):
    earlier = Recorded(tmp_path / "eval", trainer={"eval_temperature": temperature})
    earlier.record_tasks(TaskSplit((), tasks_of(1)))
    earlier.add_eval(0, [played(reward, task="easy-0") for reward in rewards])
    with pytest.raises(SetupError, match=r"rollout\.curriculum_from: .*trainer\.eval_samples=4"):
        Run(tmp_path / "run", tasks_of(1), curriculum_from=tmp_path / "eval")


def test_a_folder_that_is_no_run_is_refused_and_its_path_is_relative_to_the_config(tmp_path):
    (tmp_path / "job.yaml").write_text("{model: {name: a/b}, data: {train: .}, rollout: {curriculum_from: old}}")
    assert read_config(tmp_path / "job.yaml").rollout.curriculum_from == tmp_path / "old"
    with pytest.raises(SetupError, match=r"rollout\.curriculum_from: .*old does not exist"):
        Run(tmp_path / "run", tasks_of(1), curriculum_from=tmp_path / "old")


def test_the_diagnosis_goes_by_the_held_out_score():
    steps = [{"step": step, "mean_reward": 1 - step / 20, "groups_with_signal": 4} for step in range(1, 11)]

    def headline(change, curriculum=True):
        evals = [{"step": step, "scores": dict.fromkeys("abcdef", score)} for step, score in ((0, 0), (10, change))]
        found = diagnose_records(steps, evals, {"rollout.curriculum": curriculum})
        return found and found.headline

    assert headline(1, curriculum=False) == "Reward has fallen"
    assert [headline(1), headline(0), headline(-1)] == [
        None,
        "The held-out score is flat",
        "The held-out score has fallen",
    ]


@pytest.mark.parametrize("weights", [(1, 1, 1, 1), (0.1, 0.2, 0.3, 0.4), (1000, 1, 1, 1), (3, 1e-9, 7.5, 1e9)])
def test_every_stretch_of_draws_is_close_to_the_weights(weights):
    mixture = Mixture(tasks_of(1), dict(zip(REWARDS, weights, strict=True)))
    counts = [0] * 4
    for draw in range(200):
        pool, earlier_draws = mixture.place_of(draw)
        assert earlier_draws == counts[pool]
        counts[pool] += 1
        assert counts == pytest.approx([(draw + 1) * weight / sum(weights) for weight in weights], abs=1.5)


@pytest.mark.parametrize("curriculum", [False, True])
def test_sources_are_drawn_by_weight_whatever_their_size(tmp_path, caplog, curriculum):
    tasks = tasks_of(2, ["easy", "half"]) + tasks_of(50, ["hard"])
    store = Run(tmp_path, tasks).store
    weights = {"easy": 3, "hard": 1, "half": 0, "empty": 5}
    selector = TaskSelector(store, TaskSplit(tasks, ()), 0, 0, weights=weights, curriculum=curriculum)
    drawn = [draw.task for draw in selector.draws(1, 40)]
    assert Counter(task.source for task in drawn) == {"easy": 30, "hard": 10} and len(set(drawn)) == 12
    assert "empty has no task left" in caplog.text

    set_aside = [task.name for task in tasks if task.source != "half"]
    store.record_batch(BatchRecord(1, [], {}, 0.0, 40, 0.0, set_aside[1:]))
    assert {draw.task.name for draw in selector.draws(2, 3)} == {"easy-0"}
    store.record_batch(BatchRecord(1, [], {}, 0.0, 40, 0.0, set_aside))
    with pytest.raises(SeatrialError, match="Every task has been set aside"):
        selector.draws(2, 3)


def test_each_source_gets_a_name_that_fits_in_a_metric():
    paths = ["/a/tasks", "/b/tasks/", "hf:org/set.v2", "/c/my rows.jsonl", "/", {"path": "/d", "name": "tasks"}]
    names = source_names(DataConfig(train=paths).train)
    assert names == ["tasks-2", "tasks-3", "set-v2", "my-rows-jsonl", "source", "tasks"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.train={path: ., weight: 0}", "every source has the weight 0"),
        ("data.train={path: ., weight: -1}", "data.train.0.weight"),
        ("data.train={path: ., max_reward: 0}", "data.train.0.max_reward"),
        ("data.train=[{path: ., name: a}, {path: ., name: a}]", "2 sources have the name a"),
        ("data.eval={path: ., weight: 2}", "take no weight"),
    ],
)
def test_a_wrong_mixture_is_refused(tmp_path, override, words):
    (tmp_path / "job.yaml").write_text("{model: {name: a/b}, data: {train: .}}")
    with pytest.raises(SetupError, match=words):
        read_config(tmp_path / "job.yaml", [override])


@pytest.mark.parametrize(
    ("backend", "rollout", "most_tasks"),
    [
        ("torch", {}, 32),
        ("torch", {"curriculum": False}, 8),
        ("cortex", {}, 8),
        ("cortex", {"max_tasks_per_step": 12}, 12),
        ("cortex", {"min_signal_groups": 1}, 32),
    ],
)
def test_it_is_on_by_default_and_on_cortex_a_step_does_not_grow_unasked(backend, rollout, most_tasks):
    config = Config(model={"name": "m"}, data={"train": "t"}, rollout=rollout, trainer={"backend": backend})
    assert config.most_tasks_per_step == most_tasks
