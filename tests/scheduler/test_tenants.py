"""Quotas, turns and statistics by tenant, in the scheduler's line and in the manager's."""

import asyncio

import pytest
from serving import MODELS, PAGE, POLICIES, config, prompt, serving

import kvflow
from kvflow.runtime.tenants import MAX_TENANTS, OTHERS, Tenants
from kvflow.testing import ControlledDevice, checked_manager


async def cache(manager, tokens, **options):
    async with manager.request(tokens, **options) as held:
        await held.reserve(len(tokens) - held.reused_tokens)
        await held.commit(tokens[held.reused_tokens :])
    await manager.settle()


@pytest.mark.parametrize("admission", POLICIES)
@pytest.mark.parametrize("eviction", ["adaptive", "lru"])
@pytest.mark.parametrize("model", ["full", "all kinds"])
async def test_behind_a_flood_another_tenant_gets_the_next_row_and_its_prefix(
    admission, eviction, model
):
    size = 64 * len(MODELS[model])
    settings = config(size, model, device="meta", admission=admission, eviction=eviction)
    async with serving(settings, max_batch_size=4) as (scheduler, engine):
        engine.manager.set_quota("flood", cached=size // 4 * PAGE, running=size // 2 * PAGE)
        mine = prompt(0, 100)
        await engine.finish(scheduler.submit(mine, max_new_tokens=1, tenant="quiet"))
        flood = [
            scheduler.submit(prompt(n, 70), max_new_tokens=4, tenant="flood", priority=100)
            for n in range(1, 401)
        ]
        await engine.finish(*flood[:200])
        started = sum(one.status != "waiting" for one in flood)
        again = scheduler.submit([*mine, 5], max_new_tokens=1, tenant="quiet")
        while again.status == "waiting":
            assert sum(one.status != "waiting" for one in flood) == started
            await engine.step()
        assert again.reused_tokens == 100
        for one in flood:
            one.cancel()


async def test_tenants_take_turns_by_weight_and_idleness_earns_nothing():
    async with serving(config(64, device="meta"), max_batch_size=1) as (scheduler, engine):
        engine.manager.set_quota("a", weight=3)
        early = [scheduler.submit([1], max_new_tokens=1, tenant="a") for _ in range(50)]
        await engine.finish(*early)
        for tenant in ["a"] * 40 + ["b"] * 40 + [None] * 40:
            scheduler.submit([1], max_new_tokens=1, tenant=tenant, payload=tenant)
        order = [(await engine.step()).requests[0].payload for _ in range(30)]
        assert [order.count(tenant) for tenant in ("a", "b", None)] == [18, 6, 6]
        scheduler.close()


async def test_streams_of_small_requests_do_not_starve_a_tenant_s_large_one():
    async with serving(config(24, device="meta")) as (scheduler, engine):
        scheduler.submit(prompt(0, 100), max_new_tokens=20, tenant="b")
        await engine.step()
        large = scheduler.submit(prompt(1, 340), max_new_tokens=2, tenant="a")
        for _ in range(40):
            scheduler.submit([1], max_new_tokens=3, tenant="a")
            scheduler.submit([2], max_new_tokens=9, tenant="b")
            await engine.step()
        assert large.finish_reason == "length"
        scheduler.close()


async def test_a_running_quota_holds_back_its_tenant_alone():
    async with checked_manager(config(64, device="meta")) as manager:
        manager.set_quota("a", running=5 * PAGE)
        with pytest.raises(kvflow.RequestTooLargeError, match="raise the quota"):
            manager.create(prompt(0, 81), tenant="a")
        first = await manager.acquire(prompt(1, 48), tenant="a")
        with pytest.raises(kvflow.OutOfPagesError, match="quota"):
            await first.fork()
        second, third = (manager.create(prompt(n, 48), tenant="a") for n in (2, 3))
        waits = [asyncio.create_task(one.resume()) for one in (second, third)]
        await asyncio.sleep(0)
        assert second.why_waiting().cause == "quota"
        await cache(manager, prompt(4, 48), tenant="b")
        await cache(manager, prompt(5, 48))
        figures = manager.stats().tenants["a"]
        assert (figures.requests, figures.waiting, figures.running_bytes) == (1, 2, 3 * PAGE)
        await first.release_resources()
        await waits[0]
        assert not waits[1].done()
        manager.set_quota("a")
        await waits[1]
        second.finish()
        third.finish()


async def test_a_full_line_still_takes_another_tenant():
    async with serving(config(64, device="meta"), max_waiting=8) as (scheduler, _):
        for tenant, room in (("flood", 8), ("quiet", 2)):
            for _ in range(room):
                scheduler.submit([1], max_new_tokens=1, tenant=tenant)
            with pytest.raises(kvflow.OverloadedError):
                scheduler.submit([1], max_new_tokens=1, tenant=tenant)
        scheduler.close()


@pytest.mark.parametrize("host_pages", [0, 40])
async def test_a_cached_quota_bounds_each_tier_and_keeps_the_latest(host_pages):
    async with checked_manager(config(40, host_pages=host_pages)) as manager:
        manager.set_quota("a", cached=8 * PAGE, host_cached=12 * PAGE)
        await cache(manager, prompt(0, 160), tenant="b")
        for number in range(1, 31):
            await cache(manager, prompt(number, 64), tenant="a")
        hits = [await manager.probe(prompt(number, 161)) for number in (0, 1, 29, 30)]
        assert hits == [160, 0, 64, 64]
        figures = manager.stats().tenants["a"]
        assert (figures.cached_bytes, figures.host_cached_bytes) == (
            8 * PAGE,
            min(host_pages, 12) * PAGE,
        )
        manager.set_quota("a", cached=0)
        assert manager.stats().tenants["a"].cached_bytes == 0


async def test_the_host_s_quota_holds_once_late_copies_have_landed():
    device = ControlledDevice()
    async with checked_manager(config(40, host_pages=40, device=device)) as manager:
        manager.set_quota("a", cached=2 * PAGE, host_cached=4 * PAGE)
        await cache(manager, tokens := prompt(0, 320), tenant="a")
        device.hold("device_to_host")
        async with manager.request([1], tenant="b") as held:  # It sets the copies going.
            await held.reserve(1)
        device.release()
        await manager.settle()
        figures = manager.stats().tenants["a"]
        assert (figures.cached_bytes, figures.host_cached_bytes) == (2 * PAGE, 4 * PAGE)
        assert await manager.probe(tokens) >= 64


async def test_a_quota_does_not_take_a_prefix_that_another_has_built_on():
    system = prompt(0, 64)
    async with checked_manager(config(40)) as manager:
        await cache(manager, system + prompt(1, 32), tenant="a")
        await cache(manager, system + prompt(2, 32), tenant="b")
        manager.set_quota("a", cached=0)
        assert await manager.probe(system + prompt(2, 33)) == 96
        figures = manager.stats().tenants["b"]
        assert (figures.cached_bytes, figures.reused_tokens, figures.prompt_tokens) == (
            6 * PAGE,
            64,
            96,
        )


async def test_names_stay_text_and_their_number_is_bounded():
    prometheus_client = pytest.importorskip("prometheus_client")
    from prometheus_client.parser import text_string_to_metric_families

    from kvflow.integrations.prometheus import Collector

    odd = 'a"}\\\n# 名'
    async with checked_manager(config(8, device="meta")) as manager:
        assert manager.stats().tenants == {}
        await cache(manager, [1], tenant=odd)
        registry = prometheus_client.CollectorRegistry()
        registry.register(Collector(manager))
        families = text_string_to_metric_families(
            prometheus_client.generate_latest(registry).decode()
        )
        (counted,) = next(one for one in families if one.name == "kvflow_tenant_requests").samples
        assert (counted.labels, counted.value) == ({"tenant": odd}, 1)
        for number in range(MAX_TENANTS + 9):
            await cache(manager, [1], tenant=str(number))
        manager.set_quota("late", weight=2)
        tenants = manager.stats().tenants
        assert (len(tenants), tenants[OTHERS].requests) == (MAX_TENANTS + 2, 10)


@pytest.mark.parametrize(
    "quota",
    [
        {"tenant": ""},
        {"tenant": None},
        {"tenant": "\ud800"},
        {"weight": 0},
        {"weight": float("nan")},
        {"cached": "8G"},
        {"running": -1},
    ],
)
async def test_a_bad_quota_changes_nothing(quota):
    async with checked_manager(config(8, device="meta")) as manager:
        with pytest.raises((kvflow.InvalidArgumentError, kvflow.ConfigError)):
            manager.set_quota(**{"tenant": "a", **quota})
        assert manager.stats().tenants == {}


async def test_many_tenants_are_each_served_once_before_any_is_served_again():
    names = [str(number) for number in range(200)]
    async with serving(config(64, device="meta"), max_batch_size=1) as (scheduler, engine):
        for tenant in sorted(names * 2):
            scheduler.submit([1], max_new_tokens=1, tenant=tenant, payload=tenant)
        order = [(await engine.step()).requests[0].payload for _ in range(400)]
        assert order == sorted(names) * 2


async def test_a_new_weight_applies_to_requests_that_are_in_line():
    async with serving(config(64, device="meta"), max_batch_size=1) as (scheduler, engine):
        engine.manager.set_quota("a", weight=0.001)
        for tenant in "ab" * 20:
            scheduler.submit([1], max_new_tokens=1, tenant=tenant, payload=tenant)
        for share in (1, 5):
            order = [(await engine.step()).requests[0].payload for _ in range(10)]
            assert order.count("a") == share
            engine.manager.set_quota("a")
        scheduler.close()


async def test_each_sample_uses_a_turn():
    async with serving(config(200, device="meta"), max_batch_size=64) as (scheduler, engine):
        for number in range(20):
            scheduler.submit(prompt(number, 20), max_new_tokens=4, n=6, tenant="a", payload="a")
        for number in range(120):
            scheduler.submit(prompt(-number, 20), max_new_tokens=4, tenant="b", payload="b")
        started = set()
        for _ in range(2):
            started.update((await engine.step()).requests)
        assert len(started) == 64
        assert abs(sum(one.payload == "a" for one in started) - 32) <= 6
        scheduler.close()


async def test_a_line_full_of_unnamed_requests_takes_the_first_tenant():
    async with serving(config(64, device="meta"), max_waiting=8) as (scheduler, _):
        for _ in range(8):
            scheduler.submit([1], max_new_tokens=1)
        assert scheduler.submit([1], max_new_tokens=1, tenant="a").status == "waiting"
        scheduler.close()


async def test_samples_beyond_a_quota_keep_no_row_from_another_tenant():
    async with serving(config(200, device="meta"), max_batch_size=8) as (scheduler, engine):
        engine.manager.set_quota("flood", running=14 * PAGE)
        scheduler.submit(prompt(0, 100), max_new_tokens=4, n=20, tenant="flood")
        quiet = scheduler.submit(prompt(1, 20), max_new_tokens=4, tenant="quiet")
        assert quiet in (await engine.step()).requests
        scheduler.close()


async def test_a_flood_with_one_system_prompt_keeps_no_row_from_another_tenant():
    async with serving(config(200, device="meta"), max_batch_size=8) as (scheduler, engine):
        engine.manager.set_quota("flood", running=30 * PAGE)
        for number in range(200):
            scheduler.submit([*prompt(0, 200), number], max_new_tokens=4, tenant="flood")
        quiet = [scheduler.submit([1, n], max_new_tokens=4, tenant="quiet") for n in range(4)]
        assert set(quiet) <= set((await engine.step()).requests)
        scheduler.close()


async def test_tenants_at_their_quotas_are_not_asked_again_at_each_admission(monkeypatch):
    asked, may_run = [], Tenants.may_run
    monkeypatch.setattr(Tenants, "may_run", lambda *call: asked.append(1) or may_run(*call))
    async with serving(config(200, device="meta")) as (scheduler, engine):
        requests = []
        for number in range(100):
            engine.manager.set_quota(str(number), running=PAGE)
            for new in (1 + number % 13, 2):
                requests.append(scheduler.submit([1], max_new_tokens=new, tenant=str(number)))
        await engine.finish(*requests)
        assert len(asked) < 5 * len(requests)
