"""What the actors of one seed share: the settings, the dice, the prompts and the record."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from random import Random
from typing import Any

import attrs

from kvflow.config import Config
from kvflow.errors import ConfigError
from kvflow.layout.scope import EncoderInput, Media
from kvflow.manager import KVCacheManager
from kvflow.testing.simulator.models import random_config, random_pages
from kvflow.testing.simulator.provenance import Clears
from kvflow.testing.store import ControlledStore

TICK = 0.001
"""About how long anything takes, in virtual seconds."""

_STORES = ((),) * 7 + (("disk",), ("remote",)) * 2 + (("disk", "remote"),)
_RANKS = (0,) * 25 + (1, 2, 2, 2, 3)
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
    def placed(self) -> list[Media]:
        """The media that stand at a token of the prompt."""
        return [item for item in self.scope.get("media", ()) if isinstance(item, Media)]

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length


class World:
    def __init__(self, seed: int) -> None:
        self.random = random = Random(seed)
        self.draw_config()
        self._stores = random.choice(_STORES)
        self.disks = "disk" in self._stores
        self.remote = ControlledStore("remote") if "remote" in self._stores else None
        self.ranks = random.choice(_RANKS)
        """Of each manager. With none, it moves its bytes itself."""
        self.newest_revision = self.config.model.revision
        self.revised = False
        self.fault_rate = random.choice((0, 0, 0.05, 0.3))
        self.faulted = False
        """Whether anything has happened that may lose a page."""
        self.clears = Clears()
        self.numbers = itertools.count(1)
        self.turns = 0
        self.record: list[tuple[float, str, object]] = []
        self.failure: BaseException | None = None
        self.tasks: dict[asyncio.Task[None], None] = {}
        self.tenants = (None, "a", "a", "b") if self.chance(0.3) else (None,)
        self.repeats = 0.7
        """How often a request begins as an earlier one did."""
        self.at_next: dict[str, list[Callable[[], object]]] = defaultdict(list)
        """By kind, what to call as the next operation begins, which is then slow."""
        self.secrecy = random.choice((0, 0, 0, 0.03, 0.3))
        """How often a step is committed with publish=False."""
        self.snoopers = 2
        """How many more requests may come to ask for what was not published."""
        self._over = asyncio.Event()
        self._jobs: list[Job] = []
        self._scopes = self.chance(0.3)

    def draw_config(self) -> None:
        """A manager may yet refuse it as too small."""
        while True:
            with contextlib.suppress(ConfigError):
                self.config, self.length = random_config(self.random)
                break
        self.pages = (
            random_pages(self.random, self.config, self.length) if self.chance(0.1) else None
        )
        """Those of the engine's own tensors, if it has any."""

    def describe(self) -> str:
        settings = {name: getattr(self.config, name) for name in _DESCRIBED}
        settings |= {
            "stores": self._stores,
            "ranks": self.ranks,
            "pages": self.pages,
            "fault_rate": self.fault_rate,
        }
        return "\n".join(f"{name}: {value}" for name, value in settings.items())

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def note(self, event: str, detail: object = "") -> None:
        self.record.append((asyncio.get_running_loop().time(), event, detail))

    def fail(self, error: BaseException) -> None:
        if self.failure is None:
            self.failure = error
            self.note("FAILURE", repr(error))
        self._over.set()

    def delay(self) -> float:
        return TICK * self.random.choice(_DELAYS)

    def later(self, ticks: float, call: Callable[[], object]) -> asyncio.TimerHandle:
        """Within this many ticks: often just as something else happens."""
        seconds = TICK * self.random.randint(0, int(2 * ticks)) / 2
        return asyncio.get_running_loop().call_later(seconds, call)

    def spawn(
        self, work: Coroutine[Any, Any, None], excuses: Callable[[BaseException], bool]
    ) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.tasks[task] = None
        task.add_done_callback(partial(self._ended, excuses))
        return task

    def _ended(self, excuses: Callable[[BaseException], bool], task: asyncio.Task[None]) -> None:
        del self.tasks[task]
        if not task.cancelled() and (error := task.exception()):
            if excuses(error):
                self.note(type(error).__name__)
            else:
                self.fail(error)
        if not self.tasks:
            self._over.set()

    async def until_over(self) -> None:
        """Wait until no task is left. Raises the seed's failure as soon as it has one."""
        if self.tasks and self.failure is None:
            self._over.clear()
            await self._over.wait()
        if self.failure is not None:
            raise self.failure

    def tokens(self, count: int) -> list[int]:
        """Few distinct ones, so that unrelated requests share the starts of blocks too."""
        return [byte % 3 for byte in self.random.randbytes(count)]

    def job(self, manager: KVCacheManager) -> Job:
        """Often a sibling, a repeat or the next turn of an earlier one."""
        random = self.random
        limit = min(self.length, manager.max_sequence_length)
        length = random.choice((limit, random.randint(1, limit), random.randint(1, limit)))
        prompt_length = max(1, length - random.choice((0, 1, 2, 3, random.randrange(length))))
        start: list[int] = []
        scope: dict[str, Any] = {}
        if self._jobs and self.chance(self.repeats):
            earlier = random.choice(self._jobs)
            start, scope = earlier.tokens, earlier.scope | {"media": earlier.placed}
            scope = {name: value for name, value in scope.items() if value}
            if self.chance(0.4):
                start = start[: random.randint(0, len(start))]
        if self._scopes and self.chance(0.5):
            media = [Media(random.choice("ab"), random.randrange(prompt_length), 1)]
            name, value = random.choice((("salt", "s"), ("adapter", "a"), ("media", media)))
            scope[name] = None if name in scope else value
        scope = {name: value for name, value in scope.items() if value}
        if "media" in scope and scope["media"][0].start >= prompt_length:
            del scope["media"]
        if (most := self.config.model.max_encoder_length) and self.chance(0.95):
            encoder = EncoderInput(random.choice("aaab"), random.choice((most, most, most, 1)))
            scope["media"] = [*scope.get("media", ()), encoder]
        job = Job((start + self.tokens(length))[:length], prompt_length, scope)
        self._jobs.append(job)
        return job
