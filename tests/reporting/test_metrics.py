from itertools import combinations, count, product

import pytest

from seatrial.reporting.metrics import eval_metrics, group_metrics, pass_at_k, pass_metrics, step_metrics, task_results
from seatrial.runs.advantages import episode_advantages
from seatrial.runs.episodes import Episode
from seatrial.runs.records import Outcome, TaskRef
from seatrial.trainer.algorithms.advantages import AdvantageEstimator
from seatrial.trainer.turns import Turn
from seatrial.training.full_rewards import full_rewards
from tests.support.advantages import examples
from tests.support.arctic import write_arctic_task
from tests.support.models import save_model
from tests.support.training import batch, learner, our_gradient, relative_error, turn

_numbers = count()


def episode(reward, *turns, task="t", masked=False):
    outcome = Outcome("error", cause="sandbox") if reward is None else Outcome("finished", reward, masked=masked)
    return Episode(f"r{next(_numbers)}", 1, task, 0, outcome, turns or (turn([1], [2]),), 0.0)


def kinds_of(groups, full_rewards):
    return group_metrics(groups, episode_advantages(groups, AdvantageEstimator("grpo", scale=True)), full_rewards)


def advantages(*group):
    return [example.advantage for example in examples([group], scale=False)]


def test_an_episode_counts_once_in_the_baseline_however_many_branches_it_has():
    assert advantages(episode(1, turn([1], [2]), turn([3], [4]), turn([5], [6])), episode(0)) == [0.5, -0.5]


def test_an_errored_episode_is_in_neither_baseline_loss_nor_mean():
    group = [episode(1), episode(3), episode(2), episode(None)]
    assert advantages(*group) == [-1, 1, 0]
    assert step_metrics([group])["mean_reward"] == 2


@pytest.mark.parametrize("average", ["token", "sequence"])
def test_a_masked_episode_changes_no_gradient(tmp_path, average):
    trainer = learner(save_model(tmp_path), loss={"average": average})
    group, masked = (
        [episode(1, turn([1], [2, 3])), episode(0, turn([1], [4]))],
        episode(5, turn([1], [7] * 9), masked=True),
    )
    without, added = (our_gradient(trainer, examples([each], scale=True))[1] for each in (group, [*group, masked]))
    assert relative_error(added, without) == 0
    assert trainer.update(batch(examples([[masked, masked]], scale=True))) == {"optimizer_steps": 0}


def test_a_step_counts_flat_groups_and_truncated_turns():
    cut = Turn((1,), (2, 3), None, "length", 0)
    groups = [[episode(0), episode(0, cut)], [episode(1), episode(1)], [episode(0), episode(1)], [episode(None)] * 2]
    metrics = step_metrics(groups) | kinds_of(groups, {})
    assert [metrics[name] for name in ("all_fail_groups", "all_pass_groups", "groups_with_signal")] == [1, 1, 1]
    assert (metrics["truncation_rate"], metrics["tokens_sampled"]) == (1 / 6, 7)


def test_only_a_group_with_the_full_reward_has_passed():
    groups = [[episode(reward)] * 2 for reward in (0, 1, 2.5, 3)]
    metrics = kinds_of(groups, {"t": 3.0})
    assert [metrics[f"all_{kind}_groups"] for kind in ("fail", "partial", "pass")] == [1, 2, 1]


def test_the_full_reward_is_a_localization_tasks_own_or_else_the_top_of_the_scale(tmp_path):
    folder = write_arctic_task(tmp_path / "find", tmp_path / "repos")
    tasks = [TaskRef("find", str(folder), "", ""), TaskRef("t", str(tmp_path), "", "")]
    episodes = [episode(2, task="find"), episode(0.2)]
    assert full_rewards(episodes, tasks, {"find": 3.0}) == {"find": 3, "t": 1}
    assert full_rewards(episodes, tasks, {}, "file_reward")["find"] == 1
    assert full_rewards(episodes, tasks, {"t": 100.0})["t"] == 100
    assert full_rewards([episode(2), episode(7)], tasks, {})["t"] == 7


def test_the_standard_error_of_an_evaluation_is_over_tasks():
    rewards = {"a": [0, 2], "b": [3, None], "c": [None, None]}
    metrics = eval_metrics([[episode(reward, task=task) for reward in group] for task, group in rewards.items()])
    assert (metrics["avg_score"], metrics["tasks"], metrics["errored"]) == (2, 2, 3)
    assert metrics["standard_error"] == pytest.approx(1)


def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_pass():
    for samples in range(1, 8):
        for passes, k in product(range(samples + 1), range(1, samples + 1)):
            subsets = list(combinations([True] * passes + [False] * (samples - passes), k))
            assert pass_at_k(samples, passes, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.85])
def test_pass_at_k_has_no_bias_over_all_the_ways_that_samples_can_fall(rate):
    for k in range(1, 6):
        expected = 0
        for passes in map(sum, product([0, 1], repeat=5)):
            expected += rate**passes * (1 - rate) ** (5 - passes) * pass_at_k(5, passes, k)
        assert expected == pytest.approx(1 - (1 - rate) ** k)


def test_only_the_full_reward_passes_and_an_errored_sample_is_no_sample():
    rewards = {"a": [3, 2.9, 0], "b": [1, None, 0], "c": [None, None, None]}
    groups = [[episode(reward, task=task) for reward in group] for task, group in rewards.items()]
    results = task_results(groups, [TaskRef(name, "", "", "") for name in rewards], {"a": 3, "b": 1, "c": 1})
    assert [(result["rewards"], result["passes"], len(result["errors"])) for result in results] == [
        ([3, 2.9, 0], 1, 0),
        ([1, 0], 1, 1),
        ([], 0, 3),
    ]
    metrics = pass_metrics(results)
    assert metrics["pass_at_k"] == pytest.approx({"1": (1 / 3 + 1 / 2) / 2, "2": (2 / 3 + 1) / 2, "3": 1})
    assert metrics["pass_at_k_tasks"] == {"1": 2, "2": 2, "3": 1}
