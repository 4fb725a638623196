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

from kvflow.errors import ConfigError, StoreError
from kvflow.log import log
from kvflow.stores.backoff import pauses
from kvflow.stores.store import Keys, Mask, Numbers, Pages, StoreUsage, built_in_traits
from kvflow.stores.threads import in_own_thread
from kvflow.stores.valkey.format import TAGS, Keyspace, Outcome, Pipeline, tags_of
from kvflow.stores.valkey.url import Address, parse_remote_url

if TYPE_CHECKING:
    from kvflow.stores.valkey.node import Lane, Node

_Rows = NDArray[np.intp]
_Job = Callable[[_Rows, Pipeline], list[Outcome]]

_NO_NODE = -1


class RemoteStore:
    """A `Store` whose server decides what to evict. Ranks mean nothing, and pinned pages expire.

    A server that is silent for `timeout` seconds is left alone until it answers again. Keep that
    below the deadline of the chain, so that the rest of a cluster still answers in time.
    """

    name = "remote"
    traits = attrs.evolve(built_in_traits(name), seconds_to_open=20.0, seconds_to_clear=300.0)

    def __init__(self, url: str, *, timeout: float = 1.0) -> None:
        self._url = parse_remote_url(url)
        self._timeout = timeout
        self._keyspace = Keyspace(b"")
        self._nodes: dict[Address, Node] = {}
        self._owners: list[Node] = []
        self._owner_of_tag = np.full(TAGS, _NO_NODE)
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
            await self._survey([self._node(self._url.address)], strict=True)
        except (Exception, asyncio.CancelledError):
            await self.aclose()
            raise
        self._heal_if_needed()

    def switch(self, namespace: bytes) -> None:
        self._keyspace = Keyspace(namespace)

    async def contains(self, keys: Keys) -> Mask:
        return await self._scatter(
            "ask", keys, lambda rows, pipeline: self._keyspace.contains(pipeline, keys[rows])
        )

    async def read(self, pages: Pages) -> Mask:
        return await self._scatter(
            "read", pages.keys, lambda rows, pipeline: self._keyspace.read(pipeline, pages[rows])
        )

    async def write(self, pages: Pages, ranks: Numbers, *, pinned: bool = False) -> Mask:
        clears = self._clears

        def job(rows: _Rows, pipeline: Pipeline) -> list[Outcome]:
            if clears != self._clears:
                return [Outcome.ABSENT] * len(rows)
            return self._keyspace.write(pipeline, pages[rows], pinned=pinned)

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
        await self._scatter(
            "ask", keys, lambda rows, pipeline: self._keyspace.discard(pipeline, keys[rows])
        )

    async def claim(self, key: Keys) -> bool:
        claimed = await self._scatter("ask", key, lambda _, line: self._keyspace.claim(line, key))
        return bool(claimed[0])

    async def agree(self, generation: int) -> int | None:
        """Each server of a cluster has a record, so that any one of them can answer."""
        asked = [
            node.run("ask", functools.partial(self._keyspace.agree, tag=tag, generation=generation))
            for node, tag in zip(self._owners, self._first_tags, strict=True)
            if not node.down
        ]
        answers = await asyncio.gather(*asked, return_exceptions=True)
        self._errors += sum(not isinstance(answer, int) for answer in answers)
        if movers := [node for node in self._owners if node.redirected]:
            await self._survey(movers)
        self._heal_if_needed()
        return max((answer for answer in answers if isinstance(answer, int)), default=None)

    async def clear(self) -> None:
        self._clears += 1
        if self._writes:
            await asyncio.wait(self._writes)
        await self._survey(list(self._nodes.values()))
        nodes = list(self._owners)
        results = await asyncio.gather(
            *(node.run("write", self._keyspace.clear) for node in nodes), return_exceptions=True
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

    async def _scatter(self, lane: Lane, keys: Keys, job: _Job) -> Mask:
        """Run `job` on each key's server, and once more for keys that turn out to have moved."""
        outcomes = np.full(len(keys), Outcome.ABSENT, np.uint8)
        await self._run_on_owners(lane, keys, np.arange(len(keys)), job, outcomes)
        failed = np.flatnonzero(outcomes == Outcome.FAILED)
        if len(failed) and (movers := [node for node in self._owners if node.redirected]):
            await self._survey(movers)
            await self._run_on_owners(lane, keys, failed, job, outcomes)
        self._errors += int((outcomes == Outcome.FAILED).sum())
        self._heal_if_needed()
        done: Mask = outcomes == Outcome.DONE
        return done

    async def _run_on_owners(
        self, lane: Lane, keys: Keys, rows: _Rows, job: _Job, outcomes: NDArray[np.uint8]
    ) -> None:
        owners = self._owner_of_tag[tags_of(keys)[rows]]
        shares = {
            self._owners[owner]: rows[owners == owner]
            for owner in set(owners.tolist()) - {_NO_NODE}
            if not self._owners[owner].down
        }
        results = await asyncio.gather(
            *(node.run(lane, functools.partial(job, share)) for node, share in shares.items()),
            return_exceptions=True,
        )
        for (node, share), result in zip(shares.items(), results, strict=True):
            if isinstance(result, BaseException):
                outcomes[share] = Outcome.FAILED
                self._report(node, "remote server is down", str(result))
            else:
                outcomes[share] = result
                if node.last_refusal and not node.redirected:
                    self._report(node, "remote server refused a command", node.last_refusal)
                node.last_refusal = ""

    def _heal_if_needed(self) -> None:
        if self._needs_healing() and (self._healer is None or self._healer.done()):
            self._healer = asyncio.create_task(self._heal())

    def _needs_healing(self) -> bool:
        unrouted = self._owner_of_tag.min() == _NO_NODE
        return bool(self._nodes) and (unrouted or any(node.down for node in self._owners))

    async def _heal(self) -> None:
        """Callers never wait for a server that is down: this finds out when it is back."""
        for pause in pauses():
            await asyncio.sleep(pause)
            await self._survey(list(self._nodes.values()))
            if not self._needs_healing():
                return

    async def _survey(self, nodes: list[Node], *, strict: bool = False) -> None:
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


def _load_client() -> None:
    importlib.import_module("kvflow.stores.valkey.node").slots_of_tags()
