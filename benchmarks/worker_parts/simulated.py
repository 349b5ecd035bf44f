"""Rollouts that run no agent and no sandbox, so that thousands fit on one machine. Only the worker's side is made up.

Run as a script, this is a server that answers as vLLM does, at once, and always with the same tokens.
"""

import asyncio
import json
import random
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from seatrial.cluster.jobs import DriverConnection
from seatrial.config import Config
from seatrial.driver.worker_run import open_run_on_worker
from seatrial.gateway.replay import OnTurn
from seatrial.gateway.session import ServedModel
from seatrial.rollout.attempts import Attempt, AttemptResult
from seatrial.rollout.outcomes import TrialFacts
from seatrial.rollout.workbench import Workbench
from seatrial.rollout.workers.setup import RunSetup
from seatrial.rollout.workers.trial_jobs import WorkersRun
from seatrial.runs.resuming.journal import JournalEntry
from seatrial.trainer.protocols import SampleRequest
from seatrial.trainer.turns import Turn, link_turns

OPENER = f"{__name__}:open_simulated_run"
VOCABULARY = 150_000


@dataclass
class SimulatedRunner:
    """Takes `rollout.max_turns` turns, with outputs of made-up tokens that fill `rollout.max_context` evenly."""

    config: Config
    model: ServedModel

    async def run(self, attempt: Attempt, on_turn: OnTurn) -> AttemptResult:
        settings = self.config.rollout
        assert settings.max_context
        output_length = settings.max_context // settings.max_turns - settings.max_tokens
        output = tuple(random.Random(attempt.rollout.seed).choices(range(VOCABULARY), k=output_length))
        history: tuple[int, ...] = ()
        turns: list[Turn] = []
        parent = None
        for number in range(settings.max_turns):
            turn = await self.model.sampler.sample(SampleRequest(history + output, settings.max_tokens, 1.0, number))
            name = f"{number:032}"
            await on_turn(JournalEntry(name, parent, len(history), output, turn.sampled, turn.logprobs, "stop", 0, ()))
            history += output + turn.sampled
            turns.append(turn)
            parent = name
        return AttemptResult(TrialFacts(rewards={"reward": 1.0}, turns=len(turns)), link_turns(turns), {}, 0.0)


@asynccontextmanager
async def open_simulated_run(setup: RunSetup, driver: DriverConnection) -> AsyncIterator[WorkersRun]:
    async with open_run_on_worker(setup, driver) as run:
        real = run.workbench
        yield WorkersRun(Workbench(real.config, real.store, SimulatedRunner(real.config, real.runner.model)), None)


async def _serve_like_vllm(length: int) -> None:
    rng = random.Random(0)
    tokens = rng.choices(range(VOCABULARY), k=length)
    logprobs = [-rng.random() for _ in tokens]
    details = {
        "token_logprobs": logprobs,
        "tokens": [" word"] * length,
        "text_offset": list(range(0, 5 * length, 5)),
        "top_logprobs": [{" word": logprob} for logprob in logprobs],
    }
    choice = json.dumps({"finish_reason": "stop", "text": " word" * length, "token_ids": tokens, "logprobs": details})

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        request = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        prompt = request.partition(b"[")[2].partition(b"]")[0]  # vLLM repeats the prompt's ids.
        body = b'{"choices":[{"prompt_token_ids":[%b],%b]}' % (prompt, choice[1:].encode())
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        writer.close()

    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # It ends when the benchmark does.


if __name__ == "__main__":
    asyncio.run(_serve_like_vllm(int(sys.argv[1])))
