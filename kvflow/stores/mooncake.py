"""A `kvflow.Store` in a Mooncake pool: one object for each page."""

from __future__ import annotations

import contextlib
import http.client
import importlib
import itertools
import os
import re
import socket
import struct
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvflow.errors import ConfigError, StoreError
from kvflow.log import log
from kvflow.stores.custom import Store, StoreBatch
from kvflow.stores.store import GENERATIONS, Mask
from kvflow.stores.urls import StoreUrl

_OPTIONS = ("size", "protocol", "rdma_devices", "local_hostname", "metadata_server", "admin_port")
_ROOT = "kvflow:1:"
_NAME = re.compile(r"[0-9a-z]+/[0-9a-f]{64}")
_NAMES_PER_CALL = 1024
_CLIENT_BUFFER_BYTES = 1 << 20  # Only generations go through it: pages have the batch's memory.
_HAND_OFF_MILLISECONDS = 3_600_000
_RECORDS = 8
_RECORD = struct.Struct("<QI")

# Mooncake's error codes.
_NO_ROOM, _TOO_LARGE, _NOT_READY, _NOT_FOUND, _EXISTS = -200, -600, -703, -704, -705

# A client's destructor holds the GIL while it waits for the master, so these are never dropped.
_left_open: list[object] = []


class MooncakeStore(Store):
    name = "remote"

    def __init__(self, url: str, *, timeout: float) -> None:
        parsed = StoreUrl(url, "mooncake://MASTER[:PORT][?size=SIZE&protocol=rdma]", _OPTIONS)
        parts, self._options = parsed.parts, parsed.options
        if not parts.hostname or parts.path.strip("/") or "@" in parts.netloc:
            raise parsed.malformed("it names no master, or has a path or a password")
        admin_port = self._options.get("admin_port", "9003")
        if not re.fullmatch(r"[0-9]{1,5}", admin_port) or int(admin_port) > 65535:
            raise parsed.malformed("its admin_port is not a port")
        if self._options.setdefault("protocol", "tcp") not in ("tcp", "rdma", "efa"):
            raise parsed.malformed("its protocol is not tcp, rdma or efa")
        self._host, self._port = parts.hostname, 50051 if parsed.port is None else parsed.port
        self._admin_port, self._lent, self._timeout = int(admin_port), parsed.size(), timeout
        self._lock = threading.Lock()
        self._client: Any = None
        self._calls: set[object] = set()
        self._registered: dict[int, NDArray[np.uint8]] = {}  # By thread.
        self._closed = self._has_warned = False

    def open(self) -> None:
        # The client reads these alone. Its own values would keep a thread for minutes.
        os.environ.setdefault("MC_RPC_TIMEOUT_MS", str(int(1000 * max(4 * self._timeout, 2.0))))
        os.environ.setdefault("MC_STORE_CLIENT_SETUP_RETRIES", "3")
        try:
            self._library = importlib.import_module("mooncake.store")
        except ImportError as error:
            raise ConfigError(
                f"mooncake:// needs Mooncake's client ({error}): pip install 'kvflow[mooncake]', "
                "and install libibverbs"
            ) from None
        self._closed = False
        try:
            with self._connected():
                pass
        except OSError:
            log.warning("Mooncake's master does not answer, and gives misses until it does")

    def close(self) -> None:
        with self._lock:
            client, self._client, self._closed = self._client, None, True
            registered, self._registered = self._registered, {}
        if client is not None:
            with contextlib.suppress(OSError):
                if not self._calls and self._reach_master():
                    client.close()
                    return
            _left_open.append((client, registered))

    def contains(self, batch: StoreBatch) -> Mask:
        with self._connected() as client:
            return _checked(client.batch_is_exist(_names(batch))).astype(np.bool_)

    def read(self, batch: StoreBatch) -> None:
        with self._connected() as client:
            codes = client.batch_get_into(_names(batch), *self._places(client, batch))
        _checked(codes, _NOT_FOUND, _NOT_READY, _TOO_LARGE)

    def write(self, batch: StoreBatch) -> Mask:
        config = self._library.ReplicateConfig()
        if batch.temporary:
            config.soft_pin_action = self._library.SoftPinAction.ENABLE
            config.soft_pin_ttl_ms = _HAND_OFF_MILLISECONDS
        with self._connected() as client:
            codes = client.batch_put_from(_names(batch), *self._places(client, batch), config)
        if _NO_ROOM in codes and not self._has_warned:
            self._has_warned = True
            log.warning("Mooncake's pool has no room: if nobody lends it memory, add ?size=")
        return np.isin(_checked(codes, _NO_ROOM, _EXISTS), (0, _EXISTS))

    def delete(self, batch: StoreBatch) -> None:
        with self._connected() as client:
            _checked(client.batch_remove(_names(batch), force=True), _NOT_FOUND, _NOT_READY)

    def touch(self, batch: StoreBatch) -> None:
        if len(batch):  # A look-up renews their leases, and the oldest lease is evicted first.
            self.contains(batch)

    def scan(self, prefix: str) -> Iterator[tuple[str, int]]:
        names = (name for name in self._all_names() if name.startswith(_ROOT + prefix))
        pages = (name for name in names if _NAME.fullmatch(name, len(_ROOT)))
        while chunk := list(itertools.islice(pages, _NAMES_PER_CALL)):
            with self._connected() as client:
                if not (described := client.batch_get_replica_desc(chunk)):
                    _checked(client.batch_is_exist(chunk))  # A fault also gives no answers.
            for name, replicas in described.items():
                if replicas:
                    yield name.removeprefix(_ROOT), _size_of(replicas[0])

    def clear(self, namespace: str) -> None:
        with self._connected() as client:
            _checked([client.remove_by_regex(f"^{_ROOT}{namespace}/.*", force=True)])

    def claim(self, batch: StoreBatch) -> bool:
        with self._connected() as client:
            code = client.remove(_names(batch)[0], force=True)
        return bool(_checked([code], _NOT_FOUND, _NOT_READY)[0] == 0)

    def agree(self, namespace: str, generation: int) -> int:
        """The highest of a few records. Each is written only where there is none."""
        names = [f"{_ROOT}generation:{namespace}:{slot}" for slot in range(_RECORDS)]
        with self._connected() as client:
            for _ in range(_RECORDS):
                held = list(itertools.compress(names, _checked(client.batch_is_exist(names))))
                records = dict(zip(held, client.get_batch(held) if held else [], strict=True))
                if not all(records.values()):
                    continue  # It has just been removed, or its memory is out of reach.
                held.sort(key=lambda name: _decoded(records[name]))
                if (highest := _decoded(records[held[-1]]) if held else 0) >= generation:
                    return highest
                if len(held) > _RECORDS // 2:
                    client.remove(held[0], force=True)
                config = self._library.ReplicateConfig()
                config.with_hard_pin = True
                for name in [name for name in names if name not in held][:1]:
                    _checked([client.put(name, _encoded(generation), config)], _EXISTS)
        raise OSError("Mooncake does not keep the generation")

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        call = object()
        self._calls.add(call)
        try:
            if (client := self._client) is None:
                address = self._reach_master()
                with self._lock:
                    if self._closed:
                        raise OSError("the store is closed")
                    client = self._client = self._client or self._set_up(address)
            yield client
        finally:
            self._calls.remove(call)

    def _reach_master(self) -> str:
        """Returns our address on the way there.

        Setting up and closing hold the GIL, so they are tried only on a master that is running:
        one that hangs up when we do.
        """
        with socket.create_connection((self._host, self._port), max(self._timeout, 0.5)) as probe:
            address = str(probe.getsockname()[0])
            probe.shutdown(socket.SHUT_WR)
            probe.recv(1)
        return address

    def _set_up(self, address: str) -> Any:
        client, options = self._library.MooncakeDistributedStore(), self._options
        host = f"[{self._host}]" if ":" in self._host else self._host
        code = client.setup(
            options.get("local_hostname", address),
            options.get("metadata_server", "P2PHANDSHAKE"),
            self._lent,
            _CLIENT_BUFFER_BYTES,
            options["protocol"],
            options.get("rdma_devices", ""),
            f"{host}:{self._port}",
        )
        if code:
            raise StoreError(
                f"Mooncake's client cannot be set up (code {code}). Check the URL's options, and "
                "that the master is of the client's version"
            )
        return client

    def _places(self, client: Any, batch: StoreBatch) -> tuple[list[int], list[int]]:
        """The values' addresses and sizes, in memory that the client knows."""
        memory, thread = batch.memory, threading.get_ident()
        if (known := self._registered.get(thread)) is not memory:
            if known is not None:
                client.unregister_buffer(known.ctypes.data)
                del self._registered[thread]
            _checked([client.register_buffer(memory.ctypes.data, len(memory))])
            self._registered[thread] = memory
        return (batch.offsets + np.uint64(memory.ctypes.data)).tolist(), batch.sizes.tolist()

    def _all_names(self) -> Iterator[str]:
        """The client cannot list, so this asks the master's HTTP server."""
        master = http.client.HTTPConnection(self._host, self._admin_port, 60)
        try:
            master.request("GET", "/get_all_keys")
            if (answer := master.getresponse()).status != 200:
                raise OSError
            yield from (line.decode(errors="replace").rstrip("\n") for line in answer)
        except (OSError, http.client.HTTPException):
            raise StoreError(
                f"Mooncake's master lists no keys on port {self._admin_port}. "
                "Give its --metrics_port in the URL, as admin_port"
            ) from None
        finally:
            master.close()


def _names(batch: StoreBatch) -> list[str]:
    return StoreBatch(_ROOT + batch.namespace, batch.keys).names


def _checked(answers: list[int], *harmless: int) -> NDArray[np.int64]:
    codes = np.array(answers, np.int64)
    if len(faults := codes[codes < 0]) and len(faults := faults[~np.isin(faults, harmless)]):
        raise OSError(f"Mooncake answers with code {faults[0]}")
    return codes


def _size_of(replica: Any) -> int:
    if replica.is_memory_replica():
        return int(replica.get_memory_descriptor().buffer_descriptor.size)
    return int(replica.get_disk_descriptor().object_size)


def _encoded(generation: int) -> bytes:
    return _RECORD.pack(generation, zlib.crc32(generation.to_bytes(8, "little")))


def _decoded(record: bytes) -> int:
    generation = int.from_bytes(record[:8], "little")
    return generation if generation < GENERATIONS and record == _encoded(generation) else 0
