"""Whatever happens to the disk costs speed, and nothing else."""

import asyncio
import errno
import os
import random
import shutil
import stat
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from baton_core.errors import StartupError
from baton_core.generation import Caller, Switches
from baton_engine.cache.groups import FULL
from baton_engine.tiers import page_files as format_1
from baton_engine.tiers.disk import DiskWorker
from baton_engine.tiers.disk_jobs import PageFile, ReadPages, WritePages
from baton_engine.tiers.folder import PageFolder
from baton_engine.tiers.layout import PageShape
from tests.support.checkpoints import random_prompt
from tests.support.tiers import (
    assert_no_slot_is_held,
    bytes_in,
    disk,
    flush,
    page_files,
    until_written,
)
from tests.support.waiting import eventually
from tests.support.workers import generation, workers

PROMPT = random_prompt(150, 1)
REQUEST = generation(PROMPT, 6)
SHAPE = PageShape(heads=2, section_bytes=5000, held=range(2))


@pytest.fixture
async def warm(granite, tmp_path, monkeypatch):
    """A worker that has the prompt only on disk. `check` returns the cached tokens of a rerun."""
    monkeypatch.setattr("baton_engine.connector.prefetch.LEAST_PATIENCE_SECONDS", 60)
    async with workers(granite, prefill_workers=0, **disk(tmp_path / "kv")) as pair:
        cold = await pair.generate(generation(PROMPT, 6, switches=Switches(prefix_cache=False)))
        await pair.generate(generation(PROMPT, 1))

        async def check():
            reply = await pair.generate(REQUEST)
            assert (reply.tokens, reply.logprobs) == (cold.tokens, cold.logprobs)
            return reply.cached_tokens

        pair.check, pair.folder = check, tmp_path / "kv"
        await flush(pair, "device", "host")
        yield pair
        await assert_no_slot_is_held(pair)


def flip(path, others):
    data = bytearray(path.read_bytes())
    data[random.Random(path.name).randrange(len(data))] ^= 1
    path.write_bytes(data)


def replace_with(make):
    def damage(path, others):
        path.unlink()
        make(path)

    return damage


DAMAGE = {
    "a flipped bit": flip,
    "truncated": lambda path, others: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path, others: os.truncate(path, 0),
    "longer": lambda path, others: path.write_bytes(path.read_bytes() + b"x"),
    "half written": lambda path, others: path.write_bytes(
        path.read_bytes()[:-100].ljust(path.stat().st_size, b"\0")
    ),
    "another page": lambda path, others: path.write_bytes(others[path]),
    "another version": lambda path, others: path.write_bytes(
        path.read_bytes().replace(b"BATONKV\1", b"BATONKV\2")
    ),
    "a pipe": replace_with(os.mkfifo),
    "a link": replace_with(lambda path: path.symlink_to("../innocent")),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_file_is_a_miss_and_is_replaced(warm, damage):
    (warm.folder / "innocent").write_text("mine")
    files = page_files(warm.folder)
    contents = [path.read_bytes() for path in files]
    others = dict(zip(files, contents[1:] + contents[:1], strict=True))
    for path in files:
        DAMAGE[damage](path, others)
    assert await warm.check() == 0
    assert warm.decode.status.disk_errors == len(files)
    await flush(warm, "device", "host")
    assert [path.read_bytes() for path in files] == contents
    assert await warm.check() == 148
    assert (warm.folder / "innocent").read_text() == "mine"


async def test_the_files_are_their_owners_alone(warm):
    paths = [warm.folder, *warm.folder.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}


async def test_a_removed_folder_is_made_again(warm):
    shutil.rmtree(warm.folder)
    assert await warm.check() == 0
    await flush(warm, "device", "host")
    assert await warm.check() == 148


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EIO])
async def test_a_disk_that_refuses_writes_is_still_read(warm, code, monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    files = page_files(warm.folder)
    monkeypatch.setattr(format_1, "write_page", refuse)
    monkeypatch.setattr("baton_engine.tiers.disk.os.utime", refuse)
    await warm.generate(generation(random_prompt(150, 2), 1))
    assert await warm.check() == 148
    await until_written(warm)
    assert page_files(warm.folder) == files
    assert caplog.text.count(os.strerror(code)) == 1


async def test_a_stuck_disk_is_waited_for_once_and_used_again_when_it_recovers(warm, monkeypatch):
    is_unstuck, stat_of = threading.Event(), PageFolder.stat
    with monkeypatch.context() as patch:
        patch.setattr("baton_engine.connector.prefetch.LEAST_PATIENCE_SECONDS", 0)
        patch.setattr(PageFolder, "stat", lambda *given: is_unstuck.wait() and stat_of(*given))
        try:
            assert await warm.check() == 0
            for seed in range(2, 5):
                await warm.generate(generation(random_prompt(150, seed), 1))
            assert warm.decode.status.disk_timeouts == 1
        finally:
            is_unstuck.set()
    await flush(warm, "device", "host")
    assert await warm.check() == 148


async def test_the_folder_must_be_one(granite, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="is not a folder"):
        async with workers(granite, prefill_workers=0, **disk(tmp_path / "file")):
            pass


async def test_a_full_folder_loses_the_end_of_its_oldest_prefix_first(granite, tmp_path):
    flags = disk(tmp_path, hicache_storage_size=60 * 4224 / 1e9)  # a page takes one block
    async with workers(granite, prefill_workers=0, **flags) as pair:
        for seed in 1, 2:
            await pair.generate(generation(random_prompt(150, seed), 1))
            await flush(pair, "device", "host")
        await eventually(lambda: pair.decode.status.tier_used_bytes["disk"] > 50 * 4096)
        assert 60 <= (await pair.generate(generation(PROMPT, 1))).cached_tokens < 148


def disk_worker(folder, limit, shape=SHAPE):
    slots = np.random.default_rng(0).integers(256, size=(4, 2, 5000), dtype=np.uint8)
    return DiskWorker(PageFolder(folder, limit), {FULL: shape}, [slots], 4), slots


def test_writers_that_share_a_folder_keep_to_one_limit(tmp_path):
    limit, seen = 1_000_000, []
    (tmp_path / "notes.kv").write_text("not ours")

    def write(name):
        worker, _ = disk_worker(tmp_path, limit)
        for number in range(150):
            page = PageFile(0, f"{name}{number}".encode())
            assert worker.submit(WritePages([page])).result().succeeded == [True]
            if number % 50 == 0:
                (tmp_path / "kv-v1" / "usage").write_bytes(struct.pack("<QQ", 0, 0))
            if number % 10 == 0:
                seen.append(bytes_in(tmp_path))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, "abc"))
    assert 0.8 * limit < max(seen) <= 1.05 * limit
    assert (tmp_path / "notes.kv").exists()

    worker, _ = disk_worker(tmp_path, limit // 2)  # a start with a lower limit
    worker.submit(WritePages([])).result()
    assert bytes_in(tmp_path) <= 1.05 * limit / 2


async def test_a_sessions_files_outlast_newer_ones(granite, tmp_path):
    flags = disk(tmp_path, hicache_storage_size=100 * 4224 / 1e9)
    async with workers(granite, prefill_workers=0, **flags) as pair:
        for seed in range(1, 6):
            caller = Caller(in_session=seed == 1)
            await pair.generate(generation(random_prompt(150, seed), 1, caller=caller))
            await flush(pair, "device", "host")
        for seed, cached in (1, 148), (2, 0):
            reply = await pair.generate(generation(random_prompt(150, seed), 1))
            assert reply.cached_tokens == cached


async def test_requests_with_one_prefix_read_each_file_once(warm, monkeypatch):
    names, read = [], format_1.read_page
    monkeypatch.setattr(
        format_1, "read_page", lambda *given: names.append(given[1]) or read(*given)
    )
    assert await asyncio.gather(*(warm.check() for _ in range(4))) == [148] * 4
    assert len(names) == len(set(names)) == 148 // 4


async def test_a_lack_of_descriptors_removes_no_file(warm, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(PageFolder, "open", refuse)
        assert await warm.check() == 0
        await flush(warm, "device", "host")
    assert await warm.check() == 148


def test_a_file_of_version_1_opens(tmp_path):
    """It is written here as the manual describes it, by none of Baton's code."""
    name = f"space-0-{b'key'.hex()}.kv"
    sections = [bytes([head]) * 5000 for head in range(2)]
    (tmp_path / "kv-v1").mkdir()
    with (tmp_path / "kv-v1" / name).open("wb") as file:
        for head, section in enumerate(sections):
            seed = xxh3_64_intdigest(f"{name}/{head}".encode())
            file.write(b"BATONKV\1" + xxh3_128_digest(section, seed) + section)
    worker, slots = disk_worker(tmp_path, 10**6)
    job = ReadPages([PageFile(0, b"key", 3)], namespace="space")
    assert worker.submit(job).result().succeeded == [True]
    assert slots[3].tobytes() == b"".join(sections)
