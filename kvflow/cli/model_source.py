"""A model as the command line gives it: a config, its name on the hub, or layers by hand."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from kvflow import model
from kvflow.errors import ConfigError
from kvflow.model.hf.fields import Fields, load
from kvflow.model.hf.layout import kv_dtype_name
from kvflow.model.hf.shapes import Dtypes
from kvflow.textfile import quoted

EXAMPLE = "32 * Attention(8, 128, window=1024)"
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<!\.json)(?<!\.gz)", re.ASCII)
_CLASSES = ("Attention", "LatentAttention", "CrossAttention", "Recurrent", "SharedKV", "NoCache")
_MAX_CHARACTERS = 10_000


def read_config(source: str) -> Fields:
    """A file or a folder, or else the model of that name on the Hugging Face hub."""
    if not _HUB_NAME.fullmatch(source) or Path(source).exists():
        return load(source)
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ConfigError(
            f"there is no file {source}; to look for it on the Hugging Face hub, "
            "install kvflow[hub]"
        ) from None
    try:
        path = hf_hub_download(source, "config.json")
        with contextlib.suppress(errors.EntryNotFoundError):
            hf_hub_download(source, "hf_quant_config.json")  # It lands beside the other.
    except Exception as error:  # Its HTTP client's errors have no base in common with its own.
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"cannot read {source}: it is no file, and the Hugging Face hub did not give its "
            f"config.json ({type(error).__name__}: {cause:.200}); check the name, and set "
            "HF_TOKEN for a gated model"
        ) from None
    return load(path)


def read_layers(texts: Iterable[str], dtype: str | None) -> model.ModelSpec:
    """Each text is a layer as Python writes it, perhaps with a count. It is parsed, never run."""
    kv = kv_dtype_name("bfloat16" if dtype is None or dtype.lower() == "auto" else dtype)
    defaults = Dtypes(kv, lambda: kv).vectors
    layers: list[Any] = []
    for text in texts:
        try:
            node, count = ast.parse(text[:_MAX_CHARACTERS].strip(), mode="eval").body, 1
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
                left, right = node.left, node.right
                node, times = (left, right) if isinstance(left, ast.Call) else (right, left)
                count = model.whole_number("a count", ast.literal_eval(times), 1, model.MAX_LAYERS)
            layers += [_value(node, defaults)] * count
        except ConfigError as error:
            raise ConfigError(f"--layers {quoted(text)}: {error}") from None
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise ConfigError(
                f'--layers {quoted(text)} is not understood; write it as "{EXAMPLE}", with the '
                f"arguments of {', '.join(_CLASSES)}"
            ) from None
    return model.ModelSpec("by hand", layers)


def _value(node: ast.expr, defaults: dict[str, Any]) -> Any:
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {ast.literal_eval(key or ""): _value(value, defaults) for key, value in pairs}
    if not isinstance(node, ast.Call):
        return ast.literal_eval(node)
    if (name := getattr(node.func, "id", None)) not in (*_CLASSES, "Buffer"):
        raise ValueError
    kind = getattr(model, name)
    options = {str(keyword.arg): _value(keyword.value, defaults) for keyword in node.keywords}
    if "dtype" in options:
        options["dtype"] = kv_dtype_name(options["dtype"])
    elif "dtype" in attrs.fields_dict(kind):
        options = defaults | options
    if unknown := set(options) - {field.alias for field in attrs.fields(kind)}:
        raise ConfigError(f"{name} takes no {quoted(min(unknown))}; see docs/models.md")
    return kind(*(_value(argument, defaults) for argument in node.args), **options)
