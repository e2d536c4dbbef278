"""NCCL as far as the devices allow: one rank, then a rank on each GPU. On a CPU it is gloo."""

import sys
import time
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor
from torch.multiprocessing import spawn  # type: ignore[attr-defined]

from baton_core.network import LOOPBACK, join_address
from baton_engine.distributed.devices import CPU, Marker, using
from baton_engine.distributed.process_groups import Interface, ProcessGroup, host_store, join_store
from baton_engine.handoff.trial import trial_transfer
from baton_engine.step.graphs import GraphCapturer
from baton_kernels.backends import select_ops

_PATIENCE = timedelta(seconds=90)
_COLUMNS = 7168
_REPEATS = 10


def device_of(kind: str, rank: int) -> torch.device:
    return torch.device("cuda", rank) if kind == "cuda" else CPU


def rows_of(rank: int, rows: int, seed: int, dtype: torch.dtype) -> Tensor:
    """What that rank offers. Any rank can work it out."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    return torch.randint(100, (rows, _COLUMNS), generator=generator).to(dtype)


def check_collectives(group: ProcessGroup, device: torch.device, dtype: torch.dtype) -> None:
    """In the all-to-all every other rank gets no rows, as when its replica is idle."""
    sent = [0 if rank % 2 else rank + 3 for rank in range(group.size)]
    received = [sent[group.rank]] * group.size
    own = slice(sum(sent[: group.rank]), sum(sent[: group.rank + 1]))
    x = torch.zeros(sum(sent), _COLUMNS, dtype=dtype, device=device)

    def both() -> tuple[Tensor, Tensor]:
        return group.all_gather(x), group.all_to_all(x, sent, received)

    def check(run: Callable[[], tuple[Tensor, Tensor]], seed: int) -> None:
        offers = torch.stack([rows_of(rank, len(x), seed, dtype) for rank in range(group.size)])
        x.copy_(offers[group.rank])
        gathered, exchanged = run()
        torch.testing.assert_close(gathered.cpu(), offers, rtol=0, atol=0)
        torch.testing.assert_close(exchanged.cpu(), offers[:, own].flatten(0, 1), rtol=0, atol=0)

    check(both, seed=0)
    replay = GraphCapturer(device).capture(both)
    check(replay, seed=1)
    check(replay, seed=2)
    check(both, seed=3)  # a communicator must still work eagerly after a capture


def bytes_per_second(group: ProcessGroup, device: torch.device) -> float:
    rows = 1024 if device.type == "cuda" else 8
    x = torch.ones(rows * group.size, _COLUMNS, dtype=torch.bfloat16, device=device)
    counts = [rows] * group.size
    group.all_to_all(x, counts, counts)
    Marker(device).wait()
    started = time.perf_counter()
    for _ in range(_REPEATS):
        group.all_to_all(x, counts, counts)
    Marker(device).wait()
    return _REPEATS * x.nbytes / (time.perf_counter() - started)


def run_rank(rank: int, size: int, kind: str, meeting_point: str) -> None:
    device = device_of(kind, rank)
    store = join_store(meeting_point, _PATIENCE)
    interface = Interface(LOOPBACK)

    def join(name: str, *, abortable: bool) -> ProcessGroup:
        group = ProcessGroup(store, name, rank, size, interface)
        if kind == "cuda":
            group.add_nccl(abortable=abortable)
        return group

    def say(text: str) -> None:
        if rank == 0:
            print(f"{size} rank(s): {text}")

    with using(device):
        group = join("model", abortable=False)
        for dtype in torch.uint8, torch.bfloat16, torch.float32:
            check_collectives(group, device, dtype)
        say("all-gather and all-to-all are right, eagerly and in a graph")
        say(f"all-to-all sends {bytes_per_second(group, device) / 1e9:.1f} GB/s from each rank")

        pair = join("hand-off", abortable=True)
        pair.all_gather(torch.ones(1, device=device)).cpu()
        pair.abort()
        check_collectives(group, device, torch.bfloat16)
        say("the model's communicator outlives one that is aborted")


def main(kind: str) -> None:
    devices = torch.cuda.device_count() if kind == "cuda" else 2
    for size in sorted({1, devices}):
        store = host_store(LOOPBACK)
        spawn(run_rank, (size, kind, join_address(LOOPBACK, store.port)), size)
    source, target = (select_ops(torch.bfloat16, device_of(kind, i), 1) for i in (0, devices - 1))
    rate = trial_transfer(source, target, LOOPBACK)
    print(
        f"a hand-off from {source.device} to {target.device} arrives whole: {rate / 1e9:.1f} GB/s"
    )


if __name__ == "__main__":
    main(sys.argv[1])
