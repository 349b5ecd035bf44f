"""A line of runs never scores a task that it has trained on."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.data.split import hold_out, in_scoring_order, never_trained_on
from seatrial.reporting.comparison.paired import FEWEST_TASKS
from seatrial.runs.records import TaskHistory, TaskRef


def task(name, digest=None, family=None):
    return TaskRef(name, f"/{name}", digest or name, family or name)


@pytest.mark.parametrize("fraction", [0.2, None])
@given(st.lists(st.lists(st.integers(0, 12), min_size=2, max_size=30), min_size=2, max_size=5), st.booleans())
def test_every_task_keeps_its_side_as_the_set_grows(fraction, additions, is_one_family):
    tasks, sides = [], TaskHistory()
    for families in additions:
        for family in families:
            tasks.append(task(f"task{len(tasks)}", family="all" if is_one_family else f"family{family}"))
        held_out = [each.name for each in hold_out(tasks, fraction, sides)]
        train = [each.name for each in tasks if each.name not in held_out]
        assert held_out and set(sides.held_out_names) <= set(held_out) and set(sides.trained_names) <= set(train)
        sides = TaskHistory(train, train, held_out)


def test_the_held_out_share_grows_with_the_set_and_the_same_tasks_are_scored_first():
    tasks = [task(f"task{number}") for number in range(200)]
    first = [each.name for each in in_scoring_order(hold_out(tasks[:50], 0.1, TaskHistory()), TaskHistory())]
    train = [each.name for each in tasks[:50] if each.name not in first]
    sides = TaskHistory(train, train, first)
    second = [each.name for each in in_scoring_order(hold_out(tasks, 0.1, sides), sides)]
    assert (len(first), len(second), second[:5]) == (5, 20, first)


def test_a_task_is_known_by_its_content_or_by_a_name_that_has_changed_sides():
    sides = TaskHistory(["renamed", "edited", "0001"], ["a", "b", "c"], ["old"])
    held_out = [task("new name", "a"), task("edited", "b2"), task("0001", "other"), task("old"), task("new")]
    scored = never_trained_on(held_out, [task("0001", "c")], sides)
    assert [each.name for each in scored] == ["0001", "old", "new"]


@given(st.lists(st.sets(st.integers(0, 40), min_size=1, max_size=2), min_size=2, max_size=30))
def test_bugs_that_share_a_function_are_on_one_side(bugs):
    functions = {task(f"task{n}", family="repo"): [f"a.py:f{f}" for f in bug] for n, bug in enumerate(bugs)}
    held_out = hold_out(list(functions), 0.2, TaskHistory(), functions)
    held = {function for each in held_out for function in functions[each]}
    trained = {function for each in functions if each not in held_out for function in functions[each]}
    assert trained and not held & trained


def test_a_new_bug_goes_to_the_side_that_its_function_is_on():
    functions = {task(f"task{n}", family="repo"): [f"a.py:f{n % 20}"] for n in range(100)}
    tasks = list(functions)
    first = [each.name for each in hold_out(tasks[:20], 0.1, TaskHistory(), functions)]
    train = [each.name for each in tasks[:20] if each.name not in first]
    second = hold_out(tasks, 0.3, TaskHistory(train, train, first), functions)
    assert len(first) == 2 and len(second) == 10
    assert {functions[each][0] for each in second} == {functions[each][0] for each in tasks if each.name in first}


def test_by_default_enough_are_held_out_to_compare():
    sizes = {1: 0, 2: 1, 3: 1, 4: 2, 6: 2, 2 * FEWEST_TASKS: FEWEST_TASKS, 60: 20, 200: 32, 1000: 100}
    for total, expected in sizes.items():
        assert len(hold_out([task(f"task{n}") for n in range(total)], None, TaskHistory())) == expected


@given(st.lists(st.integers(1, 20), min_size=2, max_size=8))
def test_by_default_no_family_is_on_both_sides_and_half_is_trained_on(sizes):
    tasks = [task(f"{family}-{n}", family=f"repo{family}") for family, size in enumerate(sizes) for n in range(size)]
    held_out = hold_out(tasks, None, TaskHistory())
    assert not {each.family for each in held_out} & {each.family for each in tasks if each not in held_out}
    assert 1 <= len(held_out) <= len(tasks) // 2
    if any(2 <= size <= len(tasks) // 2 for size in sizes):
        assert len(held_out) >= 2, "a single task must not take the place of a family that fits"
