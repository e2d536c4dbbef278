"""Hyper-connections, which widen the residual to n streams."""

import torch
from torch import Tensor
from torch.nn import functional

from baton_kernels.activations import Activations
from baton_kernels.operands import HyperWeights
from baton_kernels.reference.rowwise import RowwiseOps


class StreamOps(RowwiseOps):
    def mix_norm(
        self,
        streams: Tensor,
        update: Tensor | None,
        mixing: Tensor | None,
        hyper: HyperWeights,
        weight: Tensor,
        eps: float,
        *,
        for_fp8: bool = False,
    ) -> tuple[Tensor, Tensor, Activations]:
        """`add_norm` for streams [T, n, hidden]: end one sublayer, and begin the next.

        With an update y [T, hidden], the streams become Xⱼ = postⱼ·y + Σᵢ combᵢⱼ·Xᵢ, contiguous.
        Without one they stay as they are, and may be one row expanded n times.
        `mixing` is float32 [T, n + n²]: post, and then comb by rows.

        Returns the streams, the next sublayer's mixing, and its input, the RMS norm of Σᵢ preᵢ·Xᵢ.
        If `hyper` has only the rows of pre, that mixing is [T, 0].
        """
        n = streams.shape[1]
        if update is not None:
            assert mixing is not None
            post = mixing[:, :n, None]
            comb = mixing[:, n:].unflatten(1, (n, n))
            streams = (post * update[:, None] + comb.mT @ streams.float()).to(streams.dtype)
        flat = streams.float().flatten(1)
        logits = functional.rms_norm(flat, flat.shape[1:], eps=eps) @ hyper.fn.T
        logits = logits * hyper.scale + hyper.base
        pre = logits[:, :n].sigmoid() + hyper.eps
        merged = (pre[:, :, None] * streams).sum(1)
        x = functional.rms_norm(merged, weight.shape, weight, eps).to(streams.dtype)
        if len(hyper.fn) == n:
            return streams, logits[:, :0], x
        post = 2 * logits[:, n : 2 * n].sigmoid()
        comb = _sinkhorn(logits[:, 2 * n :].unflatten(1, (n, n)), hyper)
        return streams, torch.cat([post, comb.flatten(1)], dim=1), x


def _sinkhorn(logits: Tensor, hyper: HyperWeights) -> Tensor:
    """[T, n, n], whose rows and columns each sum to nearly 1."""
    comb = logits.softmax(2) + hyper.eps
    comb = comb / (comb.sum(1, keepdim=True) + hyper.eps)
    for _ in range(hyper.iterations - 1):
        comb = comb / (comb.sum(2, keepdim=True) + hyper.eps)
        comb = comb / (comb.sum(1, keepdim=True) + hyper.eps)
    return comb
