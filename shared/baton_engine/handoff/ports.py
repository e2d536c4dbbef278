"""A rank's side of the hand-off: its ends of the links, and the copies to and from its cache."""

import threading
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from datetime import timedelta
from functools import cached_property
from typing import Generic, TypeVar

from baton_engine.cache.description import bytes_per_token
from baton_engine.cache.storage import Cache
from baton_engine.fabric import Interface
from baton_engine.handoff.pairs import PairSpec, Parcel, ReceivingEnd, SendingEnd
from baton_engine.handoff.routes import route
from baton_engine.plan import LinkSpec, ReplicaPlan

_PARCEL_BYTES = 32 << 20
_LANDING_WAIT = 0.05  # seconds that an otherwise idle step waits for pages on their way

End = TypeVar("End", SendingEnd, ReceivingEnd)


class Port(ABC, Generic[End]):
    def __init__(self, cache: Cache, rank: int, host: str, patience: timedelta) -> None:
        self.kv_bytes = 0
        self._cache, self._rank, self._host, self._patience = cache, rank, host, patience
        self._links: dict[str, tuple[LinkSpec, dict[int, End]]] = {}  # ends, by the peer's rank

    @abstractmethod
    def open(self, link: LinkSpec) -> None: ...

    def close(self, link: str) -> None:
        _, ends = self._links.pop(link)
        for end in ends.values():
            end.close()

    @abstractmethod
    def move_pages(self, plan: ReplicaPlan, *, idle: bool) -> list[int]:
        """Do this side's part of the plan. Returns how many pages each landing has in place."""

    def broken_links(self) -> dict[str, str]:
        return {
            name: end.failure
            for name, (_, ends) in self._links.items()
            for end in ends.values()
            if end.failure
        }

    @cached_property
    def _interface(self) -> Interface:
        return Interface(self._host)

    def _pair(self, link: LinkSpec, source: int, target: int) -> PairSpec | None:
        if not (portion := route(link, source, target, self._cache.held)):
            return None
        name = f"{link.id}/{source}>{target}"
        page_bytes = bytes_per_token(portion) * self._cache.page_size
        return PairSpec(
            name,
            link.rendezvous,
            self._interface,
            self._cache.ops.device,
            self._patience,
            portion,
            page_bytes,
        )


class SendingPort(Port[SendingEnd]):
    def open(self, link: LinkSpec) -> None:
        pairs = {peer: self._pair(link, self._rank, peer) for peer in range(link.receiver.ranks)}
        self._links[link.id] = link, {peer: SendingEnd(p) for peer, p in pairs.items() if p}

    def move_pages(self, plan: ReplicaPlan, *, idle: bool) -> list[int]:
        for shipment in plan.shipments:
            to = shipment.destination
            link, ends = self._links.get(to.link, (None, {}))
            for peer, end in ends.items():
                if link and link.receiver.replica_of(peer) == to.replica:
                    self._send(end, to.transfer, shipment.offset, shipment.pages)
        return []

    def _send(self, end: SendingEnd, transfer: int, offset: int, pages: list[int]) -> None:
        portion, most = end.spec.portion, max(_PARCEL_BYTES // end.spec.page_bytes, 1)
        for first in range(0, len(pages), most):
            some = pages[first : first + most]
            data = self._cache.export(some, portion)
            end.send(Parcel(transfer, offset + first, len(some), portion, data))
            self.kv_bytes += len(data)


class ReceivingPort(Port[ReceivingEnd]):
    def __init__(self, cache: Cache, rank: int, host: str, patience: timedelta) -> None:
        super().__init__(cache, rank, host, patience)
        self._arrival = threading.Condition()
        self._inbox: defaultdict[int, list[Parcel]] = defaultdict(list)  # by transfer
        self._landed_bytes: Counter[int] = Counter()
        self._page_bytes = bytes_per_token(cache.held) * cache.page_size

    def open(self, link: LinkSpec) -> None:
        pairs = {peer: self._pair(link, peer, self._rank) for peer in range(link.sender.ranks)}
        ends = {peer: ReceivingEnd(pair, self._deliver) for peer, pair in pairs.items() if pair}
        self._links[link.id] = link, ends

    def move_pages(self, plan: ReplicaPlan, *, idle: bool) -> list[int]:
        transfers = [landing.transfer for landing in plan.landings]
        with self._arrival:
            if idle and transfers:
                self._arrival.wait_for(lambda: self._inbox.keys() & transfers, _LANDING_WAIT)
            arrived = [self._inbox.pop(transfer, []) for transfer in transfers]
            for table in (self._inbox, self._landed_bytes):
                for stale in [transfer for transfer in table if transfer < plan.oldest_transfer]:
                    del table[stale]
        for landing, parcels in zip(plan.landings, arrived, strict=True):
            for parcel in parcels:
                pages = landing.pages[parcel.offset : parcel.offset + parcel.pages]
                self._cache.restore(pages, parcel.portion, parcel.data)
                self._landed_bytes[landing.transfer] += len(parcel.data)
        return [self._landed_bytes[transfer] // self._page_bytes for transfer in transfers]

    def _deliver(self, parcel: Parcel) -> None:
        with self._arrival:
            self._inbox[parcel.transfer].append(parcel)
            self.kv_bytes += len(parcel.data)
            self._arrival.notify()
