"""A rank's side of the hand-off: its links, and the copies to or from its KV cache.

The step thread does all of it, by polling: after each layer, while it waits for the device, and in
steps that have nothing to compute.
"""

import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Generic, TypeVar

from baton_engine.cache.description import KVShard
from baton_engine.cache.storage import KVCache
from baton_engine.distributed.device_thread import DeviceThread
from baton_engine.distributed.devices import Marker
from baton_engine.distributed.process_groups import Interface
from baton_engine.handoff.communicators import Communicator, CommunicatorSpec, communicator_type
from baton_engine.handoff.links import OpenLink
from baton_engine.handoff.pairs import PairSpec
from baton_engine.handoff.routes import route
from baton_engine.scheduling.plan import LinkReport, LinkSpec, ReplicaPlan

Link = TypeVar("Link", bound=OpenLink[Any])
RankPair = tuple[int, int]  # a rank of the sending worker, and one of the receiving worker

_IDLE_STEP_SECONDS = 0.005  # that a step with nothing to compute goes on polling
_DEVICE_POLL_SECONDS = 0.0001  # a GPU cannot wake a thread
_BUSY_SECONDS = 0.5  # for so long after a message, another is expected


class HandoffSide(ABC, Generic[Link]):
    def __init__(self, cache: KVCache, rank: int, host: str, patience: timedelta) -> None:
        self.kv_bytes = 0
        self.links: dict[str, Link] = {}
        self.thread = DeviceThread()
        self._cache = cache
        self._device = cache.ops.device
        self._rank = rank
        self._host = host
        self._patience = patience
        self._has_news = threading.Event()
        self._to_abort: list[Communicator] = []
        self._last_interface: Callable[[], Interface | None] = lambda: None

    def routes(self, link: LinkSpec) -> dict[RankPair, list[KVShard]]:
        """What each of this rank's pairs would carry, for each cache group."""
        routes = {}
        for source, target in self._candidates(link):
            shards = [route(link, source, target, own) for own in self._cache.groups.values()]
            if any(shards):
                routes[source, target] = shards
        return routes

    def open(self, link: LinkSpec) -> None:
        """Returns at once. Later polls connect it."""
        interface = self._interface()
        pairs = [
            PairSpec(
                link=link,
                source=source,
                target=target,
                interface=interface,
                patience=self._patience,
                shards=shards,
                page_size=self._cache.page_size,
                wake=self._has_news.set,
            )
            for (source, target), shards in self.routes(link).items()
        ]
        rank = self._rank_in(link)
        spec = CommunicatorSpec(link, rank, self._device, self.thread, self._patience)
        self.links[link.id] = self._new_link(spec, pairs)

    def close(self, link_id: str) -> None:
        link = self.links.pop(link_id)
        self._retire(link)
        self._abort_when_quiet()

    def link_reports(self) -> dict[str, LinkReport]:
        return {
            link_id: LinkReport(
                is_connected=link.is_connected,
                failure=link.failure,
                unsent_bytes=self._unsent_bytes(link_id),
                is_busy=_is_busy(link),
            )
            for link_id, link in self.links.items()
        }

    @abstractmethod
    def begin_step(self, plan: ReplicaPlan) -> None:
        """Call it before the forward pass."""

    def on_layer_written(self, prefix: str) -> None:
        self.poll()

    def end_step(self, plan: ReplicaPlan, *, may_wait: bool) -> None:
        """Call it once every kernel of the step is launched. `may_wait` if there are none."""
        self._take_on(plan)
        deadline = time.monotonic() + (_IDLE_STEP_SECONDS if may_wait else 0)
        self._poll_while(lambda: self._is_unfinished() and time.monotonic() < deadline)

    def poll_until(self, marker: Marker) -> None:
        """A blocking wait would stop the transfers, and could not abort one that is in the way."""
        self._poll_while(lambda: self._needs_polling() and not marker.is_reached)

    def pages_in_place(self) -> dict[int, int]:
        """For each incoming transfer. Any later step may read them."""
        return {}

    def poll(self) -> None:
        """Do what can be done without waiting for a peer."""
        self.thread.check()
        while True:
            # A dead peer's kernel goes on running until the other links let it be aborted.
            may_post = not any(each.is_in_flight for each in self._to_abort)
            for link in self.links.values():
                link.poll(may_post=may_post)
                if link.failure:
                    self._retire(link)
            self._abort_when_quiet()
            if not any(link.owes_announcement for link in self.links.values()):
                return
            time.sleep(0)

    @abstractmethod
    def _take_on(self, plan: ReplicaPlan) -> None:
        """Do what is left of this side's part of the plan."""

    @abstractmethod
    def _has_pages_to_move(self) -> bool: ...

    @abstractmethod
    def _candidates(self, link: LinkSpec) -> list[RankPair]: ...

    @abstractmethod
    def _rank_in(self, link: LinkSpec) -> int: ...

    @abstractmethod
    def _new_link(self, spec: CommunicatorSpec, pairs: list[PairSpec]) -> Link: ...

    def _unsent_bytes(self, link_id: str) -> int:
        return 0

    def _is_unfinished(self) -> bool:
        is_connecting = not all(link.is_connected for link in self.links.values())
        return is_connecting or self._has_pages_to_move()

    def _needs_polling(self) -> bool:
        is_busy = any(map(_is_busy, self.links.values()))
        return is_busy or bool(self._to_abort) or self._is_unfinished()

    def _poll_while(self, condition: Callable[[], bool]) -> None:
        seconds = _DEVICE_POLL_SECONDS if self._device.type == "cuda" else _IDLE_STEP_SECONDS
        while True:
            self._has_news.clear()
            self.poll()
            if not condition():
                return
            self._has_news.wait(seconds)

    def _retire(self, link: Link) -> None:
        link.close()
        if link.communicator:
            self._to_abort.append(link.communicator)
            link.communicator = None

    def _abort_when_quiet(self) -> None:
        """An abort frees memory, which may wait for every kernel. So none may depend on a peer."""
        if self._to_abort and not any(link.is_in_flight for link in self.links.values()):
            communicator_type(self._device).abort(self._to_abort)
            self._to_abort = []

    def _interface(self) -> Interface:
        """The pairs share one, which goes with the last of them."""
        interface = self._last_interface() or Interface(self._host)
        self._last_interface = weakref.ref(interface)
        return interface


def _is_busy(link: OpenLink[Any]) -> bool:
    return time.monotonic() < link.active_at + _BUSY_SECONDS
