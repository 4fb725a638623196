import array
import asyncio
import contextlib
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import anyio
import msgspec
import pytest
import zmq
import zmq.asyncio

import kvflow
from kvflow.events import Cleared, Gap, Removed, Stored
from kvflow.integrations import zeromq

FULL = kvflow.Attention(1, 8, dtype="float16")
MIXED = [FULL, kvflow.Attention(1, 8, dtype="float16", window=8), kvflow.Recurrent(128)]
BLOCK = 4


def new_manager(layers=(FULL,), **options):
    model = kvflow.ModelSpec("tiny", layers)
    sizes = {"device_size": "256 tokens", "host_size": "512 tokens", "tokens_per_block": BLOCK}
    return kvflow.KVCacheManager(kvflow.Config(model, device="cpu", **sizes | options))


async def serve(manager, prompt, **options):
    async with manager.request(prompt, **options) as cache:
        rest = prompt[cache.reused_tokens :]
        await cache.reserve(len(rest))
        await cache.commit(rest)


async def replay(manager, seed, requests=150):
    """Conversations that grow and fork, and overflow both tiers. Returns their prompts."""
    rng, prompts = random.Random(seed), [[]]
    for _ in range(requests):
        start = rng.choice(prompts[-30:])[: rng.randrange(60)]
        prompts.append(start + [rng.randrange(1000) for _ in range(rng.randrange(1, 30))])
        await serve(manager, prompts[-1])
        await asyncio.sleep(0)
    while manager.stats().pages_in_use:
        await asyncio.sleep(0.001)
    assert manager.stats().tiers["host"].evictions
    return prompts[1:]


def unread(stream):
    events = []
    with contextlib.suppress(anyio.WouldBlock):
        while True:
            events.append(stream.receive_nowait())
    return events


def index_of(events):
    """By tier, group and hash, a block's parent and tokens. Strict about repeats."""
    index = {}
    for event in events:
        if isinstance(event, Cleared):
            index.clear()
            continue
        for n, one in enumerate(event.hashes):
            key = event.tier, event.group, one
            if isinstance(event, Removed):
                del index[key]
                continue
            assert key not in index
            parent = event.hashes[n - 1] if n else event.parent_hash
            index[key] = parent, tuple(event.tokens[n * BLOCK : (n + 1) * BLOCK])
    return index


def held_by(manager):
    with manager.events() as stream:
        return index_of(stream.snapshot())


@pytest.mark.parametrize("layers", [[FULL], MIXED], ids=["full", "mixed"])
@pytest.mark.parametrize("seed", range(3))
async def test_events_rebuild_the_index_through_evictions_and_a_clear(layers, seed):
    async with new_manager(layers) as manager:
        await replay(manager, seed)
        with manager.events() as stream:
            events = stream.snapshot()
            await replay(manager, seed + 10)
            events += unread(stream)
            assert index_of(events) == held_by(manager) != {}
            await manager.clear()
            await serve(manager, list(range(20)))
            assert index_of(events + unread(stream)) == held_by(manager) != {}


async def test_the_index_predicts_the_hits():
    async with new_manager() as manager:
        with manager.events() as stream:
            prompts = await replay(manager, 0)
            hashes = {block: key[2] for key, block in index_of(unread(stream)).items()}
        for prompt in prompts:
            parent, known = None, 0
            while parent := hashes.get((parent, tuple(prompt[known : known + BLOCK]))):
                known += BLOCK
            assert known == await manager.probe([*prompt, 0]) // BLOCK * BLOCK


async def test_a_prompt_is_one_event_for_each_group_and_its_salt_stays_home():
    async with new_manager(MIXED[:2]) as manager, manager.events() as stream:
        await serve(manager, list(range(10)), salt="tenant-a", adapter="v2")
        full, window = unread(stream)
        await serve(manager, list(range(10)), salt="tenant-b", adapter="v2")
        other, _ = unread(stream)
    assert full == Stored("device", "full", window.hashes, None, array.array("i", range(8)), "v2")
    assert len({*full.hashes, *other.hashes}) == 4
    assert "tenant" not in repr(full)
    assert "0, 1, 2" not in repr(full)


async def test_a_slow_reader_gets_a_gap_and_recovers_while_another_misses_nothing():
    async with new_manager() as manager:
        with manager.events(max_blocks=50) as slow, manager.events() as quick:
            await replay(manager, 0)
            assert unread(slow) == [Gap()]
            await serve(manager, [1] * 9)
            events = slow.snapshot()
            await serve(manager, [2] * 9)
            assert index_of(events + unread(slow)) == index_of(unread(quick)) == held_by(manager)


async def test_a_waiting_reader_ends_with_the_manager():
    async def read(stream):
        with stream:
            return [event async for event in stream]

    async with new_manager() as manager:
        reading = asyncio.create_task(read(manager.events()))
        await serve(manager, [1] * 9)
        await asyncio.sleep(0.01)
    assert [type(event) for event in await reading] == [Stored]
    with pytest.raises(kvflow.ManagerClosedError):
        manager.events()


async def test_closing_the_last_stream_wakes_its_reader_and_stops_the_recording():
    async with new_manager() as manager:
        with manager.events() as stream:
            reading = asyncio.create_task(stream.receive())
            await asyncio.sleep(0.01)
        with pytest.raises(anyio.ClosedResourceError):
            await reading
        await serve(manager, [1] * 9)
        assert not manager._room.books.take_events()


class Router:
    """A subscriber, which keeps every message."""

    def __init__(self, socket):
        self.socket, self.messages, self.events = socket, [], []

    async def read_until(self, index):
        """Until its index is `index`, and no more is on the way."""
        with anyio.fail_after(20):
            while index_of(self.events) != index or await self.socket.poll(20):
                self.messages.append(await self.socket.recv_multipart())
                self.events += map(from_wire, msgspec.msgpack.decode(self.messages[-1][2])[1])


def from_wire(fields):
    if fields["type"] == "AllBlocksCleared":
        return Cleared()
    tier = {"GPU": "device", "CPU": "host"}[fields["medium"]]
    place = tier, ("full", "window_8", "state")[fields["group_idx"]], fields["block_hashes"]
    if fields["type"] == "BlockRemoved":
        return Removed(*place)
    return Stored(*place, fields["parent_block_hash"], tuple(fields["token_ids"]), None)


@pytest.fixture
def new_router(monkeypatch):
    monkeypatch.setattr(zeromq, "_SNAPSHOT_SECONDS", 0.01)
    context = zmq.asyncio.Context()

    def new(endpoint, bind=False, **options):
        socket = context.socket(zmq.SUB)
        for name, value in options.items():
            setattr(socket, name, value)
        socket.subscribe(b"")
        (socket.bind if bind else socket.connect)(endpoint)
        return Router(socket)

    yield new
    context.destroy(0)


async def published_replay(new_router):
    """A router that has followed a replay, and the manager's index at its end."""
    async with (
        new_manager(MIXED) as manager,
        zeromq.publish(manager, "tcp://127.0.0.1:0", topic="kv", rank=3) as endpoint,
    ):
        await serve(manager, [1] * 9, salt="tenant-a", adapter="v2")
        router = new_router(endpoint)
        await router.read_until(held_by(manager))
        await replay(manager, 0)
        await router.read_until(held_by(manager))
        return router, held_by(manager)


async def test_a_subscriber_rebuilds_the_index_and_is_told_of_the_end(new_router):
    router, _ = await published_replay(new_router)
    assert sum(isinstance(event, Cleared) for event in router.events) == 1
    await router.read_until({})
    topics, numbers, batches = zip(*router.messages, strict=True)
    assert set(topics) == {b"kv"}
    assert list(numbers) == [n.to_bytes(8, "big") for n in range(len(numbers))]
    assert not any(b"tenant-a" in batch for batch in batches)


async def test_late_subscribers_and_gaps_get_a_snapshot(new_router, monkeypatch):
    async with new_manager() as manager, zeromq.publish(manager, "tcp://127.0.0.1:0") as endpoint:
        events = manager.events
        monkeypatch.setattr(manager, "events", lambda: events(max_blocks=5))
        await serve(manager, [1] * 9)
        early = new_router(endpoint)
        await early.read_until(held_by(manager))
        await replay(manager, 1)
        await early.read_until(held_by(manager))
        assert sum(isinstance(event, Cleared) for event in early.events) > 1
        await new_router(endpoint).read_until(held_by(manager))


class LLMD:
    """Indexes messages by llm-d's rules. A block's name covers its parent, tokens and media."""

    def __init__(self, messages):
        self.held, self.orphans, names = set(), 0, {None: ()}
        for topic, _, batch in messages:
            assert topic == b"kv@10.0.0.7:8000@tiny"
            for event in msgspec.msgpack.decode(batch)[1]:
                if event["type"] == "AllBlocksCleared":
                    self.held, names = set(), {None: ()}
                elif event["type"] == "BlockRemoved":
                    self.held -= {(event["medium"], names[one]) for one in event["block_hashes"]}
                elif (name := names.get(event["parent_block_hash"])) is None:
                    self.orphans += 1
                else:
                    for n, one in enumerate(event["block_hashes"]):
                        media = tuple(map(tuple, (event["extra_keys"] or {n: None})[n] or ()))
                        names[one] = name = (
                            name,
                            (*event["token_ids"][n * BLOCK :][:BLOCK], *media),
                        )
                        self.held.add((event["medium"], name))

    def blocks(self, prompt, media):
        name, held = (), {name for _, name in self.held}
        for n, at in enumerate(range(0, len(prompt) - BLOCK + 1, BLOCK)):
            own = [one for one in media if at - one.length < one.start < at + BLOCK]
            keys = [(one.digest, one.start - at) for one in own]
            if (name := (name, (*prompt[at : at + BLOCK], *keys))) not in held:
                return n
        return len(prompt) // BLOCK


async def test_llm_d_scores_prompts_with_media_as_the_manager_does_live_and_late(new_router):
    rng, asked = random.Random(0), []
    async with (
        new_manager(device_size="128 tokens") as manager,
        zeromq.publish(manager, "tcp://127.0.0.1:0", pod="10.0.0.7:8000") as endpoint,
    ):
        await serve(manager, [9] * 9)
        live = new_router(endpoint)
        await live.read_until(held_by(manager))
        for _ in range(60):
            prompt = [1] * 30 + [rng.randrange(3)] * rng.randrange(1, 30)
            starts = [(rng.randrange(3), 17), (rng.randrange(21, 23), 5)]
            asked.append((prompt, [kvflow.Media(rng.choice("ab"), *one) for one in starts]))
            await serve(manager, prompt, media=asked[-1][1])
        while manager.stats().pages_in_use:
            await asyncio.sleep(0.001)
        await live.read_until(held_by(manager))
        indexes, late = [LLMD(live.messages)], new_router(endpoint)
        await late.read_until(held_by(manager))
        hits = [await manager.probe([*one, 99], media=media) // BLOCK for one, media in asked]
        assert len(set(hits)) > 4
        for index in (*indexes, LLMD(late.messages)):
            assert index.orphans == 0
            assert [index.blocks(*one) for one in asked] == hits


async def test_a_router_that_lost_messages_is_repaired_without_asking(new_router, monkeypatch):
    monkeypatch.setattr(zeromq, "_QUEUED_MESSAGES", 4)
    async with new_manager() as manager, zeromq.publish(manager, "tcp://127.0.0.1:0") as endpoint:
        await serve(manager, [1] * 9)
        slow = new_router(endpoint, RCVHWM=1, RCVBUF=1024)
        await slow.read_until(held_by(manager))
        for _ in range(80):  # Past the kernel's buffers.
            await serve(manager, [2] * 9, adapter=f"{random.random():4000}")
            await serve(manager, [3] * 200, adapter=f"{random.random():4000}")
            await asyncio.sleep(0)
        numbers, index = [], {}
        with anyio.fail_after(60):
            while index != held_by(manager):
                _, number, batch = await slow.socket.recv_multipart()
                numbers.append(int.from_bytes(number))
                slow.events += map(from_wire, msgspec.msgpack.decode(batch)[1])
                last = max(n for n, one in enumerate(slow.events) if one == Cleared())
                with contextlib.suppress(KeyError, AssertionError):  # It has a hole.
                    index = index_of(slow.events[last:])
        assert numbers[-1] - numbers[0] >= len(numbers)


async def test_it_can_connect_and_records_nothing_once_the_router_has_left(new_router):
    router = new_router("tcp://127.0.0.1:0", bind=True)
    endpoint = router.socket.last_endpoint.decode()
    async with new_manager() as manager, zeromq.publish(manager, endpoint, connect=True):
        await serve(manager, [1] * 9)
        await router.read_until(held_by(manager))
        assert manager._events._streams
        router.socket.close()
        with anyio.fail_after(20):
            while manager._events._streams:
                await asyncio.sleep(0.01)


async def test_a_bad_endpoint_is_refused_and_a_file_in_its_place_is_kept(tmp_path):
    (tmp_path / "notes").write_text("mine")
    async with new_manager() as manager, zeromq.publish(manager, "tcp://127.0.0.1:0") as taken:
        for endpoint in (taken, "5557", None, f"ipc://{tmp_path}/notes"):
            with pytest.raises(kvflow.ConfigError, match="give a free address"):
                async with zeromq.publish(manager, endpoint):
                    pass
    assert (tmp_path / "notes").read_text() == "mine"


async def test_vllm_decodes_the_messages(new_router):
    """Set VLLM_PYTHON to use a vLLM in another environment."""
    command = [
        os.environ.get("VLLM_PYTHON", sys.executable),
        Path(__file__).parents[1] / "support" / "vllm_router.py",
    ]
    router, held = await published_replay(new_router)
    batches = json.dumps([batch.hex() for _, _, batch in router.messages])
    done = subprocess.run(command, input=batches, text=True, capture_output=True)
    if "No module named 'vllm'" in done.stderr:
        pytest.skip("needs vLLM")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert index_of(map(from_wire, found["events"])) == held
    assert found["ranks"] == [3]
    assert found["kinds"] == ["full_attention", "mamba", "sliding_window"]
    assert found["events"][1]["lora_name"] == "v2"


async def test_a_router_forgets_a_manager_that_closes_before_its_publisher(new_router):
    async with contextlib.AsyncExitStack() as stack:
        async with new_manager() as manager:
            endpoint = await stack.enter_async_context(zeromq.publish(manager, "tcp://127.0.0.1:0"))
            await serve(manager, [1] * 9)
            router = new_router(endpoint)
            await router.read_until(held_by(manager))
        await router.read_until({})
        assert router.events[-1] == Cleared()


@pytest.mark.parametrize("by_scope", [False, True])
async def test_a_cancelled_publisher_frees_its_address_and_its_stream(new_router, by_scope):
    scope, endpoint = anyio.CancelScope(), asyncio.Future()

    async def publish():
        with scope:
            async with zeromq.publish(manager, "tcp://127.0.0.1:0") as address:
                endpoint.set_result(address)
                await anyio.sleep_forever()

    async with new_manager() as manager:
        await serve(manager, [1] * 9)
        task = asyncio.create_task(publish())
        router = new_router(await endpoint)
        await router.read_until(held_by(manager))
        (scope if by_scope else task).cancel()
        await asyncio.wait([task])
        assert not manager._events._streams
        await router.read_until({})
        async with zeromq.publish(manager, endpoint.result()):
            await router.read_until(held_by(manager))


async def test_blocks_that_come_back_from_the_disk_are_announced(tmp_path):
    async with new_manager(disk_path=tmp_path, disk_size="8MiB") as manager:
        with manager.events() as stream:
            for prompt in await replay(manager, 0, requests=80):
                await serve(manager, prompt)
            assert manager.stats().tiers["disk"].reused_tokens
            assert index_of(unread(stream)) == held_by(manager)


async def test_a_scope_cancels_a_reader_that_is_woken_in_every_turn():
    async def read(events):
        with scope:
            async for event in events:
                seen.append(event)

    scope, seen = anyio.CancelScope(), []
    async with new_manager() as manager:
        with manager.events() as events:
            reader = asyncio.create_task(read(events))
            for number in range(12):
                await asyncio.sleep(0)
                await serve(manager, [number] * (BLOCK + 1))
                if number == 2:
                    asyncio.get_running_loop().call_later(0, scope.cancel)
            assert reader.done()
            assert 0 < len(seen) < 6
