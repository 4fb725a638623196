"""Bugs planted in the real manager, each of which the harness must find."""

import asyncio
import contextlib

import numpy as np
import pytest
from kvflow.runtime.services import Services

import kvflow
from kvflow._native import core
from kvflow.devices.device import Route
from kvflow.runtime.copies import Tiers
from kvflow.runtime.offload import Archive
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
    @plant(core.Books, "take_copies")
    def _(take_copies, books, *addresses):
        batches = take_copies(books, *addresses)
        for ticket, route, *_ in batches:
            if route == Route.DEVICE_TO_HOST:
                books.finish(ticket, True)
        return batches

    @plant(core.Books, "finish")
    def _(finish, books, ticket, succeeded):
        if books.running(ticket):
            finish(books, ticket, succeeded)


def page_freed_under_a_forward_pass(plant):
    @plant(Request, "_fence")
    def _(fence, request):
        fence(request)
        request._fences = ()


def hit_that_one_group_lacks(plant):
    @plant(core.Sequence, "set_stored")
    def _(set_stored, sequence, found):
        groups = len(sequence.held())
        set_stored(sequence, np.repeat(found.reshape(-1, groups).any(axis=1), groups))

    @plant(Archive, "load_hit")
    async def _(load_hit, archive, sequence):
        sources = await load_hit(archive, sequence)
        return np.maximum(sources, 2) if len(sequence.held()) > 1 else sources


def window_off_by_one(plant):
    @plant(core, "Group")
    def _(group, page_bytes, window, sinks, recurrent):
        return group(page_bytes, window - (window > 1), sinks, recurrent)


def salt_left_out_of_the_key(plant):
    @plant(kvflow.manager, "scope_of")
    def _(scope_of, identity, salt, adapter):
        return scope_of(identity, None, adapter)


def failed_copy_taken_for_good(plant):
    @plant(Tiers, "_account")
    def _(account, tiers, *arguments):
        account(tiers, *arguments[:-1], tiers.device.failure)


def clear_that_skips_the_stores(plant):
    @plant(StoreChain, "clear")
    async def _(clear, stores):
        pass


def promise_one_page_short(plant):
    @plant(Request, "promise")
    def _(promise, *arguments):
        return [max(0, pages - 1) for pages in promise(*arguments)]


def lost_wake_up(plant):
    @plant(Services, "advance")
    def _(advance, services):
        services.tiers.flush()
        services.tiers.changed.notify()  # The admission queue is not told.


@pytest.mark.parametrize(
    ("bug", "symptom"),
    [
        (skipped_release, LeakError),
        (page_freed_under_a_copy, WrongBytesError),
        (page_freed_under_a_forward_pass, WrongBytesError),
        (hit_that_one_group_lacks, WrongBytesError),
        (window_off_by_one, WrongBytesError),
        (salt_left_out_of_the_key, WrongBytesError),
        (failed_copy_taken_for_good, WrongBytesError),
        (clear_that_skips_the_stores, WrongBytesError),
        (promise_one_page_short, kvflow.OutOfPagesError),
        (lost_wake_up, StallError),
    ],
)
def test_the_simulator_finds(bug, symptom, plant, monkeypatch):
    def failure(seed):
        try:
            simulate(seed)
        except SimulationError as error:
            return error

    bug(plant)
    failures = filter(None, map(failure, range(3000)))
    found = next(one for one in failures if isinstance(one.__cause__, symptom))
    seed = found.simulation.seed
    assert f"--seeds {seed} --trace" in str(found)
    assert str(failure(seed)) == str(found)
    monkeypatch.undo()
    assert failure(seed) is None


async def test_the_canceller_finds_a_cancellation_swallowed_by_suspend(plant, kvflow_config):
    async def handler(manager):
        async with manager.request([1, 2, 3]) as cache:
            await cache.suspend()

    assert await cancel_at_each_await(handler, kvflow_config)

    @plant(Request, "settle")
    async def _(settle, request, event):
        with contextlib.suppress(asyncio.CancelledError):
            await settle(request, event)

    with pytest.raises(SwallowedCancellationError):
        await cancel_at_each_await(handler, kvflow_config)
