"""A real gateway in front of gRPC workers that say what a test tells them to."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import grpc
import httpx
from tokenizers import Tokenizer

from baton_core import wire
from baton_core.bus import Bus, Topic
from baton_core.generation import Delta, FinishReason, TokenLogprobs
from baton_core.network import LOOPBACK, free_port
from baton_core.process import Drain
from baton_core.rpc import RpcServer
from baton_core.settings import Settings
from baton_gateway import service
from baton_proto.v1 import decode_pb2_grpc, worker_pb2_grpc
from baton_proto.v1.worker_pb2 import CacheEvent, WorkerStatus
from tests.support.waiting import eventually

V32 = Path(__file__).parents[1] / "data" / "recall-v32"
TOKENIZER = Tokenizer.from_file(str(V32 / "tokenizer.json"))
EOS = TOKENIZER.token_to_id("<｜end▁of▁sentence｜>")
MODEL = "scripted"
CONTEXT = 4096

HELLO = [{"role": "user", "content": "Hello"}]


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


READ_FILE = tool("read_file", ["path"], path={"type": "string"}, limit={"type": "integer"})


def dsml(*paths, name="read_file", key="path"):
    invokes = "".join(
        f'<｜DSML｜invoke name="{name}">\n'
        f'<｜DSML｜parameter name="{key}" string="true">{path}</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n"
        for path in paths
    )
    return f"\n\n<｜DSML｜function_calls>\n{invokes}</｜DSML｜function_calls>"


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


def score(token, alternatives):
    """Made up, but different for each token, and exact in float32."""
    return TokenLogprobs(
        -1 - token / 1024, list(range(100, 100 + alternatives)), [-0.5] * alternatives, rank=token
    )


class ScriptedWorker:
    """Replies with `script`, then EOS."""

    def __init__(self, name, role="decode", model=MODEL):
        self.status = WorkerStatus(
            id=name,
            role=role,
            model=model,
            context_length=CONTEXT,
            checkpoint="script",
            supports_min_tokens=True,
            supports_caller=True,
            dp_size=1,
            page_size=16,
            pages_total=1 << 20,
            max_running=1 << 20,
        )
        self.script = "Hi there."
        self.tokens_per_delta = 1
        self.hang_after = None  # tokens
        self.fail_after = None
        self.refusal = None  # a status code and its details
        self.requests = []
        self.messages = []
        self.running = 0

    @property
    def prompt(self):
        return TOKENIZER.decode(self.requests[-1].prompt, skip_special_tokens=False)

    @property
    def prefill_peers(self):
        return [message.prefill.id for message in self.messages]

    async def start(self, port=0):
        self._rpc = RpcServer(LOOPBACK, port)
        self.port = self._rpc.port
        self.status.address = f"{LOOPBACK}:{self.port}"
        decode_pb2_grpc.add_DecodeServicer_to_server(self, self._rpc.server)
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self._rpc.server)
        await self._rpc.start()
        return self

    async def stop(self):
        await self._rpc.stop()

    async def heartbeats(self):
        while True:
            if self.status.dp_size == 1:
                self.status.replica_loads[:] = [self.status.running + self.status.waiting]
            yield self.status
            await asyncio.sleep(0.05)

    async def announce(self, nats_url, **flags):
        await (bus := Bus(Settings.load(nats_url=nats_url, **flags))).open()
        try:
            async for status in self.heartbeats():
                await bus.publish(Topic.HEARTBEAT, status)
        finally:
            await bus.publish(Topic.GOODBYE, self.status)
            await bus.close()

    async def Status(self, request, context):
        return self.status

    async def Watch(self, request, context):
        async for status in self.heartbeats():
            yield status

    async def Feed(self, request, context):
        """Stays open and silent, since each call carries its own responses."""
        await asyncio.Event().wait()

    WatchCache = Feed

    async def SnapshotCache(self, request, context):
        return CacheEvent()

    async def Generate(self, message, context):
        request = wire.request_from_wire(message)
        self.requests.append(request)
        self.messages.append(message)
        hang_after = self.hang_after  # a later change is meant for later requests
        if self.refusal:
            await context.abort(*self.refusal)
        await context.send_initial_metadata([(wire.ACCEPTED, "true")])
        self.running += 1
        try:
            for sent, delta in self._deltas(request):
                if hang_after is not None and sent >= hang_after:
                    await asyncio.Event().wait()
                if sent == self.fail_after:
                    await context.abort(grpc.StatusCode.INTERNAL, "out of order")
                yield wire.delta_to_wire(delta)
        finally:
            self.running -= 1

    def _deltas(self, request):
        script = self.script(request) if callable(self.script) else self.script
        tokens = [*(encode(script) if isinstance(script, str) else script), EOS]
        tokens = tokens[: request.max_tokens]
        ends = (count for count, token in enumerate(tokens, 1) if token in request.stop_tokens)
        tokens = tokens[: next(ends, None)]
        if request.prompt_logprobs is not None and not request.output:
            for token in request.prompt[1:]:
                yield 0, Delta(prompt_logprobs=[score(token, request.prompt_logprobs)])
        for start in range(len(request.output), len(tokens), self.tokens_per_delta):
            delta = Delta(tokens[start : start + self.tokens_per_delta], cached_tokens=1)
            if request.logprobs is not None:
                delta.logprobs = [score(token, request.logprobs) for token in delta.tokens]
            if start + self.tokens_per_delta >= len(tokens):
                stopped = tokens[-1] in request.stop_tokens
                delta.finish_reason = FinishReason.STOP if stopped else FinishReason.LENGTH
            yield start, delta


@asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


@asynccontextmanager
async def gateway(*workers, drain=None, **flags):
    """An HTTP client of a gateway that has discovered all of `workers`."""
    defaults = {
        "model_path": str(V32),
        "served_model_name": MODEL,
        "port": free_port(),
        "failover_timeout": 0.3,
        "worker_addresses": ",".join(worker.status.address for worker in workers),
    }
    settings = Settings.load(**defaults | flags)
    url = f"http://{LOOPBACK}:{settings.port}"
    expected = sum(worker.status.model == settings.model_name for worker in workers)
    async with (
        running(service.serve(settings, drain or Drain(0))) as serving,
        httpx.AsyncClient(base_url=url, timeout=60, trust_env=False, verify=False) as client,
    ):
        if settings.api_key:
            client.headers["authorization"] = f"Bearer {settings.api_keys[0]}"

        async def is_ready():
            if serving.done():
                serving.result()
            with suppress(httpx.ConnectError):
                return len((await client.get("/workers")).json()) == expected

        await eventually(is_ready)
        yield client


def frames(response):
    """The JSON of each server-sent event."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = response.text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
