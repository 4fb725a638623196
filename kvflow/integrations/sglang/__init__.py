"""kvflow's stores as a storage back end of SGLang's hierarchical cache. See docs/sglang.md."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvflow.integrations.sglang.storage import KVFlowStorage

__all__ = ["KVFlowStorage"]


def __getattr__(name: str) -> Any:
    """SGLang is imported only when the back end is asked for."""
    if name == "KVFlowStorage":
        from kvflow.integrations.sglang import storage

        return storage.KVFlowStorage
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
