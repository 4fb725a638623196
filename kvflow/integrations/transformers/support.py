"""Which models can be served, and what they keep."""

from __future__ import annotations

from typing import Any

import attrs
from transformers import PreTrainedModel

from kvflow.errors import ConfigError
from kvflow.model import LatentAttention, ModelSpec
from kvflow.model.hf.families import SIZED

# Given more than one token, transformers' scan in these ignores the state that it is handed.
_SCANS_FROM_ZERO = ("falcon_mamba", "jamba", "mamba")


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
    config = model.config.get_text_config()
    if any(isinstance(layer, LatentAttention) for layer in spec.layers):
        raise unsupported(model, "uses latent attention")
    if config.model_type not in SIZED:
        raise unsupported(model, "is of a family that has not been tried")
    if config.model_type in _SCANS_FROM_ZERO:
        raise unsupported(model, "has Mamba 1 layers that cannot continue a prompt")
    if getattr(config, "alibi", False):
        raise unsupported(model, "uses ALiBi")
    if not getattr(config, "is_causal", True):
        raise unsupported(model, "uses bidirectional attention")
    limits = [limit for limit in (spec.max_length, *_rope_limits(config)) if limit]
    return attrs.evolve(spec, max_length=min(limits, default=None))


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
