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
from baton_engine.handoff.ports import ReceivingPort, SendingPort
from baton_engine.scheduling.plan import Destination, Landing, LinkSpec, ReplicaPlan, Shipment
from baton_kernels import Ops

_HELD = {Buffer("trial", 1, 512, torch.bfloat16): range(1)}
_PAGES, _PAGE_SIZE = list(range(2048)), 64  # 128 MiB
_PATIENCE = timedelta(seconds=60)


def trial_transfer(source: Ops, target: Ops, host: str) -> float:
    """Bytes per second, from cache to cache. Raises `RuntimeError` if they do not arrive intact."""
    sent, received = (KVCache(_HELD, len(_PAGES), _PAGE_SIZE, ops) for ops in (source, target))
    sender = SendingPort(sent, 0, host, _PATIENCE)
    receiver = ReceivingPort(received, 0, host, _PATIENCE)
    store = host_store(host)
    link = LinkSpec("trial", join_address(host, store.port), Layout(), Layout())
    (buffer,) = _HELD
    try:
        sender.open(link)
        receiver.open(link)
        for transfer in range(2):  # the first also connects
            pages = sent[buffer].values.normal_()[: len(_PAGES)]
            started = time.perf_counter()
            with using(source.device):
                shipment = Shipment(Destination(link.id, transfer, 0), 0, _PAGES)
                sender.move_pages(ReplicaPlan(shipments=[shipment]), idle=True)
            with using(target.device):
                _land(Landing(transfer, _PAGES), sender, receiver)
            seconds = time.perf_counter() - started
            if not torch.equal(received[buffer].values[: len(_PAGES)].cpu(), pages.cpu()):
                raise RuntimeError("the pages that arrived differ from those sent")
        return pages.nbytes / seconds
    finally:
        sender.close(link.id)
        receiver.close(link.id)
        for thread in threading.enumerate():  # one still in native code would abort the exit
            if thread.name.startswith(link.id):
                thread.join(timeout=5)


def _land(landing: Landing, sender: SendingPort, receiver: ReceivingPort) -> None:
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    while receiver.move_pages(ReplicaPlan(landings=[landing]), idle=True) != [len(landing.pages)]:
        for cause in (sender.broken_links() | receiver.broken_links()).values():
            raise RuntimeError(cause)
        if time.monotonic() > deadline:
            raise RuntimeError("the pages did not arrive")
