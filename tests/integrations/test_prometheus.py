import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import kvflow
from kvflow.integrations.prometheus import Collector

MODEL = kvflow.ModelSpec(
    "tiny",
    [kvflow.Attention(1, 8, dtype="float16"), kvflow.Attention(1, 8, dtype="float16", window=32)],
)
CONFIG = kvflow.Config(MODEL, device="cpu", device_size="256 tokens", host_size="4k tokens")


def registered(manager, **options):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(Collector(manager, **options))
    return registry


def scrape(registry):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


async def serve(manager, prompt):
    async with manager.request(prompt) as cache:
        rest = prompt[cache.reused_tokens :]
        await cache.reserve(len(rest))
        await cache.commit(rest)


async def test_metrics_equal_the_statistics_by_tier_and_group():
    async with kvflow.KVCacheManager(CONFIG) as manager:
        registry = registered(manager)
        for first in (0, 100, 200, 300, 400, 0):
            await serve(manager, list(range(first, first + 100)))
        found, stats = scrape(registry), manager.stats()
    assert found["kvflow_requests_total",] == 6
    assert found["kvflow_tier_reused_tokens_total", "host"] == 99
    assert found["kvflow_tier_read_bytes_total", "host"] == stats.tiers["host"].bytes_read > 0
    evictions = stats.tiers["device"].groups["window_32"].evictions
    assert found["kvflow_group_evictions_total", "window_32", "device"] == evictions > 0
    assert found["kvflow_transitions_total", "released", "drained", "draining"] == 6
    assert found["kvflow_transitions_total", "draining", "fail", "decode"] == 0
    assert scrape(registry)["kvflow_requests_total",] == 6  # A closed manager keeps its totals.


async def test_a_scrape_from_another_thread_reads_on_the_loop(monkeypatch):
    async with kvflow.KVCacheManager(CONFIG) as manager:
        registry, readers, stats = registered(manager, timeout=60), set(), manager.stats
        monkeypatch.setattr(manager, "stats", lambda: readers.add(threading.get_ident()) or stats())
        async with manager.request([1, 2]):
            found = await asyncio.to_thread(scrape, registry)
    assert found["kvflow_live_requests", "prefill"] == 1
    assert readers == {threading.get_ident()}


async def test_a_blocked_loop_gives_the_last_figures_and_their_age():
    async with kvflow.KVCacheManager(CONFIG) as manager:
        registry = registered(manager, timeout=0.02)
        await serve(manager, [1, 2, 3])
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(scrape, registry).result()
    assert found["kvflow_requests_total",] == 0
    assert found["kvflow_stats_age_seconds",] >= 0.02


async def test_labels_stay_text_and_bad_names_are_refused():
    manager, odd = kvflow.KVCacheManager(CONFIG), 'a "model"\nwith\\odd}text'
    assert scrape(registered(manager, labels={"model": odd}))["kvflow_requests_total", odd] == 0
    for name in ("tier", "two words"):
        with pytest.raises(kvflow.InvalidArgumentError, match="cannot name a label"):
            Collector(manager, labels={name: "x"})


def test_it_must_be_made_on_a_loop():
    with pytest.raises(kvflow.InvalidStateError, match="no event loop"):
        Collector(kvflow.KVCacheManager(CONFIG))
