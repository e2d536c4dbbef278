"""A rank's side of the hand-off: its ends of the links, and the copies to or from its KV cache."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import timedelta
from typing import Generic, TypeVar

from baton_engine.cache.description import KVShard
from baton_engine.cache.storage import KVCache
from baton_engine.distributed.process_groups import Interface
from baton_engine.handoff.pairs import PairSpec, ReceivingEnd, SendingEnd
from baton_engine.handoff.routes import route
from baton_engine.scheduling.plan import LinkReport, LinkSpec, ReplicaPlan

End = TypeVar("End", SendingEnd, ReceivingEnd)
RankPair = tuple[int, int]  # a rank of the sending worker, and one of the receiving worker


@dataclass(frozen=True)
class OpenLink(Generic[End]):
    spec: LinkSpec
    ends: dict[RankPair, End]


class HandoffSide(ABC, Generic[End]):
    def __init__(self, cache: KVCache, rank: int, host: str, patience: timedelta) -> None:
        self.kv_bytes = 0
        self.links: dict[str, OpenLink[End]] = {}
        self._cache = cache
        self._rank = rank
        self._host = host
        self._patience = patience

    def routes(self, link: LinkSpec) -> dict[RankPair, list[KVShard]]:
        """What each of this rank's pairs would carry, for each cache group."""
        routes = {}
        for source, target in self._candidates(link):
            shards = [route(link, source, target, own) for own in self._cache.groups.values()]
            if any(shards):
                routes[source, target] = shards
        return routes

    def open(self, link: LinkSpec) -> None:
        interface = self._interface()
        ends = {}
        for (source, target), shards in self.routes(link).items():
            spec = PairSpec(
                name=f"{link.id}/{source}>{target}",
                link=link,
                interface=interface,
                device=self._cache.ops.device,
                patience=self._patience,
                shards=shards,
                page_size=self._cache.page_size,
            )
            ends[source, target] = self._new_end(spec)
        self.links[link.id] = OpenLink(link, ends)

    def close(self, link_id: str) -> None:
        for end in self.links.pop(link_id).ends.values():
            end.close()

    def link_reports(self) -> dict[str, LinkReport]:
        reports = {}
        for link_id, link in self.links.items():
            ends = link.ends.values()
            reports[link_id] = LinkReport(
                is_connected=all(end.is_connected for end in ends),
                failure=next((end.failure for end in ends if end.failure), None),
                unsent_bytes=self._unsent_bytes(link_id),
            )
        return reports

    @abstractmethod
    def move_pages(self, plan: ReplicaPlan, *, may_wait: bool) -> dict[int, int]:
        """Do this side's part of the plan. Returns each incoming transfer's written pages."""

    @abstractmethod
    def _candidates(self, link: LinkSpec) -> list[RankPair]: ...

    @abstractmethod
    def _new_end(self, spec: PairSpec) -> End: ...

    def _unsent_bytes(self, link_id: str) -> int:
        return 0

    def _interface(self) -> Interface:
        """The open links share one, which goes with the last of them."""
        ends = (end for link in self.links.values() for end in link.ends.values())
        in_use = next(ends, None)
        return in_use.spec.interface if in_use else Interface(self._host)
