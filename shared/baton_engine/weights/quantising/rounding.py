"""From float weights to integer codes.

Each group is rounded on its own, by elementwise arithmetic in a fixed order. So the codes do not
depend on the device, the threads or the shard, and workers that quantise apart still agree.
"""

import torch
from torch import Tensor

from baton_kernels import Grouped
from baton_kernels.grouped import DEFAULT_ZERO, ZERO_STEPS, Code, join_nibbles

SCALE_DTYPE = torch.bfloat16

_TINY = 1e-30
_LARGEST_INT4 = 15
# Into how many steps to cut a group's range. Above 15 its extremes are clipped, for a finer step.
_TRIAL_STEPS = (14.6, 15.2, 15.8)


def quantise(rows: Tensor, code: Code, group: int) -> Grouped:
    """`rows` is [out, in], and `group` is a power of two."""
    outputs, inputs = rows.shape
    padded = torch.nn.functional.pad(rows, (0, -inputs % group))
    x = padded.reshape(-1, group).T.to(torch.float32, memory_format=torch.contiguous_format)
    levels, scales, zeros = _round_int4(x) if code == "int4" else _round_int8(x)
    codes = levels.to(torch.uint8).T.reshape(outputs, -1)[:, :inputs]
    return Grouped(
        code,
        inputs,
        group,
        codes=join_nibbles(codes) if code == "int4" else codes,
        scales=scales.to(SCALE_DTYPE).view(outputs, -1),
        zeros=None if zeros is None else zeros.to(torch.uint8).view(outputs, -1),
    )


# Below, x is [inputs of a group, groups].


def _round_int8(x: Tensor) -> tuple[Tensor, Tensor, None]:
    """Symmetric, with no search: the error is far below that of 4 bits as it is."""
    scales = _stored(x.abs().amax(0) * (1 / 127))
    return (x / scales).round_().clamp_(-128, 127).add_(DEFAULT_ZERO["int8"]), scales, None


def _round_int4(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each trial rounds x to a grid, and fits a scale and a zero to its codes. The best wins."""
    low = x.amin(0).clamp_(max=0)
    high = x.amax(0).clamp_(min=0)
    unit = (high - low).clamp_(min=_TINY)
    centre = (high + low) * 0.5
    spread = (x - centre).div_(unit)  # from −0.5 to 0.5
    mean = _sum(spread) * (1 / len(x))
    deviations = spread - mean

    best_gain = torch.zeros_like(unit)
    best_slope = torch.full_like(unit, 1 / _LARGEST_INT4)
    best_mean = mean * _LARGEST_INT4 + _LARGEST_INT4 / 2
    for steps in _TRIAL_STEPS:
        levels = (spread * steps).add_(_LARGEST_INT4 / 2).round_().clamp_(0, _LARGEST_INT4)
        total = levels.sum(0)  # of small integers, so exact in any order
        covariance = _sum(levels * deviations)
        variance = levels.mul_(levels).sum(0) - total * total * (1 / len(x))
        slope = covariance / variance.clamp_(min=_TINY)
        gain = (slope * covariance).where(variance > _TINY, 0)  # by which the squared error falls
        is_better = gain > best_gain
        best_gain = gain.where(is_better, best_gain)
        best_slope = slope.where(is_better, best_slope)
        best_mean = (total * (1 / len(x))).where(is_better, best_mean)

    scales = _stored(best_slope * unit)
    zeros = best_mean - (mean * unit + centre) / scales
    zeros = (zeros * ZERO_STEPS["int4"]).round_().clamp_(0, 255)
    levels = (x / scales).add_(zeros * (1 / ZERO_STEPS["int4"]))
    return levels.round_().clamp_(0, _LARGEST_INT4), scales, zeros


def _stored(scales: Tensor) -> Tensor:
    """As they will read back, since the codes must suit those."""
    return scales.clamp(min=_TINY).to(SCALE_DTYPE).float()


def _sum(x: Tensor) -> Tensor:
    """Over the first axis, by halves. `Tensor.sum` chooses its order by device and shape."""
    while len(x) > 1:
        x = x[: len(x) // 2] + x[len(x) // 2 :]
    return x[0]
