"""A Hugging Face model as an engine for a manager's batches."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from kvflow._native import core
from kvflow.batch import Batch
from kvflow.cache import Cache, Tokens
from kvflow.errors import ConfigError, InvalidArgumentError, InvalidStateError
from kvflow.integrations.transformers.encoder import Source, source_of
from kvflow.integrations.transformers.forward_pass import ATTENTION_NAME, ForwardPass
from kvflow.integrations.transformers.pages import PageAccess, Pools, StepAbandonedError
from kvflow.integrations.transformers.passes import Step, passes_of
from kvflow.integrations.transformers.support import model_spec, unsupported
from kvflow.layout.scope import EncoderInput
from kvflow.lifecycle import State
from kvflow.manager import KVCacheManager
from kvflow.model import hf_state_parts
from kvflow.model.kinds import Encoded

_RUNNING = (State.PREFILL, State.DECODE)
_TRIAL_TOLERANCE = 0.1  # Well above the rounding of 16 bits.
# These ask their cache for a position only to make a mask, which our attention does not take.
_ASK_FOR_A_MASK_ONLY = ("falcon", "opt")


class PagedModel:
    """Runs `model` on the pages of an open manager, one pass at a time, in a thread of its own.

    It shares the model's weights and changes nothing in it. A model that it cannot serve exactly
    is refused here, with a ConfigError.
    """

    def __init__(self, model: PreTrainedModel, manager: KVCacheManager) -> None:
        _check_match(model, manager)
        self._manager, self._layers = manager, manager.config.model.layers
        self._states = hf_state_parts(model.config, dtype=model.dtype)
        self._pools = Pools(manager, self._states)
        self._one_of_each_kind = {
            kind: (number, name)
            for number, layer in enumerate(self._layers)
            for name, _, kind in layer._kept()
        }
        config = manager.config
        self._draft_states = config.draft_tokens if self._states else 0
        self._state_at: weakref.WeakKeyDictionary[Cache, range] = weakref.WeakKeyDictionary()
        """The positions for which each row's latest pass left a recurrent state."""
        self._vocabulary = model.config.get_text_config(decoder=True).vocab_size
        weights = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._model = copy.deepcopy(model, dict(weights)).train(False)
        self._encoder = None
        if Encoded() in self._one_of_each_kind:  # A copy that keeps the model's own attention.
            self._encoder = copy.deepcopy(model.get_encoder(), weights).train(False)
        self._thread = ThreadPoolExecutor(1, "kvflow-model")
        try:
            self._by_position = self._thread.submit(self._hook_and_try).result()
        except (AttributeError, TypeError, ValueError) as error:
            if isinstance(error, ConfigError):
                raise
            raise unsupported(model, f"fails on a cache other than its own ({error})") from error

    @torch.no_grad()
    def _hook_and_try(self) -> bool:
        """One token shows whether every layer goes through our hooks.

        Returns whether the model takes one position for all the rows of a pass.
        """
        model, zero, own = self._model, np.zeros(1, np.int64), None
        # Not the padding token, which some models give no position.
        token = zero + (getattr(model.config.get_text_config(), "pad_token_id", None) == 0)
        if self._encoder is None:
            own = model(input_ids=torch.from_numpy(token[None]).to(self._pools.device)).logits
        else:
            model.get_decoder().set_attn_implementation(ATTENTION_NAME)
        model.set_attn_implementation(ATTENTION_NAME)
        tables = dict.fromkeys(self._one_of_each_kind, zero[None])
        step = Step(token, zero, np.arange(2), tables, [0], [1], {})
        (part,) = passes_of(step, by_position=False)
        trial = ForwardPass(model, self._layers, PageAccess(self._pools.scratch(), 1), step, part)
        logits = trial.run(None, False)
        if own is not None and (logits - own).abs().max() > _TRIAL_TOLERANCE * own.abs().max():
            raise unsupported(model, "gives other logits when it is told its tokens' positions")
        return trial.asked_for_position and model.config.model_type not in _ASK_FOR_A_MASK_ONLY

    def encoder_input(self, given: Any) -> EncoderInput:
        """For a request's `media`: the encoder's token ids, or one clip's `input_features`."""
        if self._encoder is None:
            raise InvalidArgumentError("the model has no encoder; give it all its input as prompt")
        return source_of(self._model, given)

    async def forward(self, batch: Batch, tokens: Tokens, *, all_logits: bool = False) -> Tensor:
        """Run the step that `batch` has reserved, once. `tokens` come row after row; you commit.

        Returns the logits after each row's last token, or with `all_logits` after every token.
        A row may end meanwhile; its logits are then zeros. If the pass fails or is cancelled,
        all its rows end, since their recurrent state may be half written.
        """
        caches, step = batch.caches, self._step(batch, self._read(tokens))
        starts = step.starts
        if any(table.max() >= self._pools.pages[kind] for kind, table in step.tables.items()):
            self._pools = Pools(self._manager, self._states)  # The device has grown.
        access = PageAccess(self._pools, len(caches))
        stop_watching = self._manager.watch(
            lambda: access.revoke(n for n, one in enumerate(caches) if one.state not in _RUNNING)
        )
        work = self._thread.submit(self._run, access, step, all_logits)
        try:
            logits = await asyncio.wrap_future(work)
            for row in access.revoked:
                if caches[row].state not in (State.DRAINING, State.RELEASED):
                    raise InvalidStateError(
                        f"{caches[row]!r} was suspended during its forward pass; commit it first"
                    )
        except BaseException:
            access.revoke(range(len(caches)))
            for cache in caches:
                cache.cancel()
            raise
        finally:
            stop_watching()
        for row, cache in enumerate(caches if self._states else ()):
            end = int(step.positions[starts[row + 1] - 1]) + 1
            self._state_at[cache] = range(end - step.drafts[row], end + 1)
        for row in access.revoked:
            logits[slice(starts[row], starts[row + 1]) if all_logits else row] = 0
        return logits

    def _step(self, batch: Batch, ids: NDArray[np.int64]) -> Step:
        caches = batch.caches
        tables = {
            kind: batch.tables(layer, buffer=name)
            for kind, (layer, name) in self._one_of_each_kind.items()
        }
        first = next(iter(tables.values()))
        if len(ids) != len(first.positions):
            raise InvalidArgumentError(
                f"got {len(ids)} tokens where the batch has reserved {len(first.positions)}; "
                "reserve exactly the step's tokens"
            )
        counts = np.diff(first.query_starts).tolist()
        if not caches or not all(counts):
            raise InvalidArgumentError("a row has no token to run; reserve some, or leave it out")
        drafts, sources = [], {}
        for row, (cache, count) in enumerate(zip(caches, counts, strict=True)):
            start = cache.committed_tokens
            if start not in self._state_at.get(cache, (start,)):
                cache.cancel()
                raise InvalidStateError(
                    f"{cache!r} has tokens in its recurrent state that it did not commit, and has "
                    "ended; commit each pass, and drop at most Config.draft_tokens of its tokens"
                )
            past_prompt = start + count - cache.prompt_tokens
            drafts.append(max(0, min(self._draft_states, count - 1, past_prompt)))
            if self._encoder is None:
                continue
            if not isinstance(source := cache.encoder_input, Source):
                raise InvalidArgumentError(
                    f"{cache!r} has no input for the encoder; "
                    "acquire it with media=[paged.encoder_input(...)]"
                )
            if cache.needs_encoder:
                sources[row] = source
        cross = tables.get(Encoded())
        return Step(
            ids,
            np.array(first.positions),
            np.array(first.query_starts, np.int64),
            {kind: np.array(one.page_table, np.int64) for kind, one in tables.items()},
            drafts,
            [0] * len(caches) if cross is None else cross.lengths.tolist(),
            sources,
        )

    async def extend(self, cache: Cache, tokens: Tokens) -> Tensor:
        """Reserve, run and commit `tokens`, in chunks. Returns the logits after the last one."""
        ids, batch = self._read(tokens), self._manager.batch([cache])
        if not len(ids):
            raise InvalidArgumentError("there are no tokens to run; give at least one")
        while len(ids):
            count = self._manager.config.max_chunk_tokens
            if (snapshot := cache.snapshot_position) is not None:
                count = min(count, snapshot - cache.committed_tokens)
            chunk, ids = ids[:count], ids[count:]
            await cache.reserve(len(chunk))
            logits = await self.forward(batch, chunk)
            try:
                await cache.commit(chunk)
            except InvalidArgumentError:
                cache.cancel()  # Its recurrent state has taken in tokens that are not its own.
                raise
        return logits[0]

    def _read(self, tokens: Tokens) -> NDArray[np.int64]:
        ids = np.array(core.read_tokens(tokens), np.int64)
        if ids.max(initial=0) >= self._vocabulary:
            raise InvalidArgumentError(
                f"a token is past the model's vocabulary of {self._vocabulary:,}; "
                "use the model's own tokenizer"
            )
        return ids

    def _run(self, access: PageAccess, step: Step, all_logits: bool) -> Tensor:
        device = self._pools.device
        size = len(step.ids) if all_logits else len(step.drafts)
        logits = torch.zeros(size, self._vocabulary, device=device)
        with torch.no_grad(), contextlib.suppress(StepAbandonedError):
            for part in passes_of(step, by_position=self._by_position):
                encoded = None
                if part.encodes and self._encoder is not None:
                    sources = torch.stack([step.sources[row].tensor for row in part.rows])
                    encoded = self._encoder(sources.to(device), return_dict=True).last_hidden_state
                one = ForwardPass(self._model, self._layers, access, step, part)
                places = torch.from_numpy(part.tokens.ravel() if all_logits else part.rows)
                logits[places.to(device)] = one.run(encoded, all_logits).flatten(0, 1).float()
            self._pools.wait_for_kernels()
        return logits


def _check_match(model: PreTrainedModel, manager: KVCacheManager) -> None:
    spec, remedy = model_spec(model), "give Config the result of model_spec(model)"
    if spec.layers != manager.config.model.layers:
        raise ConfigError(f"the manager's layers or dtype are not this model's; {remedy}")
    if spec.max_length and manager.max_sequence_length > spec.max_length:
        raise ConfigError(
            f"the manager takes {manager.max_sequence_length:,} tokens, but this model can be "
            f"served only up to {spec.max_length:,}; {remedy}"
        )
    if manager.config.draft_tokens and spec.draft_states > manager.config.model.draft_states:
        raise ConfigError(f"rejected drafts would stay in the model's recurrent state; {remedy}")
    devices = {str(weight.device) for weight in model.parameters()}
    if manager.device == "meta" or devices != {manager.device}:
        raise ConfigError(
            f"the model is on {', '.join(sorted(devices))} and the pages are on {manager.device}; "
            "put both on the cpu, or on one GPU"
        )
