"""An agent that notes what its rollouts do, in a file outside the run folder.

Each line is an event, the rollout's name, and for a turn a digest of its prompt. The events are `started`, `asked` when
the sampler is asked for a turn, and `got` when the agent has a turn's reply.
"""

import os
import zlib
from dataclasses import replace
from types import SimpleNamespace

from seatrial.agents.shell import ShellAgent


class CountingAgent(ShellAgent):
    async def run(self, instruction, environment, context):
        self._note("started", ())
        session = self.connection.session
        sampler = session.model.sampler

        async def sample(request):
            self._note("asked", request.prompt)
            return await sampler.sample(request)

        session.model = replace(session.model, sampler=SimpleNamespace(sample=sample))
        await super().run(instruction, environment, context)

    async def _ask_model(self, client, messages):
        reply = await super()._ask_model(client, messages)
        self._note("got", self.connection.session.turns[-1].prompt)
        return reply

    def _note(self, event, prompt):
        rollout = self.logs_dir.parent.name.rpartition("-a")[0]
        with open(os.environ["SEATRIAL_CHAOS"], "a") as events:
            print(event, rollout, f"{len(prompt)}:{zlib.crc32(repr(prompt).encode())}", file=events)
