"""The two hooks through which a model reaches its pages: its attention function and its cache."""

from __future__ import annotations

import contextvars
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from kvflow.integrations.transformers.attention import PagedAttention, Scores, attend
from kvflow.integrations.transformers.encoder import CrossPages
from kvflow.integrations.transformers.pages import PageAccess
from kvflow.integrations.transformers.passes import Pass, Step
from kvflow.integrations.transformers.support import unsupported
from kvflow.model import Attention, LatentAttention, Layer
from kvflow.model.kinds import Encoded, State

ATTENTION_NAME = "kvflow"

_CONVOLUTION, _RECURRENT = 0, 1
_UNDESCRIBED = "has attention layers that its config does not describe"
_WITHOUT_EFFECT = {
    "dropout",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "use_cache",
}
_current: contextvars.ContextVar[ForwardPass] = contextvars.ContextVar("kvflow_forward_pass")


class ForwardPass(Cache):
    """One call of the model, on rows that each add the same number of tokens. It keeps no KV.

    Requests are never packed into one row, which recurrent layers would read as one sequence.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        layers: tuple[Layer, ...],
        access: PageAccess,
        step: Step,
        part: Pass,
    ) -> None:
        super().__init__(layers=[])
        self._model, self._access = model, access
        rows, positions = part.rows, step.positions[part.tokens]
        self._ids, self._rows, self._positions = map(
            self._tensor, (step.ids[part.tokens], rows, positions)
        )
        self._start = int(positions[0, 0])
        self.asked_for_position = False
        """Whether the model took one position for all the rows."""
        groups = {
            kind: PagedAttention(access, rows, positions, table[rows], kind)
            for kind, table in step.tables.items()
            if kind.grows
        }
        owners = [layers[layer._owner(number)] for number, layer in enumerate(layers)]
        self._layers = layers
        self._attention = {
            number: groups[owner._kind()]
            for number, owner in enumerate(owners)
            if isinstance(owner, Attention | LatentAttention)
        }
        self._given_history: set[int] = set()
        self._unwritten = {
            (number, index)
            for number, parts in access.pools.states.items()
            for index in range(len(parts))
        }
        if (states := step.tables.get(State())) is not None:
            self._state_from = self._tensor(states[rows, part.state_from, None])
            self._state_to = self._tensor(states[rows, part.state_to, None])
            self._fresh = self._positions[:, 0] == 0
        self._cross, self._encoded = None, step.encoded[rows[0]]
        if (cross := step.tables.get(Encoded())) is not None:
            self._cross = CrossPages(access, self._rows, cross[rows], self._encoded)

    def _tensor(self, array: Any) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._access.pools.device)

    def run(self, encoder_output: Tensor | None, all_logits: bool) -> Tensor:
        """[rows, tokens or 1, vocabulary]. Without `encoder_output`, the pages have its KV."""
        inputs: dict[str, Any]
        if self._cross is None:
            inputs = {"input_ids": self._ids, "position_ids": self._positions, "cache": self}
            inputs["logits_to_keep"] = 0 if all_logits else 1
        else:
            inputs = self._decoder_inputs(self._cross, encoder_output)
        undo = _current.set(self)
        try:
            logits: Tensor = self._model(**inputs, use_cache=True, return_dict=True).logits
        finally:
            _current.reset(undo)
        missed = [*self._attention, *(layer for layer, _ in self._unwritten)]
        if self._cross is not None:
            due = set() if encoder_output is None else set(self._access.pools.cross)
            missed += due ^ self._cross.written
        if missed:
            raise unsupported(self._model, f"keeps layer {min(missed)}'s cache in its own way")
        return logits if all_logits else logits[:, -1:]

    def _decoder_inputs(self, cross: CrossPages, encoder_output: Tensor | None) -> dict[str, Any]:
        both = EncoderDecoderCache(self, cross)
        both.is_updated = dict.fromkeys(self._access.pools.cross, encoder_output is None)
        if encoder_output is None:  # The model looks only at its shape.
            nothing = torch.zeros((), dtype=self._model.dtype, device=self._ids.device)
            width = self._model.config.hidden_size
            encoder_output = nothing.expand(len(self._ids), self._encoded, width)
        outputs = BaseModelOutput(encoder_output)
        return {"decoder_input_ids": self._ids, "encoder_outputs": outputs, "cache": both}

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
        """Takes [rows, heads, tokens, dim] and gives [rows, tokens, heads, dim]."""
        # A bias has an entry for each key, so it is right only where the model has seen them all.
        bias = None if self._cross is None else options.pop("position_bias", None)
        window = options.pop("sliding_window", None)
        options["attention_mask"] = attention_mask
        for name, option in options.items():
            if option is not None and name not in _WITHOUT_EFFECT:
                raise unsupported(self._model, f"gives its attention {name}")
        scores = Scores(scaling, softcap, s_aux, bias)
        if self._cross is not None and key is self._cross.handed_out:
            output = attend(query, key, value, None, scores)
        elif getattr(module, "is_causal", True) if is_causal is None else is_causal:
            layer = getattr(module, "layer_idx", -1)
            output = self._attend_to_self(layer, query, key, value, scores)
            self._check_window(layer, window)
        else:
            raise unsupported(self._model, "uses bidirectional attention")
        return output.transpose(1, 2).contiguous()

    def _check_window(self, layer: int, window: int | None) -> None:
        """Some models give every layer their window, whatever `layer_types` says."""
        owner = self._layers[self._layers[layer]._owner(layer)]
        if window and getattr(owner, "window", None) is None:
            config = self._model.config.get_text_config(decoder=True)
            if window < config.max_position_embeddings:
                raise unsupported(
                    self._model, f"gives layer {layer} a window that its config does not"
                )

    def _attend_to_self(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scores: Scores
    ) -> Tensor:
        if (attention := self._attention.pop(layer, None)) is None:
            raise unsupported(self._model, _UNDESCRIBED)
        if layer in self._given_history:
            return attention.attend_to_history(query, key, value, scores)
        owner = self._layers[layer]._owner(layer)
        if owner == layer:
            self._write(attention, layer, key, value)
        # Layers that share KV may run on only the last tokens, whose logits are wanted.
        skipped = self._ids.shape[1] - query.shape[2]
        padded = torch.nn.functional.pad(query, (0, 0, skipped, 0)) if skipped else query
        return attention.attend_to_pages(owner, padded, scores)[:, :, skipped:]

    def _write(self, attention: PagedAttention, layer: int, key: Tensor, value: Tensor) -> None:
        pool, widths = self._access.pools.kv[layer], (key.shape[-1], value.shape[-1])
        width = widths[0] if pool.ndim == 5 and widths[0] == widths[1] else sum(widths)
        if not pool.shape[-2:] == (key.shape[1], width) == (value.shape[1], width):
            raise unsupported(self._model, _UNDESCRIBED)
        attention.write(layer, key, value)

    # What the model asks of its cache.

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Latent attention expands what this returns, and T5 takes its length from it."""
        if (attention := self._attention.get(layer_idx)) is None:
            raise unsupported(self._model, _UNDESCRIBED)
        if self._cross is None and not isinstance(self._layers[layer_idx], LatentAttention):
            return key_states, value_states
        self._write(attention, layer_idx, key_states, value_states)
        self._given_history.add(layer_idx)
        return attention.history(layer_idx, key_states.shape[-1])

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.asked_for_position = True
        return self._start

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
        state = self._access.read(pool, self._rows, self._state_from)[:, 0]
        # A new request's page holds whatever was there before.
        return state.masked_fill_(self._fresh.view(-1, *[1] * (state.ndim - 1)), 0)

    def _write_state(self, layer: int, part: int, state: Tensor) -> None:
        pool = self._access.pools.states[layer][part]
        self._access.write(state[:, None].to(pool.dtype), pool, self._rows, self._state_to)
        self._unwritten.discard((layer, part))


def _attention_function(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return _current.get().attend(*args, **kwargs), None


AttentionInterface.register(ATTENTION_NAME, _attention_function)
