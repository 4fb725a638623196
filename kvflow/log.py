"""Structured logs, passed to the standard `kvflow` logger, which is quiet until configured."""

import functools
import logging
from typing import Any

import structlog

_standard = logging.getLogger("kvflow")
_standard.addHandler(logging.NullHandler())

_plain = structlog.wrap_logger(
    _standard, [structlog.processors.KeyValueRenderer(key_order=["event"])]
)
_configured = structlog.wrap_logger(_standard)


class _Log:
    """Renders with the application's structlog processors if it has any, and else as key=value."""

    def __getattr__(self, level: str) -> Any:
        return getattr(_configured if structlog.is_configured() else _plain, level)


log = _Log()


tracing = functools.partial(_standard.isEnabledFor, logging.DEBUG)
"""Whether transitions are logged. Asked first, so that a silent log costs nothing."""
