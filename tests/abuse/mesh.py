"""A real `baton serve` with a bystander's streams, and what a load does to the two."""

import asyncio
import json
import random
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import count

import httpx
import psutil

from baton_core.checkpoint import locate, read_json
from baton_core.network import free_port
from tests.gateway.harness import running
from tests.support.mesh import serve
from tests.support.waiting import eventually

MIB = 1 << 20
PAUSE_SECONDS = 1
REFUSAL_SECONDS = 2
KEPT_MIB = 100
PEAK_MIB = 2048
_SETTLING_SECONDS = 65  # a worker keeps a compiled grammar for a minute
_CONTEXTS_CACHED = 4  # room for six clients' long prompts; in a full cache, anyone must queue


@dataclass
class Trial:
    """Times are given by the clock, and as the CPU time of the busiest service, which a busy
    machine does not stretch. Memory is that of all processes, above its level before any load."""

    name: str
    outcomes: list = field(default_factory=list)
    pause: float = 0
    cpu_pause: float = 0
    wait: float = 0  # of a prompt that needs the prefill worker, for its first token
    gateway_cpu: float = 0
    restarts: int = 0
    peak_mib: float = 0
    kept_mib: float = 0

    @property
    def refusal(self):
        refusals = [each.seconds for each in self.outcomes if each.status not in (None, 200)]
        return max(refusals, default=0)

    def faults(self, clock, *, times_refusals=False):
        """`clock` is "wall", "cpu", or None to leave time unjudged."""
        pause = 0
        refusal = 0
        if clock == "wall":
            pause = self.pause
            refusal = self.refusal
        elif clock == "cpu":
            pause = self.cpu_pause
            refusal = min(self.refusal, self.gateway_cpu)
        errors = {each.message for each in self.outcomes if (each.status or 0) >= 500}
        checks = {
            f"the server failed: {errors}": errors,
            "a service restarted": self.restarts,
            "the bystander paused": pause > PAUSE_SECONDS,
            "a refusal was slow": times_refusals and refusal > REFUSAL_SECONDS,
            "memory was kept": self.kept_mib > KEPT_MIB,
            "memory passed its cap": self.peak_mib > PEAK_MIB,
        }
        return [fault for fault, is_found in checks.items() if is_found]

    def __str__(self):
        statuses = [str(each.status or "left") for each in self.outcomes]
        counts = ", ".join(f"{statuses.count(each)} × {each}" for each in sorted(set(statuses)))
        message = next((each.message for each in self.outcomes if each.message), "")
        return (
            f"{self.name}\n    {counts} in {max(each.seconds for each in self.outcomes):.2f} s, "
            f"{sum(each.size for each in self.outcomes) / MIB:.1f} MiB; "
            f"refused in {self.refusal:.2f} s; pause {self.pause:.2f} s "
            f"({self.cpu_pause:.2f} CPU); wait {self.wait:.2f} s; {self.restarts} restarts; "
            f"memory {self.peak_mib:+.0f} MiB at most, {self.kept_mib:+.0f} after"
            + (f"\n    {message}" if message else "")
        )


class Mesh:
    def __init__(self, http, command, grpc_port, vocabulary, context):
        self.http = http
        self.grpc_port = grpc_port
        self.vocabulary = vocabulary
        self.context = context
        self._command = command
        self._last_token_at = time.monotonic()
        self._trial = Trial("")
        self._streams = 0

    async def warm_up(self):
        """Fills the KV caches too, which take their memory as they fill, and would seem to leak."""
        rng = random.Random(0)
        for _ in range(_CONTEXTS_CACHED * self.context // 256):
            body = {"prompt": rng.choices(range(self.vocabulary), k=256), "max_tokens": 1}
            (await self.http.post("/v1/completions", json=body)).raise_for_status()
        await self._two_more_streams()
        self._services = await self._find_services()
        self._memory = self.memory()

    async def try_load(self, load):
        await self._two_more_streams()  # building the load has held this process up
        trial = self._trial = Trial(load.name)
        gateway_cpu = self._cpu_times()[0]
        async with running(self._watch(trial)):
            trial.outcomes = await load.run(self)
            trial.gateway_cpu = self._cpu_times()[0] - gateway_cpu
            await self._two_more_streams()
            await eventually(self._has_only_the_bystander)
            with suppress(TimeoutError):
                await eventually(lambda: self._has_released(trial), _SETTLING_SECONDS)
        self._trial = Trial("")
        services = await self._find_services()
        trial.restarts = len(set(self._services) - set(services))
        self._services = services
        self._memory += trial.kept_mib if trial.kept_mib > KEPT_MIB else 0  # to report it once
        return trial

    def memory(self):
        """In MiB. It leaves out mapped files, which the kernel reads and drops as it likes."""
        total = 0
        for process in self._command.family():
            with suppress(psutil.NoSuchProcess):
                pages = process.memory_info()
                total += pages.rss - pages.shared
        return total / MIB

    async def stand_by(self):
        """Free text, which must be the same each time, and then JSON of a schema that is new."""
        text = {"prompt": "Hello", "ignore_eos": True, "max_tokens": 48}
        expected = await self._stream(text)
        for number in count():
            assert await self._stream(text) == expected, "the bystander's answer changed"
            schema = {"const": {"number": number}}
            await self._stream({"prompt": "JSON:", "guided_json": schema, "max_tokens": 4})

    async def keep_arriving(self):
        body = {"prompt": list(range(50, 350)), "max_tokens": 1, "baton": {"prefix_cache": False}}
        while True:
            started = time.monotonic()
            reply = await self.http.post("/v1/completions", json=body)
            assert reply.status_code == 200, f"a newcomer got {reply.text}"
            self._trial.wait = max(self._trial.wait, time.monotonic() - started)
            await asyncio.sleep(0.5)

    async def _stream(self, body):
        tokens = []
        body = body | {"stream": True, "temperature": 0, "return_token_ids": True}
        async with self.http.stream("POST", "/v1/completions", json=body) as reply:
            assert reply.status_code == 200, f"the bystander got {await reply.aread()}"
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    assert '"choices"' in line, f"the bystander got {line}"
                    tokens += json.loads(line[6:])["choices"][0]["token_ids"]
                    now = time.monotonic()
                    self._trial.pause = max(self._trial.pause, now - self._last_token_at)
                    self._last_token_at = now
        self._streams += 1
        return tokens

    async def _two_more_streams(self):
        streams = self._streams
        await eventually(lambda: self._streams >= streams + 2, 300)

    async def _watch(self, trial):
        last_token_at = None
        spent = []
        for tick in count():
            if last_token_at != self._last_token_at:
                last_token_at = self._last_token_at
                spent = self._cpu_times()
            since = (now - then for now, then in zip(self._cpu_times(), spent, strict=True))
            trial.cpu_pause = max(trial.cpu_pause, *since)
            if tick % 5 == 0:
                trial.peak_mib = max(trial.peak_mib, self.memory() - self._memory)
            await asyncio.sleep(0.05)

    async def _has_only_the_bystander(self):
        await asyncio.sleep(0.1)
        workers = (await self.http.get("/workers")).json()
        return all(worker["running"] + worker["waiting"] <= 2 for worker in workers)

    async def _has_released(self, trial):
        """Records the sample that it judges. Another could catch a bystander's grammar process."""
        trial.kept_mib = self.memory() - self._memory
        await asyncio.sleep(0.2)  # a sample costs CPU time that the mesh needs
        return trial.kept_mib <= KEPT_MIB

    async def _find_services(self):
        """The gateway first."""
        workers = (await self.http.get("/workers")).json()
        [gateway] = [each for each in self._command.family()[1:] if _is_gateway(each)]
        return [gateway, *(psutil.Process(worker["pid"]) for worker in workers)]

    def _cpu_times(self):
        return [_cpu_time(process) for process in self._services]


def _is_gateway(process):
    with suppress(psutil.NoSuchProcess):
        return "gateway" in process.cmdline()
    return False


def _cpu_time(process):
    with suppress(psutil.NoSuchProcess):
        return sum(process.cpu_times()[:2])
    return 0


@asynccontextmanager
async def watched(model, context_length=None):
    """Raises as soon as a bystander is refused, or gets another answer."""
    config = read_json(locate(str(model), weights=False) / "config.json")
    context = context_length or min(config["max_position_embeddings"], 32768)
    grpc_port = free_port()
    flags = "--context-length", context, "--max-total-tokens", _CONTEXTS_CACHED * context
    options = {"timeout": None, "trust_env": False, "limits": httpx.Limits(max_connections=None)}
    with serve(model, *flags, "--grpc-port", grpc_port) as served:
        async with (
            httpx.AsyncClient(base_url=served.url, **options) as http,
            asyncio.TaskGroup() as tasks,
        ):
            vocabulary = config["vocab_size"]
            mesh = Mesh(http, served.command, grpc_port, vocabulary, context)
            bystanders = [tasks.create_task(each()) for each in (mesh.stand_by, mesh.keep_arriving)]
            await mesh.warm_up()
            yield mesh
            for bystander in bystanders:
                bystander.cancel()
