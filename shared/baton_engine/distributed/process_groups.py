"""`torch.distributed` without its globals, so that a process may join and lose many groups."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from baton_core.network import listen, split_address
from baton_engine.distributed.topology import Group

Store = c10d.TCPStore

# A timeout closes a group for good, so waits that may rightly be long get none to speak of.
# The watchdog and gRPC's keepalive are what notice a silent peer.
FOREVER = timedelta(days=3650)
_TAG = 0  # gloo would match other tags out of order, which NCCL cannot
# torch reads these as it makes each NCCL group. By default a lost peer ends the whole process.
_NCCL_ENVIRONMENT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # abort the communicator, and nothing else
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
_PAIR_BLOCKS = 8  # leaves the other processors to the model, and halves a pair's buffers


class PeerLostError(RuntimeError):
    """An exchange failed, since another rank has gone or cannot be reached."""


@contextmanager
def _blaming_peer() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(str(error).partition("\n")[0]) from None


def host_store(host: str, port: int = 0) -> Store:
    """A rendezvous store. Given no socket, torch would listen on every interface."""
    listener = listen(host, port)
    port = listener.getsockname()[1]
    return Store(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join_store(address: str, patience: timedelta) -> Store:
    return Store(*split_address(address), timeout=patience)


class Interface:
    """Where gloo listens. Groups share one, since its thread wakes 100 times a second."""

    def __init__(self, host: str) -> None:
        self.device = c10d.ProcessGroupGloo.create_device(hostname=host)


class ProcessGroup(Group):
    """Ranks in separate processes. Host tensors go by gloo, and GPU tensors by NCCL.

    Its methods raise `PeerLostError` when a peer is lost.
    """

    def __init__(self, store: Store, name: str, rank: int, size: int, interface: Interface) -> None:
        """Blocks until all ranks have opened the group `name`, which must be new to the store."""
        super().__init__(rank, size)
        self._store = store
        self._name = name
        gloo: Any = c10d.ProcessGroupGloo  # torch's stubs lack most of it
        options = gloo._Options()
        options._devices = [interface.device]
        options._threads = 1
        options._timeout = store.timeout  # type: ignore[attr-defined]
        own_store = c10d.PrefixStore(f"{name}/gloo", store)
        with _blaming_peer():
            self._backends = {"cpu": gloo(own_store, rank, size, options)}
        self._backends["cpu"]._set_default_timeout(FOREVER)

    def add_nccl(self, *, abortable: bool = False) -> None:
        """NCCL connects at the first GPU tensor. Only a non-blocking group aborts safely."""
        os.environ.update(_NCCL_ENVIRONMENT)
        nccl: Any = c10d.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = FOREVER
        # torch takes streams from a small pool for each priority. This keeps the model's apart.
        options.is_high_priority_stream = not abortable
        if abortable:
            options.config.blocking = 0
            options.config.max_ctas = _PAIR_BLOCKS
        store = c10d.PrefixStore(f"{self._name}/nccl", self._store)
        self._backends["cuda"] = nccl(store, self.rank, self.size, options)

    def abort(self) -> None:
        """End whatever NCCL has under way. That can take long, so it gets its own thread."""
        if nccl := self._backends.pop("cuda", None):
            threading.Thread(target=nccl.abort, daemon=True).start()

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        x = x.contiguous()
        with _blaming_peer():
            self._backend(x)._allgather_base(out.view(-1), x.view(-1)).wait()
        return out

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = torch.empty(sum(received), *x.shape[1:], dtype=x.dtype, device=x.device)
        x = x.contiguous()
        with _blaming_peer():
            self._backend(x).alltoall_base(out, x, received, sent).wait()
        return out

    def all_reduce_(self, x: Tensor) -> Tensor:
        with _blaming_peer():
            self._backend(x).allreduce([x]).wait()
        return x

    # Given a deadline, NCCL's wait blocks this thread as gloo's does, and not only its stream.

    def send(self, x: Tensor, peer: int, deadline: timedelta) -> None:
        with _blaming_peer():
            self._backend(x).send([x], peer, _TAG).wait(deadline)

    def receive(self, out: Tensor, peer: int, deadline: timedelta) -> Tensor:
        """`out` must be the size of the message, or gloo aborts the process and NCCL hangs."""
        with _blaming_peer():
            self._backend(out).recv([out], peer, _TAG).wait(deadline)
        return out

    def _backend(self, x: Tensor) -> Any:
        if (backend := self._backends.get(x.device.type)) is None:
            raise RuntimeError("the group was aborted")
        return backend
