"""`Ops` on the C++ extension, which checks every argument and allocates the results."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from baton_kernels import fp8
from baton_kernels.activations import Activations, unquantised
from baton_kernels.cpu._native import Context, instruction_sets
from baton_kernels.cpu.arena import Arena, shared_arena
from baton_kernels.cpu.recording import record
from baton_kernels.grouped import BITS, BLOCK, Grouped
from baton_kernels.operands import (
    Compression,
    Entries,
    ExpertShard,
    HyperWeights,
    Matrix,
    Norm,
    Paged,
    Rotation,
    SamplingRows,
    TokenMap,
)
from baton_kernels.reference import Ops, split_pages, within_shard

INSTRUCTION_SETS = instruction_sets()  # those that this processor can run, fastest first


class CpuOps(Ops):
    """The ops on `threads` threads, the caller's included.

    `isa`, or else the variable BATON_CPU_ISA, forces one of `INSTRUCTION_SETS`.
    """

    batch_invariant = True
    replays = True
    sums_exactly = True

    def __init__(self, dtype: torch.dtype, threads: int = 1, isa: str | None = None) -> None:
        if dtype not in (torch.bfloat16, torch.float32):
            raise ValueError(f"the CPU kernels compute in bfloat16 or float32, not {dtype}")
        self.isa = isa or os.environ.get("BATON_CPU_ISA") or next(iter(INSTRUCTION_SETS))
        if self.isa not in INSTRUCTION_SETS:
            raise ValueError(
                f"{'isa' if isa else 'BATON_CPU_ISA'} asks for {self.isa!r}, "
                f"but this CPU can run only: {', '.join(INSTRUCTION_SETS)}"
            )
        super().__init__(dtype)
        self.name = f"C++ {self.isa}"
        self._context = Context(INSTRUCTION_SETS[self.isa], dtype == torch.bfloat16, threads)
        self._arena = Arena()

    def record(self, function: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        return record(self._context, function)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._arena.empty(shape, dtype)

    # Weights

    @contextmanager
    def sharing_weights(self, path: str, size: int, contents: str) -> Iterator[None]:
        with shared_arena(path, size, f"{self.name} {self.dtype} {contents}") as self._arena:
            try:
                yield
            finally:
                self._arena = Arena()

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        matrix = self._empty_matrix(weight, scales)
        if not weight.is_meta and not self._arena.filled:
            rows = _stack(weight).to(matrix.data.dtype)
            self._context.pack(rows, None if scales is None else _stack(scales), matrix)
        return matrix

    def pack_grouped(self, weight: Grouped) -> Matrix:
        """The layout is described with `Matrix` and `Groups` in csrc/operands.h."""
        row_bytes = (
            -(-weight.inputs // BLOCK[weight.code]) * BLOCK[weight.code] * BITS[weight.code] // 8
        )
        across = self._context.panel_width
        packed = replace(
            weight,
            codes=self._panels(weight.codes, row_bytes // 4, 4 * across, torch.uint8),
            scales=self._pack_across(weight.scales),
            zeros=None if weight.zeros is None else self._pack_across(weight.zeros),
            factors=None if weight.factors is None else self._pack_across(weight.factors),
        )
        matrix = Matrix(weight.shape, packed.codes, grouped=packed)
        if not weight.codes.is_meta and not self._arena.filled:
            self._context.pack(_stack(_padded(weight.codes, row_bytes, axis=-1)), None, matrix)
        return matrix

    def _pack_across(self, part: Tensor) -> Tensor:
        """[..., out, length] as panels, in which the rows' values are side by side."""
        across = self._context.panel_width
        panels = self._panels(part, part.shape[-1], across, part.dtype)
        if not part.is_meta and not self._arena.filled:
            rows = _padded(_stack(part), panels.shape[1] * across, axis=1)
            panels.copy_(rows.unflatten(1, (panels.shape[1], across)).mT)
        return panels

    def _panels(self, rows: Tensor, length: int, size: int, dtype: torch.dtype) -> Tensor:
        count, out, _ = (1, *rows.shape)[-3:]
        shape = (count, -(-out // self._context.panel_width), length, size)
        if rows.is_meta:
            return torch.empty(shape, dtype=dtype, device="meta")
        return self._arena.empty(shape, dtype)

    def _empty_matrix(self, weight: Tensor, scales: Tensor | None) -> Matrix:
        """The layout is described with `Matrix` in csrc/operands.h."""
        if weight.dim() not in (2, 3):
            raise ValueError(f"weight must have 2 or 3 axes, not shape {list(weight.shape)}")
        if (weight.dtype == fp8.DTYPE) != (scales is not None):
            raise ValueError("weight must have scales if it is FP8, and only then")
        width = weight.shape[-1]
        across = self._context.panel_width
        # Widening is exact, so these two stay narrow whatever the precision of the arithmetic.
        stored = weight.dtype if weight.dtype in (torch.bfloat16, fp8.DTYPE) else self.dtype
        return Matrix(
            tuple(weight.shape),
            self._panels(weight, -(-width // 2), 2 * across, stored),
            None
            if scales is None
            else self._panels(weight, fp8.blocks(width), across, torch.float32),
        )

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        return self._context.embed(table, tokens)

    def linear(self, x: Activations, weight: Matrix, dtype: torch.dtype | None = None) -> Tensor:
        out = self._context.linear(unquantised(x), weight)
        return out if dtype in (None, torch.float32) else out.to(dtype)

    def linear_per_head(self, x: Tensor, weight: Matrix) -> Tensor:
        return self._context.linear_per_head(x, weight)

    def swiglu(self, x: Activations, gate: Matrix, up: Matrix, limit: float = inf) -> Tensor:
        return self._context.swiglu(unquantised(x), gate, up, limit)

    # Sums, norms and positions

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._context.scale(x, factor)

    def add(self, x: Tensor, y: Tensor, factor: float = 1) -> Tensor:
        return self._context.add(x, y, factor)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._context.rms_norm(x, weight, eps)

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
        if update is not None:
            assert mixing is not None
            streams = self._context.update_streams(streams, update, mixing)
        return streams, *self._context.merge_streams(streams, hyper, weight, eps)

    def rotate_(self, x: Tensor, positions: Tensor, table: Tensor, *, interleaved: bool) -> None:
        self._context.rotate(x, positions, table, interleaved)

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
        self._context.write_cache(cache, slots, x, norm, rotation)

    def compress(
        self, compressions: Sequence[Compression], tokens: TokenMap, slots: Tensor, table: Tensor
    ) -> None:
        for compression in compressions:
            self._context.compress(compression, tokens, slots, table)

    def copy_pages(
        self, caches: Sequence[Tensor], pages: Tensor, data: Tensor, *, gather: bool
    ) -> None:
        copy = self._context.gather_pages if gather else self._context.scatter_pages
        for cache, piece in zip(caches, split_pages(data, caches, len(pages)), strict=True):
            copy(cache, pages, piece)

    def attention(
        self,
        queries: Tensor,
        keys: Paged,
        values: Paged,
        tokens: TokenMap,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        return self._context.attention(queries, keys, values, tokens, scale, window)

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, keys: Paged, tokens: TokenMap, count: int
    ) -> Tensor:
        return self._context.select_keys(queries, head_weights, keys, tokens, count)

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
        return self._context.latent_attention(
            latent_queries, rope_queries, latents, rope_keys, tokens, selected, scale
        )

    def compressed_attention(
        self,
        queries: Tensor,
        recent: Entries,
        window: int,
        compressed: Entries | None,
        selected: Tensor | None,
        sinks: Tensor,
        table: Tensor,
        eps: float,
        scale: float,
    ) -> Tensor:
        return self._context.compressed_attention(
            queries, recent, window, compressed, selected, sinks, table, eps, scale
        )

    # Experts

    def route_softmax(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return self._context.route_softmax(logits, count)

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
        return self._context.route_grouped(
            logits, bias, groups, kept_groups, count, normalise, scale
        )

    def route_softplus(
        self, logits: Tensor, bias: Tensor, count: int, scale: float
    ) -> tuple[Tensor, Tensor]:
        return self._context.route_softplus(logits, bias, count, scale)

    def route_hashed(
        self, logits: Tensor, table: Tensor, tokens: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        return self._context.route_hashed(logits, table, tokens, scale)

    def experts(
        self,
        x: Activations,
        chosen: Tensor,
        weights: Tensor,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        dtype: torch.dtype | None = None,
        shard: ExpertShard | None = None,
        limit: float = inf,
    ) -> Tensor:
        x = unquantised(x)
        chosen = within_shard(chosen, shard, gate)
        if dtype is None or dtype == torch.float32:
            return self._context.experts(x, chosen, weights, gate, up, down, limit, False)
        return self._context.experts(x, chosen, weights, gate, up, down, limit, True).to(dtype)

    # Sampling

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        return self._context.sample(logits, rows)

    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        return self._context.logprobs(logits, tokens, count)


def _stack(matrices: Tensor) -> Tensor:
    """With three axes, the last of them dense."""
    stack = matrices[None] if matrices.dim() == 2 else matrices
    return stack if stack.stride(-1) == 1 else stack.contiguous()


def _padded(x: Tensor, size: int, axis: int) -> Tensor:
    """With zeros up to that size. torch's `pad` would copy even when there is nothing to add."""
    if x.shape[axis] == size:
        return x
    shape = list(x.shape)
    shape[axis] = size
    padded = x.new_zeros(shape)
    padded.narrow(axis, 0, x.shape[axis]).copy_(x)
    return padded
