import asyncio
import json
import signal
import subprocess
import sys
import tempfile
import time

import pytest
import servers

import kvflow
from kvflow.cli.main import main
from kvflow.devices.cpu import CpuDevice
from kvflow.devices.device import Route
from kvflow.stores.passage import Passage
from kvflow.testing import FakeEngine, checked_manager

SMALL = ["bench", "--volume", "4MiB", "--rounds", "1"]
ON_CPU = [*SMALL, "--device", "cpu", "--page-size", "128KiB"]
MODEL = kvflow.ModelSpec("theirs", [kvflow.Attention(2, 64, dtype="float16")])


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """The default folder, which every run must leave empty."""
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not list(folder.iterdir())


def report(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_every_local_route_is_measured_at_every_page_size(device_name, capsys):
    found = report(capsys, *SMALL, "--device", device_name)
    assert found["device"] == device_name
    assert (found["gpu"] is None) == (device_name == "cpu")
    assert [(row["route"], row["page_bytes"] >> 10) for row in found["routes"]] == [
        (route, size)
        for route in ("device to host", "host to device", "device to disk", "disk to device")
        for size in (32, 128, 512, 2048)
    ]
    assert ("cuMemcpy" in found["routes"][0]["limit"]) == (device_name != "cpu")
    for row in found["routes"]:
        assert (row["bytes"], row["rounds"]) == (4 << 20, 1)
        share = row["bytes_per_second"] / row["limit_bytes_per_second"]
        assert row["share_of_limit"] == pytest.approx(share)


def test_the_table_names_the_device_and_the_disk(tmp_path, capsys):
    (tmp_path / "theirs").write_text("kept")
    assert main([*ON_CPU, "--disk-path", str(tmp_path)]) == 0
    heading, warning, _, _, _, *rows = capsys.readouterr().out.splitlines()
    assert warning.startswith("No GPU was measured")
    assert heading.startswith("Device cpu")
    assert heading.endswith(str(tmp_path))
    assert rows[3].startswith("disk to device    128 KiB")
    assert [path.name for path in tmp_path.iterdir()] == ["theirs"]


@pytest.mark.parametrize("options", [{}, {"password": "p@ss", "tls": True}, None])
def test_a_server_keeps_its_own_keys_and_none_of_the_runs(options, capsys):
    with servers.cluster() if options is None else servers.server(**options) as started:
        nodes = started if options is None else [started]
        theirs = [b"kvflow:1:00:{b}", b"kvflow:bench:{b}"]  # In the first node's slots.
        for name in theirs:
            nodes[0].call("SET", name, "kept")
        found = report(capsys, *ON_CPU, "--remote-url", nodes[0].url)
        assert [row["route"] for row in found["routes"][4:]] == [
            "device to remote",
            "remote to device",
        ]
        assert sorted(name for node in nodes for name in node.call("KEYS", "*")) == theirs


def test_a_server_that_is_full_locked_or_dead_is_an_error(capsys):
    with servers.server(password="secret") as server:

        def failure(url):
            assert main([*ON_CPU, "--tier", "remote", "--remote-url", url]) == 2
            error = capsys.readouterr().err
            assert "secret" not in error
            assert len(error) < 500
            return error

        server.call("CONFIG", "SET", "maxmemory", "3mb")
        assert "maxmemory" in failure(server.url)
        assert server.call("DBSIZE") == 0
        assert "password" in failure(server.url.replace("secret", "secret2"))
        server.kill()
        assert "Check the server" in failure(server.url)


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("route", [Route.DEVICE_TO_HOST, Route.HOST_TO_DEVICE])
def test_a_copy_that_drops_its_last_bytes_fails_the_run(tier, route, monkeypatch, capsys):
    copy = CpuDevice.copy

    def faulty(device, taken, spans, done):
        spans = spans.copy()
        spans[-1, 2] -= 8 * (taken == route)
        return copy(device, taken, spans, done)

    monkeypatch.setattr(CpuDevice, "copy", faulty)
    monkeypatch.setattr(Passage, "in_place", lambda *_, **__: None)  # As on a GPU.
    assert main([*ON_CPU, "--tier", tier]) == 1
    captured = capsys.readouterr()
    assert f"wrong bytes: a page came back from the {tier} tier" in captured.err
    assert not captured.out


def test_a_stalled_loop_shows_as_lag(monkeypatch, capsys):
    copy = CpuDevice.copy
    monkeypatch.setattr(CpuDevice, "copy", lambda *call: time.sleep(0.03) or copy(*call))
    rows = report(capsys, *ON_CPU, "--tier", "host")["routes"]
    assert all(row["loop_lag_p99_seconds"] > 0.025 for row in rows)


def test_an_existing_store_is_refused_and_untouched(tmp_path, capsys):
    config = kvflow.Config(
        MODEL, device="cpu", device_size="1MiB", disk_path=tmp_path, disk_size="1MiB"
    )

    async def fill():
        async with checked_manager(config) as manager:
            await FakeEngine(manager).serve(list(range(40)))

    asyncio.run(fill())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main([*ON_CPU, "--disk-path", str(tmp_path)]) == 2
    assert "holds a kvflow store" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "meta"], "moves no bytes"),
        (["--device", "tpu"], "unknown device"),
        (["--volume", "lots"], "--volume must be"),
        (["--volume", "1KiB"], "--volume must be"),
        (["--volume", "1PiB"], "--volume must be"),
        (["--volume", "30TiB", "--page-size", "32MiB"], "ask for a smaller size"),
        (["--page-size", "5000"], "multiple of 8 KiB"),
        (["--rounds", "0"], "--rounds must be"),
        (["--tier", "remote"], "give --remote-url"),
        (["--remote-url", "http://127.0.0.1"], "scheme"),
        (["--disk-path", __file__], "not a folder"),
    ],
)
def test_bad_input_is_explained(arguments, message, capsys):
    assert main([*ON_CPU, *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_removes_its_keys(number):
    with servers.server() as server:
        command = [sys.executable, "-Pm", "kvflow", *ON_CPU, "--rounds", "1000"]
        command += ["--tier", "remote", "--remote-url", server.url]
        with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=_hear_ctrl_c) as process:
            try:
                servers.wait_until(lambda: server.call("KEYS", "kvflow:1:*"), "the first pages")
                process.send_signal(number)
                assert process.communicate(timeout=30)[1] == b""
            finally:
                process.kill()
        assert process.returncode == 128 + number
        assert server.call("DBSIZE") == 0


def _hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore it.
