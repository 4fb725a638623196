"""kvflow's host, disk and remote tiers inside vLLM. See docs/vllm.md."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvflow.integrations.vllm.connector import KVFlowConnector

__all__ = ["KVFlowConnector"]


def __getattr__(name: str) -> Any:
    """Only the connector's own module imports vLLM, and only when it is asked for."""
    if name != "KVFlowConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvflow.integrations.vllm.connector import KVFlowConnector

    return KVFlowConnector
