import random

import numpy as np
import pytest
from rigs import FULL, prompt, rig, state_of_one_page, windowed
from view_bytes import read_view, synchronize

import kvflow

HYBRID = [FULL, windowed(9, 2), state_of_one_page(4)]


async def prefilled(manager, engine, lengths, max_new_tokens=40):
    rows = [prompt(number + 1, length) for number, length in enumerate(lengths)]
    caches = [await manager.acquire(row, max_new_tokens=max_new_tokens) for row in rows]
    for cache, row in zip(caches, rows, strict=True):
        await engine.feed(cache, row)
    return caches, rows


async def release(caches):
    for cache in caches:
        await cache.release_resources()


def check_tables(batch, counts, layer, padded, packed):
    lengths = [cache.committed_tokens + n for cache, n in zip(batch.caches, counts, strict=True)]
    for tables in (padded, packed):
        assert tables.lengths[: len(batch)].tolist() == lengths
        assert not tables.lengths[len(batch) :].any()
        assert not tables.write_slots[sum(counts) :].any()
    for row, (cache, length) in enumerate(zip(batch.caches, lengths, strict=True)):
        table = cache.page_table(layer).tolist()
        assert padded.page_table[row].tolist() == table + [0] * (
            padded.page_table.shape[1] - len(table)
        )
        blocks = 1 if layer == 2 else -(-length // 4)
        assert (
            packed.indices[packed.indptr[row] : packed.indptr[row + 1]].tolist() == table[:blocks]
        )
        assert packed.last_page_lengths[row] == (length - 1) % 4 + 1
    assert not padded.page_table[len(batch) :].any()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fixed", [False, True])
async def test_tables_follow_rows_that_join_leave_and_grow(device_name, fixed, seed):
    rng, addresses, rows = random.Random(seed), set(), {}

    def tables(layer, form):
        if not fixed:
            return batch.tables(layer, form)
        views = batch.tables(layer, form, on_device=True)
        synchronize(views.positions)
        addresses.add((layer, form, views.write_slots.address))
        fields = [field.name for field in views.__attrs_attrs__]
        return type(views)(*(read_view(getattr(views, name)) for name in fields))

    async with rig(*HYBRID, block=4, pages=600, draft_tokens=3, device=device_name) as (
        manager,
        engine,
    ):
        batch = manager.batch(max_rows=5, max_length=200) if fixed else manager.batch()
        for _ in range(40):
            if len(batch) < 5 and rng.random() < 0.4:
                tokens = prompt(rng.randint(1, 2), rng.randint(1, 30))
                cache = await manager.acquire(tokens, max_new_tokens=160)
                rows[cache] = tokens + [rng.randint(0, 1) for _ in range(170)]
                batch.add(cache)
            elif len(batch) and rng.random() < 0.2:
                batch.remove(cache := rng.choice(batch.caches))
                await cache.release_resources()
            counts = [rng.randint(1, 4) for _ in batch.caches]
            accepted = [rng.randint(1, count) for count in counts]
            steps = [(rows[cache], cache.committed_tokens) for cache in batch.caches]
            counts = [
                n if cache.state == "decode" else a
                for cache, n, a in zip(batch.caches, counts, accepted, strict=True)
            ]
            await batch.reserve(counts)
            for layer in rng.sample(range(3), 2):
                packed, padded = tables(layer, "indptr"), tables(layer, "padded")
                check_tables(batch, counts, layer, padded, packed)
            inputs = [row[: at + n] for (row, at), n in zip(steps, counts, strict=True)]
            engine.forward_batch(batch, inputs, accepted=accepted)
            kept = [
                token
                for (row, at), n in zip(steps, accepted, strict=True)
                for token in row[at : at + n]
            ]
            await batch.commit(kept, accepted)
            manager.audit()
        assert len(addresses) == (6 if fixed else 0)
        await release(batch.caches)


async def test_a_step_can_start_before_the_last_ones_tokens_are_known(device_name):
    async with rig(device=device_name) as (manager, engine):
        caches, rows = await prefilled(manager, engine, [14, 30])
        batch, waiting = manager.batch(caches), []
        for step in range(4):
            rows = [[*row, step] for row in rows]
            await batch.reserve(1)
            engine.forward_batch(batch, rows)
            waiting.append(await batch.advance())
        with pytest.raises(kvflow.InvalidArgumentError, match="earlier step"):
            waiting[1].supply([1, 1])
        waiting[0].supply([0, 0])
        assert [await manager.probe(row) for row in rows] == [0, 16]
        await caches[0].release_resources()
        waiting[1].supply([1, 1])
        assert [await manager.probe(row) for row in rows] == [15, 32]
        caches[1].cancel()
        await release(caches)
        assert [await engine.serve(row) for row in rows] == [15, 32]


async def test_a_row_that_commits_nothing_does_not_take_its_neighbours_token_for_a_late_one():
    async with rig(block=4) as (manager, engine):
        caches, (first, late) = await prefilled(manager, engine, [3, 3])
        alone, both = manager.batch(caches[1:]), manager.batch(caches)
        await alone.reserve(1)
        engine.forward_batch(alone, [[*late, 6]])
        pending = await alone.advance()
        await caches[0].reserve(1)
        engine.forward(caches[0], [*first, 5])
        await both.commit([5], counts=[1, 0])
        await caches[1].commit([])
        pending.supply([6])
        await release(caches)
        assert [await engine.serve([*late, token, 0]) for token in (5, 6)] == [3, 4]


async def test_a_row_that_ends_during_a_step_is_skipped_and_then_refused():
    async with rig() as (manager, engine):
        caches, rows = await prefilled(manager, engine, [5, 6, 7])
        batch = manager.batch(caches)
        await batch.reserve(1)
        engine.forward_batch(batch, [[*row, n] for n, row in enumerate(rows)])
        caches[1].cancel()
        await batch.commit(np.arange(3))
        engine.check(caches[2], [*rows[2], 2])
        with pytest.raises(kvflow.InvalidStateError, match=r"row 1.*released"):
            await batch.reserve(1)
        await release(caches)
        assert await engine.serve([*rows[2], 2, 0]) == 8


async def test_a_batch_changes_every_row_or_none():
    async with rig(pages=5, admission="max_utilization") as (manager, engine):
        caches, _ = await prefilled(manager, engine, [15, 15])
        batch = manager.batch(caches)
        with pytest.raises(kvflow.OutOfPagesError):
            await batch.reserve(20)
        assert [len(cache.page_table(0)) for cache in caches] == [1, 1]
        await batch.reserve([2, 1])
        with pytest.raises(kvflow.InvalidArgumentError, match="row 1"):
            await batch.commit([1, 2, 3, 4], 2)
        assert [cache.committed_tokens for cache in caches] == [15, 15]
        await release(caches)


async def test_rows_that_only_decode_are_put_back_when_another_is_refused():
    def positions():
        tables = batch.tables(0)
        return tables.lengths.tolist(), [cache.committed_tokens for cache in caches]

    async with rig(pages=5, admission="max_utilization") as (manager, engine):
        caches, rows = await prefilled(manager, engine, [3, 4, 5], max_new_tokens=70)
        batch = manager.batch(caches)
        for step in range(4):
            before = positions()
            for count, error in ((99, kvflow.RequestTooLargeError), (60, kvflow.OutOfPagesError)):
                with pytest.raises(error):
                    await batch.reserve([1, count, 1])
                assert positions() == before
            await batch.reserve(1)
            reserved = positions()
            with pytest.raises(kvflow.InvalidArgumentError, match="row 1"):
                await batch.commit([7, 7, 7, 7], [1, 2, 1])
            assert positions() == reserved
            rows = [[*row, step] for row in rows]
            engine.forward_batch(batch, rows)
            await batch.commit([step] * 3)
        await release(caches)
        assert [await engine.serve([*row, 0]) for row in rows] == [7, 8, 9]
