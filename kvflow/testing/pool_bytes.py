"""A pool's pages as plain bytes, on the cpu or on a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvflow.model import DTYPE_BITS


class PoolBytes:
    """Reads and writes whole pages of one view. The last axis counts bytes."""

    def __init__(self, view: Any) -> None:
        self._view = view
        self.dtype: str = view.dtype
        self.pages = view.shape[0]
        self.page_shape = (*view.shape[1:-1], view.shape[-1] * DTYPE_BITS[view.dtype] // 8)
        self._on_gpu = hasattr(view, "__cuda_array_interface__")
        if self._on_gpu:
            from kvflow.devices.cuda.context import Gpu

            self._gpu = Gpu(view.__dlpack_device__()[1])
        else:
            self._array: NDArray[np.uint8] = np.asarray(view).view(np.uint8)

    def read(self, pages: NDArray[Any]) -> NDArray[np.uint8]:
        if not self._on_gpu:
            return np.asarray(self._array[pages])
        data = np.empty((len(pages), *self.page_shape), np.uint8)
        self._copy(pages, data, to_device=False)
        return data

    def write(self, pages: NDArray[Any], data: NDArray[np.uint8]) -> None:
        if self._on_gpu:
            self._copy(pages, np.ascontiguousarray(data), to_device=True)
        else:
            self._array[pages] = data

    def _copy(self, pages: NDArray[Any], data: NDArray[np.uint8], *, to_device: bool) -> None:
        from cuda.bindings import driver

        gpu, view = self._gpu, self._view
        context = gpu.retain()
        try:
            with gpu.current(context):
                for page, row in zip(pages.tolist(), data, strict=True):
                    ends = view.address + page * view.strides[0], row.ctypes.data
                    gpu.call(driver.cuMemcpy, *ends[:: 1 if to_device else -1], row.nbytes)
                if to_device:  # From pageable memory, cuMemcpy may return before the copy ends.
                    gpu.call(driver.cuStreamSynchronize, 0)
        finally:
            gpu.release()
