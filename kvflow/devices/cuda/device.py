"""The `cuda` device: copies on side streams, ordered by events against the callers' streams."""

from __future__ import annotations

import contextlib
import threading
import weakref

import attrs
import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from kvflow._native import copy as native
from kvflow.devices.completions import Completions
from kvflow.devices.cpu import copy_on_host, start_copy_threads
from kvflow.devices.cuda.context import Gpu, stream_handle
from kvflow.devices.cuda.kernel import GPU_ROUTES, adopt_kernel
from kvflow.devices.cuda.memory import DeviceBacking, PinnedBacking
from kvflow.devices.device import ArrayView, Done, Memory, Mirror, Route, Spans, Stream
from kvflow.devices.host_memory import range_error, zeroed_table
from kvflow.devices.memory import BackedMemory, Memories
from kvflow.devices.views import Region, dense_strides
from kvflow.errors import DeviceError

RING_BYTES = 32 << 20
UPLOAD_SECONDS = 10.0
"""How long an upload waits for room in the ring, when the GPU is that far behind."""


@attrs.frozen
class _Workers:
    completions: Completions
    host: native.HostCopier
    cuda: native.CudaCopier
    context: int
    handles: contextlib.ExitStack


class CudaDevice:
    def __init__(self, ordinal: int) -> None:
        self._gpu = Gpu(ordinal)
        self.name = self._gpu.name
        self.kernel_page_bytes: dict[Route, int] = {}
        """The routes on which the copy kernel is used, and up to what page size."""
        self._workers: _Workers | None = None
        self._memories = Memories()
        self._table_streams: weakref.WeakKeyDictionary[BackedMemory, int] = (
            weakref.WeakKeyDictionary()
        )

    @property
    def failure(self) -> DeviceError | None:
        return self._gpu.failure

    def open(self) -> None:
        gpu = self._gpu
        with contextlib.ExitStack() as undo:
            context = gpu.retain()
            undo.callback(gpu.release)
            with gpu.current(context), contextlib.ExitStack() as handles:
                streams = []
                for _ in GPU_ROUTES:
                    streams.append(gpu.create_stream())
                    handles.callback(driver.cuStreamDestroy, streams[-1])
                ring = BackedMemory(PinnedBacking(gpu, RING_BYTES), RING_BYTES)
                handles.callback(ring.close)

                def judge(status: int) -> DeviceError | None:
                    if cuda.failure or gpu.failure is not None:
                        return gpu.fail(cuda.failure)
                    return gpu.error(status, "a copy") if status else None

                completions = Completions(judge)
                undo.callback(completions.close)
                host = start_copy_threads(completions)
                undo.callback(host.stop)
                cuda = native.CudaCopier(
                    gpu.entry_point,
                    context,
                    completions.queue,
                    gpu.pieces,
                    streams,
                    ring.address,
                    ring.size,
                )
                handles.callback(cuda.stop)
                self.kernel_page_bytes = adopt_kernel(gpu, cuda, handles)
                self._workers = _Workers(completions, host, cuda, context, handles.pop_all())
            undo.pop_all()

    def allocate(self, size: int) -> Memory:
        return self._allocate(size, self._gpu.total_bytes)

    def allocate_host(self, size: int) -> Memory:
        return self._memories.add(BackedMemory(PinnedBacking(self._gpu, size), size))

    def mirror(self, size: int) -> Mirror:
        return CudaMirror(self, zeroed_table(size), self._allocate(size, size))

    def copy(self, route: Route, spans: Spans, done: Done) -> bool:
        workers = self._working()
        if route == Route.HOST_TO_HOST:
            return copy_on_host(workers.completions, workers.host, spans, done)
        if not len(spans):
            return False
        ticket = workers.completions.new_ticket()
        if status := workers.cuda.copy(ticket, route, spans):
            raise self._gpu.error(status, "starting a copy")
        workers.completions.expect(ticket, done)
        return True

    def fence(self, stream: Stream, done: Done) -> bool:
        workers = self._working()
        handle, ticket = stream_handle(stream), workers.completions.new_ticket()
        if status := workers.cuda.fence(ticket, handle):
            raise self._gpu.stream_error(status, "recording an event")
        read = [table.region for table, used in self._table_streams.items() if used == handle]
        workers.completions.expect(ticket, _KeepMapped(read, done))
        return True

    def upload(
        self, ranges: NDArray[np.int64], source: int, table: BackedMemory, stream: Stream
    ) -> None:
        """Send ranges of the pageable buffer at `source` to the same ranges of `table`."""
        workers = self._working()
        handle, ticket = stream_handle(stream), workers.completions.new_ticket()
        if table.region is None:
            raise DeviceError("this table has been closed")
        try:
            status = workers.cuda.upload(
                ticket, handle, ranges, source, table.address, table.size, int(UPLOAD_SECONDS * 1e3)
            )
        except (IndexError, TypeError):
            raise range_error(table.size) from None
        workers.completions.expect(ticket, _KeepMapped([table.region]))
        self._table_streams[table] = handle
        if status == native.RING_FULL:
            raise DeviceError(
                f"{self.name} has not taken earlier table uploads in {UPLOAD_SECONDS:g} seconds; "
                "look for a kernel or a collective that never ends"
            )
        if status:
            raise self._gpu.stream_error(status, "uploading a table")

    async def aclose(self) -> None:
        if (workers := self._workers) is None:
            return
        self._workers = None
        try:
            await workers.completions.wait_until_idle()
        finally:
            workers.host.stop()
            in_use = self._memories.close()
            in_use.extend(workers.completions.waiting.values())
            if workers.cuda.idle:
                workers.cuda.stop()
                workers.completions.close()
                self._free(workers, in_use)
            else:
                # Work on a GPU cannot be cancelled, so its memory goes only when it does end.
                workers.completions.close()
                threading.Thread(
                    target=self._free, args=(workers, in_use), name="kvflow-close", daemon=True
                ).start()

    def _free(self, workers: _Workers, in_use: list[object]) -> None:
        workers.cuda.stop()
        in_use.clear()
        with contextlib.suppress(DeviceError), self._gpu.current(workers.context):
            workers.handles.close()
        workers.handles.close()  # What is left if a failed context could not be made current.
        self._gpu.release()

    def _allocate(self, size: int, reserved: int) -> BackedMemory:
        backing = DeviceBacking(self._gpu, reserved)
        return self._memories.add(BackedMemory(backing, size, self._gpu.ordinal))

    def _working(self) -> _Workers:
        if self._gpu.failure is not None:
            raise DeviceError(*self._gpu.failure.args)
        if self._workers is None:
            raise DeviceError(f"{self.name} is not open")
        return self._workers


@attrs.frozen
class _KeepMapped:
    """A `done` until which tables stay mapped: unmapping does not wait for queued kernels."""

    regions: list[Region | None]
    done: Done | None = None

    def __call__(self, error: DeviceError | None) -> None:
        if self.done is not None:
            self.done(error)


class CudaMirror:
    def __init__(self, device: CudaDevice, host: NDArray[np.uint8], table: BackedMemory) -> None:
        self.host = host
        self._host_address = host.ctypes.data
        self._device = device
        self._table = table

    def upload(self, ranges: NDArray[np.int64], stream: Stream) -> None:
        self._device.upload(ranges, self._host_address, self._table, stream)

    def view(self, offset: int, shape: tuple[int, ...], dtype: str) -> ArrayView:
        return self._table.view(offset, shape, dense_strides(shape, dtype), dtype)

    def close(self) -> None:
        self._table.close()
