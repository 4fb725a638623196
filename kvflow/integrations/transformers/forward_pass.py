"""The two hooks through which a model reaches its pages: its attention function and its cache."""

from __future__ import annotations

import contextvars
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel
from transformers.cache_utils import Cache

from kvflow.integrations.transformers.attention import PagedAttention
from kvflow.integrations.transformers.pages import PageAccess
from kvflow.integrations.transformers.support import unsupported
from kvflow.model import Attention, Layer, Recurrent

ATTENTION_NAME = "kvflow"
STATE = "state"
Group = int | str | None
"""Layers that share a page table: their window, None for full attention, or STATE."""

_CONVOLUTION, _RECURRENT = 0, 1
_WITHOUT_EFFECT = {
    "dropout",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "sliding_window",  # The spec has it.
    "use_cache",
}
_current: contextvars.ContextVar[ForwardPass] = contextvars.ContextVar("kvflow_forward_pass")


def group_of(layer: Attention | Recurrent) -> Group:
    return layer.window if isinstance(layer, Attention) else STATE


class ForwardPass(Cache):
    """One call of the model, on rows that each add the same number of tokens. It keeps no KV.

    Requests are never packed into one row, which recurrent layers would read as one sequence.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        layers: tuple[Layer, ...],
        access: PageAccess,
        rows: NDArray[np.int64],
        positions: NDArray[np.int64],
        page_tables: dict[Group, NDArray[np.int64]],
    ) -> None:
        super().__init__(layers=[])
        device = access.pools.device
        self._model, self._access = model, access
        self._rows = torch.from_numpy(rows).to(device)
        self._positions = torch.from_numpy(positions).to(device)
        groups = {
            group: PagedAttention(access, rows, positions, table[rows], group)
            for group, table in page_tables.items()
            if not isinstance(group, str)
        }
        self._attention = {
            number: groups[layer.window]
            for number, layer in enumerate(layers)
            if isinstance(layer, Attention)
        }
        self._unwritten = {(n, part) for n in access.pools.states for part in range(2)}
        if STATE in page_tables:
            self._state_pages = torch.from_numpy(page_tables[STATE][rows, :1]).to(device)
            self._fresh = self._positions[:, 0] == 0

    def run(self, tokens: Tensor, all_logits: bool) -> Tensor:
        """[rows, tokens or 1, vocabulary]."""
        undo = _current.set(self)
        try:
            logits: Tensor = self._model(
                input_ids=tokens,
                position_ids=self._positions,
                cache=self,
                use_cache=True,
                logits_to_keep=0 if all_logits else 1,
                return_dict=True,
            ).logits
        finally:
            _current.reset(undo)
        if missed := [*self._attention, *(layer for layer, _ in self._unwritten)]:
            raise unsupported(self._model, f"keeps layer {min(missed)}'s cache in its own way")
        return logits

    def attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        is_causal: bool | None = None,
        **options: Any,
    ) -> Tensor:
        options["attention_mask"] = attention_mask
        for name, option in options.items():
            if option is not None and name not in _WITHOUT_EFFECT:
                raise unsupported(self._model, f"gives its attention {name}")
        if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            raise unsupported(self._model, "uses bidirectional attention")
        layer = getattr(module, "layer_idx", -1)
        attention = self._attention.pop(layer, None)
        if attention is None or not (
            key.shape[1::2] == value.shape[1::2] == self._access.pools.kv[layer].shape[3:]
        ):
            raise unsupported(self._model, "has attention layers that its config does not describe")
        return attention(layer, query, key, value, scaling, softcap, s_aux)

    # What the model asks of its cache.

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """None keeps the layer off its in-place path, which would update only a gathered copy."""

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Tensor:
        before = self._read_state(layer_idx, _CONVOLUTION)
        joined = torch.cat([before.to(conv_states.dtype), conv_states], dim=-1)
        self._write_state(layer_idx, _CONVOLUTION, joined[..., -before.shape[-1] :])
        return joined

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self._read_state(layer_idx, _RECURRENT)

    def update_recurrent_state(
        self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Tensor:
        self._write_state(layer_idx, _RECURRENT, recurrent_states)
        return recurrent_states

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def _read_state(self, layer: int, part: int) -> Tensor:
        pool = self._access.pools.states[layer][part]
        state = self._access.read(pool, self._rows, self._state_pages)[:, 0]
        # A new request's page holds whatever was there before.
        return state.masked_fill_(self._fresh.view(-1, *[1] * (state.ndim - 1)), 0)

    def _write_state(self, layer: int, part: int, state: Tensor) -> None:
        pool = self._access.pools.states[layer][part]
        self._access.write(state[:, None].to(pool.dtype), pool, self._rows, self._state_pages)
        self._unwritten.discard((layer, part))


def _attention_function(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return _current.get().attend(*args, **kwargs), None


AttentionInterface.register(ATTENTION_NAME, _attention_function)
