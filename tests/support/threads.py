"""Ranks as threads of one process, for widths that would be too many processes."""

import threading

import torch

from baton_engine.distributed.topology import Group


class ThreadGroups:
    """Connects the ranks of one worker."""

    def __init__(self):
        self._meetings = {}

    def connect(self, rank):
        def join(members):
            fresh = threading.Barrier(len(members)), [None] * len(members)
            return ThreadGroup(members.index(rank), *self._meetings.setdefault(members, fresh))

        return join

    def close(self):
        for barrier, _ in self._meetings.values():
            barrier.abort()


class ThreadGroup(Group):
    def __init__(self, rank, barrier, offers):
        super().__init__(rank, len(offers))
        self._barrier, self._offers = barrier, offers

    def all_gather(self, x):
        return self._share(x, torch.stack)

    def all_to_all(self, x, sent, received):
        def take(offers):
            assert [len(parts[self.rank]) for parts in offers] == received
            return torch.cat([parts[self.rank] for parts in offers])

        return self._share(x.split(sent), take)

    def all_reduce_(self, x):
        return x.copy_(self.all_gather(x).sum(0))

    def _share(self, offer, take):
        self._offers[self.rank] = offer
        self._barrier.wait()
        result = take(self._offers)
        self._barrier.wait()
        return result
