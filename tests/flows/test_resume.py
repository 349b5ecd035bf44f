"""Whatever happens between a run's start and its end, the weights get the batches of an unbroken run."""

import shutil
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from prefect.exceptions import CancelledRun

from seatrial.base.errors import SeatrialError, SetupError, TransientError
from seatrial.flows.run import train
from seatrial.reporting import timing
from seatrial.reporting.status import run_status
from seatrial.runs.folder import RunFolder
from tests.support.environments import IDLE
from tests.support.processes import until
from tests.support.simulated import SimulatedBackend, simulating, weights_in, write_simulated_job

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("api")]

SETTINGS = [IDLE, "trainer.warmup_steps=4", "trainer.eval_max_tasks=0", "trainer.checkpoint_interval=2"]
_unbroken = []
_groups_of_unbroken = Counter()


async def run(job, folder, steps, *more, kind=SimulatedBackend, flow=train):
    with simulating(kind):
        await flow(str(job), [f"run.dir={folder}", f"trainer.max_training_steps={steps}", *SETTINGS, *more])
    return RunFolder(folder)


class NotingGroups(SimulatedBackend):
    async def sample(self, request):
        _groups_of_unbroken[request.group] += 1
        return await super().sample(request)


@pytest.fixture
async def unbroken(api, light_job, tmp_path_factory):
    if not _unbroken:
        _unbroken.append(await run(light_job, tmp_path_factory.mktemp("unbroken"), 4, kind=NotingGroups))
    assert len(weights_in(_unbroken[0].model)) == 4
    return _unbroken[0]


def tasks_of(folder):
    return [folder.episode(group[0]).task for step in folder.steps() for group in folder.batch(step["step"]).groups]


async def test_a_run_that_ended_with_an_epoch_goes_on_as_an_unbroken_one(light_job, tmp_path, unbroken):
    assert len(set(tasks_of(await run(light_job, tmp_path, 2)))) == 6
    folder = await run(light_job, tmp_path, 4)
    assert tasks_of(folder) == tasks_of(unbroken) and weights_in(folder.model) == weights_in(unbroken.model)


async def test_the_sampler_is_told_each_requests_group(unbroken):
    assert _groups_of_unbroken == {f"d{draw:07}": 2 for draw in range(12)}


async def test_a_changed_task_or_setting_is_refused_by_name(tmp_path):
    job = write_simulated_job(tmp_path / "job")
    await run(job, tmp_path / "run", 2)
    with pytest.raises(SetupError, match=r"trainer\.learning_rate"):
        await run(job, tmp_path / "run", 3, "trainer.learning_rate=0.5")
    (tmp_path / "job/train/red0/instruction.md").write_text("blue")
    with pytest.raises(SetupError, match=r"task set has changed.*red0 was edited"):
        await run(job, tmp_path / "run", 3)
    assert len(run_status(tmp_path / "run")["steps"]) == 2


def failing_once(error, *, at):
    """The update is applied, and its reply is lost."""
    failed = []

    class Failing(SimulatedBackend):
        async def update(self, batch):
            metrics = await super().update(batch)
            if len(self.applied) == at and not failed:
                failed.append(error)
                raise error
            return metrics

    return Failing


async def test_a_retry_of_the_flow_resumes(light_job, tmp_path, unbroken):
    kind = failing_once(SeatrialError("no"), at=4)
    folder = await run(light_job, tmp_path, 4, kind=kind, flow=train.with_options(retries=1))
    assert weights_in(folder.model) == weights_in(unbroken.model) and folder.episode_ids() == unbroken.episode_ids()
    assert "Restored the checkpoint of step 2" in folder.log.read_text()


async def test_damaged_checkpoints_give_way_to_a_replay(light_job, tmp_path, unbroken):
    shutil.copytree(unbroken.path, folder := tmp_path / "run")
    torn, missing = folder.glob("checkpoints/*/weights.json")
    torn.write_bytes(b"torn")
    missing.unlink()
    resumed = await run(light_job, folder, 5)
    assert weights_in(resumed.model)[:4] == weights_in(unbroken.model)
    assert resumed.log.read_text().count("is damaged") == 2


async def test_overlap_trains_on_the_same_draws_and_loses_nothing_to_a_dead_trainer(light_job, tmp_path, unbroken):
    kind = failing_once(TransientError("It died."), at=2)
    folder = await run(
        light_job,
        tmp_path,
        4,
        "trainer.max_staleness=2",
        "trainer.eval_max_tasks=1",
        "trainer.eval_interval=1",
        kind=kind,
    )
    assert weights_in(folder.model) == weights_in(unbroken.model)
    assert [name for name in folder.episode_ids() if name[0] == "d"] == unbroken.episode_ids()
    staleness = [step["max_staleness"] for step in folder.steps()]
    assert (
        staleness[0] == 0 and 1 <= max(staleness) <= 2 and not any(step["max_staleness"] for step in unbroken.steps())
    )
    for name in (name for name in folder.episode_ids() if name[0] == "e"):
        assert {turn.version for turn in folder.episode(name).turns} == {int(name[1:7])}
    assert all(0 <= step[name] <= 1 for step in folder.steps() for name in ("sampler_idle", "trainer_idle"))


async def test_episodes_that_a_lower_limit_makes_too_stale_are_dropped_and_counted(light_job, tmp_path):
    class Ending(SimulatedBackend):
        async def update(self, batch):
            await until(lambda: len(RunFolder(tmp_path).episode_ids()) == 18)
            raise SeatrialError("no")

    with pytest.raises(SeatrialError):
        await run(light_job, tmp_path, 3, "trainer.max_staleness=2", kind=Ending)
    with pytest.raises(SetupError, match=r"trainer\.max_staleness: .* began with 2, and cannot resume with 0"):
        await run(light_job, tmp_path, 3, "trainer.max_staleness=0")
    steps = (await run(light_job, tmp_path, 3, "trainer.max_staleness=1")).steps()
    assert [(step["stale_dropped"], step["max_staleness"]) for step in steps] == [(0, 0), (0, 1), (6, 0)]


async def test_a_budget_stops_between_steps_with_a_checkpoint(light_job, tmp_path, monkeypatch):
    class Slow(SimulatedBackend):
        async def update(self, batch):
            monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3000))
            return await super().update(batch)

    with pytest.raises(CancelledRun, match=r"run\.max_hours"):
        await run(light_job, tmp_path, 4, "run.max_hours=1", kind=Slow)
    found = run_status(tmp_path)
    assert (found["state"], len(found["steps"]), found["checkpoints"]) == ("stopped", 1, [1])


async def test_old_trials_are_pruned_and_their_episodes_kept(light_job, tmp_path):
    folder = await run(light_job, tmp_path, 3, "run.keep_trials=1", "trainer.eval_max_tasks=2")
    kept = {path.name for path in folder.trials.iterdir() if not path.name.startswith("check")}
    last = {name for group in folder.batch(3).groups for name in group}
    assert kept == last | {"e000003-t00000-m00-a1", "e000003-t00001-m00-a1"} and len(folder.episode_ids()) == 22


async def test_another_run_goes_on_with_the_weights_schedule_and_place_in_the_data(light_job, tmp_path, unbroken):
    first = await run(light_job, tmp_path / "first", 3)
    with pytest.raises(SetupError, match=r"trainer\.lora\.rank=0"):
        await run(light_job, tmp_path / "other", 1, f"run.continue_from={first.path}", "trainer.lora.rank=4")
    with pytest.raises(SetupError, match="`last` is for runs on a schedule"):
        await run(light_job, tmp_path / "other", 1, "run.continue_from=last")
    second = await run(light_job, tmp_path / "second", 1, f"run.continue_from={first.path}")
    assert weights_in(second.model) == weights_in(unbroken.model) and second.steps()[0]["max_staleness"] == 0
    shutil.rmtree(first.path)
    shutil.rmtree(second.checkpoint_path(1))
    assert weights_in((await run(light_job, second.path, 2, f"run.continue_from={first.path}")).model)[
        :4
    ] == weights_in(unbroken.model)
