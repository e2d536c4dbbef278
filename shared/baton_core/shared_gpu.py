"""How `baton serve` tells its workers that they share one GPU, which they cannot see."""

import os

_WORKERS = "BATON_WORKERS_ON_GPU"


def share_gpu(workers: int) -> None:
    """For this process and its future children."""
    os.environ[_WORKERS] = str(workers)


def workers_on_gpu() -> int:
    return int(os.environ.get(_WORKERS, 1))
