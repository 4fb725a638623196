import inspect
import os
import subprocess
import sys
from collections import Counter

import pytest

from kvflow import (
    Batch,
    Cache,
    Generation,
    KVCacheManager,
    PendingTokens,
    Ranks,
    Scheduler,
    Step,
    Worker,
)
from kvflow.events import EventStream
from kvflow.testing.simulator import SimulationError, simulate
from kvflow.testing.simulator.__main__ import main
from kvflow.testing.simulator.calls import QUERIES
from kvflow.testing.simulator.streams import StreamEngine

SEEDS = int(os.environ.get("KVFLOW_SEEDS", "300"))
PUBLIC = KVCacheManager, Cache, Batch, PendingTokens, Scheduler, Step, Generation, EventStream
PUBLIC += Ranks, Worker
PROTOCOLS = {"__aenter__", "__aexit__", "__enter__", "__exit__", "__anext__", "__len__"}


def public_calls():
    for kind in PUBLIC:
        for base in kind.__mro__:
            for name, member in vars(base).items():
                public = name in PROTOCOLS or not name.startswith("_")
                callable_ = inspect.isfunction(member) or isinstance(member, property)
                if public and callable_ and base.__module__.startswith("kvflow."):
                    yield kind, name, member


def called_by_the_simulator():
    frame = sys._getframe()
    while frame.f_globals["__name__"].startswith((__name__, "anyio.", "contextlib")):
        frame = frame.f_back  # `async for` reaches `receive` through anyio.
    return frame.f_globals["__name__"].startswith("kvflow.testing.simulator.")


def spy_on_public_calls(monkeypatch):
    """Returns the set of those that the simulator has yet to make.

    A call counts once it has returned without an error, and only if the simulator made it itself.
    """
    unmade = set()

    async def awaited(label, coroutine):
        result = await coroutine
        unmade.discard(label)
        return result

    def spy(label, real):
        def call(*arguments, **options):
            result = real(*arguments, **options)
            if label in unmade and called_by_the_simulator():
                if inspect.iscoroutine(result):
                    return awaited(label, result)
                unmade.discard(label)
            return result

        return call

    for kind, name, member in list(public_calls()):
        unmade.add(label := f"{kind.__name__}.{name}")
        if isinstance(member, property):
            monkeypatch.setattr(kind, name, member.getter(spy(label, member.fget)))
        else:
            monkeypatch.setattr(kind, name, spy(label, member))
    return unmade


@pytest.mark.timeout(300 + SEEDS)
def test_seeds_pass_make_every_public_call_and_reach_the_hard_cases(monkeypatch):
    unmade, counts = spy_on_public_calls(monkeypatch), Counter()
    for seed in range(SEEDS):
        counts.update(simulate(seed).counts)
    expected = {
        *("hit", "fork", "limit_reuse", "overlapped step", "prefilled", "unpublished"),
        *("reuse from host", "reuse from remote", "generated", "taken over", "ticket refused"),
        *("keep", "prefetch", "clear", "failed clear", "resized", "warm up"),
        *("restart", "store down", "rolled back", "recover", "pause"),
        *("asleep", "to revision", "to an earlier revision", "silent rank"),
        *("wander", "refused", "query", "misuse", "other thread"),
        *("cancel by task", "cancel by task_twice", "cancel by scope", "cancel by cache"),
        *("failed device_to_host", "failed write", "hung write"),
        *("raising write", "raising logger", "raising watcher"),
    }
    if SEEDS >= 2000:
        expected |= {"reuse from disk", "resume from host", "resume from disk"}
        expected |= {"dropped", "preempted to a lower tier", "hand-off refused"}
    if SEEDS >= 300:
        unmade.remove("Ranks.fail")  # It never returns.
        assert not unmade, "give each an action; see docs/testing.md"
        assert not expected - counts.keys()


def test_a_read_whose_end_finds_the_device_broken_may_release_its_request():
    assert simulate(40322).counts["break down"] == 1


def test_no_pass_runs_twice_over_a_recurrent_state_after_a_refused_commit():
    assert simulate(79871).counts["refused"] > 1


def test_a_new_public_call_is_missed_until_it_has_an_action(monkeypatch):
    monkeypatch.setattr(Cache, "polish", lambda cache: None, raising=False)
    unmade = spy_on_public_calls(monkeypatch)
    for seed in range(5):
        simulate(seed)
    assert "Cache.polish" in unmade
    monkeypatch.setitem(QUERIES, Cache, [lambda cache: cache.polish()])
    assert any(simulate(seed) and "Cache.polish" not in unmade for seed in range(200))


def test_another_process_replays_the_same_events():
    command = [sys.executable, "-Pm", "kvflow.testing.simulator", "--seeds", "0:20", "--trace"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.startswith("".join(f"{simulate(seed)}\n" for seed in range(20)))
    assert "20 seeds, 0 failed" in printed


def test_a_failure_is_printed_with_its_seed_and_sets_the_exit_status(monkeypatch, capsys):
    monkeypatch.setattr(StreamEngine, "_write", lambda *_: None)
    assert main(["--seeds", "0:5"]) == 1
    seed = int(capsys.readouterr().out.split(":")[0].removeprefix("seed "))
    with pytest.raises(SimulationError, match="WrongBytesError"):
        simulate(seed)


@pytest.mark.parametrize("seeds", ["many", "5:5", "9:2", "1:2:3", "1.5"])
def test_bad_seeds_are_refused(seeds, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--seeds", seeds])
    assert "range" in capsys.readouterr().err
