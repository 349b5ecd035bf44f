"""How Seatrial sets Dask up: TLS only, no HTTP server, and no address that Dask must find out by itself."""

import asyncio
import logging
import ssl
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import dask
from dask.utils import parse_timedelta
from distributed import Security

from seatrial.base.errors import SetupError
from seatrial.cluster.certificates import Certificates

_NODE_SETTINGS = {
    "distributed.diagnostics.nvml": False,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.http.routes": [],
    "distributed.scheduler.worker-ttl": "2 minutes",
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}


def configure_node(log_level: int) -> None:
    """Call this first in a scheduler's or a worker's process."""
    dask.config.set(_NODE_SETTINGS)
    logging.getLogger("distributed").setLevel(log_level)


def silent_seconds() -> int:
    """How long a machine may be unreachable before its connections count as lost. This is Dask's own setting."""
    return int(parse_timedelta(dask.config.get("distributed.comm.timeouts.tcp")))


def security(certificates: Certificates) -> Security:
    """Returns the certificates in Dask's form. Dask reads a text with line breaks as PEM, and not as a path."""
    files = {"tls_ca_file": certificates.authority}
    for role in ("client", "scheduler", "worker"):
        files[f"tls_{role}_cert"] = certificates.certificate
        files[f"tls_{role}_key"] = certificates.key
    return Security(require_encryption=True, tls_min_version=ssl.TLSVersion.TLSv1_3, **files)


class WithoutHttp:
    """For Dask's scheduler and worker, which would open an HTTP port that asks for no certificate."""

    http_server: Any

    def start_http_server(self, *_: Any, **__: Any) -> None:
        self.http_server = SimpleNamespace()


async def own_address_towards(scheduler: str, certificates: Certificates, setting: str) -> str:
    """Connects to the scheduler, and returns the IP address that this machine has on that connection.

    Raises an `OSError` if nothing answers, and a `SetupError` that begins with `setting` if a stranger does.
    """
    address = urlsplit(scheduler)
    connecting = asyncio.open_connection(address.hostname, address.port, ssl=certificates.context(is_server=False))
    try:
        _, writer = await asyncio.wait_for(connecting, 10)
    except ssl.SSLCertVerificationError:
        raise SetupError(
            f"{setting}: the scheduler at {scheduler} has other certificates. Copy the scheduler's folder to here."
        ) from None
    except ssl.SSLEOFError:  # The scheduler is closing.
        raise
    except ssl.SSLError as error:
        raise SetupError(
            f"{setting}: the server at {scheduler} does not speak TLS 1.3 ({error.reason}). "
            "Start the scheduler with `seatrial scheduler`."
        ) from None
    host: str = writer.get_extra_info("sockname")[0]
    writer.close()
    return host
