"""What the actors of one seed share: the manager, the dice, the faults and the record."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from random import Random
from typing import Any

import attrs

from kvflow.config import Config
from kvflow.errors import ConfigError, DeviceError, KVFlowError, ManagerClosedError, PageLostError
from kvflow.layout.scope import Media
from kvflow.testing.checked import CheckedManager
from kvflow.testing.device import Operation
from kvflow.testing.simulator.models import random_config
from kvflow.testing.simulator.streams import Stream, StreamDevice, StreamEngine
from kvflow.testing.store import ControlledStore, StoreOperation

TICK = 0.001
"""About how long anything takes, in virtual seconds."""

_STORES = ((),) * 6 + (("disk",), ("disk",), ("remote",), ("disk", "remote"))
_DESCRIBED = [name for name in attrs.fields_dict(Config) if name not in ("device", "stream")]
_DELAYS = (0, 0, 0, 0.5, 1, 1, 2, 7)


@attrs.frozen
class Job:
    """A request: `tokens` is its prompt, and then what it will generate."""

    tokens: list[int]
    prompt_length: int
    scope: dict[str, Any]

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length]

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length


class World:
    engine: StreamEngine

    def __init__(self, seed: int) -> None:
        self.random = random = Random(seed)
        self.device = StreamDevice()
        self.streams = [Stream() for _ in range(random.randint(1, 3))]
        self.stores = [ControlledStore(name) for name in random.choice(_STORES)]
        self.manager = self._make_manager()
        self.device.late = self.chance(0.7)
        self.fault_rate = random.choice((0, 0, 0.05, 0.3))
        self.device.on_start = self._decide
        for store in self.stores:
            store.on_start = self._decide
        self.weights = 0
        """Counts the clears, each of which stands for a change of weights."""
        self.scheduled = self.chance(0.25 if self.config.admission == "guaranteed" else 0.5)
        self.closing = False
        self.record: list[tuple[float, str, object]] = []
        self.failure: BaseException | None = None
        self.tasks: dict[asyncio.Task[None], None] = {}
        self.over = asyncio.Event()
        self.repeats = 0.7
        """How often a request begins as an earlier one did."""
        self._jobs: list[Job] = []
        self._scopes = self.chance(0.3)

    def _make_manager(self) -> CheckedManager:
        while True:
            self.config, self.length = random_config(self.random, self.device, self.streams[0])
            with contextlib.suppress(ConfigError):
                return CheckedManager(self.config, self.stores)

    def describe(self) -> str:
        config = self.config
        settings = {name: getattr(config, name) for name in _DESCRIBED}
        settings |= {"stores": list(self.manager.stores), "fault_rate": self.fault_rate}
        return "\n".join(f"{name}: {value}" for name, value in settings.items())

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def note(self, event: str, detail: object = "") -> None:
        self.record.append((asyncio.get_running_loop().time(), event, detail))

    def fail(self, error: BaseException) -> None:
        if self.failure is None:
            self.failure = error
            self.note("FAILURE", repr(error))
        self.over.set()

    def delay(self) -> float:
        return TICK * self.random.choice(_DELAYS)

    def later(self, ticks: float, call: Callable[[], object]) -> asyncio.TimerHandle:
        """Within this many ticks: often just as something else happens."""
        seconds = TICK * self.random.randint(0, int(2 * ticks)) / 2
        return asyncio.get_running_loop().call_later(seconds, call)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.tasks[task] = None
        task.add_done_callback(self._ended)
        return task

    def excuses(self, error: BaseException) -> bool:
        """Whether something that this seed did explains the error."""
        if isinstance(error, PageLostError):
            return bool(self.fault_rate)
        if isinstance(error, ManagerClosedError):
            return self.closing
        return isinstance(error, DeviceError) and self.device.failure is not None

    def _ended(self, task: asyncio.Task[None]) -> None:
        del self.tasks[task]
        if not task.cancelled() and (error := task.exception()):
            if isinstance(error, KVFlowError) and self.excuses(error):
                self.note(type(error).__name__)
            else:
                self.fail(error)
        if not self.tasks:
            self.over.set()

    def _decide(self, operation: Operation | StoreOperation) -> None:
        delay, loop = self.delay(), asyncio.get_running_loop()
        if self.fault_rate and operation.kind != "fence" and self.chance(self.fault_rate):
            if self.chance(0.7):
                self.note(f"failed {operation.kind}")
                loop.call_later(delay, operation.fail, self.random.randint(0, 2))
                return
            self.note(f"hung {operation.kind}")
            delay = self.config.io_timeout * self.random.choice((0.4, 1.5, 3))
        if delay:
            loop.call_later(delay, operation.complete)
        else:
            operation.complete()

    def tokens(self, count: int) -> list[int]:
        """Few distinct ones, so that unrelated requests share the starts of blocks too."""
        return [byte % 3 for byte in self.random.randbytes(count)]

    def job(self) -> Job:
        """Often a sibling, a repeat or the next turn of an earlier one."""
        random = self.random
        limit = min(self.length, self.manager.max_sequence_length)
        length = random.choice((limit, random.randint(1, limit), random.randint(1, limit)))
        prompt_length = max(1, length - random.choice((0, 1, 2, 3, random.randrange(length))))
        start: list[int] = []
        scope: dict[str, Any] = {}
        if self._jobs and self.chance(self.repeats):
            earlier = random.choice(self._jobs)
            start, scope = earlier.tokens, dict(earlier.scope)
            if self.chance(0.4):
                start = start[: random.randint(0, len(start))]
        if self._scopes and self.chance(0.5):
            media = [Media(random.choice("ab"), random.randrange(prompt_length), 1)]
            name, value = random.choice((("salt", "s"), ("adapter", "a"), ("media", media)))
            scope[name] = None if name in scope else value
        scope = {name: value for name, value in scope.items() if value}
        if "media" in scope and scope["media"][0].start >= prompt_length:
            del scope["media"]
        job = Job((start + self.tokens(length))[:length], prompt_length, scope)
        self._jobs.append(job)
        return job
