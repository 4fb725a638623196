"""Real Valkey or Redis servers on loopback. Without one installed, the test is skipped."""

import contextlib
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import pytest

HOST = "127.0.0.1"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def wait_until(condition, what):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def make_certificate(folder):
    if shutil.which("openssl") is None:
        pytest.skip("openssl is not installed")
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = f"-subj /CN=kvflow-test -addext subjectAltName=IP:{HOST}"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names.split(), *files], check=True, capture_output=True)
    return key, certificate


class Server:
    """`url` reaches it. It can be killed, paused, resumed and started again, empty."""

    def __init__(self, folder, *, password=None, tls=False, clustered=False, unix=False):
        self._valkey = pytest.importorskip("valkey")
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        if program is None:
            pytest.skip("neither valkey-server nor redis-server is installed")
        self.port, self.bus_port = free_ports(2)
        self._log = folder / "log"
        self._process = None
        settings = {"bind": HOST, "port": self.port, "dir": folder, "save": "", "logfile": "log"}
        credentials = f":{quote(password, safe='')}@" if password else ""
        self.url = f"valkey://{credentials}{HOST}:{self.port}"
        if password:
            settings["requirepass"] = password
        if tls:
            key, certificate = make_certificate(folder)
            settings |= {"port": 0, "tls-port": self.port, "tls-auth-clients": "no"}
            settings |= {"tls-key-file": key, "tls-cert-file": certificate}
            self.url = f"valkeys://{credentials}{HOST}:{self.port}?ssl_ca_certs={certificate}"
        if unix:
            self.socket = settings["unixsocket"] = folder / "socket"
            self.url = f"unix://{credentials}{self.socket}?db=1"
        if clustered:
            settings |= {"cluster-enabled": "yes", "cluster-port": self.bus_port}
            settings["cluster-require-full-coverage"] = "no"
        self._command = [program]
        for name, value in settings.items():
            self._command += [f"--{name}", str(value)]

    def call(self, *command):
        """Run one command, and return the server's own reply."""
        with self._valkey.from_url(self.url) as client:
            client.response_callbacks.clear()
            return client.execute_command(*command)

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers, "the server to start")

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def _answers(self):
        assert self._process.poll() is None, self._log.exists() and self._log.read_text()
        try:
            return self.call("PING")
        except self._valkey.ConnectionError:
            return False


@contextlib.contextmanager
def server(**options):
    """One running Server. The options are `password`, `tls` and `unix`."""
    with tempfile.TemporaryDirectory() as folder:
        one = Server(Path(folder), **options)
        try:
            one.start()
            yield one
        finally:
            one.kill()


@contextlib.contextmanager
def cluster(size=3, *, password=None):
    """A list of Servers that share the slots equally. Any one's `url` reaches them all."""
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(server(password=password, clustered=True)) for _ in range(size)
        ]
        for index, node in enumerate(nodes):
            first, end = (16384 * share // size for share in (index, index + 1))
            node.call("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            node.call("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            for other in nodes[:index]:
                node.call("CLUSTER", "MEET", HOST, other.port, other.bus_port)

        def formed():
            states = [node.call("CLUSTER", "INFO") for node in nodes]
            return all(b"state:ok" in state and b"slots_ok:16384" in state for state in states)

        wait_until(formed, "the cluster to form")
        yield nodes
