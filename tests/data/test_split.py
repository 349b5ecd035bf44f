import pytest

from seatrial.base.errors import SetupError
from seatrial.config.sections import DataConfig
from seatrial.data.split import drawn_task, export_split
from tests.support.tasks import write_task


def write_tasks(folder, names, family=lambda name: name):
    for name in names:
        write_task(folder / name, instruction=name, toml=f'[metadata]\nfamily = "{family(name)}"')
    return str(folder)


def split(max_tasks=None, **data):
    found = export_split(DataConfig(**data), eval_max_tasks=max_tasks)
    return [task.name for task in found.train], [task.name for task in found.eval]


def test_tasks_are_found_at_any_depth_and_once(tmp_path):
    write_tasks(tmp_path, ["a", "deep/er/b", ".hidden/c", "a/tests/fixture"])
    (tmp_path / "loop").symlink_to(tmp_path)
    assert split(train=str(tmp_path), eval_fraction=0) == (["a", "deep/er/b"], [])
    assert split(train=str(tmp_path / "a")) == (["a"], [])


def test_a_task_in_both_sets_is_not_trained_on(tmp_path, caplog):
    train, held_out = write_tasks(tmp_path / "train", "abc"), write_tasks(tmp_path / "eval", "cd")
    assert split(train=train, eval=held_out, max_tasks=1)[0] == ["a", "b"]
    assert "1 tasks of data.train are also in data.eval" in caplog.text
    with pytest.raises(SetupError, match="none is left"):
        split(train=train, eval=train)


def test_with_no_eval_set_whole_families_are_held_out(tmp_path):
    folder = write_tasks(tmp_path, [f"{family}{n}" for family in "abcdefghij" for n in range(3)], lambda name: name[0])
    train, held_out = split(train=folder)
    assert len(held_out) == 12 and not {name[0] for name in held_out} & {name[0] for name in train}
    assert split(train=folder) == (train, held_out)
    assert len(split(train=folder, max_tasks=0)[0]) == 30


def test_each_task_is_drawn_once_an_epoch_in_an_order_that_the_seed_sets():
    tasks = list("abcdefg")
    first, second, other = (
        [drawn_task(tasks, seed, draw + 7 * epoch) for draw in range(7)] for seed, epoch in [(0, 0), (0, 1), (1, 0)]
    )
    assert sorted(first) == sorted(second) == tasks and second != first != other


def test_the_bugs_of_one_function_are_held_out_together(tmp_path, caplog):
    for name in [f"{function}{n}" for function in "abcdefghij" for n in range(3)]:
        toml = f'[metadata]\nfamily = "repo"\nchanged_functions = ["m.py:{name[0]}"]'
        write_task(tmp_path / name, instruction=name, toml=toml)
    train, held_out = split(train=str(tmp_path))
    assert len(held_out) == 12 and not {name[0] for name in held_out} & {name[0] for name in train}
    split(train=str(tmp_path), eval=str(tmp_path / "a0"))
    assert "1 tasks of data.eval have their bug in a function" in caplog.text
