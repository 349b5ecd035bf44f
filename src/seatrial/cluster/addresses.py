"""How a scheduler's address is written."""

from contextlib import suppress
from urllib.parse import urlsplit

DEFAULT_PORT = 8786


def scheduler_address(text: str) -> str:
    """Returns the address as `tls://HOST:PORT`. The text may leave out the scheme or the port, but not both."""
    text = text.strip()
    scheme, has_scheme, _ = text.partition("://")
    if has_scheme and scheme != "tls":
        raise ValueError(
            "only tls://HOST:PORT is accepted, because Dask runs whatever it is sent. Start the scheduler with "
            "`seatrial scheduler`"
        )
    with suppress(ValueError):  # The port is no number, or a bracket is missing.
        url = urlsplit(text if has_scheme else f"tls://{text}")
        has_only_a_host = url.hostname and not url.username and not url.path.strip("/") and not url.query
        if has_only_a_host and url.port != 0 and (has_scheme or url.port):
            return f"tls://{bracketed(url.hostname or '')}:{url.port or DEFAULT_PORT}"
    raise ValueError("a scheduler's address is like tls://HOST:8786")


def bracketed(host: str) -> str:
    """Returns the host as it is written in an address."""
    if ":" in host and not host.startswith("["):
        return f"[{host}]"
    return host
