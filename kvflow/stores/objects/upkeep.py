"""What no request should wait for: indexing old packs, and removing what has expired."""

from __future__ import annotations

import contextlib
import threading
import time

from kvflow.stores.objects.buckets import Bucket
from kvflow.stores.objects.catalog import NEWS_SECONDS, Catalog

_ROUND_SECONDS = NEWS_SECONDS / 6
_SWEEP_SECONDS = 300.0
CLAIM_SECONDS = 120.0
"""How long a claim's marker is kept. By then its value has been deleted."""


class Upkeep:
    def __init__(self, bucket: Bucket, catalog: Catalog, patience: float) -> None:
        self._bucket, self._catalog, self._patience = bucket, catalog, patience
        self._followed: dict[str, tuple[threading.Event, float]] = {}
        self._wake = threading.Event()
        self._closed = False
        self._next_sweep = time.monotonic() + _ROUND_SECONDS
        threading.Thread(target=self._run, name="kvflow-packs", daemon=True).start()

    def follow(self, namespace: str) -> None:
        """Keep a namespace indexed from now on."""
        if namespace not in self._followed:
            waiting = threading.Event(), time.monotonic() + self._patience
            self._followed.setdefault(namespace, waiting)
            self._wake.set()

    def wait_for(self, namespace: str) -> None:
        """Give its first indexing a moment. Packs that this has not reached are misses."""
        self.follow(namespace)
        indexed, deadline = self._followed[namespace]
        indexed.wait(max(0.0, deadline - time.monotonic()))

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def _run(self) -> None:
        while not self._closed:
            self._wake.clear()
            with contextlib.suppress(Exception):  # Requests meet the same fault, and report it.
                self._round()
            for indexed, _ in self._followed.copy().values():
                if not self._wake.is_set():
                    indexed.set()
            self._wake.wait(_ROUND_SECONDS)

    def _round(self) -> None:
        if not self._catalog.is_complete:
            self._catalog.list_all()
        self._catalog.hear_news()
        pause = time.monotonic() + _ROUND_SECONDS
        while not self._closed and [*filter(self._catalog.read_backlog, self._followed.copy())]:
            if time.monotonic() > pause:  # The news must be heard before it goes.
                self._wake.set()
                break
        self._catalog.drop_old_news(everyones=False)
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            self._sweep()

    def _sweep(self) -> None:
        orphans = self._catalog.list_all()
        self._catalog.remove([pack for pack in self._catalog.packs() if pack.expired])
        self._catalog.drop_old_news(everyones=True)
        oldest = time.time() - CLAIM_SECONDS
        claims = self._bucket.listing("claims")
        stale = [each["path"] for each in claims if each["last_modified"].timestamp() < oldest]
        self._bucket.delete(orphans + stale)
        self._bucket.tidy()
