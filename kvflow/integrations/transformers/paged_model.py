"""A Hugging Face model as an engine for a manager's batches."""

from __future__ import annotations

import asyncio
import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from kvflow._native import core
from kvflow.batch import Batch
from kvflow.cache import Cache, Tokens
from kvflow.errors import ConfigError, InvalidArgumentError, InvalidStateError
from kvflow.integrations.transformers.forward_pass import (
    ATTENTION_NAME,
    ForwardPass,
    Group,
    group_of,
)
from kvflow.integrations.transformers.pages import PageAccess, Pools, StepAbandonedError
from kvflow.integrations.transformers.support import model_spec, unsupported
from kvflow.lifecycle import State
from kvflow.manager import KVCacheManager
from kvflow.model import Attention, Recurrent, hf_state_parts

_RUNNING = (State.PREFILL, State.DECODE)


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
        self._layer_of = {
            group_of(layer): number
            for number, layer in enumerate(self._layers)
            if isinstance(layer, Attention | Recurrent)
        }
        self._vocabulary = model.config.get_text_config().vocab_size
        weights = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._model = copy.deepcopy(model, weights).train(False)
        self._model.set_attn_implementation(ATTENTION_NAME)
        self._thread = ThreadPoolExecutor(1, "kvflow-model")
        # One token on the null page shows now whether every layer goes through our hooks.
        zero = np.zeros(1, np.int64)
        tables = dict.fromkeys(self._layer_of, zero[None])
        trial = PageAccess(self._pools, 1), zero, zero, np.arange(2), tables, False
        self._thread.submit(self._run, *trial).result()

    async def forward(self, batch: Batch, tokens: Tokens, *, all_logits: bool = False) -> Tensor:
        """Run the step that `batch` has reserved, once. `tokens` come row after row; you commit.

        Returns the logits after each row's last token, or with `all_logits` after every token.
        A row may end meanwhile; its logits are then zeros. If the pass fails or is cancelled,
        all its rows end, since their recurrent state may be half written.
        """
        caches, ids = batch.caches, self._read(tokens)
        tables = {group: batch.tables(layer) for group, layer in self._layer_of.items()}
        step = next(iter(tables.values()))
        if len(ids) != len(step.positions):
            raise InvalidArgumentError(
                f"got {len(ids)} tokens where the batch has reserved {len(step.positions)}; "
                "reserve exactly the step's tokens"
            )
        if not caches or not np.diff(step.query_starts).all():
            raise InvalidArgumentError("a row has no token to run; reserve some, or leave it out")
        # Copies, since the batch rewrites its tables in place.
        positions, starts = np.array(step.positions), np.array(step.query_starts, np.int64)
        pages = {group: np.array(one.page_table, np.int64) for group, one in tables.items()}

        if any(pages[group].max() >= self._pools.pages(n) for group, n in self._layer_of.items()):
            self._pools = Pools(self._manager, self._states)  # The device has grown.
        access = PageAccess(self._pools, len(caches))
        stop_watching = self._manager.watch(
            lambda: access.revoke(n for n, one in enumerate(caches) if one.state not in _RUNNING)
        )
        work = self._thread.submit(self._run, access, ids, positions, starts, pages, all_logits)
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
        for row in access.revoked:
            logits[slice(starts[row], starts[row + 1]) if all_logits else row] = 0
        return logits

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

    def _run(
        self,
        access: PageAccess,
        ids: NDArray[np.int64],
        positions: NDArray[np.int64],
        starts: NDArray[np.int64],
        pages: dict[Group, NDArray[np.int64]],
        all_logits: bool,
    ) -> Tensor:
        """Rows with the same number of tokens share a pass, so all that decode take one."""
        device, counts = self._pools.device, np.diff(starts)
        pieces, places = [], []
        with torch.no_grad(), contextlib.suppress(StepAbandonedError):
            for count in np.unique(counts):
                (rows,) = np.nonzero(counts == count)
                each = starts[rows, None] + np.arange(count)
                one = ForwardPass(self._model, self._layers, access, rows, positions[each], pages)
                pieces.append(one.run(torch.from_numpy(ids[each]).to(device), all_logits))
                places.append(each.ravel() if all_logits else rows)
            order = torch.from_numpy(np.concatenate(places).argsort()).to(device)
            logits = torch.cat([piece.flatten(0, 1) for piece in pieces])[order].float()
            self._pools.wait_for_kernels()
            return logits
        return torch.zeros(len(ids) if all_logits else len(counts), self._vocabulary, device=device)


def _check_match(model: PreTrainedModel, manager: KVCacheManager) -> None:
    spec, remedy = model_spec(model), "give Config the result of model_spec(model)"
    if spec.layers != manager.config.model.layers:
        raise ConfigError(f"the manager's layers or dtype are not this model's; {remedy}")
    if spec.max_length and manager.max_sequence_length > spec.max_length:
        raise ConfigError(
            f"the manager takes {manager.max_sequence_length:,} tokens, but this model can be "
            f"served only up to {spec.max_length:,}; {remedy}"
        )
    if manager.config.draft_tokens and any(isinstance(one, Recurrent) for one in spec.layers):
        raise unsupported(model, "has recurrent layers, whose state would keep rejected drafts")
    devices = {str(weight.device) for weight in model.parameters()}
    if manager.device == "meta" or devices != {manager.device}:
        raise ConfigError(
            f"the model is on {', '.join(sorted(devices))} and the pages are on {manager.device}; "
            "put both on the cpu, or on one GPU"
        )
