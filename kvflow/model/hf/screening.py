"""Refuses a config for a field that the reader did not use, and that may change the cache."""

from __future__ import annotations

import re

from kvflow.model.hf.family import Family
from kvflow.model.hf.fields import Fields
from kvflow.model.hf.patterns import INDEXED
from kvflow.textfile import quoted

BY_HAND = "describe its layers with ModelSpec(name, layers)"


def _words(text: str) -> re.Pattern[str]:
    """Finds any of these as whole words of a name."""
    return re.compile(rf"(?<![a-z])({'|'.join(text.split())})(?![a-z])")


_OTHER_PARTS = _words(
    "audio image video vision visual mm mtp nextn encoder(?!_decoder) projector "
    "dir path cross_entropy (bos|eos|pad|unk|mask)_index"
)
_OF_THE_WHOLE = _words("cross bidirectional prefix_lm is_encoder_decoder kv")
_OF_THE_CACHE = _words(
    "kv caches? cross cla yoco mla sliding swa windows? bidirectional prefix_lm is_encoder_decoder "
    "per_layer_config v_head_dim block_configs key_value_heads_per_layer gqa mqa"
)
_NOT_OF_THE_CACHE = _words(
    "experts? moe mlp ffn feed_forward intermediate dense router token_ids? token_index dropout "
    "layerdrop pdrop bias norms? layernorm eps epsilon rope rotary embeddings? loss init "
    "softcapping scale scaling scalar multiplier beam lm_head output clip gate"
)
_SUSPECT = _words(
    "shar(e|ed|ing) chunk(ed)? latent compress\\w* sparse index(er)? loops? recurrent"
)
# In a family that is in no table, nobody has looked at what these mean.
_SUSPECT_IF_NEW = _words(
    "attn attention heads? layers? blocks? states? conv\\w* mamba ssm linear keys? values? query "
    "qk rank local global hybrid channels memory mem steps cycles codebooks? landmarks? sinks? "
    "mixers? multiquery lightning rnn lstm lru rwkv kda gdn delta recursi\\w+"
)
_A_SIZE_IF_NEW = _words("head_(dim|size) (attn|attention)_layers?")
_UNDERSTOOD = {
    *("kv_cache_scheme", "kv_cache_quant_algo"),
    *("use_cache", "cache_implementation", "kv_cache_dtype", "mamba_ssm_cache_dtype"),
    *("use_kv_cache", "cache_config", "max_cache_len", "prefill_chunk_size", "context_window"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "cross_attention_hidden_size"),
    *("sliding_window_pattern", "_sliding_window_pattern", "dual_chunk_attention_config"),
    *("chunk_size", "mamba_chunk_size", "decoder_sparse_step", "compression_config"),
    *("ignore_index", "attn_implementation", "_attn_implementation", "use_flash_attn"),
    *("_attn_implementation_autoset", "_flash_attn_2_enabled", "top_k"),
}
# How many tokens a sparse layer chooses, and with how many queries.
_OF_AN_INDEX = ("index_topk", "index_n_heads", "indexer_n_heads", "indexer_budget")
_NOT_OF_THE_MODEL = ("quantization_config", "compression_config", "id2label", "label2id")


def screen(fields: Fields, family: Family, *, new: bool) -> None:
    """For the text model's fields. `new` says that its family is in no table."""
    harmless = (*family.harmless, *(_OF_AN_INDEX if INDEXED in family.types else ()))
    for key in _unread(fields):
        if key in harmless:
            continue
        suspect = _SUSPECT.search(key) or (new and _SUSPECT_IF_NEW.search(key))
        sure = _OF_THE_CACHE.search(key) or (new and _A_SIZE_IF_NEW.search(key))
        if sure or (suspect and not _NOT_OF_THE_CACHE.search(key)):
            raise _refusal(fields, key)
        if new and isinstance(fields.values[key], dict) and key not in _NOT_OF_THE_MODEL:
            _screen_section(fields.section(key))
    for key in ("is_causal", "causal"):
        if fields.get(key) is False:
            cause = f"{key} is false: with bidirectional attention, no prefix can be reused"
            raise fields.error(key, cause)


def _screen_section(fields: Fields) -> None:
    """Nothing in it has been read, so not even the common fields are understood."""
    for key, value in fields.values.items():
        if value and (_OF_THE_CACHE.search(key) or _A_SIZE_IF_NEW.search(key)):
            raise _refusal(fields, key)
        if isinstance(value, dict):
            _screen_section(fields.section(key))


def screen_wrapper(fields: Fields) -> None:
    """For the fields around a text model."""
    for key in _unread(fields):
        if _OF_THE_WHOLE.search(key):
            raise _refusal(fields, key)


def _unread(fields: Fields) -> list[str]:
    return [
        key
        for key, value in fields.values.items()
        if value and key not in fields.consulted and key not in _UNDERSTOOD
        if not _OTHER_PARTS.search(key)
    ]


def _refusal(fields: Fields, key: str) -> Exception:
    cause = f"{quoted(key)} may change what the model caches, and is not understood in this family"
    return fields.error(key, f"{cause}; remove it if it does not, or {BY_HAND}")
