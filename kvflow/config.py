"""A manager's settings."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs

from kvflow.errors import ConfigError
from kvflow.model import ModelSpec, count_field
from kvflow.sizes import parse_size

EVICTION_POLICIES = ("adaptive", "lru")
ADMISSION_POLICIES = ("guaranteed", "max_utilization")


def _one_of(*choices: str) -> Callable[[Any, attrs.Attribute[Any], Any], None]:
    def validate(_: Any, field: attrs.Attribute[Any], value: Any) -> None:
        if value not in choices:
            raise ConfigError(f"{field.name} must be one of {', '.join(choices)}, not {value!r}")

    return validate


def _model(model: Any) -> ModelSpec:
    if not isinstance(model, ModelSpec):
        raise ConfigError(
            f"a model must be a ModelSpec, not a {type(model).__name__}; "
            "ModelSpec.from_hf_config makes one from a config.json"
        )
    return model


def _size(size: Any, config: Any, field: attrs.Attribute[Any]) -> int:
    return parse_size(field.name, 0 if size is None else size, config.bytes_per_token)


def _size_field(default: int | str) -> Any:
    converter = attrs.Converter(_size, takes_self=True, takes_field=True)
    return attrs.field(default=default, converter=converter)


def _folder(path: Any) -> Path | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ConfigError(f"disk_path must name a folder, not {path!r}")
    try:
        return Path(path).expanduser()
    except (RuntimeError, TypeError):  # An unknown user's home, or a path of bytes.
        raise ConfigError(f"disk_path {path!r} cannot be resolved; give its full path") from None


def checked_stores(stores: Any) -> tuple[Any, ...]:
    if isinstance(stores, str) or not isinstance(stores, Sequence):
        raise ConfigError(f"stores must be a list of kvflow.Store, not a {type(stores).__name__}")
    taken = {"device", "host", "disk", "remote"}
    for store in stores:
        if isinstance(store, type) or not hasattr(store, "delete"):
            raise ConfigError("each of stores must be an instance of a subclass of kvflow.Store")
        name, threads = getattr(store, "name", None), getattr(store, "threads", None)
        if not isinstance(name, str) or not name or name in taken:
            raise ConfigError(
                f"a store cannot be named {name!r}; give each a `name` that no other tier has"
            )
        if not isinstance(threads, int) or not 1 <= threads <= 1024:
            raise ConfigError(f"a store's threads must be from 1 to 1,024, not {threads!r}")
        for method in ("contains", "read", "write", "delete", "open", "close"):
            if inspect.iscoroutinefunction(getattr(store, method, None)):
                raise ConfigError(
                    f"a store's {method} cannot be async; use a blocking client, since it is "
                    "called on a thread"
                )
        taken.add(name)
    return tuple(stores)


def _seconds(_: Any, field: attrs.Attribute[Any], value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 86_400:
        raise ConfigError(f"{field.name} must be above 0 and at most 86,400 seconds, not {value!r}")


def _keywords_after_model(_: type, fields: list[Any]) -> list[Any]:
    return [field.evolve(kw_only=field.name != "model") for field in fields]


@attrs.frozen(field_transformer=_keywords_after_model)
class Config:
    """The model, the tiers and the policies. Sizes read back as bytes. See docs/api.md."""

    model: ModelSpec = attrs.field(converter=_model)
    draft_model: ModelSpec | None = attrs.field(
        default=None, converter=attrs.converters.optional(_model)
    )
    device: Any = "auto"
    device_size: int = _size_field("1GiB")
    host_size: int = _size_field(0)
    disk_path: Path | None = attrs.field(default=None, converter=_folder)
    disk_size: int = _size_field(0)
    remote_url: str | None = attrs.field(default=None, repr=False)  # It may hold a password.
    stores: Sequence[Any] = attrs.field(default=(), converter=checked_stores)
    tokens_per_block: int = count_field(1, 2**15, default=16)
    max_chunk_tokens: int = count_field(1, default=8192)
    draft_tokens: int = count_field(0, 2**16, default=0)
    extra_tokens: int = count_field(0, 2**16, default=0)
    layout: str = attrs.field(default="NHD", validator=_one_of("NHD", "HND"))
    eviction: str = attrs.field(default=EVICTION_POLICIES[0], validator=_one_of(*EVICTION_POLICIES))
    admission: str = attrs.field(default="guaranteed", validator=_one_of(*ADMISSION_POLICIES))
    max_waiting: int = count_field(1, default=65_536)
    stream: Any = None
    io_timeout: float = attrs.field(default=2.0, validator=_seconds)
    close_timeout: float = attrs.field(default=30.0, validator=_seconds)

    @property
    def bytes_per_token(self) -> int:
        """What "1 token" means as a size: its bytes in every attention layer of both models."""
        return sum(model.bytes_per_token for model in (self.model, self.draft_model) if model)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.device, str) and not hasattr(self.device, "fence"):
            raise ConfigError(
                f'device must be "cuda:N", "cpu", "meta" or "auto", not {self.device!r}'
            )
        if (self.disk_path is None) != (self.disk_size == 0):
            raise ConfigError(
                "a disk tier needs both disk_path and disk_size; give both or neither"
            )
        if self.remote_url is not None and not isinstance(self.remote_url, str):
            raise ConfigError('remote_url must be text such as "valkey://host:6379"')
        if self.device == "meta" and (self.disk_path or self.remote_url is not None or self.stores):
            raise ConfigError(
                'the meta device has no bytes to store; use device="cpu", or no disk or remote tier'
            )
