"""Checks on what callers pass, made before anything changes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from kvflow.errors import InvalidArgumentError, RequestTooLargeError
from kvflow.layout.capacity import Capacity
from kvflow.model import as_int

MAX_ID_LENGTH = 1024


def checked_count(name: str, value: Any, least: int = 0) -> int:
    if type(value) is int and value >= least:
        return value
    if (count := as_int(value)) is None or count < least:
        raise InvalidArgumentError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return count


def checked_seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e9:
        raise InvalidArgumentError(f"{name} must be a finite number of seconds, not {value!r}")
    return float(value)


def checked_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def checked_id(request_id: Any) -> str | None:
    if request_id is None or (isinstance(request_id, str) and len(request_id) <= MAX_ID_LENGTH):
        return request_id
    raise InvalidArgumentError(f"request_id must be a str of at most {MAX_ID_LENGTH} characters")


def prompt_length(prompt: Any) -> int:
    try:
        return len(prompt)
    except (TypeError, OverflowError):
        raise InvalidArgumentError(
            f"the prompt must be a list or an array of token ids, not a {type(prompt).__name__}"
        ) from None


def checked_length(capacity: Capacity, prompt_tokens: int, max_new_tokens: Any) -> int:
    """The request's whole length, if it can ever fit."""
    length = prompt_tokens + checked_count("max_new_tokens", max_new_tokens)
    limit = capacity.max_sequence_length
    if length > limit:
        remedy = "" if limit == capacity.model_limit else ", or raise device_size"
        raise RequestTooLargeError(
            f"{prompt_tokens} prompt tokens and {max_new_tokens} new ones exceed the limit of "
            f"{limit} tokens; shorten the request{remedy}"
        )
    return length


def checked_request(capacity: Capacity, prompt: Any, max_new_tokens: Any) -> tuple[int, int]:
    """The prompt's length, and the request's."""
    count = len(prompt) if type(prompt) is list else prompt_length(prompt)
    if not count:
        raise InvalidArgumentError("the prompt is empty; give at least one token")
    if type(max_new_tokens) is int and 0 <= max_new_tokens <= capacity.max_sequence_length - count:
        return count, count + max_new_tokens
    return count, checked_length(capacity, count, max_new_tokens)


def check_encoder_length(capacity: Capacity, encoded: int, length: int) -> None:
    """Whether a request of `length` tokens can ever have an encoder's output of this length."""
    if not capacity.encoded:
        raise InvalidArgumentError("the model has no cross-attention; leave the EncoderInput out")
    if encoded > (capacity.encoder_limit or encoded):
        raise RequestTooLargeError(
            f"the encoder's {encoded} positions exceed the model's limit of "
            f"{capacity.encoder_limit}; shorten its input"
        )
    if length and not capacity.fits(capacity.pages_needed(length, encoded=encoded)):
        raise RequestTooLargeError(
            f"the encoder's {encoded} positions and {length} tokens do not fit on the device; "
            "shorten the request, or raise device_size"
        )
