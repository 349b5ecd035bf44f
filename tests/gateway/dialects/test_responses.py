"""What is particular to OpenAI's Responses API, and to the way in which Codex uses it."""

import json

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.apis import calling
from tests.support.gateways import user

FUNCTION = {"type": "function", "name": "f"}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: begin"},
}
AGENTS = {"type": "namespace", "name": "agents", "description": "Sub-agents.", "tools": [FUNCTION, PATCH]}


def events_of(response):
    assert response.status_code == 200, response.text
    lines = response.text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def result_of(call):
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "ok"}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (
            calling("apply_patch", input='*** "a"\n'),
            {"type": "custom_tool_call", "name": "apply_patch", "input": '*** "a"\n'},
        ),
        (
            calling("agents__f", a=1),
            {"type": "function_call", "namespace": "agents", "name": "f", "arguments": '{"a": 1}'},
        ),
        (calling("agents__apply_patch", input=""), {"namespace": "agents", "name": "apply_patch", "input": ""}),
        (calling("unknown"), {"type": "function_call", "name": "unknown", "arguments": "{}"}),
    ],
    ids=["custom", "namespace", "both", "unknown"],
)
async def test_a_call_reaches_the_agent_in_its_tools_own_form_and_comes_back_as_sampled(rollout, reply, expected):
    agent = rollout(reply, "done")
    tools = [FUNCTION, PATCH, AGENTS, {"type": "web_search"}]
    events = events_of(await agent.post("responses", input="go", tools=tools, stream=True, store=False))
    reasoning, call = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert call.items() >= expected.items()
    await agent.answer("responses", input=[user("go"), reasoning, call, result_of(call)], tools=tools)
    assert agent.continues(0, 1)
    assert "start: begin" in agent.prompt() and "Sub-agents." in agent.prompt() and "web_search" not in agent.prompt()


async def test_codexs_random_chunk_id_and_its_jitter_do_not_change_the_prompt(rollout):
    prompts = []
    for chunk_id, seconds in (("0837dd", "2.3000"), ("eb58e6", "2.3002")):
        agent = rollout(calling("f"), "done")
        events = events_of(await agent.post("responses", input="go", tools=[FUNCTION], stream=True))
        reasoning, call = events[-1]["response"]["output"]
        output = f"Chunk ID: {chunk_id}\nWall time: {seconds} seconds\nOutput:\nChunk ID: abcdef"
        result = result_of(call) | {"output": output}
        await agent.answer("responses", input=[user("go"), reasoning, call, result], tools=[FUNCTION])
        prompts.append(agent.prompt())
    assert prompts[0] == prompts[1]
    assert prompts[0].count("Chunk ID: ") == 2 and "2.3000 seconds\nOutput:\nChunk ID: abcdef" in prompts[0]


async def test_a_stream_has_every_event_in_order_and_each_has_the_clients_type(rollout):
    agent = rollout(calling("apply_patch", input="p").replace("<tool_call>", "Patching.\n<tool_call>"))
    events = events_of(await agent.post("responses", input="go", tools=[PATCH], stream=True))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events, strict=True)
    kinds = " ".join(event["type"].removeprefix("response.") for event in events[1:])
    assert kinds.endswith(
        "in_progress "
        "output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done "
        "reasoning_summary_part.added reasoning_summary_text.delta reasoning_summary_text.done "
        "reasoning_summary_part.done output_item.done "
        "output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done "
        "output_item.added custom_tool_call_input.delta custom_tool_call_input.done output_item.done "
        "completed"
    )
    assert events[-1]["response"]["usage"]["output_tokens_details"] == {"reasoning_tokens": len("<think>\nhello")}


async def test_a_custom_tool_with_other_arguments_gets_all_of_them(rollout):
    agent = rollout(calling("apply_patch", input="p", dry_run=True))
    call = (await agent.answer("responses", input="go", tools=[PATCH]))["output"][-1]
    assert json.loads(call["input"]) == {"input": "p", "dry_run": True}


@pytest.mark.parametrize("kept", ["summary", "content", "encrypted_content"])
async def test_any_one_field_of_a_reasoning_item_brings_back_its_ids(rollout, kept):
    agent = rollout(calling("f"), "done")
    reasoning, call = (await agent.answer("responses", input="go", tools=[FUNCTION]))["output"]
    sent_back = {"type": "reasoning", "summary": [], kept: reasoning[kept]}
    await agent.answer("responses", input=[user("go"), sent_back, call, result_of(call)], tools=[FUNCTION])
    assert agent.continues(0, 1)


async def test_parallel_calls_stay_one_reply_when_each_result_follows_its_call(rollout):
    agent = rollout(calling("f") + '\n<tool_call>\n{"name":"f","arguments":{"a":1}}\n</tool_call>', "done")
    tools = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}
    reasoning, first, second = (await agent.answer("responses", input=[tools, user("go")]))["output"]
    history = [tools, user("go"), reasoning, first, result_of(first), second, result_of(second)]
    await agent.answer("responses", input=history)
    assert agent.continues(0, 1)


async def test_a_previous_response_brings_its_items_but_not_its_instructions_and_only_in_its_own_rollout(rollout):
    agent = rollout("first", "second", "third")
    first = await agent.answer("responses", instructions="Old rule.", input="one")
    unstored = await agent.answer("responses", previous_response_id=first["id"], input="two", store=False)
    await agent.answer("responses", previous_response_id=first["id"], instructions="New rule.", input="three")
    contents = [message["content"] for message in agent.session.exchanges[-1].messages]
    assert contents == ["New rule.", "one", "first", "three"]
    for asker, response in ((agent, unstored), (rollout(), first)):
        refused = await asker.post("responses", previous_response_id=response["id"], input="more")
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "previous_response_not_found")


async def test_a_full_context_is_a_failed_response_in_a_stream_as_codex_expects(rollout):
    agent = rollout("ok", context_tokens=100)
    await agent.answer("responses", input="go")
    last = events_of(await agent.post("responses", input="x" * 100, stream=True))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


async def test_a_reply_that_is_cut_short_is_incomplete(rollout):
    last = events_of(await rollout("a" * 9, max_tokens=5).post("responses", input="go", stream=True))[-1]
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": []}, "input: the request has no messages"),
        ({"input": [{"type": "compaction"}]}, "input.0: Input tag 'compaction'"),
        ({"input": [{"id": "a"}]}, "Item with id 'a' not found"),
        ({"input": [{"id": "a"}, {"id": "a"}]}, "Remove the duplicate"),
        ({"input": "go", "background": True}, "background: "),
        ({"input": "go", "conversation": "c"}, "Use previous_response_id"),
        ({"input": "go", "tools": [{"type": "local_shell"}]}, "Offer it as a function"),
        ({"input": "go", "tools": [{"type": "function", "function": FUNCTION}]}, "needs a name beside its type"),
        ({"input": "go", "tools": [AGENTS, FUNCTION | {"name": "agents__f"}]}, "Rename one of them"),
    ],
)
async def test_what_cannot_be_served_is_refused_with_the_reason(rollout, body, words):
    response = await rollout().post("responses", **body)
    assert response.is_client_error and words in response.json()["error"]["message"]
