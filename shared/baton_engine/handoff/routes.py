"""Which rank sends which heads to which, when the two workers are laid out differently."""

from collections.abc import Iterable

from baton_engine.cache.description import Buffer, KVShard
from baton_engine.scheduling.plan import LinkSpec


def route(link: LinkSpec, source: int, target: int, buffers: Iterable[Buffer]) -> KVShard:
    """What rank `source` of the sender gives rank `target` of the receiver; often nothing.

    Over the ranks of a sending replica, these add up to exactly what the target holds.
    """
    sender = link.sender
    shard = {}
    replica = sender.replica_ranks(sender.replica_of(source))
    for buffer in buffers:
        held = sender.heads_of(source, buffer.heads)
        wanted = link.receiver.heads_of(target, buffer.heads)
        heads = range(max(held.start, wanted.start), min(held.stop, wanted.stop))
        # Ranks that hold the same heads take the targets in turn.
        twins = [rank for rank in replica if sender.heads_of(rank, buffer.heads) == held]
        if heads and twins[target % len(twins)] == source:
            shard[buffer] = heads
    return shard
