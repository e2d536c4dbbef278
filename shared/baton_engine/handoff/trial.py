"""A real hand-off between two devices of this process, with nothing else around it."""

import threading
import time
from datetime import timedelta

import torch

from baton_core.layout import Layout
from baton_core.network import join_address
from baton_engine.cache.description import Buffer
from baton_engine.cache.storage import KVCache
from baton_engine.distributed.devices import using
from baton_engine.distributed.process_groups import host_store
from baton_engine.handoff.receiver import KVReceiver
from baton_engine.handoff.sender import KVSender
from baton_engine.scheduling.plan import KVRecv, KVSend, LinkSpec, ReplicaPlan
from baton_kernels import Ops

_BUFFER = Buffer("trial.", "keys", 1, 512, torch.bfloat16)
_PAGE_SIZE = 64
_PAGES = list(range(2048))  # 128 MiB
_PATIENCE = timedelta(seconds=60)


def trial_transfer(source: Ops, target: Ops, host: str) -> float:
    """Bytes per second, from cache to cache. Raises `RuntimeError` if they do not arrive intact."""
    sent = KVCache({_BUFFER: range(1)}, len(_PAGES), _PAGE_SIZE, source)
    received = KVCache({_BUFFER: range(1)}, len(_PAGES), _PAGE_SIZE, target)
    sender = KVSender(sent, 0, host, _PATIENCE)
    receiver = KVReceiver(received, 0, host, _PATIENCE)
    store = host_store(host)
    link = LinkSpec("trial", join_address(host, store.port), Layout(), Layout())
    try:
        sender.open(link)
        receiver.open(link)
        for transfer in range(2):  # the first also connects
            pages = sent[_BUFFER].values.normal_()[: len(_PAGES)]
            started = time.perf_counter()
            with using(source.device):
                send = KVSend(
                    link.id, dp_rank=0, transfer=transfer, group=0, offset=0, pages=_PAGES
                )
                sender.move_pages(ReplicaPlan(sends=[send]), may_wait=False)
            with using(target.device):
                _receive(transfer, sender, receiver)
            seconds = time.perf_counter() - started
            if not torch.equal(received[_BUFFER].values[: len(_PAGES)].cpu(), pages.cpu()):
                raise RuntimeError("the pages that arrived differ from those sent")
        return pages.nbytes / seconds
    finally:
        sender.close(link.id)
        receiver.close(link.id)
        for thread in threading.enumerate():  # one still in native code would abort the exit
            if thread.name.startswith(link.id):
                thread.join(timeout=5)


def _receive(transfer: int, sender: KVSender, receiver: KVReceiver) -> None:
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    plan = ReplicaPlan(recvs=[KVRecv(transfer, [_PAGES])])
    while receiver.move_pages(plan, may_wait=True)[transfer] < len(_PAGES):
        plan = ReplicaPlan()
        reports = [*sender.link_reports().values(), *receiver.link_reports().values()]
        if failure := next((report.failure for report in reports if report.failure), None):
            raise RuntimeError(failure)
        if time.monotonic() > deadline:
            raise RuntimeError("the pages did not arrive")
