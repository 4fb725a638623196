"""The built-in model and workload, and the tokens that a replay's engine samples."""

from __future__ import annotations

from typing import Any, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from kvflow.model import Attention, ModelSpec

Ints = NDArray[np.int32]

MODEL = ModelSpec("built-in", [Attention(kv_heads=2, head_dim=16, dtype="float16")])

_CONVERSATIONS, _TURNS = 24, 4
_SYSTEM_PROMPTS, _SYSTEM_TOKENS = 3, 400
_VOCABULARY = 50_000


class Request(Protocol):
    """A workload is an iterable of these, in order of arrival. A trace's rows are."""

    @property
    def arrival(self) -> float: ...
    @property
    def input_length(self) -> int: ...
    @property
    def output_length(self) -> int: ...
    @property
    def fraction_read(self) -> float | None: ...
    def prompt(self) -> Ints: ...
    def runs(self) -> tuple[Ints, int]:
        """A number for each run of its tokens that others may share, and the tokens in a run."""


def token_after(token: Any, distance: Any = 1) -> Any:
    """The engine counts on from a prompt's last token, so every reply is known in advance."""
    return (token + distance) & 0x7FFFFFFF


@attrs.frozen(eq=False)
class _Turn:
    arrival: float
    tokens: Ints
    output_length: int
    fraction_read: float | None = None

    @property
    def input_length(self) -> int:
        return len(self.tokens)

    def prompt(self) -> Ints:
        return self.tokens

    def runs(self) -> tuple[Ints, int]:
        reply = token_after(self.tokens[-1], np.arange(1, self.output_length))
        return np.concatenate([self.tokens, reply], dtype=np.int32), 1


def conversations() -> list[Request]:
    """Chats under a few system prompts. Each turn repeats the last one and its reply."""
    random = np.random.default_rng(0)
    systems = random.integers(_VOCABULARY, size=(_SYSTEM_PROMPTS, _SYSTEM_TOKENS))
    turns = []
    for number in range(_CONVERSATIONS):
        history, now = systems[number % _SYSTEM_PROMPTS], random.uniform(0, 2)
        for _ in range(_TURNS):
            question = random.integers(_VOCABULARY, size=random.integers(50, 250))
            prompt = np.concatenate([history, question]).astype(np.int32)
            reply = token_after(prompt[-1], np.arange(1, random.integers(8, 32)))
            turns.append(_Turn(now, prompt, len(reply)))
            history, now = np.concatenate([prompt, reply]), now + random.uniform(0.5, 1.5)
    turns.sort(key=lambda turn: turn.arrival)
    return [
        attrs.evolve(turn, fraction_read=count / len(turns)) for count, turn in enumerate(turns, 1)
    ]
