"""The native books against a model that keeps whole prefixes in a dict and scans it."""

import asyncio
import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from rigs import config_of

import kvflow
from kvflow.testing import FakeEngine

BLOCK, PAGES = 3, 12
TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=12)


def blocks(tokens):
    return -(-tokens // BLOCK)


class NaiveBooks:
    """A page is named by the tokens up to its end. `unused` is in eviction order."""

    def __init__(self):
        self.users, self.unused = {}, []

    def holds(self, prefix):
        return prefix in self.users or prefix in self.unused

    def source(self, prompt):
        """The longest hit, and the pages that could give its last tokens."""
        for length in range(len(prompt) - 1, 0, -1):
            found = [
                page
                for page in [*self.users, *self.unused]
                if page[:length] == prompt[:length] and blocks(len(page)) == blocks(length)
            ]
            if found:
                return length, found
        return 0, []

    def pin(self, prefix):
        if prefix in self.unused:
            self.unused.remove(prefix)
        self.users[prefix] = self.users.get(prefix, 0) + 1

    def unpin(self, prefix):
        self.users[prefix] -= 1
        if not self.users[prefix]:
            del self.users[prefix]
            self.unused.append(prefix)

    def publish(self, prefix):
        start = (blocks(len(prefix)) - 1) * BLOCK
        if not self.holds(prefix):
            shorter = [prefix[:end] for end in range(start + 1, len(prefix))]
            self.unused = [page for page in self.unused if page not in shorter]
        self.pin(prefix)


class Request:
    def __init__(self, cache, tokens, reused):
        self.cache, self.tokens, self.committed = cache, tokens, reused

    def whole(self):
        return [self.tokens[:end] for end in range(BLOCK, self.committed + 1, BLOCK)]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.runner = asyncio.Runner()
        self.manager = kvflow.KVCacheManager(config_of(block=BLOCK, pages=PAGES))
        self.runner.run(self.manager.__aenter__())
        self.engine, self.naive, self.requests = FakeEngine(self.manager), NaiveBooks(), []

    def teardown(self):
        self.runner.run(self.manager.__aexit__(None, None, None))
        self.runner.close()

    def private_pages(self):
        return sum(request.committed % BLOCK > 0 for request in self.requests)

    def promised(self):
        owed = sum(blocks(len(one.tokens)) - len(one.whole()) for one in self.requests)
        return len(self.naive.users) + owed

    def make_room(self, pages, spared=None):
        naive = self.naive
        while len(naive.users) + len(naive.unused) + self.private_pages() + pages > PAGES:
            victim = next((page for page in naive.unused if page != spared), spared)
            naive.unused = [page for page in naive.unused if page[: len(victim)] != victim]

    @rule(prompt=TOKENS, generated=st.lists(st.integers(0, 1), max_size=5))
    def acquire(self, prompt, generated):
        naive, prompt = self.naive, tuple(prompt)
        reused, sources = naive.source(prompt)
        request = Request(None, (*prompt, *generated), reused)
        shared = sum(page in naive.users for page in request.whole())
        fits = self.promised() + blocks(len(request.tokens)) - shared <= PAGES

        async def attempt():
            request.cache = cache = self.manager.create(prompt, max_new_tokens=len(generated))
            if cache.try_resume():
                assert (cache.state, cache.reused_tokens) == ("prefill", reused)
                return True
            await cache.release_resources()
            return False

        assert self.runner.run(attempt()) == fits
        if not fits:
            return
        for page in request.whole():
            naive.pin(page)
        if reused % BLOCK:
            # Of equally good sources, the books copy the one that sorts next to the prompt.
            wanted = prompt[: min(len(prompt) - 1, blocks(reused) * BLOCK - 1)]
            source = max((page for page in sources if page < wanted), default=min(sources))
            if source in naive.unused:
                naive.unused.append(naive.unused.pop(naive.unused.index(source)))
            self.make_room(1, spared=source)
        self.requests.append(request)

    @precondition(lambda self: self.requests)
    @rule(pick=st.integers(0, 9), count=st.integers(1, 9))
    def step(self, pick, count):
        request = self.requests[pick % len(self.requests)]
        end, before = min(request.committed + count, len(request.tokens)), request.whole()
        self.make_room(blocks(end) - blocks(request.committed))
        self.runner.run(self.engine.feed(request.cache, request.tokens[:end], chunk=count))
        request.committed = end
        for page in request.whole()[len(before) :]:
            self.naive.publish(page)

    @precondition(lambda self: self.requests)
    @rule(pick=st.integers(0, 9))
    def release(self, pick):
        naive, request = self.naive, self.requests.pop(pick % len(self.requests))
        self.runner.run(request.cache.release_resources())
        pages, tail = request.whole(), request.tokens[: request.committed]
        covered = naive.source((*tail, None))[0] == len(tail)
        if len(tail) % BLOCK and not covered:
            naive.publish(tail)
            pages.append(tail)
        for page in reversed(pages):
            naive.unpin(page)

    @invariant()
    def the_books_agree(self):
        self.manager.audit()
        device, naive = self.manager.stats().tiers["device"], self.naive
        assert device.pages_in_use == len(naive.users) + self.private_pages()
        assert device.pages == device.pages_in_use + len(naive.unused)
        assert self.manager.free_pages() == {"full": PAGES - self.promised()}

        async def probe():
            for page in itertools.chain(naive.users, naive.unused):
                assert await self.manager.probe((*page, 7)) == len(page)

        self.runner.run(probe())


TestTheBooksAgreeWithANaiveModel = Machine.TestCase
TestTheBooksAgreeWithANaiveModel.settings = settings(
    max_examples=40, stateful_step_count=50, deadline=None, derandomize=True, database=None
)
