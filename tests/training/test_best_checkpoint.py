"""The checkpoint with the highest held-out score outlives `trainer.keep_checkpoints`, and kills."""

import asyncio

import pytest

from seatrial import SetupError
from seatrial.config import Config
from seatrial.reporting.status import run_status
from seatrial.runs.best_checkpoint import best_checkpoint
from seatrial.runs.schedules.series import Series
from seatrial.training.finding_checkpoints import find_checkpoint
from seatrial.training.publishing import closing_summary
from seatrial.training.weights import WeightManager
from tests.support.recorded import Recorded, played
from tests.support.simulated import SimulatedBackend, weights_in


class Run:
    """The loop of a run on the simulated backend, with scores that the test gives."""

    def __init__(self, folder, **trainer):
        trainer = {"keep_checkpoints": 1, "checkpoint_interval": 2, **trainer}
        self.config = Config(model={"name": "tiny"}, data={"train": "tasks"}, trainer=trainer)
        self.store = Recorded(folder, trainer=trainer)
        self.store.unlock()
        self.restart()

    def restart(self, kind=SimulatedBackend):
        self.weights = WeightManager(self.config, self.store, kind([]))

    def evaluate(self, step, *rewards):
        self.store.add_eval(step, *([played(reward, task=f"t{index}")] for index, reward in enumerate(rewards)))

    async def step(self, *rewards):
        self.store.add_step([played(0.0), played(1.0)])
        step = self.store.steps_done()
        await self.weights.update(step)
        await self.weights.checkpoint_if_due(step)
        if rewards:
            self.evaluate(step, *rewards)
            await self.weights.checkpoint_if_best(step)

    async def train(self, *scores):
        for rewards in scores:
            await self.step(*rewards)
        await self.weights.checkpoint(self.store.steps_done())
        return self.store.checkpoints()


@pytest.mark.parametrize(
    ("scores", "kept"),
    [
        pytest.param([[0.2], [0.4], [0.9], [0.5], [0.6], [0.1]], [3, 6], id="no checkpoint was due at the best step"),
        pytest.param([[0.2], [0.9], [0.3], [0.5], [], []], [2, 6], id="one was due"),
        pytest.param([[0.9], [0.1], [0.1], [1.0]], [4], id="the last step replaces an earlier best"),
        pytest.param([[0.5], [0.5], [0.5], [0.5]], [4], id="ties cost no disk"),
        pytest.param([[1, 1, 0], [1, 0.9, None], [0, 0, 0], []], [1, 4], id="an error on a hard task is no gain"),
        pytest.param([[1, None, None], [0.5, 1, 1], [0, 0, 0], []], [2, 4], id="most tasks errored"),
        pytest.param([[None], [], [], []], [4], id="no score"),
    ],
)
async def test_the_best_is_kept_beside_the_newest(tmp_path, scores, kept):
    run = Run(tmp_path)
    assert await run.train(*scores) == kept
    assert [len(weights_in(run.store.checkpoint_path(step))) for step in kept] == kept
    if scores[0] == [None]:
        with pytest.raises(SetupError, match="None has a held-out score"):
            find_checkpoint(tmp_path, "best")
    else:
        assert find_checkpoint(tmp_path, "best") == (run.store.checkpoint_path(kept[0]), kept[0])


async def test_a_best_checkpoint_that_a_kill_cut_short_is_written_on_resume(tmp_path):
    class NeverFinishing(SimulatedBackend):
        async def finish_checkpoint(self):
            self.writer = asyncio.current_task()
            await asyncio.Event().wait()

    run = Run(tmp_path, checkpoint_interval=0)
    await run.train([0.5])
    run.restart(NeverFinishing)
    await run.step(0.9)
    await run.step()
    await asyncio.sleep(0)
    run.weights.backend.writer.cancel()
    await run.weights.close()
    assert run.store.checkpoints() == [1]
    run.restart()
    assert await run.train([0.1]) == [2, 4]
    assert len(weights_in(run.store.checkpoint_path(2))) == 2


async def test_what_is_said_of_the_best(tmp_path):
    run = Run(tmp_path / "run")
    run.evaluate(0, 0.8)
    await run.train([0.6], [0.4])
    best = run_status(run.store.path)["best_checkpoint"]
    assert (best["step"], best["avg_score"]) == (1, 0.6)
    assert "began with scored higher, 0.800" in best["note"] and "optimistic" in best["note"]
    assert any(best["note"] in line and "--checkpoint best" in line for line in closing_summary(run.store))

    without = Run(tmp_path / "without", keep_best_checkpoint=False)
    assert await without.train([0.6], [0.4]) == [2]
    assert "Step 1 scored higher, 0.600, but has no checkpoint" in best_checkpoint(without.store).sentence()


async def test_in_a_schedules_folder_best_means_the_model_of_the_best_run(tmp_path):
    series = Series(tmp_path)
    first, second = (Run(series.path / name) for name in ("1-a", "2-b"))
    await first.train([0.9], [0.5])
    await second.train([0.1], [0.1], [0.1])
    with pytest.raises(SetupError, match="marked as the best"):
        find_checkpoint(tmp_path, "best")
    series.record_best(first.store, {})
    assert find_checkpoint(tmp_path, "best")[0] == first.store.checkpoint_path(2)
    assert find_checkpoint(tmp_path, "latest")[0] == second.store.checkpoint_path(3)
    assert find_checkpoint(first.store.path, "best")[0] == first.store.checkpoint_path(1)
