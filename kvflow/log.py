"""Structured logs, passed to the standard `kvflow` logger, which is quiet until configured."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable

import structlog

CALLBACK_ERRORS = (Exception, asyncio.CancelledError)
"""What a user's plain function may raise. None of it may cut the manager's work short."""

_standard = logging.getLogger("kvflow")
_standard.addHandler(logging.NullHandler())

_plain = structlog.wrap_logger(
    _standard, [structlog.processors.KeyValueRenderer(key_order=["event"])]
)
_configured = structlog.wrap_logger(_standard)


def _write(level: str, event: str, /, **fields: object) -> None:
    with contextlib.suppress(*CALLBACK_ERRORS):  # A broken log has nowhere to report itself.
        getattr(_configured if structlog.is_configured() else _plain, level)(event, **fields)


class _Log:
    """Renders with the application's structlog processors if it has any, and else as key=value.

    It never raises, so a line may be logged in the middle of any change.
    """

    def __getattr__(self, level: str) -> Callable[..., None]:
        return functools.partial(_write, level)


log = _Log()


tracing = functools.partial(_standard.isEnabledFor, logging.DEBUG)
"""Whether transitions are logged. Asked first, so that a silent log costs nothing."""
