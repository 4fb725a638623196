"""Tools for proving that an integration does not leak, stall or serve wrong bytes."""

from kvflow.testing.cancellation import SwallowedCancellationError, cancel_at_each_await
from kvflow.testing.checked import CheckedManager, LeakError, checked_manager
from kvflow.testing.conformance import check_store
from kvflow.testing.device import ControlledDevice, Operation
from kvflow.testing.engine import FakeEngine, WrongBytesError
from kvflow.testing.store import ControlledStore, StoreOperation
from kvflow.testing.virtual_time import StallError, run_in_virtual_time

__all__ = [
    "CheckedManager",
    "ControlledDevice",
    "ControlledStore",
    "FakeEngine",
    "LeakError",
    "Operation",
    "StallError",
    "StoreOperation",
    "SwallowedCancellationError",
    "WrongBytesError",
    "cancel_at_each_await",
    "check_store",
    "checked_manager",
    "run_in_virtual_time",
]
