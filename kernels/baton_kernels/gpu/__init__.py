"""Triton kernels for Hopper and Blackwell. Each module holds its kernels and their launch code."""

from baton_kernels.gpu.ops import TritonOps

__all__ = ["TritonOps"]
