"""Hyper-connections. The residual is n streams X, [T, n, hidden], which each sublayer mixes."""

from torch import Tensor

from baton_engine.models.deepseek_v4.config import V4Config
from baton_engine.models.layers import Residual
from baton_engine.weights.loader import Loader
from baton_kernels import Activations, HyperWeights


class HyperConnection:
    """A sublayer reads norm(Σᵢ preᵢ·Xᵢ), and its result y makes X′ⱼ = postⱼ·y + Σᵢ combᵢⱼ·Xᵢ.

    pre, post and comb all come from the streams. The head of the model has only pre.
    """

    def __init__(
        self, load: Loader, config: V4Config, name: str, norm: str, *, is_head: bool = False
    ) -> None:
        n = config.hc_mult
        parts = [n] if is_head else [n, n, n * n]
        scales = load.vector(f"{name}_scale", len(parts))
        self.ops = load.ops
        self.weights = HyperWeights(
            fn=load.floats(f"{name}_fn", (sum(parts), config.state_size)),
            scale=_repeated(scales, parts),
            base=load.vector(f"{name}_base", sum(parts)),
            eps=config.hc_eps,
            iterations=config.hc_sinkhorn_iters,
        )
        self.norm = load.vector(f"{norm}.weight", config.hidden_size)
        self.eps = config.rms_norm_eps
        self.for_fp8 = config.has_fp8_weights and not is_head

    def __call__(self, residual: Residual) -> Activations:
        return self.begin(residual)[1]

    def begin(self, residual: Residual) -> tuple[Residual, Activations]:
        """The residual that awaits the sublayer's result, and the sublayer's input."""
        streams, mixing, x = self.ops.mix_norm(
            residual.stream,
            residual.update,
            residual.mixing,
            self.weights,
            self.norm,
            self.eps,
            for_fp8=self.for_fp8,
        )
        return Residual(streams, mixing=mixing), x

    def streams(self, residual: Residual) -> Tensor:
        """With the last sublayer's result mixed in."""
        return self.begin(residual)[0].stream


def _repeated(values: Tensor, counts: list[int]) -> Tensor:
    repeated = values.new_empty(sum(counts))
    for part, value in zip(repeated.split(counts), values, strict=True):
        part.copy_(value)
    return repeated
