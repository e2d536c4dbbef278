"""A real hand-off between two devices of this process, with nothing else around it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch

from baton_core.layout import Layout
from baton_core.network import join_address
from baton_engine.cache.description import Buffer
from baton_engine.cache.storage import KVCache
from baton_engine.distributed.devices import Marker, using
from baton_engine.distributed.process_groups import host_store
from baton_engine.handoff.receiver import KVReceiver
from baton_engine.handoff.sender import KVSender
from baton_engine.handoff.side import HandoffSide
from baton_engine.handoff.transports import can_link_directly, transport_of
from baton_engine.scheduling.plan import KVRecv, KVSend, LinkSpec, ReplicaPlan
from baton_kernels import Ops

_BUFFERS = [Buffer(f"trial.{layer}.", "keys", 1, 512, torch.bfloat16) for layer in range(2)]
_PAGE_SIZE = 64
_PAGES = list(range(1024))  # 64 MiB of each layer, which is enough to leave early
_PATIENCE = timedelta(seconds=60)
_TRANSFERS = 2  # the first also connects, and compiles


def trial_transfer(source: Ops, target: Ops, host: str, *, through_host: bool = False) -> float:
    """Bytes per second, from cache to cache. Raises `RuntimeError` if they do not arrive intact."""
    shard = dict.fromkeys(_BUFFERS, range(1))
    sent = KVCache(shard, len(_PAGES), _PAGE_SIZE, source)
    received = KVCache(shard, len(_PAGES), _PAGE_SIZE, target)
    for buffer in _BUFFERS:
        sent[buffer].values.normal_()
    transports = [transport_of(source.device)], [transport_of(target.device)]
    is_direct = not through_host and can_link_directly(*transports)
    store = host_store(host)
    rendezvous = join_address(host, store.port)
    link = LinkSpec("trial", rendezvous, Layout(), Layout(), is_direct=is_direct)
    together = threading.Barrier(2, timeout=2 * _PATIENCE.total_seconds())
    sender = KVSender(sent, 0, host, _PATIENCE)
    receiver = KVReceiver(received, 0, host, _PATIENCE)
    with ThreadPoolExecutor(2) as pool:  # a thread for each device, as in a mesh
        runs = [
            pool.submit(_run, sender, source.device, link, together),
            pool.submit(_run, receiver, target.device, link, together),
        ]
    join_link_threads(link)
    for run in runs:
        if (error := run.exception()) and not isinstance(error, threading.BrokenBarrierError):
            raise error
    seconds = max(run.result() for run in runs)
    for buffer in _BUFFERS:
        pages = [cache[buffer].values[: len(_PAGES)].cpu() for cache in (sent, received)]
        if not torch.equal(*pages):
            raise RuntimeError("the pages that arrived differ from those sent")
    return len(_PAGES) * sent.page_bytes[0] / seconds


def join_link_threads(link: LinkSpec) -> None:
    """A thread that is still in native code would abort the exit of the process."""
    for thread in threading.enumerate():
        if thread.name.startswith(link.id):
            thread.join(timeout=5)


def _run(
    side: HandoffSide[Any], device: torch.device, link: LinkSpec, together: threading.Barrier
) -> float:
    """Returns the seconds of the last transfer."""
    with using(device):
        side.open(link)
        try:
            for transfer in range(_TRANSFERS):
                started = time.perf_counter()
                _transfer(side, link, transfer)
                Marker(device).wait()
                seconds = time.perf_counter() - started
                together.wait()
        except BaseException:
            together.abort()
            raise
        finally:
            side.close(link.id)
    return seconds


def _transfer(side: HandoffSide[Any], link: LinkSpec, transfer: int) -> None:
    """Each side takes its own part of the plan."""
    send = KVSend(link.id, dp_rank=0, transfer=transfer, group=0, offset=0, pages=_PAGES)
    plan = ReplicaPlan(sends=[send], recvs=[KVRecv(transfer, [_PAGES])])
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    side.begin_step(plan)
    side.on_layer_written(_BUFFERS[0].layer)
    side.end_step(plan, may_wait=True)
    while True:
        report = side.link_reports()[link.id]
        if report.failure:
            raise RuntimeError(report.failure)
        lacks_pages = any(pages < len(_PAGES) for pages in side.pages_in_place().values())
        if not lacks_pages and not report.unsent_bytes:
            return
        if time.monotonic() > deadline:
            raise RuntimeError("the pages did not arrive")
        side.end_step(ReplicaPlan(), may_wait=True)
