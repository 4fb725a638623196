"""The scheduler's half of the vLLM connector."""

import pytest
from connector_kit import BLOCK, Pool, hashes, request

from kvflow.integrations.vllm.jobs import Answer, Plan
from kvflow.integrations.vllm.planner import Planner

TABLE = list(range(100, 200))


@pytest.fixture
def pool():
    return Pool()


@pytest.fixture
def planner(pool):
    return Planner(pool, block_size=BLOCK, ranks=2, loads=True, saves=True)


def step(planner, *scheduled):
    plan = planner.plan({one.request_id: tokens for one, tokens in scheduled}, lambda _: TABLE)
    for one, tokens in scheduled:
        one.num_computed_tokens += tokens
    return plan


def answer(planner, job, *blocks):
    planner.hear([Answer(job.number, count) for count in blocks])


def loading(planner, one, blocks):
    assert planner.match(one, 0) is None
    answer(planner, step(planner).lookups[0], blocks, blocks)
    planner.allocated(one, TABLE, planner.match(one, 0))
    return step(planner).loads[one.request_id]


def test_a_hit_waits_for_every_rank_and_is_the_shortest_of_theirs(planner):
    one = request("a", 10 * BLOCK + 1)
    assert planner.match(one, 2 * BLOCK) is None
    [lookup] = step(planner).lookups
    answer(planner, lookup, 9)
    assert planner.match(one, 2 * BLOCK) is None
    assert step(planner) == Plan()
    answer(planner, lookup, 6)
    assert planner.match(one, 7 * BLOCK) == 0
    assert planner.match(one, 2 * BLOCK) == 4 * BLOCK

    planner.allocated(one, TABLE, 4 * BLOCK)
    load = step(planner).loads["a"]
    assert (load.hashes, load.block_ids) == (b"".join(hashes("a", 6)), (102, 103, 104, 105))


def test_the_last_token_is_always_left_to_compute(planner):
    planner.match(request("a", 4 * BLOCK), 0)
    assert step(planner).lookups[0].blocks == 3


@pytest.mark.parametrize(
    ("one", "local"),
    [
        (request("short", BLOCK), 0),
        (request("all in vLLM", 3 * BLOCK + 1), 3 * BLOCK),
        (request("wants prompt logprobs", 9 * BLOCK, skip_reading_external_kv=True), 0),
    ],
)
def test_a_request_with_nothing_to_gain_does_not_wait(planner, one, local):
    assert planner.match(one, local) == 0
    assert step(planner) == Plan()


def test_a_failed_load_is_not_tried_again_until_a_preemption(planner):
    one = request("a", 5 * BLOCK)
    loading(planner, one, 4)
    assert planner.match(one, 0) == 0
    one.num_preemptions = 1
    assert planner.match(one, 0) is None


def test_a_save_holds_its_blocks_past_the_request_until_every_rank_has_copied(planner, pool):
    one = request("a", 5 * BLOCK)
    planner.allocated(one, TABLE, 0)
    [first] = step(planner, (one, 2 * BLOCK + 3)).saves
    [second] = step(planner, (one, BLOCK)).saves
    planner.finished(one, TABLE, failed=False)
    answer(planner, second, 3, 3)
    answer(planner, first, 0)
    assert (pool.held, planner.saving) == ([100, 101], True)
    answer(planner, first, 2)
    assert (pool.held, planner.saving) == ([], False)


def test_generated_tokens_are_saved_in_runs_and_at_the_end_without_those_in_flight(planner):
    one = request("a", 1)
    planner.allocated(one, TABLE, 0)
    saves = []
    for _ in range(20 * BLOCK):
        one.block_hashes = hashes("a", one.num_tokens // BLOCK)
        saves += step(planner, (one, 1)).saves
        one.num_tokens += 1
    one.num_in_flight_tokens = 1
    planner.finished(one, TABLE, failed=False)
    assert [save.blocks for save in saves + step(planner).saves] == [16, 19]


def test_draft_tokens_are_not_saved(planner):
    one = request("a", 2 * BLOCK - 1)
    planner.allocated(one, TABLE, 0)
    assert step(planner, (one, 2 * BLOCK + 3)).saves[0].blocks == 1


def test_a_request_aborted_during_its_load_saves_nothing(planner, pool):
    one = request("a", 5 * BLOCK)
    loading(planner, one, 4)
    one.num_computed_tokens = 4 * BLOCK
    planner.finished(one, TABLE, failed=False)
    assert (step(planner), pool.held) == (Plan(), [])


def test_an_answer_for_an_aborted_request_does_not_reach_the_next_of_that_id(planner):
    planner.match(first := request("a", 5 * BLOCK), 0)
    [lookup] = step(planner).lookups
    planner.finished(first, [], failed=False)
    planner.match(second := request("b", 5 * BLOCK, request_id="a"), 0)
    answer(planner, lookup, 4, 4)
    assert planner.match(second, 0) is None


def test_a_clear_voids_lookups_unsent_saves_and_the_kv_of_running_requests(planner, pool):
    waiting, ended, running = (request(name, 5 * BLOCK) for name in "abc")
    planner.match(waiting, 0)
    planner.allocated(ended, TABLE, 0)
    planner.allocated(running, TABLE, 0)
    answer(planner, step(planner, (ended, 1)).lookups[0], 4, 4)
    ended.num_computed_tokens = 2 * BLOCK
    planner.finished(ended, TABLE, failed=False)
    assert pool.held

    planner.clear()
    assert (planner.clearing, pool.held) == (True, [])
    assert step(planner, (running, 5 * BLOCK)) == Plan(clear=True)
    assert (planner.clearing, planner.match(waiting, 0)) == (False, None)


@pytest.mark.parametrize("loads", [False, True])
def test_a_producer_only_saves_and_a_consumer_only_loads(pool, loads):
    planner = Planner(pool, block_size=BLOCK, ranks=1, loads=loads, saves=not loads)
    planner.match(one := request("a", 5 * BLOCK), 0)
    plan = step(planner, (one, 5 * BLOCK))
    assert (bool(plan.lookups), bool(plan.saves)) == (loads, not loads)
