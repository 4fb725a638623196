"""Publishes a manager's KV events over ZeroMQ, in vLLM's wire format."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from kvflow.errors import ConfigError, ManagerClosedError
from kvflow.events import Cleared, Event, EventStream, Gap, Removed, Stored, count_blocks
from kvflow.layout.groups import Group, Layout
from kvflow.log import log
from kvflow.manager import KVCacheManager
from kvflow.model import LatentAttention, whole_number
from kvflow.model.kinds import Chunks

__all__ = ["publish"]

try:
    import msgspec
    import zmq
    import zmq.asyncio
except ImportError as error:
    raise ImportError(
        "publishing KV events needs pyzmq and msgspec; run `pip install 'kvflow[zeromq]'`"
    ) from error

_MEDIA = {"device": "GPU", "host": "CPU"}
_MESSAGE_BLOCKS = 1024  # A message ends with the event that passes this.
_QUEUED_MESSAGES = 10_000  # For each subscriber. ZeroMQ drops those beyond.
_MAX_TOPIC_BYTES = 1024
_SNAPSHOT_SECONDS = 1.0  # Subscriptions cause at most one snapshot in this time.
_LONGEST_REPAIR_SECONDS = 3600.0
_LINGER_MS = 500


@contextlib.asynccontextmanager
async def publish(
    manager: KVCacheManager,
    endpoint: str,
    *,
    topic: str = "",
    rank: int = 0,
    connect: bool = False,
    pod: str | None = None,
) -> AsyncIterator[str]:
    """Publish until the block ends. Binds `endpoint`, or connects to it, and yields its address.

    Each new subscription is answered with `AllBlocksCleared` and then every block held.
    `pod` is this engine's name in llm-d, and makes the topic that llm-d needs.
    """
    if pod is not None:
        model = manager.config.model.name
        if topic or not isinstance(pod, str) or not pod or "@" in pod + model:
            raise ConfigError(
                'llm-d needs a topic "kv@POD@MODEL" with no other "@"; give `pod` as text and no '
                "`topic`, or else the whole topic"
            )
        topic = f"kv@{pod}@{model}"
    publisher = _Publisher(manager, topic, rank)
    try:
        address = publisher.attach(endpoint, connect)
        # Not a task group, which would wrap the caller's errors and end its block with ours.
        serving = asyncio.create_task(publisher.serve(), name="kvflow publisher")
        try:
            yield address
        finally:
            serving.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([serving])
                await publisher.send([Cleared()])  # Nothing will keep an index right from here on.
        if not serving.cancelled():
            serving.result()
    finally:
        publisher.socket.close()
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(publisher.socket.context.term)


def _kind(group: Group, latent: bool) -> str:
    if group.recurrent:
        return "mamba"
    if isinstance(group.kind, Chunks):
        return "chunked_local_attention"
    if group.window:
        return "sliding_window_mla" if latent else "sliding_window"
    return "mla_attention" if latent else "full_attention"


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _extra_keys(event: Stored, adapter: str | None, block: int) -> list[Any]:
    """For each block, as vLLM has it: the adapter, and each media item with its offset."""
    keys: list[list[Any]] = [[adapter] if adapter else [] for _ in event.hashes]
    for digest, start, length in event.media:
        name = digest.hex() if isinstance(digest, bytes) else _utf8(digest).decode()
        for number in range(max(0, start // block), min(len(keys), -(-(start + length) // block))):
            keys[number].append([name, start - number * block])
    return [own or None for own in keys]


class _Publisher:
    def __init__(self, manager: KVCacheManager, topic: str, rank: int) -> None:
        if not isinstance(topic, str) or len(_utf8(topic)) > _MAX_TOPIC_BYTES:
            raise ConfigError(f"topic must be a str of at most {_MAX_TOPIC_BYTES} bytes")
        self._manager, self._topic = manager, _utf8(topic)
        self._rank = whole_number("rank", rank, 0)
        self._groups = {one.name: (n, one) for n, one in enumerate(Layout(manager.config).groups)}
        self._latent = any(isinstance(one, LatentAttention) for one in manager.config.model.layers)
        self._numbers = itertools.count()
        self._subscribed: set[bytes] = set()
        self._dropped = anyio.Event()
        self._repair_after = math.inf
        # To a subscriber an XPUB socket is a PUB; it also tells us of each subscription.
        self.socket = zmq.asyncio.Context().socket(zmq.XPUB)
        self.socket.setsockopt(zmq.XPUB_VERBOSE, 1)
        self.socket.setsockopt(zmq.XPUB_NODROP, 1)  # So that we hear of a full queue.
        self.socket.setsockopt(zmq.IMMEDIATE, 1)  # A peer that we connect to can leave too.
        self.socket.setsockopt(zmq.SNDHWM, _QUEUED_MESSAGES)
        self.socket.setsockopt(zmq.MAXMSGSIZE, 2 * _MAX_TOPIC_BYTES)
        self.socket.setsockopt(zmq.LINGER, _LINGER_MS)

    def attach(self, endpoint: str, connect: bool) -> str:
        example = 'give a free address such as "tcp://127.0.0.1:5557" or "ipc://events.sock"'
        if not isinstance(endpoint, str):
            raise ConfigError(f"endpoint must be a str; {example}")
        try:
            path = Path(endpoint.removeprefix("ipc://"))
            # ZeroMQ deletes whatever is at the path that it binds.
            if endpoint.startswith("ipc://") and path.exists() and not path.is_socket():
                raise ConfigError(f"{str(path)!r} exists and is not a socket; {example}")
            self.socket.setsockopt(zmq.IPV6, endpoint.startswith("tcp://["))
            (self.socket.connect if connect else self.socket.bind)(endpoint)
        except (zmq.ZMQError, OSError, UnicodeError) as error:
            raise ConfigError(f"cannot publish at {endpoint!r}: {error}; {example}") from error
        return self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    async def serve(self) -> None:
        """Hold a stream only while someone subscribes, so that until then events cost nothing."""
        try:
            while True:
                await self._subscriptions_change()
                with self._manager.events() as events:
                    while self._subscribed:
                        async with anyio.create_task_group() as group:
                            group.start_soon(self._forward, events)
                            await anyio.sleep(_SNAPSHOT_SECONDS)
                            group.start_soon(self._until_repair, group.cancel_scope)
                            await self._subscriptions_change()
                            group.cancel_scope.cancel()
        except ManagerClosedError:
            return
        except Exception as error:
            log.error("event publisher failed", error=repr(error))
            raise

    async def _until_repair(self, forwarding: anyio.CancelScope) -> None:
        """A subscriber that has lost messages may never ask, so it is sent snapshots unasked.

        ZeroMQ does not say when it reads again, so they go on, each after twice as long.
        """
        with anyio.move_on_after(self._repair_after):
            await self._dropped.wait()
        if self._dropped.is_set():
            self._dropped, self._repair_after = anyio.Event(), _SNAPSHOT_SECONDS
        again = 2 * self._repair_after
        self._repair_after = again if again < _LONGEST_REPAIR_SECONDS else math.inf
        forwarding.cancel()

    async def _subscriptions_change(self) -> None:
        """Wait until someone has subscribed, or the last has left."""
        had_any, joined = bool(self._subscribed), False
        while True:
            await checkpoint()
            change, *_ = await self.socket.recv_multipart()
            action, prefix = change[:1], change[1:]
            if action == b"\1" and self._topic.startswith(prefix):
                self._subscribed.add(prefix)
                joined = True
            elif action == b"\0":
                self._subscribed.discard(prefix)
            if (joined if self._subscribed else had_any) and not await self.socket.poll(0):
                return

    async def _forward(self, events: EventStream) -> None:
        ready: list[Event] = [Gap()]
        with contextlib.suppress(anyio.EndOfStream):
            while True:
                with contextlib.suppress(anyio.WouldBlock, anyio.EndOfStream):
                    while True:
                        ready.append(events.receive_nowait())
                if any(isinstance(event, Gap) for event in ready):
                    ready = [Cleared(), *events.snapshot()]
                await self._send_in_parts(ready)
                ready = [await events.receive()]
        await self.send([Cleared()])

    async def _send_in_parts(self, events: list[Event]) -> None:
        start = blocks = 0
        for end, event in enumerate(events, 1):
            blocks += count_blocks(event)
            if blocks >= _MESSAGE_BLOCKS or end == len(events):
                await self.send(events[start:end])
                await checkpoint()
                start, blocks = end, 0

    async def send(self, events: list[Event]) -> None:
        batch = msgspec.msgpack.encode([time.time(), list(map(self._fields, events)), self._rank])
        number = next(self._numbers).to_bytes(8, "big")
        try:
            await self.socket.send_multipart([self._topic, number, batch], zmq.DONTWAIT)
        except zmq.Again:  # The others must not go without it.
            self._dropped.set()
            self.socket.setsockopt(zmq.XPUB_NODROP, 0)
            await self.socket.send_multipart([self._topic, number, batch], zmq.DONTWAIT)
            self.socket.setsockopt(zmq.XPUB_NODROP, 1)

    def _fields(self, event: Event) -> dict[str, Any]:
        if not isinstance(event, Stored | Removed):
            return {"type": "AllBlocksCleared"}
        number, group = self._groups[event.group]
        place = {"block_hashes": event.hashes, "medium": _MEDIA[event.tier], "group_idx": number}
        if isinstance(event, Removed):
            return {"type": "BlockRemoved", **place}
        block = self._manager.config.tokens_per_block
        adapter = event.adapter and _utf8(event.adapter).decode()
        return {
            "type": "BlockStored",
            **place,
            "parent_block_hash": event.parent_hash,
            "token_ids": list(event.tokens),
            "block_size": block,
            "lora_id": None,
            "lora_name": adapter,
            "extra_keys": _extra_keys(event, adapter, block) if adapter or event.media else None,
            "kv_cache_spec_kind": _kind(group, self._latent),
            "kv_cache_spec_sliding_window": group.window,
        }
