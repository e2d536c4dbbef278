"""AWQ and GPTQ, which store a matrix as [inputs, outputs].

A rank's shard is some columns of each tensor, and only those are transposed.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton_core.errors import StartupError
from baton_engine.weights.formats.base import Weight
from baton_engine.weights.formats.integers import WORDS, Integers
from baton_engine.weights.formats.stored import StoredMatrices, filled
from baton_kernels.grouped import DEFAULT_ZERO

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of a word that holds each of its 8 outputs
_TILE_INPUTS = 128  # their words fill a cache line in each row of the result
_THREADS = min(os.cpu_count() or 1, 8)
_THREADED_BYTES = 8 << 20


class _Transposed(Integers):
    @property
    def published_dtypes(self) -> dict[str, torch.dtype]:
        return {"scales": torch.float16} | dict.fromkeys(("qweight", "qzeros", "g_idx"), WORDS[0])

    def recognises(self, stored: StoredMatrices) -> bool:
        return stored.dtype("qweight") == torch.int32 and not stored.is_fused

    def _scales(self, stored: StoredMatrices) -> Tensor:
        scales = stored.whole("scales", (self.groups(stored.inputs), stored.outputs))
        return _transposed(scales[..., stored.shard.start : stored.shard.stop])

    def _zero_words(self, stored: StoredMatrices) -> Tensor:
        """For each output and group, the word that holds its zero."""
        shape = self.groups(stored.inputs), self.words(stored.outputs)
        words = stored.whole("qzeros", shape, WORDS)
        own = words.new_empty(len(words), len(stored.shard), shape[0])
        return filled(own, lambda: words.mT[:, _own_outputs(stored) // self.per_word])


class Awq(_Transposed):
    """A word holds eight outputs of one input."""

    def read(self, stored: StoredMatrices) -> Weight:
        if stored.inputs % 8:
            raise StartupError(f"{stored.module} is in AWQ, so its inputs must be a multiple of 8")
        shard = stored.shard
        words = stored.whole("qweight", (stored.inputs, self.words(stored.outputs)), WORDS)
        words = words[..., shard.start // 8 : self.words(shard.stop)]
        codes = words.new_empty(len(words), 8 * words.shape[-1], stored.inputs // 8)
        _each_matrix(_transpose_nibbles, codes, words)
        codes = codes[:, shard.start % 8 :][:, : len(shard)]
        places = torch.tensor(_AWQ_PLACES)[_own_outputs(stored) % 8]
        zeros = self.field_of(self._zero_words(stored), places[:, None])
        return self.weight(stored.inputs, codes, self._scales(stored), zeros)


@dataclass(frozen=True)
class Gptq(_Transposed):
    """A word holds consecutive inputs of one output."""

    version: int  # the first stores each zero less one

    def read(self, stored: StoredMatrices) -> Weight:
        self._check_order(stored)
        words = stored.whole("qweight", (self.words(stored.inputs), stored.outputs), WORDS)
        codes = _transposed(words[..., stored.shard.start : stored.shard.stop])
        return self.weight(stored.inputs, codes, self._scales(stored), self._zeros(stored))

    def _zeros(self, stored: StoredMatrices) -> Tensor | None:
        words = self._zero_words(stored)
        if self.version == 1 and not words.is_meta:
            # GPTQModel subtracts from whole words, so a zero of 0 borrows from its neighbour.
            words += 0x11111111 if self.bits == 4 else 0x01010101
        zeros = self.field_of(words, _own_outputs(stored)[:, None] % self.per_word)
        if not self.symmetric:
            return zeros
        if not zeros.is_meta and (zeros != DEFAULT_ZERO[self.code]).any():
            raise StartupError(
                f"{stored.module}.qzeros is not that of symmetric weights in version "
                f"{self.version} of GPTQ's format; correct sym or checkpoint_format in the config"
            )
        return None

    def _check_order(self, stored: StoredMatrices) -> None:
        if stored.dtype("g_idx") is None:
            return
        groups = stored.whole("g_idx", (1, stored.inputs), WORDS)
        in_order = torch.arange(stored.inputs) // (self.group_size or stored.inputs)
        if not groups.is_meta and (groups != in_order).any():
            raise StartupError(
                f"{stored.module}.g_idx reorders the inputs (desc_act), which is not supported"
            )


def _own_outputs(stored: StoredMatrices) -> Tensor:
    return torch.arange(stored.shard.start, stored.shard.stop)


def _transposed(stack: Tensor) -> Tensor:
    result = stack.new_empty(stack.mT.shape)
    # torch transposes in cache-sized tiles only for a single contiguous matrix.
    _each_matrix(lambda out, matrix: out.copy_(matrix.contiguous().T), result, stack)
    return result


def _each_matrix(write: Callable[[Tensor, Tensor], object], out: Tensor, stack: Tensor) -> None:
    """A rank keeps torch to one thread, so a large stack gets threads of its own."""
    if stack.is_meta or not stack.numel():
        return
    with ThreadPoolExecutor(_THREADS, "transpose") as pool:
        run = pool.map if stack.nbytes >= _THREADED_BYTES else map
        list(run(write, out, stack))


def _transpose_nibbles(out: Tensor, words: Tensor) -> None:
    """AWQ's [inputs, outputs/8] → [outputs, inputs/8], without ever unpacking a word.

    The words of eight inputs are an 8 × 8 matrix of nibbles, which three swaps transpose.
    """
    width = words.shape[1]
    # Output 2q + p of a word is its nibble 4p + q.
    target = out.numpy().view(np.uint32).reshape(width, 4, 2, -1)
    source = words.numpy().view(np.uint32)
    for start in range(0, len(source), _TILE_INPUTS):
        tile = source[start : start + _TILE_INPUTS].copy()
        for distance, mask in ((1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF)):
            first, second = tile.reshape(-1, 2, distance * width).swapaxes(0, 1)
            difference = first >> 4 * distance
            difference ^= second
            difference &= mask
            second ^= difference
            difference <<= 4 * distance
            first ^= difference
        columns = slice(start // 8, (start + _TILE_INPUTS) // 8)
        target[..., columns] = tile.reshape(-1, 2, 4, width).transpose(3, 2, 1, 0)
