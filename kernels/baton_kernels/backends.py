"""Chooses the fastest ops that this installation has."""

import torch

from baton_kernels.reference import Ops


def select_ops(dtype: torch.dtype, threads: int) -> Ops:
    """The native CPU kernels, or the references if pip found no compiler to build them."""
    try:
        from baton_kernels.cpu import CpuOps
    except ImportError:
        torch.set_num_threads(threads)
        return Ops(dtype)
    torch.set_num_threads(1)  # a second pool of spinning threads would starve the kernels' own
    return CpuOps(dtype, threads)
