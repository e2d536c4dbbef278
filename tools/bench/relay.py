"""How many tokens one gateway relays from a worker that only emits them. Run it with `python -m`.

Each step gives every stream one token. A gateway that falls behind puts several in one event, so
both tokens and events are counted.
"""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path

import uvloop
from tokenizers import Tokenizer

from baton_core.endpoint import WorkerEndpoint
from baton_core.prefixes import CacheJournal
from baton_core.process import Drain
from baton_core.rpc import Context
from baton_core.settings import Settings
from baton_core.tasks import cancel
from baton_core.wire import ACCEPTED
from baton_proto.v1 import decode_pb2_grpc
from baton_proto.v1.decode_pb2 import DecodeRequest, DecodeResponse, FeedRequest, FeedResponse
from baton_proto.v1.worker_pb2 import WorkerStatus
from tools.bench.services import address_of, cpu_seconds, raw_post, serving

MODEL = Path(__file__).parents[2] / "tests" / "data" / "recall-v32"
STREAMS = 256
SECONDS = 5
WORD = "OWL"  # one token
TOOL = {"type": "function", "function": {"name": "report"}}  # so that the parser looks for calls
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "tools": [TOOL], "stream": True}


class Emitter(decode_pb2_grpc.DecodeServicer):
    name = "baton.v1.Decode"

    def __init__(self, tokens_per_second: float) -> None:
        self._step_seconds = STREAMS / tokens_per_second
        self._tokens = Tokenizer.from_file(str(MODEL / "tokenizer.json")).encode(WORD).ids[-1:]
        self.running: set[str] = set()

    def status(self) -> WorkerStatus:
        return WorkerStatus(
            context_length=1 << 20,
            dp_size=1,
            max_running=STREAMS,
            replica_loads=[len(self.running)],
        )

    def is_idle(self) -> bool:
        return not self.running

    async def Generate(
        self, request: DecodeRequest, context: Context
    ) -> AsyncIterator[DecodeResponse]:
        await context.send_initial_metadata([(ACCEPTED, "true")])
        self.running.add(request.id)
        try:
            yield await asyncio.Future()
        finally:
            self.running.remove(request.id)

    async def Feed(self, request: FeedRequest, context: Context) -> AsyncIterator[FeedResponse]:
        """Like a real worker, it merges the steps that it took while the feed was full."""
        start = time.monotonic()
        sent = 0
        while True:
            steps = max(int((time.monotonic() - start) / self._step_seconds) - sent, 1)
            tokens = self._tokens * steps
            sent = sent + steps
            yield FeedResponse(
                responses=[DecodeResponse(id=i, tokens=tokens) for i in self.running]
            )
            await asyncio.sleep(start + (sent + 1) * self._step_seconds - time.monotonic())


class Reader(asyncio.Protocol):
    """Counts at far less cost than an HTTP client, which shares the machine."""

    events = tokens = 0

    def data_received(self, data: bytes) -> None:
        self.events += data.count(b"data: {")
        self.tokens += data.count(WORD.encode())


async def measure(offered: float) -> dict[str, float]:
    emitter = Emitter(offered)
    settings = Settings.load(model_path=str(MODEL))
    endpoint = WorkerEndpoint(settings, "decode", Drain(0))
    decode_pb2_grpc.add_DecodeServicer_to_server(emitter, endpoint.rpc.server)
    emitting = asyncio.create_task(endpoint.serve(emitter, CacheJournal()))
    worker = endpoint.identity.address
    async with serving("gateway", MODEL, "--worker-addresses", worker) as (server, gateway):
        await asyncio.sleep(1)  # for its feed to open
        readers = [await _open_stream(*address_of(server)) for _ in range(STREAMS)]
        while not all(reader.events for reader in readers):  # noqa: ASYNC110
            await asyncio.sleep(0.1)

        def totals() -> list[float]:
            events = sum(r.events for r in readers)
            tokens = sum(r.tokens for r in readers)
            return [time.monotonic(), tokens, events, cpu_seconds(gateway)]

        before = totals()
        await asyncio.sleep(SECONDS)
        seconds, *counts = (now - then for now, then in zip(totals(), before, strict=True))
    await cancel([emitting])
    tokens, events, cores = (each / seconds for each in counts)
    return {"offered": offered, "tokens": tokens, "events": events, "cores": cores}


async def _open_stream(host: str, port: int) -> Reader:
    transport, reader = await asyncio.get_running_loop().create_connection(Reader, host, port)
    transport.write(raw_post("/v1/chat/completions", CHAT))
    return reader


if __name__ == "__main__":
    for rate in map(float, sys.argv[1:] or (10_000, 30_000)):
        print(json.dumps({name: round(x, 2) for name, x in uvloop.run(measure(rate)).items()}))
