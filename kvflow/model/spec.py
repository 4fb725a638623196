"""A model: its name and its layers."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from kvflow.errors import ConfigError
from kvflow.model.counts import MAX_LAYERS, count_field, flag_field, whole_number
from kvflow.model.hf.fields import Source
from kvflow.model.hf.layout import read_layout
from kvflow.model.layers import Layer, NoCache


def _layers(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    listed = tuple(layers) if isinstance(layers, Iterable) else ()
    if not 0 < len(listed) <= MAX_LAYERS or not all(isinstance(one, Layer) for one in listed):
        raise ConfigError(
            f"layers must be a list of 1 to {MAX_LAYERS} values such as Attention, "
            "LatentAttention, Recurrent or NoCache, one for each layer of the model"
        )
    for number, layer in enumerate(listed):
        owner = layer._owner(number)
        if owner > number or (owner < number and not any(listed[owner]._kept())):
            raise ConfigError(
                f"layer {number} shares layer {owner}'s KV; name an earlier layer that has its own"
            )
    if not any(any(layer._kept()) for layer in listed):
        raise ConfigError("no layer keeps a cache; give at least one that is not NoCache")
    return listed


def _text(_: object, field: attrs.Attribute[str], value: str) -> None:
    if not isinstance(value, str):
        raise ConfigError(f"the model's {field.name} must be a str, not {value!r}")


@attrs.frozen
class ModelSpec:
    """A model's layers. Its name, revision, shard and layers are part of every key.

    With `draft_states`, each recurrent state has a further page for each draft token.
    """

    name: str = attrs.field(validator=_text)
    layers: tuple[Layer, ...] = attrs.field(converter=_layers)
    revision: str = attrs.field(default="", kw_only=True, validator=_text)
    max_length: int | None = count_field(1, default=None, kw_only=True)
    shard_id: str = attrs.field(default="", kw_only=True, validator=_text)
    max_encoder_length: int | None = count_field(1, default=None, kw_only=True)
    draft_states: bool = flag_field(default=False, kw_only=True)

    @property
    def bytes_per_token(self) -> int:
        """The bytes of one token in every attention layer."""
        return sum(one.bytes_per_token for one in self.layers)

    @classmethod
    def from_hf_config(
        cls, source: Source, *, dtype: object = None, name: str | None = None, revision: str = ""
    ) -> ModelSpec:
        """Read a Hugging Face config: a file, its folder, a dict or an object with `to_dict()`.

        `dtype` is the KV's: by default the model's own, and with "auto" the one that a quantized
        checkpoint states. Below 16 bits it leaves recurrent state as it is. The default name holds
        a digest of the config, which fine-tunes of one model may share: give `name` or `revision`
        if they also share a disk or remote tier.
        """
        layout = read_layout(source)
        dtypes = layout.dtypes(dtype)
        try:
            built = {shape: shape.build(dtypes) for shape in set(layout.layers)}
            layers = _layers(built[shape] for shape in layout.layers)
        except ConfigError as error:
            cause = str(error).removeprefix(f"{layout.top.origin}: ")
            raise ConfigError(f"{layout.top.origin}: {cause}") from None
        return cls(
            layout.name if name is None else name,
            layers,
            revision=revision,
            max_length=layout.max_length,
            max_encoder_length=layout.max_encoder_length,
        )

    def shard(
        self,
        *,
        tensor_parallel: int = 1,
        tensor_rank: int = 0,
        pipeline_parallel: int = 1,
        pipeline_rank: int = 0,
    ) -> ModelSpec:
        """The part of the model that one rank holds.

        KV heads and recurrent state are split; latent vectors, and heads that are fewer than the
        ranks, are replicated. Other stages' layers become `NoCache`. As in vLLM, layers left over
        from an even split go to the stages just before the last.
        """
        ranks = whole_number("tensor_parallel", tensor_parallel, 1, 2**16)
        rank = whole_number("tensor_rank", tensor_rank, 0, ranks - 1)
        stages = whole_number("pipeline_parallel", pipeline_parallel, 1, len(self.layers))
        stage = whole_number("pipeline_rank", pipeline_rank, 0, stages - 1)
        if ranks == stages == 1:
            return self
        if self.shard_id:
            raise ConfigError(f"this is already shard {self.shard_id!r}; shard the whole model")
        each, spare = divmod(len(self.layers), stages)
        sizes = [each] * (stages - 1 - spare) + [each + 1] * spare + [each]
        held = range(sum(sizes[:stage]), sum(sizes[: stage + 1]))
        layers = [
            layer._split(ranks) if number in held else NoCache()
            for number, layer in enumerate(self.layers)
        ]
        for number in held:
            if (owner := layers[number]._owner(number)) not in held:
                raise ConfigError(
                    f"layer {number} shares the KV of layer {owner}, which is in an earlier "
                    "pipeline stage; use fewer stages"
                )
        if all(isinstance(layer, NoCache) for layer in layers):
            raise ConfigError(f"pipeline stage {stage} keeps no cache, so it needs no manager")
        return attrs.evolve(self, layers=layers, shard_id=f"tp{rank}of{ranks}-pp{stage}of{stages}")
