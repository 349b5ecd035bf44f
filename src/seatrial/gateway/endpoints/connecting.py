"""Finds an endpoint's URL and model, and shows with one short request that they answer, before any rollout starts."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from seatrial.base.errors import SetupError, did_you_mean
from seatrial.gateway.chat import ChatRequest
from seatrial.gateway.endpoints.addresses import KEY_VARIABLE, OPENAI_VARIABLE, Address, is_set, read_address
from seatrial.gateway.endpoints.client import Endpoint, Patience, Sampling, call
from seatrial.gateway.endpoints.failures import EndpointFailure

logger = logging.getLogger(__name__)

_GREETING = ChatRequest([{"role": "user", "content": "Say OK."}])
_SHORT = Sampling(temperature=1.0, seed=0, max_tokens=16)
_LISTING_SECONDS = 20
_MODELS_SHOWN = 8
_MADE_UP_MODEL = "seatrial-no-such-model"
_OUR_FIELDS = (
    *("model", "messages", "tools", "stream", "n", "stop", "seed"),
    *("temperature", "max_tokens", "max_completion_tokens"),
)

type Listings = Mapping[str, dict[str, Any]]
"""What `/models` says of each model, by its name."""


@dataclass(frozen=True)
class EndpointChoice:
    """What the user says of an endpoint. Without `model`, the server must have just one."""

    url: str
    model: str | None = None
    key_variable: str | None = None
    extra_body: dict[str, Any] | None = None
    template_variables: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"EndpointChoice(model={self.model!r})"


async def connect(choice: EndpointChoice, patience: Patience | None = None) -> Endpoint:
    """Returns an endpoint that has answered. Raises a `SetupError` that says whether the URL, key or name is wrong."""
    taken = [name for name in choice.extra_body or () if name in _OUR_FIELDS]
    if taken:
        raise SetupError(f"--extra-body: Seatrial sets `{taken[0]}` itself, from the config. Leave it out.")
    address = read_address(choice.url, choice.key_variable)
    patience = patience or Patience()
    try:
        return await _find(address, choice, patience)
    except EndpointFailure as failure:
        # A server on this machine is the user's own. If it asks for a key, it gets the one that clients would send.
        may_take_openai_key = address.is_loopback and not address.authorization and is_set(OPENAI_VARIABLE)
        if not (failure.is_bad_key and may_take_openai_key):
            raise SetupError(explain(failure, address)) from None
    return await connect(replace(choice, key_variable=OPENAI_VARIABLE), patience)


async def find_outage(endpoint: Endpoint) -> str | None:
    """Returns why the endpoint does not answer even a short request, or None if it does."""
    try:
        await _greet(endpoint)
    except EndpointFailure as failure:
        return explain(failure, endpoint.address)
    return None


def explain(failure: EndpointFailure, address: Address) -> str:
    """Says why a server gives no reply at all, and what to do."""
    subject = f"--endpoint: {address.shown}"
    if failure.is_bad_key and address.key_source:  # The server's words are left out, as they may quote part of the key.
        return f"{subject} refuses {address.key_source} (HTTP {failure.status})."
    if failure.is_bad_key:
        return (
            f"{subject} needs a key (HTTP {failure.status}). Put it in {KEY_VARIABLE}, or name its variable with "
            f"--key-variable, as in --key-variable {OPENAI_VARIABLE}."
        )
    if failure.status == 0:
        return f"{subject} does not answer: {failure} Check the URL, and that the server is running."
    if _is_wrong_path(failure):
        return f"{subject} serves no chat completions: {failure} Check the URL, and the model's name."
    return f"{subject} gives no reply: {failure}"


async def _find(address: Address, choice: EndpointChoice, patience: Patience) -> Endpoint:
    """Tries the address with and without `/v1`."""
    failures = []
    for spelling in address.spellings():
        listings = await _list_models(spelling)
        name = _choose_model(choice.model, listings, spelling)
        endpoint = Endpoint(
            spelling,
            name or _MADE_UP_MODEL,
            choice.template_variables or {},
            choice.extra_body or {},
            patience,
            listings.get(name or "", {}),
        )
        try:
            await _greet(endpoint)
        except EndpointFailure as failure:
            blames_model = "model" in failure.words.lower() and failure.status in (400, 404, 422)
            if blames_model and name not in listings:
                raise _wrong_model(name, listings, spelling) from None
            if not _is_wrong_path(failure):
                raise
            failures.append(failure)
            continue
        if name is None or (listings and name not in listings and await _answers_any_name(endpoint)):
            raise _wrong_model(name, listings, spelling)
        logger.info("The endpoint answers, with %s.", spelling.key_source or "no key")
        return endpoint
    raise failures[0]


async def _greet(endpoint: Endpoint) -> None:
    """A server may have to load the model first, so this waits for minutes, but it tries only a few times."""
    await endpoint.complete(_GREETING, _SHORT, replace(endpoint.patience, seconds=300, tries=4, tries_at_rate_limit=6))


async def _answers_any_name(endpoint: Endpoint) -> bool:
    """Many servers know names that they do not list. llama.cpp's answers every name, with whatever it has loaded."""
    return await find_outage(replace(endpoint, model=_MADE_UP_MODEL)) is None


async def _list_models(address: Address) -> Listings:
    """Not every server has the list, so only a server that does not answer is an error."""
    try:
        answer = await call(address, "/models", None, _LISTING_SECONDS)
    except EndpointFailure as failure:
        if failure.status == 0:
            raise
        return {}
    if isinstance(answer, dict):
        answer = answer.get("data")
    if not isinstance(answer, list):
        return {}
    return {entry["id"]: entry for entry in answer if isinstance(entry, dict) and isinstance(entry.get("id"), str)}


def _choose_model(wanted: str | None, listings: Listings, address: Address) -> str | None:
    """Returns the server's name for the model. A model's folder or file may be listed under its last part."""
    if wanted is None and len(listings) > 1:
        raise _wrong_model(None, listings, address)
    if wanted is None:
        return next(iter(listings), None)
    if wanted in listings:
        return wanted
    short = PurePosixPath(wanted).name
    if wanted.startswith("/") and short in listings:
        return short
    files = [name for name in listings if PurePosixPath(name).name == f"{short}.gguf"]
    if len(files) == 1:
        return files[0]
    return wanted


def _is_wrong_path(failure: EndpointFailure) -> bool:
    return failure.status in (404, 405, 501) or 200 <= failure.status < 400


def _wrong_model(name: str | None, listings: Listings, address: Address) -> SetupError:
    sentences = [f"--model: say which model of {address.shown} to use."]
    if name is not None:
        sentences = [f"--model: {address.shown} has no model named {name}.{did_you_mean(name, listings)}"]
    if listings:
        more = ", and more" if len(listings) > _MODELS_SHOWN else ""
        sentences.append(f"It lists {', '.join(list(listings)[:_MODELS_SHOWN])}{more}.")
    return SetupError(" ".join([*sentences, "Give the server's name for the model with --model."]))
