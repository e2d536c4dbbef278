"""A stand-in for one rank's GPU. Its tensors are meta tensors, which have shapes and no values.

Meta tensors alone would let a host tensor slip into most ops, so each operand is checked here.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from baton_engine.rehearsal.trace import RehearsalError, Trace
from baton_kernels.gpu.target import PROCESSORS
from baton_kernels.gpu.variants import RecordingTarget

META = torch.device("meta")

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}

_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
# torch works out many shapes in Python, slowly, and each layer and rank asks for the same ones.
_known_layouts: dict[Hashable, _Layout] = {}


class MetaDevice(TorchDispatchMode):
    """While it is active, it owns the tensors that are made on `META`, and traces their use.

    Any other meta tensor is not on it: that of another rank, or of a checkpoint's outline.
    """

    def __init__(self, arch: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.target = _Target(arch, PROCESSORS[arch], device=self)
        self.trace = Trace()
        self.capturing = False
        self.allocated = 0
        self._allocated_at_start = 0
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and torch's guard against that slows each op

    @contextmanager
    def tracing(self) -> Iterator[Trace]:
        """The work of the block goes to a trace of its own."""
        outer = self.trace, self._allocated_at_start
        self.trace = Trace()
        self._allocated_at_start = self.allocated
        try:
            yield self.trace
        finally:
            self.trace, self._allocated_at_start = outer

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage()._cdata in self._storages

    def require(self, operands: Iterable[Tensor], user: object) -> None:
        for tensor in operands:
            if not self.holds(tensor):
                place = "another device" if tensor.is_meta else "the host"
                kind = f"{tensor.dtype}{list(tensor.shape)}"
                raise RehearsalError(f"{user} was given a tensor on {place}: {kind}")

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_composite(op):  # inference mode leaves these whole, though some copy and some do not
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view:
            return op(*args, **kwargs)
        operands = _tensors((*args, *kwargs.values()))
        destination = kwargs.get("device")
        if destination != META and not any(map(self.holds, operands)):
            return op(*args, **kwargs)
        if destination not in (None, META):
            return self._download(op, args[0], kwargs)
        if op is aten._local_scalar_dense.default:
            raise RehearsalError("a value was read on the host, which would wait for the device")
        self._check_operands(op, operands)
        result = _run(op, args, kwargs)
        outputs = _tensors([result])
        if op.overloadpacket not in _ALLOCATIONS and any(output.numel() for output in outputs):
            self.trace.torch_launches += 1
        for output in outputs:
            self._allocate(output)
        return result

    def _check_operands(self, op: OpOverload, operands: list[Tensor]) -> None:
        if op.overloadpacket in _ALLOCATIONS:
            return
        is_upload = op is aten._to_copy.default or (
            op is aten.copy_.default and self.holds(operands[0])
        )
        if is_upload and not self.capturing:  # a graph would not read the host's tensor again
            return
        # CUDA kernels take a host tensor with no axes by value.
        self.require((tensor for tensor in operands if tensor.ndim or tensor.is_meta), op)

    def _download(self, op: OpOverload, tensor: Tensor, kwargs: dict[str, Any]) -> Tensor:
        if self.capturing or not kwargs.get("non_blocking"):
            raise RehearsalError(f"{op} copies to the host, and would wait for the device")
        return torch.zeros(tensor.shape, dtype=kwargs.get("dtype") or tensor.dtype)

    def _allocate(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        key = storage._cdata
        size = storage.nbytes()
        if key in self._storages:
            return

        def free(_: object) -> None:
            del self._storages[key]
            self.allocated -= size

        self._storages[key] = weakref.ref(storage, free)
        self.allocated += size
        self.trace.peak_bytes = max(
            self.trace.peak_bytes, self.allocated - self._allocated_at_start
        )


@dataclass(frozen=True)
class _Target(RecordingTarget):
    device: MetaDevice = field(kw_only=True)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        self.device.require(_tensors(args), kernel.fn.__name__)
        super().launch(kernel, grid, *args, **constants)
        self.device.trace.triton_launches.update(self.launches)
        self.launches.clear()


@cache
def _is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _run(op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    key = op, _outline(args), _outline(kwargs.items())
    if layout := _known_layouts.get(key):
        shape, strides, dtype = layout
        return torch.empty_strided(shape, strides, dtype=dtype, device=META)
    result = op(*args, **kwargs)
    if isinstance(result, Tensor) and not _shares_memory(result, (*args, *kwargs.values())):
        _known_layouts[key] = result.shape, result.stride(), result.dtype
    return result


def _shares_memory(result: Tensor, args: Iterable[Any]) -> bool:
    return any(result.untyped_storage() is arg.untyped_storage() for arg in _tensors(args))


def _outline(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """All about the values that can decide the layout of a result."""
    outline: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            outline.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, list | tuple):
            outline.append(_outline(value))
        else:
            outline.append((type(value), value))
    return tuple(outline)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found
