"""Who is charged for each request, what each tenant may have, and whose turn it is."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic

import attrs

from kvflow.errors import InvalidArgumentError, OverloadedError, RequestTooLargeError
from kvflow.placement import IN_LINE, LOADING, ON_DEVICE
from kvflow.runtime.line import Line, Member, Rank
from kvflow.runtime.request import Request
from kvflow.runtime.room import Room
from kvflow.sizes import format_size

MAX_TENANTS = 1024
"""Of those without a quota. Any more are charged together, as `OTHERS`."""
MAX_QUOTAS = 4096
MAX_NAME_LENGTH = 256
OTHERS = "(others)"

_UNLIMITED = 2**63 - 1
_WEIGHTS = 1e-6, 1e6
_RUNNING = (LOADING, ON_DEVICE)


@attrs.define(eq=False)
class Tenant:
    name: str
    number: int
    has_quota: bool = False
    running_quota: int | None = None
    weight: float = 1.0
    turn: float = 0.0
    """When it is next served, on a clock that each admission moves by 1 / weight."""
    running: dict[Request, int] = attrs.Factory(dict)
    """The bytes that each of its running requests needs at full length."""
    seated: dict[Request, int] = attrs.Factory(dict)
    """The same for those that keep a row of a batch, while another computes their prefix."""
    charged: int = 0
    """The bytes that count towards `running_quota`."""


def checked_name(name: Any) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise InvalidArgumentError(f"tenant must be a str of 1 to {MAX_NAME_LENGTH} characters")
    if any("\ud800" <= character <= "\udfff" for character in name):
        raise InvalidArgumentError("tenant has a lone surrogate; give text that UTF-8 can hold")
    return name


class Tenants:
    """Number 0 stands for the requests that name no tenant."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self.all = [Tenant("", 0)]
        self.named: dict[str, Tenant] = {}
        self.out_of_turn = False  # While requests pass the head, which must stay the head.
        self.lines: weakref.WeakSet[Turns[Any]] = weakref.WeakSet()
        self._quotas = 0
        self._clock = 0.0

    def _add(self, name: str) -> Tenant:
        if name not in self.named:
            self.all.append(self.named.setdefault(name, Tenant(name, len(self.all))))
        return self.named[name]

    def _charged_as(self, name: Any) -> str:
        known = checked_name(name) in self.named or len(self.named) - self._quotas < MAX_TENANTS
        return name if known else OTHERS

    def number_of(self, name: Any) -> int:
        """One that is not yet known gets a number that no request has."""
        tenant = self.all[0] if name is None else self.named.get(self._charged_as(name))
        return len(self.all) if tenant is None else tenant.number

    def _bytes(self, pages: list[int]) -> int:
        groups = self._room.layout.groups
        return sum(count * group.page_bytes for count, group in zip(pages, groups, strict=True))

    def check(self, name: Any, prompt_length: int, length: int, step: int | None) -> None:
        tenant = self.named.get(self._charged_as(name))
        if tenant is None or tenant.running_quota is None:
            return
        pages = self._room.capacity.pages_needed(length, prompt_length=prompt_length, step=step)
        if (size := self._bytes(pages)) > tenant.running_quota:
            raise RequestTooLargeError(
                f"{length} tokens need {format_size(size)}, and its tenant may run "
                f"{format_size(tenant.running_quota)}; shorten the request, or raise the quota"
            )

    def enrol(self, request: Request, name: str) -> None:
        request.tenant = self._add(self._charged_as(name)).number
        self._room.books.set_tenant(request.sequence, request.tenant)

    def inherit(self, request: Request, earlier: Request) -> None:
        self.enrol(request, self.all[earlier.tenant].name)

    def set_quota(
        self, name: Any, device: int | None, host: int | None, running: int | None, weight: Any
    ) -> None:
        known = self.named.get(checked_name(name))
        least, most = _WEIGHTS
        if (
            isinstance(weight, bool)
            or not isinstance(weight, int | float)
            or not least <= weight <= most
        ):
            raise InvalidArgumentError(
                f"weight must be a number from {least:f} to {most:,.0f}, not {weight!r}"
            )
        if not (known and known.has_quota):
            if self._quotas == MAX_QUOTAS:
                raise OverloadedError(f"{MAX_QUOTAS:,} tenants have quotas already; group them")
            self._quotas += 1
        tenant = self._add(name)
        tenant.turn = min(tenant.turn, self._clock + 1 / weight)
        tenant.has_quota, tenant.running_quota, tenant.weight = True, running, float(weight)
        sizes = (_UNLIMITED if size is None else min(size, _UNLIMITED) for size in (device, host))
        self._room.books.set_quota(tenant.number, *sizes)
        for line in self.lines:
            line.reconsider(tenant.number)

    def _size(self, request: Request, length: int | None = None) -> int:
        return self._bytes(request.pages_needed(length or request.sequence.max_committed))

    def may_run(self, request: Request, length: int | None = None) -> bool:
        """One request always may, even if the quota has been lowered since it was accepted."""
        tenant = self.all[request.tenant]
        # One in the manager's line may be a leader whose load failed, and the seated wait for it.
        others = tenant.running if request.place is IN_LINE else tenant.charged
        if tenant.running_quota is None or not others:
            return True
        return tenant.charged + self._size(request, length) <= tenant.running_quota

    def admit(self, request: Request) -> None:
        tenant = self.all[request.tenant]
        self.recount(request)
        if not request.admitted and not self.out_of_turn:
            self._clock = self.turn(request.tenant)
            tenant.turn = self._clock + (0 if request.has_had_turn else 1 / tenant.weight)

    def seat(self, request: Request) -> None:
        """It takes a row before it is admitted. That uses its turn, and its share of the quota."""
        tenant = self.all[request.tenant]
        self._charge(tenant.seated, request, tenant.running_quota is not None)
        if self.named and not request.has_had_turn:
            request.has_had_turn, tenant.turn = True, self.turn(request.tenant) + 1 / tenant.weight

    def unseat(self, request: Request) -> None:
        self._charge(self.all[request.tenant].seated, request, False)

    def recount(self, request: Request) -> None:
        """It has moved to another place."""
        if request.tenant:
            self._charge(self.all[request.tenant].running, request, request.place in _RUNNING)

    def _charge(self, sizes: dict[Request, int], request: Request, counts: bool) -> None:
        tenant = self.all[request.tenant]
        if counts and request not in sizes:
            tenant.charged += sizes.setdefault(request, self._size(request))
        elif not counts and request in sizes:
            tenant.charged -= sizes.pop(request)
            for line in self.lines if tenant.running_quota is not None else ():
                line.release(tenant.number)

    def turn(self, number: int) -> float:
        """Time spent idle earns nothing."""
        return max(self.all[number].turn, self._clock)


class Turns(Generic[Member]):
    """Stands in for a `Line` once a tenant is named: a line for each, and they take turns."""

    def __init__(
        self, line: Line[Member], tenants: Tenants, request_of: Callable[[Member], Request]
    ) -> None:
        self._tenants, self._request_of = tenants, request_of
        self.ranks = dict(line.ranks)
        self._lines = {0: line} if line else {}
        # The tenants, by their turns as last seen. One found to be at its quota is left out.
        self._order: Line[int] = Line()
        self.reconsider(0)
        tenants.lines.add(self)

    def __len__(self) -> int:
        return len(self.ranks)

    def __iter__(self) -> Iterator[Member]:
        return iter(self.ranks)

    def add(self, member: Member, rank: Rank) -> None:
        self.ranks[member], tenant = rank, self._request_of(member).tenant
        self._lines.setdefault(tenant, Line()).add(member, rank)
        if self._lines[tenant].head is member:
            self._requeue(tenant)

    def discard(self, member: Member) -> None:
        if self.ranks.pop(member, None) is not None:
            tenant = self._request_of(member).tenant
            self._lines[tenant].discard(member)
            self._requeue(tenant)

    def reconsider(self, tenant: int) -> None:
        """Its limits have changed."""
        if tenant in self._lines:
            self._requeue(tenant)

    def release(self, tenant: int) -> None:
        """It has less running than it had."""
        if tenant not in self._order.ranks:
            self.reconsider(tenant)

    def _requeue(self, tenant: int) -> None:
        self._order.discard(tenant)
        line = self._lines[tenant]
        if (head := line.head) is None:
            del self._lines[tenant]
        else:
            self._order.add(tenant, (self._tenants.turn(tenant), *line.ranks[head]))

    def _ready(self, count: int) -> list[Line[Member]]:
        """In turn, up to `count` lines whose first may run."""
        tenants, order = self._tenants, self._order
        while True:
            front, ready = order.first(count), []
            for tenant in front:
                line = self._lines[tenant]
                if order.ranks[tenant][0] < tenants.all[tenant].turn:  # It was served meanwhile.
                    self._requeue(tenant)
                elif tenants.may_run(self._request_of(line.first(1)[0])):
                    ready.append(line)
                else:
                    order.discard(tenant)
            if len(ready) == len(front):
                return ready

    @property
    def head(self) -> Member | None:
        """None also while every tenant in line is at its quota."""
        return ready[0].head if self.ranks and (ready := self._ready(1)) else None

    def first(self, count: int) -> list[Member]:
        """Roughly: the first of each tenant, then the second, and so on."""
        lines = self._ready(count)
        fronts = [line.first(-(-count // len(lines))) for line in lines]
        places = [(place, one) for front in fronts for place, one in enumerate(front)]
        return [one for _, one in sorted(places, key=operator.itemgetter(0))][:count]

    def ahead_of(self, member: Member) -> int:
        """Of its own tenant's requests."""
        line = self._lines.get(self._request_of(member).tenant)
        return line.ahead_of(member) if line else 0

    def has_share(self, tenant: int, waiting: int, limit: int) -> bool:
        """A line that others have filled still takes a tenant's even share of `limit`."""
        share = limit // (len(self._lines) + 1)
        return waiting < 2 * limit and len(self._lines.get(tenant, ())) < share
