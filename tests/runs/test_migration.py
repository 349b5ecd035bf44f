"""Upgrading a run folder of format 1. tests/flows/test_format.py resumes such folders to their end."""

import json
import shutil

import pytest

from seatrial.config import Config, load_config
from seatrial.config.resuming import StoredSettings, values_to_launch
from seatrial.runs.folder import RunFolder
from seatrial.runs.resuming.migration import upgrade_to_format_2
from seatrial.runs.store import RunStore
from tests.support.runs import ROOT

FIXTURES = ROOT / "tests/fixtures/format-1-killed"


@pytest.fixture
def folder(tmp_path):
    return RunFolder(shutil.copytree(FIXTURES / "in-update", tmp_path / "run"))


def reopen(folder):
    RunStore(StoredSettings(folder.path).config().in_folder(folder.path)).unlock()


def stored_advantages(folder):
    batches = [json.loads(path.read_text()) for path in folder.path.glob("batches/*.json")]
    return {name: value for batch in batches for name, value in batch["advantages"].items()}


@pytest.mark.parametrize("killed_before", [False, True], ids=["at once", "after a killed upgrade"])
def test_reopening_stores_the_advantages_that_the_released_version_used(folder, killed_before):
    if killed_before:
        upgrade_to_format_2(folder.path)
    assert folder.header()["format"] == 1
    reopen(folder)
    released = json.loads((FIXTURES / "advantages.json").read_text())["in-update"]
    trained = {name: value for name, value in released.items() if value is not None}
    assert stored_advantages(folder) == pytest.approx(trained, abs=1e-14)  # The fixture has 15 digits.
    assert folder.header()["format"] == 2


def test_a_draw_that_never_ran_is_not_trusted(folder):
    (folder.path / "draws/0000009.json").write_text('{"draw": 9, "task": "of-an-earlier-launch", "digest": "0"}')
    reopen(folder)
    assert folder.drawn_task_name(9) is None
    assert folder.drawn_task_name(3) == folder.episode("d0000003-m00-a1").task


def test_a_config_that_was_built_in_code_leaves_a_begun_run_its_own_defaults(folder, tmp_path):
    def launched(**changes):
        values = json.loads((folder.path / "config.json").read_text())
        del values["data"]["eval_fraction"]
        values["run"]["dir"] = folder.path
        values["rollout"] |= changes
        values["model"]["name"] = str(tmp_path / "model")
        for part in ("train", "eval"):
            values["data"][part][0]["path"] = str(tmp_path / part)
        (tmp_path / "job.json").write_text(json.dumps(values_to_launch(Config(**values))))
        return load_config(tmp_path / "job.json")

    for name in ("model", "train", "eval"):
        (tmp_path / name).mkdir()
    assert (launched().rollout.curriculum, launched().data.eval_fraction) == (False, 0.1)
    assert launched(curriculum=True).rollout.curriculum
