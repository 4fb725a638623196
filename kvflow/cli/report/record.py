"""What a report remembers of a replay, in simulated seconds."""

from __future__ import annotations

from array import array

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.cli.replay.run import Observer
from kvflow.manager import KVCacheManager
from kvflow.scheduler import Generation, Scheduler, Step
from kvflow.stats import Stats

Floats = NDArray[np.float64]

STATUSES = ("decode", "prefill", "loading", "suspended", "waiting")
_MAX_SAMPLES = 1000


@attrs.frozen
class Spans:
    """Each stretch of time that a request spent in one of STATUSES."""

    request: Floats
    status: Floats
    start: Floats
    end: Floats

    def mean_counts(self, status: str, edges: Floats) -> Floats:
        """The mean number of requests in `status` between each two of the times `edges`."""

        def time_since(moments: Floats) -> Floats:
            moments = np.sort(moments[self.status == STATUSES.index(status)])
            passed = np.searchsorted(moments, edges)
            return np.asarray(passed * edges - np.append(0.0, np.cumsum(moments))[passed])

        return np.diff(time_since(self.start) - time_since(self.end)) / np.diff(edges)


class Recording(Observer):
    """However long the replay, it keeps a bounded number of samples, spread over all of it."""

    def __init__(self) -> None:
        self.samples: list[tuple[float, Stats]] = []
        self.admission_waits = array("d")
        self._spans = array("d")
        self._open: dict[int, tuple[str, float]] = {}
        self._not_started: set[int] = set()
        self._interval = 0.0

    def opened(self, manager: KVCacheManager, scheduler: Scheduler) -> None:
        self._manager = manager
        self.samples.append((0.0, manager.stats()))

    def changed(self, now: float, request: Generation) -> None:
        number, arrived, status = request.payload.number, request.payload.time, request.status
        since = now
        if number in self._open:
            before, start = self._open.pop(number)
            self._spans.extend((number, STATUSES.index(before), start, now))
        else:
            since = min(arrived, now)
            self._not_started.add(number)
        if status != "finished":
            self._open[number] = status, since
        if status in ("prefill", "decode") and number in self._not_started:
            self._not_started.remove(number)
            self.admission_waits.append(now - arrived)

    def stepped(self, now: float, step: Step) -> None:
        if now < self.samples[-1][0] + self._interval:
            return
        self.samples.append((now, self._manager.stats()))
        if len(self.samples) >= _MAX_SAMPLES:
            self.samples, self._interval = self.samples[::2], 2 * now / _MAX_SAMPLES

    def closing(self, now: float) -> None:
        self.samples.append((now, self._manager.stats()))

    def spans(self) -> Spans:
        return Spans(*np.array(self._spans).reshape(-1, 4).T)
