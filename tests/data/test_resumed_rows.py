"""A run on a file of rows resumes, although those rows now export differently."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from seatrial.base.errors import SetupError
from seatrial.runs.episodes import Episode
from seatrial.runs.records import Outcome
from seatrial.runs.store import RunStore
from seatrial.training.export import export_tasks
from tests.support.repos import smith_row, write_repo
from tests.support.scripted import make_config


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run that has begun, and has scored a task. The repository of half its rows was missing until now."""
    monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "cache"))
    commit = write_repo(tmp_path / "repos/acme/geo")
    (tmp_path / "repos/acme/late").mkdir()
    rows = [
        smith_row(commit, f"{name}{n}", f"acme__{name}", problem_statement=f"Bug {n}.")
        for name in ("geo", "late")
        for n in range(4)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"train": str(tmp_path / "rows.jsonl"), "repos": str(tmp_path / "repos"), "eval_fraction": 0.1}
    config = make_config(tmp_path / "run", data=data)
    store = RunStore(config)
    split = export_tasks(config, store)
    assert len(split.train + split.eval) == 4
    store.record_episode(Episode("e000000-t0000-m00", 1, split.eval[0].name, 0, Outcome("finished", 1.0), (), 1.0))
    store.record_eval({"step": 0})
    yield config, store, split
    store.close("completed")


def test_rows_that_have_become_usable_stay_out(tmp_path, run):
    config, store, split = run
    (tmp_path / "repos/acme/late").rmdir()
    (tmp_path / "repos/acme/late").symlink_to("geo")
    assert export_tasks(config, store) == split
    assert list(tmp_path.glob("cache/tasks/*/late0"))


def test_a_scored_task_may_differ_only_if_it_comes_from_the_same_rows(run, caplog):
    _, store, split = run
    (task,) = split.eval
    of_other_rows = replace(task, digest="new", path=f"/cache/tasks/rows-{'0' * 16}/{task.name}")
    with pytest.raises(SetupError, match="was edited, and has been scored"):
        store.record_tasks(replace(split, eval=(of_other_rows,)))
    in_new_cache = replace(task, digest="new", path=str(Path("/cache", *Path(task.path).parts[-3:])))
    assert store.record_tasks(replace(split, eval=(in_new_cache,))).eval == (in_new_cache,)
    assert "1 tasks come from the same rows as before" in caplog.text
