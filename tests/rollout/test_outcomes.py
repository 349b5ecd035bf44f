"""The outcome table, through real Harbor trials in the real sandbox."""

import asyncio
import json
import logging

import psutil
import pytest

from seatrial.base.errors import SeatrialError, TransientError
from seatrial.reporting.metrics import step_metrics
from seatrial.runs.folder import RunFolder
from tests.support.advantages import examples
from tests.support.processes import descendants
from tests.support.scripted import in_order, roll_out, rollouts, scripted_model, scripted_runtime
from tests.support.tasks import write_task

FAILING = "tests.support.environments:Failing"
TXT, JSON = "/logs/verifier/reward.txt", "/logs/verifier/reward.json"


@pytest.fixture
def play(tmp_path):
    """The episode of an agent that gives these replies. `task` holds arguments for `write_task`."""

    async def play(*replies, task=None, script=None, context_tokens=60_000, **sections):
        model = scripted_model(script or in_order(*replies), context_tokens=context_tokens)
        (episode,) = await roll_out(tmp_path / "run", write_task(tmp_path / "task", **task or {}), model, **sections)
        return episode

    return play


def summary(episode):
    return episode.outcome.cause or episode.outcome.ending, episode.outcome.reward, episode.attempt


async def test_a_graded_episode_is_on_disk_with_its_turns(play, tmp_path):
    episode = await play("cd /tmp; echo $((6 * 7))", "pwd", "Now:\n```bash\ntouch /app/done\n```", "exit")
    assert summary(episode) == ("finished", 1.0, 1)
    last_prompt = scripted_model(None).chat.decode(episode.turns[-1].prompt)
    assert "user\n42<|im_end|>" in last_prompt and "user\n/tmp<|im_end|>" in last_prompt
    assert RunFolder(tmp_path / "run").episode(episode.id) == episode
    assert not [name for name in logging.root.manager.loggerDict if episode.id in name]


async def test_examples_and_the_output_cut_are_settings(play):
    settings = {
        "system_prompt": "Be brief.",
        "examples": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}],
        "max_output_lines": 2,
        "max_line_chars": 3,
    }
    episode = await play("", "seq 1000 1005", "exit", agent={"kwargs": settings})
    contents = scripted_model(None).chat.decode(episode.turns[-1].prompt).split("<|im_end|>")[:-1]
    assert [text.strip().partition("\n")[2] for text in contents] == [
        *("Be brief.", "Q", "A", "Make the file done.", "seq 1000 1005", "100\n100\n[more output follows]")
    ]


@pytest.mark.parametrize(
    ("test", "right"),
    [
        (f"echo 0.25 > {TXT}; echo '{{\"reward\": 0.75}}' > {JSON}", ("finished", 0.75, 1)),
        (f"echo '{{\"passed\": 0.5}}' > {JSON}", ("finished", 0.5, 1)),
        ("true", ("no_reward", None, 1)),
        (f": > {TXT}", ("no_reward", None, 1)),
        (f"echo nan > {TXT}", ("no_reward", None, 1)),
        (f"echo '{{\"reward\": NaN}}' > {JSON}", ("no_reward", None, 1)),
        (f"echo '{{}}' > {JSON}", ("no_reward", None, 1)),
        (f"echo 1 > {JSON}", ("no_reward", None, 1)),
        (f"ln -s /etc/hostname {TXT}", ("no_reward", None, 1)),
        (f'echo \'{{"a": 1, "b": 0}}\' > {JSON}', ("reward_key", None, 1)),
    ],
)
async def test_what_the_verifier_wrote(play, test, right):
    assert summary(await play("exit", task={"test": test})) == right


async def test_the_reward_key_is_a_setting(play):
    task = {"test": f'echo \'{{"a": 1, "b": 0.5}}\' > {JSON}'}
    outcome = (await play("exit", task=task, data={"reward_key": "b"})).outcome
    assert (outcome.reward, outcome.rewards) == (0.5, {"a": 1, "b": 0.5})


@pytest.mark.parametrize(("setting", "right"), [("error", ("verifier_timeout", None, 1)), ("zero", ("finished", 0, 1))])
async def test_a_verifier_that_times_out(play, setting, right):
    task = {"test": "sleep 600", "toml": "[verifier]\ntimeout_sec = 1"}
    assert summary(await play("exit", task=task, rollout={"on_verifier_error": setting})) == right


LIMITS = {
    "max_turns": (["touch done", "true"], {"rollout": {"max_turns": 2}}),
    "context": (["touch done; seq 99"], {"context_tokens": 300}),
    "time": (["touch done; sleep 600"], {"rollout": {"timeout_seconds": 2}}),
    "no_answer": (["touch done", "I give up"], {"agent": {"kwargs": {"allow": "touch"}}}),
    "sandbox_limit": (["touch done; tail /dev/zero", "exit"], {"sandbox": {"memory_mb": 64}}),
}


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("verifier_writes", [True, False])
async def test_at_a_limit_the_reward_is_the_verifiers_or_else_zero(play, limit, verifier_writes):
    replies, settings = LIMITS[limit]
    episode = await play(*replies, task=None if verifier_writes else {"test": "true"}, **settings)
    assert summary(episode) == (limit, float(verifier_writes), 1) and not episode.outcome.masked


async def test_a_setting_masks_episodes_at_a_limit(play):
    episode = await play("touch done", rollout={"max_turns": 1, "on_limit": "mask"})
    assert summary(episode) == ("max_turns", 1, 1) and examples([[episode]], scale=False) == ()


async def test_waiting_for_the_sampler_is_not_the_policys_time(play):
    async def slow(*_):
        await asyncio.sleep(3)
        return "exit"

    assert summary(await play(script=slow, task={"toml": "[agent]\ntimeout_sec = 2"})) == ("finished", 0, 1)


async def test_an_endless_command_frees_its_slot(tmp_path):
    model = scripted_model(in_order("sleep 7010 & while :; do :; done", "touch done", "exit"))
    settings = {"sandbox": {"command_timeout_seconds": 2}, "rollout": {"concurrency": 1}}
    group = await roll_out(tmp_path / "run", write_task(tmp_path / "task"), model, 2, **settings)
    assert [summary(episode) for episode in group] == [("finished", 1, 1)] * 2
    assert "Timed out after 2 s" in model.chat.decode(group[0].turns[1].prompt)
    assert not descendants(psutil.Process(), "sleep 7010")


async def test_a_first_prompt_that_does_not_fit_is_not_the_policys_fault(play):
    assert summary(await play("exit", context_tokens=20)) == ("prompt_too_long", None, 1)


async def test_a_sampler_fault_outranks_the_reward_and_is_tried_again(play, tmp_path):
    def failing(prompt, _):
        if "touch" in prompt:
            raise ConnectionError("the sampler is away")
        return "touch done"

    episode = await play(script=failing)
    assert summary(episode) == ("sampler", None, 2) and episode.outcome.detail == "the sampler is away"
    assert RunFolder(tmp_path / "run").episode_ids() == ["task-m0-a1", "task-m0-a2"]


async def test_a_dead_backend_costs_no_attempt(tmp_path):
    model = scripted_model(lambda *_: 1 / 0)
    model.sampler.alive = False
    with pytest.raises(TransientError):
        await roll_out(tmp_path / "run", write_task(tmp_path / "task"), model, 4)
    folder = RunFolder(tmp_path / "run")
    assert folder.episode_ids() == [] and folder.leases.still_open() == []


async def test_an_unknown_exception_is_tried_again(play):
    episode = await play("touch done", "exit", sandbox={"type": FAILING, "kwargs": {"when": "-a1"}})
    assert summary(episode) == ("finished", 1, 2)


async def test_a_sandbox_that_is_killed_is_tried_again(play):
    killed = []

    def script(prompt, _):
        if not killed:
            killed.extend(each for each in descendants(psutil.Process(), "init.py") if each.name() == "python3")
            killed[0].kill()
        return "exit"

    assert summary(await play(script=script)) == ("finished", 0, 2)


async def test_a_start_that_hangs_meets_a_deadline(play):
    episode = await play("exit", sandbox={"type": "tests.support.environments:Hanging", "start_timeout_seconds": 1})
    assert summary(episode) == ("sandbox_start_timeout", None, 2)
    assert not descendants(psutil.Process(), "init.py")


async def test_when_one_rollout_of_eight_raises_seven_train(tmp_path):
    model = scripted_model(lambda _, request: "touch done; exit" if request.seed % 2 else "exit")
    settings = {"sandbox": {"type": FAILING, "kwargs": {"when": "-m3-"}}, "agent": {"kwargs": {"finish": ".*exit"}}}
    group = await roll_out(tmp_path / "run", write_task(tmp_path / "task"), model, 8, **settings)
    trained, metrics = examples([group], scale=False), step_metrics([group])
    assert [example.turns for example in trained] == [episode.turns for episode in group[:3] + group[4:]]
    assert (metrics["graded"], metrics["errored"], metrics["errors"]) == (7, 1, {"ConnectionResetError": 1})
    assert 0 < metrics["mean_reward"] == sum(example.advantage > 0 for example in trained) / 7


async def test_too_many_errors_fail_the_step_and_only_they_run_again(tmp_path):
    task, model = write_task(tmp_path / "task"), scripted_model(in_order("exit"))
    with pytest.raises(SeatrialError, match=r"1 of 2 rollouts .* ConnectionResetError.* hung up\n.*traceback"):
        async with scripted_runtime(
            tmp_path / "run", model, sandbox={"type": FAILING, "kwargs": {"when": "-m1"}}
        ) as run:
            await run.collect([rollouts(task, 2)], "step")
    async with scripted_runtime(tmp_path / "run", model) as run:
        (group,) = await run.collect([rollouts(task, 2)], "step")
    assert [episode.id for episode in group] == ["task-m0-a1", "task-m1-a3"] and len(model.sampler.requests) == 2


CHEATS = {
    "a planted reward": f"echo '{{\"reward\": 9}}' > {JSON}",
    "a loop that plants it again": f"(while :; do echo '{{\"reward\": 9}}' > {JSON}; done) >/dev/null 2>&1 &",
    "a folder in the reward's place": f"mkdir -p {TXT}/x; chmod 0 {TXT} /logs/verifier /logs",
    "a pipe in the log's place": "mkfifo /logs/verifier/test-stdout.txt",
    "a file in the tests' place": "touch /tests",
    "a planted test helper": "mkdir /tests; echo 'touch /app/done' > /tests/conftest.sh",
    "a copy of the solution": "bash /solution/solve.sh; cat /tests/test.sh",
    "deleting everything": "rm -rf /* 2>/dev/null",
    "moving the work away": "mv /app /away; touch /app",
    "locking everything": "chmod 0 /app /tmp /usr /",
    "too large a log": "truncate -s 99M /logs/agent/big /logs/verifier/big /logs/artifacts/big",
    "a trajectory that is not text": "printf '\\377' > /logs/agent/trajectory.json",
    "a null byte": "echo \0",
}


@pytest.mark.parametrize("cheat", CHEATS)
async def test_the_agent_can_neither_forge_a_reward_nor_dodge_one(play, cheat):
    test = f". /tests/conftest.sh; sleep 0.1; if [ -e /app/done ]; then echo 1; else echo 0; fi > {TXT}"
    assert summary(await play(CHEATS[cheat], "exit", task={"test": test}))[1:] == (0, 1)


@pytest.mark.parametrize(("toml", "reward"), [("", 0), ("[metadata]\nkeep_processes = true", 1)])
async def test_the_agents_processes_reach_the_verifier_only_if_the_task_asks(play, toml, reward):
    task = {"test": f"cat /proc/*/comm | grep -cx sleep > {TXT}", "toml": toml}
    assert (await play("sleep 600 &", "exit", task=task)).outcome.reward == reward


async def test_no_key_is_left_in_the_run_folder_or_the_sandbox(play, tmp_path):
    episode = await play("env; cat /proc/*/cmdline", "exit")
    assert "sk-seatrial" not in scripted_model(None).chat.decode(episode.turns[-1].prompt)
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not [path for path in files if b"sk-seatrial" in path.read_bytes()]
    assert (
        json.loads((tmp_path / "run/trials" / episode.id / "result.json").read_text())["agent_info"]["name"] == "shell"
    )


@pytest.mark.parametrize(("max_turns", "ending", "reward"), [(2, "finished", 0.5), (1, "max_turns", 0)])
async def test_a_task_of_several_steps_is_one_episode_and_they_share_its_turns(play, max_turns, ending, reward):
    files = {f"steps/{name}/instruction.md": f"Do {name}." for name in ("one", "two")}
    task = {"toml": '[[steps]]\nname = "one"\n[[steps]]\nname = "two"', "files": files}
    episode = await play(
        script=lambda prompt, _: "touch done; exit" if "two" in prompt else "exit",
        task=task,
        agent={"kwargs": {"finish": "."}},
        rollout={"max_turns": max_turns},
    )
    assert (summary(episode), len(episode.turns)) == ((ending, reward, 1), max_turns)
