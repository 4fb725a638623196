"""What keeps equal tokens apart: the model, the salt, the adapter, media and encoder inputs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import attrs

from kvflow.errors import InvalidArgumentError
from kvflow.model import count_field

MAX_ADAPTER_LENGTH = 4096
_DIGEST_BYTES = 32
_NO_SALT = bytes(_DIGEST_BYTES)


def _tagged(name: str, value: object) -> bytes:
    """Bytes that no other text or bytes value gives. The error never shows the value."""
    if isinstance(value, str):
        return b"s" + value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return b"b" + value
    raise InvalidArgumentError(f"{name} must be a str or bytes, not a {type(value).__name__}")


@attrs.frozen
class Media:
    """An image or a clip that stands behind `length` placeholder tokens from `start` on."""

    digest: bytes | str = attrs.field(validator=lambda _, field, value: _tagged(field.name, value))
    start: int = count_field(0)
    length: int = count_field(1)


@attrs.frozen
class EncoderInput:
    """What the encoder is given, whose output has `length` positions. It goes in `media`."""

    digest: bytes | str = attrs.field(validator=lambda _, field, value: _tagged(field.name, value))
    length: int = count_field(1)


MediaItems = Iterable[Media | EncoderInput]


def scope_of(
    identity: bytes,
    salt: str | bytes | None,
    adapter: str | None,
    encoder: EncoderInput | None = None,
) -> bytes:
    salted = _NO_SALT if salt is None else hashlib.sha256(_tagged("salt", salt)).digest()
    if encoder is not None:
        encoded = encoder.length.to_bytes(4, "little") + _tagged("digest", encoder.digest)
        salted = hashlib.sha256(b"e" + salted + encoded).digest()
    if adapter is None:
        return identity + salted
    if not isinstance(adapter, str) or len(adapter) > MAX_ADAPTER_LENGTH:
        raise InvalidArgumentError(
            f"adapter must be a str of at most {MAX_ADAPTER_LENGTH} characters"
        )
    return identity + salted + _tagged("adapter", adapter)


def adapter_of(scope: bytes) -> str | None:
    tagged = scope[2 * _DIGEST_BYTES :]
    return tagged[1:].decode(errors="surrogatepass") if tagged else None


def split_media(media: MediaItems) -> tuple[list[Media], EncoderInput | None]:
    items = list(media) if isinstance(media, Iterable) else [media]
    placed = [item for item in items if isinstance(item, Media)]
    encoders = [item for item in items if isinstance(item, EncoderInput)]
    if len(placed) + len(encoders) < len(items) or len(encoders) > 1:
        raise InvalidArgumentError(
            "media must be a list of kvflow.Media(digest, start, length), and at most one "
            "kvflow.EncoderInput(digest, length)"
        )
    return placed, next(iter(encoders), None)


def media_of(start: int, mark: bytes) -> tuple[bytes | str, int, int]:
    """The digest, start and length of one of `media_marks`."""
    digest = mark[5:].decode(errors="surrogatepass") if mark[4:5] == b"s" else mark[5:]
    return digest, start, int.from_bytes(mark[:4], "little")


def media_marks(items: list[Media], prompt_length: int) -> list[tuple[int, bytes]]:
    """Each item's start and identity, in order."""
    if any(item.start + item.length > prompt_length for item in items):
        raise InvalidArgumentError(
            f"a media item runs past the prompt's {prompt_length} tokens; check its length"
        )
    return sorted(
        (item.start, item.length.to_bytes(4, "little") + _tagged("digest", item.digest))
        for item in items
    )
