"""The ops on a GPU: Triton kernels, and cuBLAS for unquantised dense products."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from baton_kernels.gpu import (
    attention,
    experts,
    indexer,
    latent_attention,
    products,
    ranking,
    routers,
    sampling,
    vectors,
)
from baton_kernels.gpu.pages import copy_pages
from baton_kernels.gpu.products import Operand
from baton_kernels.gpu.target import Target
from baton_kernels.operands import Matrix, Norm, Paged, Rotation, SamplingRows, TokenMap
from baton_kernels.reference import Ops


class TritonOps(Ops):
    """No op reads a tensor on the host, so a CUDA graph can capture any of them.

    In bf16, whatever is multiplied by FP8 weights or index keys is first quantised to FP8, as the
    model was trained. In float32 nothing is, and every product is IEEE.
    """

    name = "Triton"

    def __init__(
        self, dtype: torch.dtype, device: torch.device | str, target: Target | None = None
    ) -> None:
        if dtype not in (torch.bfloat16, torch.float32):
            raise ValueError(f"the Triton kernels compute in bfloat16 or float32, not {dtype}")
        super().__init__(dtype, device)
        self.activation_dtype = dtype
        self.target = target or Target.of(self.device)

    # Weights

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        """Rows are dense, and the scales that one step of a product needs are adjacent."""
        device = "meta" if weight.is_meta else self.device
        dtype = self.dtype if scales is None else weight.dtype
        data = torch.empty(weight.shape, dtype=dtype, device=device).copy_(weight)
        if scales is not None:
            scales = torch.empty(scales.mT.shape, device=device).mT.copy_(scales)
        return Matrix(tuple(weight.shape), data, scales)

    def linear(self, x: Tensor, weight: Matrix, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or x.dtype
        if weight.scales is None:
            if dtype == x.dtype:
                return x @ weight.data.T
            if x.is_cpu:  # which has no `out_dtype`
                return super().linear(x, weight, dtype)
            return torch.mm(x, weight.data.T, out_dtype=torch.float32).to(dtype)
        outputs, depth = weight.shape
        splits = products.depth_splits(self.target, len(x), outputs, depth, x.dtype)
        inputs = self._activations(x, weight, splits)
        weights = _operand(weight, splits)
        if splits == 1:
            return products.product(self.target, inputs, weights, None, dtype)[:, 0]
        terms = products.product(self.target, inputs, weights, None, torch.float32)
        return products.sum_terms(self.target, terms, dtype)

    def linear_per_head(self, x: Tensor, weight: Matrix) -> Tensor:
        by_head = x.transpose(0, 1)
        if weight.scales is not None:  # the model is not trained to have these inputs quantised
            return products.product(
                self.target, Operand.of(by_head), _operand(weight), None, x.dtype
            )
        out = x.new_empty(*x.shape[:2], weight.shape[1])
        torch.bmm(by_head, weight.data.mT, out=out.transpose(0, 1))
        return out

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        inputs = self._activations(x, gate)
        return products.product(self.target, inputs, _operand(gate), _operand(up), x.dtype)[:, 0]

    def _activations(self, x: Tensor, weight: Matrix, splits: int = 1) -> Operand:
        if weight.scales is None or x.dtype == torch.float32:
            return Operand.of(x, splits=splits)
        values, scales = vectors.quantise(self.target, x)
        return Operand.of(values, scales, splits=splits)

    # Norms and positions

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return vectors.rms_norm(self.target, x, weight, eps)

    def rotate_(self, x: Tensor, positions: Tensor, table: Tensor, *, interleaved: bool) -> None:
        vectors.rotate_(self.target, x, Rotation(positions, table, interleaved))

    # The cache and attention

    def write_cache(
        self,
        cache: Paged,
        slots: Tensor,
        x: Tensor,
        *,
        norm: Norm | None = None,
        rotation: Rotation | None = None,
    ) -> None:
        vectors.write_cache(self.target, cache, slots, x, norm, rotation)

    def copy_pages(
        self, caches: Sequence[Tensor], pages: Tensor, data: Tensor, *, gather: bool
    ) -> None:
        copy_pages(self.target, caches, pages, data, gather=gather)

    def attention(
        self,
        queries: Tensor,
        keys: Paged,
        values: Paged,
        tokens: TokenMap,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        return attention.attention(
            self.target, queries, keys, values, _dense(tokens), scale, window
        )

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, keys: Paged, tokens: TokenMap, count: int
    ) -> Tensor:
        return indexer.select_keys(self.target, queries, head_weights, keys, _dense(tokens), count)

    def latent_attention(
        self,
        latent_queries: Tensor,
        rope_queries: Tensor,
        latents: Paged,
        rope_keys: Paged,
        tokens: TokenMap,
        selected: Tensor | None,
        scale: float,
    ) -> Tensor:
        return latent_attention.latent_attention(
            self.target,
            latent_queries,
            rope_queries,
            latents,
            rope_keys,
            _dense(tokens),
            None if selected is None else selected.contiguous(),
            scale,
        )

    # Experts

    def route_softmax(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return routers.route_softmax(self.target, logits, count)

    def route_grouped(
        self,
        logits: Tensor,
        bias: Tensor,
        *,
        groups: int,
        kept_groups: int,
        count: int,
        normalise: bool,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        return routers.route_grouped(
            self.target,
            logits,
            bias,
            groups=groups,
            kept_groups=kept_groups,
            count=count,
            normalise=normalise,
            scale=scale,
        )

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Each expert's output has x's type. They are summed in float32, in `chosen` order."""
        target = self.target
        chosen = chosen.contiguous()
        weights = weights.contiguous()
        routing = experts.sort_pairs(target, chosen, gate.shape[0])
        inner = experts.expert_product(
            target, self._activations(x, gate), routing, _operand(gate), _operand(up), x.dtype
        )
        terms = experts.expert_product(
            target, self._activations(inner, down), routing, _operand(down), None, x.dtype
        ).view(*chosen.shape, x.shape[1])
        return products.sum_terms(target, terms, dtype or x.dtype, chosen, weights)

    # Sampling

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        return sampling.sample(self.target, logits, rows)

    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        best = tokens.new_empty(len(logits), min(count, logits.shape[1]))
        if count:
            ranking.top_k(self.target, logits, best)
        order = logits.gather(1, best.long()).argsort(dim=1, descending=True, stable=True)
        best = best.gather(1, order)
        logprobs = logits.log_softmax(1)
        return (
            logprobs.gather(1, tokens.long()[:, None])[:, 0],
            best,
            logprobs.gather(1, best.long()),
        )


def _operand(matrix: Matrix, splits: int = 1) -> Operand:
    return Operand.of(matrix.data, matrix.scales, splits=splits)


def _dense(tokens: TokenMap) -> TokenMap:
    return replace(
        tokens, positions=tokens.positions.contiguous(), sequences=tokens.sequences.contiguous()
    )
