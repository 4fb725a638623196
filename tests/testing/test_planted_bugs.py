"""Bugs planted in the real manager, each of which the harness must find."""

import asyncio
import contextlib

import numpy as np
import pytest

import kvflow
from kvflow._native import core
from kvflow.devices.device import Route
from kvflow.placement import NEW
from kvflow.runtime import origins
from kvflow.runtime.copies import Copies
from kvflow.runtime.handlers import Handlers
from kvflow.runtime.lifetime import Lifetime
from kvflow.runtime.offload import Offload
from kvflow.runtime.origins import Origins
from kvflow.runtime.progress import Progress
from kvflow.runtime.request import Request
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


@pytest.fixture
def plant(monkeypatch):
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
    @plant(Offload, "clear")
    async def _(clear, offload):
        pass


def hand_off_after_a_clear(plant):
    @plant(Origins, "_forget_prefixes")
    def _(forget_prefixes, origins):
        origins._books.clear()  # No running request is marked as stale.


def failed_clear_forgotten(plant):
    """Memory is emptied, and the manager goes back to the store's generation."""

    @plant(Offload, "clear")
    async def _(clear, offload):
        generations = offload._generations
        try:
            await clear(offload)
        except kvflow.StoreError:
            generations._adopt(0)
            generations.recorded = True
            raise


def idle_worker_writes_back_at_closing(plant):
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


BUGS = [
    # With each, the first seed that finds it. If seeds change their course, the search goes on.
    (skipped_release, LeakError, "", 0),
    (page_freed_under_a_copy, WrongBytesError, "", 40),
    (page_freed_under_a_forward_pass, WrongBytesError, "", 244),
    (page_freed_under_a_read, WrongBytesError, "", 28),
    (hit_that_one_group_lacks, WrongBytesError, "", 11),
    (window_off_by_one, WrongBytesError, "", 9),
    (salt_left_out_of_the_key, WrongBytesError, "", 11),
    (failed_copy_taken_for_good, WrongBytesError, "", 87),
    (clear_that_skips_the_stores, WrongBytesError, "before clear", 142),
    (hand_off_after_a_clear, WrongBytesError, "before a clear", 18),
    (failed_clear_forgotten, WrongBytesError, "before clear", 556),
    (idle_worker_writes_back_at_closing, WrongBytesError, "before clear", 326),
    (unpublished_request_shared_after_a_hand_off, WrongBytesError, "unpublished", 507),
    (ticket_that_works_twice, kvflow.AuditError, "ticket", 620),
    (promise_one_page_short, kvflow.OutOfPagesError, "", 5),
    (lost_wake_up, StallError, "", 7),
]
NEED_A_SHARED_STORE = {
    page_freed_under_a_read,
    hand_off_after_a_clear,
    failed_clear_forgotten,
    idle_worker_writes_back_at_closing,
    unpublished_request_shared_after_a_hand_off,
    ticket_that_works_twice,
}


@pytest.mark.parametrize(
    ("bug", "symptom", "words", "first"), BUGS, ids=[bug.__name__ for bug, *_ in BUGS]
)
def test_the_simulator_finds(bug, symptom, words, first, plant, monkeypatch):
    def failure(seed):
        try:
            simulate(seed)
        except SimulationError as error:
            return error

    bug(plant)
    seeds = (n for n in (first, *range(4000)) if bug not in NEED_A_SHARED_STORE or World(n).remote)
    failures = filter(None, map(failure, seeds))
    found = next(
        one for one in failures if isinstance(one.__cause__, symptom) and words in str(one)
    )
    seed = found.simulation.seed
    print(f"{bug.__name__} is found by seed {seed}")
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
