"""A decode worker's link to one prefill worker."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass
from enum import Enum, auto
from typing import NoReturn

import grpc

from baton_core.access import Trust
from baton_core.layout import Layout
from baton_core.rpc import cause_of, open_channel
from baton_core.tasks import first_of
from baton_engine.connector.sources import KVTransferError
from baton_engine.scheduling.plan import LinkSpec
from baton_engine.worker.engine import Engine
from baton_proto.v1 import prefill_pb2, prefill_pb2_grpc


class Ending(Enum):
    CLOSED = auto()  # this worker had no more use for the link
    FAILED = auto()
    STALLED = auto()  # it seemed sound, but its pages did not arrive
    MISMATCHED = auto()  # the workers differ, which cannot change


@dataclass(frozen=True, slots=True)
class LinkEnd:
    kind: Ending
    cause: str


class Link:
    """Lives as long as its `Pair` call, so each worker sees at once when the other is gone."""

    def __init__(
        self,
        engine: Engine,
        trust: Trust,
        address: str,
        rendezvous: str,
        on_paired: Callable[[], None],
    ) -> None:
        self.id = secrets.token_hex(8)
        self.metadata = trust.metadata
        self.is_paired = asyncio.Event()  # the prefill worker has accepted it
        self.is_connected = asyncio.Event()  # and the two workers' ranks have reached each other
        self.pairs = 0
        self.users = 0
        self.ended: asyncio.Future[LinkEnd] = asyncio.get_running_loop().create_future()
        self._engine = engine
        self._rendezvous = rendezvous
        self._on_paired = on_paired
        self._key = trust.sign(self.id)
        self._channel = open_channel(address, trust.tls)
        self.stub = prefill_pb2_grpc.PrefillStub(self._channel)
        self.task = asyncio.create_task(self._run())

    def end(self, kind: Ending, cause: str) -> None:
        """Take the link down, and every transfer on it."""
        if not self.ended.done():
            self.ended.set_result(LinkEnd(kind, cause))

    async def raise_when_ended(self) -> NoReturn:
        end = await asyncio.shield(self.ended)
        raise KVTransferError(end.cause)

    async def _run(self) -> None:
        try:
            self.end(Ending.FAILED, await first_of(self._pair(), self.raise_when_ended()))
        except KVTransferError:
            pass
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
                self.end(Ending.MISMATCHED, error.details() or "")
            else:
                self.end(Ending.FAILED, cause_of(error))
        finally:
            self.end(Ending.FAILED, "the link crashed")
            await self._channel.close()

    async def _pair(self) -> str:
        """Returns why the link broke."""
        engine = self._engine
        transports = await engine.connector.links.transports()
        request = prefill_pb2.PairRequest(
            link=self.id,
            rendezvous=self._rendezvous,
            layout=prefill_pb2.RankLayout(**asdict(engine.layout)),
            fingerprint=engine.fingerprint.entries,
            weights_digest=engine.fingerprint.weights_digest,
            transports=[
                prefill_pb2.RankTransport(backend=each.backend, device=each.device)
                for each in transports
            ],
        )
        call = self.stub.Pair(request, metadata=self.metadata)
        reply = await anext(aiter(call), None)
        if reply is None:
            return "the prefill worker closed the link"
        sender = Layout(reply.layout.ranks, reply.layout.dp_size, reply.layout.cp_size)
        spec = LinkSpec(
            self.id, self._rendezvous, sender, engine.layout, self._key, reply.is_direct
        )
        self.pairs = engine.pairs_in(spec)
        self._on_paired()
        with engine.connector.links.open(spec) as state:
            self.is_paired.set()
            return await first_of(state.failure, call.details(), self._note(state.is_connected))

    async def _note(self, is_connected: asyncio.Event) -> NoReturn:
        await is_connected.wait()
        self.is_connected.set()
        await self.raise_when_ended()
