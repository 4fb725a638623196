"""The remote tier: Valkey or Redis, alone or as a cluster.

Keys are routed here, and not by the client's cluster class, so that each server has its own
threads and its own health: a dead one costs only its own keys.
"""

from __future__ import annotations

import asyncio
import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow._native.disk import Revoked
from kvflow._native.valkey import Keyspace, Wire
from kvflow.errors import ConfigError, StoreError
from kvflow.log import log
from kvflow.stores.backoff import pauses
from kvflow.stores.store import Keys, Listed, Mask, Numbers, Pages, StoreUsage, built_in_traits
from kvflow.stores.threads import in_own_thread
from kvflow.stores.valkey.format import (
    PINNED_SECONDS,
    TAGS,
    Outcome,
    agree,
    list_pages,
    prefix_of,
    tags_of,
)
from kvflow.stores.valkey.url import Address, parse_remote_url

if TYPE_CHECKING:
    from kvflow.stores.valkey.node import Connection, Lane, Node

_Rows = NDArray[np.intp] | slice
_Job = Callable[[_Rows, Wire], bytes]
"""Gives an Outcome for each row."""

_NO_NODE = -1


class RemoteStore:
    """A `Store` whose server decides what to evict. Ranks mean nothing, and pinned pages expire.

    A server that is silent for `timeout` seconds is left alone until it answers again. Keep that
    below the deadline of the chain, so that the rest of a cluster still answers in time.
    """

    name = "remote"
    traits = attrs.evolve(
        built_in_traits(name), in_place=1, seconds_to_open=20.0, seconds_to_clear=300.0
    )

    def __init__(self, url: str, *, timeout: float = 1.0) -> None:
        self._url = parse_remote_url(url)
        self._timeout = timeout
        self.switch(b"")
        self._nodes: dict[Address, Node] = {}
        self._owners: list[Node] = []
        self._owner_of_tag = np.full(TAGS, _NO_NODE)
        self._is_routed = False
        self._first_tags: list[int] = []
        self._healer: asyncio.Task[None] | None = None
        self._writes: set[asyncio.Future[None]] = set()
        self._clears = 0
        self._errors = 0
        self._logged: dict[Address, str] = {}

    async def open(self, namespace: bytes) -> None:
        """A server that is down is no error: it gives misses until it is up."""
        try:
            await in_own_thread(_load_client)
        except ImportError:
            raise ConfigError(
                "the remote tier needs the valkey client: pip install 'kvflow[valkey]'"
            ) from None
        self.switch(namespace)
        try:
            await self._probe([self._node(self._url.address)], strict=True)
        except (Exception, asyncio.CancelledError):
            await self.aclose()
            raise
        self._heal_if_needed()

    def switch(self, namespace: bytes) -> None:
        self._namespace = namespace
        self._keyspace = Keyspace(prefix_of(namespace))

    async def contains(self, keys: Keys) -> Mask:
        pages = self._keyspace
        return await self._scatter("ask", keys, lambda rows, wire: pages.contains(wire, keys[rows]))

    async def refresh(self, keys: Keys, sizes: Numbers) -> Mask:
        def job(rows: _Rows, wire: Wire) -> bytes:
            return self._keyspace.refresh(wire, keys[rows], sizes[rows], self._url.expiry)

        return await self._scatter("ask", keys, job)

    async def read(self, pages: Pages) -> Mask:
        def job(rows: _Rows, wire: Wire) -> bytes:
            own = pages[rows]
            return self._keyspace.read(wire, own.keys, own.addresses, own.sizes, own.permit)

        return await self._scatter("read", pages.keys, job)

    async def write(self, pages: Pages, ranks: Numbers, *, pinned: bool = False) -> Mask:
        clears, expiry = self._clears, PINNED_SECONDS if pinned else self._url.expiry

        def job(rows: _Rows, wire: Wire) -> bytes:
            own = pages[rows]
            if clears != self._clears:
                return bytes(len(own))
            return self._keyspace.write(
                wire, own.keys, own.addresses, own.sizes, own.permit, expiry
            )

        ended = asyncio.get_running_loop().create_future()
        self._writes.add(ended)
        try:
            return await self._scatter("write", pages.keys, job) & (clears == self._clears)
        finally:
            self._writes.remove(ended)
            ended.set_result(None)

    def touch(self, keys: Keys, ranks: Numbers) -> None:
        pass

    async def discard(self, keys: Keys) -> None:
        await self._remove(keys)

    async def claim(self, key: Keys) -> bool:
        return bool((await self._remove(key))[0])

    async def agree(self, generation: int) -> int | None:
        """Each server of a cluster has a record, so that any one of them can answer."""
        namespace = self._namespace

        def job(tag: int, connection: Connection) -> int | None:
            return agree(connection.call, namespace, tag, generation)

        asked = [
            node.run("ask", functools.partial(job, tag))
            for node, tag in zip(self._owners, self._first_tags, strict=True)
            if not node.down
        ]
        answers = [answer for answer in await _outcomes(asked) if isinstance(answer, int)]
        if len(answers) < len(self._owners):
            self._errors += len(asked) - len(answers)
            if movers := [node for node in self._owners if node.redirected]:
                await self._probe(movers)
            self._heal_if_needed()
        return max(answers, default=None)

    async def clear(self) -> None:
        self._clears += 1
        if self._writes:
            await asyncio.wait(self._writes)
        await self._probe(list(self._nodes.values()))
        nodes = list(self._owners)
        keyspace = self._keyspace
        results = await _outcomes(
            [node.run("write", lambda one: keyspace.clear(one.wire)) for node in nodes]
        )
        self._heal_if_needed()
        failed = [
            str(node) for node, result in zip(nodes, results, strict=True) if result is not True
        ]
        if failed or not nodes:
            raise StoreError(
                f"the remote tier is not cleared: {', '.join(failed) or 'its server'} is down, or "
                "refuses SCAN or UNLINK. Clear again once that is mended"
            )

    async def survey(self, take: Callable[[Listed], None]) -> None:
        """List every namespace's pages. `take` is called on other threads."""

        def job(connection: Connection) -> bool:
            connection.call("CLIENT", "NO-TOUCH", "ON")  # Where it can, so as not to sway eviction.
            return list_pages(connection.call, connection.call_all, take)

        results = await _outcomes([node.run("ask", job) for node in self._owners])
        if not results or any(result is not True for result in results):
            raise StoreError(
                "the remote tier cannot be listed: a server is down, or refuses SCAN or GETRANGE"
            )

    def usage(self) -> StoreUsage:
        return StoreUsage(errors=self._errors)

    async def aclose(self) -> None:
        nodes, self._nodes = self._nodes, {}
        self._route([], np.full(TAGS, _NO_NODE))
        for node in nodes.values():
            node.close()
        if self._healer is not None:
            self._healer.cancel()
            await asyncio.wait([self._healer])

    async def _remove(self, keys: Keys) -> Mask:
        pages = self._keyspace
        return await self._scatter("ask", keys, lambda rows, wire: pages.discard(wire, keys[rows]))

    async def _scatter(self, lane: Lane, keys: Keys, job: _Job) -> Mask:
        """Run `job` on each key's server, and once more for keys that turn out to have moved."""
        outcomes = np.zeros(len(keys), np.uint8)
        if not await self._run_on_owners(lane, keys, slice(None), job, outcomes):
            if movers := [node for node in self._owners if node.redirected]:
                await self._probe(movers)
                failed = np.flatnonzero(outcomes == Outcome.FAILED.value)
                await self._run_on_owners(lane, keys, failed, job, outcomes)
            self._errors += int((outcomes == Outcome.FAILED.value).sum())
        self._heal_if_needed()
        done: Mask = outcomes == Outcome.DONE.value
        return done

    async def _run_on_owners(
        self, lane: Lane, keys: Keys, rows: _Rows, job: _Job, outcomes: NDArray[np.uint8]
    ) -> bool:
        """Returns whether no row failed."""
        shares = {node: share for node, share in self._shares(keys, rows) if not node.down}

        def run(share: _Rows, connection: Connection) -> bytes:
            return job(share, connection.wire)

        running = [node.run(lane, functools.partial(run, share)) for node, share in shares.items()]
        flawless = True
        for (node, share), result in zip(shares.items(), await _outcomes(running), strict=True):
            if isinstance(result, bytes):
                outcomes[share] = np.frombuffer(result, np.uint8)
                flawless &= Outcome.FAILED not in result
                if node.last_refusal and not node.redirected:
                    self._report(node, "remote server refused a command", node.last_refusal)
                node.last_refusal = ""
            elif not isinstance(result, Revoked):
                outcomes[share], flawless = Outcome.FAILED, False
                self._report(node, "remote server is down", str(result))
        return flawless

    def _shares(self, keys: Keys, rows: _Rows) -> list[tuple[Node, _Rows]]:
        if len(self._owners) == 1 and self._is_routed:
            return [(self._owners[0], rows)]
        numbers, owners = np.arange(len(keys))[rows], self._owner_of_tag[tags_of(keys[rows])]
        return [
            (self._owners[owner], numbers[owners == owner])
            for owner in np.unique(owners[owners != _NO_NODE]).tolist()
        ]

    def _heal_if_needed(self) -> None:
        if self._needs_healing() and (self._healer is None or self._healer.done()):
            self._healer = asyncio.create_task(self._heal())

    def _needs_healing(self) -> bool:
        return bool(self._nodes) and (
            not self._is_routed or any(node.down for node in self._owners)
        )

    async def _heal(self) -> None:
        """Callers never wait for a server that is down: this finds out when it is back."""
        for pause in pauses():
            await asyncio.sleep(pause)
            await self._probe(list(self._nodes.values()))
            if not self._needs_healing():
                return

    async def _probe(self, nodes: list[Node], *, strict: bool = False) -> None:
        """Ask servers whether they are up, and which of them holds which keys."""
        replies = await asyncio.gather(*(node.probe() for node in nodes), return_exceptions=True)
        views = []
        for node, reply in zip(nodes, replies, strict=True):
            if not isinstance(reply, BaseException):
                node.redirected = False
                if self._logged.get(node.address) == "remote server is down":
                    self._report(node, "remote server is back", "it answers")
                views.append((node, reply))
            elif strict and (remedy := getattr(reply, "remedy", None)):
                cause = str(reply).rstrip(".")
                raise StoreError(f"the remote tier at {node} cannot be opened: {cause}. {remedy}")
            else:
                self._report(node, "remote server is down", str(reply))
        if views and self._nodes:
            # A server that has only just started may know of no slots yet.
            self._adopt(*max(views, key=lambda view: len(view[1] or ())))

    def _adopt(self, informant: Node, slot_ranges: list[Any] | None) -> None:
        from kvflow.stores.valkey.node import slots_of_tags

        if slot_ranges is None:
            self._route([self._node(informant.address)], np.zeros(TAGS, np.intp))
            return
        slots = np.array(slots_of_tags())
        owner_of_tag = np.full(TAGS, _NO_NODE)
        owners: dict[Address, int] = {}
        for first, last, (host, port, *_), *_ in slot_ranges:
            address = (host.decode() if host else informant.address[0], port)
            owner = owners.setdefault(address, len(owners))
            owner_of_tag[(first <= slots) & (slots <= last)] = owner
        self._route([self._node(address) for address in owners], owner_of_tag)
        if owners:
            for address in self._nodes.keys() - owners.keys() - {self._url.address}:
                self._nodes.pop(address).close()
                self._logged.pop(address, None)

    def _route(self, owners: list[Node], owner_of_tag: NDArray[np.intp]) -> None:
        self._owners, self._owner_of_tag = owners, owner_of_tag
        self._is_routed = bool(owner_of_tag.min() != _NO_NODE)
        self._first_tags = [int(np.argmax(owner_of_tag == owner)) for owner in range(len(owners))]

    def _node(self, address: Address) -> Node:
        from kvflow.stores.valkey.node import Node

        if address not in self._nodes:
            self._nodes[address] = Node(address, self._url, self._timeout)
        return self._nodes[address]

    def _report(self, node: Node, event: str, cause: str) -> None:
        if self._logged.get(node.address) != event:
            self._logged[node.address] = event
            log.warning(event, server=str(node), cause=cause)


async def _outcomes(futures: list[asyncio.Future[Any]]) -> list[Any]:
    """Each one's result or exception. One server, the usual case, costs no further future."""
    if len(futures) != 1:
        return await asyncio.gather(*futures, return_exceptions=True)
    try:
        return [await futures[0]]
    except Exception as error:
        return [error]


def _load_client() -> None:
    importlib.import_module("kvflow.stores.valkey.node").slots_of_tags()
