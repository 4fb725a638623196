"""A synchronous engine: one scheduler, and two worker processes that own their KV tensors.

Each worker computes and caches half of the attention heads. The device is too small for all the
requests, so some are preempted to the host; then everything restarts, and reads the disk.
`--check` compares every reply with transformers' `generate`.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import kvflow
from kvflow.integrations.transformers import model_spec

RANKS, BLOCK, NEW_TOKENS, PATIENCE = 2, 16, 32, 60
STORY = "The old lighthouse keeper climbed the stairs each night, lit the lamp, and looked out at "
ENDINGS = ["the sea, which", "the ships, which", "the storm, and", "the stars, and"]


def config_of(model, rank, folder):
    return kvflow.Config(
        model_spec(model).shard(tensor_parallel=RANKS, tensor_rank=rank),
        device="cpu",
        tokens_per_block=BLOCK,
        host_size="1k tokens",
        disk_path=f"{folder}/rank-{rank}",
        disk_size="64MiB",
        admission="max_utilization",
    )


def attend(module, query, key, value, attention_mask, *, scaling, own_kv, tables, **_):
    """This rank's heads, over the step's rows, which lie one after another."""
    query, key, value = (x[0].chunk(RANKS)[dist.get_rank()] for x in (query, key, value))
    keys, values = own_kv[module.layer_idx]
    written = torch.tensor(tables.write_slots)
    keys[written], values[written] = key.transpose(0, 1), value.transpose(0, 1)
    output = []
    for row, length in enumerate(tables.lengths.tolist()):
        start, end = tables.query_starts[row : row + 2]
        seen = torch.arange(length)
        slots = torch.tensor(tables.page_table[row])[seen // BLOCK] * BLOCK + seen % BLOCK
        causal = seen <= torch.tensor(tables.positions[start:end])[:, None]
        past = (x[slots].transpose(0, 1) for x in (keys, values))
        output.append(
            torch.nn.functional.scaled_dot_product_attention(
                query[:, start:end], *past, causal, scale=scaling, enable_gqa=True
            )
        )
    mine = torch.cat(output, 1)
    dist.all_gather(heads := [torch.empty_like(mine) for _ in range(RANKS)], mine)
    return torch.cat(heads).transpose(0, 1)[None], None


@torch.no_grad()
def work(model, rank, folder, pages, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/{os.getppid()}", world_size=RANKS, rank=rank)
    AttentionInterface.register("paged", attend)
    model.set_attn_implementation("paged")
    config = config_of(model, rank, folder)
    shapes = [(pages * BLOCK, layer.kv_heads, layer.head_dim) for layer in config.model.layers]
    own_kv = [(torch.zeros(shape), torch.zeros(shape)) for shape in shapes]
    with kvflow.Runner() as run:
        worker = run.enter(kvflow.Worker(config, rank, tensors=own_kv))
        for orders, tokens in iter(pipe.recv, None):
            worker.execute(orders)
            sampled = None
            if tokens is not None:
                tables = worker.tables(0)
                logits = model(
                    torch.tensor(tokens)[None],
                    position_ids=torch.tensor(tables.positions)[None],
                    logits_to_keep=torch.tensor(tables.query_starts[1:]) - 1,
                    use_cache=False,
                    own_kv=own_kv,
                    tables=tables,
                ).logits
                sampled = logits[0].argmax(-1).numpy()
            run.poll()
            pipe.send((worker.report(), sampled))
    dist.destroy_process_group()


def serve(model, folder, waves):
    """One life of the engine. Returns the generations of each wave of prompts, and statistics."""
    pages = (len(waves[0][0]) + NEW_TOKENS) // BLOCK + 5  # For one request, and a little more.
    ranks, pipes, workers = kvflow.Ranks(RANKS, pages=pages), [], []
    for rank in range(RANKS):
        ours, theirs = multiprocessing.Pipe()
        arguments = model, rank, folder, pages, theirs
        workers.append(multiprocessing.get_context("fork").Process(target=work, args=arguments))
        workers[-1].start()
        pipes.append(ours)
        theirs.close()

    def exchange(step=None):
        """The engine's own broadcast and gather."""
        message = (ranks.orders(step.batch), step.tokens) if step else (ranks.orders(), None)
        answers = []
        try:
            for rank, pipe in enumerate(pipes):  # noqa: B007
                pipe.send(message)
            for rank, pipe in enumerate(pipes):
                if not pipe.poll(PATIENCE):
                    ranks.fail(rank, f"it has not answered in {PATIENCE} s")
                answers.append(pipe.recv())
        except (EOFError, OSError):
            ranks.fail(rank, "its process has ended")
        ranks.accept(report for report, _ in answers)
        return answers[0][1]

    generations = []
    try:
        with kvflow.Runner(meanwhile=lambda: ranks.busy and exchange()) as run:
            manager = run.enter(kvflow.KVCacheManager(config_of(model, 0, folder), ranks=ranks))
            scheduler = run.enter(kvflow.Scheduler(manager))
            for wave in waves:
                generations += [scheduler.submit(one, max_new_tokens=NEW_TOKENS) for one in wave]
                while not all(one.finish_reason for one in generations):
                    step = run(scheduler.next_step())
                    run(step.report(exchange(step)[step.samples]))
                    run.poll()
            statistics = manager.stats(), scheduler.stats()
        for pipe, worker in zip(pipes, workers, strict=True):
            pipe.send(None)
            worker.join()
    finally:
        for worker in workers:
            worker.kill()
    return generations, *statistics


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--check", action="store_true", help="fail unless `generate` agrees")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # A pool of threads would not survive the fork.
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {args.model}: {error}")
    prompts = [tokenizer(2 * STORY + ending)["input_ids"] for ending in ENDINGS]
    try:
        with tempfile.TemporaryDirectory() as folder:
            first, _, steps = serve(model, folder, [prompts[:1], prompts[1:]])
            second, stats, _ = serve(model, folder, [prompts[:1]])
    except kvflow.KVFlowError as error:
        sys.exit(f"kvflow: {error}")
    for one in first + second:
        print(f"{one.reused_tokens:3} reused: {' '.join(tokenizer.decode(one.tokens).split())}")
    seen = {
        "hits that end inside a block": sum(one.reused_tokens % BLOCK > 0 for one in first),
        "preemptions to the host": steps.suspensions,
        "tokens from disk after the restart": stats.tiers["disk"].reused_tokens,
    }
    print(*(f"{what}: {count}" for what, count in seen.items()), sep="\n")
    if args.check:
        for one in first + second:
            ids = torch.tensor(one.prompt)[None].long()
            options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
            if model.generate(ids, **options)[0, ids.shape[1] :].tolist() != one.tokens:
                sys.exit("check failed: a reply differs from generate's")
        if not all(seen.values()):
            sys.exit("check failed: the run did not reach every case above")
        print(f"check passed: all {len(first + second)} replies equal generate's")


if __name__ == "__main__":
    main()
