"""The device of a rank, and copies to and from it that never make the host wait for a kernel."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from baton_core.errors import StartupError
from baton_core.settings import Settings

CPU = torch.device("cpu")


def select_device(settings: Settings, local_ranks: int, local_rank: int) -> torch.device:
    gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if gpus == 0 and settings.device != "cuda":
        return CPU
    if settings.base_gpu_id + local_ranks > gpus:
        raise StartupError(
            f"this worker needs {local_ranks} GPU(s) from number {settings.base_gpu_id} on, but "
            f"torch {torch.__version__} sees {gpus}; lower --tp-size, or use --device cpu"
        )
    return torch.device("cuda", settings.base_gpu_id + local_rank)


def using(device: torch.device) -> AbstractContextManager[Any]:
    """Kernels launch on the current GPU, which each thread has to set for itself."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would first wait for every kernel in the stream."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def upload_array(values: ArrayLike, dtype: type, device: torch.device) -> Tensor:
    """numpy reads a long list several times faster than torch does."""
    return upload(torch.from_numpy(np.asarray(values, dtype)), device)


class Marker:
    """The present point in a device's stream of work."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.current_stream(device).record_event()

    @property
    def is_reached(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()


class SideStream:
    """A GPU's stream beside that of the steps. Other devices have only the one."""

    def __init__(self, device: torch.device, priority: int = -1) -> None:
        """By default its few blocks go ahead of a step's many."""
        self._device = device
        self._stream: Any = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=priority)

    @property
    def pointer(self) -> int:
        return int(self._stream.cuda_stream) if self._stream else 0

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def mark(self) -> Marker:
        with self.current():
            return Marker(self._device)

    def keep(self, tensor: Tensor) -> None:
        """Its memory is not used again until this stream's work so far has ended."""
        if self._stream:
            tensor.record_stream(self._stream)


def download(tensor: Tensor) -> Tensor:
    """On the host, and valid once a later `Marker` has been waited for."""
    return tensor.to(CPU, non_blocking=True)
