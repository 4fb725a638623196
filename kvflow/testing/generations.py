"""Finds the generations that ran on after their clients had gone."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from contextvars import ContextVar

import anyio
import attrs

from kvflow.scheduler.generation import Generation

_GRACE_SECONDS = 0.25
_POLL_SECONDS = 0.005


@attrs.define(eq=False)
class Submission:
    generation: Generation
    callers: list[str]
    task: asyncio.Task[object] | None = None
    outlived_task: bool = False
    outlived_handler: bool = False

    @property
    def abandoned(self) -> bool:
        """Its client has gone, and it ran on.

        A task that submits, reads nothing and then closes the scheduler has not gone.
        """
        generation = self.generation
        if generation._attended:
            return False
        cut_short = generation.finish_reason in (None, "cancelled")
        return self.outlived_handler or (cut_short and (self.outlived_task or generation._asked))


by_handler: ContextVar[list[Submission]] = ContextVar("by_handler")
"""Where it is set, it collects what this task and its children submit."""


class Submissions:
    """What every scheduler of one manager was given. Closing a scheduler does not erase it."""

    def __init__(self, callers: Callable[[], list[str]]) -> None:
        self._callers = callers
        self._all: list[Submission] = []

    def add(self, generation: Generation) -> None:
        self._all.append(submission := Submission(generation, self._callers()))
        by_handler.get([]).append(submission)
        with contextlib.suppress(RuntimeError):  # A synchronous engine submits outside the loop.
            submission.task = asyncio.current_task()

    def closing(self) -> None:
        for one in self._all:
            if one.generation.finish_reason is None:
                one.outlived_task = one.task is not None and one.task.done()

    async def describe_abandoned(self, most: int) -> str | None:
        """A reader that has been woken, or a clean-up under way, is given a moment first."""
        with anyio.move_on_after(_GRACE_SECONDS):
            while any(one.abandoned for one in self._all):
                await anyio.sleep(_POLL_SECONDS)
        if not (left := [one for one in self._all if one.abandoned]):
            return None
        lines = [
            f"{len(left)} request(s) never released: a generation ran on with no client; "
            "use `async with scheduler.submit(...)`"
        ]
        for one in left[:most]:
            generation = one.generation
            lines.append(f"  {generation.request_id!r}, with {len(generation.tokens)} tokens,")
            lines.append("    submitted at " + "\n    called from ".join(one.callers))
        return "\n".join(lines)
