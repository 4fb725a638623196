"""The families whose decoder attends to an encoder's output."""

from __future__ import annotations

from collections.abc import Mapping

from kvflow.model.hf.family import PLAIN, UNGROUPED, Changes, Family, each, renamed, requires
from kvflow.model.hf.fields import Fields


def _either_flag(fields: Fields) -> bool:
    return fields.flag("is_encoder_decoder") | fields.flag("add_cross_attention")


def _t5_sizes(fields: Fields) -> Changes:
    layers = fields.count_or_none("num_decoder_layers") or fields.count("num_layers")
    sizes = renamed(num_attention_heads="num_heads", head_dim="d_kv")(fields)
    return {**sizes, "num_hidden_layers": layers, "max_position_embeddings": None}


def _decoder(layers: str, heads: str, **others: str) -> Family:
    """The common fields of these configs, if they have any, are the encoder's."""
    return _SEQ2SEQ.but(
        derived=renamed(num_hidden_layers=layers, num_attention_heads=heads, **others),
        harmless=("attention_window", "speech_encoder_chunk_size"),
    )


_SEQ2SEQ = UNGROUPED.but(cross=_either_flag).given(is_encoder_decoder=True)
_NAMES = "decoder_layers", "decoder_attention_heads"
_UNBOUNDED_BART = _decoder(*_NAMES, hidden_size="d_model")
_BART = _UNBOUNDED_BART.but(encoder_limit="max_position_embeddings")
_SPEECH = _decoder(
    *_NAMES, hidden_size="d_model", max_position_embeddings="max_target_positions"
).but(encoder_limit="max_source_positions")
_T5 = _SEQ2SEQ.but(derived=_t5_sizes, any_head_dim=True, harmless=("num_sparse_decoder_layers",))
_BERT = UNGROUPED.but(
    derived=requires("is_decoder", True, "the model is an encoder, which keeps no cache"),
    cross=_either_flag,
)


ENCODER_DECODERS: Mapping[str, Family] = {
    **each(_BART, "bart bigbird_pegasus blenderbot blenderbot-small marian mbart mvp pegasus"),
    **each(_BART, "pegasus_x plbart"),
    **each(_UNBOUNDED_BART, "fsmt m2m_100 nllb-moe pp_formulanet_text"),
    **each(_SPEECH, "speech_to_text whisper"),
    **each(_T5, "longt5 mt5 pop2piano udop umt5"),
    **each(_decoder(*_NAMES), "seamless_m4t seamless_m4t_v2 speecht5"),
    **each(_BERT, "bert bert-generation big_bird camembert data2vec-text electra ernie"),
    **each(_BERT, "megatron-bert rembert roberta roberta-prelayernorm roc_bert roformer"),
    **each(_BERT, "xlm-roberta xlm-roberta-xl xmod"),
    "cohere_asr": PLAIN.but(cross=_either_flag).given(is_encoder_decoder=True),
    "led": _decoder(
        *_NAMES, hidden_size="d_model", max_position_embeddings="max_decoder_position_embeddings"
    ).but(encoder_limit="max_encoder_position_embeddings"),
    "moonshine": _decoder(
        "decoder_num_hidden_layers",
        "decoder_num_attention_heads",
        num_key_value_heads="decoder_num_key_value_heads",
    ).but(kv_heads=PLAIN.kv_heads, any_head_dim=True),
    "moonshine_streaming": _SEQ2SEQ.but(any_head_dim=True),
    "pix2struct_text_model": _T5.but(cross=lambda fields: True),
    "switch_transformers": _T5.given(num_decoder_layers=12),
    "prophetnet": _decoder("num_decoder_layers", "num_decoder_attention_heads"),
    "t5": _T5.but(dtype="float32"),
    "trocr": _UNBOUNDED_BART.given(is_encoder_decoder=False),
}

# Models made of any encoder and the decoder in this section.
COMPOSITES: Mapping[str, str] = {
    **each("decoder", "encoder-decoder speech-encoder-decoder"),
    **each("decoder", "t5gemma t5gemma2 vision-encoder-decoder"),
    **each("decoder_config", "canary cohere_asr_v2"),
    **each("text_config", "florence2 pix2struct pp_formulanet"),
}
