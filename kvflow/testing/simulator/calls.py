"""Calls that may be made on any object at any moment, because they must change nothing.

To cover a new query, or a new way to misuse a call, add a line to one of the tables.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from kvflow.batch import Batch, PendingTokens
from kvflow.cache import Cache
from kvflow.errors import AuditError, DeviceError, InvalidStateError, KVFlowError
from kvflow.manager import KVCacheManager
from kvflow.scheduler import Generation, Scheduler, Step
from kvflow.testing.simulator.instance import Instance
from kvflow.testing.simulator.streams import Stream

Table = dict[type, list[Callable[[Any], object]]]

QUERIES: Table = {
    KVCacheManager: [
        lambda manager: (manager.longest_sequence(2), manager.max_resident_sequences(1)),
        lambda manager: (manager.available_tokens(), manager.total_pages(), manager.free_pages()),
        lambda manager: manager.graph(),
        lambda manager: manager.watch(list)(),
    ],
    Cache: [
        lambda cache: (cache.why_waiting(), cache.probe(), cache.pages_to_finish()),
        lambda cache: cache.byte_ranges(),
    ],
    Batch: [lambda batch: batch.tables(0, "indptr"), len],
    Scheduler: [lambda scheduler: scheduler.stats().mean_batch_size],
    Generation: [lambda generation: generation.why_waiting()],
    Step: [len],
}
"""Every property is read too. A query may be refused, as it is in the wrong state."""

MISUSES: Table = {
    KVCacheManager: [
        lambda manager: manager.create([]),
        lambda manager: manager.create([1, -1]),
        lambda manager: manager.create([1], prefilled="no ticket"),
        lambda manager: manager.acquire([1], max_new_tokens=1 << 30),
        lambda manager: manager.add_dummy_requests(1, 1, state="released"),
        lambda manager: manager.batch([None]),
        lambda manager: manager.probe([1], salt=1),
        lambda manager: manager.prefetch([-1]),
        lambda manager: manager.keep([1], priority=-1),
        lambda manager: manager.resize("attic", 1),
        lambda manager: manager.create([1], tenant=""),
        lambda manager: manager.set_quota("c", cached=0, weight=0),
        lambda manager: manager.set_revision(1),
        lambda manager: manager.sleep(timeout=-1),
    ],
    Cache: [
        lambda cache: cache.reserve(-1, stream=Stream()),
        lambda cache: cache.reserve(1 << 30, stream=Stream()),
        lambda cache: cache.commit([-1], publish=False, stream=Stream()),
        lambda cache: cache.commit([0] * 1000, stream=Stream()),
        lambda cache: cache.limit_reuse(-1),
        lambda cache: cache.fork(max_new_tokens=-1),
        lambda cache: cache.page_table(99),
        lambda cache: cache.expect_return(-1),
    ],
    Batch: [
        lambda batch: batch.reserve([1] * (len(batch) + 1), stream=Stream()),
        lambda batch: batch.commit([0] * (len(batch) + 1), stream=Stream()),
        lambda batch: batch.advance([1] * (len(batch) + 1), stream=Stream()),
        lambda batch: batch.set_rows([*batch.caches, *batch.caches, None]),
        lambda batch: batch.add(batch.caches[0] if batch.caches else None),
        lambda batch: batch.remove(None),
    ],
    PendingTokens: [lambda pending: pending.supply([0] * 10_000)],
    Scheduler: [
        lambda scheduler: scheduler.submit([], max_new_tokens=1),
        lambda scheduler: scheduler.submit([1], max_new_tokens=1, priority=1000),
        lambda scheduler: scheduler.submit([1], max_new_tokens=1, n=0, tenant="c"),
        lambda scheduler: scheduler.__aenter__(),
    ],
    Step: [
        lambda step: step.report([0] * (len(step) + 1)),
        lambda step: step.fail("no exception"),
    ],
}
"""Each must be refused at once, with one of kvflow's errors."""

FROM_ANOTHER_THREAD: Table = {
    KVCacheManager: [
        lambda manager: manager.create([1]),
        lambda manager: manager.keep([1]),
        lambda manager: manager.clear(),
        lambda manager: manager.set_quota("a"),
        lambda manager: manager.set_revision("foreign"),
        lambda manager: manager.sleep(),
    ],
    Cache: [
        lambda cache: cache.cancel(),
        lambda cache: cache.finish(),
        lambda cache: cache.reserve(1),
        lambda cache: cache.commit([0]),
        lambda cache: cache.try_resume(),
    ],
    Batch: [lambda batch: batch.reserve(1), lambda batch: batch.advance()],
    Scheduler: [
        lambda scheduler: scheduler.submit([1], max_new_tokens=1),
        lambda scheduler: scheduler.close(),
    ],
    Generation: [lambda generation: generation.cancel()],
}
"""Each must be refused with InvalidStateError, unless there is nothing left to change."""


@cache
def _properties(kind: type) -> list[str]:
    members = inspect.getmembers(kind, lambda member: isinstance(member, property))
    return [name for name, _ in members if not name.startswith("_")]


def describe(subject: object) -> list[object]:
    """Every public property, in a form that can be compared."""
    kind: type = type(subject)
    values = [getattr(subject, name) for name in _properties(kind)]
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def observe(instance: Instance, subject: object) -> list[object]:
    """All that a call which is refused must leave as it is."""
    own = subject.stats() if isinstance(subject, Scheduler) else None
    return [instance.stats(), instance.manager.available_tokens(), own, describe(subject)]


def _refusal(call: Callable[[Any], object], subject: object) -> Exception | None:
    """What the call raises before it first waits."""
    try:
        if inspect.iscoroutine(result := call(subject)):
            with contextlib.closing(result), contextlib.suppress(StopIteration):
                result.send(None)
    except Exception as error:
        return error
    return None


def _refusal_in_a_thread(call: Callable[[Any], object], subject: object) -> Exception | None:
    errors: list[Exception | None] = []
    thread = threading.Thread(target=lambda: errors.append(_refusal(call, subject)))
    thread.start()
    thread.join()
    return errors[0]


def meddle(instance: Instance, subject: object, probability: float = 1) -> None:
    """Perhaps make one call from the tables on `subject`, and check that nothing has changed."""
    world = instance.world
    if not world.chance(probability):
        return
    table = world.random.choice((QUERIES, QUERIES, MISUSES, MISUSES, MISUSES, FROM_ANOTHER_THREAD))
    calls = next((calls for kind, calls in table.items() if isinstance(subject, kind)), None)
    if calls is None:
        return
    call, before = world.random.choice(calls), observe(instance, subject)
    name = ".".join(call.__code__.co_names[:2]) if inspect.isfunction(call) else "len"
    foreign = table is FROM_ANOTHER_THREAD
    event = "other thread" if foreign else "query" if table is QUERIES else "misuse"
    world.note(event, (type(subject).__name__, name, getattr(subject, "request_id", "")))
    error = (_refusal_in_a_thread if foreign else _refusal)(call, subject)
    over = not instance.serving or getattr(subject, "state", "") in ("draining", "released")
    if error is None and table is not QUERIES and not (foreign and over):
        raise AuditError(f"{event}: {name} was not refused")
    expected = InvalidStateError if foreign and instance.serving else KVFlowError
    if error is not None and not isinstance(error, expected):
        raise AuditError(f"{event}: {name} raised {error!r}") from error
    # Any call may be the first to find that the device has broken down, which ends every request.
    found_broken = isinstance(error, DeviceError) and instance.broken
    if observe(instance, subject) != before and not found_broken:
        raise AuditError(f"{event}: {name} changed something")
