"""`torch.distributed` without its globals, so that a process may join and lose many groups."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from baton_core.network import listen, split_address
from baton_engine.distributed.device_thread import DeviceThread
from baton_engine.distributed.topology import Group

Store = c10d.TCPStore

# A timeout closes a group for good, so waits that may rightly be long get none to speak of.
# The watchdog and gRPC's keepalive are what notice a silent peer.
FOREVER = timedelta(days=3650)
# gloo matches tags out of order, which NCCL cannot. So each kind of message keeps to one.
_TAG = 0
_STARTED_TAG = 1
_UNUSED_TAG = 2
# torch reads these as it makes each NCCL group. An aborted collective leaves its buffers
# unfinished and lets the step go on, so nothing may abort the model's communicators. A failed one
# stalls the step, and the worker's own watchdog ends the worker.
_NCCL_ENVIRONMENT = {
    "TORCH_NCCL_BLOCKING_WAIT": "1",  # torch then starts no watchdog thread, which would call NCCL
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",  # and if it did, that would not abort
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
# NCCL chooses an algorithm by the size of a message, and connects each at its first use.
_WARM_UP_BYTES = 1 << 10, 1 << 18, 1 << 22, 1 << 26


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

    def __init__(
        self,
        store: c10d.Store,
        name: str,
        rank: int,
        size: int,
        interface: Interface,
        thread: DeviceThread | None = None,
    ) -> None:
        """Blocks until all ranks have opened the group `name`, which must be new to the store.

        A group that carries a device's tensors is given that device's `thread`.
        """
        super().__init__(rank, size)
        self._thread = thread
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

    def connect(self, device: torch.device) -> None:
        """Blocks until all ranks have come. After it, no collective has to connect."""
        if device.type != "cuda":
            return
        assert self._thread
        self._thread.check()
        os.environ.update(_NCCL_ENVIRONMENT)
        nccl: Any = c10d.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = FOREVER
        store = c10d.PrefixStore(f"{self._name}/nccl", self._store)
        self._backends["cuda"] = nccl(store, self.rank, self.size, options)
        with torch.cuda.device(device):
            for size in _WARM_UP_BYTES:
                self._run_each_collective(size, device)
            torch.cuda.synchronize()

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        x = x.contiguous()
        _run(self._backend(x)._allgather_base, c10d.AllgatherOptions(), out.view(-1), x.view(-1))
        return out

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = torch.empty(sum(received), *x.shape[1:], dtype=x.dtype, device=x.device)
        x = x.contiguous()
        _run(self._backend(x).alltoall_base, c10d.AllToAllOptions(), out, x, received, sent)
        return out

    def all_reduce_(self, x: Tensor) -> Tensor:
        _run(self._backend(x).allreduce, c10d.AllreduceOptions(), [x])
        return x

    # Messages between two ranks are for host tensors. `out` must be the size of the message, or
    # gloo aborts the process.

    def send(self, x: Tensor, peer: int, deadline: timedelta) -> None:
        with _blaming_peer():
            self._backends["cpu"].send([x], peer, _TAG).wait(deadline)

    def receive(self, out: Tensor, peer: int, deadline: timedelta) -> Tensor:
        with _blaming_peer():
            self._backends["cpu"].recv([out], peer, _TAG).wait(deadline)
        return out

    def start_send(self, x: Tensor, peer: int, deadline: timedelta) -> Callable[[], None]:
        """Returns a function that waits for it. Only `start_receive` gets such a message."""
        with _blaming_peer():
            return partial(self._backends["cpu"].send([x], peer, _STARTED_TAG).wait, deadline)

    def start_receive(self, out: Tensor, peer: int, deadline: timedelta) -> Callable[[], None]:
        with _blaming_peer():
            return partial(self._backends["cpu"].recv([out], peer, _STARTED_TAG).wait, deadline)

    def disconnect(self) -> None:
        """End every wait on gloo. Its own `abort` does not, but a timeout closes the sockets."""
        peer = (self.rank + 1) % self.size
        with suppress(RuntimeError):
            never = self._backends["cpu"].recv([torch.empty(1)], peer, _UNUSED_TAG)
            never.wait(timedelta(milliseconds=1))

    def _run_each_collective(self, size_bytes: int, device: torch.device) -> None:
        columns = size_bytes // self.size // torch.bfloat16.itemsize
        x = torch.zeros(self.size, columns, dtype=torch.bfloat16, device=device)
        self.all_gather(x[0])
        self.all_to_all(x, [1] * self.size, [1] * self.size)
        self.all_reduce_(x)

    def _backend(self, x: Tensor) -> Any:
        if self._thread:
            self._thread.check_collective(x)
        return self._backends[x.device.type]


def _run(collective: Callable[..., Any], options: Any, *operands: object) -> None:
    """NCCL queues it on the current stream, and returns nothing to wait for."""
    options.asyncOp = False
    with _blaming_peer():
        if (work := collective(*operands, options)) is not None:
            work.wait()
