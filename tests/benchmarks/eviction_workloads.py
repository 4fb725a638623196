"""Seeded request streams that differ in what comes back, and when. Each is a function of a seed."""

import heapq
import itertools

import numpy as np

NOTHING = np.empty(0, np.int32)


class Writer:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def text(self, length):
        return self.random.integers(0, 128_000, max(1, int(length)), dtype=np.int32)

    def about(self, median, spread=0.8):
        return self.text(min(median * self.random.lognormal(0, spread), 8 * median))

    def zipf(self, count, skew=1.0):
        weights = np.cumsum(np.arange(1, count + 1) ** -skew)
        while True:
            yield int(np.searchsorted(weights, self.random.random() * weights[-1]))


def join(*parts):
    return np.concatenate(parts)


def interleave(writer, session, pause):
    """Starts a session per unit of time. Each yields (prompt, output), with pauses between."""
    order, due = itertools.count(), []
    for now in itertools.count():
        heapq.heappush(due, (now, next(order), session()))
        while due and due[0][0] <= now:
            time, _, turns = heapq.heappop(due)
            if (request := next(turns, None)) is not None:
                yield request
                heapq.heappush(due, (time + pause * writer.random.lognormal(), next(order), turns))


def conversation(writer, context, turns, asked, answered, *, echo=True):
    for _ in range(turns):
        prompt, output = join(context, writer.about(asked)), writer.about(answered)
        yield prompt, output
        context = join(prompt, output) if echo else prompt


def agents(seed):
    """Five tool sets. Each task calls tools in quick succession, and then never returns."""
    writer = Writer(seed)
    tools, choice = [writer.about(2000, 0.4) for _ in range(5)], writer.zipf(5)

    def task():
        return conversation(writer, tools[next(choice)], writer.random.integers(2, 20), 400, 60)

    return interleave(writer, task, pause=2)


def documents(seed):
    """A long document gets a few questions, and is then dropped."""
    writer = Writer(seed)

    def reading():
        document = writer.about(8000, 0.6)
        for _ in range(writer.random.geometric(0.25)):
            yield join(document, writer.about(150)), writer.about(100)

    return interleave(writer, reading, pause=10)


def chat(seed):
    """Small prompts and few turns."""
    writer = Writer(seed)

    def talk():
        return conversation(writer, NOTHING, writer.random.geometric(0.35), 40, 80)

    return interleave(writer, talk, pause=300)


def reasoning(seed):
    """Long outputs, which the next turn leaves out."""
    writer = Writer(seed)

    def talk():
        return conversation(writer, NOTHING, writer.random.geometric(0.4), 500, 800, echo=False)

    return interleave(writer, talk, pause=40)


def system_prompts(seed):
    """A thousand system prompts of Zipf popularity, each followed by text of its own."""
    writer = Writer(seed)
    prompts = [writer.about(1200) for _ in range(1000)]
    for index in writer.zipf(len(prompts)):
        yield join(prompts[index], writer.about(150)), writer.about(30)


def scans(seed):
    """Chat, interrupted by bursts of long prompts that are used once."""
    writer, talk = Writer(seed + 1), chat(seed)
    while True:
        yield from itertools.islice(talk, 1500)
        for _ in range(40):
            yield writer.about(5000), writer.text(1)


def loop(seed):
    """The same hundred documents, in the same order, again and again."""
    writer = Writer(seed)
    for document in itertools.cycle([writer.about(2500, 0.3) for _ in range(100)]):
        yield join(document, writer.about(50)), writer.text(1)


def twice(seed):
    """Each prompt returns exactly once, so that having returned is a reason to evict it."""
    writer = Writer(seed)
    return interleave(writer, lambda: conversation(writer, NOTHING, 2, 1500, 30), pause=30)


def changing(seed):
    """The mix changes at a stroke, after every five million tokens."""
    mixes = (system_prompts, twice, agents, chat, documents)
    for phase, mix in enumerate(itertools.cycle(mixes)):
        yield from first_tokens(mix(seed + phase), 5_000_000)


def first_tokens(requests, tokens):
    for prompt, output in requests:
        yield prompt, output
        if (tokens := tokens - len(prompt) - len(output)) <= 0:
            return


WORKLOADS = {
    workload.__name__: workload
    for workload in (
        agents,
        documents,
        chat,
        reasoning,
        system_prompts,
        scans,
        loop,
        twice,
        changing,
    )
}
