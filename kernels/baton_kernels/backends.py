"""Chooses the fastest ops that this installation has for a device."""

from dataclasses import replace

import torch

from baton_core.errors import StartupError
from baton_kernels.reference import Ops


def select_ops(
    dtype: torch.dtype, device: torch.device, threads: int, *, deterministic: bool = False
) -> Ops:
    """Triton on a GPU. On a CPU the C++ kernels, or the references if pip could not build them."""
    torch.set_num_threads(1)  # a second pool of spinning threads would starve the kernels' own
    if device.type == "cuda":
        from baton_kernels.gpu import TritonOps
        from baton_kernels.gpu.target import Target

        return TritonOps(dtype, device, replace(Target.of(device), deterministic=deterministic))
    try:
        from baton_kernels.cpu import CpuOps
    except ImportError as error:
        if error.path and error.name == "baton_kernels.cpu._native":  # it loads, but lacks a name
            raise StartupError("the CPU kernels are out of date; run `pip install -e .`") from None
        torch.set_num_threads(threads)
        return Ops(dtype)
    try:
        return CpuOps(dtype, threads)
    except ValueError as error:
        raise StartupError(str(error)) from None
