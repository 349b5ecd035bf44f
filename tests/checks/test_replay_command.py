"""`seatrial replay`, on episodes that a scripted model has played."""

import asyncio
import json
import shutil
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from seatrial.base.errors import SetupError
from seatrial.base.files import folder_digest
from seatrial.checks.replay.endpoints import RecordedEndpoint
from seatrial.checks.replay.finding import find_episode
from seatrial.cli.app import app
from seatrial.driver.endpoint_backend import EndpointBackend
from seatrial.gateway.chat import Chat, ChatRequest
from seatrial.gateway.endpoints.connecting import EndpointChoice, connect
from seatrial.gateway.endpoints.history import turn_text
from seatrial.gateway.endpoints.model import EndpointModel, plain_tokenizer
from seatrial.gateway.replies import ParsedCall, ParsedReply, ReplyParser
from seatrial.rollout.pool import RolloutPool
from seatrial.runs.folder import RunFolder
from seatrial.runs.records import TaskRef, TaskSplit
from seatrial.runs.store import RunStore
from seatrial.trainer.config import ModelConfig
from seatrial.trainer.turns import TextTurn
from tests.standins.endpoint import QUICK, in_turn, serving_endpoint
from tests.support.manual import commands
from tests.support.runs import ROOT
from tests.support.scripted import in_order, make_config, rollouts, scripted_model
from tests.support.tasks import write_task

EPISODE = "d0000012-m03-a1"


def record(folder, model, **sections):
    """Plays one episode, and returns the run's store, which is still open."""
    config = make_config(folder / "run", **sections)
    task = write_task(folder / "task")
    reference = TaskRef("task", str(task), folder_digest(task), "task")
    store = RunStore(config)
    store.record_tasks(TaskSplit((reference,), ()))
    store.record_tokenizer(model.chat.vocabulary)

    async def play():
        pool = await RolloutPool.start(config, store, model, model.sampler)
        try:
            await pool.collect([[replace(rollouts(task)[0], name="d0000012-m03", task=reference)]], "test")
        finally:
            await pool.stop()

    asyncio.run(play())
    return store


@pytest.fixture(scope="module")
def live_run(tmp_path_factory):
    script = in_order("echo same", r"printf 'took %s s\033[2J' $(date +%N)", "touch done", "exit")
    store = record(tmp_path_factory.mktemp("project"), scripted_model(script))
    yield store
    store.close("completed")


def replay(*arguments, exit_code=0):
    result = CliRunner().invoke(app, ["replay", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stdout


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "side" not in path.parts}


def test_the_manuals_example_shows_the_one_difference_and_leaves_a_live_run_as_it_is(live_run):
    before = files_of(live_run.path)
    ((_, _, episode),) = commands(ROOT / "docs/replay.md")
    output = replay(live_run.path, episode)
    assert output.count("the output differs") == 1 and "Before turn 3" in output
    assert "    -took " in output and "    +took " in output and "\x1b" not in output
    assert "took 4 of the 4" in output and "Replayed: reward 1 (finished)" in output and "is the same" in output
    assert files_of(live_run.path) == before
    _, side = live_run.with_inner_runs()
    assert side.state() == "completed" and not side.leases.still_open()


def test_another_verifier_grades_the_episode_again(live_run, tmp_path):
    stricter = write_task(tmp_path / "task", test="echo 0.25 > /logs/verifier/reward.txt")
    found = json.loads(replay(live_run.path, "d12-m3", "--task", stricter, "--json"))
    assert (found["episode"], found["task_has_changed"], found["same_reward"]) == (EPISODE, True, False)
    assert (found["recorded_reward"], found["reward"]) == (1, 0.25)
    assert [difference["turn"] for difference in found["differences"]] == [3]


def test_an_agent_that_asks_for_more_replies_is_stopped_and_graded(live_run):
    found = json.loads(replay(live_run.path, EPISODE, "agent.kwargs.finish=never", "--json"))
    assert (found["outcome"]["ending"], found["reward"], found["turns_served"]) == ("max_turns", 1, 4)


def test_a_replay_that_cannot_be_graded_fails(live_run, tmp_path):
    broken = write_task(tmp_path / "task", test="exit 1")
    assert "no reward, for an error (no_reward)" in replay(live_run.path, EPISODE, "--task", broken, exit_code=1)


def test_an_agent_inside_the_sandbox(tmp_path):
    agent = {"name": "tests.support.agents:Installed", "allow_in_sandbox": True}
    record(tmp_path, scripted_model(in_order("touch done", "exit")), agent=agent).close("completed")
    assert "No output differs" in replay(tmp_path / "run", EPISODE)


def test_an_endpoints_episode_needs_no_server(tmp_path):
    with serving_endpoint(in_turn("date +%N", "touch done", "exit")) as server:
        endpoint = asyncio.run(connect(EndpointChoice(server.url, "served"), QUICK))
        chat = Chat(ModelConfig(name="served"), plain_tokenizer(endpoint))
        model = EndpointModel(chat, ReplyParser(chat), EndpointBackend(endpoint), 1000, endpoint)
        record(tmp_path, model).close("completed")
    found = json.loads(replay(tmp_path / "run", EPISODE, "agent.kwargs.finish=never", "--json"))
    assert (found["reward"], found["turns_served"]) == (1, 3)
    assert [(each["turn"], each["after"]) for each in found["differences"]] == [(2, "date +%N")]


@pytest.mark.parametrize("content", ["", "Two\nlines", "[call] like {a call}"])
@pytest.mark.parametrize("reasoning", ["", "Let me\nsee."])
@pytest.mark.parametrize("calls", [(), (ParsedCall("a", {"text": "é\n}"}), ParsedCall("b", {}))])
async def test_an_endpoints_reply_is_read_back_from_its_text(content, reasoning, calls):
    request = ChatRequest([], [{"function": {"name": "a"}}])
    reply = ParsedReply(content, reasoning, calls)
    endpoint = RecordedEndpoint([TextTurn(turn_text([], request, reply), 1, 1, "stop")])
    assert (await endpoint.complete(request, None)).reply == reply


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["d0000012-m04-a1"], f"no episode 'd0000012-m04-a1'. Did you mean {EPISODE}?"),
        (["../../nothing"], f"id looks like {EPISODE}"),
        ([EPISODE, ["sandbox.typ=docker"]], "Did you mean sandbox.type?"),
        ([EPISODE, [], ROOT / "docs"], "docs has no task.toml"),
    ],
)
def test_mistakes(live_run, arguments, message):
    with pytest.raises(SetupError) as error:
        find_episode(live_run.path, *arguments)
    assert message in str(error.value)


def test_an_evaluations_episode_in_a_moved_folder_of_format_1_whose_first_model_is_gone(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "model")
    before = files_of(tmp_path / "run")
    name = "e000003-t00000-m00-a1"
    assert find_episode(tmp_path / "run", name).task.path == str(tmp_path / "eval/red0")
    found = json.loads(replay(tmp_path / "run", tmp_path / f"run/episodes/{name}.json", "--json"))
    assert found["reward"] == RunFolder(tmp_path / "run").episode(name).outcome.reward == 1
    assert not found["differences"] and not found["task_has_changed"] and files_of(tmp_path / "run") == before
    shutil.rmtree(tmp_path / "eval")
    with pytest.raises(SetupError, match="Name its folder with --task"):
        find_episode(tmp_path / "run", name)
