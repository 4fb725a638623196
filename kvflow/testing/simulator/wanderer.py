"""A client that makes a cache's calls in any order, legal or not, and several at a time.

To add a call, write a method under `@_move`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from kvflow.batch import PendingTokens
from kvflow.errors import (
    AuditError,
    InvalidArgumentError,
    InvalidStateError,
    OutOfPagesError,
    RequestTooLargeError,
)
from kvflow.testing.simulator.calls import describe, meddle, observe
from kvflow.testing.simulator.clients import Client, Served
from kvflow.testing.simulator.instance import Instance
from kvflow.testing.simulator.streams import Row
from kvflow.testing.simulator.world import TICK

Move = Callable[[Any], Awaitable[None]]
_RUNNING = ("prefill", "decode")
_ANY = ("suspended", *_RUNNING, "draining", "released")
_REFUSALS = InvalidStateError, InvalidArgumentError, OutOfPagesError, RequestTooLargeError
_MOVES: list[tuple[Move, tuple[str, ...]]] = []


def _move(weight: int, *legal_in: str) -> Callable[[Move], Move]:
    """In any other state, the call must be refused."""

    def register(method: Move) -> Move:
        _MOVES.extend([(method, legal_in or _ANY)] * weight)
        return method

    return register


class Wanderer(Client):
    def __init__(self, instance: Instance) -> None:
        super().__init__(instance)
        self._reserved = 0
        self._batch = instance.manager.batch(stream=self._stream)
        self._pending: list[tuple[PendingTokens, list[int]]] = []

    async def serve(self) -> None:
        world = self._world
        self._row: Served = self._create(world.job(self._manager))
        self._cache = self._row.cache
        async with self._cache:
            self._batch.add(self._cache)
            for _ in range(self._random.randint(3, 14)):
                await self._next_move()

    async def _next_move(self) -> None:
        world, state = self._world, self._cache.state
        move, legal_in = self._random.choice(_MOVES)
        if state not in legal_in or (legal_in is _ANY and world.chance(0.5)):
            move, legal_in = self._random.choice(_MOVES)
        if world.chance(0.3):
            task = self._instance.spawn(self._make(move, legal_in))
            if world.chance(0.15):
                world.later(4, task.cancel)
        else:
            await self._make(move, legal_in)
        if world.chance(0.5):
            await asyncio.sleep(TICK * self._random.choice((0, 0, 0.5, 1, 2)))

    async def _make(self, move: Move, legal_in: tuple[str, ...]) -> None:
        world, cache, name = self._world, self._cache, move.__name__.strip("_")
        state, turn, own = cache.state, world.turns, describe(cache)
        before = observe(self._instance, self._batch) if world.chance(0.3) else None
        world.note("wander", (cache.request_id, name, str(state)))
        try:
            await move(self)
        except _REFUSALS as error:
            world.note("refused", (cache.request_id, name, type(error).__name__))
            # In its search for room, a call may move other requests down before it gives up.
            whole = before is not None and not isinstance(error, OutOfPagesError)
            if turn == world.turns and (
                describe(cache) != own or (whole and observe(self._instance, self._batch) != before)
            ):
                raise AuditError(f"{name} was refused, and changed something") from error
        else:
            if state not in legal_in:
                raise AuditError(f"{name} was not refused in state {state}")

    @_move(4)
    async def _look_up(self) -> None:
        self._cache.look_up()

    @_move(8, "suspended")
    async def _resume(self) -> None:
        await self._cache.resume()

    @_move(3, "suspended")
    async def _try_resume(self) -> None:
        self._cache.try_resume()

    @_move(3, *_RUNNING)
    async def _suspend_now(self) -> None:
        await self._cache.suspend()

    @_move(2, *_RUNNING)
    async def _limit_reuse(self) -> None:
        self._reserved = 0
        await self._cache.limit_reuse(self._random.randint(0, self._cache.reused_tokens))

    @_move(7, *_RUNNING)
    async def _reserve(self) -> None:
        left = len(self._row.job.tokens) - self._cache.committed_tokens
        count = self._random.randint(1, max(1, left))
        await self._random.choice((self._cache, self._batch)).reserve(count)
        self._reserved = min(self._cache.committed_tokens + count, len(self._row.job.tokens))

    def _run_pass(self, *, refused: bool = False) -> list[int]:
        """The tokens to commit: all that is reserved, or else far more than is."""
        cache, start, end = self._cache, self._cache.committed_tokens, self._reserved
        if end <= start:
            return [0] * 1000
        if not refused:  # It would be run again, and a recurrent state cannot take that.
            self._instance.engine.launch(self._stream, [Row(cache, self._row.provenance, end, end)])
        self._reserved = 0
        return self._row.job.tokens[start:end]

    @_move(5, *_RUNNING)
    async def _commit(self) -> None:
        sequence = self._cache._request.sequence
        await self._cache.commit(self._run_pass(refused=sequence.known < sequence.committed))

    @_move(2)
    async def _advance(self) -> None:
        tokens = self._run_pass()
        self._pending.append((await self._batch.advance(len(tokens)), tokens))

    @_move(2)
    async def _supply_any(self) -> None:
        """Out of order, or a second time."""
        if self._pending:
            pending, tokens = self._random.choice(self._pending)
            pending.supply(tokens)

    @_move(1)
    async def _leave_batch_and_return(self) -> None:
        self._batch.remove(self._cache)
        self._batch.add(self._cache)

    @_move(2, *_RUNNING)
    async def _fork_now(self) -> None:
        self._start_fork(self._row, await self._cache.fork(request_id=self._instance.request_id()))

    @_move(2, *_RUNNING)
    async def _hand_off_now(self) -> None:
        await self._hand_off(self._row)

    @_move(2)
    async def _meddle(self) -> None:
        meddle(self._instance, self._random.choice((self._cache, self._batch)))

    @_move(2)
    async def _end(self) -> None:
        way = self._random.choice(("cancel", "finish", "fail", "release"))
        if way == "release":
            await self._cache.release_resources()
        elif way == "cancel":
            self._cache.cancel()
        else:
            self._cache.finish(ArithmeticError() if way == "fail" else None)
