"""The life cycle of a request's cache: one table, and the only writer of a cache's state.

One machine serves every request. An event is fired as `TRIGGERS[event](request, handlers)`: the
edge's handler runs, then the state changes, and then `handlers.moved` is told. A handler that
raises leaves the state as it was. kvflow.placement is the second machine, which the handlers drive.
"""

from __future__ import annotations

import enum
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


class _Transition(AsyncTransition):
    """Skips the stock logging and the callback lists that the table leaves empty."""

    async def execute(self, event_data: Any) -> bool:  # type: ignore[override]
        request, (handlers,) = event_data.model, event_data.args
        for handler in self.before:
            await getattr(handlers, handler)(request)  # type: ignore[arg-type]
        source, request.state = request.state, _BY_NAME[self.dest]
        handlers.moved(request, event_data.event.name, source)
        return True


class _Event(AsyncEvent):
    """The stock event logs every exception as an error; here its request reports it."""

    def _trigger(self, event_data: Any) -> Awaitable[bool]:  # type: ignore[override]
        request = event_data.model
        for transition in self.transitions.get(request.state._name_, ()):
            for condition in transition.conditions:
                if not getattr(request, condition.func)():  # type: ignore[arg-type]
                    break
            else:
                return transition.execute(event_data)
        raise illegal(self.name, request.state)


class _Machine(AsyncMachine):
    """Runs handlers in the task that drives them, and leaves cancellation alone."""

    transition_cls = _Transition
    event_cls = _Event

    def process_context(self, func: Callable[[], Awaitable[bool]], model: Any) -> Awaitable[bool]:  # type: ignore[override]
        return func()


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
