"""What a long prompt, or a burst of bulky requests, costs a worker's other requests."""

import asyncio
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import grpc

from baton_cli.client.reply import Reply
from baton_cli.client.server import Server
from baton_core.generation import GenerationRequest, Sampling
from baton_core.rpc import open_channel
from baton_core.tasks import cancel
from baton_core.wire import request_to_wire
from baton_proto.v1.decode_pb2 import DecodeRequest
from baton_proto.v1.decode_pb2_grpc import DecodeStub
from tools.bench.services import serving
from tools.bench.workloads import model_path, random_request, random_tokens, report

_LONG = 20_000
_SHORT = 300
_CHUNK = 2048
_ROUNDS = 7
_BURST = 64
_VOCABULARY = range(49_152)
_SECRET = "only-for-this-benchmark"
_METADATA = (("authorization", f"Bearer {_SECRET}"),)


async def passing() -> None:
    for layout, prefill_workers in (("handed off", 1), ("colocated", 0)):
        flags = ["--prefill-workers", prefill_workers, "--chunked-prefill-size", _CHUNK]
        async with serving("serve", model_path("recall"), *flags) as (server, _):
            await _prefill(server, _SHORT)  # opens the link
            rounds = [await _passing_round(server) for _ in range(_ROUNDS)]
        steps, slowdown = map(statistics.median, zip(*rounds, strict=True))
        report(f"recall, {layout}: 300 tokens behind 20k, in mean steps", f"{steps:.1f}")
        report(f"recall, {layout}: the 20k then, against alone", f"{slowdown:.2f}×")


async def _passing_round(server: Server) -> tuple[float, float]:
    """The short prompt's time in steps of the long one, and how much it slows the long one."""
    alone = (await _prefill(server, _LONG)).first_token_seconds
    step = alone * _CHUNK / _LONG
    long = asyncio.create_task(_prefill(server, _LONG))
    await asyncio.sleep(alone / 3)
    short = (await _prefill(server, _SHORT)).first_token_seconds
    shared = (await long).first_token_seconds
    return short / step, shared / alone


async def _prefill(server: Server, tokens: int) -> Reply:
    prompt = random.choices(range(100, 1000), k=tokens)  # its vocabulary is small
    return await server.generate(random_request(0, 1) | {"prompt": prompt})


async def bursts() -> None:
    """The bulky requests go straight to the worker's gRPC API, past the gateway's limits."""
    flags = ["--prefill-workers", 0, "--mesh-secret", _SECRET]
    async with serving("serve", model_path("smollm2"), *flags) as (server, _):
        [worker] = await server.call("/workers")
        async with open_channel(worker["address"]) as channel:
            for name, request in _bulky_requests():
                pause = await _longest_pause(channel, request_to_wire(request))
                report(f"smollm2: longest pause beside {_BURST} × {name}", f"{pause:.2f} s")


def _bulky_requests() -> Iterator[tuple[str, GenerationRequest]]:
    plain = GenerationRequest("bulky", random_tokens(2), 16)
    yield "nothing bulky", plain
    bias = Sampling(logit_bias=dict.fromkeys(_VOCABULARY, 1.0))
    yield "49k logit_bias", replace(plain, sampling=bias)
    yield "49k stop tokens", replace(plain, stop_tokens=frozenset(_VOCABULARY[1:]), min_tokens=16)
    yield "20 top logprobs", replace(plain, logprobs=20, prompt_logprobs=20)


async def _longest_pause(channel: grpc.aio.Channel, bulky: DecodeRequest) -> float:
    stub = DecodeStub(channel)

    async def generate(message: DecodeRequest, arrivals: list[float]) -> None:
        async for _ in stub.Generate(message, metadata=_METADATA):
            arrivals.append(time.perf_counter())

    arrivals: list[float] = []
    endless = request_to_wire(GenerationRequest("bystander", random_tokens(8), 4000))
    bystander = asyncio.create_task(generate(endless, arrivals))
    await asyncio.sleep(1)
    await asyncio.gather(*(generate(bulky, []) for _ in range(_BURST)))
    await cancel([bystander])
    return max(after - before for before, after in pairwise(arrivals))


if __name__ == "__main__":
    asyncio.run(passing())
    asyncio.run(bursts())
