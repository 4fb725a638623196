"""Two processes, each with a manager, on a real three-node cluster."""

import asyncio
import contextlib
import json
import subprocess
import sys

import kvflow
from kvflow.testing import FakeEngine, checked_manager

BLOCK = 16


async def work(url):
    """Serves each line's prompts at once, checking every byte, and prints what they reused."""
    model = kvflow.ModelSpec("shared", [kvflow.Attention(2, 64, dtype="float16")] * 2)
    config = kvflow.Config(model, device="cpu", device_size="32MiB", remote_url=url, io_timeout=10)
    async with checked_manager(config) as manager:
        engine = FakeEngine(manager)

        async def serve(prompt):
            reused = await engine.serve(prompt, [1, 2, 3])
            print(json.dumps(reused), flush=True)

        while line := await asyncio.to_thread(sys.stdin.readline):
            await asyncio.gather(*map(serve, json.loads(line)))
            await manager.settle()
            print(json.dumps(manager.stats().tiers["remote"].reused_tokens), flush=True)


class Worker:
    def __init__(self, process):
        self._process = process
        self._from_remote = 0

    def serve(self, prompts, *, fault=None):
        """The tokens that each prompt reused, sorted. All of them must be from the cluster."""
        print(json.dumps(prompts), file=self._process.stdin, flush=True)
        reused = [self._reply()]
        if fault:
            fault()
        reused += [self._reply() for _ in prompts[1:]]
        before, self._from_remote = self._from_remote, self._reply()
        # What is salvaged from a load that the fault cuts short counts as a hit on the device.
        from_device = sum(reused) - (self._from_remote - before)
        assert from_device >= 0 if fault else from_device == 0
        return sorted(reused)

    def _reply(self):
        line = self._process.stdout.readline()
        assert line, "the worker failed; see its stderr"
        return json.loads(line)


@contextlib.contextmanager
def worker(url):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__, url], **pipes) as process:
        try:
            yield Worker(process)
            process.stdin.close()
            assert process.wait(60) == 0  # It ends by auditing, and looking for leaks.
        finally:
            process.kill()


def prompts(first, count, blocks):
    """They share nothing, and every block of each can be reused."""
    return [[number] * (blocks * BLOCK + 1) for number in range(first, first + count)]


def test_two_processes_share_prefixes_and_outlive_a_node():
    import servers  # Not above: the workers run this file without the tests' path.

    with servers.cluster() as nodes, worker(nodes[0].url) as one, worker(nodes[1].url) as other:
        for writer, reader, first in ((one, other, 100), (other, one, 200)):
            assert writer.serve(prompts(first, 6, 10)) == [0] * 6
            assert reader.serve(prompts(first, 6, 10)) == [10 * BLOCK] * 6
        assert all(node.call("DBSIZE") for node in nodes)

        # One block each, so that a prompt is a hit exactly if its node lives.
        before = sum(node.call("DBSIZE") for node in nodes[1:])
        one.serve(prompts(300, 30, 1))
        surviving = sum(node.call("DBSIZE") for node in nodes[1:]) - before
        assert 0 < surviving < 30

        # The node that dies is the only one that `one` was told of, and it dies under load.
        other.serve(prompts(400, 100, 10))
        one.serve(prompts(400, 100, 10), fault=nodes[0].kill)
        assert other.serve(prompts(300, 30, 1)) == [0] * (30 - surviving) + [BLOCK] * surviving

        for writer, reader, first in ((one, other, 500), (other, one, 600)):
            assert writer.serve(prompts(first, 30, 1)) == [0] * 30
            assert set(reader.serve(prompts(first, 30, 1))) == {0, BLOCK}


if __name__ == "__main__":
    asyncio.run(work(sys.argv[1]))
