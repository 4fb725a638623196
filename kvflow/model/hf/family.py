"""Where a family of models departs from the common fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from kvflow.model.hf import buffers, patterns
from kvflow.model.hf.fields import Fields
from kvflow.model.hf.patterns import Pattern
from kvflow.model.hf.shapes import State

Changes = Mapping[str, Any]
_Entry = TypeVar("_Entry")


def _grouped_heads(fields: Fields) -> int | None:
    if "num_key_value_heads" not in fields.values:
        cause = "num_key_value_heads is not stated, and its default is not known; add it"
        raise fields.error("num_key_value_heads", cause)
    return fields.count_or_none("num_key_value_heads")


@attrs.frozen(kw_only=True)
class Family:
    """How to read one `model_type`."""

    defaults: Changes = attrs.field(factory=dict)
    aliases: Mapping[str, str] = attrs.field(factory=dict)
    """The family's own spellings of common fields."""
    derived: Callable[[Fields], Changes] = attrs.field(default=lambda fields: {})
    """Common fields that it works out from others, whatever the config says of them."""
    harmless: Sequence[str] = ()
    """Fields that look as if they might change the cache, and do not."""

    pattern: Pattern | None = attrs.field(default=patterns.all_full)
    """None: the config must list its layers."""
    types: Mapping[str, str] = attrs.field(factory=dict)
    """The types, other than full, sliding and recurrent, that it may list, and what each means."""
    windowed: bool = False
    by_layer: Callable[[Fields, int, str], Changes] | None = None
    """The fields that differ in a layer of this number and type."""
    owner: Callable[[Fields, Sequence[str], int], int] | None = None
    """The layer whose KV this one reads, given the types of all."""
    passes: Callable[[Fields, range], Sequence[int]] | None = None
    """The layer behind each slot of the cache, where a layer runs more than once."""

    latent: bool | None = False
    """None: if the config has a `kv_lora_rank`."""
    kv_heads: Callable[[Fields], int | None] = _grouped_heads
    """Returns None where every query head has its own keys and values."""
    any_head_dim: bool = True
    """Otherwise the heads always divide the hidden size between them."""
    narrow_values: bool = False
    """Whether `v_head_dim` gives the values' width."""
    state: Callable[[Fields], State] | None = None
    buffers: buffers.Buffers = buffers.none
    cross: Callable[[Fields], bool] = attrs.field(default=lambda fields: False)
    """Whether each layer also attends to an encoder's output."""
    encoder_limit: str | None = None

    dtype: str | None = None
    """That of a family whose published configs name none."""
    limit_is_scaled: bool = False
    """Whether max_position_embeddings already counts the rope scaling."""

    def given(self, **defaults: Any) -> Family:
        return attrs.evolve(self, defaults={**self.defaults, **defaults})

    def sliding(
        self, window: int | None, pattern: Pattern | None = patterns.window_if_set
    ) -> Family:
        return attrs.evolve(self.given(sliding_window=window), pattern=pattern, windowed=True)

    def listing(self, *types: str, **spelled: str) -> Family:
        return attrs.evolve(self, types={**self.types, **{one: one for one in types}, **spelled})

    def but(self, **changes: Any) -> Family:
        return attrs.evolve(self, **changes)


def each(entry: _Entry, names: str) -> dict[str, _Entry]:
    """Rows of a table by `model_type` that are all alike."""
    return dict.fromkeys(names.split(), entry)


def renamed(**sources: str) -> Callable[[Fields], Changes]:
    """Common fields that a family keeps under other names, where the common ones would mislead."""
    return lambda fields: {usual: fields.count(source) for usual, source in sources.items()}


def requires(key: str, wanted: object, otherwise: str) -> Callable[[Fields], Changes]:
    def check(fields: Fields) -> Changes:
        if (fields.get(key) or None) != wanted:
            raise fields.error(key, f"with this {key}, {otherwise}")
        return {}

    return check


COMMON = Family(windowed=True, latent=None, narrow_values=True)
"""For a `model_type` that is in no table: every size must be stated."""
PLAIN = Family()
UNGROUPED = PLAIN.but(kv_heads=lambda fields: None, any_head_dim=False)
