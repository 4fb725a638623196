"""The scheduler's half: it follows vLLM's requests, and decides what to look up, load and save."""

from __future__ import annotations

import contextlib
import hashlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kvflow._native import keyed
from kvflow.integrations.vllm.messages import HOST, NO_BLOCK, Integers, Plan
from kvflow.integrations.vllm.metrics import note
from kvflow.integrations.vllm.prefixes import Group, Prefix, Prefixes
from kvflow.integrations.vllm.settings import Settings
from kvflow.integrations.vllm.tiers import Chosen, Places, Tiers
from kvflow.log import log
from kvflow.stores.store import Mask

# A save names its whole prefix, so generated tokens go in runs, and at the request's end.
_GENERATED_TOKENS_PER_SAVE = 256
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.05  # Seconds between a decoder's look-ups.


@attrs.define(eq=False)
class _Search:
    """What the stores have said of a waiting request's prefix."""

    prefix: Prefix
    found: Mask
    asked_from: float = math.inf  # In units.
    asking: bool = False
    next_at: float = 0.0
    pause: float = _FIRST_PAUSE
    local: int = 0


@attrs.define(eq=False)
class _Tracked:
    """Lengths are in units."""

    request: Any
    search: _Search | None = None
    expected: int = 0  # What a prefill instance has promised.
    deadline: float = math.inf  # For that; once the request has ended, for its last save.
    loaded_at: int = -1  # Its count of preemptions when it last loaded.
    loaded: int = 0
    sources: dict[int, int] = attrs.Factory(dict)
    saved: int = 0
    used: int = 0  # The most that the host has been told of.
    end: int | None = None
    admitted: bool = False
    lacks_room: bool = False  # Its latest save left pages out.
    outdated: bool = False  # It holds KV from before a clear.
    retains: dict[str, float] = attrs.Factory(dict)
    hints_id: str | None = None


class Planner:
    """`cache` is vLLM's KVCacheManager. A save holds its blocks there until they are copied.

    `media` says whether block hashes cover the content of a request's media.
    """

    def __init__(
        self,
        cache: Any,
        prefixes: Prefixes,
        tiers: Tiers,
        settings: Settings,
        *,
        loads: bool,
        saves: bool,
        media: bool = True,
        hands_off: bool = True,
    ) -> None:
        self._cache, self._pool, self._prefixes = cache, cache.block_pool, prefixes
        self.tiers, self._settings = tiers, settings
        self._may_load, self._may_save, self._hashes_media = loads, saves, media
        self._may_hand_off = hands_off
        # Without vLLM's prefix cache, a block is lost as soon as its request ends.
        self._run = -(-_GENERATED_TOKENS_PER_SAVE // prefixes.unit) if cache.enable_caching else 1
        self._requests: dict[str, _Tracked] = {}
        self._ended: list[_Tracked] = []
        self._held: dict[object, list[Any]] = {}
        self._warned = False
        self._host_is_full = False  # A save of this step has found it so.
        tiers.on_clear = self._forget

    @property
    def busy(self) -> bool:
        return bool(self._ended) or self.tiers.busy

    @property
    def will_free_blocks(self) -> bool:
        return any(block.ref_cnt == 1 for blocks in self._held.values() for block in blocks)

    @contextlib.contextmanager
    def holding_nothing(self) -> Iterator[None]:
        """For a call that counts free blocks, and allocates none."""
        for blocks in self._held.values():
            self._pool.free_blocks(blocks)
        try:
            yield
        finally:
            for blocks in self._held.values():
                self._pool.touch(blocks)

    def may_load(self, request: Any) -> bool:
        return self._may_load and self._has_keys(request) and not request.skip_reading_external_kv

    def _has_keys(self, request: Any) -> bool:
        return self._hashes_media or not request.mm_features

    def hinted(
        self, request: Any, hints_id: str, releases: Sequence[str], retains: dict[str, float]
    ) -> None:
        """A release holds at once, also for running requests. A retain holds from the end."""
        for name in releases:
            self.tiers.leases.release(name)
            for other in (*self._requests.values(), *self._ended):
                if other.hints_id != hints_id:
                    other.retains.pop(name, None)
        tracked = self._track(request)
        tracked.hints_id, tracked.retains = hints_id, retains

    # Loading.

    def match(self, request: Any, local_tokens: int) -> int | None:
        """The tokens that can be loaded past vLLM's own hit, or None while that may yet change."""
        prefixes, tracked = self._prefixes, self._track(request)
        tracked.admitted = tracked.outdated = False
        tracked.saved = tracked.loaded = 0
        local = local_tokens // prefixes.unit
        limit = prefixes.units(request.block_hashes, request.num_tokens - 1)
        # Back here with no preemption, its load has failed: trying again might never end.
        if not self.may_load(request) or tracked.loaded_at == request.num_preemptions:
            return 0
        if limit <= local:
            tracked.search = None
            return 0
        search = tracked.search
        if search is None or len(search.prefix) != limit * prefixes.pages_per_unit:
            prefix = self._prefix(request, limit)
            search = tracked.search = _Search(prefix, np.zeros(len(prefix), np.bool_))
        if search.asking:
            return None
        search.local, prefix = local, search.prefix
        slots = self.tiers.host.find(prefix.keys)
        have = search.found | (slots >= 0)
        hit = prefixes.longest(prefix, have, local)
        if hit < limit and self._may_improve(tracked, search, have, slots == keyed.FILLING, hit):
            return None
        self._mark_junction(request, prefix, have, hit, local)
        return (hit - local) * prefixes.unit

    def _may_improve(
        self, tracked: _Tracked, search: _Search, have: Mask, filling: Mask, hit: int
    ) -> bool:
        """Whether to wait: for a copy to the host, or for a look-up, which this may start."""
        prefix, local, longest = search.prefix, search.local, self._prefixes.longest
        if filling.any() and longest(prefix, have | filling, local) > hit:
            return True
        if local < search.asked_from:
            possible = have | self.tiers.may_be_stored(prefix.keys)
            if longest(prefix, possible, local) == hit:
                return False
            wanted = possible & ~have
            wanted[: local * self._prefixes.pages_per_unit] = False
            rows = np.flatnonzero(wanted)
        else:
            now = time.monotonic()
            tracked.deadline = min(tracked.deadline, now + self._settings.handoff_timeout)
            if hit >= tracked.expected or now > tracked.deadline or not self.tiers.reachable:
                return False
            if now < search.next_at:
                return True
            rows = self._prefixes.needed(prefix, local, tracked.expected)
            rows = rows[~have[rows]]
            search.next_at, search.pause = now + search.pause, min(2 * search.pause, _LONGEST_PAUSE)

        def heard(found: Mask) -> None:
            search.asking, search.found[rows] = False, found

        search.asking, search.asked_from = True, min(local, search.asked_from)
        self.tiers.look_up(prefix, rows, heard)
        return True

    def _mark_junction(
        self, request: Any, prefix: Prefix, have: Mask, hit: int, local: int
    ) -> None:
        """Where this prompt leaves an earlier one, have vLLM keep what the next can resume from."""
        groups = self._prefixes.groups
        if any(group.sparse for group in groups) and any(group.full for group in groups):
            shared = self._prefixes.longest(prefix, have, local, full_only=True)
            if shared > hit:
                tokens = shared * self._prefixes.unit
                request.shared_prefix_boundary = max(request.shared_prefix_boundary, tokens)

    def allocated(self, request: Any, tokens_to_load: int) -> None:
        tracked, prefixes = self._track(request), self._prefixes
        search, tracked.search, tracked.admitted = tracked.search, None, True
        expected, tracked.expected = tracked.expected, 0
        if search is None or not tokens_to_load:
            self._count_hand_off(expected, search is None or search.local >= expected)
            return
        prefix, local = search.prefix, search.local
        units = local + tokens_to_load // prefixes.unit
        rows = prefixes.needed(prefix, local, units)
        tracked.loaded_at = request.num_preemptions
        tracked.sources = self._tokens_by_place(
            rows, self.tiers.places(prefix.keys[rows]), local, units
        )

        def ended(places: Places) -> None:
            self._count_hand_off(expected, units >= expected and bool(places.all()))
            if places.all():
                tracked.loaded = units
                for place, tokens in self._tokens_by_place(rows, places, local, units).items():
                    self.tiers.count("hit_tokens", place, tokens)

        self.tiers.touch(prefix)
        tracked.used = max(tracked.used, len(prefix) // prefixes.pages_per_unit)
        blocks = self._blocks(tracked, prefix, rows, cached_only=False)
        self.tiers.load(request.request_id, prefix, rows, blocks, ended)

    def sources(self, request: Any) -> dict[str, int]:
        """By tier, the tokens of the load that has just been ordered."""
        sources = self._track(request).sources
        return {self.tiers.names[place]: tokens for place, tokens in sources.items()}

    def _tokens_by_place(
        self, rows: Chosen, places: Places, local: int, end: int
    ) -> dict[int, int]:
        """A unit counts for its farthest page, and one that needs none for the farthest of all."""
        units = np.zeros(end - local, np.uint8)
        np.maximum.at(units, rows // self._prefixes.pages_per_unit - local, places)
        counts = np.bincount(np.where(units, units, places.max(initial=HOST))).tolist()
        return {place: n * self._prefixes.unit for place, n in enumerate(counts) if n}

    # Prefill and decode instances.

    def _hands_off(self, request: Any) -> bool:
        params = request.kv_transfer_params if self._may_hand_off else None
        return isinstance(params, Mapping) and bool(params.get("do_remote_decode"))

    def _expected_from_prefill(self, request: Any) -> int:
        params = request.kv_transfer_params
        if not (isinstance(params, Mapping) and params.get("do_remote_prefill")):
            return 0
        if type(tokens := params.get("kvflow_tokens")) is not int or not self.may_load(request):
            return 0
        if tokens <= 0:  # The prefill instance knows that it has sent nothing.
            self._count_hand_off(int(request.num_prompt_tokens > self._prefixes.unit), False)
            return 0
        units = self._prefixes.units(request.block_hashes, min(tokens, request.num_tokens - 1))
        if self.tiers.has_shared and params.get("kvflow_prefix") == self._name(request, units):
            return units
        self._count_hand_off(1, False)
        self._warn_once(
            "this instance cannot use a prefill instance's pages, and computes them again; give "
            "both the same prompt, remote_url, PYTHONHASHSEED and identity at start-up"
        )
        return 0

    def _name(self, request: Any, units: int) -> str:
        """Equal in two instances only if their keys for this prefix are."""
        depth = units * self._prefixes.unit // self._prefixes.hash_tokens
        last = request.block_hashes[depth - 1] if depth else b""
        return hashlib.sha256(b"hand-off" + self.tiers.root + last).hexdigest()[:16]

    def _count_hand_off(self, expected: int, whole: bool) -> None:
        if expected:
            note(self.tiers.figures, "handoffs", "whole" if whole else "incomplete", 1)

    def _warn_once(self, text: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(text)

    def _for_decoder(self, tracked: _Tracked) -> dict[str, Any]:
        """The answer leaves before the pages do, so it tells the decoder what to wait for."""
        request, prefixes = tracked.request, self._prefixes
        if not (self._may_save and self.tiers.has_shared):
            self._warn_once("a prefill instance needs a remote_url, and a kv_role that produces")
        computed = min(request.num_computed_tokens, request.num_prompt_tokens - 1)
        units = prefixes.units(request.block_hashes, computed)
        sends = self.tiers.has_shared and self.tiers.writable and self._may_save and tracked.end
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "kvflow_prefix": self._name(request, units),
            "kvflow_tokens": units * prefixes.unit if sends else 0,
        }

    # Saving.

    def plan(self, scheduled: Mapping[str, int]) -> Plan:
        """This step's jobs. Its saves follow its forward pass, and cover what that writes."""
        now = time.monotonic()
        self.tiers.leases.expire(now)
        self._host_is_full = False
        self._ended = [one for one in self._ended if not self._save_last(one, now)]
        for request_id, new_tokens in scheduled.items():
            if (tracked := self._requests.get(request_id)) is None or self._waits(tracked):
                continue
            request = tracked.request
            units = self._savable(tracked, request.num_computed_tokens + new_tokens)
            if units > tracked.saved and (
                units - tracked.saved >= self._run
                or tracked.saved < request.num_prompt_tokens // self._prefixes.unit
                or request.num_output_tokens + 1 >= request.max_tokens
            ):
                self._save(tracked, self._prefix(request, units))
        return self.tiers.take_plan(bool(scheduled))

    def finished(self, request: Any, *, failed: bool) -> dict[str, Any] | None:
        """Returns its `kv_transfer_params`. Its last pages are saved from vLLM's prefix cache."""
        tracked = self._requests.pop(request.request_id, None) or _Tracked(request)
        tracked.end, tracked.lacks_room = 0, False
        if tracked.admitted and not failed:
            tracked.end = self._savable(tracked, request.num_computed_tokens)
        tracked.deadline = time.monotonic() + self._settings.handoff_timeout
        # vLLM caches the last recurrent state only now.
        tracked.saved = max(0, min(tracked.saved, tracked.end - 1))
        if tracked.end or tracked.used:
            self._ended.append(tracked)
        return self._for_decoder(tracked) if self._hands_off(request) else None

    def _savable(self, tracked: _Tracked, tokens: int) -> int:
        request = tracked.request
        # A streaming session rewrites its last tokens in place.
        if tracked.outdated or request.resumable or not self._has_keys(request):
            return 0
        units = self._prefixes.units(request.block_hashes, tokens)
        return units if self._may_save else min(units, tracked.loaded)

    def _waits(self, tracked: _Tracked) -> bool:
        """A try costs as much as the prefix is long, so a full host must not have all try again."""
        return tracked.lacks_room and self._host_is_full

    def _save_last(self, tracked: _Tracked, now: float) -> bool:
        """Returns False to try again, when the host has room."""
        if self._waits(tracked) and now < tracked.deadline:
            return False
        request = tracked.request
        prefix = self._prefix(request, tracked.end or 0)
        left_out = self._save(tracked, prefix)
        if left_out and self.tiers.busy and now < tracked.deadline:
            return False
        self.tiers.count("skipped_writes", HOST, left_out)
        if tracked.used > (tracked.end or 0):
            prefix = self._prefix(
                request,
                self._prefixes.units(request.block_hashes, tracked.used * self._prefixes.unit),
            )
        tokens = request.all_token_ids[
            : len(prefix) // self._prefixes.pages_per_unit * self._prefixes.unit
        ]
        self.tiers.leave(prefix, tokens, request.num_prompt_tokens)
        for name, seconds in tracked.retains.items():
            self.tiers.leases.grant(name, prefix.keys, now + seconds)
        return True

    def _save(self, tracked: _Tracked, prefix: Prefix) -> int:
        """Returns how many pages found no room. The next save begins with them."""
        per_unit, request = self._prefixes.pages_per_unit, tracked.request
        rows = np.arange(tracked.saved * per_unit, len(prefix))
        tracked.saved, tracked.lacks_room = len(prefix) // per_unit, False
        tracked.used = max(tracked.used, tracked.saved)
        slots, blocks = self.tiers.host.find(prefix.keys[rows]), np.zeros(len(rows), np.int32)
        absent = slots == keyed.ABSENT
        blocks[absent] = self._blocks(tracked, prefix, rows[absent], cached_only=True)
        # A store may have lost what the host has, and a decoder needs it there.
        urgent = self._hands_off(request)
        wanted = (blocks != NO_BLOCK) | (urgent & (slots >= 0))
        rows, blocks, token = rows[wanted], blocks[wanted], object()
        if not len(rows):
            return 0
        # A slot that a transfer holds, even this one on its way to a store, will soon be free.
        room_will_come = self.tiers.host.held or (self.tiers.has_stores and self._may_save)
        taken = self.tiers.save(
            request,
            prefix,
            rows,
            blocks,
            lambda: self._pool.free_blocks(self._held.pop(token)),
            write=self._may_save,
            urgent=urgent,
        )
        if taken.any():
            numbers = blocks[taken & (blocks != NO_BLOCK)][::-1].tolist()
            self._held[token] = [self._pool.blocks[number] for number in numbers]
            self._pool.touch(self._held[token])
        if room_will_come and not taken.all():
            tracked.saved = int(rows[~taken][0]) // per_unit
            tracked.lacks_room = self._host_is_full = True
            return int(np.count_nonzero(~taken))
        return 0

    def _blocks(
        self, tracked: _Tracked, prefix: Prefix, rows: Chosen, *, cached_only: bool
    ) -> Integers:
        """Where these pages are in vLLM's memory, if they are."""
        blocks = np.zeros(len(rows), np.int32)
        for group in self._prefixes.groups:
            own = prefix.groups[rows] == group.number
            if tracked.end is not None:
                blocks[own] = self._in_prefix_cache(
                    tracked.request, group, prefix.depths[rows[own]]
                )
                continue
            table = self._cache.get_blocks(tracked.request.request_id).blocks[group.number]
            indexes = self._prefixes.indexes(prefix, rows[own], group)
            if cached_only and group.sparse:  # Any other block may hold a state that has moved on.
                loaded, size = tracked.loaded * self._prefixes.unit, group.block_size
                ends = ((table[n], (n + 1) * size) for n in indexes)
                blocks[own] = [
                    block.block_id * (end <= loaded or end == block.block_hash_num_tokens)
                    for block, end in ends
                ]
            else:
                blocks[own] = [table[n].block_id for n in indexes]
        return blocks

    def _in_prefix_cache(self, request: Any, group: Group, depths: Integers) -> list[int]:
        find, hashes = self._pool.get_cached_block, request.block_hashes
        found = (find(hashes[depth - 1], [group.number]) for depth in depths.tolist())
        return [blocks[0].block_id if blocks else NO_BLOCK for blocks in found]

    def _track(self, request: Any) -> _Tracked:
        if (tracked := self._requests.get(request.request_id)) is None:
            tracked = _Tracked(request, expected=self._expected_from_prefill(request))
            self._requests[request.request_id] = tracked
        return tracked

    def _prefix(self, request: Any, units: int) -> Prefix:
        return self._prefixes.of(self.tiers.root, request.block_hashes, units)

    def _forget(self) -> None:
        self._ended = []
        for tracked in self._requests.values():
            tracked.search, tracked.outdated = None, True
