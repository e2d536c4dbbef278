"""The ops as C++ kernels. Importing this raises ImportError if the extension was not built."""

from baton_kernels.cpu.ops import INSTRUCTION_SETS, CpuOps

__all__ = ["INSTRUCTION_SETS", "CpuOps"]
