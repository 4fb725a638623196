"""Checks each request's place against its state, its pages and the queues."""

from __future__ import annotations

from kvflow.errors import AuditError
from kvflow.lifecycle import State
from kvflow.placement import (
    DRAINING,
    IN_LINE,
    IN_STORE,
    ON_DEVICE,
    ON_HOST,
    RESIDENT,
    TO_HOST,
    TO_STORE,
    Placements,
)
from kvflow.runtime.line import Line
from kvflow.runtime.request import Request
from kvflow.runtime.spill import Spill
from kvflow.runtime.tenants import Turns


def audit_requests(
    placements: Placements[Request], line: Line[Request] | Turns[Request], spill: Spill
) -> None:
    for request in placements:
        if fault := _fault(request, spill):
            raise AuditError(f"{request.id!r} is {request.place}, but {fault}")
    if line.ranks.keys() != placements.at[IN_LINE].keys():
        raise AuditError("the line differs from the requests that are in line")
    if spill.slabs_coming != sum(spill.leaving.values()):
        raise AuditError("the room that is about to be freed is miscounted")


def _fault(request: Request, spill: Spill) -> str | None:
    place, sequence = request.place, request.sequence
    if place is DRAINING:
        return None if request.state is State.DRAINING else f"in state {request.state}"
    if request.ended or (request.state is State.SUSPENDED) == (place is ON_DEVICE):
        return f"in state {request.state}"
    if sequence.on_device != (place in RESIDENT):
        return "the books disagree on whether it has device pages"
    if place is not IN_LINE and sequence.on_host != (place is ON_HOST):
        return "the books disagree on whether it lives on the host"
    if (request in spill.leaving) != (place in (TO_HOST, TO_STORE)):
        return "its room is wrongly expected, or not expected"
    if place is IN_STORE and (request.parcel is None or request.parcel.keys is None):
        return "no store has its pages"
    return None
