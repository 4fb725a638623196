"""Several users chat at once with a model whose KV lives in kvflow's pages.

They share a system prompt, and the device is too small for all their histories, so these go down to
the host between turns and come back. `--check` compares every reply with transformers' `generate`.
"""

import argparse
import asyncio
import itertools
import sys

import anyio
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvflow
from kvflow.integrations.transformers import PagedModel, model_spec

SYSTEM_PROMPT = (
    "You are the guide of a small science museum. Visitors of all ages bring you their questions. "
    "Answer each one truthfully, in one or two plain sentences."
)
TOPICS = ["the Moon", "a volcano", "an octopus", "a rainbow", "a glacier", "a magnet"]
QUESTIONS = ["What is {}?", "Tell me one surprising fact about it.", "Who studies it?"]


async def run_engine(scheduler, paged):
    async for step in scheduler:
        logits = await paged.forward(step.batch, step.tokens)
        await step.report(logits.argmax(-1).cpu().numpy()[step.samples])


async def chat(scheduler, tokenizer, topic, options, turns):
    messages = [{"role": "system", "content": SYSTEM_PROMPT}]
    for question in QUESTIONS:
        question = question.format(topic)
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        async with scheduler.submit(prompt, **options) as generation:
            tokens = [token async for token in generation]
        reply = tokenizer.decode(tokens, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
        turns.append((prompt, tokens))
        print(f"[{topic}] {question} ({generation.reused_tokens} of {len(prompt)} tokens reused)")
        print(f"    {' '.join(reply.split())}")


async def run_chats(model, tokenizer, config, users, options):
    """Returns each turn's prompt and reply, as tokens."""
    turns = []
    async with (
        kvflow.KVCacheManager(config) as manager,
        kvflow.Scheduler(manager, min_shared_tokens=16) as scheduler,  # The system prompt is short.
    ):
        paged = PagedModel(model, manager)
        async with anyio.create_task_group() as engine:
            engine.start_soon(run_engine, scheduler, paged)
            async with anyio.create_task_group() as chats:
                for topic in itertools.islice(itertools.cycle(TOPICS), users):
                    chats.start_soon(chat, scheduler, tokenizer, topic, options, turns)
            scheduler.close()
        stats = manager.stats()

    def tokens_copied_to(tier):
        pages = max(group.pages_copied_in for group in stats.tiers[tier].groups.values())
        return pages * config.tokens_per_block

    print(f"\nprompt tokens:    {stats.prompt_tokens}")
    print(f"reused tokens:    {stats.reused_tokens}")
    print(f"offloaded tokens: {tokens_copied_to('host')}")
    print(f"restored tokens:  {tokens_copied_to('device')}")
    return turns


def generate(model, prompt, max_new_tokens, stop_tokens):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        eos_token_id=stop_tokens,
        do_sample=False,
        repetition_penalty=1.0,
    )
    return output[0, len(prompt) :].tolist()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--device-size", default="400 tokens")
    parser.add_argument("--host-size", default="4k tokens")
    parser.add_argument("--users", type=positive, default=4)
    parser.add_argument("--max-new-tokens", type=positive, default=32)
    parser.add_argument("--check", action="store_true", help="fail unless `generate` agrees")
    args = parser.parse_args(argv)
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        tokenizer.get_chat_template()
        # In 16 bits, where a prompt is cut into chunks is enough to change the tokens.
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        model.to(args.device)
    except (OSError, ValueError, RuntimeError, AssertionError) as error:
        sys.exit(f"cannot load {args.model} on {args.device}: {error}")
    stop = model.generation_config.eos_token_id or tokenizer.eos_token_id
    options = {
        "max_new_tokens": args.max_new_tokens,
        "stop_tokens": stop if isinstance(stop, list) else [stop],
    }
    try:
        config = kvflow.Config(
            model_spec(model),
            device=args.device,
            device_size=args.device_size,
            host_size=args.host_size,
        )
        turns = asyncio.run(run_chats(model, tokenizer, config, args.users, options))
    except* kvflow.KVFlowError as errors:
        while isinstance(errors, ExceptionGroup):
            errors = errors.exceptions[0]
        raise SystemExit(f"kvflow: {errors}") from None
    if args.check:
        wrong = sum(tokens != generate(model, prompt, **options) for prompt, tokens in turns)
        if wrong:
            sys.exit(f"check failed: {wrong} of {len(turns)} replies differ from generate's")
        print(f"check passed: all {len(turns)} replies equal generate's")


if __name__ == "__main__":
    main()
