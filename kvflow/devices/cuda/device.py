"""The `cuda` device: copies on side streams, ordered by events against the callers' streams."""

from __future__ import annotations

import contextlib
import os
import re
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
from kvflow.devices.cuda.kernel import GPU_ROUTES, adopt_kernel, kernel_blocks
from kvflow.devices.cuda.memory import DeviceBacking, PinnedBacking
from kvflow.devices.device import ArrayView, Done, Memory, Mirror, Route, Spans, Stream
from kvflow.devices.host_memory import range_error, zeroed_table
from kvflow.devices.memory import BackedMemory, Memories
from kvflow.devices.views import Region, dense_strides
from kvflow.errors import ConfigError, DeviceError

RING_BYTES = 32 << 20
UPLOAD_SECONDS = 10.0
"""How long an upload waits for room in the ring, when the GPU is that far behind."""
MAX_BATCH = 1024
"""Copies in one cuMemcpyBatchAsync. Driver 580 is reported to crash on 51,828."""


def _max_batch() -> int:
    text = os.environ.get("KVFLOW_CUDA_MAX_BATCH", "").strip() or str(MAX_BATCH)
    if not re.fullmatch("[0-9]{1,9}", text):
        raise ConfigError(
            f"KVFLOW_CUDA_MAX_BATCH must be a number of copies, not {text!r}; "
            "give 0 to turn batched copies off, or unset it"
        )
    return max(1, int(text))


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
        self._unfenced: dict[int, set[BackedMemory]] = {}
        """By stream, the tables that a queued kernel may read even if their batch is dropped."""
        self._noting_tables = threading.Lock()  # An engine's own thread may upload.

    @property
    def failure(self) -> DeviceError | None:
        return self._gpu.failure

    def open(self) -> None:
        max_batch = _max_batch()
        with contextlib.ExitStack() as undo:
            completions = Completions(self, self._judge)
            undo.callback(completions.close)
            host = start_copy_threads(completions)
            undo.callback(host.stop)
            self._workers = self._gpu.watched(
                lambda: self._start(completions, host, max_batch), undo=self._free
            )
            self._copier = self._workers.cuda
            undo.pop_all()

    def _start(self, completions: Completions, host: native.HostCopier, max_batch: int) -> _Workers:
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
                try:
                    cuda = native.CudaCopier(
                        gpu.entry_point,
                        context,
                        completions.queue,
                        gpu.pieces,
                        streams,
                        ring.address,
                        ring.size,
                        max_batch,
                        kernel_blocks(gpu),
                    )
                except DeviceError:
                    raise
                except RuntimeError as error:
                    raise DeviceError(
                        f"cannot start a thread ({error}); raise `ulimit -u`"
                    ) from None
                handles.callback(cuda.stop)
                self.kernel_page_bytes = adopt_kernel(gpu, cuda, handles)
                workers = _Workers(completions, host, cuda, context, handles.pop_all())
            undo.pop_all()
        return workers

    def _judge(self, status: int) -> DeviceError | None:
        if self._copier.failure or self._gpu.failure is not None:
            return self._gpu.fail(self._copier.failure)
        return self._gpu.error(status, "a copy") if status else None

    def allocate(self, size: int) -> Memory:
        return self._memories.keep(self._device_memory(size, self._gpu.total_bytes))

    def allocate_host(self, size: int) -> Memory:
        return self._memories.keep(BackedMemory(PinnedBacking(self._gpu, size), size))

    def mirror(self, size: int) -> Mirror:
        return CudaMirror(
            self, zeroed_table(size), self._memories.add(self._device_memory(size, size))
        )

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

    def zero(self, spans: Spans, done: Done) -> bool:
        workers = self._working()
        ticket = workers.completions.new_ticket()
        if status := workers.cuda.zero(ticket, spans):
            raise self._gpu.error(status, "zeroing pages")
        workers.completions.expect(ticket, done)
        return True

    def fence(self, stream: Stream, done: Done) -> bool:
        workers = self._working()
        handle, ticket = stream_handle(stream), workers.completions.new_ticket()
        if status := workers.cuda.fence(ticket, handle):
            raise self._gpu.stream_error(status, "recording an event")
        with self._noting_tables:
            tables = [table for table, used in self._table_streams.items() if used == handle]
            tables += self._unfenced.pop(handle, ())
        workers.completions.expect(ticket, _KeepMapped([table.region for table in tables], done))
        return True

    def upload(
        self, ranges: NDArray[np.int64], source: int, table: BackedMemory, stream: Stream
    ) -> None:
        """Send ranges of the pageable buffer at `source` to the same ranges of `table`."""
        workers = self._working()
        handle, ticket = stream_handle(stream), workers.completions.new_ticket()
        if table.region is None:
            raise DeviceError("this table has been closed")
        # First, as the loop may hear of its end before a call on another thread has returned.
        workers.completions.expect(ticket, _KeepMapped([table.region]))
        try:
            status = workers.cuda.upload(
                ticket, handle, ranges, source, table.address, table.size, int(UPLOAD_SECONDS * 1e3)
            )
        except (IndexError, TypeError):
            workers.completions.withdraw(ticket)
            raise range_error(table.size) from None
        with self._noting_tables:
            self._table_streams[table] = handle
            self._unfenced.setdefault(handle, set()).add(table)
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
            self._unfenced.clear()
            in_use.extend(workers.completions.waiting.values())
            if workers.cuda.idle:
                with contextlib.suppress(DeviceError):
                    self._gpu.watched(workers.cuda.stop)
                workers.completions.close()
                with contextlib.suppress(DeviceError):
                    self._gpu.watched(lambda: self._free(workers, in_use))
            else:
                # Work on a GPU cannot be cancelled, so its memory goes only when it does end.
                workers.completions.close()
                threading.Thread(
                    target=self._free, args=(workers, in_use), name="kvflow-close", daemon=True
                ).start()

    def _free(self, workers: _Workers, in_use: list[object] | None = None) -> None:
        workers.cuda.stop()
        if in_use:
            in_use.clear()
        with contextlib.suppress(DeviceError), self._gpu.current(workers.context):
            workers.handles.close()
        workers.handles.close()  # What is left if a failed context could not be made current.
        self._gpu.release()

    def _device_memory(self, size: int, reserved: int) -> BackedMemory:
        return BackedMemory(DeviceBacking(self._gpu, reserved), size, self._gpu.ordinal)

    def _working(self) -> _Workers:
        self._gpu.check()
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
