"""Whether a link goes straight from device to device, or through host memory."""

import logging
import secrets
from collections.abc import Sequence

import torch

from baton_engine.distributed import nccl
from baton_engine.scheduling.plan import Transport

log = logging.getLogger(__name__)

HOST_ONLY = Transport()


def transport_of(device: torch.device) -> Transport:
    if device.type != "cuda":
        return Transport("gloo", secrets.token_hex(8))  # any two ranks may share a CPU
    try:
        backend = f"NCCL {nccl.version()}"
    except OSError as error:
        log.warning("KV transfers will go through host memory: %s", error)
        return HOST_ONLY
    return Transport(backend, str(torch.cuda.get_device_properties(device).uuid))


def can_link_directly(senders: Sequence[Transport], receivers: Sequence[Transport]) -> bool:
    """NCCL refuses two ranks on one GPU. A worker of release 0.1.0 names no transport."""
    ranks = [*senders, *receivers]
    if not senders or not receivers or HOST_ONLY in ranks:
        return False
    has_one_backend = len({rank.backend for rank in ranks}) == 1
    return has_one_backend and len({rank.device for rank in ranks}) == len(ranks)
