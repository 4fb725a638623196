"""Memory shared with other array libraries, by DLPack: our views, and their tensors."""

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

    @property
    def dlpack(self) -> tuple[int, int, int]:
        return self.dlpack_code, 8 * self.bytes, 1


# The array interfaces cannot name bfloat16 or float8, so they give their bits as unsigned ints.
_DTYPES = {
    "int8": _Dtype(0, 1, "|i1"),
    "int16": _Dtype(0, 2, "<i2"),
    "int32": _Dtype(0, 4, "<i4"),
    "int64": _Dtype(0, 8, "<i8"),
    "uint8": _Dtype(1, 1, "|u1"),
    "uint16": _Dtype(1, 2, "<u2"),
    "uint32": _Dtype(1, 4, "<u4"),
    "uint64": _Dtype(1, 8, "<u8"),
    "float16": _Dtype(2, 2, "<f2"),
    "float32": _Dtype(2, 4, "<f4"),
    "float64": _Dtype(2, 8, "<f8"),
    "bfloat16": _Dtype(4, 2, "<u2"),
    "float8_e4m3fn": _Dtype(10, 1, "|u1"),
    "float8_e5m2": _Dtype(12, 1, "|u1"),
    "float8_e8m0fnu": _Dtype(14, 1, "|u1"),
}
_DTYPE_NAMES = {dtype.dlpack: name for name, dtype in _DTYPES.items()}
_DTYPE_NAMES[17, 4, 2] = "uint8"  # Two float4 values to a byte, as in our own pools.
_DLPACK_CPU = 1
_DLPACK_CUDA = 2
_DLPACK_PINNED = 3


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

    def __dlpack__(self, **options: Any) -> Any:
        # A `stream` needs no wait: a page is named in a table only after its copies have ended.
        dtype = _DTYPES[self.dtype]
        strides = [stride // dtype.bytes for stride in self.strides]
        return native.export_array(
            self._owner, self.address, self.shape, strides, dtype.dlpack, self._device
        ).__dlpack__(**options)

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


@attrs.frozen(eq=False)
class Tensor:
    """Where another library's tensor lies. Its memory lives for as long as `owner` does."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes. They may be zero or negative."""
    dtype: str
    device: str
    """`cpu` or `cuda:N`."""
    writable: bool
    owner: object = attrs.field(repr=False)


def describe_tensor(tensor: object) -> Tensor:
    """Takes any object with `__dlpack__`, and copies nothing."""
    kind = type(tensor).__name__
    if not hasattr(tensor, "__dlpack__"):
        raise InvalidArgumentError(f"a {kind} is not a tensor; give an object with __dlpack__")
    try:
        array = native.import_array(tensor)
    except TypeError:
        raise InvalidArgumentError(
            f"this {kind} cannot be shared by DLPack; give a strided tensor of numbers that has "
            "memory on the cpu or on a GPU"
        ) from None
    if (dtype := _DTYPE_NAMES.get(array.dtype)) is None:
        raise InvalidArgumentError(
            f"cannot use a {kind} of type {getattr(tensor, 'dtype', array.dtype)}; "
            f"use {', '.join(_DTYPES)}"
        )
    device_type, ordinal = array.device
    if device_type not in (_DLPACK_CPU, _DLPACK_PINNED, _DLPACK_CUDA):
        raise InvalidArgumentError(
            f"this {kind} is on DLPack's device type {device_type}; move it to the cpu or to CUDA"
        )
    device = f"cuda:{ordinal}" if device_type == _DLPACK_CUDA else "cpu"
    strides = tuple(stride * _DTYPES[dtype].bytes for stride in array.strides)
    return Tensor(array.address, tuple(array.shape), strides, dtype, device, array.writable, array)
