import re
import subprocess
import sys
from pathlib import Path

import pytest
import servers

import kvflow
from kvflow.errors import PageLostError
from kvflow.testing import FakeEngine, checked_manager

EXAMPLE = Path(__file__).parents[2] / "examples" / "disaggregated.py"


@pytest.fixture
def server():
    with servers.server() as one:
        yield one


def run_example(*arguments):
    command = [sys.executable, EXAMPLE, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def check_ran(done):
    assert (done.returncode, done.stderr) == (0, "")
    # 1,001 tokens: 63 full blocks, the sinks' block, 5 in the window, and the state.
    arrivals = re.findall(r"(\d+) tokens arrived in (\d+) pages; decoded 20 more", done.stdout)
    assert arrivals == [("7", "3"), ("256", "22"), ("1001", "70")]
    assert re.search(r"^[1-9][\d,]* bytes checked", done.stdout, re.MULTILINE)


def test_the_example_runs_over_its_own_transport():
    check_ran(run_example("--own-transport"))


@pytest.mark.usefixtures("server")  # Skips where none is installed.
def test_the_example_starts_its_own_server():
    check_ran(run_example())


def test_the_example_leaves_a_given_server_as_it_found_it(server):
    server.call("SET", "theirs", "1")
    check_ran(run_example("--remote-url", server.url))
    left = [name for name in server.call("KEYS", "*") if b":generation:" not in name]
    assert left == [b"theirs"]


def test_the_example_explains_a_dead_server(server):
    server.kill()
    done = run_example("--remote-url", server.url)
    assert done.returncode == 1
    assert "did not take every page" in done.stderr
    assert "Traceback" not in done.stderr


async def test_a_hand_off_expires_unless_claimed_and_a_prefix_does_not(server):
    layers = [kvflow.Attention(2, 64, dtype="float16"), kvflow.Recurrent(state_bytes=100_000)]
    model, prompt = kvflow.ModelSpec("hybrid", layers), list(range(40))
    config = kvflow.Config(model, device="cpu", device_size="8MiB", remote_url=server.url)

    def names():
        return set(server.call("KEYS", "*"))

    async with checked_manager(config) as manager:
        engine = FakeEngine(manager)
        async with manager.request(prompt) as cache:
            await engine.feed(cache, prompt)
            await manager.settle()
            prefix = names()
            unclaimed = await cache.hand_off()
            waiting = names() - prefix
            claimed = await cache.hand_off()
        assert {server.call("TTL", name) for name in prefix} == {-1}
        assert len(waiting) == 5  # Three blocks, and the state in two parts.
        assert all(3000 < server.call("TTL", name) <= 3600 for name in waiting)

        async with manager.request(prompt, prefilled=claimed) as cache:
            engine.check(cache, prompt)
        await manager.settle()
        assert {name for name in names() if server.call("TTL", name) > 0} == waiting

        for name in waiting:
            server.call("EXPIRE", name, 0)
        with pytest.raises(PageLostError):
            await manager.acquire(prompt, prefilled=unclaimed)
