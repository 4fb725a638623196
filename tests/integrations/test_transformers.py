"""Stock models on kvflow's pages, against `generate`. Memory that holds nothing holds NaN."""

import asyncio
import contextlib
import functools
import random
import threading

import anyio
import pytest
from tiny_models import (
    WINDOW,
    generated,
    randomized,
    tiny_model,
    tiny_settings,
    torch,
    transformers,
)

import kvflow
from kvflow.integrations.transformers import PagedModel, model_spec
from kvflow.model.hf.families import SIZED as FAMILIES

BLOCK = 4
REFUSED = {
    **dict.fromkeys(["falcon_mamba", "jamba", "mamba"], "Mamba 1"),
}
# A window, a full layer and a recurrent one each follow one of the other kinds.
KINDS = {
    "llama": {"num_hidden_layers": 2},
    "gemma3_text": {"num_hidden_layers": 3, "head_dim": 8, "sliding_window_pattern": 2},
    "qwen3_5_text": {
        "num_hidden_layers": 3,
        "head_dim": 16,
        "full_attention_interval": 2,
        "linear_num_value_heads": 4,
    },
}


@functools.cache
def model_of(family):
    return tiny_model(family, **{"vocab_size": 97, **KINDS[family]})


@pytest.fixture(params=KINDS)
def model(request):
    return model_of(request.param)


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 32), k=length)


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, atol=5e-4, rtol=1e-3)


class PoisonedModel(PagedModel):
    """Before each pass, fills with NaN the null page and all that the rows have yet to write."""

    def __init__(self, model, manager):
        super().__init__(model, manager)
        self.model, self.manager = model, manager

    def poison(self, cache):
        config, written = self.manager.config, cache.committed_tokens
        for number, layer in enumerate(config.model.layers):
            if isinstance(layer, kvflow.NoCache):
                continue
            pool, pages = torch.from_dlpack(self.manager.pool(number)), cache.page_table(number)
            if isinstance(layer, kvflow.Recurrent):
                pool[0 if written else [0, pages[0]]] = 0xFF
                continue
            if isinstance(layer, kvflow.LatentAttention):
                pool = pool[:, None]
            elif config.layout == "HND":
                pool = pool.transpose(2, 3)
            pool[0] = torch.nan
            for block in range(written // BLOCK, len(pages)):
                pool[pages[block], :, max(0, written - block * BLOCK) :] = torch.nan

    async def forward(self, batch, tokens, **options):
        for cache in batch.caches:
            self.poison(cache)
        return await super().forward(batch, tokens, **options)

    async def flood(self):
        """Take every page that is free, cached or suspended, and give it back full of NaN."""
        manager, states = self.manager, self.manager.stats().states
        running = states["prefill"] + states["decode"]
        lengths = [] if running else [BLOCK] * manager.max_resident_sequences(BLOCK)
        async with contextlib.AsyncExitStack() as held:
            while length := lengths.pop() if lengths else min(manager.available_tokens(), BLOCK):
                request = manager.request([0] * length, max_reused_tokens=0)
                cache = await held.enter_async_context(request)
                await cache.reserve(length)
                self.poison(cache)

    async def answer(self, cache, so_far, count, between_steps=None):
        """Continue `so_far` greedily, check it against `generate`, and return the new tokens."""
        tokens, logits = [], [await self.extend(cache, so_far[cache.committed_tokens :])]
        while True:
            tokens.append(int(logits[-1].argmax()))
            if len(tokens) == count:
                break
            if between_steps:
                await between_steps()
            logits.append(await self.extend(cache, tokens[-1:]))
        expected_tokens, expected_logits = generated(self.model, so_far, count)
        assert tokens == expected_tokens
        assert_close(torch.stack(logits), expected_logits)
        return tokens

    async def serve(self, prompt, count):
        async with self.manager.request(prompt, max_new_tokens=count) as cache:
            return await self.answer(cache, prompt, count), cache.reused_tokens


@contextlib.asynccontextmanager
async def serving(model, **settings):
    defaults = {"device_size": "96KiB", "host_size": "2MiB", "max_chunk_tokens": 7}
    config = kvflow.Config(
        model_spec(model), device="cpu", tokens_per_block=BLOCK, **defaults | settings
    )
    async with kvflow.KVCacheManager(config) as manager:
        yield PoisonedModel(model, manager), manager
        manager.audit()


@pytest.mark.parametrize("layout", ["NHD", "HND"])
async def test_chunked_prefill(model, layout):
    async with serving(model, layout=layout) as (paged, _):
        await paged.flood()
        await paged.serve(text(45), 8)
        await paged.serve(text(1), 8)


async def test_a_long_prompt_in_one_chunk(model):
    async with serving(model, max_chunk_tokens=600, device_size="2MiB") as (paged, _):
        await paged.serve(text(530), 2)


@pytest.mark.parametrize("offloaded", [False, True])
async def test_prefix_hits(model, offloaded):
    async with serving(model) as (paged, manager):
        first = text(21)
        answer, _ = await paged.serve(first, 6)
        for prompt, least in [(first + answer + text(5, 1), 26), (first + text(9, 2), 20)]:
            if offloaded:
                await paged.flood()
            _, reused = await paged.serve(prompt, 6)
            assert reused >= least
        assert bool(manager.stats().tiers["host"].reused_tokens) == offloaded


async def test_a_new_manager_resumes_from_disk(model, tmp_path):
    for expected in (0, 32):
        async with serving(model, disk_path=tmp_path, disk_size="16MiB") as (paged, _):
            await paged.flood()
            assert (await paged.serve(text(33), 4))[1] == expected


async def test_forks_go_their_own_ways(model):
    prompt = text(18)
    async with (
        serving(model) as (paged, manager),
        manager.request(prompt, max_new_tokens=12) as parent,
    ):
        await paged.extend(parent, prompt)
        caches = [parent, await parent.fork(), await parent.fork()]
        await paged.flood()
        answers = await asyncio.gather(
            *(paged.answer(cache, [*prompt, 5 + n], 8) for n, cache in enumerate(caches))
        )
        assert len(set(map(tuple, answers))) > 1
        for cache in caches:
            await cache.release_resources()


async def test_suspension_and_offload_at_every_step(model):
    prompt = text(18)
    async with (
        serving(model) as (paged, manager),
        manager.request(prompt, max_new_tokens=8) as cache,
    ):

        async def go_down_and_come_back():
            await cache.suspend()
            await paged.flood()
            assert cache.tier == "host"
            await cache.resume()

        await paged.extend(cache, prompt[:6])
        await go_down_and_come_back()
        await paged.answer(cache, prompt, 8, go_down_and_come_back)


async def test_a_scheduler_that_preempts_gives_the_same_tokens(model):
    prompts = [text(9) + text(n, seed=n) for n in range(1, 9)]
    settings = {"admission": "max_utilization", "device_size": "100 tokens"}
    async with serving(model, **settings) as (paged, manager), kvflow.Scheduler(manager) as steps:
        generations = [steps.submit(prompt, max_new_tokens=30) for prompt in prompts]
        while steps.stats().finished < len(prompts):
            step = await steps.next_step()
            logits = await paged.forward(step.batch, step.tokens)
            await step.report(logits.argmax(-1).numpy()[step.samples])
        assert steps.stats().suspensions
    for prompt, generation in zip(prompts, generations, strict=True):
        assert generation.tokens == generated(model, prompt, 30)[0]


async def test_a_window_keeps_only_its_own_pages():
    prompt = text(60)
    async with (
        serving(model_of("gemma3_text")) as (paged, manager),
        manager.request(prompt, max_new_tokens=4) as cache,
    ):
        await paged.answer(cache, prompt, 4, paged.flood)
        assert 0 < (cache.page_table(0) != 0).sum() <= WINDOW // BLOCK + 2
        assert cache.page_table(1).all()


async def test_the_checks_notice_two_pages_swapped(model):
    prompt = text(17)
    async with (
        serving(model) as (paged, manager),
        manager.request(prompt, max_new_tokens=4) as cache,
    ):
        await paged.extend(cache, prompt[:-1])
        async with manager.request(text(16, 1)) as other:
            await paged.extend(other, text(16, 1))
            pool = torch.from_dlpack(manager.pool(0))
            pool[cache.page_table(0)[-1]] = pool[other.page_table(0)[-1]]
        with pytest.raises(AssertionError):
            await paged.answer(cache, prompt, 4)


async def step_rows_of_many_lengths(model):
    """Steps that mix chunks and decoding. Returns how many passes the model made in each."""
    prompts = [text(length, seed=length) for length in (17, 6, 14)]
    with torch.no_grad():
        expected = [model(torch.tensor([prompt])).logits[0] for prompt in prompts]
    passes = []
    hook = model.register_forward_hook(
        lambda *_: passes.append(passes.pop() + 1) if passes else None
    )
    async with serving(model, max_chunk_tokens=16, device_size="16MiB") as (paged, manager):
        hook.remove()
        caches = [await manager.acquire(prompt) for prompt in prompts]
        batch = manager.batch(caches)
        for counts in ([9, 1, 9], [6, 3, 3], [1, 1, 1]):
            spans = [
                slice(cache.committed_tokens, cache.committed_tokens + count)
                for cache, count in zip(caches, counts, strict=True)
            ]
            tokens = [
                token for one, span in zip(prompts, spans, strict=True) for token in one[span]
            ]
            passes.append(0)
            await batch.reserve(counts)
            logits = await paged.forward(batch, tokens, all_logits=max(counts) == 9)
            await batch.commit(tokens, counts)
            rows = [one[span] for one, span in zip(expected, spans, strict=True)]
            assert_close(logits, torch.cat([row if max(counts) == 9 else row[-1:] for row in rows]))
    return passes


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in REFUSED])
async def test_every_family_batches_rows_of_many_lengths(family):
    changes = {
        "gemma2": {"attn_logit_softcapping": 0.5},
        "ministral3": {
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "llama_4_scaling_beta": 0.5,
                "original_max_position_embeddings": 4,
            }
        },
    }
    model = tiny_model(family, **changes.get(family, {}))
    assert await step_rows_of_many_lengths(model) == [2, 2, 1]


@pytest.mark.parametrize(
    ("wrapper", "family"), [("gemma3", "gemma3_text"), ("qwen3_5", "qwen3_5_text")]
)
async def test_a_multimodal_model_serves_text(wrapper, family):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        wrapper,
        text_config=tiny_settings(family, **KINDS[family]),
        vision_config={**vision, "num_hidden_layers": 1, "depth": 1, "out_hidden_size": 32},
    )
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    assert await step_rows_of_many_lengths(model) == [2, 2, 1]


@pytest.mark.parametrize("family", KINDS)
async def test_bfloat16_stays_near_the_model_itself(family):
    model, prompt = tiny_model(family, **KINDS[family]).bfloat16(), text(12)
    async with serving(model) as (paged, manager), manager.request(prompt) as cache:
        logits = await paged.extend(cache, prompt)
    torch.testing.assert_close(logits, generated(model, prompt, 1)[1][0], atol=0.25, rtol=0)


async def test_the_model_is_left_as_it_was_and_its_weights_are_shared():
    model = tiny_model("llama", **KINDS["llama"]).train()
    before = model.config.to_dict(), model.config._attn_implementation
    async with serving(model) as (paged, _):
        assert (model.config.to_dict(), model.config._attn_implementation) == before
        assert model.training
        model.lm_head.weight.data.neg_()
        await paged.serve(text(9), 3)


class Gate:
    """Holds the model's thread after its first layer."""

    def __init__(self, model):
        self.armed, self.reached, self.opened = False, threading.Event(), threading.Event()
        self.hook = model.model.layers[0].register_forward_hook(lambda *_: self.wait())

    def wait(self):
        if self.armed:
            self.armed = False
            self.reached.set()
            assert self.opened.wait(30)

    @contextlib.asynccontextmanager
    async def holding(self, step):
        self.hook.remove()
        self.armed = True
        task = asyncio.create_task(step)
        try:
            assert await asyncio.to_thread(self.reached.wait, 30)
            yield task
        finally:
            self.opened.set()


def device_bytes(manager):
    layers = range(len(manager.config.model.layers))
    return [torch.from_dlpack(manager.pool(layer))[1:].numpy().tobytes() for layer in layers]


async def test_a_row_that_ends_during_a_pass_writes_no_more(model):
    gate, prompts = Gate(model), [text(6, 1), text(6, 2)]
    async with serving(model) as (paged, manager):
        leaving, staying = [await manager.acquire(prompt) for prompt in prompts]
        batch, tokens = manager.batch([leaving, staying]), prompts[0] + prompts[1]
        await batch.reserve(6)
        pages = leaving.page_table(1).copy()
        async with gate.holding(paged.forward(batch, tokens)) as step:
            await leaving.release_resources()
            pool = torch.from_dlpack(manager.pool(1))
            pool[pages] = 7  # As their next owner might.
        logits = await step
        assert (pool[pages] == 7).all()
        assert not logits[0].any()
        assert_close(logits[1], generated(model, prompts[1], 1)[1][0])


@pytest.mark.parametrize("how", ["task", "scope"])
async def test_a_cancelled_pass_ends_its_rows_at_once_and_publishes_nothing_wrong(model, how):
    gate, prompt, scope = Gate(model), text(14), anyio.CancelScope()

    async def step():
        with scope:
            await paged.extend(cache, prompt[8:12])

    async with serving(model) as (paged, manager):
        cache = await manager.acquire(prompt)
        await paged.extend(cache, prompt[:8])
        async with gate.holding(step()) as task:
            (task if how == "task" else scope).cancel()
            await asyncio.wait([task])
            await cache.release_resources()
            assert cache.history[-2].event == "cancel"
            before = device_bytes(manager)
        await asyncio.wrap_future(paged._thread.submit(int))
        assert device_bytes(manager) == before
        assert (await paged.serve(prompt, 3))[1] == 8


async def test_suspending_a_row_during_its_pass_is_an_error(model):
    gate = Gate(model)
    async with serving(model) as (paged, manager):
        cache = await manager.acquire(text(6))
        async with gate.holding(paged.extend(cache, text(6))) as step:
            await cache.suspend()
            await cache.resume()
        with pytest.raises(kvflow.InvalidStateError, match="suspended during its forward pass"):
            await step
        assert cache.state == "released"


async def test_bad_tokens_are_refused_and_change_nothing(model):
    prompt = text(5)
    async with (
        serving(model) as (paged, manager),
        manager.request(prompt, max_new_tokens=3) as cache,
    ):
        batch = manager.batch([cache])
        with pytest.raises(kvflow.InvalidArgumentError, match="no token to run"):
            await paged.forward(batch, [])
        await batch.reserve(4)
        for tokens, cause in [(prompt, "reserved 4"), ([1, 2, 3, 97], "vocabulary of 97")]:
            with pytest.raises(kvflow.InvalidArgumentError, match=cause):
                await paged.forward(batch, tokens)
        with pytest.raises(kvflow.InvalidArgumentError, match="no tokens"):
            await paged.extend(cache, [])
        await paged.answer(cache, prompt, 3)


async def test_running_other_tokens_than_the_prompt_ends_the_request(model):
    async with serving(model) as (paged, manager), manager.request(text(5)) as cache:
        with pytest.raises(kvflow.InvalidArgumentError, match="not the prompt's"):
            await paged.extend(cache, text(5, 1))
        assert cache.state == "released"


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        *[(family, {}, cause) for family, cause in REFUSED.items()],
        ("deepseek_v32", {"num_key_value_heads": 4}, "sparse or compressed attention"),
        ("falcon", {"alibi": True}, "FalconForCausalLM uses ALiBi"),
        ("llama", {"is_causal": False}, "bidirectional attention"),
        ("gpt2", {"add_cross_attention": True}, "cross attention"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_by_name(family, changes, cause):
    with pytest.raises(kvflow.ConfigError, match=cause):
        model_spec(tiny_model(family, **changes))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("roberta", {"is_decoder": True}, "other logits"),
        ("minimax", {}, "other than its own"),
        (
            "starcoder2",
            {"layer_types": ["sliding_attention", "full_attention"]},
            "layer 1 a window",
        ),
    ],
)
async def test_a_model_that_fails_its_trial_is_refused(family, changes, cause):
    with pytest.raises(kvflow.ConfigError, match=cause):
        async with serving(tiny_model(family, num_hidden_layers=2, **changes), device_size="1MiB"):
            pass


def test_only_a_language_model_is_taken():
    for wrong in ("gpt2", model_of("llama").model):
        with pytest.raises(kvflow.ConfigError, match="AutoModelForCausalLM"):
            model_spec(wrong)


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (lambda kwargs: {**kwargs, "position_bias": 1}, "gives its attention position_bias"),
        (lambda kwargs: {**kwargs, "is_causal": False}, "bidirectional attention"),
        (None, "keeps layer 1's cache in its own way"),
    ],
)
async def test_changed_attention_is_refused_at_start_up(hook, cause):
    model = tiny_model("llama", **KINDS["llama"])
    attention = model.model.layers[1].self_attn
    if hook:
        attention.register_forward_pre_hook(lambda _, a, k: (a, hook(k)), with_kwargs=True)
    else:
        attention.forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(kvflow.ConfigError, match=cause):
        async with serving(model):
            pass


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        ({"rope_type": "dynamic", "factor": 4.0}, 1024),
        (
            {
                "rope_type": "longrope",
                "short_factor": [1.0] * 4,
                "long_factor": [4.0] * 4,
                "factor": 4.0,
                "original_max_position_embeddings": 256,
            },
            256,
        ),
    ],
)
async def test_rope_that_changes_with_the_length_is_served_up_to_the_change(rope, limit):
    model = tiny_model("llama", num_hidden_layers=1, rope_parameters={"rope_theta": 1e4, **rope})
    assert model_spec(model).max_length == limit
    unlimited = kvflow.ModelSpec.from_hf_config(model.config, dtype="float32")
    async with kvflow.KVCacheManager(
        kvflow.Config(unlimited, device="cpu", device_size="1MiB")
    ) as manager:
        with pytest.raises(kvflow.ConfigError, match=f"only up to {limit:,}"):
            PagedModel(model, manager)


@pytest.mark.parametrize(
    ("dtype", "device", "cause"),
    [("float16", "cpu", "layers or dtype"), ("float32", "meta", "pages are on meta")],
)
async def test_a_manager_for_something_else_is_refused(dtype, device, cause):
    model = model_of("llama")
    spec = kvflow.ModelSpec.from_hf_config(model.config, dtype=dtype)
    async with kvflow.KVCacheManager(
        kvflow.Config(spec, device=device, device_size="1MiB")
    ) as manager:
        with pytest.raises(kvflow.ConfigError, match=cause):
            PagedModel(model, manager)
