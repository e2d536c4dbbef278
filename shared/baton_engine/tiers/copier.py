"""A rank's copies between its KV cache and the host tier.

Only the step thread touches the KV cache, in the order of the plans: it gathers pages into a buffer
on the device, or writes them from one. A thread for each direction does the rest beside the steps.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch
from torch import Tensor

from baton_engine.cache.storage import KVCache
from baton_engine.distributed.devices import Marker, using
from baton_engine.scheduling.plan import KVRestore, KVSave, ReplicaPlan
from baton_engine.tiers.limits import SLICE_BYTES, SLICES_IN_FLIGHT, slice_pages
from baton_engine.tiers.staging import GroupSlots, Stage

_IDLE_STEP_SECONDS = 0.02  # that a step with nothing to compute waits for copies
_IDLE_SLICES = 3  # are enough to keep both threads busy, if the step thread is free


@dataclass(slots=True)
class _Slice:
    number: int  # of its save, or of its transfer
    group: int
    pages: list[int]
    slots: list[int]


@dataclass(slots=True)
class _Copy:
    slice: _Slice
    buffer: Tensor
    future: Future[None]


class HostCopier:
    def __init__(self, cache: KVCache, groups: list[GroupSlots], turns: list[slice]) -> None:
        """`turns` say which of a save's pages are this rank's to copy, in each group."""
        self.saved = 0  # the number of the last save that is in the host tier
        self.restored: dict[int, int] = {}  # transfer → pages in place
        self._cache = cache
        self._device = cache.ops.device
        self._shards = list(cache.groups.values())
        self._groups = groups
        self._turns = turns
        self._buffer_bytes = max(SLICE_BYTES, *cache.page_bytes)
        self._free: list[tuple[Tensor, Marker]] = []  # a stack, so that few are ever touched
        self._saving: deque[_Copy] = deque()
        self._wanted: dict[int, deque[_Slice]] = {}  # by transfer
        self._restoring: deque[_Copy] = deque()
        self._most_restores = _IDLE_SLICES
        self._down = Stage(self._buffer_bytes, self._device)
        self._up = Stage(self._buffer_bytes, self._device)
        self._saver = ThreadPoolExecutor(1, "save")
        self._restorer = ThreadPoolExecutor(1, "restore")

    def touch_buffers(self) -> None:
        """Those that an idle worker restores through, so that it meets no page fault in them."""
        self._free += [self._take_buffer() for _ in range(_IDLE_SLICES)]
        for buffer, _ in self._free:
            buffer.zero_()
        self._up.touch()

    def begin_step(self, plan: ReplicaPlan, *, computes: bool) -> None:
        """Call it before anything is written to the KV cache, since this plan may reuse pages."""
        for transfer in plan.ended_recvs:
            self.restored.pop(transfer, None)
            self._wanted.pop(transfer, None)
        self._collect_saves()
        for save in plan.saves:
            self._start_save(save)
        for restore in plan.restores:
            self._take_on(restore)
        self._most_restores = SLICES_IN_FLIGHT if computes else _IDLE_SLICES
        self._start_restores()

    def end_step(self, *, may_wait: bool) -> None:
        """Call it once every kernel of the step is launched. `may_wait` if there are none."""
        deadline = time.monotonic() + (_IDLE_STEP_SECONDS if may_wait else 0)
        while True:
            self._collect_saves()
            self._collect_restores()
            self._start_restores()
            copies = self._restoring or self._saving
            seconds = deadline - time.monotonic()
            if not copies or seconds <= 0:
                return
            wait([copies[0].future], seconds)

    def _start_save(self, save: KVSave) -> None:
        turn = self._turns[save.group]
        own = _Slice(save.number, save.group, save.pages[turn], save.slots[turn])
        buffer, _ = self._take_buffer()  # the gather follows its last use in the same stream
        if own.pages:
            self._cache.read_pages(own.pages, self._shards[own.group], self._data(own, buffer))
        copy = self._down.to_host
        future = self._saver.submit(self._run, copy, own, buffer, Marker(self._device))
        self._saving.append(_Copy(own, buffer, future))

    def _collect_saves(self) -> None:
        while self._saving and self._saving[0].future.done():
            copy = self._saving.popleft()
            copy.future.result()
            self.saved = copy.slice.number
            self._free.append((copy.buffer, Marker(self._device)))

    def _take_on(self, restore: KVRestore) -> None:
        self.restored[restore.transfer] = 0
        for group, (pages, slots) in enumerate(zip(restore.pages, restore.slots, strict=True)):
            count = slice_pages(self._cache.page_bytes[group])
            for first in range(0, len(pages), count):
                part = slice(first, first + count)
                wanted = self._wanted.setdefault(restore.transfer, deque())
                wanted.append(_Slice(restore.transfer, group, pages[part], slots[part]))

    def _start_restores(self) -> None:
        """The shortest goes first, so that it does not wait behind a long one."""
        while self._wanted and len(self._restoring) < self._most_restores:
            slices = min(self._wanted.values(), key=len)
            wanted = slices.popleft()
            if not slices:
                del self._wanted[wanted.number]
            buffer, is_free = self._take_buffer()
            future = self._restorer.submit(self._run, self._up.to_device, wanted, buffer, is_free)
            self._restoring.append(_Copy(wanted, buffer, future))

    def _collect_restores(self) -> None:
        while self._restoring and self._restoring[0].future.done():
            copy = self._restoring.popleft()
            copy.future.result()
            arrived = copy.slice
            # If its transfer has ended, its pages are another request's.
            if arrived.number in self.restored:
                data = self._data(arrived, copy.buffer)
                self._cache.write_pages(arrived.pages, self._shards[arrived.group], data)
                self.restored[arrived.number] += len(arrived.pages)
            self._free.append((copy.buffer, Marker(self._device)))

    def _take_buffer(self) -> tuple[Tensor, Marker]:
        """With the point in the steps' stream from which nothing else uses it."""
        if self._free:
            return self._free.pop()
        buffer = torch.empty(self._buffer_bytes, dtype=torch.uint8, device=self._device)
        return buffer, Marker(self._device)

    def _data(self, part: _Slice, buffer: Tensor) -> Tensor:
        return buffer[: self._groups[part.group].nbytes(len(part.pages))]

    @torch.inference_mode()
    def _run(
        self,
        copy: Callable[[Tensor, Marker, GroupSlots, list[int]], None],
        part: _Slice,
        buffer: Tensor,
        marker: Marker,
    ) -> None:
        if part.pages:
            with using(self._device):
                copy(self._data(part, buffer), marker, self._groups[part.group], part.slots)
