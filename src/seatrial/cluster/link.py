"""One TLS connection between a driver and a worker, over which each side calls the other's functions.

Any number of calls run at once. Cancelling a call cancels it on the other side too. Messages are pickles, as Dask's
are: whoever has the certificates is trusted.
"""

import asyncio
import itertools
import logging
import pickle
import socket
import struct
import traceback
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from seatrial.base.errors import DiskFullError, SeatrialError, SetupError, TransientError, redacted

logger = logging.getLogger(__name__)

type Handlers = Mapping[str, Callable[..., Awaitable[Any]]]

_LENGTH = struct.Struct("!Q")
_KNOWN_ERRORS = (SetupError, TransientError, DiskFullError, SeatrialError)


class LinkLostError(ConnectionError):
    """The connection has ended, so the call's result will never come."""


class RemoteError(RuntimeError):
    """An unexpected exception on the other side. Its traceback is attached as a note."""


class Link:
    """Serves the other side's calls with `handlers`, from its creation until `closed` is set."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handlers: Handlers, silent_seconds: int
    ) -> None:
        """The link closes once the other machine has been unreachable for `silent_seconds`."""
        _detect_silence(writer.get_extra_info("socket"), silent_seconds)
        self.closed = asyncio.Event()
        self._writer = writer
        self._handlers = handlers
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        """Our calls that have no result yet."""
        self._serving: dict[int, asyncio.Task[Any]] = {}
        """The other side's calls that are running here."""
        self._outbox: list[bytes] = []
        self._reading = asyncio.create_task(self._read(reader))

    async def call(self, name: str, *arguments: Any) -> Any:
        """Returns what the other side's handler returns, or raises what it raises, or a `LinkLostError`."""
        if self.closed.is_set():
            raise LinkLostError
        number = next(self._numbers)
        self._send("call", number, (name, arguments))
        result = self._waiting[number] = self._loop.create_future()
        try:
            return await result
        except asyncio.CancelledError:
            self._send("cancel", number, None)
            raise
        finally:
            del self._waiting[number]

    def notify(self, name: str, *arguments: Any) -> None:
        """Makes a call whose result nobody waits for."""
        self._send("call", next(self._numbers), (name, arguments))

    def close(self) -> None:
        """Ends the connection at once. Our calls fail, and the other side's are cancelled."""
        if self.closed.is_set():
            return
        self.closed.set()
        self._writer.transport.abort()
        self._reading.cancel()
        for result in self._waiting.values():
            if not result.done():
                result.set_exception(LinkLostError())
        self._cancel_served_calls()

    async def end_served_calls(self, seconds: float) -> None:
        """Cancels the other side's calls, and gives them `seconds` to clean up."""
        self._cancel_served_calls()
        if self._serving:
            await asyncio.wait(self._serving.values(), timeout=seconds)

    def _cancel_served_calls(self) -> None:
        for number in self._serving:
            self._cancel(number)

    def _cancel(self, number: int) -> None:
        task = self._serving.get(number)
        if task and not task.cancelling():  # A second cancellation would interrupt its cleanup.
            task.cancel()

    def _send(self, kind: str, number: int, content: Any) -> None:
        """The messages of one pass of the event loop leave together, which saves most of the system calls."""
        message = pickle.dumps((kind, number, content), pickle.HIGHEST_PROTOCOL)
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox += (_LENGTH.pack(len(message)), message)

    def _flush(self) -> None:
        data = b"".join(self._outbox)
        self._outbox.clear()
        if not self.closed.is_set():
            self._writer.write(data)

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            while not self.closed.is_set():
                (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                self._receive(*pickle.loads(await reader.readexactly(length)))
        except (OSError, asyncio.IncompleteReadError):
            pass
        except Exception:
            logger.exception("A message between the driver and a worker cannot be read.")
        finally:
            self.close()

    def _receive(self, kind: str, number: int, content: Any) -> None:
        if kind == "call":
            self._serve(number, *content)
        elif kind == "cancel":
            self._cancel(number)
        elif number in self._waiting and not self._waiting[number].done():
            if kind == "result":
                self._waiting[number].set_result(content)
            else:
                self._waiting[number].set_exception(content)

    def _serve(self, number: int, name: str, arguments: tuple[Any, ...]) -> None:
        """A handler runs up to its first wait at once, so no later message overtakes it, not even its cancellation."""
        task = self._serving[number] = asyncio.Task(self._handle(name, arguments), loop=self._loop, eager_start=True)
        if task.done():
            self._reply(number, task)
        else:
            task.add_done_callback(partial(self._reply, number))

    async def _handle(self, name: str, arguments: tuple[Any, ...]) -> Any:
        return await self._handlers[name](*arguments)

    def _reply(self, number: int, task: asyncio.Task[Any]) -> None:
        del self._serving[number]
        try:
            self._send("result", number, task.result())
        except asyncio.CancelledError:
            self._send("error", number, LinkLostError())
        except Exception as error:
            self._send("error", number, _portable(error))


def _portable(error: Exception) -> Exception:
    """Returns an exception with the same message, of a class that is certain to unpickle."""
    if isinstance(error, LinkLostError):
        return LinkLostError()
    for kind in _KNOWN_ERRORS:
        if isinstance(error, kind):
            return kind(*map(str, error.args))
    portable = RemoteError(redacted(str(error)) or type(error).__name__)
    portable.add_note(redacted("".join(traceback.format_exception(error))))
    return portable


def _detect_silence(connection: socket.socket, seconds: int) -> None:
    """The kernels exchange these probes, so a process that is merely busy does not count as unreachable."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Only Linux has it.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, max(1, seconds // 3))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, max(1, seconds // 10))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, seconds * 1000)
