"""One Valkey or Redis server, reached through the blocking client on threads of its own."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import io
import itertools
import ssl
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

import valkey
from valkey import exceptions
from valkey.crc import key_slot

from kvflow.stores.threads import Workers
from kvflow.stores.valkey.format import TAGS, Command, Pipeline, Value, tag_text
from kvflow.stores.valkey.url import Address, RemoteUrl

T = TypeVar("T")
Lane = Literal["ask", "read", "write"]

_THREADS: dict[Lane, int] = {"ask": 3, "read": 4, "write": 2}
# A round trip's bounds: on the replies that the server must buffer, and on a stretch with the GIL.
_COMMANDS_PER_TRIP = 128
_LONGEST_LINE = 1 << 16


class NodeDownError(Exception):
    """The server gave no answer. `remedy` is set where waiting will not help."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.remedy = remedy


@functools.cache
def slots_of_tags() -> list[int]:
    return [key_slot(tag_text(tag)) for tag in range(TAGS)]


def _trips(items: Iterable[T]) -> Iterator[list[T]]:
    waiting = iter(items)
    while trip := list(itertools.islice(waiting, _COMMANDS_PER_TRIP)):
        yield trip


class _Pipeline:
    def __init__(self, connection: Any, on_refusal: Callable[[str], None]) -> None:
        self._connection = connection
        self._on_refusal = on_refusal

    def send(self, commands: Iterable[Command]) -> Iterator[Any]:
        for trip in _trips(commands):
            self._connection.send_packed_command(self._connection.pack_commands(trip))
            for _ in trip:
                try:
                    reply = self._connection.read_response()
                except exceptions.ResponseError as error:
                    self._on_refusal(str(error))
                    reply = error
                yield reply

    def fetch(self, targets: Iterable[tuple[str, memoryview]]) -> Iterator[Value]:
        # The client's parser copies a value several times with the GIL held, which stalls the loop.
        for trip in _trips(targets):
            commands = [("GET", name) for name, _ in trip]
            self._connection.send_packed_command(self._connection.pack_commands(commands))
            with self._connection._sock.makefile("rb") as stream:
                values = [self._receive(stream, memory) for _, memory in trip]
            yield from values

    def _receive(self, stream: io.BufferedReader, memory: memoryview) -> Value:
        line = stream.readline(_LONGEST_LINE)
        if line.startswith(b"-WRONGTYPE"):
            return Value.MISSHAPEN
        if line.startswith(b"-"):
            self._on_refusal(line[1:].decode(errors="replace").strip())
            return Value.REFUSED
        if not (line.startswith(b"$") and line.endswith(b"\r\n")):
            raise ConnectionError("the server's reply is cut short, or is no reply to GET")
        if (length := int(line[1:])) < 0:
            return Value.ABSENT
        for start in range(0, length, len(memory)):
            stream.readinto(memory[: length - start])
        if stream.read(2) != b"\r\n":
            raise ConnectionError("the server's reply is cut short")
        return Value.RECEIVED if length == len(memory) else Value.MISSHAPEN


class Node:
    """Lookups, reads and writes have their own lanes, so that none queues behind another."""

    def __init__(self, address: Address, url: RemoteUrl, timeout: float) -> None:
        self.address = address
        self.down = False
        """Set by a failure, after which calls fail at once until `probe` succeeds."""
        self.redirected = False
        """Set when the server says that a key belongs elsewhere."""
        self.last_refusal = ""
        self._url = url
        self._timeout = timeout
        self._closed = False
        self._idle: deque[Any] = deque()
        self._lanes = {
            lane: Workers(f"kvflow-remote-{lane}", threads) for lane, threads in _THREADS.items()
        }

    def __str__(self) -> str:
        return "{}:{}".format(*self.address)

    def run(self, lane: Lane, job: Callable[[Pipeline], T]) -> asyncio.Future[T]:
        """`job` must be safe to repeat. Its future fails only with NodeDownError."""
        return self._submit(lane, job, probing=False)

    async def probe(self) -> list[Any] | None:
        """The reply to CLUSTER SLOTS, or None from a server that is in no cluster."""

        def ask(pipeline: Pipeline) -> Any:
            (reply,) = pipeline.send([("CLUSTER", "SLOTS")])
            return reply

        refusal = self.last_refusal
        reply = await self._submit("ask", ask, probing=True)
        self.down, self.last_refusal = False, refusal
        return reply if isinstance(reply, list) else None

    def close(self) -> None:
        self._closed = True
        for threads in self._lanes.values():
            threads.close()
        self._disconnect_idle()

    def _submit(self, lane: Lane, job: Callable[[Pipeline], T], probing: bool) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        if self._closed:
            refused: asyncio.Future[T] = loop.create_future()
            refused.set_exception(NodeDownError("it is no longer in use"))
            return refused
        return self._lanes[lane].run(self._work, job, probing)

    def _work(self, job: Callable[[Pipeline], T], probing: bool) -> T:
        if self._closed or (self.down and not probing):
            raise NodeDownError("it failed a moment ago")
        try:
            # An idle connection may have outlived its server, which says nothing about a new one.
            if (connection := self._take_idle()) is not None:
                with contextlib.suppress(exceptions.ConnectionError, ConnectionError, ssl.SSLError):
                    return self._use(connection, job)
            return self._use(self._new_connection(), job)
        except Exception as error:  # whatever answers on the port, it can cost only a miss
            self.down = True
            self._disconnect_idle()
            raise NodeDownError(self._url.hide_password(str(error)), _remedy(error)) from None

    def _use(self, connection: Any, job: Callable[[Pipeline], T]) -> T:
        try:
            result = job(_Pipeline(connection, self._note_refusal))
        except BaseException:
            connection.disconnect()
            raise
        self._idle.append(connection)
        if self._closed:
            self._disconnect_idle()
        return result

    def _note_refusal(self, message: str) -> None:
        self.last_refusal = self._url.hide_password(message)
        if message.startswith(("MOVED", "CLUSTERDOWN")):
            self.redirected = True

    def _new_connection(self) -> Any:
        kind: Any = valkey.SSLConnection if self._url.tls else valkey.Connection
        return kind(
            host=self.address[0],
            port=self.address[1],
            socket_timeout=self._timeout,
            socket_keepalive=True,
            lib_name=None,
            lib_version=None,
            **self._url.options,
        )

    def _take_idle(self) -> Any:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _disconnect_idle(self) -> None:
        while (connection := self._take_idle()) is not None:
            connection.disconnect()


def _remedy(error: Exception) -> str | None:
    if isinstance(error, exceptions.AuthenticationError):
        return "Check the user name and password in the remote URL"
    if isinstance(error, exceptions.ResponseError):
        return "Check the credentials and the database number in the remote URL"
    cause = error.__context__
    if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
        return "Check the certificates: ssl_ca_certs in the remote URL names the authority to trust"
    return None
