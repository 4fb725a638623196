"""Runs the function that writes a prefilled request's pages."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from kvflow.errors import EngineError
from kvflow.scheduler.job import Job


def start_fill(
    job: Job, ended: Callable[[asyncio.Task[None], EngineError | None], None]
) -> asyncio.Task[None]:
    fill, cache, job.fill = job.fill, job.cache, None

    async def run() -> None:
        assert fill is not None
        await fill(cache)

    def done(task: asyncio.Task[None]) -> None:
        failure, error = None if task.cancelled() else task.exception(), None
        if job.filling is not task:  # It was dropped, and this kept its old pages.
            cache.cancel()
        else:
            job.filling = None
            if task.cancelled() or failure is not None:
                error = EngineError("filling its prefilled pages failed; submit it again")
                error.__cause__ = failure
        ended(task, error)

    job.filling = asyncio.create_task(run(), name="kvflow fill")
    job.filling.add_done_callback(done)
    return job.filling
