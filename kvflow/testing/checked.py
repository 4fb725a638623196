"""A real manager that knows where each request came from, and reports those left behind."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from types import FrameType
from typing import Any

import anyio

from kvflow.config import Config
from kvflow.errors import KVFlowError
from kvflow.manager import KVCacheManager
from kvflow.placement import DRAINING, GONE, Place, Placements
from kvflow.runtime.request import Request
from kvflow.stores.store import Store
from kvflow.testing.device import ControlledDevice
from kvflow.testing.generations import Submissions
from kvflow.testing.store import ControlledStore

_DRAIN_SECONDS = 2.0
_FRAMES_SHOWN = 3
_LEAKS_SHOWN = 20
_LIBRARIES = frozenset({"kvflow", "anyio", "contextlib"})


class LeakError(KVFlowError, AssertionError):
    """A request, a page or a promise of pages was never given back."""


def _callers() -> list[str]:
    """The innermost lines of the user's code, or else the outermost of a task of kvflow's."""
    lines: list[str] = []
    own: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(lines) < _FRAMES_SHOWN:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "asyncio" and frame.f_code.co_filename.endswith(f"{os.sep}events.py"):
            break
        line = f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
        (own if package in _LIBRARIES else lines).append(line)
        frame = frame.f_back
    return lines or own[-1:]


class _Register(Placements[Request]):
    """Every request enters here when it is made, forks and warm-up requests too."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[Request, list[str]] = {}

    def add(self, request: Request) -> None:
        super().add(request)
        self.origins[request] = _callers()

    def move(self, request: Request, place: Place) -> None:
        super().move(request, place)
        if place is GONE:
            del self.origins[request]


class CheckedManager(KVCacheManager):
    """What `checked_manager` gives."""

    stores: dict[str, Store]
    """Its `disk` and `remote` stores, as wrapped."""

    def __init__(
        self,
        config: Config,
        stores: Iterable[Store] = (),
        wrap_store: Callable[[Store], Store] | None = None,
        **options: Any,
    ) -> None:
        self.stores = {store.name: store for store in stores}
        self._wrap_store = wrap_store
        self._submissions = Submissions(_callers)
        self._register = _Register()
        super().__init__(config, **options)

    def _make_placements(self) -> Placements[Request]:
        return self._register

    def _make_stores(self, config: Config) -> list[Store]:
        for store in super()._make_stores(config):
            if store.name not in self.stores:
                self.stores[store.name] = self._wrap_store(store) if self._wrap_store else store
        nearest_first = sorted(self.stores, key=lambda name: (name != "disk", name != "remote"))
        return [self.stores[name] for name in nearest_first]

    async def settle(self) -> None:
        """Wait, for two seconds at most, until drains, copies and writes to stores have ended."""
        with anyio.move_on_after(_DRAIN_SECONDS):
            while self._gate.refusal is None and not self._settled():
                await self._progress.changed.wait()

    def _settled(self) -> bool:
        self._offload.repair.hurry()
        if not (self._room.books.quiet and self._offload.idle):
            return False
        return all(request.place is not DRAINING for request in self._register)

    async def check_idle(self) -> None:
        """`settle` and audit, then raise LeakError if anything is still held."""
        if abandoned := await self._submissions.describe_abandoned(_LEAKS_SHOWN):
            raise LeakError(abandoned)
        await self.settle()
        self.audit()
        if origins := self._register.origins:
            raise LeakError(_describe(origins))
        pages, promised = self.stats().pages_in_use, sum(self._room.books.promised())
        if pages or promised:
            raise LeakError(f"no request is left, but {pages} pages are held, {promised} promised")


def _describe(origins: dict[Request, list[str]]) -> str:
    lines = [f"{len(origins)} request(s) never released; use `async with manager.request(...)`"]
    for request, callers in list(origins.items())[:_LEAKS_SHOWN]:
        pages = sum(request.sequence.held())
        lines.append(f"  {request.id!r}, in state {request.state} with {pages} pages,")
        lines.append("    acquired at " + "\n    called from ".join(callers))
    return "\n".join(lines)


@contextlib.asynccontextmanager
async def checked_manager(
    config: Config,
    *,
    stores: Iterable[Store] = (),
    wrap_store: Callable[[Store], Store] | None = None,
    **options: Any,
) -> AsyncIterator[CheckedManager]:
    """An open manager. Leaving the block lets go of whatever the test holds back, then checks it.

    `stores` stand for the disk or remote tier, configured or not. `wrap_store` is given each store
    that `config` names, and returns the one to use. Other `options` are the manager's.
    """
    async with CheckedManager(config, stores, wrap_store, **options) as manager:
        try:
            yield manager
        finally:
            for part in (config.device, *manager.stores.values()):
                if isinstance(part, ControlledDevice | ControlledStore):
                    part.release()
        await manager.check_idle()
