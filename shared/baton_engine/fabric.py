"""`torch.distributed` without its globals, so that a process may join and lose many groups."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, TCPStore

from baton_core.network import listen, split_address
from baton_engine.topology import Group

Store = TCPStore

# A timeout closes a gloo group for good, so waits that may rightly be long get none to speak of.
# The watchdog and gRPC's keepalive are what notice a silent peer.
FOREVER = timedelta(days=3650)
_TAG = 0  # gloo would match other tags out of order, which NCCL cannot


def host_store(host: str, port: int = 0) -> Store:
    """A rendezvous store. Given no socket, torch would listen on every interface."""
    listener = listen(host, port)
    port = listener.getsockname()[1]
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join_store(address: str, patience: timedelta) -> Store:
    return TCPStore(*split_address(address), timeout=patience)


class ProcessGroup(Group):
    """Ranks in separate processes. Its methods raise `RuntimeError` when a peer is lost."""

    def __init__(self, store: Store, name: str, rank: int, size: int, host: str) -> None:
        """Blocks until all ranks have opened the group `name`, which must be new to the store."""
        super().__init__(rank, size)
        gloo: Any = ProcessGroupGloo  # torch's stubs lack most of it
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._threads = 1
        options._timeout = store.timeout
        self._backend = gloo(PrefixStore(name, store), rank, size, options)
        self._backend._set_default_timeout(FOREVER)

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        self._backend.allgather([list(out)], [x.contiguous()]).wait()
        return out

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = torch.empty(sum(received), *x.shape[1:], dtype=x.dtype, device=x.device)
        self._backend.alltoall_base(out, x.contiguous(), received, sent).wait()
        return out

    def send(self, x: Tensor, peer: int, deadline: timedelta) -> None:
        self._backend.send([x], peer, _TAG).wait(deadline)

    def receive(self, out: Tensor, peer: int, deadline: timedelta) -> Tensor:
        """`out` must be the size of the message: gloo aborts the process if it is too small."""
        self._backend.recv([out], peer, _TAG).wait(deadline)
        return out
