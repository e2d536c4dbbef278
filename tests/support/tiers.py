"""Flags for cache tiers, and ways to empty the faster ones."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from baton_proto.v1.control_pb2 import FlushRequest
from baton_proto.v1.control_pb2_grpc import ControlStub
from tests.support.waiting import eventually

HOST = {"enable_hierarchical_cache": True, "hicache_ratio": 8}


def disk(folder, **flags):
    return {"hicache_storage_backend": "file", "hicache_storage_dir": folder} | flags


@contextmanager
def small_disk(size):
    """A file system in a mount namespace of its own, which vanishes with its one process."""
    with TemporaryDirectory() as folder:
        script = 'mount -t tmpfs -o size="$1" none "$2" && echo && exec cat'
        command = ["unshare", "--mount", "sh", "-c", script, "sh", str(size), folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            if not holder.stdout.readline():
                pytest.skip("cannot mount a file system in a namespace")
            yield Path(f"/proc/{holder.pid}/root{folder}")


def page_files(folder):
    return sorted(folder.glob("*/*.kv"))


def bytes_in(folder):
    """As `du` counts them, or by their sizes if those are more, while files come and go."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in (".", *names):
            with suppress(FileNotFoundError):
                stat = Path(parent, name).stat()
                total += max(stat.st_size, stat.st_blocks * 512)
    return total


async def until_written(pair):
    await pair.until_idle()
    engines = [worker.engine for worker in pair.workers]
    await eventually(lambda: not any(each.connector.has_pages_to_deliver for each in engines))


async def flush(pair, *tiers):
    await until_written(pair)
    for worker in pair.workers:
        await ControlStub(worker.channel).FlushCache(FlushRequest(tiers=tiers))


def hits(pair, tier):
    return sum(worker.status.tier_hit_tokens[tier] for worker in pair.workers)


async def assert_no_slot_is_held(pair):
    await until_written(pair)
    for worker in pair.workers:
        for shared in worker.engine.connector.tiers._shared.values():
            await eventually(lambda shared=shared: not any(p.in_use for p in shared.index.pools), 5)
