"""What SGLang knows about this process, and does not pass to a back end."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import sglang
from sglang.srt import runtime_context as context
from sglang.srt.arg_groups.model_override_base import model_config_of

from kvflow.integrations.deployment import Rank, weight_files

# Each of these changes the KV that the same weights and tokens give.
_OF_MODEL = (
    "quantization_param_path",
    "kv_cache_dtype",
    "indexer_kv_cache_dtype",
    "qsa_indexer_dtype",
    "json_model_override_args",
    "training_free_loop",
    "modelopt_quant",
)
_OF_DRAFT = (
    "speculative_algorithm",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_model_quantization",
)
_SNAPSHOT = re.compile(r".*/snapshots/([0-9a-f]{40})")


def _is_in_engine() -> bool:
    """A program may also use SGLang's pools and a back end by themselves."""
    return bool(context.get_context().is_config_namespace_published("model"))


def rank_of(config: Any) -> Rank:
    """`config` gives every data-parallel replica the number 0, unless attention is parallel."""
    if _is_in_engine():
        config = context.get_parallel()
    index = config.pp_rank * config.tp_size + config.tp_rank
    return Rank(index, config.pp_size * config.tp_size, config.dp_rank or 0)


def model_of(config: Any) -> object:
    """`config.model_name` is only the served name, which other weights may have had."""
    facts = {
        "name": config.model_name,
        "sglang": sglang.__version__,
        "parallel": [config.pp_size, config.attn_cp_size],
    }
    if not _is_in_engine():
        return facts
    options, draft = context.get_model(), context.get_spec()
    model = model_config_of(context.get_server_args())
    architecture = json.dumps(
        {
            name: value
            for name, value in model.hf_config.to_dict().items()
            if name not in ("transformers_version", "_name_or_path")
        },
        default=str,
    )
    draft_path, downloads = draft.speculative_draft_model_path, options.download_dir
    return facts | {
        "weights": revision_of(options.model_path, options.revision, downloads),
        "random_weights": options.load_format == "dummy" and [context.get_device().random_seed],
        "architecture": architecture,
        # These kinds of RoPE are scaled by the longest sequence.
        "length": re.search('longrope|"dynamic"', architecture) and model.context_len,
        "numbers": [model.dtype, model.quantization],
        "options": [getattr(options, name, None) for name in _OF_MODEL],
        "media": context.get_mm().mm_process_config,
        "draft": [getattr(draft, name, None) for name in _OF_DRAFT],
        "draft_weights": draft_path
        and [
            draft_path,
            revision_of(draft_path, draft.speculative_draft_model_revision, downloads),
        ],
    }


def current_weights() -> str:
    """SGLang changes these when it replaces the weights of a running engine."""
    if not _is_in_engine():
        return ""
    return json.dumps([context.get_model().model_path, context.get_serving().weight_version])


def revision_of(name: str, given: str | None, downloads: str | None = None) -> object:
    """A hub model's commit, since a branch moves. Local files stand in for one."""
    path = Path(name)
    if not path.exists():
        from huggingface_hub import try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(name, "config.json", downloads, given)
            cached = cached or try_to_load_from_cache(name, "config.json", revision=given)
        except ValueError:  # It is an object store's URL.
            return given
        if not isinstance(cached, str):
            return given
        path = Path(cached).parent
    if snapshot := _SNAPSHOT.fullmatch(str(path.resolve())):
        return snapshot[1]
    return given or weight_files(path)
