"""The files of docs/formats.md: as frozen, as damaged, and as a crash leaves them."""

import gzip
import os
import random
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stored_pages import NAMESPACE, content, get, held, keys_of, opened, put

from kvflow._native.disk import checksum
from kvflow.errors import StoreError
from kvflow.stores.disk import DiskStore

HERE = Path(__file__).parent
BLOCK = 4096
MIB = 1 << 20
INDEX, PAGES = "kvflow.index", "kvflow.pages"
RECORD = struct.Struct("<32s5Q4I")
FROZEN_SIZES = {1: 40, 3: 4096, 4: 5000}  # page 4 lies in two runs


def crc(data):
    return checksum(bytes(data), 0, 0)


def header(version):
    start = b"kvflow\r\n" + struct.pack("<I", version)
    return start + struct.pack("<I", crc(start))


def record_offset(slot):
    return BLOCK * (1 + slot // 46) + RECORD.size * (slot % 46)


def read_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)


def frozen_files():
    archives = (HERE / "frozen_store").iterdir()
    return {path.stem: gzip.decompress(path.read_bytes()) for path in archives}


async def filled(folder, sizes):
    async with opened(DiskStore(folder, 4 * MIB)) as store:
        await put(store, range(len(sizes)), sizes)
    return {name: bytearray(data) for name, data in read_files(folder).items()}


def test_the_checksum_is_crc32c_on_every_processor():
    assert crc(b"123456789") == 0xE3069283
    data = np.frombuffer(content(0, 100_000), np.uint8)
    for start, size in [(0, 0), (1, 7), (3, 24_575), (0, 24_576), (5, 73_737), (0, 100_000)] + [
        (0, size) for size in (4031, 4032, 4096, 32_768)
    ]:
        memory = data.ctypes.data + start, size
        assert checksum(b"key", *memory) == checksum(b"key", *memory, portable=True)
        assert checksum(b"key", *memory) == crc(b"key" + data[start : start + size].tobytes())


async def test_a_frozen_store_is_still_read(tmp_path):
    write_files(tmp_path, frozen_files())
    async with opened(DiskStore(tmp_path, MIB)) as store:
        assert await get(store, FROZEN_SIZES, list(FROZEN_SIZES.values())) == list(FROZEN_SIZES)
        assert store.usage().pages == len(FROZEN_SIZES)


async def test_the_files_are_written_as_documented(tmp_path):
    files = await filled(tmp_path, [40, 5000])
    assert files[INDEX][:BLOCK] == files[PAGES][:BLOCK] == header(1).ljust(BLOCK, b"\0")
    key, owner, page = (
        keys_of([1]).tobytes(),
        int.from_bytes(NAMESPACE[:8], "little"),
        content(1, 5000),
    )
    record = files[INDEX][record_offset(1) : record_offset(2)]
    expected = key, owner, 1, 2, 5000, 1, 2, 0, crc(key + page), crc(record[:-4])
    assert RECORD.unpack(record) == expected
    assert files[PAGES][2 * BLOCK :][:5000] == page


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({INDEX: header(2), PAGES: header(2) + b"pages"}, "version 2"),
        ({INDEX: header(7)}, "version 7"),
        ({PAGES: b"somebody's data"}, "not written by kvflow"),
        ({INDEX: content(0, 20_000), PAGES: content(1, 20_000)}, "not written by kvflow"),
        ({"thesis.tex": b"years of work"}, "thesis.tex"),
    ],
)
async def test_a_newer_or_foreign_folder_is_refused_and_left_untouched(tmp_path, files, message):
    write_files(tmp_path, files)
    tmp_path.chmod(0o755)
    modes = {path: path.stat().st_mode for path in [tmp_path, *tmp_path.iterdir()]}
    with pytest.raises(StoreError, match=message):
        await DiskStore(tmp_path, MIB).open(NAMESPACE)
    assert read_files(tmp_path) == files
    assert {path: path.stat().st_mode for path in modes} == modes


@pytest.mark.parametrize(
    ("names", "offset", "length", "lost"),
    [
        ([INDEX], 8, 1, []),
        ([INDEX, PAGES], 0, BLOCK, []),
        ([INDEX], record_offset(7) + 50, 1, [7]),
        ([INDEX], 2 * BLOCK, BLOCK, range(46, 92)),
        ([INDEX], 0, 4 * BLOCK, range(100)),
    ],
)
async def test_damage_loses_only_what_it_describes(tmp_path, names, offset, length, lost):
    files = await filled(tmp_path, [100] * 100)
    for name in names:
        files[name][offset : offset + length] = b"\x5a" * length
    write_files(tmp_path, files)
    async with opened(DiskStore(tmp_path, 4 * MIB)) as store:
        assert await get(store, range(100), 100) == sorted(set(range(100)) - set(lost))
    assert {data[:16] for data in read_files(tmp_path).values()} == {header(1)}


@pytest.mark.parametrize("name", [INDEX, PAGES])
async def test_a_store_that_lost_a_file_opens_empty(tmp_path, name):
    await filled(tmp_path, [100] * 3)
    (tmp_path / name).unlink()
    async with opened(DiskStore(tmp_path, MIB)) as store:
        assert store.usage().pages == 0
        assert await put(store, [1]) == await get(store, [1]) == [1]


@pytest.mark.parametrize(
    "wipe",
    [
        lambda data: data[:5],
        lambda data: bytes(len(data)),
        lambda data: bytes(2 * BLOCK) + data[2 * BLOCK :],
    ],
    ids=["cut inside the header", "all zeros", "zeros at the start"],
)
async def test_a_store_with_no_header_or_record_left_opens_empty(tmp_path, wipe):
    files = await filled(tmp_path, [100] * 3)
    write_files(tmp_path, {name: wipe(data) for name, data in files.items()})
    async with opened(DiskStore(tmp_path, MIB)) as store:
        assert store.usage().pages == 0
        assert await put(store, [1]) == await get(store, [1]) == [1]


def mutate(rng, files, slots):
    data = files[rng.choice([INDEX, INDEX, PAGES])]
    at, length = rng.randrange(len(data) + 1), rng.choice([1, 8, 88, 5000])
    kind = rng.randrange(10)
    if kind == 0:
        del data[max(at, 16) :]
    elif kind == 1:
        data[max(at, 16) : max(at, 16) + length] = rng.randbytes(length)
    elif kind == 2:
        data[max(at, 16) : max(at, 16)] = data[rng.randrange(len(data)) :][:length]
    else:
        # A record that lies, and yet has a right checksum.
        index = files[INDEX]
        index.extend(bytes(max(0, record_offset(slots + 1) - len(index))))
        source, target = (record_offset(rng.randrange(slots)) for _ in range(2))
        fields = list(RECORD.unpack_from(index, source))
        field = rng.randrange(9)
        top = 1 << (64 if field < 6 else 32)
        if field == 0:
            fields[0] = keys_of([rng.randrange(slots)]).tobytes()
        else:
            fields[field] = (
                rng.choice([0, -1, fields[field] + 1, rng.randrange(200), top // 2]) % top
            )
        fields[9] = crc(RECORD.pack(*fields)[:-4])
        RECORD.pack_into(index, rng.choice([source, target]), *fields)


async def test_the_reader_survives_a_fuzzer(tmp_path):
    sizes = [40, 4096, 9000] * 20
    original = await filled(tmp_path, sizes)
    served = 0
    for seed in range(int(os.environ.get("KVFLOW_FUZZ_ROUNDS", 100))):
        rng = random.Random(seed)
        files = {name: data.copy() for name, data in original.items()}
        for _ in range(rng.choice([1, 3, 30])):
            mutate(rng, files, 70)
        write_files(tmp_path, files)
        quota = rng.choice([MIB, MIB // 4])
        async with opened(DiskStore(tmp_path, quota, direct=False)) as store:
            served += len(await get(store, range(60), sizes))
            assert await put(store, range(100, 110), 9000) == await get(
                store, range(100, 110), 9000
            )
            await store.clear()
        async with opened(DiskStore(tmp_path, quota, direct=False)) as store:
            assert await held(store, range(110)) == [], seed
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= quota, seed
    assert served > 0


def test_kill_9_loses_no_complete_page_and_serves_no_wrong_byte(tmp_path):
    rounds = os.environ.get("KVFLOW_KILL_ROUNDS", "30")
    search_path = os.pathsep.join(
        filter(None, [str(HERE.parent / "support"), os.environ.get("PYTHONPATH")])
    )
    result = subprocess.run(
        [sys.executable, HERE / "killed_writer.py", tmp_path, rounds],
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 0
