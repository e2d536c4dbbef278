"""A rank's side of the hand-off: its ends of the links, and the copies to and from its cache."""

import threading
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from datetime import timedelta
from typing import Generic, TypeVar

from baton_engine.cache.description import Portion, bytes_per_token
from baton_engine.cache.storage import KVCache
from baton_engine.distributed.process_groups import Interface
from baton_engine.handoff.pairs import PairSpec, Parcel, ReceivingEnd, SendingEnd
from baton_engine.handoff.routes import route
from baton_engine.scheduling.plan import LinkSpec, ReplicaPlan

_PARCEL_BYTES = 128 << 20
_LANDING_WAIT = 0.05  # seconds that an otherwise idle step waits for pages on their way

End = TypeVar("End", SendingEnd, ReceivingEnd)


class Port(ABC, Generic[End]):
    def __init__(self, cache: KVCache, rank: int, host: str, patience: timedelta) -> None:
        self.kv_bytes = 0
        self._cache, self._rank, self._host, self._patience = cache, rank, host, patience
        self._links: dict[str, tuple[LinkSpec, dict[tuple[int, int], End]]] = {}

    def routes(self, link: LinkSpec) -> dict[tuple[int, int], Portion]:
        """What each of this rank's pairs would carry, by its source rank and its target rank."""
        portions = {pair: route(link, *pair, self._cache.held) for pair in self._candidates(link)}
        return {pair: portion for pair, portion in portions.items() if portion}

    def open(self, link: LinkSpec) -> None:
        ends, device = {}, self._cache.ops.device
        in_use = (end.spec.interface for _, ends in self._links.values() for end in ends.values())
        interface = next(in_use, None) or Interface(self._host)  # it goes with the last link
        for (source, target), portion in self.routes(link).items():
            name = f"{link.id}/{source}>{target}"
            page_bytes = bytes_per_token(portion) * self._cache.page_size
            spec = PairSpec(name, link, interface, device, self._patience, portion, page_bytes)
            ends[source, target] = self._end(spec)
        self._links[link.id] = link, ends

    def close(self, link: str) -> None:
        _, ends = self._links.pop(link)
        for end in ends.values():
            end.close()

    @abstractmethod
    def move_pages(self, plan: ReplicaPlan, *, idle: bool) -> list[int]:
        """Do this side's part of the plan. Returns how many pages each landing has in place."""

    @property
    def unsent_bytes(self) -> int:
        return 0

    def broken_links(self) -> dict[str, str]:
        return {
            name: end.failure
            for name, (_, ends) in self._links.items()
            for end in ends.values()
            if end.failure
        }

    @abstractmethod
    def _candidates(self, link: LinkSpec) -> list[tuple[int, int]]: ...

    @abstractmethod
    def _end(self, spec: PairSpec) -> End: ...


class SendingPort(Port[SendingEnd]):
    @property
    def unsent_bytes(self) -> int:
        ends = [end for _, ends in self._links.values() for end in ends.values()]
        return sum(end.queued_bytes - end.sent_bytes for end in ends)

    def move_pages(self, plan: ReplicaPlan, *, idle: bool) -> list[int]:
        for shipment in plan.shipments:
            to = shipment.destination
            if to.link not in self._links:
                continue  # its decode worker has gone
            link, ends = self._links[to.link]
            for (_, target), end in ends.items():
                if link.receiver.replica_of(target) == to.replica:
                    self._send(end, to.transfer, shipment.offset, shipment.pages)
        return []

    def _candidates(self, link: LinkSpec) -> list[tuple[int, int]]:
        return [(self._rank, target) for target in range(link.receiver.ranks)]

    def _end(self, spec: PairSpec) -> SendingEnd:
        return SendingEnd(spec)

    def _send(self, end: SendingEnd, transfer: int, offset: int, pages: list[int]) -> None:
        portion, most = end.spec.portion, max(_PARCEL_BYTES // end.spec.page_bytes, 1)
        for first in range(0, len(pages), most):
            some = pages[first : first + most]
            data = self._cache.export(some, portion)
            end.send(Parcel(transfer, offset + first, len(some), portion, data))
            self.kv_bytes += len(data)


class ReceivingPort(Port[ReceivingEnd]):
    def __init__(self, cache: KVCache, rank: int, host: str, patience: timedelta) -> None:
        super().__init__(cache, rank, host, patience)
        self._arrival = threading.Condition()
        self._inbox: defaultdict[int, list[Parcel]] = defaultdict(list)  # by transfer
        self._landed_bytes: Counter[int] = Counter()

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
        return [self._landed_bytes[transfer] // self._cache.page_bytes for transfer in transfers]

    def _candidates(self, link: LinkSpec) -> list[tuple[int, int]]:
        return [(source, self._rank) for source in range(link.sender.ranks)]

    def _end(self, spec: PairSpec) -> ReceivingEnd:
        return ReceivingEnd(spec, self._deliver)

    def _deliver(self, parcel: Parcel) -> None:
        with self._arrival:
            self._inbox[parcel.transfer].append(parcel)
            self.kv_bytes += len(parcel.data)
            self._arrival.notify()
