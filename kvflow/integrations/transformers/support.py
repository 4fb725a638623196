"""Which models can be served, and what they keep."""

from __future__ import annotations

from typing import Any

import attrs
from transformers import PreTrainedModel

from kvflow.errors import ConfigError
from kvflow.model import Buffer, CrossAttention, ModelSpec

# Given more than one token, transformers' scan in these ignores the state that it is handed.
_SCANS_FROM_ZERO = ("falcon_mamba", "jamba", "mamba", "zamba")


def unsupported(model: object, feature: str) -> ConfigError:
    return ConfigError(
        f"{type(model).__name__} {feature}, which the transformers integration does not support; "
        "run it with `generate`, or with an engine of your own"
    )


def model_spec(
    model: PreTrainedModel, *, name: str | None = None, revision: str | None = None
) -> ModelSpec:
    """What this loaded model keeps, in its own dtype. Raises ConfigError if it cannot be served.

    The name and revision come from where it was loaded. Give your own if its weights have changed
    since, and it shares a disk or remote tier with the original.
    """
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise ConfigError(
            f"a {type(model).__name__} is not a language model; load one with AutoModelForCausalLM"
        )
    if revision is None:
        revision = getattr(model.config, "_commit_hash", None) or ""
    spec = ModelSpec.from_hf_config(model.config, dtype=model.dtype, name=name, revision=revision)
    config = model.config.get_text_config(decoder=True)
    kept = [one for layer in spec.layers for one in layer._kept()]
    if any(isinstance(one.content, Buffer) for one in kept):
        raise unsupported(model, "uses sparse or compressed attention")
    if any(isinstance(one.content, CrossAttention) for one in kept):
        _check_encoder(model)
    if config.model_type in _SCANS_FROM_ZERO:
        raise unsupported(model, "has Mamba 1 layers that cannot continue a prompt")
    if getattr(config, "alibi", False):
        raise unsupported(model, "uses ALiBi")
    limits = [limit for limit in (spec.max_length, *_rope_limits(config)) if limit]
    recurrent = any(one.kind.recurrent for one in kept)
    return attrs.evolve(spec, max_length=min(limits, default=None), draft_states=recurrent)


def _check_encoder(model: PreTrainedModel) -> None:
    """The length of the encoder's output must be known before it runs."""
    config = model.config
    if not config.is_encoder_decoder:
        raise unsupported(model, "has cross attention, and no encoder of its own")
    if config.model_type != "whisper" and (
        model.main_input_name != "input_ids" or config.sub_configs
    ):
        raise unsupported(model, "has an encoder of neither plain text nor Whisper's features")


def _rope_limits(config: Any) -> list[int]:
    """The lengths past which a key depends on how long its sequence is, so cannot be shared."""
    given = getattr(config, "rope_parameters", None) or {}
    limits = []
    for rope in [one for one in given.values() if isinstance(one, dict)] or [given]:
        if rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
        elif "dynamic" in rope.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
    return limits
