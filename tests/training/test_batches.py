"""Collecting batches when tasks break or give no signal."""

import asyncio
import logging
from dataclasses import replace

import pytest

from seatrial.base.errors import SeatrialError
from seatrial.driver.open_run import opened
from seatrial.reporting import step_log
from seatrial.reporting.metrics import group_metrics, step_metrics
from seatrial.runs.episodes import Episode
from seatrial.runs.records import BatchRecord, Outcome, TaskRef, TaskSplit
from seatrial.runs.store import RunStore
from seatrial.trainer.algorithms.advantages import AdvantageEstimator
from seatrial.training.batches import BatchCollector
from seatrial.training.task_selection.selector import TaskSelector
from tests.support.scripted import make_config, scripted_model, scripted_run
from tests.support.tasks import write_task


async def steps(tmp_path, count, sandbox=None, **rollout):
    """The tasks of each step's groups, and its batch record."""
    rollout = {"curriculum": False, "group_size": 4, "max_error_fraction": 0.5, **rollout}
    data = {"train": str(tmp_path / "tasks"), "eval_fraction": 0}
    config = make_config(
        tmp_path / "run", data=data, rollout=rollout, sandbox=sandbox, agent={"kwargs": {"finish": "."}}
    )
    replies = iter(["touch done", "true"] * 1000)
    mixed = scripted_model(lambda prompt, _: next(replies) if "mixed" in prompt else "true")
    async with scripted_run(config, mixed) as run:
        selector = TaskSelector(run.store, run.tasks, config.run.seed, max_staleness=0)
        batches = BatchCollector(config, run.store, run.pool, selector, AdvantageEstimator("grpo", scale=True))
        for step in range(1, count + 1):
            await batches.collect(step)
        records = [run.store.batch(step) for step in range(1, count + 1)]
        return [[run.store.episode(group[0]).task for group in record.groups] for record in records], records


async def test_a_task_that_keeps_erroring_is_set_aside_and_reported(tmp_path, caplog):
    for name in "ab":
        write_task(tmp_path / "tasks" / name, instruction=name)
    write_task(tmp_path / "tasks/broken", test="true")
    drawn, records = await steps(tmp_path, 3, tasks_per_step=3)
    assert [step.count("broken") for step in drawn] == [1, 0, 0] and [len(step) for step in drawn] == [3, 3, 3]
    assert records[-1].set_aside == ["broken"] and "broken is set aside" in caplog.text


async def test_a_brief_outage_sets_no_task_aside_and_a_build_that_always_fails_does(tmp_path):
    for name in "ab":
        write_task(tmp_path / "tasks" / name, instruction=name)
    outage = {"type": "tests.support.environments:Failing", "kwargs": {"when": "d0000000-"}}
    drawn, records = await steps(tmp_path, 2, outage, tasks_per_step=2, group_size=2, max_error_fraction=0.25)
    assert (records[0].suspects, records[1].suspects, records[1].set_aside) == ({drawn[0][0]: 1}, {}, [])

    write_task(tmp_path / "second/tasks/a")
    write_task(tmp_path / "second/tasks/unbuilt", dockerfile="FROM debian\nRUN false")
    _, records = await steps(tmp_path / "second", 2, tasks_per_step=2, group_size=2)
    assert [record.set_aside for record in records] == [[], ["unbuilt"]]


def test_with_overlap_draws_that_were_under_way_do_not_confirm_a_failure(tmp_path):
    outcomes = {"unlucky": Outcome("error", cause="sandbox", retryable=True), "other": Outcome("finished", 1.0)}
    episodes = [Episode("d0-m0", 1, task, 0, outcome, (), 0.0) for task, outcome in outcomes.items()]
    store = RunStore(make_config(tmp_path))
    selector = TaskSelector(store, TaskSplit((), ()), seed=0, max_staleness=2)
    for step, right in ((1, []), (2, []), (3, []), (4, ["unlucky"])):
        set_aside = selector.set_aside_after(step, episodes)
        store.record_batch(BatchRecord(step, [], {}, 0.0, step, 0.0, set_aside.tasks, set_aside.suspects))
        assert set_aside.tasks == right


async def test_a_task_that_does_not_build_ends_no_run_even_alone_in_its_step(tmp_path):
    write_task(tmp_path / "tasks/a")
    write_task(tmp_path / "tasks/unbuilt", dockerfile="FROM debian\nRUN false")
    _, records = await steps(tmp_path, 4, tasks_per_step=1, group_size=2)
    assert records[-1].set_aside == ["unbuilt"]


async def test_errors_on_several_tasks_still_stop_the_run_and_name_one(tmp_path):
    for name in ("broken1", "broken2", "fine"):
        write_task(tmp_path / "tasks" / name, instruction=name, **({} if name == "fine" else {"test": "true"}))
    with pytest.raises(SeatrialError, match=r"4 of 6 rollouts errored.* on the task broken\d"):
        await steps(tmp_path, 1, tasks_per_step=3, group_size=2, max_error_fraction=0.25)


@pytest.mark.parametrize(("wanted", "cap"), [(2, 30), (9, 5)])
async def test_further_tasks_are_drawn_until_enough_groups_have_signal_or_the_cap(tmp_path, wanted, cap):
    for name in ("flat1", "flat2", "mixed"):
        write_task(tmp_path / "tasks" / name, instruction=name)
    ((drawn,), (record,)) = await steps(
        tmp_path, 1, tasks_per_step=1, min_signal_groups=wanted, max_tasks_per_step=cap, concurrency=1
    )
    assert record.cursor == len(drawn) and (len(drawn) == cap or (drawn.count("mixed") == wanted and len(drawn) < 9))


@pytest.mark.parametrize(("signals", "warned_after"), [([0, 1, 0, 0, 0], [3]), ([0] * 8, [2, 4])])
async def test_a_run_with_no_signal_says_so(tmp_path, caplog, signals, warned_after):
    async with opened(make_config(tmp_path), "done") as run:
        for step, signal in enumerate(signals, 1):
            metrics = step_metrics([]) | group_metrics([], {}, {})
            metrics |= {"step": step, "groups_with_signal": signal, "all_fail_groups": 4}
            run.store.record_step(metrics)
            step_log.log_step(run.store, metrics, len(signals))
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    for warning, steps in zip(warnings, warned_after, strict=True):
        assert warning.startswith(f"For {steps} steps") and "seatrial run " in warning


async def test_an_episode_that_a_later_round_retries_gets_its_advantage(tmp_path):
    class RetryingPool:
        """The first group's second member errors, and has a rewarded second attempt once more groups are drawn."""

        async def collect(self, groups, label, **options):
            flat = Outcome("finished", 0.0)
            found = [[Episode(each.name, 1, each.task.name, 0, flat, (), 0.0) for each in group] for group in groups]
            if len(groups) == 1:
                found[0][1] = replace(found[0][1], outcome=Outcome("error", cause="sandbox"))
            else:
                found[0][1] = replace(found[0][1], attempt=2, outcome=Outcome("finished", 1.0))
            return found

    config = make_config(tmp_path, rollout={"tasks_per_step": 1, "group_size": 2, "min_signal_groups": 1})
    store = RunStore(config)
    selector = TaskSelector(store, TaskSplit((TaskRef("a", "a", "a", "a"),), ()), seed=0, max_staleness=0)
    await BatchCollector(config, store, RetryingPool(), selector, AdvantageEstimator("grpo", scale=False)).collect(1)
    signal = {name: advantage for name, advantage in store.batch(1).advantages.items() if advantage}
    assert signal == {"d0000000-m00-a1": -0.5, "d0000000-m01-a2": 0.5}


@pytest.mark.parametrize("staleness", [0, 1])
async def test_a_group_goes_on_without_waiting_for_the_probe_of_another(tmp_path, staleness):
    """The first draw's probe agrees. It cannot end until the second draw, of this step or the next, has all members."""
    for name in ("task-a", "task-b"):
        write_task(tmp_path / "tasks" / name, instruction=name)
    steps = 1 + staleness
    config = make_config(
        tmp_path / "run",
        data={"train": str(tmp_path / "tasks"), "eval_fraction": 0},
        rollout={"curriculum": True, "tasks_per_step": 2 // steps, "max_tasks_per_step": 2 // steps, "group_size": 3},
        trainer={"max_staleness": staleness, "max_training_steps": steps},
        agent={"kwargs": {"finish": "."}},
    )
    replies = ["true", "true", "touch done"]
    second_is_whole = asyncio.Event()

    async def reply(prompt, _):
        if first.task.name in prompt:
            await asyncio.wait_for(second_is_whole.wait(), 60)
            return "true"
        if len(replies) == 1:
            second_is_whole.set()
        return replies.pop()

    async with scripted_run(config, scripted_model(reply)) as run:
        selector = TaskSelector(run.store, run.tasks, config.run.seed, staleness, curriculum=True)
        (first,) = selector.draws(1, 1)
        batches = BatchCollector(config, run.store, run.pool, selector, AdvantageEstimator("grpo", scale=True))
        for step in range(1, steps + 1):
            await batches.collect(step)
        groups = [group for batch in run.store.batches() for group in batch.groups]
        rewards = [sorted(run.store.episode(name).outcome.reward for name in group) for group in groups]
        assert rewards == [[0, 0], [0, 0, 1]] and len(run.store.episode_ids()) == 5
