"""Sampled requests through a mesh that is struck again and again, against their undisturbed runs.

Run as a module, this is the long version: `python -m tests.mesh.chaos [REQUESTS FAULTS SEED]`.
"""

import asyncio
import json
import os
import random
import shutil
import signal
import stat
import sys
import time
from collections import Counter
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from baton_core.tasks import first_of
from tests.mesh.cluster import ADMIN_KEY, Cluster
from tests.support.checkpoints import RECALL, random_prompt
from tests.support.mesh import followers
from tests.support.tiers import bytes_in, page_files, small_disk
from tests.support.waiting import eventually
from tools.recall_model.task import draw_case

FLAGS = (
    *("--deterministic", "--cpu-threads", 1),
    # Each prompt crosses in several chunks, and the cache is small enough to evict and preempt.
    *("--chunked-prefill-size", 96, "--min-handoff-tokens", 32, "--max-total-tokens", 3072),
    *("--log-level", "warning"),
)
EAGLE = "--speculative-algorithm", "EAGLE"
WORKERS = [
    ("prefill", "--tp-size", 2, "--attn-cp-size", 2),
    ("decode", "--tp-size", 2, "--dp-size", 2, "--enable-dp-attention"),
    ("decode",),
]
WORDS = {"type": "array", "items": {"enum": ["OWL", "FOX", "ELK", 7, 42]}, "minItems": 12}
SCHEMA = {"type": "object", "properties": {"words": WORDS}, "required": ["words"]}
DISK_BYTES = 12_000_000  # less than the prompts take, so that files are evicted
UNDISTURBED = {"prefix_cache": False, "handoff": False}


@dataclass
class Job:
    path: str
    body: dict
    gateway: int
    leaves_after: float | None  # seconds
    result: dict | None = None


def draw_job(rng):
    """Few enough tables that prompts meet in the caches."""
    case = draw_case(rng.randrange(300), thinking=rng.random() < 0.5, pairs=rng.choice([32, 64]))
    body = {"seed": rng.getrandbits(63), "temperature": rng.uniform(0.7, 2), "max_tokens": 64}
    body |= {"return_token_ids": True, "prompt_cache_key": rng.choice([None, f"{case.key}"])}
    chat = {"messages": case.messages, "reasoning_effort": "high" if case.thinking else "none"}
    text = {"prompt": case.prompt, "ignore_eos": True}
    json_schema = {"type": "json_schema", "json_schema": {"name": "words", "schema": SCHEMA}}
    body |= rng.choice(
        [
            chat | {"tools": case.tools},
            chat | {"tools": case.tools, "tool_choice": "required", "temperature": 4},
            chat | {"response_format": json_schema, "reasoning_effort": "none", "logprobs": True},
            text | {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
            text | {"top_k": 20, "top_p": 0.9, "n": 2, "max_tokens": 40},
            text | {"echo": True, "logprobs": 1},
        ]
    )
    path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    return _job(path, body, rng)


def draw_token_job(rng):
    """For a random checkpoint. High temperatures and tiny vocabularies get its drafts accepted."""
    prompt = random_prompt(150, rng.randrange(10)) + random_prompt(rng.randrange(1, 150))
    body = {"prompt": prompt, "seed": rng.getrandbits(63), "max_tokens": 64, "ignore_eos": True}
    body |= {"return_token_ids": True, "temperature": rng.uniform(0.7, 5)}
    body |= rng.choice(
        [
            {"logit_bias": {7: 30, 8: 30, 9: 30}, "logprobs": 1},
            {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
            {"top_k": 20, "top_p": 0.9, "n": 2, "max_tokens": 40},
            {"echo": True, "logprobs": 1},
        ]
    )
    return _job("/v1/completions", body, rng)


def _job(path, body, rng):
    return Job(path, body, rng.randrange(2), rng.expovariate(2) if rng.random() < 0.05 else None)


async def read(cluster, job, switches, tally):
    """All that the client was told, whichever way the chunks cut it."""
    told = {}

    def add(name, piece):
        if isinstance(piece, dict):
            for key, value in piece.items():
                add(f"{name}.{key}", value)
        elif piece:
            told[name] = told[name] + piece if name in told else piece

    async with aclosing(cluster.chunks(job.path, job.body | switches, job.gateway)) as chunks:
        async for chunk in chunks:
            assert "error" not in chunk, chunk
            for choice in chunk["choices"]:
                index, account = choice.pop("index"), choice.pop("baton", {})
                for call in choice.get("delta", {}).pop("tool_calls", []):
                    add(f"{index}.call{call['index']}", call["function"])
                add(index, choice)
                tally.update({k: v for k, v in account.items() if k not in ("worker", "dp_rank")})
    assert "0.finish_reason" in told
    return told


def is_writing_a_page(process):
    """psutil leaves out the files of another mount namespace."""
    with suppress(FileNotFoundError):
        links = Path(f"/proc/{process.pid}/fd").iterdir()
        pages = (link for link in links if link.readlink().suffix == ".kv")
        return any(link.lstat().st_mode & stat.S_IWUSR for link in pages)
    return False


class Chaos:
    """Each fault waits until its victim is at work, and ends by starting the replacement."""

    def __init__(self, cluster, rng, folder=None):
        self.cluster, self.rng, self.folder = cluster, rng, folder
        self.prefill, self.wide, narrow = cluster.workers
        self.decoders = [self.wide, narrow]
        self.traffic = []
        self.tally = Counter()
        self.disk_errors = {}

    async def kill_decode(self):
        await self._end(await self._generating(*self.decoders), signal.SIGKILL)

    async def kill_decode_rank(self):
        followers((await self._generating(self.wide)).process)[0].kill()
        await self.wide.restart()

    async def freeze_decode(self):
        await self._freeze(await self._generating(*self.decoders))

    async def freeze_decode_rank(self):
        followers((await self._generating(self.wide)).process)[0].suspend()
        await self.wide.restart()

    async def drain_decode(self):
        assert await self._end(await self._generating(*self.decoders), signal.SIGTERM) == 0

    async def kill_decode_mid_transfer(self):
        await self._sending()
        await self._end(self.rng.choice(self.decoders), signal.SIGKILL)

    async def kill_prefill_mid_transfer(self):
        await self._end(await self._sending(), signal.SIGKILL)

    async def kill_prefill_rank(self):
        followers((await self._sending()).process)[0].kill()
        await self.prefill.restart()

    async def freeze_prefill(self):
        await self._freeze(await self._sending())

    async def drain_prefill(self):
        assert await self._end(await self._sending(), signal.SIGTERM) == 0

    async def drain_gateway(self):
        await self._generating(*self.decoders)
        assert await self._end(self.cluster.gateways[1], signal.SIGTERM) == 0

    async def restart_nats(self):
        await self._outage(self.cluster.nats)

    async def restart_redis(self):
        await self._outage(self.cluster.redis)

    async def cancel_many(self):
        await self._generating(*self.decoders)
        for task in self.traffic[::2]:
            task.cancel()

    async def kill_during_write(self):
        """It is stopped again and again, until it has a page's file open for writing."""
        worker = self.rng.choice(self.cluster.workers)
        while not all(task.done() for task in self.traffic):
            worker.process.suspend()
            await asyncio.sleep(0.001)
            if is_writing_a_page(worker.process):
                self.tally["kills during a write"] += 1
                break
            worker.process.resume()
            await asyncio.sleep(0.002)
        await self._end(worker, signal.SIGKILL)

    async def flip_bytes(self):
        """Each worker then has to go to the disk for what it had in memory."""
        await self._generating(*self.decoders)
        for path in (*page_files(self.folder)[::2], self.folder / "kv-v1" / "usage"):
            with suppress(FileNotFoundError), path.open("r+b") as file:
                place = self.rng.randrange(max(path.stat().st_size, 1))
                byte = os.pread(file.fileno(), 1, place) or b"0"
                os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), place)
        await self._forget_all_but_disk()

    async def fill_disk(self):
        filler = self.folder.parent / "filler"
        with pytest.raises(OSError, match="No space left"), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        await self._forget_all_but_disk()
        await asyncio.wait(self.traffic)
        filler.unlink()

    async def remove_folder(self):
        await self._generating(*self.decoders)
        shutil.rmtree(self.folder, ignore_errors=True)  # the workers go on writing
        await self._forget_all_but_disk()

    async def _forget_all_but_disk(self):
        url = f"{self.cluster.url()}/flush_cache?tier=device&tier=host"
        headers = {"authorization": f"Bearer {ADMIN_KEY}"}
        (await self.cluster.http.post(url, headers=headers)).raise_for_status()

    async def watch_disk(self):
        while True:
            used = await asyncio.to_thread(bytes_in, self.folder)
            self.tally["most bytes on disk"] = max(self.tally["most bytes on disk"], used)
            assert used <= 1.05 * DISK_BYTES
            for status in (await self.cluster.statuses()).values():
                self.disk_errors[status["id"]] = status["disk_errors"]
            self.tally["disk errors"] = sum(self.disk_errors.values())
            await asyncio.sleep(0.5)

    async def _end(self, service, how):
        service.process.send_signal(how)
        return await service.restart()

    async def _freeze(self, worker):
        worker.process.suspend()
        try:
            await asyncio.sleep(8)
        finally:
            worker.process.resume()

    async def _outage(self, broker):
        await self._generating(*self.decoders)
        broker.stop()
        await asyncio.sleep(7)  # longer than a heartbeat counts for
        broker.start()

    async def _generating(self, *candidates):
        """Most of its requests are past their prompts, and it is drawing tokens."""
        return await self._at_work(self.rng.choice(candidates), "verify_steps")

    async def _sending(self):
        return await self._at_work(self.prefill, "kv_bytes_sent")

    async def _at_work(self, worker, counter):
        before = (await eventually(lambda: self.cluster.status_of(worker)))[counter]

        async def has_moved():
            if all(task.done() for task in self.traffic):
                self.tally["faults that found no work"] += 1
                return True
            status = await self.cluster.status_of(worker)
            return status and status["running"] and status[counter] > before

        await eventually(has_moved, 300)
        return worker

    async def strike(self, fault, jobs):
        """Most of the jobs start at once. The rest come while the mesh is short of a part."""

        async def send(job, delay):
            await asyncio.sleep(delay)
            try:
                async with asyncio.timeout(job.leaves_after):
                    job.result = await read(self.cluster, job, {"baton": {}}, self.tally)
            except TimeoutError:
                assert job.leaves_after is not None

        delays = [0 if i < 0.6 * len(jobs) else self.rng.uniform(0, 6.5) for i in range(len(jobs))]
        self.traffic = [asyncio.create_task(send(*each)) for each in zip(jobs, delays, strict=True)]
        await fault(self)
        await asyncio.wait(self.traffic)
        for task in self.traffic:
            if not task.cancelled():
                task.result()
        await self.cluster.until_whole()
        await eventually(self._holds_nothing, 30)

    async def _holds_nothing(self):
        workers = (await self.cluster.statuses()).values()
        held = (w["pages_in_use"] or w["running"] or w["waiting"] for w in workers)
        return len(workers) == len(WORKERS) and not any(held)


FAULTS = [
    *(Chaos.kill_decode, Chaos.kill_decode_rank, Chaos.freeze_decode, Chaos.freeze_decode_rank),
    *(Chaos.kill_prefill_mid_transfer, Chaos.kill_decode_mid_transfer, Chaos.kill_prefill_rank),
    *(Chaos.freeze_prefill, Chaos.restart_nats, Chaos.restart_redis, Chaos.cancel_many),
    *(Chaos.drain_decode, Chaos.drain_prefill, Chaos.drain_gateway),
]
DISK_FAULTS = [Chaos.kill_during_write, Chaos.flip_bytes, Chaos.fill_disk, Chaos.remove_folder]


async def run_with_tiers(requests, faults, seed, model=RECALL, flags=EAGLE, draw=draw_job):
    """All the workers share a folder, on a file system of its own that can be filled."""
    with small_disk(2 * DISK_BYTES) as disk:
        tiers = "--hicache-storage-backend", "file", "--hicache-storage-dir", disk / "kv"
        tiers += "--hicache-storage-size", DISK_BYTES / 1e9
        return await run(requests, faults, seed, model, (*flags, *tiers), draw, disk / "kv")


async def run(requests, faults, seed, model=RECALL, flags=EAGLE, draw=draw_job, folder=None):
    """Raises if any reply fails or differs, or a page leaks. Returns counts of what happened."""
    rng = random.Random(seed)
    jobs = [draw(rng) for _ in range(requests)]
    async with Cluster(model, *FLAGS, *flags, workers=WORKERS, gateways=2) as cluster:
        chaos = Chaos(cluster, rng, folder)

        async def strike_all():
            for number, fault in enumerate(faults):
                print(f"{time.strftime('%T')} {number + 1}: {fault.__name__}", file=sys.stderr)
                await chaos.strike(fault, jobs[number :: len(faults)])

        await first_of(strike_all(), *([chaos.watch_disk()] if folder else []))
        room = asyncio.Semaphore(16)

        async def compare(job):
            async with room:
                undisturbed = await read(cluster, job, {"baton": UNDISTURBED}, Counter())
            assert job.result == undisturbed, job.body

        finished = [job for job in jobs if job.result]
        await asyncio.gather(*map(compare, finished))
    return {"equal": len(finished), "cancelled": requests - len(finished), **chaos.tally}


if __name__ == "__main__":
    requests, count, seed = map(int, sys.argv[1:] or (2000, 50, 0))
    faults = ((FAULTS + DISK_FAULTS) * count)[:count]
    random.Random(seed).shuffle(faults)
    print(json.dumps(asyncio.run(run_with_tiers(requests, faults, seed))), file=sys.stderr)
