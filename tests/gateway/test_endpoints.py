"""The gateway in front of an outside server: reaching it, its key, its ways of answering, and the limits."""

import logging
import pickle
from contextlib import asynccontextmanager

import pytest

from seatrial.base.errors import SetupError, TransientError
from seatrial.config.sections import RolloutConfig
from seatrial.driver.endpoint_backend import EndpointBackend
from seatrial.gateway.chat import Chat, ChatRequest
from seatrial.gateway.endpoints.addresses import read_address, whole_url, withholding_secrets
from seatrial.gateway.endpoints.connecting import EndpointChoice, connect
from seatrial.gateway.endpoints.failures import EndpointFailure
from seatrial.gateway.endpoints.model import EndpointModel, plain_tokenizer
from seatrial.gateway.endpoints.session import new_session
from seatrial.gateway.refusals import ContextFull, RequestRefused
from seatrial.gateway.replies import ReplyParser
from seatrial.runs.episodes import Episode
from seatrial.runs.records import Outcome
from seatrial.trainer.config import ModelConfig
from seatrial.trainer.turns import count_sampled
from tests.standins.endpoint import QUICK, Refusal, call, completion, error, in_turn, serving_endpoint
from tests.support.apis import ChatTalk, MessagesTalk, ResponsesTalk
from tests.support.gateways import assistant, serving, user
from tests.support.ports import free_port

KEY = "sk-kept-from-everyone-0123456789"
TOOLS = [{"type": "function", "function": {"name": "f"}}]
OVERFLOW = error(400, "request (900 tokens) exceeds the available context size (512 tokens), try increasing it")


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "SEATRIAL_ENDPOINT_KEY"):
        monkeypatch.delenv(name, raising=False)


async def reach(url, model="served", **options):
    return await connect(EndpointChoice(url, model, **options), QUICK)


@asynccontextmanager
async def session_with(answer, context_tokens=1000, **settings):
    with serving_endpoint(answer) as server:
        endpoint = await reach(server.url)
        chat = Chat(ModelConfig(name="served"), plain_tokenizer(endpoint))
        model = EndpointModel(chat, ReplyParser(chat), EndpointBackend(endpoint), context_tokens, endpoint)
        yield new_session(model, RolloutConfig(**settings), temperature=0.6, seed=0), server


def asking(*texts, tools=None):
    return ChatRequest([user(text) for text in texts], tools)


@pytest.mark.parametrize("prefix", ["/v1", ""])
@pytest.mark.parametrize("given", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
async def test_the_url_may_have_v1_or_not(prefix, given):
    with serving_endpoint(prefix=prefix) as server:
        assert (await reach(server.url + given)).address.shown == server.url + prefix


async def test_a_wrong_url_key_or_name_is_named_before_any_rollout(monkeypatch):
    with pytest.raises(SetupError, match="does not answer"):
        await reach(f"http://127.0.0.1:{free_port()}")
    with serving_endpoint(key=KEY, models=("served", "other")) as server:
        with pytest.raises(SetupError, match="serves no chat completions"):
            await reach(f"{server.url}/elsewhere")
        with pytest.raises(SetupError, match=r"needs a key.*SEATRIAL_ENDPOINT_KEY"):
            await reach(server.url)
        monkeypatch.setenv("SEATRIAL_ENDPOINT_KEY", "wrong")
        with pytest.raises(SetupError, match=r"refuses the key in SEATRIAL_ENDPOINT_KEY \(HTTP 401\)\.$"):
            await reach(server.url)
        monkeypatch.setenv("SEATRIAL_ENDPOINT_KEY", f"{KEY}\r\n")
        with pytest.raises(SetupError, match=r"no model named serve\. Did you mean served\? It lists served, other"):
            await reach(server.url, "serve")
        with pytest.raises(SetupError, match="say which model"):
            await reach(server.url, None)
        with pytest.raises(SetupError, match="sets `stream` itself"):
            await reach(server.url, extra_body={"stream": True})


async def test_a_server_that_answers_any_name_is_not_scored_under_a_wrong_one():
    with serving_endpoint(models=("models/smol.gguf",), takes_any_name=True) as server:
        with pytest.raises(SetupError, match=r"no model named org/large\..* lists models/smol\.gguf"):
            await reach(server.url, "org/large")
        assert {(await reach(server.url, name)).model for name in (None, "org/smol")} == {"models/smol.gguf"}
    with serving_endpoint(models=()) as server:
        assert (await reach(server.url, "llama3.1:8b")).model == "llama3.1:8b"


async def test_the_ambient_openai_key_goes_only_where_the_user_means_it_to(monkeypatch):
    """The named hosts are only parsed. Nothing is sent to them."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", "https://llm.example/v1")
    for url in ("https://api.openai.com/v1", "https://llm.example"):
        assert read_address(url).authorization == f"Bearer {KEY}"
    for url in ("http://api.openai.com", "https://api.openai.com.example/v1", "https://llm.exam", "http://gpu:8000"):
        assert read_address(url).authorization is None
    assert read_address("http://gpu:8000", "OPENAI_API_KEY").authorization == f"Bearer {KEY}"
    with serving_endpoint() as server:
        await reach(server.url)
        assert {authorization for _, authorization in server.seen} == {None}
        server.key = KEY
        assert (await reach(server.url)).address.key_source == "the key in OPENAI_API_KEY"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (f"https://me:{KEY}@llm.example/v1", "https://llm.example/v1"),
        (f"https://{KEY}@llm.example", "https://llm.example"),
        (f"https://llm.example/v1?api-version=1&key={KEY}", "https://llm.example/v1?api-version=1&key=***"),
        (f"https://llm.example/{KEY}/v1", "https://llm.example/***/v1"),
    ],
)
def test_a_key_in_the_url_is_withheld(url, shown):
    with withholding_secrets(url) as stored:
        assert (stored, whole_url(stored)) == (shown, url)
    address = read_address(url)
    assert KEY not in f"{address!r} {address.shown} {EndpointFailure(400, url, address.secrets)}"


@pytest.mark.parametrize("url", [f"http://me:{KEY}/x@host", f"ftp://{KEY}@host", KEY, f"http://[{KEY}", ""])
def test_a_malformed_url_is_refused_and_not_quoted(url):
    with pytest.raises(SetupError, match="give a URL like") as refusal:
        read_address(url)
    assert KEY not in str(refusal.value)


def test_a_short_key_is_hidden_and_does_not_change_what_an_error_means():
    failure = EndpointFailure(400, "The maximum context length is 9 for the key x", ["x"])
    assert failure.is_overflow and str(failure) == "HTTP 400: The maximum context length is 9 for the key [secret]."


async def test_a_key_that_the_server_echoes_is_hidden(monkeypatch, caplog):
    monkeypatch.setenv("SEATRIAL_ENDPOINT_KEY", KEY)
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.INFO, "httpx")  # Importing litellm raises its level.
    async with session_with(in_turn(f"I saw {KEY}", error(400, f"Bad header: Bearer {KEY}"))) as (session, server):
        assert (await session.complete(asking("a"))).reply.content == "I saw [secret]"
        with pytest.raises(RequestRefused):
            await session.complete(asking("b"))
        await reach(f"{server.url}/v1?key={KEY}")
    assert session.fault == ("endpoint", "HTTP 400: Bad header: Bearer [secret].")
    assert server.seen[-1][0].endswith(KEY) and "HTTP Request" in caplog.text and KEY not in caplog.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", [ChatTalk, MessagesTalk, ResponsesTalk])
async def test_an_agent_of_each_api_calls_tools_through_an_endpoint(api, stream):
    signed = call("f", {"text": "é"}, extra_content={"signature": "s"})
    first = completion(reasoning="Hm.", tool_calls=[signed], finish="tool_calls")
    async with session_with(in_turn(first, first, "Done."), max_tokens=77) as (session, server), serving() as gateway:
        with gateway.opened(session) as key:
            talk = api(gateway, key)
            talk.say("Go.")
            replies = [await talk.ask(stream=stream) for _ in range(3)]
            await talk.client.close()
    assert replies == [("Hm.", "", [{"text": "é"}])] * 2 + [("", "Done.", [])]
    sent = server.requests[-1]
    assert (sent["model"], sent["temperature"], sent["max_tokens"], len(sent["tools"])) == ("served", 0.6, 77, 1)
    _, _, reply, result, second_reply, second_result = sent["messages"]
    signed["function"]["arguments"] = '{"text": "é"}'
    assert reply == {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [signed]}
    assert result == {"role": "tool", "content": "ok", "tool_call_id": "call_0"}
    assert second_reply["tool_calls"][0]["id"] == second_result["tool_call_id"] != "call_0"

    episode = Episode("e0-m0", 1, "task", 0, Outcome("finished", 1.0), session.turns, 0.0)
    turns = pickle.loads(pickle.dumps(Episode.from_json(episode.to_json()))).turns
    assert count_sampled(turns) == 9 and "sampled" not in episode.to_json()["turns"][0]
    assert turns[0].text.reply == '<think>\nHm.\n</think>\n[call] f {"text": "é"}'
    assert [turn.text.context for turn in turns[1:]] == ["[tool]\nok"] * 2


@pytest.mark.parametrize(
    ("answer", "content", "reasoning", "calls", "is_unparsed", "finish"),
    [
        (completion(None, usage=None), "", "", 0, False, "stop"),
        (completion(None, refusal="No."), "No.", "", 0, False, "stop"),
        (completion("<think>a</think>\n\nb"), "b", "a", 0, False, "stop"),
        (completion("<think>a", finish="length"), "", "a", 0, False, "length"),
        (completion([{"type": "thinking", "thinking": [{"text": "a"}]}, {"text": "b"}]), "b", "a", 0, False, "stop"),
        (completion("one END two", finish="length"), "one ", "", 0, False, "stop"),
        (completion(tool_calls=[{"function": {"name": "f", "arguments": {"a": 1}}}]), "", "", 1, False, "stop"),
        (completion(tool_calls=[call("f", ""), call("f", {})]), "", "", 2, False, "stop"),
        (completion(tool_calls=[call("f", '{"a": ')]), 'f({"a": )', "", 0, True, "stop"),
        (completion(tool_calls=[call("f", {})], finish="length"), "f({})", "", 0, True, "length"),
        (completion("<tool_call>f"), "<tool_call>f", "", 0, True, "stop"),
        (error(500, "Failed to parse input at pos 12"), "", "", 0, True, "stop"),
    ],
)
async def test_each_form_of_a_reply_is_the_models_turn(answer, content, reasoning, calls, is_unparsed, finish):
    async with session_with(in_turn(answer), stop=["END"]) as (session, _):
        exchange = await session.complete(asking("Go on.", tools=TOOLS))
    reply = exchange.reply
    assert (reply.content, reply.reasoning, len(reply.calls)) == (content, reasoning, calls)
    assert (reply.unparsed_call, exchange.turn.finish_reason, session.fault) == (is_unparsed, finish, None)
    assert exchange.turn.prompt_length > 0


async def test_rate_limits_and_faults_are_waited_out():
    troubles = [
        Refusal(429, "Slow down", {"Retry-After": "0.01"}),
        Refusal(502, "<html>Bad gateway</html>", {"Retry-After": "Wed, 21 Oct 2026 07:28:00 GMT"}),
        {"error": {"message": "Upstream failed", "code": 503}},
        completion("half", finish="abort"),
    ]
    async with session_with(in_turn(*troubles, "whole")) as (session, server):
        assert (await session.complete(asking("a"))).reply.content == "whole"
    assert len(server.requests) == 5 and len({body["seed"] for body in server.requests}) == len(session.turns) == 1


async def test_refused_fields_are_left_out_from_then_on(caplog):
    def strict(body):
        if "max_tokens" in body:
            return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "seed" in body:
            return Refusal(422, {"detail": [{"loc": ["body", "seed"], "msg": "Extra inputs", "input": body}]})
        if "temperature" in body:
            return error(400, "Only the default (1) value is supported.", param="temperature")
        if any(message["role"] == "system" for message in body["messages"][1:]):
            return error(500, "Jinja Exception: System message must be at the beginning.")
        return "fine"

    messages = [user("a"), assistant("b"), {"role": "system", "content": "c"}]
    async with session_with(strict, max_tokens=5) as (session, server):
        await session.complete(ChatRequest(messages))
        await session.complete(ChatRequest([*messages, user("d")]))
    assert len(server.requests) == 6
    assert server.requests[-1].keys() == {"model", "messages", "top_p", "max_completion_tokens"}
    assert caplog.text.count("refuses the temperature") == 1


@pytest.mark.parametrize("too_long", [OVERFLOW, completion("late", usage=(1000, 1))])
async def test_a_full_context_is_the_policys_limit_unless_the_first_prompt_fills_it(too_long):
    def answer(body):
        return too_long if len(body["messages"]) > 1 else "fits"

    async with session_with(answer, max_turns=2) as (session, _):
        await session.complete(asking("a"))
        with pytest.raises(ContextFull):
            await session.submit(asking("a", "b"))
        assert (session.limit, session.fault) == ("context", None)
        await session.complete(asking("a summary"))
        assert session.limit is None and session.turns[1].text.is_new_history
        with pytest.raises(RequestRefused, match="used up"):
            await session.complete(asking("a third turn"))
        assert session.limit == "max_turns"
    async with session_with(answer) as (session, _):
        with pytest.raises(ContextFull):
            await session.complete(asking("a", "b"))
        assert session.fault[0] == "prompt_too_long"


async def test_a_prompt_that_fits_gets_the_room_that_is_left():
    refusal = error(400, "This model's maximum context length is 512 tokens. However, you requested 1100 tokens.")
    async with session_with(lambda body: refusal if "max_tokens" in body else "short") as (session, _):
        assert (await session.complete(asking("a"))).reply.content == "short"


async def test_an_agent_that_goes_in_circles_is_stopped_and_pays_once():
    async with session_with(in_turn("same")) as (session, server):
        with pytest.raises(RequestRefused, match="used up"):
            for _ in range(20):
                await session.complete(asking("a"))
    assert (len(server.requests), session.limit) == (1, "max_turns")


async def test_an_outage_is_told_from_one_requests_fault():
    async with session_with(in_turn(error(500, "This prompt crashes me"))) as (session, server):
        backend = session.model.sampler
        with pytest.raises(RequestRefused):
            await session.complete(asking("a"))
        assert session.fault == ("endpoint", "HTTP 500: This prompt crashes me.") and backend.alive

        server.is_down = True
        with pytest.raises(RequestRefused):
            await new_session(session.model, RolloutConfig(), temperature=1, seed=0).complete(asking("a"))
        with pytest.raises(TransientError, match="Loading model"):
            await backend.start()
        assert not backend.alive
        server.is_down = False
        await backend.start()
        assert backend.alive

        server.answer = in_turn(error(400, '"auto" tool choice requires --enable-auto-tool-choice'))
        with pytest.raises(RequestRefused):
            await new_session(session.model, RolloutConfig(), temperature=1, seed=0).complete(asking("a", tools=TOOLS))
        with pytest.raises(SetupError, match="refuses the agent's tools"):
            await backend.start()
