"""What the scheduler knows about one request."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow._native.core import Output
from kvflow.cache import Cache
from kvflow.errors import KVFlowError

Ints = NDArray[np.int32]
Fill = Callable[[Cache], Awaitable[object]]
Status = Literal["waiting", "loading", "prefill", "decode", "suspended", "finished"]
FinishReason = Literal["length", "stop", "cancelled", "error"]


@attrs.define(eq=False, repr=False)
class Job:
    """It outlives its cache: one that is dropped is replaced by a cache of the tokens so far."""

    cache: Cache
    prompt: Ints
    max_new_tokens: int
    output: Output
    rank: tuple[int, int]
    """The lower, the more important. It never changes."""
    scope: dict[str, Any]
    """Its salt, adapter and media."""
    context: Ints
    """The prompt of its present cache."""
    fill: Fill | None
    tenant: str | None = None
    max_reused_tokens: int | None = None
    publish: bool = True
    returns_within: float | None = None

    status: Status = "waiting"
    drafts: list[int] = attrs.Factory(list)
    finish_reason: FinishReason | None = None
    error: KVFlowError | None = None
    readers: list[asyncio.Future[None]] = attrs.Factory(list)
    """One for each task that waits for its next token."""
    filling: asyncio.Task[None] | None = None

    position: int = 0
    """The tokens committed, kept current only in prefill."""
    furthest: int = 0
    """The most that a dropped cache had committed."""
    reused_tokens: int | None = None
    has_run: bool = False
    """Whether its present cache holds anything that the prefix index would not give back."""

    leader: Job | None = None
    """The request that is computing its prefix, up to `shared_tokens`."""
    shared_tokens: int = 0
    times_followed: int = 0
    followers: dict[Job, None] = attrs.Factory(dict)
    samples: dict[Job, None] = attrs.Factory(dict)
    """With `n`, the unfinished samples of its prompt, itself included. They share this one dict."""
    forks: bool = False
    """Whether, as a follower, it waits to be forked from its leader."""

    passed: tuple[int, int] | None = None
    """The rank of the head of the line that it was admitted ahead of."""
    slabs: int = 0
    """Its promise, once that has been worked out."""

    @property
    def last_token(self) -> int:
        return self.output[-1] if self.output else int(self.prompt[-1])

    @property
    def tokens_left(self) -> int:
        return self.output.left

    def wake_readers(self) -> None:
        for reader in self.readers:
            if not reader.done():
                reader.set_result(None)
        self.readers.clear()
