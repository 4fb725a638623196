"""A folder, and real MinIO and Mooncake servers on loopback. Without one, its tests are skipped."""

import contextlib
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from servers import HOST, free_ports, wait_until

KEY, SECRET = "kvflow-test", "hunter2/+secret"
LEND = """
import sys, mooncake.store
store = mooncake.store.MooncakeDistributedStore()
size = int(sys.argv[2])
assert store.setup("127.0.0.1", "P2PHANDSHAKE", size, 1 << 20, "tcp", "", sys.argv[1]) == 0
open(sys.argv[3], "w").close()
sys.stdin.read()
"""


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


class Program:
    def __init__(self, command, is_ready, environment=None):
        self._command, self._is_ready, self._environment = command, is_ready, environment
        self._process = None

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = list(map(str, self._command))
        self._process = subprocess.Popen(
            command, env=self._environment, stdin=subprocess.PIPE, **quiet
        )
        wait_until(lambda: self._process.poll() is not None or self._is_ready(), command[0])
        assert self._process.poll() is None

    def kill(self):
        if self._process is not None:
            with self._process:
                self._process.kill()

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)


class Folder:
    programs = ()

    def __init__(self, folder):
        obstore = pytest.importorskip("obstore.store")
        self.url = folder.as_uri()
        self.objects = obstore.LocalStore(folder)

    def paths(self, kind="packs"):
        return sorted(each["path"] for each in self.objects.list(f"kvflow-1/{kind}").collect())

    def damage(self, change):
        """Replace everything that holds pages by `change(its bytes)`, or lose it."""
        for path in filter(lambda path: "." not in path, self.paths()):
            content = change(bytes(self.objects.get(path).bytes()))
            self.objects.delete(path) if content is None else self.objects.put(path, content)


class Minio(Folder):
    """Its endpoint and credentials are always given, so the client seeks them nowhere else."""

    def __init__(self, folder):
        obstore = pytest.importorskip("obstore.store")
        if (program := shutil.which("minio")) is None:
            pytest.skip("minio is not installed")
        (port,) = free_ports(1)
        (folder / "data" / "cache").mkdir(parents=True)
        endpoint = f"http://{HOST}:{port}"
        self.url = f"s3://{KEY}:hunter2%2F%2Bsecret@cache/a%20fleet?endpoint={endpoint}"
        self.objects = obstore.S3Store(
            "cache",
            prefix="a fleet",
            endpoint=endpoint,
            aws_endpoint_url_s3=endpoint,
            access_key_id=KEY,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
        )
        environment = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
        environment |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "PATH": os.defpath}
        environment["MINIO_CALLHOME_ENABLE"] = "off"
        command = [program, "server", "--quiet", "--address", f"{HOST}:{port}", folder / "data"]
        self.programs = [
            Program(command, lambda: _listens(port) and not self.paths("no"), environment)
        ]


class Mooncake:
    """A master, and a process that lends it memory."""

    def __init__(self, folder, size=128 << 20):
        assert has_only_loopback(), "a Mooncake client listens on every interface"
        port, admin_port = free_ports(2)
        self._master = f"{HOST}:{port}"
        self.url = f"mooncake://{self._master}?admin_port={admin_port}"
        program = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
        flags = {"rpc_address": HOST, "rpc_port": port, "rpc_thread_num": 2, "client_ttl": 3}
        flags |= {"metrics_host": HOST, "metrics_port": admin_port}
        flags["enable_metric_reporting"] = "false"
        master = [program, *(f"--{name}={value}" for name, value in flags.items())]
        lent = folder / "lent"
        self.programs = [
            Program(master, lambda: _listens(port) and _listens(admin_port)),
            Program(
                [sys.executable, "-Pc", LEND, self._master, size, lent],
                lambda: lent.exists() and not lent.unlink(),
            ),
        ]

    def damage(self, change):
        from kvflow.stores.mooncake import MooncakeStore

        store = MooncakeStore(self.url, timeout=10)
        store.open()
        with store._connected() as client:
            for name in [f"kvflow:1:{name}" for name, _ in store.scan("")]:
                content = change(client.get(name))
                assert client.remove(name, True) == 0
                assert not content or client.put(name, np.frombuffer(content, np.uint8)) == 0
        store.close()


@contextlib.contextmanager
def running(kind, folder, **options):
    place = kind(folder, **options)
    with contextlib.ExitStack() as stack:
        for program in place.programs:
            stack.callback(program.kill)
            program.start()
        yield place


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
