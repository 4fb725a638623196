"""An encoder's input, and the cross-attention pages that the decoder reads in its place."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from kvflow.errors import InvalidArgumentError
from kvflow.integrations.transformers.pages import PageAccess, joined, parted
from kvflow.layout.scope import EncoderInput


@attrs.frozen
class Source(EncoderInput):
    """It carries the input itself, in case the encoder has to run."""

    tensor: Tensor = attrs.field(eq=False, repr=False, kw_only=True)


def source_of(model: PreTrainedModel, given: Any) -> Source:
    """A copy, so that nothing can change what its digest names."""
    config, text = model.config, model.main_input_name == "input_ids"
    try:
        tensor = torch.as_tensor(given).detach().to("cpu", copy=True)
    except (TypeError, ValueError, RuntimeError):
        tensor = torch.zeros(())
    tensor = tensor[0] if tensor.ndim == 3 - text and len(tensor) == 1 else tensor
    if text:
        vocabulary = model.get_encoder().get_input_embeddings().num_embeddings
        whole = not (tensor.is_floating_point() or tensor.is_complex())
        if not (whole and tensor.ndim == 1 and len(tensor) and tensor.min() >= 0):
            raise InvalidArgumentError("the encoder takes one request's token ids, with no padding")
        if tensor.max() >= vocabulary:
            raise InvalidArgumentError(
                f"a token is past the encoder's vocabulary of {vocabulary:,}; use its own tokenizer"
            )
        padding = config.pad_token_id
        if padding not in (None, config.eos_token_id) and (tensor == padding).any():
            raise InvalidArgumentError(  # `generate` would mask it, and the pages have no mask.
                "the encoder's input has the padding token; tokenize one text, with no padding"
            )
        tensor, length = tensor.long(), len(tensor)
    else:
        length = config.max_source_positions
        if tensor.shape != (shape := (config.num_mel_bins, 2 * length)):
            raise InvalidArgumentError(
                f"the encoder takes one clip's input_features, of shape {shape}; "
                "make them with the model's own processor"
            )
        tensor = tensor.to(model.dtype)
    digest = hashlib.sha256(tensor.contiguous().view(torch.uint8).numpy().data).digest()
    return Source(digest, length, tensor=tensor)


class CrossPages(Cache):
    """The cross-attention cache of one pass, whose rows' encoder outputs are equally long."""

    def __init__(self, access: PageAccess, rows: Tensor, table: NDArray[np.int64], length: int):
        layers: list[Any] = [_Layer(self._read, number) for number in access.pools.cross]
        super().__init__(layers=layers)
        self._access, self._rows = access, rows
        blocks, offsets = np.divmod(np.arange(length), access.pools.tokens_per_block)
        self._slots = [torch.from_numpy(one).to(rows.device) for one in (table[:, blocks], offsets)]
        self.written: set[int] = set()
        self.handed_out: Tensor | None = None
        """The latest keys, by which the attention function knows a call for cross-attention."""

    def _read(self, layer: int) -> tuple[Tensor, Tensor]:
        held = self._access.read(self._access.pools.cross[layer], self._rows, *self._slots)
        self.handed_out, values = parted(held, 0)
        return self.handed_out, values

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        pool = self._access.pools.cross[layer_idx]
        self._access.write(joined(key_states, value_states, pool), pool, self._rows, *self._slots)
        self.written.add(layer_idx)
        self.handed_out = key_states
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0


class _Layer:
    """Models read `keys` and then `values`. Only one layer's are out of their pages at a time."""

    def __init__(self, read: Callable[[int], tuple[Tensor, Tensor]], number: int) -> None:
        self._read, self._number = read, number
        self._values: list[Tensor] = []

    @property
    def keys(self) -> Tensor:
        keys, values = self._read(self._number)
        self._values = [values]
        return keys

    @property
    def values(self) -> Tensor:
        return self._values.pop() if self._values else self._read(self._number)[1]
