"""Rollouts that are interrupted, and go on from their recorded turns."""

import asyncio
import errno
import json
import pickle
import random
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import chat_template_utils

from benchmarks.recovery import measure, recovered_share
from seatrial.base.errors import DiskFullError
from seatrial.config.sections import RolloutConfig
from seatrial.data.sources import FIX_TASK_MARK
from seatrial.fix_tasks.grader.changes import Change, write_changes
from seatrial.gateway.chat import Chat, ChatRequest
from seatrial.gateway.replay import GivenTurns, RecordedTurns
from seatrial.gateway.session import RolloutSession
from seatrial.rollout.recovery import at_run_date, open_journal
from seatrial.runs.folder import RunFolder
from seatrial.runs.records import BatchRecord
from seatrial.runs.resuming.journal import TurnJournal, describe_journals, journaled_rollouts
from seatrial.runs.store import RunStore
from seatrial.sandboxes.local.environment import _fix_folder_times
from tests.support.gateways import assistant, user
from tests.support.models import byte_tokenizer, published_template
from tests.support.routing import experts_of, routed_turn
from tests.support.scripted import (
    ScriptedSampler,
    in_order,
    make_config,
    roll_out,
    rollouts,
    scripted_model,
    scripted_runtime,
)
from tests.support.tasks import write_task


@cache
def model_without_script():
    return scripted_model(None)


def seeded_model():
    """Each reply depends on its seed, as a real sampler's does."""
    model = model_without_script()
    sampler = ScriptedSampler(model.chat, lambda _, request: f"reply {random.Random(request.seed).random()}")
    return replace(model, sampler=sampler)


def session_with(model, journal, oldest_version=0, **options):
    recorded = RecordedTurns(pickle.loads(pickle.dumps(journal.read())), journal.append, oldest_version)
    settings = RolloutConfig(max_turns=100)
    return RolloutSession(model, settings, temperature=1.0, seed=7, recorded=recorded, **options), recorded


async def converse(session, outputs):
    messages = []
    for output in outputs:
        messages.append(user(output))
        exchange = await session.complete(ChatRequest(list(messages)))
        messages.append(assistant(exchange.reply.content))
    return session.turns


@pytest.fixture
def journal(tmp_path):
    return TurnJournal(tmp_path, "d0000000-m00", "conditions")


async def test_each_kill_loses_nothing_and_the_file_grows_only_by_new_tokens(journal, tmp_path):
    outputs = [f"output {number} " * 20 for number in range(30)]
    right = await converse(
        RolloutSession(seeded_model(), RolloutConfig(max_turns=30), temperature=1.0, seed=7), outputs
    )
    model = seeded_model()
    for reached in (10, 4, 20, 30):  # The second attempt is killed before it has caught up.
        session, recorded = session_with(model, journal)
        turns = await converse(session, outputs[:reached])
    assert turns == right and len(model.sampler.requests) == 30
    assert (recorded.counts["turns_recovered"], recorded.counts["turns_lost"]) == (20, 0)
    assert sum(len(entry.prompt) + len(entry.sampled) for entry in journal.read()) == right[-1].length
    assert "1, with 30 recorded turns" in describe_journals(tmp_path)


@given(st.data())
def test_a_torn_or_damaged_entry_loses_only_itself_and_what_follows_from_it(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("run")
    journal = TurnJournal(folder, "rollout", "conditions")
    right = asyncio.run(converse(session_with(seeded_model(), journal)[0], "abcd"))
    file = folder / "turns/rollout.log"
    content = file.read_bytes()
    place = data.draw(st.integers(1, len(content) - 1).filter(lambda place: content[place] != ord("\n")))
    file.write_bytes(content[:place] + data.draw(st.sampled_from([b"", bytes(99), b"\xff" + content[place + 1 :]])))
    intact = content[:place].count(b"\n") - 1
    for expected in (4 - intact, 0):  # What is appended after the damage can be read.
        model = seeded_model()
        assert asyncio.run(converse(session_with(model, journal)[0], "abcd")) == right
        assert len(model.sampler.requests) == expected


async def test_a_turn_that_is_too_stale_is_sampled_again_and_the_others_keep_their_versions(journal):
    model = seeded_model()
    sample = model.sampler.sample
    versions = iter([3, 4, 5, 6, 6])

    async def sample_with_version(request):
        return replace(await sample(request), version=next(versions))

    model.sampler.sample = sample_with_version
    await converse(session_with(model, journal)[0], "abc")
    turns = await converse(session_with(model, journal, oldest_version=4)[0], "abcd")
    assert [turn.version for turn in turns] == [6, 4, 5, 6]


async def test_parallel_requests_get_their_own_turns_and_experts_in_any_order(journal):
    model = seeded_model()
    sample = model.sampler.sample

    async def sample_with_experts(request):
        return routed_turn(await sample(request), start=request.routing_start)

    model.sampler.sample = sample_with_experts
    requests = [ChatRequest([user(f"The same start. {name}")]) for name in "ab"]
    requests.append(replace(requests[0], stop=("never",)))
    first = session_with(model, journal)[0]
    right = [await first.complete(request) for request in requests]  # Only the first reports the start's experts.
    second = session_with(model, journal)[0]
    found = await asyncio.gather(*map(second.complete, reversed(requests)))
    assert len(model.sampler.requests) == 3
    for ours, theirs in zip(reversed(found), right, strict=True):
        assert ours.turn == theirs.turn and experts_of(ours.turn) == experts_of(theirs.turn) != b""


async def test_given_replies_follow_their_own_conversation_whatever_its_output(journal):
    first = session_with(seeded_model(), journal)[0]
    right = [(await first.complete(ChatRequest([user(f"{name}, at 9:00")]))).reply for name in ("Ann", "Bob")]
    second = RolloutSession(seeded_model(), RolloutConfig(), temperature=1, seed=0, given=GivenTurns(first.turns))
    found = [(await second.complete(ChatRequest([user(f"{name}, at 9:30")]))).reply for name in ("Bob", "Ann")]
    assert found == right[::-1] and not any(turn.trained for turn in second.turns)


@pytest.mark.parametrize(
    "task_files",
    [{}, {"dockerfile": "FROM debian:12\n", "toml": '[environment]\nworkdir = "/app"'}],
    ids=["folder from the image", "folder made at the start"],
)
async def test_a_rollout_whose_output_changes_resumes_from_the_first_difference(tmp_path, task_files):
    """It is stopped at its fifth turn. Its first command lists folders, and its second prints the time."""
    script = in_order("ls -la --full-time", "date +%N", "echo same", "touch done", "exit")
    reached = asyncio.Event()

    async def hang_at_the_end(prompt, request):
        if script(prompt, request) == "exit":
            reached.set()
            await asyncio.Future()
        return script(prompt, request)

    group = rollouts(write_task(tmp_path / "task", **task_files))
    first = scripted_model(hang_at_the_end)
    async with scripted_runtime(tmp_path / "run", first) as pool:
        collecting = asyncio.create_task(pool.collect([group], "test"))
        await reached.wait()
        collecting.cancel()
    second = scripted_model(script)
    (episode,) = await roll_out(tmp_path / "run", tmp_path / "task", second)
    assert episode.turns == (*first.sampler.turns[:2], *second.sampler.turns) and len(episode.turns) == 5
    assert [request.seed for request in second.sampler.requests] == [each.seed for each in first.sampler.requests[2:]]
    assert episode.turns[2].prompt != first.sampler.turns[2].prompt
    assert (episode.attempt, episode.outcome.reward) == (1, 1)
    assert (episode.counts["turns_recovered"], episode.counts["turns_lost"]) == (2, 2)
    assert journaled_rollouts(tmp_path / "run") == []


def test_fixing_the_times_of_a_sandboxs_folders_follows_no_link(tmp_path):
    root = tmp_path / "root"
    (root / "app").mkdir(parents=True)
    (root / "link").symlink_to(tmp_path)
    before = tmp_path.stat().st_mtime
    _fix_folder_times(root)
    assert root.stat().st_mtime == (root / "app").stat().st_mtime < before == tmp_path.stat().st_mtime


async def test_a_retry_after_a_fault_goes_on_from_the_recorded_turns(tmp_path):
    replies = iter(["touch done", None, "exit"])
    model = scripted_model(lambda *_: next(replies))  # None makes the sampler fail.
    (episode,) = await roll_out(tmp_path / "run", write_task(tmp_path / "task"), model)
    assert (episode.retried_for, episode.outcome.reward, episode.counts["turns_recovered"]) == (("sampler",), 1, 1)


async def test_a_turn_that_finds_the_disk_full_stops_the_run_and_spends_no_attempt(tmp_path, monkeypatch):
    open_file = Path.open

    def open_unless_journal(path, *arguments, **options):
        if path.parent.name == "turns":
            raise OSError(errno.EDQUOT, "Quota exceeded")
        return open_file(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_unless_journal)
    with pytest.raises(DiskFullError):
        await roll_out(tmp_path / "run", write_task(tmp_path / "task"), scripted_model(in_order("exit")))
    assert not (tmp_path / "run/episodes").exists()


async def test_turns_are_dropped_with_their_task_their_settings_or_their_batch(tmp_path):
    def reopened(**sections):
        store = RunStore(make_config(tmp_path, **sections))
        store.unlock()
        return store

    config = make_config(tmp_path)
    store = reopened()
    old, new = (replace(rollouts(tmp_path)[0], name=f"d000000{draw}-m00") for draw in (0, 1))
    for rollout in (old, new):
        await converse(session_with(seeded_model(), open_journal(store, config, rollout))[0], "a")
    repaired = replace(new, task=replace(new.task, digest="repaired"))
    assert open_journal(store, config, new).read() and not open_journal(store, config, repaired).read()
    store.record_batch(BatchRecord(1, [], {}, 0.0, cursor=1, rollout_seconds=0.0))
    reopened(rollout={"concurrency": 3})
    assert journaled_rollouts(tmp_path) == [new.name]
    reopened(trainer={"lora": {"rank": 4}})  # A run without an episode may still become any other run.
    assert journaled_rollouts(tmp_path) == []


@pytest.mark.parametrize("name", ["llama3_2", "gptoss", "mistral_medium_3_5_v2", "muse_glimmer", "muse_spark"])
def test_a_template_that_writes_the_date_gets_that_of_the_runs_creation(tmp_path, monkeypatch, name):
    created = datetime(2001, 2, 3, 23, 59, tzinfo=UTC)
    (tmp_path / "run.json").write_text(json.dumps({"format": 2, "created": created.isoformat()}))
    template = published_template(name)
    tokenizer = replace(seeded_model().chat.vocabulary, chat_template=template, tools_template=template)
    dated = pickle.loads(pickle.dumps(at_run_date(tokenizer, RunFolder(tmp_path))))
    ours = Chat(make_config(tmp_path).model, dated).render([user("Hello")])
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: created))
    right = byte_tokenizer(template).apply_chat_template([user("Hello")], tokenize=False, add_generation_prompt=True)
    assert ours == right and "2001" in ours


async def test_the_benchmark_finds_the_first_turn_whose_output_changes(tmp_path):
    """The task's `python` stands for pytest, and prints a duration."""
    python = """printf '#!/bin/sh\\n[ $2 = pytest ] && date +%%N; exit 0\\n' > /app/python && chmod +x /app/python"""
    dockerfile = f"FROM debian:12\nWORKDIR /app\nENV PATH=/app:$PATH\nRUN {python}\n"
    task = write_task(tmp_path / "task", dockerfile=dockerfile, files={FIX_TASK_MARK: '{"fail_to_pass": ["t.py::t"]}'})
    write_changes(task / "solution/fix.json", {"a.py": Change(b"1\n")})
    write_changes(task / "environment/bug.json", {"a.py": Change(b"2\n")})
    found = await measure([task], "shell", tmp_path, waits=False)
    assert [(each["served"], each["turns"]) for each in found["episodes"]] == [(9, 12), (4, 13)]
    assert recovered_share([{"served": 2, "turns": 4}]) == (1 + 2 + 2 + 2) / (1 + 2 + 3 + 4)
