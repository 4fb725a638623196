"""Latent, shared, chunked, speculative and encoder-decoder models, against `generate`."""

import contextlib
import random

import attrs
import numpy as np
import pytest
from tiny_models import generated, randomized, tiny_model, torch, transformers

import kvflow
from kvflow.integrations.transformers import PagedModel, model_spec

GEMMA = {"head_dim": 8, "vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 4}
GEMMA |= {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 3}
MODELS = {
    "deepseek_v3": {"num_hidden_layers": 2, "first_k_dense_replace": 1},
    "gemma3n_text": GEMMA | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 6},
    "gemma4_text": GEMMA
    | {"global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "llama4_text": {"num_hidden_layers": 4, "head_dim": 8, "attention_chunk_size": 6}
    | {"floor_scale": 4, "intermediate_size_mlp": 16},
    "mimo_v2_flash": {"num_hidden_layers": 2, "head_dim": 24, "v_head_dim": 8},
    "falcon_h1": {"num_hidden_layers": 2, "mamba_d_ssm": 32, "mamba_d_state": 8},
    "lfm2": {"num_hidden_layers": 2, "full_attn_idxs": [1]},
    "qwen3_next": {"num_hidden_layers": 3, "head_dim": 16, "linear_num_value_heads": 2},
}
SEQ2SEQ = {
    "t5": {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2},
    "bart": {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "max_position_embeddings": 64,
    },
}


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 32), k=length)


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


@contextlib.asynccontextmanager
async def serving(model, **settings):
    settings = {"device_size": "2MiB", "tokens_per_block": 4, "max_chunk_tokens": 7} | settings
    async with kvflow.KVCacheManager(
        kvflow.Config(model_spec(model), device="cpu", **settings)
    ) as manager:
        yield PagedModel(model, manager), manager
        manager.audit()


async def greedy(paged, cache, prompt, count, choose=lambda _, logits: int(logits.argmax())):
    tokens, logits = list(prompt), []
    for _ in range(count):
        logits.append(await paged.extend(cache, tokens[cache.committed_tokens :]))
        tokens.append(choose(tokens, logits[-1]))
    return tokens[len(prompt) :], torch.stack(logits)


@pytest.mark.parametrize("family", MODELS)
async def test_tokens_are_generates_cold_and_after_a_restore_from_disk(family, tmp_path):
    model, prompt = tiny_model(family, **MODELS[family]), text(21)
    expected_tokens, expected_logits = generated(model, prompt, 8)
    for restored in (0, 20):
        async with (
            serving(model, disk_path=tmp_path, disk_size="16MiB") as (paged, manager),
            manager.request(prompt, max_new_tokens=8) as cache,
        ):
            assert manager.stats().tiers["disk"].reused_tokens == restored
            tokens, logits = await greedy(paged, cache, prompt, 8)
            assert tokens == expected_tokens
            assert_close(logits, expected_logits)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text", "llama4_text"])
async def test_rows_at_different_positions_step_together(family):
    model, rows = tiny_model(family, **MODELS[family]), [text(n, n) for n in (5, 12, 19)]
    async with serving(model, layout="HND") as (paged, manager):
        caches = [await manager.acquire(row) for row in rows]
        for cache, row in zip(caches, rows, strict=True):
            await paged.extend(cache, row[:-2])
        await (batch := manager.batch(caches)).reserve(2)
        logits = await paged.forward(batch, np.concatenate([row[-2:] for row in rows]))
        assert_close(logits, torch.cat([generated(model, row, 1)[1] for row in rows]))


async def test_rejected_drafts_leave_no_trace_in_a_recurrent_state(tmp_path):
    model = tiny_model("qwen3_next", **MODELS["qwen3_next"])
    prompts = [text(9), text(14, 1)]
    truths = [prompt + generated(model, prompt, 16)[0] for prompt in prompts]
    settings = {"draft_tokens": 3, "disk_path": tmp_path, "disk_size": "16MiB"}
    for warm in (False, True):
        async with serving(model, **settings) as (paged, manager):
            caches = [await manager.acquire(prompt, max_new_tokens=16) for prompt in prompts]
            assert [cache.reused_tokens for cache in caches] == [8 * warm, 12 * warm]
            rows = []
            for cache, prompt in zip(caches, prompts, strict=True):
                rows.append(prompt + (await greedy(paged, cache, prompt, 1))[0])
            batch = manager.batch(caches)
            for step in range(4):
                right, fed = [step, 3 - step], []
                for row, truth, count in zip(rows, truths, right, strict=True):
                    drafts = truth[len(row) : len(row) + 3]
                    fed.append([row[-1], *drafts[:count], *((n + 1) % 32 for n in drafts[count:])])
                await batch.reserve(4)
                logits = await paged.forward(batch, np.concatenate(fed), all_logits=True)
                kept = [tokens[: 1 + count] for tokens, count in zip(fed, right, strict=True)]
                await batch.commit(np.concatenate(kept), list(map(len, kept)))
                for row, chosen, count in zip(rows, logits.view(2, 4, -1), right, strict=True):
                    row += chosen.argmax(-1).tolist()[: 1 + count]
            assert rows == [truth[: len(row)] for row, truth in zip(rows, truths, strict=True)]
            for cache, row in zip(caches, rows, strict=True):
                await cache.release_resources()
                async with manager.request(row) as later:
                    assert later.reused_tokens == len(row) - 1
                    logits = await paged.extend(later, row[-1:])
                    assert_close(logits, generated(model, row, 1)[1][0])


@pytest.mark.parametrize("host_size", [0, "2MiB"])
async def test_a_scheduler_that_drafts_and_preempts_gives_generates_tokens(host_size):
    model = tiny_model("qwen3_next", **MODELS["qwen3_next"])
    prompts = [text(3 + n, n) for n in range(3)]
    settings = {"admission": "max_utilization", "device_size": "32KiB", "draft_tokens": 2}
    async with (
        serving(model, host_size=host_size, **settings) as (paged, manager),
        kvflow.Scheduler(manager) as scheduler,
    ):
        truths = {
            scheduler.submit(prompt, max_new_tokens=18): generated(model, prompt, 21)[0]
            for prompt in prompts
        }
        while scheduler.stats().finished < len(prompts):
            step = await scheduler.next_step()
            logits = await paged.forward(step.batch, step.tokens, all_logits=True)
            chosen, fed, ends = logits.argmax(-1).tolist(), step.tokens, np.cumsum(step.counts)
            sampled, accepted, drafts = [], [], []
            for row in np.flatnonzero(step.samples):
                first = at = ends[row] - 1 - step.draft_counts[row]
                while at + 1 < ends[row] and fed[at + 1] == chosen[at]:
                    at += 1
                sampled.append(chosen[at])
                accepted.append(at - first)
                known = len(step.requests[row].tokens) + at - first + 1
                guess = truths[step.requests[row]][known : known + 2]
                drafts.append([(token + (known % 3 == n)) % 32 for n, token in enumerate(guess)])
            await step.report(sampled, accepted=accepted, drafts=drafts)
        assert scheduler.stats().suspensions if host_size else scheduler.stats().drops
    assert all(one.tokens == truth[:18] for one, truth in truths.items())


async def test_a_state_that_cannot_be_taken_back_is_never_used():
    model = tiny_model("qwen3_next", **MODELS["qwen3_next"])
    async with serving(model, draft_tokens=1) as (paged, manager):
        cache = await manager.acquire(text(5), max_new_tokens=9)
        await paged.extend(cache, text(5))
        await (batch := manager.batch([cache])).reserve(3)
        await paged.forward(batch, [4, 5, 6])
        await batch.commit([4])
        with pytest.raises(kvflow.InvalidStateError, match="did not commit"):
            await paged.extend(cache, [7])
        assert await manager.probe([*text(5), 4, 7]) <= 4
    single = attrs.evolve(model_spec(model), draft_states=False)
    config = kvflow.Config(single, device="cpu", device_size="2MiB", draft_tokens=1)
    async with kvflow.KVCacheManager(config) as manager:
        with pytest.raises(kvflow.ConfigError, match="rejected drafts would stay"):
            PagedModel(model, manager)


def tiny_seq2seq(family):
    config = transformers.AutoConfig.for_model(family, vocab_size=32, **SEQ2SEQ[family])
    return randomized(transformers.AutoModelForSeq2SeqLM.from_config(config))


def count_projections(model):
    """A list that grows each time that the decoder projects an encoder's output to keys."""
    calls = []
    for name, module in model.named_modules():
        if name.endswith(("EncDecAttention.k", "encoder_attn.k_proj")):
            module.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("family", SEQ2SEQ)
async def test_encoder_decoders_run_under_the_scheduler(family):
    model = tiny_seq2seq(family)
    sources = [text(9), text(9, 1), text(3, 2), text(9)]
    async with serving(model) as (paged, manager), kvflow.Scheduler(manager) as scheduler:
        generations = [
            scheduler.submit(text(2 + n), max_new_tokens=5, media=[paged.encoder_input(source)])
            for n, source in enumerate(sources)
        ]
        async for step in scheduler:
            logits = await paged.forward(step.batch, step.tokens)
            await step.report(logits.argmax(-1).numpy()[step.samples])
            if all(one.finish_reason for one in generations):
                break
        for n, (source, generation) in enumerate(zip(sources, generations, strict=True)):
            tokens = text(2 + n) + [token async for token in generation]
            logits = model(torch.tensor([source]), decoder_input_ids=torch.tensor([tokens])).logits
            assert logits[0, 1 + n : -1].argmax(-1).tolist() == tokens[2 + n :]


async def test_a_bad_input_for_the_encoder_is_refused():
    async with serving(tiny_seq2seq("t5")) as (paged, manager):
        for given in ([], [[1], [2]], [0.5], [-1], [32], [5, 1, 0], "text", None):
            with pytest.raises(kvflow.InvalidArgumentError, match="encoder"):
                paged.encoder_input(given)
        for media in ([], [kvflow.EncoderInput("a", 3)]):
            async with manager.request([0], media=media) as cache:
                with pytest.raises(kvflow.InvalidArgumentError, match="no input for the encoder"):
                    await paged.extend(cache, [0])


def pretrained(kind, name):
    try:
        return kind.from_pretrained(name)
    except OSError:
        pytest.skip("the model hub cannot be reached")


async def check_two_requests(model, given, prompt, expected, choose):
    projections = count_projections(model)
    settings = {"device_size": "64MiB", "tokens_per_block": 16}
    async with serving(model, **settings) as (paged, manager):
        for first in (True, False):
            projections.clear()
            media = [paged.encoder_input(given)]
            async with manager.request(prompt, max_new_tokens=len(expected), media=media) as cache:
                assert cache.needs_encoder == first
                assert (await greedy(paged, cache, prompt, len(expected), choose))[0] == expected
            assert len(projections) == first * len(manager.config.model.layers)


async def test_t5_small_translates_and_projects_an_input_once():
    model = pretrained(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small")
    tokenizer = pretrained(transformers.AutoTokenizer, "google-t5/t5-small")
    ids = tokenizer.encode("translate English to German: The house is small.", return_tensors="pt")
    start, *expected = model.generate(ids, max_new_tokens=12)[0].tolist()
    assert tokenizer.decode(expected, skip_special_tokens=True) == "Das Haus ist klein."
    await check_two_requests(model, ids, [start], expected, lambda _, one: int(one.argmax()))


async def test_whisper_tiny_transcribes_and_projects_an_input_once():
    model = pretrained(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    extractor = pretrained(transformers.AutoFeatureExtractor, "openai/whisper-tiny")
    time = np.arange(32_000) / 16_000
    sound = np.sin(2 * np.pi * 220 * time * (1 + time)) * np.sin(9 * time)
    features = extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    output = model.generate(features, language="en", max_new_tokens=6, return_dict_in_generate=True)
    tokens, rules = output.sequences[0].tolist(), model.generation_config

    def choose(so_far, logits):
        logits[rules.suppress_tokens + rules.begin_suppress_tokens * (len(so_far) == 4)] = -np.inf
        return int(logits.argmax())

    assert len(tokens) > 5
    await check_two_requests(model, features, tokens[:4], tokens[4:], choose)
