"""Launches as plain data, which can be counted here and compiled in another process."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from baton_kernels.gpu.target import PROCESSORS, Target

_ALIGNMENT = 16  # all that Triton asks of an address
_MAX_GRID = (2**31 - 1, 2**16 - 1, 2**16 - 1)  # along each axis of a grid


@dataclass(frozen=True, slots=True)
class _Pointer:
    """What the compiler sees of a tensor."""

    dtype: torch.dtype
    misalignment: int

    def data_ptr(self) -> int:
        return self.misalignment


@dataclass(frozen=True, slots=True)
class Variant:
    """A kernel with the arguments of a launch. Two are equal if they would run the same binary."""

    module: str
    kernel: str
    specialisation: Hashable = field(repr=False)
    args: tuple[Any, ...] = field(compare=False, repr=False)
    constants: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> Self:
        args = _without_tensors(args)
        _, types, options = _specialiser(kernel)(*args, **constants)
        specialisation = *types, *options.items()
        return cls(kernel.fn.__module__, kernel.fn.__name__, specialisation, args, constants)


@dataclass(frozen=True)
class RecordingTarget(Target):
    """Notes each launch in place of running it, so the operands may be meta tensors."""

    launches: list[Variant] = field(default_factory=list)

    @classmethod
    def for_arch(cls, arch: int) -> Self:
        return cls(arch, PROCESSORS[arch])

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        if any(size > most for size, most in zip(grid, _MAX_GRID, strict=False)):
            raise ValueError(f"CUDA would refuse the grid {grid} of {kernel.fn.__name__}")
        if all(grid):
            self.launches.append(Variant.of(kernel, args, constants))


def _without_tensors(args: tuple[Any, ...]) -> tuple[Any, ...]:
    plain = []
    for arg in args:
        if isinstance(arg, Tensor):
            arg = _Pointer(arg.dtype, arg.data_ptr() % _ALIGNMENT)
        elif isinstance(arg, tuple):
            arg = _without_tensors(arg)
        plain.append(arg)
    return type(args)(*plain) if hasattr(args, "_fields") else tuple(plain)


@cache
def _specialiser(kernel: Any) -> Callable[..., tuple[object, list[Hashable], dict[str, Hashable]]]:
    """Triton's own rule for when two launches share a binary. It is the same for every GPU."""
    if not isinstance(kernel, JITFunction):  # the interpreter's stand-in
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(kernel.signature, kernel.params, backend)  # type: ignore[no-any-return]
