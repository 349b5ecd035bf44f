"""Fails when Harbor changes the code that the patches in `rollout/` rely on."""

import json
from unittest import mock

import dirhash
import harbor.utils.logger
from harbor.models.job import lock
from harbor.models.task.task import Task
from harbor.publisher.packager import Packager
from harbor.trial.trial import Trial
from harbor.verifier.verifier import Verifier

from seatrial.runs.folder import RunFolder
from tests.support.patches import assert_unchanged
from tests.support.scripted import in_order, roll_out, scripted_model
from tests.support.tasks import write_task


def test_harbor_is_unchanged_where_we_patch_it():
    recorded = {
        Trial._record_exception: "f6168de5a3c6",
        Trial.run: "b219797eddcb",  # It passes exceptions to `_record_exception`.
        Trial._run_agent_phase: "9b2c5ac9b6a0",  # It looks up the agent's `run`, and calls it.
        Trial._init_logger: "682d85e8f661",
        Trial._verify_with_timeout: "db05840e2139",
        Verifier.verify: "1991f574c642",  # It calls `_parse_reward_json`.
        harbor.utils.logger: "df446aafafae",
    }
    assert_unchanged("src/seatrial/rollout/harbor_patches.py", recorded)
    assert Trial.__module__ == "harbor.trial.trial", "The names of the trials' loggers contain this."


def test_harbor_loads_and_hashes_a_task_as_it_did():
    recorded = {
        Trial.create: "fc1223d21e9d",  # It calls `_load_task` on its own class, and builds the trial.
        Trial._load_task: "d14585560ef2",
        Task.__init__: "6cd990a9d401",  # Only its `config` may change during a trial.
        lock._build_lock_trial_task: "6757baa9cdc0",  # It takes only the hash from `Packager`.
    }
    assert_unchanged("src/seatrial/rollout/task_patches.py", recorded)


async def test_a_trial_records_harbors_own_hashes_also_after_its_task_has_changed(tmp_path):
    model = scripted_model(in_order("exit"))
    for reward in (0, 1):
        task = write_task(tmp_path / "task", test=f"echo {reward} > /logs/verifier/reward.txt")
        for episode in await roll_out(tmp_path / f"run-{reward}", task, model, count=2):
            trial = RunFolder(tmp_path / f"run-{reward}").trials / episode.id
            assert episode.outcome.reward == reward
            assert json.loads((trial / "result.json").read_text())["task_checksum"] == Task(task).checksum
            assert Packager.compute_content_hash(task)[0] in (trial / "lock.json").read_text()


async def test_harbor_hashes_a_task_once_for_all_its_trials(tmp_path):
    task = write_task(tmp_path / "task")
    with (
        mock.patch("dirhash.dirhash_impl", wraps=dirhash.dirhash_impl) as checksum,
        mock.patch.object(Packager, "collect_files", wraps=Packager.collect_files) as content_hash,
    ):
        group = await roll_out(tmp_path / "run", task, scripted_model(in_order("exit")), count=3)
    assert [episode.outcome.cause for episode in group] == [None] * 3
    assert (checksum.call_count, content_hash.call_count) == (1, 1)
