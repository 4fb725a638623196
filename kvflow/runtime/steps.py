"""What a cache and a batch have in common: one engine step over a list of requests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kvflow._native import core
from kvflow._native.core import Outcome
from kvflow.runtime.copies import DONE
from kvflow.runtime.request import Request
from kvflow.runtime.services import Services


def check_running(requests: Sequence[Request], rows: core.Rows, call: str) -> None:
    if (row := rows.first_not_running()) >= 0:
        raise requests[row].refusal(call if len(requests) == 1 else f"{call} row {row},")


def try_reserve(
    services: Services, requests: Sequence[Request], rows: core.Rows, counts: Any
) -> Outcome:
    check_running(requests, rows, "reserve for")
    services.tiers.tell_time()
    outcome = services.books.reserve(rows, counts)
    if outcome is DONE:
        services.tiers.flush()
    return outcome


async def reserve_slowly(
    services: Services, requests: Sequence[Request], rows: core.Rows, counts: Any
) -> None:
    await services.get_room(lambda: try_reserve(services, requests, rows, counts), "this reserve")


def after_commit(services: Services, requests: Sequence[Request], prompts_done: list[int]) -> None:
    services.tiers.flush()
    for row in prompts_done:
        if not requests[row].ended:
            requests[row].fire("prompt_committed")
