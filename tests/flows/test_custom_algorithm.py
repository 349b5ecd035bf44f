"""Preflight tries a user's own advantage and loss. test_tutorials.py trains with the manual's."""

import pytest

from seatrial.base.errors import SetupError
from seatrial.flows.run import train
from tests.support.simulated import simulating

pytestmark = pytest.mark.slow


async def test_preflight_refuses_a_broken_advantage_and_a_loss_that_the_backend_lacks(
    light_job, tmp_path, api, monkeypatch
):
    (tmp_path / "divides_by_spread.py").write_text(
        "def advantage(group):\n"
        "    spread = max(group.rewards) - min(group.rewards)\n"
        "    return [reward / spread for reward in group.rewards]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    settings = ["trainer.loss.advantage=divides_by_spread:advantage", "trainer.loss.algorithm=mine:loss"]
    with simulating() as backends, pytest.raises(SetupError) as refusal:
        await train(str(light_job), [f"run.dir={tmp_path}/run", *settings])
    assert "failed with ZeroDivisionError on the rewards [0.0, 0.0]" in str(refusal.value)
    assert "backend cannot run mine:loss. Choose grpo or gspo" in str(refusal.value)
    assert not backends[0].alive and not (tmp_path / "run/trials").exists()
