import asyncio
import socket
import sys
import traceback

import pytest
import servers
from stored_pages import NAMESPACE, OTHER_NAMESPACE, Sheet, get, held, keys_of, opened, put, until
from structlog.testing import capture_logs

from kvflow.devices.selection import select_device
from kvflow.errors import ConfigError, StoreError
from kvflow.stores.chain import StoreChain
from kvflow.stores.valkey.store import RemoteStore

MIB = 1 << 20
PASSWORD = "hunter2 /@#%é"


@pytest.fixture
def server():
    with servers.server() as running:
        yield running


def name_of(number):
    digits = keys_of([number]).tobytes().hex()
    return f"kvflow:1:{NAMESPACE[:16].hex()}:{{{digits[:3]}}}{digits[3:]}"


async def serves(store, numbers):
    return await put(store, numbers) == await get(store, numbers) == list(numbers)


async def test_pages_of_any_size_are_shared_between_clients(server):
    sizes = [1, 4097, 65_472, 65_473, 2 * MIB, 9 * MIB + 5] + [30] * 300
    numbers = list(range(len(sizes)))
    async with opened(RemoteStore(server.url)) as first, opened(RemoteStore(server.url)) as second:
        assert await put(first, numbers, sizes) == numbers
        assert await held(second, range(400)) == numbers
        assert await get(second, [999, *numbers], [3 * MIB, *sizes]) == numbers
        assert second.usage().errors == 0
        await second.discard(keys_of([*numbers, 999]))
        assert server.call("DBSIZE") == 0


@pytest.mark.parametrize(
    "commands",
    [
        [("SETRANGE", name_of(3), 100, "flip")],
        [("SETRANGE", name_of(3) + ":1", 100, "flip")],
        [("SET", name_of(3), "short")],
        [("APPEND", name_of(3) + ":1", "x" * 9000)],
        [("DEL", name_of(3) + ":1")],
        [("COPY", name_of(4) + part, name_of(3) + part, "REPLACE") for part in ("", ":1")],
        [("DEL", name_of(3)), ("LPUSH", name_of(3), "a list")],
    ],
)
async def test_a_damaged_page_is_a_miss_and_is_forgotten(server, commands):
    async with opened(RemoteStore(server.url)) as store:
        await put(store, range(6), 70_000)
        for command in commands:
            server.call(*command)
        assert await get(store, range(6), 70_000) == [0, 1, 2, 4, 5]
        assert await held(store, range(6)) == [0, 1, 2, 4, 5]
        assert (server.call("DBSIZE"), store.usage().errors) == (10, 1)


async def test_clear_empties_only_its_namespace_and_covers_writes_in_flight(server):
    server.call("SET", "someone else's", 1)
    async with (
        opened(RemoteStore(server.url)) as store,
        opened(RemoteStore(server.url), OTHER_NAMESPACE) as other,
    ):
        await put(other, [1])
        await put(store, range(1500), 10)
        sheets = [Sheet([number], MIB) for number in range(2000, 2012)]
        writes = [asyncio.create_task(store.write(each.pages, each.ranks)) for each in sheets]
        await asyncio.sleep(0)
        await store.clear()
        await asyncio.gather(*writes)
        assert server.call("DBSIZE") == 2
        assert await get(other, [1]) == [1]


async def test_a_full_server_refuses_whole_pages_and_still_serves(server):
    async with opened(RemoteStore(server.url)) as store:
        server.call("CONFIG", "SET", "maxmemory", "12mb")
        stored = await put(store, range(8), 3 * MIB)
        assert 0 < len(stored) < 8
        assert await held(store, range(8)) == await get(store, range(8), 3 * MIB) == stored
        assert store.usage().errors == 8 - len(stored)


async def test_a_password_and_tls():
    with servers.server(password=PASSWORD, tls=True) as server:
        async with opened(RemoteStore(server.url)) as store:
            assert await put(store, [1], 2 * MIB) == await get(store, [1], 2 * MIB) == [1]
        untrusted = server.url.partition("?")[0]
        misnamed = server.url.replace(servers.HOST, "localhost")
        for url in (untrusted, misnamed):
            with pytest.raises(StoreError, match="certificate"):
                await RemoteStore(url).open(NAMESPACE)
        async with opened(RemoteStore(f"{misnamed}&ssl_check_hostname=false")) as store:
            assert await held(store, [1]) == [1]


async def test_rejected_credentials_are_a_typed_error_that_hides_them():
    with servers.server(password=PASSWORD) as server:
        for url in (
            server.url.replace("hunter2", "hunter3"),
            f"redis://{servers.HOST}:{server.port}",
            f"{server.url}/999",
        ):
            with capture_logs() as logs, pytest.raises(StoreError, match="Check the") as raised:
                await RemoteStore(url).open(NAMESPACE)
            assert "hunter" not in f"{raised.value} {raised.value.__cause__} {logs}"


@pytest.mark.parametrize(
    "url",
    [
        "",
        "localhost:6379",
        "http://:hunter2@localhost",
        "redis://:hunter2@",
        "redis://:hunter2@localhost:port",
        "redis://:hunter2#x@localhost",
        "redis://localhost:1/hunter2@localhost",
        "redis://:hunter2@[::1",
        "redis://:hunter2@localhost..",
        "redis://localhost?password=hunter2",
        "redis://localhost?expire=0",
        "unix://hunter2/socket",
        "unix:///socket?db=hunter2",
        "rediss://localhost?hunter2=1",
        "rediss://localhost?ssl_ca_certs=hunter2",
        pytest.param("rediss://localhost?ssl_ca_certs=" + "hunter2" * 999, id="a long path"),
        "rediss://localhost?ssl_cert_reqs=hunter2",
    ],
)
def test_a_malformed_url_is_a_typed_error_that_does_not_repeat_it(url):
    with pytest.raises(ConfigError, match="remote URL") as raised:
        RemoteStore(url)
    assert "hunter" not in "".join(traceback.format_exception(raised.value))


async def test_a_missing_client_names_the_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "valkey", None)
    monkeypatch.delitem(sys.modules, "kvflow.stores.valkey.node", raising=False)
    with pytest.raises(ConfigError, match=r"kvflow\[valkey\]"):
        await RemoteStore(server.url).open(NAMESPACE)


async def test_a_port_that_speaks_another_protocol_gives_misses():
    pytest.importorskip("valkey")

    def answer(reader, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    listener = socket.create_server((servers.HOST, 0))
    url = f"redis://{servers.HOST}:{listener.getsockname()[1]}"
    async with await asyncio.start_server(answer, sock=listener), opened(RemoteStore(url)) as store:
        assert await put(store, [1]) == await get(store, [1]) == []


async def test_a_server_that_is_down_at_open_is_used_once_it_is_up(server):
    server.kill()
    async with opened(RemoteStore(server.url)) as store:
        assert await put(store, [1]) == await held(store, [1]) == []
        with pytest.raises(StoreError, match="not cleared"):
            await store.clear()
        server.start()
        await until(lambda: serves(store, [1]))


async def test_a_restart_between_calls_costs_nothing(server):
    async with opened(RemoteStore(server.url)) as store:
        await put(store, [1])
        server.kill()
        server.start()
        assert await serves(store, [2])


async def test_kill_pause_and_restart_under_load(server):
    device = select_device("cpu")
    device.open()
    remote = RemoteStore(server.url, timeout=0.3)
    stores = StoreChain(device, [remote], namespace=NAMESPACE, largest_page=70_000, timeout=0.6)
    rounds = asyncio.Queue()

    async def work(first):
        source = Sheet(range(first, first + 8), 70_000)
        while True:
            target = Sheet(source.numbers, 70_000, blank=True)
            await stores.save(source.pages, source.ranks, on_host=False)
            loaded = await stores.load(target.pages)
            assert all(target.is_right(row) for row in loaded.nonzero()[0])
            rounds.put_nowait(bool(loaded.all()))
            await asyncio.sleep(0.005)

    async def see_a_run_of(hit):
        run = 0
        async with asyncio.timeout(20):
            while run < 20:
                run = run + 1 if await rounds.get() == hit else 0

    await stores.open()
    try:
        async with asyncio.TaskGroup() as group:
            workers = [group.create_task(work(8 * index)) for index in range(4)]
            await see_a_run_of(True)
            for fault, repair in [(server.pause, server.resume), (server.kill, server.start)]:
                fault()
                await see_a_run_of(False)
                repair()
                await see_a_run_of(True)
            for worker in workers:
                worker.cancel()
        assert stores.counters()["remote"].errors > 0
    finally:
        await stores.aclose()
        await device.aclose()


async def test_a_cluster_loses_only_the_keys_of_a_dead_node():
    numbers = list(range(90))
    with servers.cluster(password=PASSWORD) as nodes:
        async with (
            opened(RemoteStore(nodes[0].url, timeout=0.5)) as first,
            opened(RemoteStore(nodes[1].url, timeout=0.5)) as second,
        ):
            assert await put(first, numbers, 70_000) == numbers
            assert await get(second, numbers, 70_000) == numbers
            assert all(node.call("DBSIZE") > 20 for node in nodes)
            gone = nodes[0].call("KEYS", "*")
            left = [number for number in numbers if name_of(number).encode() not in gone]

            nodes[0].pause()
            assert await held(first, numbers) == left
            nodes[0].kill()
            for store in (first, second):
                assert await get(store, numbers, 70_000) == left
                assert await put(store, numbers, 70_000) == left
            with pytest.raises(StoreError, match=str(nodes[0].port)):
                await first.clear()

            nodes[0].start()
            await until(lambda: serves(first, range(100, 130)))
            await second.clear()
            assert [node.call("DBSIZE") for node in nodes] == [0, 0, 0]

            # A slot changes hands, and the next call follows it.
            slot = nodes[0].call("CLUSTER", "KEYSLOT", name_of(left[0]))
            new_owner = nodes[0].call("CLUSTER", "MYID")
            nodes[0].call("CLUSTER", "BUMPEPOCH")
            for node in nodes:
                node.call("CLUSTER", "SETSLOT", slot, "NODE", new_owner)
            assert await serves(second, left[:1])
            assert nodes[0].call("DBSIZE") == 1


async def test_a_unix_socket_and_an_expiry_that_each_use_renews():
    with servers.server(unix=True, password=PASSWORD) as server:
        async with opened(RemoteStore(f"{server.url}&expire=500")) as store:
            assert await put(store, [1], 70_000) == await get(store, [1], 70_000) == [1]
            names = server.call("KEYS", "*")
            assert [490 < server.call("TTL", name) <= 500 for name in names] == [True, True]
            for name in names:
                server.call("EXPIRE", name, 100)
            pages = Sheet([1], 70_000).pages
            assert await store.refresh(pages.keys, pages.sizes)
            assert all(server.call("TTL", name) > 490 for name in names)
            server.call("DEL", name_of(1) + ":1")
            assert not await store.refresh(pages.keys, pages.sizes)


async def test_writes_follow_a_failover_behind_one_address(tmp_path):
    with servers.server(unix=True) as old, servers.server(unix=True) as new:
        endpoint = tmp_path / "endpoint"
        endpoint.symlink_to(old.socket)
        async with opened(RemoteStore(f"unix://{endpoint}?db=1")) as store:
            assert await serves(store, [1])
            old.call("REPLICAOF", servers.HOST, new.port)
            endpoint.unlink()
            endpoint.symlink_to(new.socket)
            assert await serves(store, [2])
            assert new.call("KEYS", "*") == [name_of(2).encode()]
