"""Who gets a place when a bounded queue is full. Gateways and workers apply the same rule."""

from collections.abc import Collection

from baton_core.generation import Caller

_OVERFLOW = 2  # owners below their shares may fill the queue up to this many times its capacity


def has_place(caller: Caller, holders: Collection[Caller], capacity: float) -> bool:
    """`holders` has an entry for each place that is taken.

    A full queue still takes an owner who has less than its share, so that no other can shut it out.
    """
    if len(holders) < capacity:
        return True
    if len(holders) >= _OVERFLOW * capacity:
        return False
    weights = {each.owner: each.weight for each in (*holders, caller)}
    own = sum(each.owner == caller.owner for each in holders)
    return own < capacity * caller.weight / sum(weights.values())
