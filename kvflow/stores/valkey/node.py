"""One Valkey or Redis server, reached through the blocking client on threads of its own."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import ssl
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import valkey
from valkey import exceptions
from valkey.crc import key_slot

from kvflow._native.disk import Revoked
from kvflow._native.valkey import Wire
from kvflow.stores.threads import Workers
from kvflow.stores.valkey.format import TAGS, tag_text
from kvflow.stores.valkey.url import Address, RemoteUrl, address_text

T = TypeVar("T")
Lane = Literal["ask", "read", "write"]

_THREADS: dict[Lane, int] = {"ask": 3, "read": 4, "write": 2}
_SECONDS_BETWEEN_RECONNECTS = 1.0


class NodeDownError(Exception):
    """The server gave no answer. `remedy` is set where waiting will not help."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.remedy = remedy


@functools.cache
def slots_of_tags() -> list[int]:
    return [key_slot(tag_text(tag)) for tag in range(TAGS)]


class Connection:
    """The client sets it up, and sends single commands. Pages go through `wire`."""

    def __init__(self, client: Any, timeout: float, era: int) -> None:
        client.connect()
        self.era = era
        self.close: Callable[[], None] = client.disconnect
        self._client = client
        self._refusal = ""
        socket = client._sock
        is_tls = isinstance(socket, ssl.SSLSocket)
        self.wire = Wire.tls(socket) if is_tls else Wire.plain(socket.fileno(), timeout)

    def call(self, *command: object) -> Any:
        """The reply: an exception where the server refused."""
        self._client.send_command(*command)
        return self._reply(command)

    def call_all(self, commands: list[tuple[object, ...]]) -> list[Any]:
        self._client.send_packed_command(self._client.pack_commands(commands))
        return list(map(self._reply, commands))

    def _reply(self, command: tuple[object, ...]) -> Any:
        try:
            return self._client.read_response()
        except exceptions.ResponseError as error:
            if command[0] not in ("CLUSTER", "EVAL"):
                is_replica = isinstance(error, exceptions.ReadOnlyError)  # It drops the first word.
                self._refusal = f"READONLY {error}" if is_replica else str(error)
            return error

    def take_refusal(self) -> str:
        refusal, self._refusal = self._refusal, ""
        return self.wire.take_refusal().decode(errors="replace") or refusal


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
        self._idle: deque[Connection] = deque()
        self._era = 0
        self._reconnected = -math.inf
        self._lanes = {
            lane: Workers(f"kvflow-remote-{lane}", threads) for lane, threads in _THREADS.items()
        }

    def __str__(self) -> str:
        return address_text(self.address)

    def run(self, lane: Lane, job: Callable[[Connection], T]) -> asyncio.Future[T]:
        """`job` must be safe to repeat. Its future fails only with NodeDownError or Revoked."""
        return self._submit(lane, job, probing=False)

    async def probe(self) -> list[Any] | None:
        """The reply to CLUSTER SLOTS, or None from a server that is in no cluster."""
        reply = await self._submit("ask", lambda one: one.call("CLUSTER", "SLOTS"), probing=True)
        self.down = False
        return reply if isinstance(reply, list) else None

    def close(self) -> None:
        self._closed = True
        for threads in self._lanes.values():
            threads.close()
        self._disconnect_idle()

    def _submit(
        self, lane: Lane, job: Callable[[Connection], T], probing: bool
    ) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        if self._closed:
            refused: asyncio.Future[T] = loop.create_future()
            refused.set_exception(NodeDownError("it is no longer in use"))
            return refused
        return self._lanes[lane].run(self._work, job, probing)

    def _work(self, job: Callable[[Connection], T], probing: bool) -> T:
        if self._closed or (self.down and not probing):
            raise NodeDownError("it failed a moment ago")
        try:
            era = self._era
            result = self._attempt(job)
            return result if era == self._era else self._attempt(job)
        except Revoked:
            raise
        except Exception as error:  # whatever answers on the port, it can cost only a miss
            self.down = True
            self._disconnect_idle()
            raise NodeDownError(self._url.hide_password(str(error)), _remedy(error)) from None

    def _attempt(self, job: Callable[[Connection], T]) -> T:
        # An idle connection may have outlived its server, which says nothing about a new one.
        if (connection := self._take_idle()) is not None:
            with contextlib.suppress(exceptions.ConnectionError, ConnectionError, ssl.SSLError):
                return self._use(connection, job)
        era = self._era
        return self._use(Connection(self._new_client(), self._timeout, era), job)

    def _use(self, connection: Connection, job: Callable[[Connection], T]) -> T:
        try:
            result = job(connection)
        except BaseException:
            connection.close()
            raise
        if refusal := connection.take_refusal():
            self._note_refusal(refusal)
        if connection.era == self._era:
            self._idle.append(connection)
        else:
            connection.close()
        if self._closed:
            self._disconnect_idle()
        return result

    def _note_refusal(self, message: str) -> None:
        self.last_refusal = self._url.hide_password(message)
        if message.startswith(("MOVED", "CLUSTERDOWN")):
            self.redirected = True
        is_demoted = message.startswith(("READONLY", "MASTERDOWN"))
        if is_demoted and time.monotonic() > self._reconnected + _SECONDS_BETWEEN_RECONNECTS:
            # After a failover the address leads to the new primary, but only for new connections.
            self._reconnected = time.monotonic()
            self._era += 1
            self._disconnect_idle()

    def _new_client(self) -> Any:
        options = {"socket_timeout": self._timeout, "lib_name": None, "lib_version": None}
        host, port = self.address
        kind: Any = valkey.UnixDomainSocketConnection
        if port is None:
            return kind(path=host, **options, **self._url.options)
        kind = valkey.SSLConnection if self._url.tls else valkey.Connection
        return kind(host=host, port=port, socket_keepalive=True, **options, **self._url.options)

    def _take_idle(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _disconnect_idle(self) -> None:
        while (connection := self._take_idle()) is not None:
            connection.close()


def _remedy(error: Exception) -> str | None:
    if isinstance(error, exceptions.AuthenticationError):
        return "Check the user name and password in the remote URL"
    if isinstance(error, exceptions.ResponseError):
        return "Check the credentials and the database number in the remote URL"
    cause = error.__context__
    if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
        return "Check the certificates: ssl_ca_certs in the remote URL names the authority to trust"
    return None
