"""Views as other array libraries see them."""

import gc
import weakref

import attrs
import numpy as np
import pytest
from device_kit import KIB, opened, read

from kvflow.devices.views import describe_tensor
from kvflow.errors import InvalidArgumentError
from kvflow.model import DTYPE_BITS

WIDTHS = {name: bits // 8 for name, bits in DTYPE_BITS.items() if bits >= 8}
WIDTHS |= {"int32": 4, "int64": 8}


def torch_that_shares(dtype):
    torch = pytest.importorskip("torch")
    try:
        torch.empty(1, dtype=getattr(torch, dtype)).__dlpack__()
    except (AttributeError, BufferError, RuntimeError):
        pytest.skip(f"the DLPack of torch {torch.__version__} has no {dtype}")
    return torch


@pytest.fixture
async def memory():
    async with opened("cpu") as device:
        yield device.allocate(4 * KIB)


@pytest.mark.parametrize("convert", [np.from_dlpack, np.asarray])
def test_numpy_writes_through_a_strided_view(memory, convert):
    array = convert(memory.view(4, (3, 2), (16, 4), "int32"))
    array[2, 1] = 0x01020304
    assert read(memory, 40, 4) == b"\4\3\2\1"


@pytest.mark.parametrize(("dtype", "width"), WIDTHS.items())
async def test_torch_sees_every_dtype_in_place(device_name, dtype, width):
    torch = torch_that_shares(dtype)
    async with opened(device_name) as device:
        on_gpu = device_name != "cpu" and torch.cuda.is_available()
        memory = device.allocate(KIB) if on_gpu else device.allocate_host(KIB)
        view = memory.view(64, (2, 3), (64, width), dtype)
        tensor = torch.from_dlpack(view)
        assert tensor.dtype == getattr(torch, dtype)
        assert (tensor.data_ptr(), tensor.stride()) == (view.address, (64 // width, 1))
        two = torch.tensor([2]).to(tensor.dtype)
        tensor[1, 2:].copy_(two)
        assert read(memory, 128 + 2 * width, width) == two.view(torch.uint8).numpy().tobytes()


def test_a_consumer_of_unversioned_capsules_is_served(memory):
    torch = pytest.importorskip("torch")
    torch.from_dlpack(memory.view(0, (2,), (1,), "uint8").__dlpack__())[1] = 9
    assert read(memory, 0, 2) == b"\0\x09"


@pytest.mark.parametrize("export", [np.from_dlpack, np.asarray, lambda view: view.__dlpack__()])
def test_an_export_keeps_the_memory_for_exactly_as_long_as_it_lives(memory, export):
    lease = weakref.ref(memory.region.owner)
    exported = export(memory.view(0, (8,), (1,), "uint8"))
    memory.close()
    gc.collect(0)
    assert lease() is not None
    del exported
    assert lease() is None


def test_a_copy_is_refused_rather_than_aliased(memory):
    with pytest.raises(BufferError, match="copy"):
        np.from_dlpack(memory.view(0, (8,), (1,), "uint8"), copy=True)


@pytest.mark.parametrize(
    "layout",
    [
        (0, (2,), (1,), "float4_e2m1fn"),
        (0, (2, 2), (4,), "int32"),
        (2, (2,), (4,), "int32"),
        (0, (2,), (6,), "int32"),
        (8, (2,), (-4,), "int32"),
        (0, (2**50,), (4,), "int32"),
    ],
)
def test_an_impossible_view_is_refused(memory, layout):
    with pytest.raises(InvalidArgumentError):
        memory.view(*layout)


@pytest.mark.parametrize(("dtype", "width"), [*WIDTHS.items(), ("float64", 8)])
def test_a_strided_torch_tensor_is_described_in_place(dtype, width):
    torch = torch_that_shares(dtype)
    tensor = torch.empty(4, 6, dtype=getattr(torch, dtype))[1:, ::2]
    described = describe_tensor(tensor)
    assert (described.address, described.shape) == (tensor.data_ptr(), (3, 3))
    assert described.strides == (6 * width, 2 * width)
    assert (described.dtype, described.device, described.writable) == (dtype, "cpu", True)


def test_a_description_keeps_its_array_and_says_if_it_is_read_only():
    array = np.arange(8, dtype=np.int32)
    alive, address = weakref.ref(array), array.ctypes.data
    array.flags.writeable = False
    described = describe_tensor(array[::-2])
    del array
    assert (described.address, described.strides) == (address + 28, (-8,))
    assert not described.writable
    assert alive() is not None
    del described
    assert alive() is None


async def test_our_own_views_are_described(device_name):
    async with opened(device_name) as device:
        view = device.allocate(KIB).view(16, (2, 3), (64, 2), "bfloat16")
        described = describe_tensor(view)
        assert attrs.astuple(described)[:-1] == (
            view.address, (2, 3), (64, 2), "bfloat16", device_name, True
        )  # fmt: skip


@pytest.mark.parametrize(
    ("thing", "cause"),
    [
        (None, "NoneType is not a tensor"),
        (bytearray(4), "bytearray is not a tensor"),
        (np.array(["text"]), "cannot be shared"),
        (np.zeros(2, ">i4"), "cannot be shared"),
        (np.zeros(2, np.complex64), "complex64"),
    ],
)
def test_what_is_no_tensor_of_numbers_is_refused(thing, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        describe_tensor(thing)


def test_a_torch_tensor_without_strided_memory_is_refused():
    torch = pytest.importorskip("torch")
    for tensor in (torch.empty(2, device="meta"), torch.eye(2).to_sparse()):
        with pytest.raises(InvalidArgumentError, match="cannot be shared"):
            describe_tensor(tensor)
