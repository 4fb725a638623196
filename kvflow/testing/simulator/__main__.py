"""`python -m kvflow.testing.simulator --seeds 0:1000`"""

from __future__ import annotations

import argparse
import gc
import re
import signal
import sys
import time
import traceback
from collections import Counter

from kvflow.testing.simulator import SimulationError, simulate
from kvflow.testing.virtual_time import StallError

_CPU_SECONDS_PER_SEED = 20
_SEEDS_PER_REPORT = 5000


def _seeds(text: str) -> range:
    if not (match := re.fullmatch(r"([0-9]{1,18})(?::([0-9]{1,18}))?", text)):
        raise argparse.ArgumentTypeError("give one seed, or a range such as 0:1000")
    if not (seeds := range(int(match[1]), int(match[2] or int(match[1]) + 1))):
        raise argparse.ArgumentTypeError("the range is empty; its end is not included")
    return seeds


def _interrupt(*_: object) -> None:
    raise StallError(f"the seed has spun for {_CPU_SECONDS_PER_SEED} s of CPU time")


def _run(seed: int, trace: bool, counts: Counter[str]) -> bool:
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS_PER_SEED, _CPU_SECONDS_PER_SEED)
    try:
        simulation = simulate(seed)
    except SimulationError as error:
        if trace:
            print(error.simulation)
            traceback.print_exception(error.__cause__, file=sys.stdout)
        print(error, flush=True)
        return False
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    if trace:
        print(simulation)
    counts.update(simulation.counts)
    return True


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m kvflow.testing.simulator",
        description="Look for leaks, stalls and wrong bytes. Exits with 1 if a seed fails.",
    )
    parser.add_argument("--seeds", type=_seeds, default="0:1000", help="N, or A:B without B")
    parser.add_argument("--trace", action="store_true", help="print each seed's events")
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGVTALRM, _interrupt)
    counts: Counter[str] = Counter()
    started, done, failed = time.process_time(), 0, 0
    try:
        for seed in options.seeds:
            failed += not _run(seed, options.trace, counts)
            done += 1
            if done % _SEEDS_PER_REPORT == 0:
                print(f"up to seed {seed}: {failed} failed", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        print("interrupted")
    print("events:", ", ".join(f"{event} {count:,}" for event, count in sorted(counts.items())))
    print(f"{done:,} seeds, {failed:,} failed, {time.process_time() - started:.1f} s of CPU time")
    return int(failed > 0 or done < len(options.seeds))


if __name__ == "__main__":
    gc.freeze()  # What the imports made need not be walked again after every few seeds.
    sys.exit(main())
