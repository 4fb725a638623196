"""An engine made of vLLM's Triton kernels, checked against dense attention at every step.

Triton chooses its interpreter as it is imported, so the tests run this in a process of its own.
"""

import asyncio
import contextlib
import itertools

import torch
from vllm.v1.attention.ops import triton_reshape_and_cache_flash as writers
from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.v1.kv_cache_interface import KVQuantMode

import kvflow

VOCABULARY, POSITIONS, HEADS_PER_KV_HEAD, LATENT_RANK = 16, 256, 2, 32
FP8 = torch.float8_e4m3fn

if not torch.cuda.is_available():  # Both only ask what the card can do.
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    writers._is_supported_kv_cache_dtype = lambda name: True


class Layer:
    """Its queries, keys and values depend on the layer, the token and the position."""

    def __init__(self, manager, number):
        self.number, self.spec = number, manager.config.model.layers[number]
        self.device, self.block = manager.device, manager.config.tokens_per_block
        self.pool = torch.from_dlpack(manager.pool(number))
        self.latent = isinstance(self.spec, kvflow.LatentAttention)
        self.heads, self.width = 1 if self.latent else self.spec.kv_heads, self.pool.shape[-1]
        self.dtype = torch.float32 if self.pool.dtype == torch.float32 else torch.float16
        seeded = torch.Generator().manual_seed(number)
        shape = VOCABULARY, POSITIONS, HEADS_PER_KV_HEAD + 2, self.heads, self.width
        # Every type holds these values exactly.
        self._values = torch.randint(-8, 9, shape, generator=seeded) / 4
        self.scales = None
        if self.spec.values_per_scale:
            self.scales = torch.from_dlpack(manager.pool(number, scales=True))
        if manager.config.layout == "HND" and not self.latent:
            self.pool = self.pool.transpose(2, 3)
            self.scales = self.scales if self.scales is None else self.scales.transpose(2, 3)

    def project(self, tokens, start=0):
        values = self._values[tokens, torch.arange(start, start + len(tokens))]
        return values[:, 2:].flatten(1, 2), values[:, 0], values[:, 1]

    def dense(self, tokens, start):
        """What the queries from `start` on must give."""
        q, k, v = self.project(tokens)
        v = k[..., :LATENT_RANK] if self.latent else v
        distance = torch.arange(start, len(tokens))[:, None] - torch.arange(len(tokens))
        visible = (distance >= 0) & (distance < (self.spec.window or POSITIONS))
        by_head = (one.transpose(0, 1)[None] for one in (q[start:], k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*by_head, attn_mask=visible, enable_gqa=True)[0].transpose(0, 1)

    def paged(self, tables, steps):
        """Writes the step's keys and values, and attends. Padding tokens are NaN throughout."""
        parts = zip(*(self.project(tokens[start:], start) for tokens, start in steps), strict=True)
        q, k, v = (self._padded(torch.cat(part), len(tables["write_slots"])) for part in parts)
        return self._latent(tables, q, k) if self.latent else self._unified(tables, q, k, v)

    def _padded(self, values, length):
        padding = torch.full((length - len(values), *values.shape[1:]), torch.nan)
        return torch.cat([values, padding]).to(self.device, self.dtype)

    def _unified(self, tables, q, k, v):
        keys, values = self.pool.unbind(1)
        slots, mode, descale, scales = tables["write_slots"], KVQuantMode.NONE, None, {}
        if self.scales is not None:
            mode = KVQuantMode.FP8_PER_TOKEN_HEAD
            both = self.scales[..., 0].unbind(1)
            scales = dict(zip(("k_scale_cache", "v_scale_cache"), both, strict=True))
            write = writers.triton_reshape_and_cache_flash_per_token_head_quant
            write(k, v, keys, values, *both, slots, mode)
        else:
            name, scale = "auto", torch.full((1,), 0.5, device=self.device)
            if self.pool.dtype == FP8:
                name, mode = "fp8", KVQuantMode.FP8_PER_TENSOR
                descale = scale.expand(len(tables["lengths"]), self.heads)
            writers.triton_reshape_and_cache_flash(k, v, keys, values, slots, name, scale, scale)
        output = torch.zeros_like(q)
        unified_attention(
            q,
            keys,
            values,
            output,
            cu_seqlens_q=tables["query_starts"],
            max_seqlen_q=len(q),
            seqused_k=tables["lengths"],
            max_seqlen_k=POSITIONS,
            softmax_scale=self.width**-0.5,
            causal=True,
            window_size=(self.spec.window - 1, 0) if self.spec.window else (-1, -1),
            block_table=tables["page_table"],
            softcap=0,
            q_descale=None,
            k_descale=descale,
            v_descale=descale,
            kv_quant_mode=mode,
            **scales,
        )
        return output

    def _latent(self, tables, q, k):
        """The decode kernel takes one query a row, so each token gets a row of its own."""
        slots = tables["write_slots"]
        self.pool[slots // self.block, slots % self.block] = k[:, 0]
        rows = torch.repeat_interleave(tables["query_starts"].diff())
        keys, splits = self.pool[:, :, None], 2
        output, sums = q.new_zeros(*q.shape[:2], LATENT_RANK), q.new_zeros(q.shape[:2])
        partial = q.new_zeros(*q.shape[:2], splits, LATENT_RANK + 1)
        lookup = tables["page_table"][rows], tables["positions"].int() + 1
        values, scale = keys[..., :LATENT_RANK], self.width**-0.5
        decode_attention_fwd(
            q, keys, values, output, sums, *lookup, partial, splits, scale, self.block, is_mla=True
        )
        return output


class Engine:
    def __init__(self, manager, graph):
        self.manager, self.graph = manager, graph
        self.layers, self.recurrent = [], []
        for number, spec in enumerate(manager.config.model.layers):
            if isinstance(spec, kvflow.Recurrent):
                self.recurrent.append(number)
            else:
                self.layers.append(Layer(manager, number))
        sizes = {"max_rows": 4, "max_tokens": 48, "max_length": POSITIONS} if graph else {}
        self.batch = manager.batch([], **sizes)
        self.reused, self.error = 0, 0.0

    def tables(self, layer):
        tables = self.batch.tables(layer, on_device=self.graph)
        names = "write_slots", "positions", "query_starts", "lengths", "page_table"
        convert = torch.from_dlpack if self.graph else torch.tensor
        return {name: convert(getattr(tables, name)).to(self.manager.device) for name in names}

    async def step(self, rows):
        """`rows` has each cache's tokens, up to the end of this step."""
        self.batch.set_rows(rows)
        steps = [(tokens, cache.committed_tokens) for cache, tokens in rows.items()]
        counts = [len(tokens) - start for tokens, start in steps]
        await self.batch.reserve(counts)
        for number in self.recurrent:  # These bytes are a NaN in every attention type.
            torch.from_dlpack(self.manager.pool(number))[self.tables(number)["write_slots"]] = 0xFF
        for layer in self.layers:
            tables = self.tables(layer.number)
            output = layer.paged(tables, steps)[: sum(counts)].float().cpu()
            error = (output - torch.cat([layer.dense(*step) for step in steps])).abs().max()
            self.error = max(self.error, float(error.nan_to_num(torch.inf)))
            # These kernels mask their loads. Others load whole pages, and multiply by zero.
            starts = torch.arange(tables["page_table"].shape[1], device=layer.device) * layer.block
            within = starts < tables["lengths"][:, None]
            named = layer.pool[tables["page_table"][within].long()]
            assert named.float().isfinite().all(), f"layer {layer.number} names a page with NaN"
        await self.batch.commit([one for tokens, start in steps for one in tokens[start:]], counts)

    async def serve(self, prompts, chunk, decodes):
        """Chunked prefill, in which short prompts already decode beside long ones."""
        async with contextlib.AsyncExitStack() as stack:
            texts = {}
            for prompt in prompts:
                request = self.manager.request(prompt, max_new_tokens=decodes)
                cache = await stack.enter_async_context(request)
                texts[cache] = prompt + prompt[:1] * decodes
                self.reused += cache.reused_tokens

            def end_of_step(cache):
                done = cache.committed_tokens
                return max(done + 1, min(done + chunk, cache.prompt_tokens))

            while left := [one for one in texts if one.committed_tokens < len(texts[one])]:
                await self.step({one: texts[one][: end_of_step(one)] for one in left})


def text(seed, length):
    seeded = torch.Generator().manual_seed(seed)
    return [seed, *torch.randint(VOCABULARY, (length - 1,), generator=seeded).tolist()]


def run(config, rounds, graph=False):
    """Serves each round of (seed, length) prompts. Returns the largest error and tokens reused."""

    async def serve():
        async with kvflow.KVCacheManager(config) as manager:
            engine = Engine(manager, graph)
            for prompts in rounds:
                await engine.serve(list(itertools.starmap(text, prompts)), chunk=21, decodes=2)
            manager.audit()
        return engine.error, engine.reused

    return asyncio.run(serve())
