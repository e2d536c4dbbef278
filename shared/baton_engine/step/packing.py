"""Several small tensors in one buffer, so that a single copy takes them all to the device."""

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a kernel again for an address that is less aligned


def pack(tensors: list[Tensor]) -> Tensor:
    """The bytes of contiguous host tensors."""
    starts = _starts(tensors)
    packed = np.zeros(max(starts[-1], _ALIGNMENT), np.uint8)  # torch cannot view an empty one
    for tensor, start in zip(tensors, starts, strict=False):
        packed[start : start + tensor.nbytes] = tensor.numpy().reshape(-1).view(np.uint8)
    return torch.from_numpy(packed)


def unpack(packed: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Views of `pack(like)`, or of a copy of it."""
    return [
        packed[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for tensor, start in zip(like, _starts(like), strict=False)
    ]


def _starts(tensors: list[Tensor]) -> list[int]:
    """Of each tensor, and then the end of the last."""
    starts = [0]
    for tensor in tensors:
        starts.append(starts[-1] + -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT)
    return starts
