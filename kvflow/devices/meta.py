"""The `meta` device: bookkeeping only, so that any machine can replay any GPU."""

from __future__ import annotations

from kvflow.devices.device import ArrayView, Done, Memory, Mirror, Route, Spans, Stream
from kvflow.devices.host_memory import HostMirror
from kvflow.devices.memory import check_size
from kvflow.errors import DeviceError


class MetaMemory:
    address = 0

    def __init__(self, size: int) -> None:
        self.resize(size)

    def resize(self, size: int) -> None:
        check_size(size)
        self.size = size

    def view(
        self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str
    ) -> ArrayView:
        raise DeviceError('the meta device holds no bytes to view; use device="cpu" or "cuda"')

    def close(self) -> None:
        pass


class MetaDevice:
    name = "meta"
    failure: DeviceError | None = None

    def open(self) -> None:
        pass

    def allocate(self, size: int) -> Memory:
        return MetaMemory(size)

    def allocate_host(self, size: int) -> Memory:
        return MetaMemory(size)

    def mirror(self, size: int) -> Mirror:
        return HostMirror(size)

    def copy(self, route: Route, spans: Spans, done: Done) -> bool:
        return False

    def fence(self, stream: Stream, done: Done) -> bool:
        return False

    async def aclose(self) -> None:
        pass
