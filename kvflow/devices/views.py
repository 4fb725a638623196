"""Zero-copy, writable views of pools and tables, for other array libraries."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import attrs

from kvflow._native import copy as native
from kvflow.errors import InvalidArgumentError


class _Dtype(NamedTuple):
    dlpack_code: int
    bytes: int
    typestr: str


# The array interfaces cannot name bfloat16 or float8, so they give their bits as unsigned ints.
_DTYPES = {
    "int8": _Dtype(0, 1, "|i1"),
    "int32": _Dtype(0, 4, "<i4"),
    "int64": _Dtype(0, 8, "<i8"),
    "uint8": _Dtype(1, 1, "|u1"),
    "float16": _Dtype(2, 2, "<f2"),
    "float32": _Dtype(2, 4, "<f4"),
    "bfloat16": _Dtype(4, 2, "<u2"),
    "float8_e4m3fn": _Dtype(10, 1, "|u1"),
    "float8_e5m2": _Dtype(12, 1, "|u1"),
}
_DLPACK_CPU = 1
_DLPACK_CUDA = 2


def _dtype(name: str) -> _Dtype:
    if name not in _DTYPES:
        raise InvalidArgumentError(f"cannot view memory as {name!r}; use {', '.join(_DTYPES)}")
    return _DTYPES[name]


@attrs.frozen(eq=False)
class _View:
    _owner: object = attrs.field(repr=False)
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    dtype: str
    _device: tuple[int, int] = attrs.field(repr=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
        **_: Any,
    ) -> Any:
        # `stream` needs no wait: a page is named in a table only after its copies have ended.
        if copy or (dl_device is not None and tuple(dl_device) != self._device):
            raise BufferError("a kvflow view is exported in place; import it first, then copy it")
        code, width, _typestr = _DTYPES[self.dtype]
        return native.export_dlpack(
            self._owner,
            self.address,
            self.shape,
            [stride // width for stride in self.strides],
            (code, 8 * width),
            self._device,
            max_version is not None and max_version[0] >= 1,
        )

    def _interface(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": _DTYPES[self.dtype].typestr,
        }


class HostView(_View):
    """Host memory, for `torch.from_dlpack`, `np.from_dlpack` and `np.asarray`."""

    __array_interface__ = property(_View._interface)


class CudaView(_View):
    """GPU memory, for `torch.from_dlpack`, CuPy and Numba."""

    __cuda_array_interface__ = property(_View._interface)


@attrs.frozen
class Region:
    """Addresses that stay valid for as long as `owner` is alive."""

    owner: object
    address: int
    size: int
    cuda_ordinal: int | None = None

    def view(
        self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str
    ) -> HostView | CudaView:
        width = _dtype(dtype).bytes
        if (
            len(shape) != len(strides)
            or min((offset, *shape, *strides)) < 0
            or any(step % width for step in (offset, *strides))
        ):
            raise InvalidArgumentError(
                f"a {dtype} view of shape {shape} needs an offset and one stride per dimension, "
                f"all multiples of {width} bytes and none negative; got {offset} and {strides}"
            )
        last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        end = offset + (last + width if all(shape) else 0)
        if end > self.size:
            raise InvalidArgumentError(f"the view ends at byte {end:,} of only {self.size:,}")
        layout = (int(self.address + offset), tuple(map(int, shape)), tuple(map(int, strides)))
        if self.cuda_ordinal is None:
            return HostView(self.owner, *layout, dtype, (_DLPACK_CPU, 0))
        return CudaView(self.owner, *layout, dtype, (_DLPACK_CUDA, self.cuda_ordinal))


def dense_strides(shape: tuple[int, ...], dtype: str) -> tuple[int, ...]:
    """The strides, in bytes, of a C-ordered array."""
    width = _dtype(dtype).bytes
    return tuple(width * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
