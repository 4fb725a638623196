"""Loads a config from a file, a folder or an object, and gives checked access to its fields."""

from __future__ import annotations

import hashlib
import json
import numbers
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import attrs

from kvflow.errors import ConfigError
from kvflow.textfile import begins, open_text, quoted

MAX_CONFIG_CHARACTERS = 2**24
_MAX_DEPTH = 32
_MAX_EXTENT = 2**24

_THE_FILE_ITSELF = (
    "give the model's config.json itself, not weights (GGUF, safetensors), a zip archive or a "
    "Git LFS pointer (run `git lfs pull`)"
)
_WORDS = {"true": True, "false": False, "null": None}
_NUMBER = re.compile(r"[-+]?(\d{1,30}(\.\d{0,30})?(e[-+]?\d{1,3})?|inf|infinity)", re.ASCII)
_REMARK = re.compile(r"^[ \t]*(//|#|```).*", re.MULTILINE)
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
# Transformers writes these in some forms of one config and not in others. None shapes the KV.
_BOOKKEEPING = {
    "_attn_implementation_autoset",
    "_commit_hash",
    "_name_or_path",
    "chunk_size_feed_forward",
    "id2label",
    "is_encoder_decoder",
    "label2id",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "transformers_version",
    "use_cache",
}


class HasToDict(Protocol):
    def to_dict(self) -> Mapping[str, Any]: ...


@attrs.frozen
class Fields:
    """One section of a config. Its errors name the file and, where it has the key, the line."""

    values: Mapping[str, Any]
    origin: str
    text: str = ""
    start: int = 0
    spellings: Mapping[str, str] = attrs.field(factory=dict)
    consulted: set[str] = attrs.field(factory=set)
    """The keys that the reader has asked for, and so understands."""
    path: Path | None = None

    def _find(self, key: str) -> int | None:
        found = re.compile(rf'"\s*{re.escape(key)}\s*"\s*:', re.IGNORECASE).search(
            self.text, self.start
        )
        return found.start() if found else None

    def error(self, key: str, cause: str) -> ConfigError:
        spelling = self.spellings.get(key, key)
        cause = cause.replace(key, spelling)
        position = self._find(spelling)
        if position is None:
            return ConfigError(f"{self.origin}: {cause}")
        line = self.text.count("\n", 0, position) + 1
        return ConfigError(f"{self.origin}, line {line}: {cause}")

    def get(self, key: str) -> Any:
        self.consulted.update((key, self.spellings.get(key, key)))
        return self.values.get(key)

    def count(self, key: str, low: int = 1, high: int = _MAX_EXTENT) -> int:
        value = self.get(key)
        if type(value) is not int or not low <= value <= high:
            wanted = f"a whole number from {low} to {high:,}, in plain digits"
            raise self.error(key, f"{key} must be {wanted}, not {quoted(value)}")
        return value

    def count_or_none(self, key: str, high: int = _MAX_EXTENT) -> int | None:
        return None if self.get(key) is None else self.count(key, 1, high)

    def flag(self, key: str) -> bool:
        value = self.get(key)
        if value not in (None, False, True):
            raise self.error(key, f"{key} must be true or false, not {quoted(value)}")
        return bool(value)

    def word(self, key: str) -> str:
        """A name, or "" if the config has none."""
        value = self.get(key)
        if not isinstance(value, str | None):
            raise self.error(key, f"{key} must be text, not {quoted(value)}")
        return value or ""

    def items(self, key: str) -> list[Any]:
        value = self.get(key)
        if not isinstance(value, list | None):
            raise self.error(key, f"{key} must be a list, not {quoted(value)}")
        return value or []

    def section(self, key: str) -> Fields:
        value = self.get(key)
        if not isinstance(value, dict | None):
            raise self.error(key, f"{key} must be an object, not {quoted(value)}")
        start = self._find(key) or self.start
        return attrs.evolve(self, values=value or {}, start=start, spellings={}, consulted=set())

    def entry(self, key: str, layer: int) -> Any:
        """What a list with one entry for each layer says of this one."""
        if layer >= len(listed := self.items(key)):
            raise self.error(key, f"{key} has no entry for layer {layer}")
        return listed[layer]

    def overridden(self, changes: Mapping[str, Any]) -> Fields:
        layered: Any = (changes, self.values)
        return attrs.evolve(self, values=ChainMap(*layered)) if changes else self

    def completed(self, defaults: Mapping[str, Any], aliases: Mapping[str, str]) -> Fields:
        """These fields under their usual names, with defaults for those that are left out."""
        spellings = {
            usual: other
            for other, usual in aliases.items()
            if other in self.values and usual not in self.values
        }
        renamed = {usual: self.get(other) for usual, other in spellings.items()}
        values = {**defaults, **renamed, **self.values}
        return attrs.evolve(self, values=values, spellings=spellings)

    def digest(self, extra: str) -> str:
        """A fingerprint that ignores order, spelling and transformers' bookkeeping."""
        text = json.dumps([_essence(self.values), extra], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


Source = str | os.PathLike[str] | Mapping[str, Any] | HasToDict | Fields


def _essence(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        "dtype" if key == "torch_dtype" else key: _essence(inner)
        for key, inner in value.items()
        if inner is not None and key not in _BOOKKEEPING
    }


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for spelling, value in pairs:
        key = str(spelling).strip().lower()
        if values.setdefault(key, value) is not value and values[key] != value:
            raise ValueError(f"{quoted(key)} is given twice, with different values; keep one")
    return values


def _plain(value: Any, depth: int = 0) -> Any:
    """One spelling for each value: lower case, and numbers as numbers."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, Mapping):
        if set(value) == {"__float__"}:  # How transformers 5 saves an infinity.
            return _plain(value["__float__"], depth + 1)
        return {
            key: inner if key == "_name_or_path" else _plain(inner, depth + 1)
            for key, inner in _unique(value.items()).items()
        }
    if isinstance(value, list | tuple):
        return [_plain(inner, depth + 1) for inner in value]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return int(float(value)) if float(value).is_integer() else float(value)
    text = str(value).strip().lower().removeprefix("torch.")
    if _NUMBER.fullmatch(text) and not _MAYBE_THOUSANDS.fullmatch(text):
        return _plain(float(text))
    return _WORDS.get(text, text)


def _locate(source: str | os.PathLike[str]) -> Path:
    try:
        path = Path(source).expanduser()
        path = path / "config.json" if path.is_dir() else path
        path.stat()
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"cannot read {getattr(error, 'filename', None) or source!s:.500}: "
            f"{getattr(error, 'strerror', error)}; give a config.json or its folder "
            "(nothing is downloaded)"
        ) from None
    return path


def _read(path: Path) -> str:
    with open_text(path) as file:
        text = file.text.read(MAX_CONFIG_CHARACTERS + 1)
    if len(text) > MAX_CONFIG_CHARACTERS:
        raise ConfigError(
            f"{path} has more than {MAX_CONFIG_CHARACTERS:,} characters, which no model config "
            f"has, and {begins(text)}; {_THE_FILE_ITSELF}"
        )
    if not text.strip():
        raise ConfigError(f"{path} is empty; give the model's config.json")
    return _REMARK.sub("", text)


def load(source: Source) -> Fields:
    """The top level of a config."""
    if isinstance(source, Fields):
        return source
    origin, text, path = "the config", "", None
    values: object
    if isinstance(source, str | os.PathLike):
        path = _locate(source)
        origin, text, values = str(path), _read(path), None
    elif isinstance(source, Mapping):
        values = source
    elif hasattr(source, "to_dict"):
        values = source.to_dict()
    else:
        raise ConfigError(f"a config is a file, a folder or a dict, not {quoted(source)}")
    try:
        values = _plain(json.loads(text, object_pairs_hook=_unique) if values is None else values)
    except json.JSONDecodeError as error:
        if not text[: error.pos].strip():
            raise ConfigError(f"{origin} is not JSON: {begins(text)}; {_THE_FILE_ITSELF}") from None
        raise ConfigError(
            f"{origin}, line {error.lineno}: not valid JSON at column {error.colno}: {error.msg}; "
            "give the model's config.json"
        ) from None
    except RecursionError:
        raise ConfigError(f"{origin}: nested more than {_MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise ConfigError(f"{origin}: {error}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{origin}: a config is one JSON object, not {quoted(values)}")
    return Fields(values, origin, text, path=path)
