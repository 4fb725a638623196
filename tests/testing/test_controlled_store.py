import asyncio

import attrs
import pytest

import kvflow
from kvflow.testing import (
    ControlledDevice,
    ControlledStore,
    FakeEngine,
    StallError,
    checked_manager,
    run_in_virtual_time,
)

PROMPT = list(range(8 * 16 + 1))


async def serve(config, **options):
    async with checked_manager(config, **options) as manager:
        return await FakeEngine(manager).serve(PROMPT)


@pytest.mark.parametrize("name", ["disk", "remote"])
@pytest.mark.parametrize("fault", ["vanish", "corrupt"])
async def test_a_lost_page_cuts_the_hit_short(kvflow_config, name, fault):
    store = ControlledStore(name)
    assert await serve(kvflow_config, stores=[store]) == 0
    assert await serve(kvflow_config, stores=[store]) == 128
    getattr(store, fault)(store.keys[4:5])
    assert await serve(kvflow_config, stores=[store]) == 64
    assert await serve(kvflow_config, stores=[store]) == 128


async def test_it_wraps_a_real_store(kvflow_config, kvflow_make_manager, tmp_path):
    config = attrs.evolve(kvflow_config, disk_path=tmp_path, disk_size="16MiB")
    await serve(config)
    manager = await kvflow_make_manager(config, wrap_store=ControlledStore)
    manager.stores["disk"].fail_next("read", times=9, after=3)
    assert await FakeEngine(manager).serve(PROMPT) >= 48
    assert manager.stats().tiers["disk"].errors


async def test_two_managers_hand_off_through_it(kvflow_config, kvflow_make_manager):
    store = ControlledStore("remote")
    first, second = [await kvflow_make_manager(kvflow_config, stores=[store]) for _ in range(2)]
    async with first.request(PROMPT) as cache:
        await FakeEngine(first).feed(cache, PROMPT)
        ticket = await cache.hand_off()
    assert store.pinned_keys
    async with second.request(PROMPT, max_new_tokens=1, prefilled=ticket) as cache:
        FakeEngine(second).check(cache, PROMPT)


async def test_a_clear_voids_a_held_write(kvflow_config):
    store = ControlledStore()
    store.hold("write")
    async with checked_manager(kvflow_config, stores=[store]) as manager:
        await FakeEngine(manager).serve(PROMPT)
        while not store.pending:
            await asyncio.sleep(0)
        await manager.clear()
    assert store.keys == []


async def test_a_small_store_keeps_to_its_size(kvflow_config):
    store = ControlledStore(size=3 * 16 * kvflow_config.bytes_per_token)
    await serve(kvflow_config, stores=[store])
    assert store.usage().pages == 3


def test_a_hung_read_meets_its_deadline_in_virtual_time(kvflow_config):
    config = attrs.evolve(kvflow_config, device=ControlledDevice(), io_timeout=3600)
    store = ControlledStore()

    async def main():
        await serve(config, stores=[store])
        store.hold("read")
        return await serve(config, stores=[store]), asyncio.get_running_loop().time()

    reused, elapsed = run_in_virtual_time(main())
    assert reused == 0
    assert elapsed >= 3600


def test_virtual_time_reports_a_deadlock_and_a_livelock():
    async def deadlock():
        await asyncio.Event().wait()

    async def livelock():
        while True:
            await asyncio.sleep(0)

    with pytest.raises(StallError, match="every task waits"):
        run_in_virtual_time(deadlock())
    with pytest.raises(StallError, match="spins"):
        run_in_virtual_time(livelock())


def test_unknown_names_are_refused():
    with pytest.raises(kvflow.InvalidArgumentError, match="remote"):
        ControlledStore("tape")
    with pytest.raises(kvflow.InvalidArgumentError, match="read, write"):
        ControlledStore("disk").hold("lookup")
