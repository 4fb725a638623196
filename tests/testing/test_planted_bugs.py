"""Bugs planted in the real manager, each of which the harness must find.

Run this file to record the first seed that finds each. An outdated record costs only time.
"""

import asyncio
import contextlib
import itertools
import json
import logging
from pathlib import Path

import numpy as np
import pytest

import kvflow
from kvflow._native import core
from kvflow.devices.device import Route
from kvflow.placement import NEW
from kvflow.runtime import origins, ranked_shard
from kvflow.runtime.copies import Copies
from kvflow.runtime.generations import Generations
from kvflow.runtime.handlers import Handlers
from kvflow.runtime.lifetime import Lifetime
from kvflow.runtime.offload import Offload
from kvflow.runtime.orders import Dispatcher
from kvflow.runtime.origins import Origins
from kvflow.runtime.progress import Progress
from kvflow.runtime.ranked_shard import RankedStores
from kvflow.runtime.request import Request
from kvflow.runtime.room import DEVICE, Room
from kvflow.runtime.shard import LocalShard
from kvflow.stores.chain import StoreChain
from kvflow.testing import (
    LeakError,
    StallError,
    SwallowedCancellationError,
    WrongBytesError,
    cancel_at_each_await,
)
from kvflow.testing.simulator import SimulationError, simulate
from kvflow.testing.simulator.world import World

RECORD = Path(__file__).with_name("planted_seeds.json")
SEEDS_IN_CI = 4000


@pytest.fixture
def plant(monkeypatch):
    return planter(monkeypatch)


def planter(monkeypatch):
    """`@plant(owner, name)` replaces a function with one that is given the real one first."""

    def at(owner, name):
        real = getattr(owner, name)
        return lambda bug: monkeypatch.setattr(owner, name, lambda *args: bug(real, *args))

    return at


def skipped_release(plant):
    @plant(core.Books, "release")
    def _(release, books, sequence):
        if sequence.reserved == sequence.committed:  # But not when cancelled within a step.
            release(books, sequence)


def page_freed_under_a_copy(plant):
    @plant(core.Books, "take_orders")
    def _(take_orders, books):
        batches = take_orders(books)
        for ticket, route, *_ in batches:
            if route == Route.DEVICE_TO_HOST:
                books.finish(ticket, True)
        return batches

    @plant(core.Books, "finish")
    def _(finish, books, ticket, succeeded):
        if books.running(ticket):
            finish(books, ticket, succeeded)


def page_freed_under_a_forward_pass(plant):
    @plant(core.Books, "await_fence")
    def _(await_fence, books, sequence, ticket):
        pass


def page_freed_under_a_read(plant):
    """A second look-up, which answers late, takes the request's load for ended."""
    loads, asked = {}, set()

    @plant(core.Books, "hold_pages")
    def _(hold_pages, books, sequence, loading):
        ticket = hold_pages(books, sequence, loading)
        if loading:
            loads[sequence] = ticket
        return ticket

    @plant(core.Books, "finish")
    def _(finish, books, ticket, succeeded):
        if books.running(ticket):
            finish(books, ticket, succeeded)

    @plant(kvflow.Cache, "look_up")
    def _(look_up, cache):
        request, offload = cache._request, cache._arrivals._offload

        async def look_up_apart():
            await offload.look_up(request.sequence, request.reuse_limit or 0)
            if request.sequence in loads:
                offload._books.finish(loads.pop(request.sequence), True)

        if request.place is not NEW or not request.reuse_limit or request in asked:
            return look_up(cache)
        asked.add(request)
        offload._tasks.run(look_up_apart())
        return False


def hit_that_one_group_lacks(plant):
    @plant(core.Sequence, "set_stored")
    def _(set_stored, sequence, found):
        groups = len(sequence.held())
        set_stored(sequence, np.repeat(found.reshape(-1, groups).any(axis=1), groups))

    @plant(Offload, "load_hit")
    async def _(load_hit, offload, sequence):
        sources = await load_hit(offload, sequence)
        return np.maximum(sources, 1) if len(sequence.held()) > 1 else sources


def window_off_by_one(plant):
    @plant(core, "SlidingWindow")
    def _(sliding_window, window, sinks):
        return sliding_window(window - (window > 1), sinks)


def salt_left_out_of_the_key(plant):
    @plant(origins, "scope_of")
    def _(scope_of, identity, salt, *others):
        return scope_of(identity, None, *others)


def failed_copy_taken_for_good(plant):
    @plant(Copies, "finish")
    def _(finish, copies, ticket, succeeded=True):
        finish(copies, ticket)


def clear_that_skips_the_stores(plant):
    @plant(Generations, "clear_stores")
    async def _(clear, generations):
        pass


def hand_off_after_a_clear(plant):
    @plant(Origins, "_forget_prefixes")
    def _(forget_prefixes, origins):
        origins._books.clear()  # No running request is marked as stale.


def failed_clear_forgotten(plant):
    """Memory is emptied, and the manager goes back to the store's generation."""

    @plant(Generations, "clear_stores")
    async def _(clear, generations):
        try:
            await clear(generations)
        except kvflow.StoreError:
            generations._adopt(0)
            generations.recorded = True
            raise


def idle_instance_writes_back_at_closing(plant):
    """It takes the store's generation for its own, and keeps the pages that it has."""

    @plant(Lifetime, "_wind_down")
    async def _(wind_down, lifetime):
        lifetime._generations.on_change.clear()
        await wind_down(lifetime)


def unpublished_request_shared_after_a_hand_off(plant):
    @plant(Origins, "begin_prefilled")
    def _(begin_prefilled, *arguments):
        request = begin_prefilled(*arguments)
        request.unshared, request.sequence.publishing = False, True
        return request


def ticket_that_works_twice(plant):
    @plant(StoreChain, "claim")
    async def _(claim, *arguments):
        return True


def promise_one_page_short(plant):
    @plant(Request, "promise")
    def _(promise, *arguments):
        return [max(0, pages - 1) for pages in promise(*arguments)]


def lost_wake_up(plant):
    @plant(Progress, "advance")
    def _(advance, progress):  # The admission queue is not told.
        progress.followers[:] = [one for one in progress.followers if one.__name__ != "pump"]
        advance(progress)


def load_that_one_rank_failed(plant):
    @plant(RankedStores, "load")
    async def _(load, stores, pages):
        return np.max(await stores._each(np.zeros(len(pages.keys), np.uint8), "load", *pages), 0)


def copy_that_one_rank_failed(plant):
    @plant(ranked_shard, "_first_error")
    def _(first_error, results):
        return first_error(results[:1])


def order_that_ends_with_the_quickest_rank(plant):
    @plant(Dispatcher, "_take_result")
    def _(take_result, dispatcher, rank, number, result):
        for each in range(dispatcher.count) if number >= 0 else [rank]:
            take_result(dispatcher, each, number, result)


def silent_rank_awaited_for_ever(plant):
    @plant(Dispatcher, "_tick")
    def _(tick, dispatcher):
        pass


def sleep_that_does_not_wait(plant):
    """It starts to move the pages, and unmaps them at once."""

    @plant(core.Books, "vacate_end")
    def _(vacate_end, books, tier, most):
        return vacate_end(books, tier, most) or (tier == DEVICE and not any(books.promised()))


def sleep_that_keeps_its_memory(plant):
    @plant(LocalShard, "allocate")
    def _(allocate, shard, tier, slabs):
        return allocate(shard, tier, slabs or tier == DEVICE)


def revision_left_out_of_the_key(plant):
    """Memory is emptied, and the stores go on serving."""

    @plant(Room, "set_revision")
    def _(set_revision, room, revision):
        pass


def waiting_request_keeps_its_revision(plant):
    @plant(Origins, "_forget_prefixes")
    def _(forget_prefixes, origins):
        scopes = {request.sequence: request.sequence.scope for request in origins._placements}
        forget_prefixes(origins)
        for sequence, scope in scopes.items():
            sequence.scope = scope


def anywhere(world):
    return True


def with_a_store(world):
    return world.remote or world.disks


def with_a_shared_store(world):
    return world.remote


def with_ranks(world):
    return world.ranks > 1


def with_faulty_ranks(world):
    return with_ranks(world) and world.fault_rate


BUGS = {
    # How each shows, words of the message, and the seeds that are worth trying.
    skipped_release: (LeakError, "", anywhere),
    page_freed_under_a_copy: (WrongBytesError, "", anywhere),
    page_freed_under_a_forward_pass: (WrongBytesError, "", anywhere),
    page_freed_under_a_read: (WrongBytesError, "", with_a_shared_store),
    hit_that_one_group_lacks: (WrongBytesError, "", with_a_store),
    window_off_by_one: (WrongBytesError, "", anywhere),
    salt_left_out_of_the_key: (WrongBytesError, "", anywhere),
    failed_copy_taken_for_good: (WrongBytesError, "", lambda world: world.fault_rate),
    clear_that_skips_the_stores: (WrongBytesError, "before clear", with_a_store),
    hand_off_after_a_clear: (WrongBytesError, "before a clear", with_a_shared_store),
    failed_clear_forgotten: (WrongBytesError, "before clear", with_a_shared_store),
    idle_instance_writes_back_at_closing: (WrongBytesError, "before clear", with_a_shared_store),
    unpublished_request_shared_after_a_hand_off: (
        WrongBytesError,
        "unpublished",
        lambda world: world.remote and world.secrecy,
    ),
    ticket_that_works_twice: (kvflow.AuditError, "ticket", with_a_shared_store),
    promise_one_page_short: (kvflow.OutOfPagesError, "", anywhere),
    lost_wake_up: (StallError, "", anywhere),
    load_that_one_rank_failed: (
        WrongBytesError,
        "",
        lambda w: with_faulty_ranks(w) and with_a_store(w),
    ),
    copy_that_one_rank_failed: (WrongBytesError, "", with_faulty_ranks),
    order_that_ends_with_the_quickest_rank: (WrongBytesError, "", with_ranks),
    silent_rank_awaited_for_ever: (StallError, "", with_ranks),
    sleep_that_does_not_wait: (WrongBytesError, "", anywhere),
    sleep_that_keeps_its_memory: (LeakError, "still mapped", anywhere),
    revision_left_out_of_the_key: (WrongBytesError, "revision", with_a_store),
    waiting_request_keeps_its_revision: (WrongBytesError, "revision", with_a_store),
}


def failure(seed):
    try:
        simulate(seed)
    except SimulationError as error:
        return error


def search(bug, first=()):
    """With `bug` planted: the failure of the first seed that finds it."""
    symptom, words, worth_trying = BUGS[bug]
    seeds = itertools.chain(first, (n for n in range(SEEDS_IN_CI) if worth_trying(World(n))))
    for found in filter(None, map(failure, seeds)):
        if isinstance(found.__cause__, symptom) and words in str(found):
            return found
    raise AssertionError(f"no seed below {SEEDS_IN_CI} finds {bug.__name__}")


@pytest.mark.parametrize("bug", BUGS)
def test_the_simulator_finds(bug, plant, monkeypatch):
    recorded = json.loads(RECORD.read_text()).get(bug.__name__, 0)
    bug(plant)
    found = search(bug, [recorded])
    if (seed := found.simulation.seed) != recorded:
        print(f"seed {recorded} no longer finds it, so this is slow; run `python {__file__}`")
    assert f"--seeds {seed} --trace" in str(found)
    assert str(failure(seed)) == str(found)
    monkeypatch.undo()
    assert failure(seed) is None


async def test_the_canceller_finds_a_cancellation_swallowed_by_suspend(plant, kvflow_config):
    async def handler(manager):
        async with manager.request([1, 2, 3]) as cache:
            await cache.suspend()

    assert await cancel_at_each_await(handler, kvflow_config)

    @plant(Handlers, "settle")
    async def _(settle, *arguments):
        with contextlib.suppress(asyncio.CancelledError):
            await settle(*arguments)

    with pytest.raises(SwallowedCancellationError):
        await cancel_at_each_await(handler, kvflow_config)


if __name__ == "__main__":
    logging.getLogger("kvflow").addHandler(logging.NullHandler())
    seeds = {}
    for bug in BUGS:
        with pytest.MonkeyPatch.context() as patch:
            bug(planter(patch))
            seeds[bug.__name__] = search(bug).simulation.seed
        print(bug.__name__, seeds[bug.__name__], flush=True)
    RECORD.write_text(json.dumps(seeds, indent=2) + "\n")
