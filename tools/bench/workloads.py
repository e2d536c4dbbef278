"""The models that are measured, and the requests that they are sent."""

import asyncio
import random
import subprocess
import sys
import time
from collections.abc import Callable, Coroutine
from pathlib import Path

from baton_cli.client.reply import Json, Reply
from baton_cli.client.server import Server
from tools.smollm2 import smollm2_folder

ROOT = Path(__file__).parents[2]
_PUBLISHED = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "recall": str(ROOT / "tests/data/recall-v32"),
}
# The module that writes each, and its options.
_RANDOM = {
    "mini": ["tools.random_checkpoint"],
    "mini-fp8": ["tools.random_checkpoint", "--fp8"],
    "mini-v4": ["tools.random_v4"],
    "mini-v4-fp4": ["tools.random_v4", "--weights", "fp4"],
}


def model_path(name: str) -> str:
    """A random checkpoint is written the first time that it is asked for."""
    if name == "smollm2":
        return smollm2_folder()
    if name in _PUBLISHED:
        return _PUBLISHED[name]
    folder = ROOT / "build/bench" / name
    if not (folder / "tokenizer_config.json").exists():
        writer = [sys.executable, "-m", *_RANDOM[name], "mini", str(folder)]
        subprocess.run(writer, check=True, cwd=ROOT, stdout=subprocess.DEVNULL)
    return str(folder)


def random_tokens(count: int) -> list[int]:
    return random.choices(range(1000, 30000), k=count)


def random_request(prompt: int, output: int) -> Json:
    """Fresh token ids, with which no prefix cache or drafter can help."""
    greedy = {"temperature": 0, "ignore_eos": True, "stream": True}
    return {"prompt": random_tokens(prompt), "max_tokens": output, **greedy}


async def complete(server: Server, prompt: int, output: int, **fields: object) -> Reply:
    reply = await server.generate(random_request(prompt, output) | fields)
    if reply.output_tokens != output:
        raise RuntimeError(f"{server.url} produced {reply.output_tokens} of {output} tokens")
    return reply


async def poisson_arrivals(
    send: Callable[[], Coroutine[None, None, object]], requests_per_second: float
) -> None:
    """Until it is cancelled, and however slow the answers are."""
    due = time.monotonic()
    async with asyncio.TaskGroup() as requests:
        while True:
            requests.create_task(send())
            due += random.expovariate(requests_per_second)
            await asyncio.sleep(due - time.monotonic())


def report(what: str, figure: str) -> None:
    print(f"{what:62}{figure}", flush=True)
