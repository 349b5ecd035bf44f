"""A worker sends only what each prompt adds to the last one. The driver's sampler must still get whole prompts."""

import asyncio
from functools import partial

from seatrial.cluster.link import Link
from seatrial.rollout.workers.sampling import DriversSampler, SampleServer
from seatrial.trainer.protocols import SampleRequest
from seatrial.trainer.turns import Turn


class Echo:
    async def sample(self, request):
        await asyncio.sleep(0)  # Meanwhile, further requests arrive.
        return Turn(request.prompt, tuple(request.prompt), None, "stop", 0)


async def test_prompts_arrive_whole_if_they_branch_overlap_or_follow_a_cancelled_request():
    handlers = {"sample": SampleServer(Echo()).sample}
    links = []
    server = await asyncio.start_server(lambda *streams: links.append(Link(*streams, handlers, 30)), "127.0.0.1", 0)
    link = Link(*await asyncio.open_connection(*server.sockets[0].getsockname()), {}, 30)
    sampler = DriversSampler(link.call)
    request = partial(SampleRequest, max_tokens=9, temperature=1.0, seed=0)

    cancelled = asyncio.create_task(sampler.sample(request((1, 2))))
    await asyncio.sleep(0)
    cancelled.cancel()
    prompts = [(1, 2, 3), (1, 2, 3, 4), (1, 5), (1,), (6, 7), (6, 7)]
    turns = await asyncio.gather(*(sampler.sample(request(prompt)) for prompt in prompts))
    for each in (server, link, *links):
        each.close()
    assert [turn.sampled for turn in turns] == [turn.prompt for turn in turns] == prompts
