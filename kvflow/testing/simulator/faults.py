"""What goes wrong around the managers: hardware, stores, loggers and callbacks."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from random import Random

from kvflow.testing.device import Operation
from kvflow.testing.simulator.world import TICK, World
from kvflow.testing.store import ControlledStore, StoreOperation


class Mischief(Exception):
    """Raised by code that kvflow calls. It must never come back out."""


def misbehave(*_: object) -> None:
    raise Mischief


def note_fault(world: World, event: str, store: ControlledStore | None = None) -> None:
    world.note(event)
    world.faulted = True
    if store is not None and store is world.remote:
        world.clears.in_touch = False


def decide(
    world: World, store: ControlledStore | None, operation: Operation | StoreOperation
) -> None:
    """The fate of one of a store's operations, or else of the device's."""
    delay, loop = world.delay(), asyncio.get_running_loop()
    if calls := world.at_next.pop(operation.kind, None):
        delay = TICK * world.random.randint(2, 5) * (1 if operation.kind == "lookup" else 2)
        for call in calls:
            call()
    if world.fault_rate and operation.kind != "fence" and world.chance(world.fault_rate):
        if store is not None and world.chance(0.2):
            note_fault(world, f"raising {operation.kind}", store)
            raise Mischief
        if world.chance(0.7):
            note_fault(world, f"failed {operation.kind}", store)
            loop.call_later(delay, operation.fail, world.random.randint(0, 2))
            return
        note_fault(world, f"hung {operation.kind}", store)
        delay = world.config.io_timeout * world.random.choice((0.4, 1.5, 3))
    if delay:
        loop.call_later(delay, operation.complete)
    else:
        operation.complete()


class _RaisingHandler(logging.Handler):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = Random(seed)  # Its own, so that a new log line changes no seed's course.

    def emit(self, record: logging.LogRecord) -> None:
        if self._random.random() < 0.7:
            raise Mischief


@contextlib.contextmanager
def raising_logger(world: World) -> Iterator[None]:
    logger, handler = logging.getLogger("kvflow"), _RaisingHandler(world.random.getrandbits(32))
    level, propagate = logger.level, logger.propagate
    logger.setLevel(world.random.choice((logging.DEBUG, logging.INFO, logging.WARNING)))
    logger.propagate = False
    logger.addHandler(handler)
    world.note("raising logger")
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
