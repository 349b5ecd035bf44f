"""The real agents, in the real sandbox, through the real gateway. Only the sampler is scripted."""

import asyncio
import json
import logging
import re
import socket
import sys
import threading

import pytest
from harbor.models.trajectories import Trajectory

from seatrial.agents.base import AgentConnection
from seatrial.agents.launch import check_agent, make_agent
from seatrial.agents.libraries import importing_libraries
from seatrial.agents.registry import agent_class
from seatrial.base.errors import SetupError
from seatrial.gateway import server
from seatrial.reporting.metrics import step_metrics
from seatrial.rollout.trajectories.reading import read_conversation
from tests.support.advantages import examples
from tests.support.exactness import assert_trains_exactly
from tests.support.manual import blocks
from tests.support.models import CHATML, byte_tokenizer, published_template, save_model
from tests.support.patches import assert_unchanged
from tests.support.ports import free_port
from tests.support.runs import ROOT
from tests.support.scripted import in_order, make_config, roll_out, scripted_model, scripted_runtime
from tests.support.tasks import write_task
from tests.support.training import batch, learner

pytestmark = pytest.mark.slow

AGENTS = ["mini-swe-agent", "openhands", "terminus-2"]
BRIEF = {"openhands": {"system_prompt": "Be brief.", "tools": ["terminal", "finish"]}}
OWN, INSTALLED = "tests.support.agents:Delegating", "tests.support.agents:Installed"


def call(name, xml=False, **arguments):
    if xml:
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
    # Tighter than any template writes it.
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, separators=(',', ':'))}\n</tool_call>"


def says(agent, command, xml=False):
    """How the model runs a command in this agent; or with None, finishes."""
    if agent == "terminus-2":
        commands = [{"keystrokes": f"{command}\n", "duration": 0.5}] if command else []
        return json.dumps({"analysis": "hello", "plan": "p", "commands": commands, "task_complete": not command})
    if agent == "openhands":
        return call("terminal", xml, command=command) if command else call("finish", xml, message="hello")
    return call("bash", xml, command=command or "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")


async def play(
    tmp_path, agent, script, count=1, template="qwen2_5", kwargs=None, context=60_000, options=None, **sections
):
    model = scripted_model(script, published_template(template), context)
    settings = {"name": agent, "kwargs": BRIEF.get(agent, {}) if kwargs is None else kwargs, **(options or {})}
    return await roll_out(
        tmp_path / "run", write_task(tmp_path / "task"), model, count, agent=settings, **sections
    ), model


@pytest.fixture
def requests(monkeypatch):
    """Each request as it came over the wire, with its key and the prompt that it got."""
    seen, read, complete = [], server._read, server._exchange
    bodies = {}

    async def reading(request, session):
        body = await request.body()
        asked = await read(request, session)
        bodies[id(asked)] = asked, json.loads(body), request.headers["authorization"].removeprefix("Bearer ")
        return asked

    async def completing(asked, pending, session):
        exchange = await complete(asked, pending, session)
        seen.append((*bodies[id(asked)][1:], exchange.turn.prompt))
        return exchange

    monkeypatch.setattr(server, "_read", reading)
    monkeypatch.setattr(server, "_exchange", completing)
    return seen


def assert_as_the_template_renders(requests, template):
    def same_serialisation(text):
        return re.sub(r'(?<=<tool_call>\n)\{"name": ?"\w+",.*', lambda call: json.dumps(json.loads(call[0])), text)

    tokenizer = byte_tokenizer(published_template(template))
    assert requests
    for body, _, prompt in requests:
        for message in body["messages"]:
            content = message.get("content") or ""
            message["content"] = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
            for each in message.get("tool_calls") or ():
                each["function"]["arguments"] = json.loads(each["function"]["arguments"])
        right = tokenizer.apply_chat_template(
            body["messages"], tools=body.get("tools"), tokenize=False, add_generation_prompt=True
        )
        assert same_serialisation(tokenizer.decode(prompt)) == same_serialisation(right)


def assert_a_real_update(tmp_path, group):
    # Attention over these long prompts takes most of the time, once for each layer and head.
    model = save_model(tmp_path / "model", num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
    trainer = learner(model, max_logprob_gap=None, micro_batch_tokens=1 << 20)
    metrics = trainer.update(batch(examples([group], scale=True)))
    assert metrics["optimizer_steps"] == 1 and metrics["tokens_computed"] < metrics["tokens_in_rows"] / 2
    assert metrics["tokens_trained"] == step_metrics([group])["tokens_sampled"]


def alternating(first, second):
    """Each time it is asked, the other of two replies. Rollouts then differ, in whatever order they arrive."""
    replies = iter([first, second] * 100)
    return lambda: next(replies)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_5_think"])
@pytest.mark.parametrize("agent", AGENTS)
async def test_a_real_agent_trains_on_its_exact_tokens(tmp_path, requests, caplog, agent, template):
    thinks = template == "qwen3_5_think"
    work = alternating("touch ../done", "touch wrong")

    def script(prompt, _):
        turn = prompt.count("<|im_start|>assistant")
        command = "mkdir sub; cd sub; env; cat /proc/*/environ | wc -c" if turn == 1 else work() if turn == 2 else None
        return ("hello there\n</think>\n\n" if thinks else "") + says(agent, command, xml=thinks)

    caplog.set_level(logging.INFO)
    group, model = await play(tmp_path, agent, script, 4, template)
    assert sorted(episode.outcome.reward for episode in group) == [0, 0, 1, 1], "the working directory carries over"
    assert {episode.outcome.ending for episode in group} == {"finished"} and min(len(each.turns) for each in group) >= 3
    assert_trains_exactly([group], model.sampler)
    assert_as_the_template_renders(requests, template)
    assert_a_real_update(tmp_path, group)
    drops_reasoning = thinks and agent != "mini-swe-agent"
    assert (step_metrics([group])["branches"] > 0) == drops_reasoning
    keys = {key for _, key, _ in requests}
    everything = [path.read_text(errors="replace") for path in (tmp_path / "run").rglob("*") if path.is_file()]
    everything += [caplog.text, *(model.chat.decode(turn.prompt) for turn in model.sampler.turns)]
    assert len(keys) == 4 and not [key for key in keys for text in everything if key in text]
    trial = tmp_path / "run/trials" / group[0].id
    assert Trajectory.model_validate_json((trial / "agent/trajectory.json").read_text()).agent.name == agent
    assert read_conversation(trial).num_turns == len(group[0].turns)


async def test_mini_swe_agent_removes_a_turn_with_no_call_and_it_still_trains(tmp_path, requests):
    replies = iter(["hello, I forgot to call", says("mini-swe-agent", "touch done"), says("mini-swe-agent", None)])
    group, model = await play(tmp_path, "mini-swe-agent", lambda *_: next(replies))
    assert (group[0].outcome.reward, group[0].counts["branches"]) == (1, 1)
    assert "I forgot" not in model.chat.decode(group[0].turns[-1].prompt)
    assert_trains_exactly([group], model.sampler)
    assert_as_the_template_renders(requests, "qwen2_5")


def summarising(agent):
    work = alternating("touch done", "touch wrong")

    def script(prompt, _):
        if ("<tools>" if agent == "openhands" else '"task_complete"') not in prompt or "hand off" in prompt[-1500:]:
            return "THE SUMMARY"
        if "The next agent has a few questions" in prompt[-1500:]:
            return "THE SUMMARY"
        if "THE SUMMARY" not in prompt:
            return says(agent, f"seq {prompt.count('<|im_start|>assistant')} 300 | tr '\\n' ' '")
        return says(agent, None if "touch" in prompt.rpartition("THE SUMMARY")[2] else work())

    return script


@pytest.mark.parametrize("agent", ["openhands", "terminus-2"])
async def test_an_agent_trains_through_a_real_summarization(tmp_path, requests, agent):
    kwargs = BRIEF["openhands"] | {"condenser": {"max_size": 12}} if agent == "openhands" else {}
    kwargs |= {"proactive_summarization_threshold": 57_500} if agent == "terminus-2" else {}
    group, model = await play(tmp_path, agent, summarising(agent), 2, kwargs=kwargs, rollout={"max_turns": 16})
    metrics = step_metrics([group])
    assert sorted(episode.outcome.reward for episode in group) == [0, 1]
    assert metrics["summarizations"] >= 2 and metrics["branches"] >= 4 and metrics["masked"] == 0
    assert any(model.chat.decode(turn.sampled).startswith("THE SUMMARY") for turn in group[0].turns)
    assert_trains_exactly([group], model.sampler)
    assert_as_the_template_renders(requests, "qwen2_5")
    assert_a_real_update(tmp_path, group)
    assert read_conversation(tmp_path / "run/trials" / group[0].id).summarization_count >= 1


@pytest.mark.parametrize("summarize", [True, False])
@pytest.mark.parametrize(("agent", "context"), [("openhands", 8000), ("terminus-2", 9000)])
async def test_a_full_context_is_summarised_or_else_ends_the_episode(tmp_path, agent, context, summarize):
    rollout = {"max_turns": 16, "reject_summarization": True}
    (episode,), _ = await play(
        tmp_path, agent, summarising(agent), context=context, options={"summarize": summarize}, rollout=rollout
    )
    assert (episode.counts["summarizations"] > 0, episode.outcome.masked) == (summarize, summarize)
    assert episode.outcome.reward is not None and (summarize or episode.outcome.ending == "context")


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize(
    ("ending", "command", "rollout"),
    [("max_turns", "touch done", {"max_turns": 2}), ("time", "touch done; sleep 600", {"timeout_seconds": 5})],
)
async def test_limits_hold_and_leave_no_thread(tmp_path, agent, ending, command, rollout):
    reply = says(agent, command).replace("0.5", "50" if ending == "time" else "0.5")
    (episode,), _ = await play(tmp_path, agent, lambda *_: reply, rollout=rollout)
    assert (episode.outcome.ending, episode.outcome.reward) == (ending, 1)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("agent")]


@pytest.mark.parametrize("agent", AGENTS)
async def test_a_rollout_that_is_stopped_while_it_waits_for_the_sampler_leaves_no_thread(tmp_path, agent):
    asked = asyncio.Event()

    async def never(*_):
        asked.set()
        await asyncio.Event().wait()

    playing = asyncio.create_task(play(tmp_path, agent, never))
    await asyncio.wait([playing, asyncio.create_task(asked.wait())], return_when=asyncio.FIRST_COMPLETED)
    playing.cancel()
    await asyncio.wait([playing])
    assert playing.cancelled() and not [thread for thread in threading.enumerate() if thread.name.startswith("agent")]
    assert not list((tmp_path / "run/leases").iterdir()) and not (tmp_path / "run/episodes").exists()


@pytest.mark.parametrize(
    ("agent", "reply"),
    [
        ("mini-swe-agent", "no call at all"),
        ("mini-swe-agent", call("bash", command=7)),
        ("openhands", "<tool_call>\n{broken"),
        ("openhands", call("no_such_tool")),
        ("openhands", call("terminal", command="echo \ud800 \0")),
        ("openhands", ""),
        ("terminus-2", says("terminus-2", "tmux kill-server")),
        ("terminus-2", "x" * 2000),
    ],
    ids=range(8),
)
async def test_nonsense_is_graded_and_is_no_way_out(tmp_path, agent, reply):
    (episode,), _ = await play(tmp_path, agent, lambda *_: reply, rollout={"max_turns": 4})
    assert (episode.outcome.reward, episode.attempt) == (0, 1) and episode.outcome.ending in ("no_answer", "max_turns")


async def test_openhands_edits_files_in_the_sandbox_and_never_on_the_host(tmp_path):
    (private := tmp_path / "private").write_text("the host's own")
    steps = [
        ({"command": "view", "path": str(private)}, "is not a file"),
        ({"command": "create", "path": str(private), "file_text": "a $(b)\n'c'\n"}, "Created"),
        ({"command": "str_replace", "path": str(private), "old_str": "'", "new_str": ""}, "occurs 2 times"),
        ({"command": "str_replace", "path": str(private), "old_str": "'c'", "new_str": "é"}, "2\té"),
        ({"command": "insert", "path": str(private), "insert_line": 0, "new_str": "top"}, "1\ttop"),
        ({"command": "undo_edit", "path": str(private)}, "Undid"),
        ({"command": "view", "path": str(private)}, "1\ta $(b)\n     2\té"),
        ({"command": "create", "path": "done", "file_text": ""}, "must be absolute"),
        ({"command": "create", "path": "/app/done", "file_text": ""}, "Created"),
        ({"command": "view", "path": "/app"}, "/app/done"),
    ]
    script = in_order(*(call("file_editor", **arguments) for arguments, _ in steps), says("openhands", None))
    (episode,), model = await play(tmp_path, "openhands", script, kwargs={}, rollout={"max_turns": 20})
    results = re.findall(
        r"<tool_response>(.*?)</tool_response>", model.chat.decode(episode.turns[-1].prompt), re.DOTALL
    )
    assert [words for (_, words), result in zip(steps, results, strict=True) if words not in result] == []
    assert episode.outcome.reward == 1 and private.read_text() == "the host's own"


async def test_openhands_takes_the_users_prompt_skills_and_tools(tmp_path, requests):
    (tmp_path / "prompt.md").write_text("Say {{ little }}.", encoding="utf-16")
    (tmp_path / "grepping").mkdir()
    (tmp_path / "grepping/SKILL.md").write_bytes(b"---\r\nname: grepping\r\n---\r\nUse git grep.")
    kwargs = {
        "system_prompt_file": tmp_path / "prompt.md",
        "skills": tmp_path / "grepping",
        "tools": ["think", "finish"],
    }
    await play(
        tmp_path,
        "openhands-host",
        in_order(says("openhands", None)),
        kwargs=json.loads(json.dumps(kwargs, default=str)),
    )
    ((body, _, _),) = requests
    system = json.dumps(body["messages"][0])
    assert "Say {{ little }}." in system and "Use git grep." in system and "name: grepping" not in system
    assert {tool["function"]["name"] for tool in body["tools"]} == {"think", "finish"}


async def test_mini_swe_agents_settings_pass_through(tmp_path):
    kwargs = {
        "agent": {"system_template": "Only {{ system }}.", "step_limit": 2},
        "environment": {"env": {"WORD": "passed"}},
    }
    (episode,), model = await play(
        tmp_path, "mini-swe-agent", in_order(says("mini-swe-agent", "echo $WORD")), kwargs=kwargs
    )
    prompt = model.chat.decode(episode.turns[-1].prompt)
    assert (
        "Only Linux." in prompt
        and "passed" in prompt
        and (episode.outcome.ending, len(episode.turns)) == ("max_turns", 2)
    )


async def test_a_users_own_agent_and_its_sub_agent_train(tmp_path):
    script = lambda prompt, _: "touch done" if "Which?" in prompt else "hello plan"  # noqa: E731
    group, model = await play(tmp_path, OWN, script, kwargs={"question": "Which?"})
    assert (group[0].outcome.reward, len(group[0].turns), group[0].counts["branches"]) == (1, 3, 1)
    assert_trains_exactly([group], model.sampler)


async def test_the_manuals_own_agent_runs(tmp_path, monkeypatch):
    source, *_ = blocks(ROOT / "docs/tutorial-own-parts.md", "python")
    (tmp_path / "my_agent.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    script = in_order(call("bash", cmd="ls"), call("bash", command="touch /app/done; echo 12345"), "Done.")
    (episode,), model = await play(tmp_path, "my_agent:BashLoop", script, kwargs={"max_output_chars": 3})
    assert (episode.outcome.ending, episode.outcome.reward, len(episode.turns)) == ("finished", 1, 3)
    prompt = model.chat.decode(episode.turns[-1].prompt)
    assert "The only tool is bash" in prompt and "\n45\n\nExit status: 0" in prompt and not episode.counts["branches"]


async def test_an_agent_that_expects_a_base_url_gets_one(tmp_path):
    (episode,), model = await play(tmp_path, "tests.support.agents:ForArctic", lambda *_: "touch /app/done")
    assert episode.outcome.reward == 1 and "10 turns" in model.chat.decode(episode.turns[1].prompt)


@pytest.mark.parametrize(("name", "right"), [("prompt.j2", "Use 10 turns."), ("prompt.txt", "Use {{ max_turns }}")])
async def test_openhands_renders_a_jinja_prompt_and_keeps_a_plan(tmp_path, name, right):
    (tmp_path / name).write_text("{# A note. #}Use {{ max_turns }} turns.{% if unknown %} Never.{% endif %}")
    plan = call("task_tracker", command="plan", task_list=[{"title": "Look", "status": "done"}])
    replies = iter([plan, call("task_tracker", command="view"), says("openhands", None)])
    kwargs = {"system_prompt_file": str(tmp_path / name), "tools": ["task_tracker", "finish"]}
    (episode,), model = await play(tmp_path, "openhands", lambda *_: next(replies), kwargs=kwargs)
    prompt = model.chat.decode(episode.turns[-1].prompt)
    assert right in prompt and prompt.count("1. [done] Look") == 2


@pytest.mark.parametrize(("reply", "ending", "reward"), [("a" * 50, "no_answer", 1), ("a", "error", None)])
async def test_an_agent_that_fails_is_graded_only_after_a_reply_that_was_cut_short(tmp_path, reply, ending, reward):
    rollout = {"max_tokens": 9, "attempts": 1}
    (episode,), _ = await play(tmp_path, "tests.support.agents:Streaming", lambda *_: reply, rollout=rollout)
    assert (episode.outcome.ending, episode.outcome.reward) == (ending, reward)


async def test_an_agent_that_never_calls_the_gateway_is_an_error(tmp_path):
    (episode,), _ = await play(tmp_path, "tests.support.agents:Silent", None)
    assert episode.outcome.cause == "no_model_call"


@pytest.mark.parametrize("public_url", [None, "http://localhost:4321"])
async def test_an_installed_agent_trains_under_the_opt_in_and_reaches_one_port(tmp_path, public_url):
    work = alternating("touch done", "echo rate limit exceeded >/proc/$PPID/fd/1; kill -9 -1")
    with socket.create_server(("127.0.0.1", 0)) as other:
        look = f"echo $OPENAI_API_KEY; bash -c '>/dev/tcp/127.0.0.1/{other.getsockname()[1]}'; env > /logs/agent/env"
        script = lambda prompt, _: [look, work, "exit"][min(prompt.count("<|im_start|>assistant"), 3) - 1]  # noqa: E731
        group, model = await play(
            tmp_path,
            INSTALLED,
            lambda *args: reply() if callable(reply := script(*args)) else reply,
            2,
            options={"allow_in_sandbox": True},
            gateway={"public_url": public_url},
        )
    assert sorted((each.outcome.reward, each.outcome.ending) for each in group) == [(0, "no_answer"), (1, "finished")]
    assert re.search(r"sk-seatrial-\w+\nbash: connect: Connection refused", model.chat.decode(group[0].turns[1].prompt))
    assert_trains_exactly([group], model.sampler)
    assert_a_real_update(tmp_path, group)
    assert not [
        path for path in (tmp_path / "run").rglob("*") if path.is_file() and b"sk-seatrial" in path.read_bytes()
    ]


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        ({"name": "swe-agent"}, r"runs inside the sandbox.*agent\.name=mini-swe-agent.*allow_in_sandbox"),
        ({"name": "openhands-sdk"}, r"agent\.name=openhands\)"),
        ({"name": "harbor.agents.installed.mini_swe_agent:MiniSweAgent"}, r"agent\.name=mini-swe-agent\)"),
        ({"name": INSTALLED}, "runs inside the sandbox"),
        ({"name": "oracle"}, "nothing to train"),
        ({"name": "open-hands"}, "Did you mean openhands"),
        ({"name": "absent:Agent"}, "cannot be imported"),
        ({"name": "json:JSONDecoder"}, "must be a subclass"),
        ({"name": "openhands"}, "no tool calls.*chat template of tiny"),
        ({"name": "mini-swe-agent", "kwargs": {"model": {"model_class": "litellm"}}}, "has no tool calls"),
        ({"name": "openhands", "kwargs": {"tools": ["termnal"]}}, "Did you mean terminal"),
        ({"name": "openhands", "kwargs": {"condenser": {"max_sise": 9}}}, "Did you mean max_size"),
        ({"name": "mini-swe-agent", "kwargs": {"agent": {"step_limt": 9}}}, "Did you mean step_limit"),
        ({"name": "terminus-2", "kwargs": {"parser": "xml"}}, "Unknown option 'parser'"),
    ],
    ids=lambda value: value["name"] if isinstance(value, dict) else "",
)
def test_preflight_refuses_an_agent_that_cannot_train(tmp_path, agent, words):
    with pytest.raises(SetupError, match=words):
        check_agent(make_config(tmp_path, agent=agent), scripted_model(None))


def test_an_agent_whose_library_is_missing_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "seatrial.agents.mini_swe_agent", raising=False)
    monkeypatch.setitem(sys.modules, "minisweagent", None)
    with pytest.raises(SetupError, match=r"is an extra.*'seatrial\[mini-swe-agent\]'"):
        agent_class("mini-swe-agent")


@pytest.mark.parametrize("name", ["swe-agent", "openhands-sdk", "harbor.agents.installed.codex:Codex"])
def test_harbors_installed_agents_resolve_the_gateway_as_their_model(tmp_path, name):
    connection = AgentConnection("http://127.0.0.1:4321/v1", "the-key", None, 1, True)
    resolved = make_agent(agent_class(name), connection, {}, {"logs_dir": tmp_path}).model_connection
    assert (resolved.api_key, resolved.inference_base_url) == ("the-key", connection.url)


async def test_mini_swe_agent_takes_commands_in_text_from_a_model_with_no_tool_calls(tmp_path):
    commands = ("touch done", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    model = scripted_model(in_order(*(f"```mswea_bash_command\n{each}\n```" for each in commands)), CHATML, 60_000)
    agent = {"name": "mini-swe-agent"}
    assert check_agent(make_config(tmp_path, agent=agent), model).startswith("mini-swe-agent")
    (episode,) = await roll_out(tmp_path / "run", write_task(tmp_path / "task"), model, agent=agent)
    assert (episode.outcome.ending, episode.outcome.reward, len(episode.turns)) == ("finished", 1, 2)


async def test_an_api_base_is_kept_as_the_way_to_the_gateway(tmp_path):
    port, relayed = free_port(), []

    async def relay(reader, writer):
        async def copy(source, target):
            while data := await source.read(1 << 16):
                relayed.append(data)
                target.write(data)
            target.close()

        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        kwargs = {"api_base": f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}/v1/"}
        (episode,), _ = await play(tmp_path, "shell", in_order("exit"), kwargs=kwargs, gateway={"port": port})
    assert episode.outcome.ending == "finished" and b"POST /v1/chat/completions" in b"".join(relayed)


async def test_an_api_base_must_lead_to_this_gateway(tmp_path):
    def started(name, url, **gateway):
        return scripted_runtime(
            tmp_path / name, scripted_model(None), agent={"kwargs": {"api_base": url}}, gateway=gateway
        )

    url = f"http://127.0.0.1:{free_port()}/v1"
    with pytest.raises(SetupError, match="nothing answers there"):
        async with started("a", url, port=free_port()):
            pass
    async with started("b", url):  # Its gateway takes the address's port.
        with pytest.raises(SetupError, match="something else answers there, with status 401"):
            async with started("c", url):
                pass


# These tests fail when a library changes the code that our patches rely on. They are in this file because it has
# already paid for the libraries' slow imports.
PATCHES = "src/seatrial/agents/patches.py"


@pytest.fixture
def configured_libraries():
    with importing_libraries():
        yield


def test_terminus_is_unchanged_where_we_patch_it(configured_libraries):
    from harbor.agents.terminus_2 import Terminus2
    from harbor.agents.terminus_2.tmux_session import TmuxSession
    from harbor.llms.lite_llm import LiteLLM

    recorded = {
        Terminus2.__init__: "4e0605a04a91",
        Terminus2.setup: "b1306e9f0954",
        Terminus2.run: "b37c8169a8d8",
        TmuxSession.is_session_alive: "16e6ed5eb4d2",
        LiteLLM.__init__: "abb82af0430d",
        LiteLLM._build_base_kwargs: "d6fd99c443a9",
    }
    assert_unchanged(PATCHES, recorded)


def test_mini_swe_agent_is_unchanged_where_we_patch_it(configured_libraries):
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models.litellm_model import LitellmModel
    from minisweagent.models.litellm_textbased_model import LitellmTextbasedModel

    recorded = {
        LitellmModel.query: "146758d94381",
        LitellmModel._query: "10da1904278d",
        LitellmTextbasedModel._query: "8c7746483c5f",
        LocalEnvironment._check_finished: "8b366a2c9e22",
    }
    assert_unchanged(PATCHES, recorded)


def test_openhands_is_unchanged_where_we_patch_it(configured_libraries):
    from openhands.sdk.conversation.impl.local_conversation import LocalConversation

    recorded = {
        LocalConversation._ensure_agent_ready: "e17cc99f5c3a",
        LocalConversation._ensure_plugins_loaded: "8428d59d3c9c",
        LocalConversation._register_file_based_agents: "ee07058bc8ca",
    }
    assert_unchanged(PATCHES, recorded)
