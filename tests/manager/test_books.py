"""The native books by themselves: what a request waits for, and what they count."""

import pytest

from kvflow._native import core
from kvflow.errors import InvalidArgumentError

BLOCK, PAGE = 4, 64
DEVICE, HOST = 0, 1
DONE = core.Outcome.DONE
FULL, STATE = core.Group(PAGE, core.FullAttention()), core.Group(PAGE, core.RecurrentState())
WINDOW = core.Group(PAGE, core.SlidingWindow(6, 0))


def books_of(*groups, pages=8, host_pages=0, stores=False, partitions=None, eviction="lru"):
    device, host = (core.Geometry(n, PAGE, [1] * len(groups)) for n in (pages + 1, host_pages))
    if partitions:
        device = core.Geometry.partitioned(partitions, PAGE)
    ahead = 4 * PAGE if partitions else 0
    settings = core.Settings(BLOCK, 0, list(groups), device, host, ahead, stores, eviction, True)
    return core.Books(settings)


def end_copies(books):
    while batches := books.take_orders():
        for ticket, *_ in batches:
            books.finish(ticket, True)


def done(books, attempt):
    for _ in range(10):
        outcome = attempt()
        end_copies(books)
        if outcome is DONE:
            return
    raise AssertionError(outcome)


def admitted(books, tokens, read_only=False):
    sequence = books.open(b"", tokens, [], len(tokens), len(tokens))
    sequence.read_only = read_only
    done(books, lambda: books.admit(sequence, [0] * len(sequence.held()), len(tokens)))
    books.arrive(sequence, True)
    return sequence


def computed(books, tokens, fence=0):
    sequence = admitted(books, tokens)
    rows, rest = core.Rows([sequence]), tokens[sequence.committed :]
    done(books, lambda: books.reserve(rows, len(rest)))
    books.commit_one(sequence, rest, fence, True)
    end_copies(books)
    return sequence


def serve(books, first, length):
    books.release(computed(books, list(range(first, first + length))))
    books.audit()


def evictions(books, tier, group=0):
    return books.usage(tier, group)[2]


@pytest.mark.parametrize("awaited", [False, True])
def test_held_pages_outlast_their_request(awaited):
    books = books_of(FULL)
    sequence = computed(books, list(range(10)))
    ticket = books.hold_pages(sequence, awaited)
    assert books.waiting(sequence) == books.busy(sequence) == (ticket if awaited else 0)
    books.release(sequence)
    assert books.usage(DEVICE, 0)[1] == 3
    books.finish(ticket, True)
    assert books.usage(DEVICE, 0)[1] == 0
    books.audit()


def test_a_request_is_busy_until_its_last_commit_and_every_awaited_fence_end():
    books = books_of(FULL)
    fences = [books.open_fence() for _ in range(3)]
    sequence = computed(books, list(range(10)), fences[0])
    assert books.busy(sequence)
    assert not books.waiting(sequence)
    for fence in (*fences[1:], 0):
        books.await_fence(sequence, fence)
    for fence in reversed(fences):
        assert books.busy(sequence) == fence
        books.finish(fence, True)
    assert not books.busy(sequence)


@pytest.mark.parametrize("groups", [[FULL], [FULL, STATE], [WINDOW]])
def test_a_reader_brings_its_last_block_and_its_state_to_the_device(groups):
    books, tokens = books_of(*groups, host_pages=64), list(range(10))
    for first in (0, 100, 200, 300, 400):
        serve(books, first, 10)
    readers = [admitted(books, tokens, read_only=True) for _ in range(2)]
    assert [reader.reused for reader in readers] == [[0, 10, 0], [10, 0, 0]]
    with pytest.raises(InvalidArgumentError, match="cannot reserve"):
        books.reserve(core.Rows(readers[:1]), 0)
    for reader in readers:
        books.audit()
        books.release(reader)
    assert admitted(books, [*tokens, 7]).reused == [10, 0, 0]


def test_pages_that_go_with_an_evicted_state_count_as_evicted():
    books = books_of(FULL, STATE)
    for first in range(0, 1000, 100):
        serve(books, first, 10)
        assert books.usage(DEVICE, 0)[0] + evictions(books, DEVICE) == 3 * (first // 100 + 1)
    before = evictions(books, DEVICE)
    books.clear()
    assert books.sweep(1000)
    assert evictions(books, DEVICE) == before > 0


def test_a_superseded_last_block_is_no_eviction():
    books = books_of(FULL)
    for length in (5, 6, 7):
        serve(books, 0, length)
    assert books.usage(DEVICE, 0)[:3] == (2, 0, 0)


def test_pages_that_leave_memory_unwritten_are_counted():
    books = books_of(FULL, stores=True)
    books.set_shedding(True)
    for first in (0, 100, 200):
        serve(books, first, 16)
    assert books.skipped_writes == 4
    books.clear()
    assert books.sweep(1000)
    assert books.skipped_writes == 4


def probe(books, first, length):
    sequence = books.open(b"", list(range(first, first + length)), [], length, length)
    found = books.probe(sequence, length)
    books.release(sequence)
    return found


def sleep(books):
    books.set_limit(DEVICE, 1)
    done(books, lambda: books.vacate_end(DEVICE, 1000) and DONE)
    books.audit()


def test_a_slot_that_changes_group_is_ordered_zeroed_before_a_reserve_gets_it():
    books = books_of(FULL, FULL, pages=2)
    sequence = computed(books, [1])
    first = [books.page_table(sequence, group)[0] for group in (0, 1)]
    books.release(sequence)
    books.clear()
    assert books.sweep(1000)
    sequence = computed(books, [2])
    assert [books.page_table(sequence, group)[0] for group in (0, 1)] == first

    books = books_of(FULL, STATE, pages=3)
    readers = [admitted(books, [number]) for number in range(3)]
    for reader in readers[1:]:
        books.release(reader)
    assert books.reserve(core.Rows(readers[:1]), 1) is core.Outcome.BUSY
    [(ticket, route, moves, _, zeros)] = books.take_orders()
    assert (route, memoryview(moves).cast("i").tolist(), zeros) == (0, [0, -1, 3], True)
    books.finish(ticket, True)
    assert books.reserve(core.Rows(readers[:1]), 1) is DONE


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
def test_emptying_the_device_keeps_the_heads_of_the_latest_prefixes(eviction):
    books = books_of(FULL, pages=24, host_pages=10, eviction=eviction)
    for first in (0, 100, 200):
        serve(books, first, 32)
    for _ in range(2):
        sleep(books)
        assert books.usage(DEVICE, 0)[0] == 0
        books.set_limit(DEVICE, 25)
        assert [probe(books, first, 32) for first in (0, 100, 200)] == [0, 8, 32]
        books.release(admitted(books, list(range(200, 216))))
        serve(books, 200, 32)


def test_a_request_is_in_the_way_of_a_limit_that_its_slots_lie_past():
    books = books_of(FULL)
    low, high = (computed(books, list(range(first, first + 8))) for first in (0, 100))
    books.set_limit(DEVICE, 3)
    assert [books.in_the_way(one, DEVICE) for one in (low, high)] == [False, True]
    assert not books.in_the_way(high, HOST)


def test_a_new_scope_gives_new_keys():
    books = books_of(FULL)
    one, other = (books.open(scope, list(range(8)), [], 8, 8) for scope in (b"old", b"new"))
    assert books.block_keys(one, 2).tolist() != books.block_keys(other, 2).tolist()
    one.scope = b"new"
    assert books.block_keys(one, 2).tolist() == books.block_keys(other, 2).tolist()


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
@pytest.mark.parametrize("host_pages", [0, 200])
def test_each_partition_gives_up_only_its_own_slots(host_pages, eviction):
    books = books_of(FULL, STATE, partitions=[41, 4], host_pages=host_pages, eviction=eviction)
    assert [books.slack(more) for more in ([0, 0], [39, 0], [0, 4])] == [3, 1, -1]
    sequence = books.open(b"", [1], [], 1, 1)
    assert books.admit(sequence, [45, 5], 0) is core.Outcome.NO_ROOM
    assert books.shortfall == 7
    for first in range(0, 3000, 100):
        sequence = computed(books, list(range(first, first + 10)))
        assert 1 <= books.page_table(sequence, 1)[0] <= 3
        assert set(books.page_table(sequence, 0)) <= set(range(1, 41))
        books.release(sequence)
        books.audit()
    assert [books.usage(DEVICE, group)[0] for group in (0, 1)] == [40 if host_pages else 9, 3]
    sleep(books)
    assert books.slack([1, 0]) < 0
    books.set_limit(DEVICE, 44)
    assert probe(books, 2900, 10) == (10 if host_pages else 0)
    serve(books, 5000, 160)
