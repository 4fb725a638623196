"""Time to the first token of a long prompt in a new process: recomputed, and restored from disk.

Each figure runs from `acquire` to the token, with the model loaded and warm, and the store's files
dropped from the page cache. It fails if the two ways give different tokens.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NEW_TOKENS = 8


async def measure(args):
    import torch
    from transformers import AutoModelForCausalLM

    import kvflow
    from kvflow.integrations.transformers import PagedModel, model_spec

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    prompt = random.Random(0).choices(range(model.config.vocab_size), k=args.tokens)
    config = kvflow.Config(
        model_spec(model),
        device="cpu",
        device_size=f"{2 * args.tokens + 256} tokens",
        disk_path=args.store,
        disk_size="2GiB" if args.store else 0,
    )
    async with kvflow.KVCacheManager(config) as manager:
        paged = PagedModel(model, manager)  # Its trial pass reads every weight.
        if args.store:
            drop_from_page_cache(args.store)
        started = time.perf_counter()
        async with manager.request(prompt, max_new_tokens=NEW_TOKENS) as cache:
            acquired = time.perf_counter()
            tokens = [int((await paged.extend(cache, prompt[cache.reused_tokens :])).argmax())]
            seconds = time.perf_counter() - started
            while len(tokens) < NEW_TOKENS:
                tokens.append(int((await paged.extend(cache, tokens[-1:])).argmax()))
        disk = manager.stats().tiers.get("disk")
    return {
        "seconds": seconds,
        "acquire_seconds": acquired - started,
        "tokens": tokens,
        "reused": disk.reused_tokens if disk else 0,
        "bytes_read": disk.bytes_read if disk else 0,
    }


def drop_from_page_cache(folder):
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def in_new_process(args, *options):
    command = [sys.executable, __file__, "--model", args.model, "--tokens", str(args.tokens)]
    ended = subprocess.run([*command, "--once", *options], capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    return json.loads(ended.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=".", help="where to put the store; not a tmpfs")
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.once:
        print(json.dumps(asyncio.run(measure(args))))
        return
    ratios = []
    with tempfile.TemporaryDirectory(prefix="kvflow-store-", dir=args.folder) as store:
        written = in_new_process(args, "--store", store)
        for _ in range(max(1, args.rounds)):
            computed, restored = in_new_process(args), in_new_process(args, "--store", store)
            if not written["tokens"] == computed["tokens"] == restored["tokens"]:
                sys.exit("the tokens differ")
            ratios.append(computed["seconds"] / restored["seconds"])
            print(
                f"recomputed {computed['seconds']:.3f} s, from disk {restored['seconds']:.3f} s "
                f"({restored['acquire_seconds']:.3f} s to acquire {restored['reused']} tokens, "
                f"{restored['bytes_read'] / 1e6:.0f} MB): {ratios[-1]:.1f} times sooner; "
                f"load {os.getloadavg()[0]:.1f}",
                flush=True,
            )
    print(f"median {statistics.median(ratios):.1f} times sooner, with the same {NEW_TOKENS} tokens")


if __name__ == "__main__":
    main()
