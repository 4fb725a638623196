"""Structured logs, passed to the standard `kvflow` logger, which is quiet until configured."""

import logging
from typing import Any

import structlog

_standard = logging.getLogger("kvflow")
_standard.addHandler(logging.NullHandler())

log: Any = structlog.wrap_logger(_standard)


def tracing() -> bool:
    """Whether transitions are logged. Asked first, so that a silent log costs nothing."""
    return _standard.isEnabledFor(logging.DEBUG)
