"""Looks for stalls, starved requests and leaks. Run it with --help."""

import argparse
import asyncio
import itertools
import random
import time
from collections import Counter

from serving import MODELS, POLICIES, WINDOW, config, expected, prompt, serving

import kvflow
from kvflow.testing import ControlledDevice, run_in_virtual_time

AGEING_STEPS = 4


async def play(settings, requests, *, overlap=False, rng=None, check_bytes=False, **options):
    """Run `requests`, which are submit's options, to their end. Returns the scheduler's stats.

    With `rng`, some are cancelled, and short ones of any priority keep arriving all the while.
    """
    async with serving(settings, ageing_steps=AGEING_STEPS, **options) as (scheduler, engine):
        if not check_bytes:
            engine.fake = None
        limit, wanted, stream = engine.manager.max_sequence_length, {}, []
        for request in requests:
            tokens, new = request["prompt"], request["max_new_tokens"]
            if len(tokens) + new <= limit:
                fill = engine.filler(tokens, rng) if request.get("prefilled") else None
                samples = 1 if fill else request.get("n", 1)
                for one in scheduler.submit(**request | {"prefilled": fill, "n": samples}):
                    wanted[one] = expected(tokens, new)
        if any(request.get("tenant") for request in requests):
            engine.manager.set_quota("a", cached=0, running=settings.device_size * 2 // 3, weight=2)

        def between_steps():
            if rng.random() < 0.02:
                rng.choice(list(wanted)).cancel()
            if limit >= 4 and (not stream or stream[-1].status != "waiting"):
                tokens = prompt(len(stream), 2)
                stream.append(scheduler.submit(tokens, max_new_tokens=2, priority=rng.randrange(3)))

        # As if each token took a step of its own, and each request were computed four times.
        work = sum(len(one.prompt) + len(tokens) for one, tokens in wanted.items())
        engine.on_forward = rng and between_steps
        await engine.finish(*wanted, overlap=overlap, most_steps=4 * work + 100)
        for request, tokens in wanted.items():
            assert request.error is None
            cancelled = request.finish_reason == "cancelled"
            assert request.tokens == (tokens[: len(request.tokens)] if cancelled else tokens)
        assert all(0 < tokens <= options["max_batch_tokens"] for _, tokens in engine.sizes)
        stats = scheduler.stats()
        if settings.admission == "guaranteed":
            assert stats.suspensions == stats.drops == stats.recomputed_tokens == 0
        return stats


def small_cases():
    """Every ordered set of up to three requests of four shapes, on every pool of a few pages."""
    shapes = [(1, 7, False), (5, 1, False), (6, 6, False), (3, 4, True)]
    sets = [one for size in (1, 2, 3) for one in itertools.product(shapes, repeat=size)]
    return list(itertools.product(POLICIES, MODELS, (2, 3, 4, 6), (0, 2), (0, 1), sets))


def run_small(case):
    policy, model, spare_pages, host_pages, drafts, shapes = case
    layers = [
        kvflow.Attention(kv_heads=1, head_dim=4, dtype="float16", window=4, sinks=1)
        if layer is WINDOW
        else layer
        for layer in MODELS[model]
    ]
    page = 4 * WINDOW.bytes_per_token
    layers = [
        kvflow.Recurrent(state_bytes=page) if type(one) is kvflow.Recurrent else one
        for one in layers
    ]
    scale = len(layers) * page
    settings = kvflow.Config(
        kvflow.ModelSpec("small", layers),
        device="meta",
        device_size=(1 + spare_pages) * scale,
        host_size=host_pages * scale,
        tokens_per_block=4,
        max_chunk_tokens=4,
        draft_tokens=drafts,
        admission=policy,
    )
    requests = [
        {"prompt": prompt(length, length), "max_new_tokens": new, "prefilled": prefilled}
        for length, new, prefilled in shapes
    ]
    return run_in_virtual_time(play(settings, requests, max_batch_tokens=6, min_shared_tokens=4))


def run_seed(seed):
    """Copies and forward passes end late and out of order. One seed in 25 checks the bytes."""
    rng = random.Random(seed)
    device, policy = ControlledDevice(), rng.choice(POLICIES)
    faulty = policy == "max_utilization" and rng.random() < 0.3

    def decide(operation):
        fails = faulty and operation.kind != "fence" and rng.random() < 0.1
        end = operation.fail if fails else operation.complete
        asyncio.get_running_loop().call_later(rng.random() / 100, end)

    device.on_start = decide
    model, drafts = rng.choice(list(MODELS)), rng.choice([0, 0, 3])
    paired = drafts and rng.random() < 0.5
    draft_model = kvflow.ModelSpec("draft", rng.choice(list(MODELS.values())))
    settings = config(
        rng.randrange(5, 10) * (len(MODELS[model]) + (len(draft_model.layers) if paired else 0)),
        model,
        host_pages=rng.choice([0, 8, 100]),
        device=device,
        admission=policy,
        draft_tokens=drafts,
        draft_model=draft_model if paired else None,
        extra_tokens=rng.choice([0, 0, 2]),
        max_chunk_tokens=rng.choice([16, 40]),
    )
    tenants = rng.choice([[None], [None], [None, "a", "a", "b"]])
    requests = [
        {
            "prompt": prompt(rng.randrange(2), rng.choice([0, 0, 20]))
            + prompt(seed + number, rng.randrange(2, 18)),
            "max_new_tokens": rng.randrange(1, 44),
            "priority": rng.randrange(-2, 3),
            "prefilled": rng.random() < 0.15,
            "n": rng.choice([1, 1, 1, 1, 3]),
            "tenant": rng.choice(tenants),
        }
        for number in range(rng.randrange(5, 10))
    ]
    return run_in_virtual_time(
        play(
            settings,
            requests,
            overlap=rng.random() < 0.3,
            rng=rng,
            check_bytes=seed % 25 == 0,
            max_batch_size=rng.choice([4, 16, 16]),
            max_batch_tokens=rng.choice([24, 200]),
            min_shared_tokens=16,
        )
    )


def search(run, cases):
    totals = Counter()
    for case in cases:
        try:
            stats = run(case)
        except Exception as error:
            error.add_note(f"in {run.__name__}({case!r})")
            raise
        totals.update(cases=1, requests=stats.submitted, steps=stats.steps)
        totals.update(suspensions=stats.suspensions, drops=stats.drops)
    return totals


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Search the scheduler for stalls.")
    parser.add_argument("--exhaustive", action="store_true", help="run every small case")
    parser.add_argument("--seeds", type=int, default=0, help="how many larger cases to run")
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    if args.exhaustive:
        print("small cases:", dict(search(run_small, small_cases())), flush=True)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    print("seeds:", dict(search(run_seed, seeds)), f"{time.process_time():.0f} s of CPU")
