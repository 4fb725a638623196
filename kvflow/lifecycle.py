"""The life cycle of a request's cache: one table, and the only writer of a cache's state.

One machine serves every request. An event is fired as `TRIGGERS[event](request, handlers)`: the
edge's handler runs, then the state changes, and then `handlers.moved` is told. A handler that
raises leaves the state as it was. kvflow.placement is the second machine, which the handlers drive.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import attrs
from transitions.extensions.asyncio import AsyncEvent, AsyncMachine, AsyncTransition

from kvflow.errors import InvalidStateError


class State(enum.StrEnum):
    SUSPENDED = "suspended"
    PREFILL = "prefill"
    DECODE = "decode"
    DRAINING = "draining"
    RELEASED = "released"

    __hash__ = str.__hash__  # Enum's own is slow, and differs from that of the equal text.


@attrs.frozen
class Edge:
    """`condition` names a method of the request, and `handler` one of the handlers."""

    event: str
    sources: tuple[State, ...]
    destination: State
    handler: str
    condition: str | None = None
    failure: bool = False


INITIAL = State.SUSPENDED
_BY_NAME: dict[object, State] = {state.name: state for state in State}
_RUNNING = (State.PREFILL, State.DECODE)
_LIVE = (State.SUSPENDED, *_RUNNING)

TABLE = (
    Edge("resume", (State.SUSPENDED,), State.PREFILL, "bring_in", condition="prompt_remains"),
    Edge("resume", (State.SUSPENDED,), State.DECODE, "bring_in"),
    Edge("prompt_committed", (State.PREFILL,), State.DECODE, "end_prefill"),
    Edge("suspend", _RUNNING, State.SUSPENDED, "park"),
    Edge("finish", _LIVE, State.DRAINING, "withdraw"),
    Edge("fail", _LIVE, State.DRAINING, "withdraw", failure=True),
    Edge("cancel", _LIVE, State.DRAINING, "withdraw", failure=True),
    Edge("drained", (State.DRAINING,), State.RELEASED, "release_resources"),
)

_REMEDIES = {
    State.SUSPENDED: "resume it first",
    State.PREFILL: "it is running already",
    State.DECODE: "it is running already",
    State.DRAINING: "acquire a new one",
    State.RELEASED: "acquire a new one",
}


def illegal(call: str, state: State) -> InvalidStateError:
    return InvalidStateError(f"cannot {call} a cache in state {state}; {_REMEDIES[state]}")


MOVES = tuple(
    dict.fromkeys(
        (source, edge.event, edge.destination) for edge in TABLE for source in edge.sources
    )
)
"""Each source, event and destination. A move is known by its number here."""


class _Transition(AsyncTransition):
    """Skips the stock logging and the callback lists that the table leaves empty."""

    def prepare_for(self, event: str) -> None:
        self._state, (self._handler,) = _BY_NAME[self.dest], map(str, self.before)
        self.guard = str(self.conditions[0].func) if self.conditions else None
        self._move = MOVES.index((_BY_NAME[self.source], event, self._state))

    async def execute(self, event_data: Any) -> bool:  # type: ignore[override]
        request, (handlers,) = event_data.model, event_data.args
        await getattr(handlers, self._handler)(request)
        request.state = self._state
        handlers.moved(request, self._move)
        return True


class _Event(AsyncEvent):
    """The stock event logs every exception as an error; here its request reports it."""

    def __init__(self, name: str, machine: AsyncMachine) -> None:
        super().__init__(name, machine)
        self._from: dict[State, list[_Transition]] = {state: [] for state in State}

    def add_transition(self, transition: _Transition) -> None:  # type: ignore[override]
        super().add_transition(transition)
        transition.prepare_for(self.name)
        self._from[_BY_NAME[transition.source]].append(transition)

    def _trigger(self, event_data: Any, request: Any) -> Awaitable[bool]:  # type: ignore[override]
        for transition in self._from[request.state]:
            if not transition.guard or getattr(request, transition.guard)():
                return transition.execute(event_data)
        raise illegal(self.name, request.state)


class _Machine(AsyncMachine):
    """Runs handlers in the task that drives them, and leaves cancellation alone."""

    transition_cls = _Transition
    event_cls = _Event
    process_context: Any = operator.call  # A builtin, so it is not bound to the machine.


def machine_options() -> dict[str, Any]:
    """The table, as the arguments of any `transitions` machine."""
    transitions = [
        {
            "trigger": edge.event,
            "source": list(edge.sources),
            "dest": edge.destination,
            "before": edge.handler,
            "conditions": edge.condition,
        }
        for edge in TABLE
    ]
    return {
        "states": State,
        "initial": INITIAL,
        "transitions": transitions,
        "auto_transitions": False,
    }


# Requests are not added as its models: add_model is linear in their number.
_EVENTS = _Machine(model=None, **machine_options()).events


SOURCES = {name: frozenset(map(_BY_NAME.get, event.transitions)) for name, event in _EVENTS.items()}
"""The states in which each event is legal."""

TRIGGERS: dict[str, Callable[[Any, Any], Coroutine[Any, Any, bool]]] = {
    name: event.trigger for name, event in _EVENTS.items()
}
