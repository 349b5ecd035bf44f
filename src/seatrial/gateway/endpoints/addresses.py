"""An endpoint's URL and its key: which parts are secret, and which key may go to which server."""

import base64
import ipaddress
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import SplitResult, unquote, unquote_plus, urlsplit

from seatrial.base.errors import SetupError, remember_secret

KEY_VARIABLE = "SEATRIAL_ENDPOINT_KEY"
OPENAI_VARIABLE = "OPENAI_API_KEY"

_HIDDEN = "***"
_NO_SUCH_VARIABLE = "--key-variable: no such variable is set. Give the variable's name, and not the key."
_OPENAI_URL = "https://api.openai.com"
_PUBLIC_PARAMETERS = ("api-version",)
_TOKEN_IN_PATH = re.compile(r"(?=.*\d)[^/]{24,}")
"""A part of a path that is this long may be a token."""
_ROUTE = re.compile(r"/(chat/completions|completions|responses|models)$")

_whole_url: ContextVar[str | None] = ContextVar("whole_url", default=None)


@dataclass(frozen=True)
class Address:
    """Where an endpoint is, and how to log in to it. Its `repr` shows no secret."""

    base: str = field(repr=False)
    """The URL to which `/chat/completions` is added. It has no login and no query."""
    query: str = field(repr=False)
    authorization: str | None = field(repr=False)
    """The value of the `Authorization` header."""
    key_source: str | None
    """Where that came from, for messages."""
    secrets: tuple[str, ...] = field(repr=False)

    def url(self, route: str = "") -> str:
        if self.query:
            return f"{self.base}{route}?{self.query}"
        return self.base + route

    @property
    def shown(self) -> str:
        return without_secrets(self.url())

    @property
    def is_loopback(self) -> bool:
        return _is_loopback(urlsplit(self.base).hostname)

    def with_key_from(self, variable: str) -> Self:
        key = os.environ.get(variable, "").strip()
        if not key:
            raise SetupError(_NO_SUCH_VARIABLE)
        return self.with_key(key, f"the key in {variable}")

    def with_key(self, key: str, source: str) -> Self:
        if not re.fullmatch(r"[ -~]+", key):
            raise SetupError(f"--endpoint: {source} has a line break, or a character that HTTP cannot carry.")
        remember_secret(key)
        return replace(self, authorization=f"Bearer {key}", key_source=source, secrets=(*self.secrets, key))

    def spellings(self) -> list[Self]:
        """This address with and without `/v1`, the likelier one first."""
        if self.base.endswith("/v1"):
            return [self, replace(self, base=self.base.removesuffix("/v1"))]
        return [replace(self, base=f"{self.base}/v1"), self]


def read_address(url: str, key_variable: str | None = None) -> Address:
    """Takes the key from the first of: `key_variable`, the URL's login, SEATRIAL_ENDPOINT_KEY and OPENAI_API_KEY.

    OPENAI_API_KEY is often set for other programs. So it goes only to OpenAI, or to the server in OPENAI_BASE_URL.
    """
    parts = _split(url)
    secrets = _secrets_in(parts)
    for secret in secrets:
        remember_secret(secret)
    base = _origin(parts) + _ROUTE.sub("", parts.path.rstrip("/"))
    address = Address(base, parts.query, None, None, secrets)
    user = unquote(parts.username or "")
    password = unquote(parts.password or "")
    if key_variable:
        return address.with_key_from(key_variable)
    if user and password:
        login = base64.b64encode(f"{user}:{password}".encode()).decode()
        remember_secret(login)
        return Address(base, parts.query, f"Basic {login}", "the login in the URL", (*secrets, login))
    if user or password:
        return address.with_key(user or password, "the key in the URL")
    if is_set(KEY_VARIABLE):
        return address.with_key_from(KEY_VARIABLE)
    trusted = (_OPENAI_URL, os.environ.get("OPENAI_BASE_URL", ""))
    if is_set(OPENAI_VARIABLE) and any(f"{each}/".startswith(f"{_origin(parts)}/") for each in trusted):
        return address.with_key_from(OPENAI_VARIABLE)
    return address


def is_set(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())


def without_secrets(url: str) -> str:
    """Returns the URL without its login, and with `***` for its query's values and for any token in its path."""
    parts = _split(url)
    segments = [_TOKEN_IN_PATH.sub(_HIDDEN, segment) for segment in parts.path.split("/")]
    shown = _origin(parts) + "/".join(segments)
    if not parts.query:
        return shown
    hidden = [pair.removesuffix(secret) + _HIDDEN if secret else pair for pair, secret in _query_secrets(parts)]
    return f"{shown}?{'&'.join(hidden)}"


@contextmanager
def withholding_secrets(url: str | None, key_variable: str | None = None) -> Iterator[str | None]:
    """Yields the URL without its secrets, for Prefect to store as a parameter. Within, `whole_url` restores them.

    Prefect stores `key_variable` too. So it is refused here if it looks like the key itself.
    """
    if key_variable is not None and not is_set(key_variable) and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", key_variable):
        raise SetupError(_NO_SUCH_VARIABLE)
    if url is None:
        yield None
        return
    token = _whole_url.set(url)
    try:
        yield without_secrets(url)
    finally:
        _whole_url.reset(token)


def whole_url(shown: str) -> str:
    withheld = _whole_url.get()
    if withheld and without_secrets(withheld) == shown:
        return withheld
    return shown


def _split(url: str) -> SplitResult:
    """The error does not quote the URL, because nobody can tell which part of a malformed one is secret."""
    url = url.strip()
    if re.match(r"(localhost|127\.0\.0\.1|\[::1\]):\d", url):
        url = f"http://{url}"
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        has_host = False
    if not has_host or parts.scheme not in ("http", "https") or re.search(r"[\s\x00-\x1f#]", url) or "@" in parts.path:
        raise SetupError(f"--endpoint: give a URL like http://HOST:PORT/v1, and put its key in {KEY_VARIABLE}.")
    return parts


def _origin(parts: SplitResult) -> str:
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}"


def _query_secrets(parts: SplitResult) -> Iterator[tuple[str, str]]:
    """Yields each `name=value` of the query, with the end of it that is secret."""
    for pair in parts.query.split("&"):
        if pair.partition("=")[0] in _PUBLIC_PARAMETERS:
            yield pair, ""
        else:
            yield pair, pair.split("=", 1)[-1]


def _secrets_in(parts: SplitResult) -> tuple[str, ...]:
    written = [
        parts.password or parts.username or "",
        *(secret for _, secret in _query_secrets(parts)),
        *filter(_TOKEN_IN_PATH.fullmatch, parts.path.split("/")),
    ]
    return tuple({form for secret in written if secret for form in (secret, unquote(secret), unquote_plus(secret))})


def _is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
