"""What workers gain, and what a rollout then costs the driver, the scheduler and a worker.

Each part runs the real pool on a real scheduler and real worker processes, and the sampler follows a script.
`two_workers` is the only ratio of wall-clock times, and needs two idle cores. `network` runs only if `--only` names it.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

sys.path.insert(0, str(Path(__file__).parents[1]))

from worker_parts import simulated

from seatrial.base.telemetry import disable_telemetry
from seatrial.config import Config
from seatrial.gateway.chat import Chat
from seatrial.gateway.replies import ReplyParser
from seatrial.gateway.session import ServedModel
from seatrial.rollout.attempts import Rollout
from seatrial.rollout.pool import RolloutPool
from seatrial.runs.records import TaskRef
from seatrial.runs.store import RunStore
from seatrial.trainer.backends.vllm.client import PublishedWeights, VllmClient
from seatrial.trainer.config import ModelConfig
from seatrial.trainer.protocols import SampleRequest
from seatrial.trainer.tokenizer import TokenizerSpec
from seatrial.trainer.turns import Turn
from tests.support.tasks import write_task

PARTS = ("two_workers", "driver_cpu_saved", "rollouts_10x", "long_rollouts")
MANUAL = "\n".join(topics.values())
THOUGHT = " ".join(MANUAL[5000:5400].split())
"""About a hundred tokens, with which each reply begins."""
READ = "tail -n +{0}00 manual.txt | head -n 40"


@dataclass(frozen=True)
class Sizes:
    """How much each part does."""

    agent_rollouts: int = 16
    agent_turns: int = 30
    shell_rollouts: int = 64
    in_flight: int = 1000
    long_rollouts: int = 64


TINY = Sizes(agent_rollouts=2, agent_turns=3, shell_rollouts=2, in_flight=10, long_rollouts=1)


def make_chat() -> Chat:
    """Qwen2.5's template, with a tokenizer trained on Python's manual, which the agents then read."""
    words = Tokenizer(models.BPE())
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    words.train_from_iterator(
        [MANUAL], trainers.BpeTrainer(vocab_size=6000, initial_alphabet=alphabet, show_progress=False)
    )
    words.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    words.add_tokens(["<tool_call>", "</tool_call>"])
    template = Path(find_spec("trl").submodule_search_locations[0], "chat_templates/qwen2_5.jinja").read_text()
    ends = frozenset({words.token_to_id("<|im_end|>")})
    spec = TokenizerSpec(words.to_str(), {"eos_token": "<|im_end|>"}, ends, template, template, None, None)
    return Chat(ModelConfig(name="scripted"), spec)


class ScriptedSampler:
    """Gives each rollout the same replies in order. They are tokenized in advance, so it costs the driver little."""

    alive = True

    def __init__(self, chat: Chat, replies: list[str]) -> None:
        (self._end,) = chat.encode("<|im_end|>", at_start=True)
        self._replies = [(*chat.encode(reply, at_start=False), self._end) for reply in replies]
        self._logprobs = [-random.random() for _ in range(max(map(len, self._replies)))]
        self._reply_by_prompt_length: dict[int, tuple[int, ...]] = {}

    async def sample(self, request: SampleRequest) -> Turn:
        length = len(request.prompt)
        if length not in self._reply_by_prompt_length:
            turn = request.prompt.count(self._end) // 2 - 1  # The first prompt has two messages.
            self._reply_by_prompt_length[length] = self._replies[turn]
        reply = self._reply_by_prompt_length[length]
        return Turn(request.prompt, reply, self._logprobs[: len(reply)], "stop", 0)


def shell_replies(turns: int) -> list[str]:
    commands = [*(READ.format(number) for number in range(1, turns - 1)), "touch done", "exit"]
    return [f"{THOUGHT}\n```bash\n{command}\n```" for command in commands]


def openhands_replies(turns: int) -> list[str]:
    commands = [*(READ.format(number) for number in range(1, turns - 1)), "touch done"]
    calls = [{"name": "terminal", "arguments": {"command": command}} for command in commands]
    calls.append({"name": "finish", "arguments": {"message": "Done."}})
    return [f"{THOUGHT}\n<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls]


class Bench:
    """A running pool, and the clocks of all its processes."""

    def __init__(self, pool: RolloutPool, task: TaskRef, turns: int) -> None:
        self._pool = pool
        self._task = task
        self._turns = turns
        self._rounds = 0

    async def measure(self, count: int) -> dict[str, float]:
        """Runs `count` rollouts. Returns their rate, and the CPU time that one costs each kind of process."""
        self._rounds += 1
        rollouts = [Rollout(f"d{self._rounds}-m{member}", self._task, 1.0, member) for member in range(count)]
        before = cpu_seconds()
        began = time.monotonic()
        (episodes,) = await self._pool.collect([rollouts], "benchmark")
        seconds = time.monotonic() - began
        costs = {f"{kind}_ms": 1000 * (spent - before[kind]) / count for kind, spent in cpu_seconds().items()}
        for episode in episodes:
            assert (episode.outcome.reward, len(episode.turns)) == (1, self._turns), episode.outcome
        memory = {f"{kind}_mb": process.memory_info().rss / 1e6 for kind, process in cluster_processes()}
        found = {"rollouts_per_second": count / seconds, "last_prompt": episodes[0].turns[-1].prompt_length}
        return {name: round(value, 2) for name, value in (found | costs | memory).items()}


def cluster_processes() -> Iterator[tuple[str, psutil.Process]]:
    yield "driver", psutil.Process()
    for child in psutil.Process().children():
        yield from ((kind, child) for kind in ("scheduler", "worker") if kind in child.cmdline())


def cpu_seconds() -> dict[str, float]:
    """Sandboxes are children that their parents have waited for."""
    spent = dict.fromkeys(("driver", "scheduler", "worker", "sandbox"), 0.0)
    for kind, process in cluster_processes():
        times = process.cpu_times()
        spent[kind] += times.user + times.system
        spent["sandbox"] += times.children_user + times.children_system
    return spent | {"driver": time.process_time()}


@asynccontextmanager
async def open_bench(chat: Chat, sampler: Any, agent: str = "shell", **rollout: int) -> AsyncIterator[Bench]:
    with tempfile.TemporaryDirectory() as work:
        dockerfile = "FROM debian:12\nWORKDIR /app\nCOPY manual.txt /app/\n"
        task = write_task(Path(work, "task"), dockerfile=dockerfile, files={"environment/manual.txt": MANUAL})
        config = Config(
            model={"name": "scripted"},
            data={"train": str(task)},
            run={"dir": Path(work, "run")},
            agent={"name": agent, "summarize": False},
            rollout=rollout,
        )
        store = RunStore(config)
        pool = await RolloutPool.start(config, store, ServedModel(chat, ReplyParser(chat), sampler, 131072), sampler)
        try:
            yield Bench(pool, TaskRef("task", str(task), "digest", "task"), config.rollout.max_turns)
        finally:
            await pool.stop()
            store.close("completed")


async def two_workers(chat: Chat, sizes: Sizes) -> dict[str, Any]:
    """OpenHands reads a manual page by page. Both sides run the same number of rollouts at once."""
    results = {}
    sampler = ScriptedSampler(chat, openhands_replies(sizes.agent_turns))
    concurrency = min(8, sizes.agent_rollouts)
    for workers, name in ((1, "one"), (2, "two")):
        settings = {"workers": workers, "concurrency": concurrency, "max_turns": sizes.agent_turns}
        async with open_bench(chat, sampler, "openhands", **settings) as bench:
            await bench.measure(workers)  # Each worker imports the agent.
            results[name] = await bench.measure(sizes.agent_rollouts)
    return {"ratio": results["two"]["rollouts_per_second"] / results["one"]["rollouts_per_second"], **results}


async def driver_cpu_saved(chat: Chat, sizes: Sizes) -> dict[str, Any]:
    """The shell agent is the cheapest one, so any other agent leaves more to save."""
    results = {}
    for workers, name in ((0, "without_workers"), (2, "with_workers")):
        sampler = ScriptedSampler(chat, shell_replies(10))
        async with open_bench(chat, sampler, workers=workers, concurrency=32, max_turns=10) as bench:
            await bench.measure(2)
            results[name] = await bench.measure(sizes.shell_rollouts)
    return {"ratio": results["without_workers"]["driver_ms"] / results["with_workers"]["driver_ms"], **results}


class GatheringSampler:
    """Answers no rollout until all of them have asked, so that they really are in flight together."""

    alive = True

    def __init__(self) -> None:
        self.expect(0)

    def expect(self, count: int) -> None:
        self._missing = count
        self._all_have_asked = asyncio.Event()

    async def sample(self, request: SampleRequest) -> Turn:
        self._missing -= 1
        if self._missing == 0:
            self._all_have_asked.set()
        await self._all_have_asked.wait()
        return Turn(request.prompt, range(request.max_tokens), (-0.5,) * request.max_tokens, "stop", 0)


async def rollouts_10x(chat: Chat, sizes: Sizes) -> dict[str, Any]:
    """The rollouts are as small as can be, so that nothing hides a cost which grows with their number."""
    results = {}
    sampler = GatheringSampler()
    few = sizes.in_flight
    settings = {"workers": 2, "concurrency": 10 * few, "max_turns": 2, "max_tokens": 16, "max_context": 128}
    with mock.patch("seatrial.rollout.workers.runner.OPENER", simulated.OPENER):
        async with open_bench(chat, sampler, **settings) as bench:
            for name, count in (("warm_up", 10), ("few", few), ("many", 10 * few), ("few_again", few)):
                sampler.expect(count)
                results[name] = await bench.measure(count)
    del results["warm_up"]
    usual_ms = (results["few"]["driver_ms"] + results["few_again"]["driver_ms"]) / 2
    return {"ratio": 10 * results["many"]["driver_ms"] / usual_ms, "in_flight": [few, 10 * few], **results}


class HttpSampler:
    """The driver's real client for vLLM."""

    alive = True

    def __init__(self, url: str) -> None:
        self._client = VllmClient(url, None)

    async def sample(self, request: SampleRequest) -> Turn:
        completion = await self._client.complete(request, PublishedWeights("weights", Path(), 0, adapter=False))
        return Turn(request.prompt, completion.sampled, completion.logprobs, "stop", 0)


@contextmanager
def instant_vllm(reply_tokens: int) -> Iterator[str]:
    command = [sys.executable, simulated.__file__, str(reply_tokens)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


async def long_rollouts(chat: Chat, sizes: Sizes) -> dict[str, Any]:
    """The driver's cost of a rollout of a real recipe's size: 30 turns of 300 tokens, which end at 32,000 tokens."""
    settings = {"workers": 1, "concurrency": 64, "max_turns": 30, "max_tokens": 300, "max_context": 32_000}
    with instant_vllm(300) as url, mock.patch("seatrial.rollout.workers.runner.OPENER", simulated.OPENER):
        async with open_bench(chat, HttpSampler(url), **settings) as bench:
            await bench.measure(1)
            return await bench.measure(sizes.long_rollouts)


def main() -> None:
    disable_telemetry()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=(*PARTS, "network"), default=PARTS)
    parser.add_argument("--tiny", action="store_true", help="Only show that each part runs. Its figures mean nothing.")
    parser.add_argument("--agent-turns", type=int, default=Sizes.agent_turns, help="For two_workers; up to 120.")
    options = parser.parse_args()
    sizes = TINY if options.tiny else Sizes(agent_turns=options.agent_turns)
    chat = make_chat()
    results: dict[str, Any] = {"ratios": {}}
    for part in (two_workers, driver_cpu_saved, rollouts_10x, long_rollouts):
        if part.__name__ in options.only:
            found = results[part.__name__] = asyncio.run(part(chat, sizes))
            if "ratio" in found:
                results["ratios"][part.__name__] = round(found.pop("ratio"), 2)
    faults = 0
    if "network" in options.only:
        from worker_parts.network import run_trial

        results["network"] = run_trial()
        faults = sum(results["network"]["must_be_zero"].values())
    print(json.dumps(results, indent=None if options.json else 1))
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
