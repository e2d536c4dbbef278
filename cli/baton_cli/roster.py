"""How the launchers on several nodes learn where each other's workers listen.

Node 0 keeps the list. The others keep reporting to it, so any launcher may start again.
"""

import asyncio
import logging
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import grpc
import msgspec

from baton_cli.nodes import Assignment, assign_nodes, launchers_meet
from baton_core.access import Trust
from baton_core.errors import StartupError
from baton_core.network import is_loopback_alias, split_address
from baton_core.rpc import Context, RpcServer, cause_of, open_channel
from baton_core.settings import Settings

log = logging.getLogger(__name__)

Addresses = dict[int, str]  # each worker's gRPC address, by its place in `Settings.roles`

_SERVICE = "baton.Launcher"
_METHOD = "Report"
_REPORT_SECONDS = 0.5
_ANSWER_SECONDS = 5
_POLL_SECONDS = 0.05
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION)


@dataclass(frozen=True)
class _Report:
    placement: str
    addresses: Addresses


class Roster:
    """The workers' addresses, as this node knows them."""

    def __init__(self, assignments: list[Assignment]) -> None:
        self._assignments = assignments
        self._placement = "; ".join(map(str, self._assignments))
        self._own: Addresses = {}
        self._heard: Addresses = {}

    @property
    def addresses(self) -> Addresses:
        return self._heard | self._own

    def announce(self, own: Addresses) -> None:
        self._own = own

    async def until_complete(self) -> None:
        if missing := self._missing_nodes():
            log.info("waiting for node(s) %s", ", ".join(map(str, sorted(missing))))
        while self._missing_nodes():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def until_changed(self, known: Addresses) -> None:
        while self.addresses == known:  # noqa: ASYNC110
            await asyncio.sleep(_REPORT_SECONDS)

    async def keep_current(self) -> NoReturn:
        """Raises `StartupError` if node 0 refuses this node."""
        while True:
            await asyncio.Future()

    def _missing_nodes(self) -> set[int]:
        """Node 0 is never missing, since --dist-init-addr says where it is."""
        workers = enumerate(self._assignments)
        return {worker.leader for index, worker in workers if index not in self.addresses} - {0}


class _Host(Roster):
    async def serve(self, settings: Settings, stack: AsyncExitStack) -> None:
        host, port = split_address(settings.dist_init_addr or "")
        if is_loopback_alias(host):
            raise StartupError(
                f"--dist-init-addr: {host} resolves to a loopback address here, so the other nodes "
                "could not connect; give an IP address"
            )
        trust = Trust.of(settings)
        rpc = RpcServer(host, port, trust.secret, trust.tls)
        handler = grpc.unary_unary_rpc_method_handler(
            self._hear, msgspec.json.Decoder(_Report).decode, msgspec.json.encode
        )
        rpc.server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: handler})]
        )
        stack.push_async_callback(rpc.stop)
        await rpc.start()

    async def _hear(self, report: _Report, context: Context) -> Addresses:
        if report.placement != self._placement:
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"its flags place the workers differently ({self._placement})",
            )
        self._heard |= report.addresses
        return self.addresses


class _Member(Roster):
    async def join(self, settings: Settings, stack: AsyncExitStack) -> None:
        """Returns once node 0 has answered, with any addresses that this node had before."""
        trust = Trust.of(settings)
        channel = await stack.enter_async_context(
            open_channel(settings.dist_init_addr or "", trust.tls)
        )
        call: Any = channel.unary_unary(
            f"/{_SERVICE}/{_METHOD}", msgspec.json.encode, msgspec.json.Decoder(Addresses).decode
        )
        self._call = partial(call, metadata=trust.metadata, timeout=_ANSWER_SECONDS)
        if failure := await self._report():
            log.info("waiting for node 0 at %s: %s", settings.dist_init_addr, failure)
            while await self._report():  # noqa: ASYNC110
                await asyncio.sleep(_REPORT_SECONDS)

    async def keep_current(self) -> NoReturn:
        while True:
            await self._report()
            await asyncio.sleep(_REPORT_SECONDS)

    async def _report(self) -> str | None:
        """Why node 0 did not answer, if it did not."""
        try:
            self._heard |= await self._call(_Report(self._placement, self._own))
        except grpc.aio.AioRpcError as error:
            if error.code() in _REFUSALS:
                raise StartupError(
                    f"node 0 refuses this node: {cause_of(error)}; give every node the same flags"
                ) from None
            return cause_of(error)
        return None


async def open_roster(settings: Settings, stack: AsyncExitStack, gpus: int = 0) -> Roster:
    assignments = assign_nodes(settings, gpus)
    if not launchers_meet(assignments):
        return Roster(assignments)
    if settings.node_rank == 0:
        host = _Host(assignments)
        await host.serve(settings, stack)
        return host
    member = _Member(assignments)
    await member.join(settings, stack)
    return member
