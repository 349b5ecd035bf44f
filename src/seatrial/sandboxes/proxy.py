"""The network of a local sandbox, where the config grants one: an HTTP proxy that never leads back to this machine."""

import asyncio
import ipaddress
import socket
from functools import cache
from urllib.parse import urlsplit

import psutil

from seatrial.sandboxes.forward import Forward, Streams

_PORT = 43128
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
_METADATA = {"100.100.100.200", "168.63.129.16", "fd00:ec2::254"}  # Clouds' own addresses that are not link-local.
_CONNECT_SECONDS = 30

PROXY_ENV = {
    **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{_PORT}"),
    **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1,localhost"),
    **dict.fromkeys(("SSL_CERT_FILE", "PIP_CERT", "NODE_EXTRA_CA_CERTS"), CERTIFICATES),
}


def is_elsewhere(address: str) -> bool:
    """Whether an address is neither this machine's nor a cloud's metadata service."""
    parsed = ipaddress.ip_address(address.partition("%")[0])
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    special = parsed.is_loopback or parsed.is_link_local or parsed.is_unspecified or parsed.is_multicast
    return not special and str(parsed) not in _METADATA | _own_addresses()


@cache
def _own_addresses() -> frozenset[str]:
    return frozenset(each.address for found in psutil.net_if_addrs().values() for each in found)


class Proxy(Forward):
    def __init__(self) -> None:
        super().__init__(_PORT, self._onward)
        self.is_open = False

    def allow(self, is_open: bool) -> None:
        self.is_open = is_open
        if not is_open:
            self.cut()

    async def _onward(self, near: Streams) -> Streams | None:
        reader, writer = near
        try:
            request, *headers = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
            method, target, version = request.split(" ")
            url = urlsplit(f"//{target}" if method == "CONNECT" else target)
            far = await asyncio.wait_for(self._reach(url.hostname or "", url.port or 80), _CONNECT_SECONDS)
        except (OSError, ValueError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            writer.write(b"HTTP/1.1 403 Network is unreachable from this sandbox\r\nContent-Length: 0\r\n\r\n")
            return None
        if method == "CONNECT":
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:  # One request to a connection, since the next might be meant for another host.
            kept = [line for line in headers if not line.lower().startswith(("proxy-", "connection:"))]
            path = (url.path or "/") + (f"?{url.query}" if url.query else "")
            far[1].write(
                "\r\n".join([f"{method} {path} {version}", *kept, "Connection: close", "", ""]).encode("latin-1")
            )
        return far

    async def _reach(self, host: str, port: int) -> Streams:
        """Connects to the very address that was checked, so that a second look-up cannot give another."""
        found = (
            await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM) if self.is_open else []
        )
        failure: OSError = PermissionError()
        for address in filter(is_elsewhere, (str(each[4][0]) for each in found)):
            try:
                return await asyncio.open_connection(address, port)
            except OSError as error:
                failure = error
        raise failure
