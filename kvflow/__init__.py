"""An asyncio KV-cache manager for LLM serving."""

try:
    from kvflow._native import core as _core  # noqa: F401
except ImportError as error:
    raise ImportError(
        "kvflow's native module is missing. In a checkout, the source folder shadows an installed "
        "kvflow: run from another folder, or install with `pip install -e .`"
    ) from error

from kvflow.batch import Batch, PendingTokens
from kvflow.cache import Cache, WaitReason
from kvflow.config import Config
from kvflow.errors import (
    AuditError,
    ConfigError,
    DeviceError,
    EngineError,
    InvalidArgumentError,
    InvalidStateError,
    KVFlowError,
    ManagerClosedError,
    OutOfPagesError,
    OverloadedError,
    PageLostError,
    RequestTooLargeError,
    StoreError,
)
from kvflow.layout.scope import EncoderInput, Media
from kvflow.lifecycle import State
from kvflow.manager import KVCacheManager
from kvflow.model import (
    Attention,
    Buffer,
    CrossAttention,
    LatentAttention,
    ModelSpec,
    NoCache,
    Recurrent,
    SharedKV,
)
from kvflow.ranks import Ranks
from kvflow.runner import Runner
from kvflow.scheduler import Generation, Scheduler, SchedulerStats, Step
from kvflow.stats import Stats
from kvflow.stores.custom import Store, StoreBatch
from kvflow.tables import IndptrTables, PaddedTables
from kvflow.worker import Worker

__all__ = [
    "Attention",
    "AuditError",
    "Batch",
    "Buffer",
    "Cache",
    "Config",
    "ConfigError",
    "CrossAttention",
    "DeviceError",
    "EncoderInput",
    "EngineError",
    "Generation",
    "IndptrTables",
    "InvalidArgumentError",
    "InvalidStateError",
    "KVCacheManager",
    "KVFlowError",
    "LatentAttention",
    "ManagerClosedError",
    "Media",
    "ModelSpec",
    "NoCache",
    "OutOfPagesError",
    "OverloadedError",
    "PaddedTables",
    "PageLostError",
    "PendingTokens",
    "Ranks",
    "Recurrent",
    "RequestTooLargeError",
    "Runner",
    "Scheduler",
    "SchedulerStats",
    "SharedKV",
    "State",
    "Stats",
    "Step",
    "Store",
    "StoreBatch",
    "StoreError",
    "WaitReason",
    "Worker",
]
