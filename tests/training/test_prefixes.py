"""Starts from a prefix. The first tests use a pool that makes up its episodes, and the last has real rollouts."""

import json
import random
import shutil
from collections import Counter

import pytest

from seatrial import open_run
from seatrial.base.errors import SetupError
from seatrial.config import Config
from seatrial.rollout.pool import RolloutPool
from seatrial.runs.episodes import Episode
from seatrial.runs.records import TEACHER, GroupResult, Outcome, Prefix, TaskRef, TaskSplit
from seatrial.runs.store import RunStore
from seatrial.trainer.algorithms.advantages import AdvantageEstimator
from seatrial.trainer.turns import Turn
from seatrial.training.batches import BatchCollector, load_batch, training_examples
from seatrial.training.steps import record_step
from seatrial.training.task_selection.prefixes import PrefixSchedule
from seatrial.training.task_selection.selector import TaskSelector
from seatrial.training.task_selection.teacher_episodes import copy_teacher_episodes
from tests.support.scripted import in_order, make_config, roll_out, rollouts, scripted_model
from tests.support.tasks import REWARD_IF_DONE, write_task

NO_TIMES = {"update_seconds": 0, "sync_seconds": 0}


def lengths_after(passes, teacher_turns=16):
    """The length of each next prefix, when groups of four have these numbers of passes."""
    schedule = PrefixSchedule(lambda task: teacher_turns)
    lengths = []
    for passed in passes:
        schedule.observe(GroupResult("task", 4, passed, 0 < passed < 4, schedule.choose("task")))
        prefix = schedule.choose("task")
        lengths.append(prefix.turns if prefix else 0)
    return lengths


@pytest.mark.parametrize(
    ("passes", "lengths"),
    [
        ([1, 4, 2], [0, 0, 0]),
        ([0, 0, 0, 0, 0, 0], [8, 12, 14, 15, 0, 8]),  # After the longest prefix, the task is tried unaided again.
        ([0, 2, 1, 3, 4, 4, 4], [8, 8, 8, 6, 3, 1, 0]),
        ([0, 4, 4, 4, 4, 0], [8, 4, 2, 1, 0, 1]),  # It goes back to the last length that helped.
    ],
)
def test_a_prefix_grows_while_the_task_is_stuck_and_shrinks_while_it_passes(passes, lengths):
    assert lengths_after(passes) == lengths


def test_a_task_needs_a_successful_episode_and_prefers_its_own():
    assert lengths_after([0, 0], teacher_turns=None) == [0, 0]
    schedule = PrefixSchedule(lambda task: 16)
    schedule.observe(GroupResult("task", 1, 0, False))
    schedule.observe(GroupResult("task", 4, 0, True))
    assert schedule.choose("task") is None  # Errors show nothing, and partial rewards that differ already teach.
    schedule.observe(GroupResult("task", 4, 1, True, solution=Prefix("own", 2)))
    chosen = []
    for _ in range(3):
        schedule.observe(GroupResult("task", 4, 0, False, schedule.choose("task")))
        chosen.append(schedule.choose("task"))
    assert chosen == [Prefix("own", 1), None, Prefix(TEACHER, 8)]  # Its own did not help, so it passed by luck.


class KilledError(Exception):
    pass


class Run:
    """Stands in for the pool. An episode has eight turns, and passes more often after a longer prefix."""

    def __init__(self, folder, lives=-1, staleness=0, steps=12, **rollout):
        rollout = {"prefixes": True, "curriculum": False, "tasks_per_step": 2, "group_size": 4, **rollout}
        trainer = {"max_staleness": staleness, "max_training_steps": steps}
        self.config = Config(
            model={"name": "m"}, data={"train": "t"}, run={"dir": folder}, rollout=rollout, trainer=trainer
        )
        self.store = RunStore(self.config)
        self.store.unlock()
        self.tasks = self.store.record_tasks(TaskSplit(tuple(TaskRef(name, "", name, "") for name in "abc"), ()))
        turns = [Turn(range(2 * index + 1), [2 * index + 1], None, "stop", 0) for index in range(8)]
        self.store.record_teacher_episode(Episode("trial", 1, "a", 0, Outcome("finished", 1.0), turns, 0.0))
        self.lives = lives

    async def steps(self):
        settings = self.config.rollout
        staleness = self.config.trainer.max_staleness
        selector = TaskSelector(self.store, self.tasks, 0, staleness, curriculum=settings.curriculum, prefixes=True)
        batches = BatchCollector(self.config, self.store, self, selector, AdvantageEstimator("grpo", scale=True))
        for step in range(1, self.config.trainer.max_training_steps + 1):
            if self.store.batch(step) is None:
                await batches.collect(step)
        return [(batch.groups, batch.results, batch.task_rewards, batch.advantages) for batch in self.store.batches()]

    async def collect(self, groups, label, **options):
        return [[self.store.last_attempt(each.name) or self.roll_out(each) for each in group] for group in groups]

    def roll_out(self, rollout):
        if self.lives == 0:
            raise KilledError
        self.lives -= 1
        given = len(rollout.prefix)
        chance = given / 7 + 0.15 * (rollout.task.name == "b")
        outcome = Outcome("finished", float(random.Random(rollout.seed).random() < chance), prefix_turns=given)
        turns = [Turn(range(2 * index + 1), [2 * index + 1], None, "stop", 0, index >= given) for index in range(8)]
        episode = Episode(rollout.name, 1, rollout.task.name, rollout.seed, outcome, turns, 0.0)
        self.store.record_episode(episode)
        return episode


@pytest.mark.parametrize("settings", [{}, {"staleness": 2, "curriculum": True}])
async def test_a_run_that_is_killed_or_extended_chooses_the_same_prefixes(tmp_path, settings):
    right = await Run(tmp_path / "unbroken", **settings).steps()
    sources = {result.prefix.episode for _, results, _, _ in right for result in results if result.prefix}
    assert TEACHER in sources and (settings or len(sources) > 1)
    await Run(tmp_path / "broken", steps=4, **settings).steps()
    for _ in range(4):
        with pytest.raises(KilledError):
            await Run(tmp_path / "broken", lives=9, **settings).steps()
    assert await Run(tmp_path / "broken", **settings).steps() == right


async def test_aided_rewards_are_kept_apart_from_unaided_ones(tmp_path):
    run = Run(tmp_path, curriculum=True, probe_size=4, tasks_per_step=3, steps=3)
    await run.steps()
    batch = next(batch for batch in run.store.batches() if any(result.prefix for result in batch.results))
    assert [task for task, _ in batch.task_rewards] == [result.task for result in batch.results if not result.prefix]
    metrics = await record_step(run.config, run.store, run.tasks, batch.step, {}, NO_TIMES)
    episodes = open_run(tmp_path).episodes.query("step == @batch.step")
    aided = episodes.query("prefix_turns > 0")
    assert metrics["prefixed_groups"] == aided["group"].nunique() > 0
    assert metrics["prefixed_mean_reward"] == aided["reward"].mean() != metrics["mean_reward"]
    assert metrics["mean_reward"] == episodes.query("prefix_turns == 0")["reward"].mean()
    assert metrics["tokens_sampled"] == (8 - episodes["prefix_turns"]).sum()
    draw = json.loads((tmp_path / f"draws/{aided['group'].iloc[0][1:]}.json").read_text())
    assert draw["prefix"]["turns"] == aided["prefix_turns"].iloc[0]


async def test_a_group_goes_on_from_a_teachers_turns_and_trains_only_its_own(tmp_path):
    """The teacher's first command prints something new each time."""
    task = write_task(tmp_path / "task", test=REWARD_IF_DONE.replace("[ -e /app/done ]", "[ -e /app/a/done ]"))
    teacher = scripted_model(in_order("date +%N", "mkdir a", "touch a/done", "exit"))
    await roll_out(tmp_path / "teacher", task, teacher)

    def student(prompt, request):
        if prompt.count("<|im_start|>assistant") == 3 and request.seed == model.sampler.requests[first_aided].seed:
            return "touch a/done"
        return "exit"

    model = scripted_model(student)
    first_aided = 2
    rollout = {"prefixes": True, "prefixes_from": tmp_path / "teacher", "tasks_per_step": 1, "group_size": 2}
    config = make_config(tmp_path / "run", rollout=rollout)
    store = RunStore(config)
    with pytest.raises(SetupError, match="Skipped: 1 of no training task"):
        copy_teacher_episodes(config, store, [TaskRef("other", "other", "", "")], model)
    tasks = store.record_tasks(TaskSplit((rollouts(task)[0].task,), ()))
    copy_teacher_episodes(config, store, tasks.train, model)
    shutil.rmtree(tmp_path / "teacher")
    pool = await RolloutPool.start(config, store, model, model.sampler)
    try:
        selector = TaskSelector(store, tasks, 0, 0, prefixes=True)
        batches = BatchCollector(config, store, pool, selector, AdvantageEstimator("grpo", scale=True))
        for step in (1, 2):
            await batches.collect(step)
    finally:
        await pool.stop()
        store.close("completed")

    batch, (group,) = await load_batch(store, 2)
    assert batch.results == [GroupResult("task", 2, 1, True, Prefix(TEACHER, 2))]
    for episode in group:
        assert episode.outcome.prefix_turns == 2
        assert [turn.sampled for turn in episode.turns[:2]] == [
            model.chat.encode(f"{text}<|im_end|>", at_start=False) for text in ("date +%N", "mkdir a")
        ]
    trained = [turn for example in training_examples([group], batch.advantages) for turn in example.turns]
    assert Counter(trained) == Counter(model.sampler.turns[first_aided:]) and len(trained) == 3
