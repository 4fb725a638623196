"""The native books by themselves: what a request waits for, and what they count."""

import pytest

from kvflow._native import core
from kvflow.errors import InvalidArgumentError

BLOCK, PAGE = 4, 64
DEVICE, HOST = 0, 1
DONE = core.Outcome.DONE
FULL, STATE = core.Group(PAGE, core.FullAttention()), core.Group(PAGE, core.RecurrentState())
WINDOW = core.Group(PAGE, core.SlidingWindow(6, 0))


def books_of(*groups, pages=8, host_pages=0, stores=False):
    device, host = (core.Geometry(n, PAGE, [1] * len(groups)) for n in (pages + 1, host_pages))
    return core.Books(core.Settings(BLOCK, 0, list(groups), device, host, 0, stores, "lru"))


def end_copies(books):
    while batches := books.take_copies(0, 0):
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
    books.commit(rows, rest, None, fence, True)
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
    assert books.skipped_writes == 4
