"""Services as processes on real NATS and Redis, each of which can be killed and replaced."""

import asyncio
import json
from contextlib import ExitStack, suppress

import httpx
import psutil

from baton_cli.client.health import is_healthy
from baton_core.network import LOOPBACK, free_port
from tests.support.brokers import nats_broker, redis_broker
from tests.support.mesh import Command
from tests.support.waiting import eventually

KEY = "chaos-key"
ADMIN_KEY = "chaos-admin-key"
STACKS_ON_CRASH = {"PYTHONFAULTHANDLER": "1"}


class Service:
    def __init__(self, stack, role, *flags):
        self.role = role
        self.port = free_port()
        self._stack = stack
        self._flags = flags
        self.start()

    def start(self):
        command = Command(self.role, *self._flags, "--port", self.port, env=STACKS_ON_CRASH)
        self.command = self._stack.enter_context(command)
        self.process = psutil.Process(command.process.pid)

    def assert_running(self):
        status = self.command.process.poll()
        assert status is None, f"a {self.role} ended with {status}: {self.command.log[-2000:]}"

    async def restart(self):
        """Once it has ended. Returns its exit status."""
        status = await asyncio.to_thread(self.command.process.wait, 120)
        self.start()
        return status


class Cluster:
    def __init__(self, model, *flags, workers, gateways=1):
        """`workers` has a role and that worker's own flags, for each."""
        self._plan = model, flags, workers, gateways

    async def __aenter__(self):
        model, flags, workers, gateways = self._plan
        self._stack = stack = ExitStack()
        self.nats, self.redis = map(stack.enter_context, (nats_broker(), redis_broker()))
        flags = model, *flags, "--api-key", KEY, "--admin-api-key", ADMIN_KEY
        flags += "--nats-url", self.nats.url, "--redis-url", self.redis.url
        self.gateways = [Service(stack, "gateway", *flags) for _ in range(gateways)]
        self.workers = [Service(stack, role, *flags, *own) for role, *own in workers]
        self.http = httpx.AsyncClient(
            headers={"authorization": f"Bearer {KEY}"},
            timeout=300,
            trust_env=False,
            limits=httpx.Limits(max_connections=None),
        )
        try:
            await self.until_whole()
        except BaseException:
            stack.close()
            raise
        return self

    async def __aexit__(self, *_):
        await self.http.aclose()
        self._stack.close()

    def url(self, gateway=0):
        return f"http://{LOOPBACK}:{self.gateways[gateway].port}"

    async def statuses(self, gateway=0):
        """By pid."""
        with suppress(httpx.TransportError):
            reply = await self.http.get(f"{self.url(gateway)}/workers")
            return {worker["pid"]: worker for worker in reply.json() if not worker["draining"]}
        return {}

    async def status_of(self, worker):
        return (await self.statuses()).get(worker.process.pid)

    async def until_whole(self):
        async def is_whole():
            await asyncio.sleep(0.2)
            for service in (*self.gateways, *self.workers):
                service.assert_running()
            pids = {worker.process.pid for worker in self.workers}
            views = [await self.statuses(gateway) for gateway in range(len(self.gateways))]
            return all(view.keys() == pids for view in views)

        await eventually(is_whole, 300)

    async def chunks(self, path, body, gateway=0):
        """The events of a streamed reply. Like a load balancer, it passes over a gateway that is
        draining or down, but only before that has taken the request."""
        while True:
            index = gateway % len(self.gateways)
            url = self.url(index) + path
            has_begun = False
            try:
                async with self.http.stream("POST", url, json=body | {"stream": True}) as reply:
                    has_begun = True
                    if reply.status_code == 200:
                        async for line in reply.aiter_lines():
                            if line.startswith("data: {"):
                                yield json.loads(line[6:])
                        return
                    if b"gateway is draining" not in await reply.aread():
                        reply.raise_for_status()
            except (httpx.NetworkError, httpx.RemoteProtocolError):
                if has_begun or await is_healthy(LOOPBACK, self.gateways[index].port):
                    raise
            gateway += 1
