"""Tools for proving that an integration does not leak, stall or serve wrong bytes."""

from kvflow.testing.device import ControlledDevice, Operation
from kvflow.testing.engine import FakeEngine, WrongBytesError

__all__ = ["ControlledDevice", "FakeEngine", "Operation", "WrongBytesError"]
