"""What only a whole process shows: its limits, its forks and its exit."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import standin

PRELUDE = """
import asyncio, gc, os, resource, sys, threading, time
import numpy as np
from device_kit import *
from kvflow.devices import completions
from kvflow.devices.device import Route
from kvflow.errors import DeviceError

if sys.argv[1] == "cuda":
    import standin
    driver = standin.Driver()
    from kvflow.devices.cuda import kernel, watchdog
    kernel.compile_kernel = lambda _: None

async def open_device():
    device = select_device(sys.argv[1])
    device.open()
    return device

def start_copies(device, size, count):
    pool, host = device.allocate(size), device.allocate_host(size)
    spans = np.array(pages(pool, host, 1, size), np.uint64)
    for _ in range(count):
        device.copy(Route.DEVICE_TO_HOST, spans, lambda _: None)

class Late:
    '''Runs when the interpreter is far into its exit.'''
    def __init__(self, action): self.action = action
    def __del__(self, sleep=time.sleep): self.action(); sleep(0.3)

loop = asyncio.new_event_loop()
"""


def run(device, script):
    if device == "cuda":
        standin.load()
    paths = os.pathsep.join(map(str, (Path(__file__).parent, standin.HERE.parent)))
    result = subprocess.run(
        [sys.executable, "-Pc", PRELUDE + textwrap.dedent(script), device],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan needs addresses")
@pytest.mark.parametrize(("limit", "used"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_under_a_limit_memory_takes_no_spare_addresses_and_grows_up_to_it(limit, used):
    output = run(
        "cpu",
        f"""
        device = loop.run_until_complete(open_device())
        used = int(open("/proc/self/status").read().split("{used}:")[1].split()[0]) * KIB
        resource.setrlimit(resource.{limit}, (used + 256 * MIB,) * 2)
        pool, host = device.allocate(MIB), device.allocate_host(0)
        write(pool, 0, b"kept")
        np.empty(160 * MIB, np.uint8)
        for memory in (pool, host):
            memory.resize(64 * MIB)
            write(memory, 64 * MIB - 1, b"!")
        for too_much in (pool.resize, device.allocate, device.mirror):
            try:
                too_much(300 * MIB)
            except DeviceError as error:
                print("ulimit" in str(error))
        print(read(pool, 0, 4), pool.size // MIB)
        """,
    )
    assert output == "True\nTrue\nTrue\nb'kept' 64\n"


@pytest.mark.parametrize("ending", ["", "loop.close(); del device, loop; gc.collect()"])
def test_a_device_that_is_left_copying_does_not_crash_the_process(ending):
    script = f"""
        device = loop.run_until_complete(open_device())
        start_copies(device, 16 * MIB, 5000)
        {ending}
        late = Late(lambda: None)
        time.sleep(0.05)
        print("ended")
        """
    assert run("cpu", script) == "ended\n"


@pytest.mark.parametrize(
    "ending",
    [
        "loop.close()",
        "loop.run_until_complete(device.aclose())",
        "loop.run_until_complete(device.aclose()); "
        "late = Late(standin.load().standin_release_everything)",
    ],
    ids=["unclosed", "closed", "ending during the exit"],
)
def test_a_hung_copy_does_not_hold_or_crash_the_exit(ending):
    script = f"""
        completions.CLOSE_SECONDS = 0.01
        device = loop.run_until_complete(open_device())
        driver.hold_copies()
        start_copies(device, MIB, 2)
        {ending}
        print("ended")
        """
    assert run("cuda", script) == "ended\n"


def test_a_resize_on_a_daemon_thread_does_not_abort_the_exit():
    script = """
        from kvflow.devices.host_memory import HostBacking
        def resize_forever(backing):
            while True:
                backing.grow(0, 32 * MIB)
                backing.shrink(32 * MIB, 0)
        threading.Thread(target=resize_forever, args=[HostBacking(0)], daemon=True).start()
        time.sleep(0.05)
        sys.late = Late(lambda: None)
        print("ended")
        """
    assert run("cpu", script) == "ended\n"


def test_a_forked_child_exits_without_the_parents_threads():
    script = """
        device = loop.run_until_complete(open_device())
        time.sleep(0.05)
        if child := os.fork():
            print(os.waitpid(child, 0)[1])
        else:
            import signal
            signal.alarm(20)
            del device, loop
            gc.collect()
        """
    assert run("cpu", script) == "0\n"
