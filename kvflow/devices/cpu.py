"""The `cpu` device: real memory, moved by native threads."""

from __future__ import annotations

import os

from kvflow._native import copy as native
from kvflow.devices.completions import Completions
from kvflow.devices.device import Done, Memory, Mirror, Route, Spans, Stream
from kvflow.devices.host_memory import HostBacking, HostMirror
from kvflow.devices.memory import BackedMemory, Memories
from kvflow.errors import DeviceError

MAX_COPY_THREADS = 8


def start_copy_threads(completions: Completions) -> native.HostCopier:
    """Half of the cores at most: the event loop and the model need the others."""
    threads = min(MAX_COPY_THREADS, len(os.sched_getaffinity(0)) // 2)
    try:
        return native.HostCopier(completions.queue, max(1, threads))
    except RuntimeError as error:
        raise DeviceError(f"cannot start copy threads ({error}); raise `ulimit -u`") from None


def copy_on_host(
    completions: Completions, copier: native.HostCopier, spans: Spans, done: Done
) -> bool:
    ticket = completions.new_ticket()
    started = copier.submit(ticket, spans)
    if started:
        completions.expect(ticket, done)
    return started


class CpuDevice:
    name = "cpu"
    failure: DeviceError | None = None

    def __init__(self) -> None:
        self._workers: tuple[Completions, native.HostCopier] | None = None
        self._memories = Memories()

    def open(self) -> None:
        completions = Completions(self)
        try:
            self._workers = completions, start_copy_threads(completions)
        except BaseException:
            completions.close()
            raise

    def allocate(self, size: int) -> Memory:
        return self._memories.keep(BackedMemory(HostBacking(size), size))

    def allocate_host(self, size: int) -> Memory:
        return self.allocate(size)

    def mirror(self, size: int) -> Mirror:
        return HostMirror(size)

    def copy(self, route: Route, spans: Spans, done: Done) -> bool:
        if self._workers is None:
            raise DeviceError("the cpu device is not open")
        completions, copier = self._workers
        return copy_on_host(completions, copier, spans, done)

    def fence(self, stream: Stream, done: Done) -> bool:
        return False

    async def aclose(self) -> None:
        if self._workers is None:
            return
        (completions, copier), self._workers = self._workers, None
        try:
            await completions.wait_until_idle()
        finally:
            copier.stop()
            completions.close()
            self._memories.close()
