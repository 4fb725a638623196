"""What this machine does without kvflow: the limits that `kvflow bench` puts beside each route."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import importlib.util
import os
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from kvflow.devices.device import Device, Memory
from kvflow.errors import ConfigError, StoreError
from kvflow.stores.valkey.format import record_prefix_of
from kvflow.stores.valkey.url import RemoteUrl, address_text

_BYTES_PER_CALL = 16 << 20
_SERVER_TIMEOUT = 10.0
_KEY_SECONDS = 3600  # In case the process is killed before it can remove its keys.


@attrs.frozen
class Limit:
    """Blocking calls that move the whole volume down to a tier, and up again."""

    method: str
    write: Callable[[], object]
    read: Callable[[], object]
    reset: Callable[[], object] = lambda: None
    forget: Callable[[bytes], object] = lambda namespace: None
    """Removes what a clear leaves of a namespace."""


def _bytes_of(memory: Memory) -> memoryview:
    return memoryview((ctypes.c_char * memory.size).from_address(memory.address)).cast("B")


@contextlib.contextmanager
def random_buffer(device: Device, volume: int) -> Iterator[Memory]:
    """Host memory of the kind that the manager uses. Some disks skip zeros, so it is random."""
    with contextlib.closing(device.allocate_host(volume)) as memory:
        np.random.default_rng().random(out=np.frombuffer(_bytes_of(memory)))
        yield memory


@contextlib.contextmanager
def memory_limit(device: Device, host: Memory) -> Iterator[Limit]:
    with contextlib.ExitStack() as stack:
        own = stack.enter_context(contextlib.closing(device.allocate(host.size)))
        copy: Callable[[int, int, int], object]
        if device.name == "cpu":
            method, copy = "one memcpy", ctypes.memmove
        else:
            method = "plain cuMemcpy, pinned"
            copy = stack.enter_context(_cuda_copy(int(device.name.removeprefix("cuda:"))))
        down = partial(copy, host.address, own.address, host.size)
        up = partial(copy, own.address, host.address, host.size)
        up()
        yield Limit(method, down, up)


@contextlib.contextmanager
def _cuda_copy(ordinal: int) -> Iterator[Callable[[int, int, int], None]]:
    from cuda.bindings import driver

    from kvflow.devices.cuda.context import Gpu
    from kvflow.devices.cuda.memory import HOST_PIECE_BYTES

    gpu = Gpu(ordinal)
    context = gpu.retain()

    def copy(target: int, source: int, size: int) -> None:
        with gpu.current(context):
            for at in range(0, size, HOST_PIECE_BYTES):  # No copy may span two registrations.
                piece = min(HOST_PIECE_BYTES, size - at)
                gpu.call(driver.cuMemcpy, target + at, source + at, piece)
            gpu.call(driver.cuStreamSynchronize, 0)

    try:
        yield copy
    finally:
        gpu.release()


@contextlib.contextmanager
def disk_limit(path: Path, host: Memory) -> Iterator[Limit]:
    """Like the disk tier, it bypasses the page cache where the file system allows."""
    data = _bytes_of(host)

    def move(call: Callable[[int, list[memoryview], int], int], flags: int) -> None:
        file = os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o600)
        try:
            done = 0
            while done < len(data):
                if not (moved := call(file, [data[done : done + _BYTES_PER_CALL]], done)):
                    raise StoreError(f"{path} was cut short during the run; run again")
                done += moved
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path.parent.parent)) from None
        finally:
            os.close(file)

    method, flags = "sequential, O_DIRECT", os.O_DIRECT
    try:
        move(os.pwritev, flags)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EFAULT):
            raise
        method, flags = "sequential, page cache", 0
    try:
        yield Limit(method, partial(move, os.pwritev, flags), partial(move, os.preadv, flags))
    finally:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def bare_client(url: RemoteUrl) -> Iterator[Any]:
    """A client that has reached its server or cluster. Its errors leave as StoreError."""
    try:
        import valkey
        from valkey.exceptions import ValkeyClusterException, ValkeyError
    except ImportError:
        raise ConfigError(
            "--remote-url needs the valkey client: pip install 'kvflow[valkey]'"
        ) from None
    host, port = url.address
    options: dict[str, Any] = url.options | {"ssl": url.tls, "socket_timeout": _SERVER_TIMEOUT}
    try:
        with contextlib.ExitStack() as stack:
            place: Any = (
                {"unix_socket_path": host} if port is None else {"host": host, "port": port}
            )
            client: Any = stack.enter_context(valkey.Valkey(**place, **options))
            if _is_clustered(client):
                del options["db"]
                cluster: Any = valkey.ValkeyCluster
                client = stack.enter_context(cluster(host, port, **options))
            yield client
    except (ValkeyError, ValkeyClusterException) as error:
        cause = url.hide_password(str(error)).rstrip(".")
        raise StoreError(
            f"the server at {address_text(url.address)} failed: {cause}. "
            "Check the server and --remote-url"
        ) from None


def _is_clustered(client: Any) -> bool:
    from valkey import ResponseError

    try:
        client.execute_command("CLUSTER SLOTS")
    except ResponseError:
        return False
    return True


@contextlib.contextmanager
def remote_limit(client: Any, host: Memory, page_bytes: int) -> Iterator[Limit]:
    """One value for each page, pipelined, under names that nobody else has."""
    data, prefix = _bytes_of(host), f"kvflow:bench:{secrets.token_hex(16)}"
    starts = range(0, len(data), page_bytes)
    per_trip = max(1, _BYTES_PER_CALL // page_bytes)

    def for_each_page(queue: Callable[[Any, str, int], object]) -> None:
        for first in range(0, len(starts), per_trip):
            pipeline = client.pipeline(transaction=False)
            for start in starts[first : first + per_trip]:
                queue(pipeline, f"{prefix}:{start}", start)
            if None in pipeline.execute():
                raise StoreError("the server evicted values at once; give a smaller --volume")

    def put(pipeline: Any, name: str, start: int) -> None:
        pipeline.set(name, data[start : start + page_bytes], ex=_KEY_SECONDS)

    def forget(namespace: bytes) -> None:
        for name in client.scan_iter(f"{record_prefix_of(namespace)}*", 10_000):
            client.unlink(name)

    read = partial(for_each_page, lambda pipeline, name, _: pipeline.get(name))
    remove = partial(for_each_page, lambda pipeline, name, _: pipeline.unlink(name))
    parser = "C" if importlib.util.find_spec("libvalkey") else "Python"  # It bounds the reads.
    try:
        yield Limit(
            f"bare client, {parser} parser", partial(for_each_page, put), read, remove, forget
        )
    finally:
        remove()
