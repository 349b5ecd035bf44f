"""The HTTP client of one vLLM server. It samples, loads weights, puts it to sleep, and checks its settings."""

import base64
import io
import math
import os
import re
import ssl
from array import array
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from pydantic_core import from_json, to_json
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from seatrial.base.errors import SeatrialError, first_line, redacted, remember_secret
from seatrial.trainer.protocols import SampleRequest
from seatrial.trainer.turns import Routing, Tokens

MAX_STOP_STRINGS = 4
"""vLLM accepts no more stop strings than this in one request."""
MIN_TEMPERATURE = 0.01
"""vLLM silently raises any lower temperature, other than 0, to this one."""
MAX_TEMPERATURE = 2.0
"""vLLM refuses any higher temperature."""

_CONNECT_SECONDS = 10
_RESET_ATTEMPTS = 6
_ABANDON_SECONDS = 20
"""A server that takes longer to give up a transfer is stuck in it."""
_INCOMPLETE = "seatrial-incomplete"
"""A server's weight version while its weights are being replaced. It outlasts a driver that is killed meanwhile."""
_TOKEN_COUNTS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\b.* (\S+)$", re.MULTILINE)
# Each request names every setting. The server would take a missing one from the model's generation_config.json.
_PLAIN_SAMPLING = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "ignore_eos": True,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
}


class ServerError(Exception):
    """A server has failed. The message is written to follow the server's name, as in "cannot be reached"."""


class MisconfiguredServerError(ServerError):
    """A server was started with the wrong settings, so waiting for it will not help."""


class InterruptedRequestError(ServerError):
    """A request was aborted or met an internal error. It may well succeed if it is sent again."""


class _CacheNotResetError(ServerError):
    """The server answered a reset of its prefix cache with `success: false`. That can pass by itself."""


@dataclass(frozen=True)
class PublishedWeights:
    """One version of the weights that the servers are to hold."""

    name: str
    """Unique even among runs, because vLLM's caches are keyed by this name."""
    folder: Path
    """Where their files are, if they have any. Once written, it never changes."""
    version: int
    adapter: bool
    """Whether the folder holds only a LoRA adapter."""


@dataclass(frozen=True)
class Completion:
    """The tokens that a server sampled for one request."""

    sampled: Tokens
    logprobs: tuple[float, ...]
    stopped: bool
    """Whether a stop token or a stop string ended the completion, and not the token limit."""
    routing: tuple[Routing, ...] = ()
    """The experts that the tokens were routed to, if the server reports them."""


class VllmClient:
    """Talks to one server process. Call `inspect_server` first, and make a new client if the server restarts."""

    def __init__(self, url: str, timeout_seconds: float | None, socket: Path | None = None) -> None:
        """`timeout_seconds` limits each control call. With a `socket`, requests go to that Unix socket."""
        self._url = url
        self._timeout_seconds = timeout_seconds
        self._socket = socket
        self._headers = {}
        key = os.environ.get("VLLM_API_KEY", "").strip()
        if key:
            remember_secret(key)
            self._headers["Authorization"] = f"Bearer {key}"
        self._model = ""
        self._loaded_names: set[str] = set()
        self.adapters: set[str] = set()
        """The names of the adapters that this client has loaded, and has not yet unloaded."""
        self.can_pause = False
        """Whether the server can pause requests while it loads weights. Old releases cannot, and track no versions."""
        self.is_incomplete = False
        """Whether the server may hold a mixture of weights, or none. It must not be resumed until it has new ones."""
        self._has_slept = False
        self._is_asleep = False
        self._may_be_in_transfer = False

    @property
    def is_new(self) -> bool:
        """Whether this client has not changed the server's weights in any way."""
        return not self._loaded_names and not self._has_slept

    async def is_healthy(self) -> bool:
        try:
            return (await self._send("GET", "/health", seconds=_CONNECT_SECONDS)).is_success
        except ServerError:
            return False

    async def inspect_server(self, context_tokens: int) -> None:
        """Finds out what the server can do, and raises a `ServerError` if the run cannot use it. Changes nothing."""
        listing = _raise_for_status(await self._send("GET", "/v1/models", seconds=3 * _CONNECT_SECONDS))
        try:
            base_model = next(model for model in listing.json()["data"] if not model.get("parent"))
            self._model = base_model["id"]
            max_context = int(base_model["max_model_len"])
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration):
            raise MisconfiguredServerError("is not a vLLM server") from None
        if max_context < context_tokens:
            raise MisconfiguredServerError(
                f"holds {max_context} tokens of context, and the run needs {context_tokens}. "
                "Raise its --max-model-len, or lower rollout.max_context"
            )
        if not await self._has_route("/is_sleeping"):
            raise MisconfiguredServerError("cannot take new weights. Start it with VLLM_SERVER_DEV_MODE=1")
        self.can_pause = await self._has_route("/weight_info")
        if self.can_pause:
            self.is_incomplete = await self._weight_version() == _INCOMPLETE
            self._may_be_in_transfer = self.is_incomplete

    async def check_logprobs(self) -> None:
        """Raises a `ServerError` if the server's log-probabilities ignore the temperature, as by default they do."""
        when_cold = await self._highest_logprob(MIN_TEMPERATURE)
        when_hot = await self._highest_logprob(MAX_TEMPERATURE)
        if not when_hot + 0.25 < when_cold <= 0:
            raise MisconfiguredServerError(
                "ignores the temperature in log-probabilities. Pass it --logprobs-mode processed_logprobs"
            )

    async def complete(self, request: SampleRequest, weights: PublishedWeights) -> Completion:
        """Samples a completion, using only the first `MAX_STOP_STRINGS` stop strings. Cancelling it stops vLLM."""
        reply = await self._send("POST", "/v1/completions", self._completion_body(request, weights), seconds=None)
        if reply.status_code in (400, 422):
            raise SeatrialError(f"vLLM refused a request: {_error_message(reply)}.")
        if reply.status_code >= 500:
            raise InterruptedRequestError(f"answered {reply.status_code}: {_error_message(reply)}")
        try:
            return self._parse_completion(from_json(_raise_for_status(reply).content)["choices"][0], request)
        except (ValueError, LookupError, TypeError):
            raise ServerError("sent a reply that lacks token ids or log-probabilities") from None

    async def load(self, weights: PublishedWeights) -> None:
        """Loads new weights from their files, empties the prefix cache, and wakes the server if it sleeps.

        Requests in progress go on with the new weights, or with the adapter that they began with. If the server cannot
        pause, call this only when it has no request in progress.
        """
        await self.begin_loading(weights)
        await self.load_files(weights)
        await self.finish_loading(weights)

    async def begin_loading(self, weights: PublishedWeights) -> None:
        """Pauses the server. It samples nothing until `finish_loading`, whatever happens in between."""
        if weights.adapter and self.is_incomplete:
            raise MisconfiguredServerError("was left with half-loaded weights by an earlier run. Restart it")
        if self._is_asleep:
            await self._control("/wake_up?tags=weights")  # With its cache too, it would at once go on sampling.
        elif self.can_pause:
            await self._control("/pause?mode=keep&clear_cache=true")
        await self.abandon_transfer()
        if self.can_pause and not weights.adapter:
            self.is_incomplete = True
            await self._set_weight_version(_INCOMPLETE)

    async def load_files(self, weights: PublishedWeights) -> None:
        if weights.adapter:
            await self._load_adapter(weights)
        else:
            await self._load_full_weights(weights)

    async def finish_loading(self, weights: PublishedWeights) -> None:
        self.is_incomplete = False
        self._loaded_names.add(weights.name)
        if self.can_pause:
            await self._set_weight_version(weights.name)
        await self._reset_cache()
        await self.resume()

    async def sleep(self, *, keep_weights: bool) -> None:
        """Frees the server's GPU memory until the next load. Weights that it keeps wait in the machine's memory.

        Requests in progress stay, and compute their cache again. If the server cannot pause, it must have none.
        """
        self._has_slept = True
        self._is_asleep = True
        level = 1 if keep_weights or not self.can_pause else 2
        await self._control(f"/sleep?level={level}&mode=keep")

    async def resume(self) -> None:
        """Lets the server sample, unless its weights are incomplete."""
        if self.is_incomplete:
            return
        # Resuming a server that sleeps would have it compute on memory that it has given back.
        if self._is_asleep:
            await self._control("/wake_up?tags=kv_cache")  # Old releases fail if told to wake the weights again.
        elif (await self._query("/is_sleeping"))["is_sleeping"]:
            await self._control("/wake_up")
        self._is_asleep = False
        if self.can_pause:
            await self._control("/resume")

    async def count_workers(self) -> int:
        return int((await self._query("/get_world_size"))["world_size"])

    async def open_transfer(self, init_info: dict[str, Any]) -> None:
        self._may_be_in_transfer = True
        await self._control("/init_weight_transfer_engine", {"init_info": init_info})

    async def start_transfer(self) -> None:
        self._may_be_in_transfer = True
        await self._control("/start_weight_update")

    async def receive_bucket(self, update_info: dict[str, Any] | list[dict[str, Any]]) -> None:
        """A list has one entry for each of the server's workers."""
        await self._control("/update_weights", {"update_info": update_info})

    async def finish_transfer(self) -> None:
        await self._control("/finish_weight_update")
        self._may_be_in_transfer = False

    async def abandon_transfer(self) -> None:
        """Ends a transfer that has failed. Raises a `ServerError` if the server is stuck in it.

        vLLM has no route for this. It ends a transfer even if it refuses to finish it, so its answer does not matter.
        """
        if self._may_be_in_transfer:
            seconds = min(self._timeout_seconds or math.inf, _ABANDON_SECONDS)
            await self._send("POST", "/finish_weight_update", seconds=seconds)
            self._may_be_in_transfer = False

    async def weight_checksums(self) -> dict[str, str]:
        reply = await self._control("/weight_checker", {"action": "checksum"})
        return dict(reply.json()["checksums"])

    async def unload(self, adapter: str) -> None:
        await self._send("POST", "/v1/unload_lora_adapter", {"lora_name": adapter}, seconds=self._timeout_seconds)
        self.adapters.discard(adapter)

    async def tokens_processed(self) -> float:
        """Returns a count that grows while the engine works. It is always 0 if the server keeps no statistics."""
        reply = await self._send("GET", "/metrics", seconds=_CONNECT_SECONDS)
        return sum(map(float, _TOKEN_COUNTS.findall(reply.text)))

    def _completion_body(self, request: SampleRequest, weights: PublishedWeights) -> dict[str, Any]:
        body = {
            "model": weights.name if weights.adapter else self._model,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "stop": request.stop_strings[:MAX_STOP_STRINGS],
            "stop_token_ids": sorted(request.stop_tokens),
            "logprobs": 0,
            "return_token_ids": True,
            "cache_salt": weights.name,  # Old releases do not report a failure to reset their prefix cache.
            **_PLAIN_SAMPLING,
        }
        if self.can_pause:
            body |= {"return_weight_versions": True, "watermarking": False}
        if request.routing_start:
            body["routed_experts_prompt_start"] = request.routing_start
        return body

    def _parse_completion(self, choice: dict[str, Any], request: SampleRequest) -> Completion:
        reason = choice["finish_reason"]
        if reason not in ("stop", "length"):
            raise InterruptedRequestError(f"ended a request with `{reason}`")
        for span in choice.get("weight_versions") or ():
            if span["version"] not in self._loaded_names:
                raise ServerError(f"sampled from the weights `{span['version']}`: it restarted, or serves another run")
        sampled = tuple(choice["token_ids"])
        logprobs = tuple(choice["logprobs"]["token_logprobs"])
        if len(sampled) != len(logprobs) or not all(map(math.isfinite, logprobs)):
            raise ValueError
        stopped = sampled[-1] in request.stop_tokens or reason == "stop"
        if not stopped and len(sampled) < request.max_tokens:
            raise MisconfiguredServerError(
                f"cut a reply off at {len(sampled)} tokens. Pass it --generation-config vllm"
            )
        return Completion(sampled, logprobs, stopped, _parse_routing(choice.get("routed_experts"), request, sampled))

    async def _load_full_weights(self, weights: PublishedWeights) -> None:
        folder = str(weights.folder)
        calls: list[dict[str, Any]] = [{"method": "reload_weights", "kwargs": {"weights_path": folder}}]
        if not self.can_pause:  # An old release reloads only from the folder that its config names.
            moved = {"model_config": {"model": folder, "revision": None}}
            calls = [{"method": "update_config", "args": [moved]}, {"method": "reload_weights"}]
        for call in calls:
            reply = await self._send("POST", "/collective_rpc", call, seconds=self._timeout_seconds)
            if reply.is_error:
                raise ServerError(f"could not load {folder}: {_error_message(reply)}. {self._loading_hint()}")

    async def _load_adapter(self, weights: PublishedWeights) -> None:
        body = {"lora_name": weights.name, "lora_path": str(weights.folder)}
        await self.unload(weights.name)  # The server still has the adapter if only the connection was lost.
        self.adapters.add(weights.name)
        reply = await self._send("POST", "/v1/load_lora_adapter", body, seconds=self._timeout_seconds)
        if reply.is_error:
            raise ServerError(
                f"could not load the adapter {weights.folder}: {_error_message(reply)}. It needs --enable-lora, a "
                f"large enough --max-lora-rank and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1. {self._loading_hint()}"
            )

    def _loading_hint(self) -> str:
        if self._socket:
            return "Its log says more"
        return "It must see trainer.vllm.weights_dir at that path"

    @retry(
        retry=retry_if_exception_type(_CacheNotResetError),
        stop=stop_after_attempt(_RESET_ATTEMPTS),
        wait=wait_exponential(multiplier=0.05),
        reraise=True,
    )
    async def _reset_cache(self) -> None:
        reply = await self._control("/reset_prefix_cache?reset_running_requests=true")
        if reply.content and not reply.json()["success"]:  # Old releases send an empty reply.
            raise _CacheNotResetError("could not empty its prefix cache")

    async def _set_weight_version(self, name: str) -> None:
        await self._control("/update_weight_version", {"new_version": name})
        confirmed = await self._weight_version()
        if confirmed != name:
            raise ServerError(f"was given the weights {name}, and holds {confirmed}")

    async def _weight_version(self) -> str:
        return str((await self._query("/weight_info"))["weight_version"])

    async def _query(self, route: str) -> Any:
        return _raise_for_status(await self._send("GET", route, seconds=self._timeout_seconds)).json()

    async def _has_route(self, route: str) -> bool:
        reply = await self._send("GET", route, seconds=self._timeout_seconds)
        return reply.status_code != 404

    async def _highest_logprob(self, temperature: float) -> float:
        """Returns the log-probability of the likeliest token after a prompt of one token."""
        body = {"model": self._model, "prompt": [0], "max_tokens": 1, "logprobs": 1, "seed": 0, **_PLAIN_SAMPLING}
        reply = await self._control("/v1/completions", body | {"temperature": temperature})
        candidates: dict[str, float] = reply.json()["choices"][0]["logprobs"]["top_logprobs"][0]
        return max(candidates.values())

    async def _control(self, route: str, body: Any = None) -> httpx.Response:
        return _raise_for_status(await self._send("POST", route, body, seconds=self._timeout_seconds))

    async def _send(self, method: str, route: str, body: Any = None, *, seconds: float | None) -> httpx.Response:
        # Each request has its own connection, because the cost of httpx's connection pool grows with the square of its
        # size, and because vLLM drops idle connections.
        transport = httpx.AsyncHTTPTransport(verify=_ssl_context(), uds=str(self._socket) if self._socket else None)
        timeout = httpx.Timeout(seconds, connect=_CONNECT_SECONDS)
        content = None
        headers = self._headers
        if body is not None:
            content = to_json(body, fallback=array.tolist)  # The `json` module is slower on a prompt's ids.
            headers = headers | {"Content-Type": "application/json"}
        try:
            async with httpx.AsyncClient(transport=transport, timeout=timeout, trust_env=False) as http:
                return await http.request(method, self._url + route, content=content, headers=headers)
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise ServerError(f"did not answer {route.partition('?')[0]} within {seconds:g} s") from None
        except httpx.HTTPError as error:
            raise ServerError(redacted(f"cannot be reached: {first_line(error).rstrip('.')}")) from None


def _parse_routing(encoded: str | None, request: SampleRequest, sampled: Tokens) -> tuple[Routing, ...]:
    """vLLM reports the experts from `routing_start` on. The last sampled token has none, as it was never an input."""
    if not encoded:
        return ()
    expert_TLK = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
    routed = len(request.prompt) + len(sampled) - 1
    if len(expert_TLK) == routed - request.routing_start:
        return (Routing.from_array(request.routing_start, expert_TLK),)
    if len(expert_TLK) == routed:  # Older releases always report the whole prompt.
        return (Routing.from_array(0, expert_TLK),)
    return ()  # It is not certain which tokens these belong to. The trainer then routes them itself.


@cache
def _ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _raise_for_status(reply: httpx.Response) -> httpx.Response:
    if reply.status_code == 401:
        raise MisconfiguredServerError("refused the API key. Set VLLM_API_KEY")
    if not reply.is_success:
        raise ServerError(f"answered {reply.request.url.path} with {reply.status_code}: {_error_message(reply)}")
    return reply


def _error_message(reply: httpx.Response) -> str:
    try:
        text = str(reply.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = reply.text
    return " ".join(redacted(text).split())[:300].rstrip(".")
