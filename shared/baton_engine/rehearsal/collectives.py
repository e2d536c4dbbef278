"""Collectives that move nothing and are written down, and the proof that the ranks' records fit."""

from collections import deque
from typing import Literal

import torch
from torch import Tensor

from baton_engine.distributed.topology import Group
from baton_engine.rehearsal.device import MetaDevice
from baton_engine.rehearsal.trace import Collective, RehearsalError

_NCCL_TYPES = {torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float32, torch.float64}


class TracedGroup(Group):
    def __init__(self, device: MetaDevice, members: range, world_rank: int) -> None:
        super().__init__(members.index(world_rank), len(members))
        self._device = device
        self._members = members

    def all_gather(self, x: Tensor) -> Tensor:
        self._note_equal("all-gather", x)
        return x.new_empty(self.size, *x.shape)

    def all_reduce_(self, x: Tensor) -> Tensor:
        self._note_equal("all-reduce", x)
        return x

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if sum(sent) != len(x):
            raise RehearsalError(f"an all-to-all announces {sum(sent)} rows, and has {len(x)}")
        counts = tuple(sent), tuple(received)
        self._note(
            x, Collective("all-to-all", self._members, self.rank, x.dtype, x.shape[1:], *counts)
        )
        return x.new_empty(sum(received), *x.shape[1:])

    def _note_equal(self, kind: Literal["all-gather", "all-reduce"], x: Tensor) -> None:
        each = (len(x),) * self.size
        self._note(x, Collective(kind, self._members, self.rank, x.dtype, x.shape[1:], each, each))

    def _note(self, x: Tensor, collective: Collective) -> None:
        self._device.require([x], f"an {collective.kind}")
        if x.dtype not in _NCCL_TYPES:
            raise RehearsalError(f"an {collective.kind} carries {x.dtype}, which NCCL may refuse")
        self._device.trace.collectives.append(collective)


def check_agreement(by_rank: list[list[Collective]]) -> None:
    """Play the ranks' collectives in their own orders. Each waits for all its members."""
    queues = [deque(collectives) for collectives in by_rank]
    while any(queues):
        groups = {queue[0].members for queue in queues if queue}
        ready = [members for members in groups if _all_reached(members, queues)]
        if not ready:
            waits = [f"rank {rank}: {q[0] if q else 'done'}" for rank, q in enumerate(queues)]
            raise RehearsalError("\n".join(["the ranks would wait for ever", *waits]))
        for members in ready:
            _check_pairs([queues[rank].popleft() for rank in members])


def _all_reached(members: range, queues: list[deque[Collective]]) -> bool:
    return all(queues[rank] and queues[rank][0].members == members for rank in members)


def _check_pairs(calls: list[Collective]) -> None:
    for sender in calls:
        for receiver in calls:
            if not sender.pairs_with(receiver):
                first, second = (sender.members[call.rank] for call in (sender, receiver))
                raise RehearsalError(f"ranks {first} and {second} disagree:\n{sender}\n{receiver}")
