"""Says which prefill workers the decode workers take no pages from."""

from collections.abc import Mapping, Sequence
from typing import Any


def describe_refused_peers(workers: Sequence[Mapping[str, Any]]) -> list[str]:
    """`workers` is as `/workers` gives it, where a peer may stay listed long after it has left."""
    present = {worker["id"] for worker in workers}
    return [
        f"{worker['id']} takes no pages from {peer}: {cause}"
        for worker in workers
        for peer, cause in worker["refused_peers"].items()
        if peer in present
    ]
