"""Every error that kvflow raises."""


class KVFlowError(Exception):
    """The base of every error that kvflow raises."""


class ConfigError(KVFlowError, ValueError):
    """A model, a setting or a file cannot be used as given."""


class InvalidArgumentError(KVFlowError, ValueError):
    """A call's arguments are wrong. Nothing was changed."""


class InvalidStateError(KVFlowError, RuntimeError):
    """A call is not legal in the current state. Nothing was changed."""


class RequestTooLargeError(KVFlowError, ValueError):
    """The request could never fit, however long it waited."""


class OutOfPagesError(KVFlowError):
    """The call needs pages that admission did not promise, and there are none to spare."""


class OverloadedError(KVFlowError):
    """The waiting queue is full."""


class PageLostError(KVFlowError):
    """The only copy of a request's page could not be read. The request must be recomputed."""


class EngineError(KVFlowError):
    """The engine failed while it ran a request. `__cause__` is what it raised."""


class DeviceError(KVFlowError):
    """The device is missing, or one of its calls failed."""


class StoreError(KVFlowError):
    """The disk or remote tier cannot be opened or used."""


class ManagerClosedError(InvalidStateError):
    """The manager is not open."""


class AuditError(KVFlowError, AssertionError):
    """An invariant is broken."""
