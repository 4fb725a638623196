"""The connector's two halves under a toy engine, over real tiers."""

import itertools
import random
import time
from unittest import mock

import pytest
import servers
from connector_kit import BLOCK, MODELS, content, hashes, request, running

from kvflow.errors import ConfigError, StoreError

TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
each_model = pytest.mark.parametrize("groups", MODELS.values(), ids=MODELS)


@pytest.fixture
def disk(tmp_path):
    return {"disk_path": str(tmp_path / "pages"), "disk_size": "8MiB"}


@pytest.fixture
def server():
    with servers.server() as server:
        yield server


def pages(count):
    return f"{count * BLOCK} tokens"


@each_model
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_prefix_comes_back_from_the_host_and_after_a_restart_from_the_disk(groups, ranks, disk):
    with running(groups, ranks=ranks, **disk) as engine:
        assert [engine.run("a", 8), engine.run("b", 8), engine.run("a", 12)] == [0, 0, 8]
        assert engine.figures["hit_tokens"] == {"host": 8 * BLOCK, "disk": 0}
    with running(groups, ranks=ranks, **disk) as engine:
        assert [engine.run("b", 8), engine.run("a", 14), engine.run("b", 8)] == [8, 12, 8]
        assert engine.figures["hit_tokens"] == {"host": 8 * BLOCK, "disk": 20 * BLOCK}


def test_a_recurrent_model_resumes_only_where_a_state_was_kept_and_then_keeps_one_there():
    with running(MODELS["recurrent"]) as engine:
        engine.run("a", 8)
        shorter = request("a", 6)
        assert engine.admit(shorter) == 0
        assert shorter.shared_prefix_boundary == 6 * BLOCK
        engine.finish(shorter)


def test_only_a_windows_own_blocks_are_loaded():
    with running(MODELS["window"]) as engine:
        engine.run("a", 10)
        engine.run("a", 10)
        page_bytes = engine.tiers.slot_bytes
        assert engine.figures["read_bytes"]["host"] == (10 + 2) * page_bytes


@each_model
def test_a_miss_is_known_at_once_with_a_host_and_a_disk(groups, disk):
    with running(groups, **disk) as engine:
        engine.run("a", 8)
    with running(groups, ranks=1, **disk) as engine:
        assert engine.planner.match(request("cold", 8), 0) == 0
        assert engine.planner.match(request("a", 12), 8 * BLOCK) == 0
        assert engine.planner.match(request("a", 12), 0) is None


def test_what_the_disk_has_evicted_becomes_a_miss_that_is_known_at_once(disk):
    with running(host_size=pages(8), **disk | {"disk_size": "256KiB"}) as engine:
        for name in range(20):
            engine.run(name, 8)
        assert engine.figures["evictions"]["disk"] > 64
        assert engine.planner.match(request(0, 8), 0) == 0
        assert engine.run(18, 8) == 8


def test_a_request_waits_for_pages_that_are_on_their_way_to_the_host():
    with running() as engine:
        engine.admit(first := request("a", 4))
        engine.compute(first, first.num_tokens)
        engine.finish(first)
        assert engine.run("a", 4) == 4


@pytest.mark.parametrize("failed", [False, True])
def test_generated_tokens_are_saved_in_runs_and_at_a_good_end(failed):
    with running() as engine:
        engine.admit(one := request("a", 22, num_prompt_tokens=2 * BLOCK + 1))
        held = []
        for blocks in (2, 17, 18, 22):
            engine.compute(one, blocks * BLOCK)
            held.append(engine.tiers.host.pages)
        engine.finish(one, failed)
        engine.settle()
        assert (held, engine.run("a", 22)) == ([2, 2, 18, 18], 18 if failed else 22)


def test_a_prefix_longer_than_the_host_tier_keeps_its_start_there_and_all_on_the_disk(disk):
    with running(host_size=pages(6)) as engine:
        assert [engine.run("a", 20), engine.run("a", 20)] == [0, 6]
    with running(host_size=pages(6), **disk) as engine:
        assert [engine.run("a", 20), engine.run("a", 20)] == [0, 20]


@pytest.mark.parametrize(
    ("role", "fields", "restored"),
    [
        ("kv_producer", {}, [0, 0]),
        ("kv_consumer", {}, [0, 0]),
        ("kv_both", {"resumable": True}, [0, 0]),
        ("kv_both", {"skip_reading_external_kv": True}, [0, 0]),
    ],
)
def test_roles_and_requests_that_take_no_part(role, fields, restored):
    with running(role=role) as engine:
        assert [engine.run("a", 4, **fields) for _ in range(2)] == restored


@each_model
def test_a_page_that_one_rank_has_damaged_is_computed_and_stored_again(groups, disk, tmp_path):
    with running(groups, ranks=2, **disk) as engine:
        engine.run("a", 4)
    [path] = tmp_path.glob("pages/*rank-1*/kvflow.pages")
    page = content(1, 0, hashes("a", 4)[-1])[0].tobytes()
    path.write_bytes(path.read_bytes().replace(page, bytes(len(page))))
    for restored in (0, 4):
        with running(groups, ranks=2, **disk) as engine:
            assert engine.run("a", 4) == restored
            assert engine.figures["errors"]["disk"] == (not restored)


def test_a_remote_tier_is_shared_by_equal_instances_alone(server):
    with running(ranks=2, remote_url=server.url) as engine:
        engine.run("a", 4)
    for options, blocks in [({"ranks": 2}, 4), ({}, 0), ({"ranks": 2, "identity": "other"}, 0)]:
        with running(remote_url=server.url, **options) as engine:
            assert engine.run("a", 4) == blocks
            assert engine.figures["hit_tokens"]["remote"] == blocks * BLOCK


def test_a_clear_covers_the_disk_running_saves_and_running_requests(disk):
    with running(ranks=2, **disk) as engine:
        engine.run("a", 4)
        engine.admit(one := request("b", 8))
        engine.compute(one, 4 * BLOCK)
        engine.tiers.clear()
        engine.compute(one, one.num_tokens)
        engine.finish(one)
        assert [engine.probe("a", 4), engine.probe("b", 8), engine.run("c", 4)] == [0, 0, 0]
    with running(ranks=2, **disk) as engine:
        assert [engine.run(name, 4) for name in "abc"] == [0, 0, 4]


def test_a_clear_reaches_other_instances(server):
    with running(remote_url=server.url) as first, running(remote_url=server.url) as second:
        assert [first.run("a", 4), second.run("a", 4)] == [0, 4]
        first.tiers.clear()
        first.run("b", 4)
        assert [second.run("b", 4), second.run("a", 4)] == [4, 0]


def test_pages_that_a_clear_could_not_reach_are_not_served_later(server):
    with running(remote_url=server.url) as engine:
        engine.run("a", 4)
        server.call("ACL", "SETUSER", "default", "-@write")
        engine.tiers.clear()
        assert [engine.run("a", 4), engine.run("a", 4)] == [0, 4]
        assert engine.figures["hit_tokens"] == {"host": 4 * BLOCK, "remote": 0}


def test_a_reset_finds_no_block_held_by_a_running_save():
    with running() as engine:
        engine.admit(one := request("a", 4))
        engine.tiers.hear, unheard = (reports := []).extend, engine.tiers.hear
        engine.compute(one, one.num_tokens)
        engine.finish(one)
        assert engine.planner.will_free_blocks
        with engine.planner.holding_nothing():
            assert engine.cache.in_use == 0
        assert engine.cache.in_use == 4
        engine.tiers.hear = unheard
        unheard(reports)


@pytest.mark.parametrize("end", [None, "release", "expiry"])
def test_a_lease_keeps_a_prefix_on_the_host_until_it_ends(end):
    with running(host_size=pages(12)) as engine:
        engine.planner.hinted(one := request("kept", 4), "first", [], {"chat": 300})
        engine.admit(one)
        engine.compute(one, one.num_tokens)
        engine.finish(one)
        engine.settle()
        if end == "release":
            engine.planner.hinted(request("other", 1), "second", ["chat"], {})
        if end == "expiry":
            engine.tiers.leases.expire(time.monotonic() + 301)
        for name in range(6):
            engine.run(name, 4)
        assert engine.probe("kept", 4) == (0 if end else 4)


def test_a_save_waits_for_slots_in_transfer_and_does_not_take_leased_ones():
    with running(host_size=pages(8)) as engine:
        requests = [request(name, 4) for name in ("kept", "b", "c")]
        engine.planner.hinted(requests[0], "first", [], {"chat": 300})
        for one in requests:
            engine.admit(one)
        for batch in (requests[:1], requests[1:]):
            engine.tiers.hear, hear = (reports := []).extend, engine.tiers.hear
            for one in batch:
                engine.compute(one, one.num_tokens)
            engine.tiers.hear = hear
            hear(reports)
            for one in batch:
                engine.finish(one)
            engine.settle()
        assert [engine.probe(name, 4) for name in ("kept", "b", "c")] == [4, 0, 4]


@pytest.mark.parametrize("ended", [False, True])
def test_of_the_saves_that_wait_for_room_one_tries_in_a_step_and_all_arrive(ended, disk):
    with running(host_size=pages(4), **disk) as engine:
        requests = [request(name, 4) for name in range(12)]
        for one in requests:
            engine.admit(one)
        engine.tiers.hear, hear = (reports := []).extend, engine.tiers.hear
        for one in requests:
            engine.compute(one, one.num_tokens)
        for one in requests if ended else []:
            engine.finish(one)
        decoding = {one.request_id: 0 for one in requests}
        engine.step(decoding)
        with mock.patch.object(engine.prefixes, "of", wraps=engine.prefixes.of) as tries:
            engine.step(decoding)
        engine.tiers.hear = hear
        hear(reports)
        for one in [] if ended else requests:
            engine.finish(one)
        engine.settle()
        assert tries.call_count == 1
        assert [engine.probe(name, 4) for name in range(12)] == [4] * 12


def test_the_adaptive_policy_keeps_prefixes_that_return_through_a_flood_of_others():
    restored = dict.fromkeys(["lru", "adaptive"], 0)
    for policy in restored:
        with running(host_size=pages(96), eviction=policy) as engine:
            for number in range(600):
                restored[policy] += engine.run(f"once {number}" if number % 3 else number % 24, 8)
    assert restored["adaptive"] > restored["lru"] + 400


def prefill(engine, name, blocks):
    """It answers while the pages are still on their way."""
    engine.admit(one := request(name, blocks, kv_transfer_params=TO_PREFILL))
    engine.compute(one, one.num_tokens)
    return engine.finish(one)


@each_model
def test_a_decoder_waits_for_a_prefill_instances_pages(groups, server):
    options = {"remote_url": server.url, "handoff_timeout": 60}
    with (
        running(groups, host_size=pages(4), **options) as first,
        running(groups, **options) as second,
    ):
        one = request("a", 12, kv_transfer_params=prefill(first, "a", 12))
        # The prefill instance can only go on with its next step.
        second.until(lambda: second.planner.match(one, 0) is not None or second.steps > 20)
        assert second.planner.match(one, 0) is None
        first.settle()
        assert second.admit(one) == 12
        second.finish(one)
        second.settle()
        assert second.figures["handoffs"] == {"whole": 1}


def test_a_prefill_instance_sends_again_what_the_store_has_lost(server):
    with running(remote_url=server.url) as first, running(remote_url=server.url) as second:
        first.run("a", 4)
        server.call("FLUSHALL")
        assert second.run("a", 4, kv_transfer_params=prefill(first, "a", 4)) == 4


@each_model
def test_a_prompt_whose_end_fills_the_host_tier_is_handed_off_again(groups, server):
    options = {"remote_url": server.url, "handoff_timeout": 600}
    with (
        running(groups, host_size=pages(4), **options) as first,
        running(groups, **options) as second,
    ):
        first.run("a", 12)
        server.call("FLUSHALL")
        params = prefill(first, "a", 12)
        first.settle()
        assert second.run("a", 12, kv_transfer_params=params) == 12


@pytest.mark.parametrize("fault", ["store down", "pages lost", "other model", "other hashes"])
def test_a_decoder_computes_what_does_not_come(fault, server):
    patience = 0.05 if fault == "pages lost" else 600
    options = {"remote_url": server.url, "handoff_timeout": patience}
    identity = "other" if fault == "other model" else "model"
    with running(**options) as first, running(identity=identity, **options) as second:
        params = prefill(first, "a", 4)
        first.settle()
        server.kill() if fault == "store down" else server.call("FLUSHALL")
        name = "b" if fault == "other hashes" else "a"
        assert second.run(name, 4, kv_transfer_params=params) == 0
        assert second.figures["handoffs"] == {"incomplete": 1}


@pytest.mark.parametrize("tokens", [None, "64", -5, 1 << 80, [], 1.5, True])
def test_a_clients_odd_params_fail_no_request(tokens, server):
    with running(remote_url=server.url, handoff_timeout=0.01) as engine:
        params = prefill(engine, "a", 2) | {"kvflow_tokens": tokens}
        assert engine.run("b", 4, kv_transfer_params=params) == 0
        assert engine.run("b", 4, kv_transfer_params=tokens) == 4


@each_model
def test_overlapping_requests_in_small_tiers_get_the_right_bytes(groups, disk):
    rng, live, restored = random.Random(0), [], 0
    options = disk | {"disk_size": "512KiB", "host_size": pages(16)}
    with running(groups, ranks=2, **options) as engine:
        for _ in range(150):
            if len(live) < 3:
                live.append(request(rng.randrange(12), rng.choice([4, 8, 10])))
                restored += engine.admit(live[-1])
            one = rng.choice(live)
            end = min(one.num_tokens, one.num_computed_tokens + 4 * BLOCK)
            engine.compute(one, end)
            if rng.random() < 0.6:  # Or how much is saved would depend on the machine alone.
                engine.settle()
            if end == one.num_tokens or rng.random() < 0.1:
                live.remove(one)
                engine.finish(one)
            if rng.random() < 0.02:
                engine.tiers.clear()
        for one in live:
            engine.finish(one)
    assert restored > 0


def test_ranks_share_each_size_and_have_a_folder_each(disk, tmp_path):
    with running(ranks=2, host_size=pages(100), **disk) as engine:
        assert engine.tiers.slots == 100
        assert engine.figures["capacity_bytes"]["disk"] == 8 << 20
        assert len(list(tmp_path.glob("pages/*"))) == 2
    with pytest.raises(ConfigError, match="host_size is too small"), running(host_size=100):
        pass


def test_a_folder_that_another_engine_or_number_of_ranks_uses_is_refused(disk):
    with running(**disk):
        for ranks, message in zip(itertools.count(1), ["cannot be opened", "rank-0-of-1"]):
            with pytest.raises(StoreError, match=message), running(ranks=ranks, **disk):
                pass
