import random
import re

import pytest

from seatrial.reporting.report import diagnose
from seatrial.reporting.report.diagnosis import diagnose_records
from seatrial.runs.reading import settings
from tests.support.advice import accepted
from tests.support.recorded import Recorded, played

HEALTHY = {"graded": 64, "errored": 0, "groups_with_signal": 4, "all_fail_groups": 4, "entropy": 0.8, "mean_turns": 2}


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def noisy(levels, seed=0, noise=0.05, **metrics):
    rng = random.Random(seed)
    return [
        {"step": step, "mean_reward": level + rng.gauss(0, noise), **HEALTHY, **metrics}
        for step, level in enumerate(levels, 1)
    ]


def recorded(folder, steps, **sections):
    run = Recorded(folder, **sections)
    run.add_draw([played(0.0)])
    for step in steps:
        run.record_step(step)
        run.checkpoint_path(step["step"]).mkdir(parents=True)
    return run


def headline(steps, evals=()):
    found = diagnose_records(steps, evals, {})
    return found and found.headline


def commands_in(advice):
    return re.findall(r"^ +(seatrial .*)", advice, re.MULTILINE)


FLOAT32 = {"trainer": {"precision": "float32"}}


@pytest.mark.parametrize(
    ("metrics", "sections", "words", "change"),
    [
        ({}, {}, "too small or too few", "trainer.learning_rate=3e-06"),
        ({"groups_with_signal": 1}, {}, "80% of recent groups gave no gradient", "rollout.group_size=16"),
        ({"all_pass_groups": 12}, {}, "harder tasks", "rollout.min_signal_groups=3"),
        ({"all_partial_groups": 12}, {}, "the same part of the reward", "rollout.temperature=1.2"),
        ({"errored": 16, "errors": {"no_reward": 16}}, {}, "errored, most often with no_reward", "rollout.attempts=4"),
        ({"endings": {"max_turns": 32, "context": 1}}, {}, "50% of recent rollouts ran", "rollout.max_turns=20"),
        ({"endings": {"context": 32}}, {"rollout": {"max_context": 512}}, "context", "rollout.max_context=null"),
        ({"endings": {"context": 32}}, {"agent": {"summarize": False}}, "context", "agent.summarize=true"),
        ({"endings": {"context": 32}}, {}, "context", "seatrial preview"),
        ({"endings": {"time": 32}}, {}, "out of time", "rollout.timeout_seconds=3600"),
        ({"endings": {"sandbox_limit": 32}}, {}, "a limit of the sandbox", "sandbox.memory_mb=8192"),
        ({"endings": {"no_answer": 32}}, {}, "data.warm_start", "seatrial preview"),
        ({"masked": 32}, {"rollout": {"on_limit": "mask"}}, "were masked", "rollout.on_limit=grade"),
        ({"truncation_rate": 0.4}, {}, "cut short", "rollout.max_tokens=2048"),
        ({"unparsed_tool_calls": 64}, {}, "50% of recent turns had a tool call that", "seatrial preview"),
        ({"non_finite_steps": 1}, {}, "not finite", "trainer.precision=float32"),
        ({"non_finite_steps": 1}, FLOAT32, "not finite", "trainer.learning_rate=5e-07"),
        ({"entropy": 0.001}, {}, "Entropy", "rollout.temperature=1.2"),
        ({"logprob_gap": 0.08}, {}, "differ by 0.08", "trainer.loss.importance_cap=2"),
        ({"clip_fraction": 0.6}, {"trainer": {"updates_per_batch": 4}}, "clipped", "trainer.updates_per_batch=2"),
        ({"clip_fraction": 0.6}, {}, "clipped", "trainer.learning_rate=5e-07"),
    ],
)
def test_a_flat_reward_gets_its_one_cause_and_commands_that_are_accepted(tmp_path, metrics, sections, words, change):
    run = recorded(tmp_path / "run", noisy([0.5] * 10, noise=0, **metrics), **sections)
    run.close("stopped")
    (advice,) = diagnose(run)
    assert words in advice and change in commands_in(advice)[-1]
    keys = re.findall(r"\b[a-z]+(?:\.[a-z_]+)+", advice.partition("\n")[0])
    assert set(keys) <= {*settings(run), "model.chat_template_kwargs"}
    for command in commands_in(advice):
        accepted(command)


@pytest.mark.parametrize(
    ("levels", "continues"), [([0.5] * 10, True), ([0.9 - 0.08 * step for step in range(10)], False)]
)
def test_a_new_run_builds_on_this_one_unless_its_reward_has_fallen(tmp_path, levels, continues):
    run = recorded(tmp_path / "run", noisy(levels, noise=0))
    (command,) = commands_in(diagnose(run)[0])
    stop, then = command.split(" && ")
    assert stop == f"seatrial stop {run.path}"
    assert accepted(then).run.continue_from == (run.path if continues else None)


@pytest.mark.parametrize(("planned", "enough"), [(100, 2), (1, 1)])
def test_two_steps_with_no_gradient_are_enough_or_the_only_one(tmp_path, planned, enough):
    run = recorded(tmp_path / "run", [], trainer={"max_training_steps": planned})
    for step in noisy([0] * enough, noise=0, groups_with_signal=0, truncation_rate=1):
        assert diagnose(run) == []
        run.record_step(step)
    run.close("completed")
    cut_short, all_failed = diagnose(run)
    config = accepted(commands_in(cut_short)[0])
    assert (config.rollout.max_tokens, config.run_dir.name) == (4096, "run-2") and "every rollout failed" in all_failed
    assert accepted(commands_in(all_failed)[-1]).run_dir.name == "run-3", "the first command has taken run-2"


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([0.1 + 0.03 * step for step in range(20)], None),
        ([min(0.8, 0.01 * step) for step in range(300)], None),
        ([0.5] * 5, None),
        ([0.9 - 0.15 * step for step in range(6)], "Reward has fallen"),
        ([0.5] * 30, "Reward is flat"),
        ([0.5] * 1000, "Reward is flat"),
        ([0.8 - 0.03 * step for step in range(20)], "Reward has fallen"),
        ([0.01 * step for step in range(90)] + [0.3] * 10, "Reward has fallen"),
    ],
)
def test_a_trend_is_told_from_noise(levels, expected):
    assert sum(headline(noisy(levels, seed)) == expected for seed in range(20)) >= 17


def test_a_rising_reward_gets_no_diagnosis_until_it_levels_off():
    rising = [0.02 * step for step in range(20)]
    assert headline(noisy(rising, truncation_rate=0.5)) is None
    assert headline(noisy(rising + [0.4] * 40, truncation_rate=0.5)) == "Reward has been level since step 31"


def test_a_gain_on_held_out_tasks_outranks_a_noisy_training_reward():
    evals = [{"step": step, "scores": dict.fromkeys("abcdef", score)} for step, score in ((0, 0), (10, 1))]
    assert headline(noisy([0.5] * 10, noise=0), evals) is None


def test_steps_may_lack_any_metric():
    assert headline([{"step": step, "mean_reward": None} for step in range(1, 20)]) is None
    assert headline([{"step": step, "mean_reward": 0} for step in range(1, 20)]) == "Reward is flat"
