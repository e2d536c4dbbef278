"""NCCL as far as the devices allow: one rank, then a rank on each GPU. On a CPU it is gloo."""

import sys
import time
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor
from torch.multiprocessing import spawn  # type: ignore[attr-defined]

from baton_core.layout import Layout
from baton_core.network import LOOPBACK, join_address
from baton_engine.cache.description import Buffer
from baton_engine.cache.storage import KVCache
from baton_engine.distributed import nccl
from baton_engine.distributed.device_thread import DeviceThread
from baton_engine.distributed.devices import CPU, Marker, using
from baton_engine.distributed.process_groups import Interface, ProcessGroup, host_store, join_store
from baton_engine.handoff.receiver import KVReceiver
from baton_engine.handoff.sender import KVSender
from baton_engine.handoff.trial import join_link_threads, trial_transfer
from baton_engine.scheduling.plan import KVSend, LinkSpec, ReplicaPlan
from baton_engine.step.graphs import GraphCapturer
from baton_kernels.backends import select_ops

_PATIENCE = timedelta(seconds=90)
_COLUMNS = 7168
_REPEATS = 10
_BUFFER = Buffer("lost.", "keys", 1, 512, torch.bfloat16)
_PAGES = 1024  # more than NCCL can buffer


def device_of(kind: str, rank: int) -> torch.device:
    return torch.device("cuda", rank) if kind == "cuda" else CPU


def rows_of(rank: int, rows: int, seed: int, dtype: torch.dtype) -> Tensor:
    """What that rank offers. Any rank can work it out, and every type holds 16 ranks' sum."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    return torch.randint(16, (rows, _COLUMNS), generator=generator).to(dtype)


def check_collectives(group: ProcessGroup, device: torch.device, dtype: torch.dtype) -> None:
    """In the all-to-all every other rank gets no rows, as when its replica is idle."""
    sent = [0 if rank % 2 else rank + 3 for rank in range(group.size)]
    received = [sent[group.rank]] * group.size
    own = slice(sum(sent[: group.rank]), sum(sent[: group.rank + 1]))
    x = torch.zeros(sum(sent), _COLUMNS, dtype=dtype, device=device)

    def each() -> tuple[Tensor, ...]:
        summed = group.all_reduce_(x.clone())
        return group.all_gather(x), group.all_to_all(x, sent, received), summed

    def check(run: Callable[[], tuple[Tensor, ...]], seed: int) -> None:
        offers = torch.stack([rows_of(rank, len(x), seed, dtype) for rank in range(group.size)])
        x.copy_(offers[group.rank])
        gathered, exchanged, summed = run()
        torch.testing.assert_close(summed.cpu(), offers.sum(0).to(dtype), rtol=0, atol=0)
        torch.testing.assert_close(gathered.cpu(), offers, rtol=0, atol=0)
        torch.testing.assert_close(exchanged.cpu(), offers[:, own].flatten(0, 1), rtol=0, atol=0)

    check(each, seed=0)
    replay = GraphCapturer(device).capture(each)
    check(replay, seed=1)
    check(replay, seed=2)
    check(each, seed=3)  # a communicator must still work eagerly after a capture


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

    def say(text: str) -> None:
        if rank == 0:
            print(f"{size} rank(s): {text}")

    with using(device):
        group = ProcessGroup(store, "model", rank, size, Interface(LOOPBACK), DeviceThread())
        group.connect(device)
        for dtype in torch.uint8, torch.bfloat16, torch.float32:
            check_collectives(group, device, dtype)
        say("all-gather, all-to-all and all-reduce are right, eagerly and in a graph")
        say(f"all-to-all sends {bytes_per_second(group, device) / 1e9:.1f} GB/s from each rank")

        if size == 1 and kind == "cuda":
            check_binding()
            say(f"a non-blocking communicator of NCCL {nccl.version()} connects and aborts")
        if size > 1:
            check_lost_peer(group, device, meeting_point)
            check_collectives(group, device, torch.bfloat16)
            say("the model's communicator runs beside a stalled transfer, and outlives its abort")


def check_binding() -> None:
    """All that one GPU can show of a link's communicator."""
    handle = nccl.Handle()
    handle.connect(nccl.new_unique_id(), rank=0, size=1)
    while handle.is_in_progress():
        time.sleep(0.01)
    nccl.abort([handle])


def check_lost_peer(group: ProcessGroup, device: torch.device, rendezvous: str) -> None:
    """Rank 0 sends to rank 1, which has stopped polling. Both then abort their link."""
    pages = list(range(_PAGES))
    cache = KVCache({_BUFFER: range(1)}, _PAGES, 64, select_ops(torch.bfloat16, device, 1))
    link = LinkSpec("lost", rendezvous, Layout(), Layout(), is_direct=True)
    side = (KVReceiver if group.rank else KVSender)(cache, 0, LOOPBACK, _PATIENCE)
    if group.rank < 2:
        side.open(link)
        while not (report := side.link_reports()[link.id]).is_connected:
            if report.failure:
                raise RuntimeError(report.failure)
            side.end_step(ReplicaPlan(), may_wait=True)
    group.exchange([b""] * group.size)
    if group.rank == 0:
        plan = ReplicaPlan(sends=[KVSend(link.id, 0, 0, 0, 0, pages)])
        side.begin_step(plan)
        while not side.links[link.id].is_in_flight:
            side.end_step(plan, may_wait=True)
    total = group.all_reduce_(torch.ones(1, device=device))
    if total.item() != group.size:
        raise RuntimeError("an all-reduce beside a stalled transfer is wrong")
    group.exchange([b""] * group.size)
    if group.rank < 2:
        side.close(link.id)
        join_link_threads(link)


def main(kind: str) -> None:
    devices = torch.cuda.device_count() if kind == "cuda" else 2
    for size in sorted({1, devices}):
        store = host_store(LOOPBACK)
        spawn(run_rank, (size, kind, join_address(LOOPBACK, store.port)), size)
    source, target = (select_ops(torch.bfloat16, device_of(kind, i), 1) for i in (0, devices - 1))
    for through_host in False, True:
        rate = trial_transfer(source, target, LOOPBACK, through_host=through_host)
        way = f"from {source.device} to {target.device}, --kv-transfer"
        way += " host" if through_host else " auto"
        print(f"a hand-off {way}, arrives whole: {rate / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main(sys.argv[1])
