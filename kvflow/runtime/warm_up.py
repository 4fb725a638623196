"""Requests with pages and no tokens, for warming kernels up and capturing graphs."""

from __future__ import annotations

from kvflow.errors import OutOfPagesError
from kvflow.runtime.request import Request
from kvflow.runtime.services import Services


async def add_dummies(services: Services, count: int, tokens: int, decode: bool) -> list[Request]:
    """Each is at its last step, with that step reserved: all of them, or none."""
    capacity, books = services.tiers.capacity, services.books
    if decode:
        prompt_length = committed = tokens - 1
        reserved = committed + capacity.decode_step
    else:
        prompt_length, committed, reserved = tokens, max(0, tokens - capacity.chunk), tokens
    needed = capacity.pages_needed(
        tokens, prompt_length=prompt_length, committed=committed, step=capacity.decode_step
    )
    total = [count * pages for pages in needed]
    if not capacity.fits(total) or books.slack(total) < 0:
        raise OutOfPagesError(
            f"{count} warm-up requests of {tokens} tokens need {services.by_group(total)} pages, "
            f"and {services.by_group(services.free_pages())} are free; ask for less"
        )
    requests: list[Request] = []
    try:
        for _ in range(count):
            sequence = books.open(b"", (), [], tokens, tokens + capacity.overrun)
            sequence.make_dummy(prompt_length)
            sequence.start_at(committed, reserved)
            requests.append(
                Request(services, sequence, None, step=capacity.decode_step, counted=False)
            )
            await services.get_room(requests[-1].place, "a warm-up request")
            requests[-1].fire("resume")
    except BaseException as error:
        for request in requests:
            request.end_for(error)
        raise
    return requests
