"""The share of the CPU that the gateway and the transport take from a batch of 16 requests.

Run it with `python -m`, and any models. Every thread of every process counts but those that run
steps, so the figure also holds the scheduler and the brokers.
"""

import asyncio
import json
import os
import random
import sys

import psutil

from tools.bench.services import serving
from tools.smollm2 import smollm2_folder

REQUESTS = 16
PROMPT = 128
OUTPUT = 64
ROUNDS = 2


def thread_seconds(mesh: psutil.Process) -> dict[int, float]:
    family = [mesh, *mesh.children(recursive=True)]
    return {t.id: t.user_time + t.system_time for member in family for t in member.threads()}


async def measure(model: str) -> float:
    async with serving("serve", model) as (server, mesh):

        async def batch() -> None:
            body = {"max_tokens": OUTPUT, "temperature": 0, "ignore_eos": True, "stream": True}
            prompts = [random.choices(range(1000, 30000), k=PROMPT) for _ in range(REQUESTS)]
            await asyncio.gather(*(server.generate(body | {"prompt": each}) for each in prompts))

        await server.generate({"prompt": [1000], "max_tokens": 2})
        before = thread_seconds(mesh)
        for _ in range(ROUNDS):
            await batch()
        spent = sorted(now - before.get(id, 0) for id, now in thread_seconds(mesh).items())
    stepping = len(os.sched_getaffinity(0))  # the busiest threads, one for each core
    return sum(spent[:-stepping]) / sum(spent)


if __name__ == "__main__":
    for name in sys.argv[1:] or [smollm2_folder()]:
        print(json.dumps({"model": name, "share": round(asyncio.run(measure(name)), 4)}))
