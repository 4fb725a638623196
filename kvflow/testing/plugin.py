"""The pytest fixtures. Installed also as `pytest_kvflow`, so it imports kvflow only on use."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from kvflow.config import Config
    from kvflow.testing.checked import CheckedManager

try:
    from pytest_asyncio import fixture as _async_fixture
except ImportError:  # Other people's tests must still start.
    _async_fixture = pytest.fixture  # type: ignore[assignment]

MakeManager = Callable[..., Awaitable["CheckedManager"]]


@pytest.fixture
def kvflow_config() -> Config:
    """The settings of `kvflow_manager`: a tiny model on the cpu. Override it to choose your own."""
    from kvflow import Attention, Config, ModelSpec

    model = ModelSpec("kvflow-test", [Attention(kv_heads=2, head_dim=8, dtype="float16")] * 2)
    return Config(model, device="cpu", device_size=512 << 10)


@_async_fixture
async def kvflow_make_manager() -> AsyncIterator[MakeManager]:
    """`await kvflow_make_manager(config, **options)` opens a `checked_manager` for the test."""
    from kvflow.testing.checked import checked_manager

    async with contextlib.AsyncExitStack() as stack:

        async def make(config: Config, **options: Any) -> CheckedManager:
            return await stack.enter_async_context(checked_manager(config, **options))

        yield make


@_async_fixture
async def kvflow_manager(kvflow_make_manager: MakeManager, kvflow_config: Config) -> CheckedManager:
    """An open manager that fails the test on a leak, and says where the request was acquired."""
    return await kvflow_make_manager(kvflow_config)
