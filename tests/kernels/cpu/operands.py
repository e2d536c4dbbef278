"""Random operands, and how closely results must match."""

import torch

from baton_kernels import Paged, TokenMap, fp8

FORMATS = [torch.float32, torch.bfloat16, fp8.DTYPE]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def rounds(ops):
    """Whether these ops round activations to bf16."""
    return ops.dtype == torch.bfloat16 and ops.isa in ("avx512", "avx512-emulated")


def activations(ops, *shape):
    """A strided view. If the ops round their inputs, it holds values that rounding keeps."""
    x = torch.randn(*shape[:-1], shape[-1] + 3)
    return (x.bfloat16().float() if rounds(ops) else x)[..., 1:-2]


def weight(ops, dtype, *shape):
    """Arguments for `pack`, whose values the ops can hold exactly."""
    values = torch.randn(shape) / shape[-1] ** 0.5
    if dtype == fp8.DTYPE:
        codes, scales = fp8.quantise(values)
        return codes, scales * (0.5 + torch.rand_like(scales))
    return (values.to(ops.dtype).to(dtype),)


def assert_matches(actual, expected, *, rounded=False):
    """To float32 accuracy; or, if a value on the way was `rounded` to bf16, to that accuracy."""
    size = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=size * (2**-7 if rounded else 1e-5))


class Sequences:
    """Sequences of the given lengths on shuffled pages. Every other slot of a cache holds NaN."""

    def __init__(self, lengths, page_size):
        self.lengths, self.page_size = lengths, page_size
        counts = [-(-length // page_size) for length in lengths]
        self.pages = sum(counts) + 1
        self.table = torch.full((len(lengths), max(counts) + 1), -1, dtype=torch.int32)
        order = torch.randperm(self.pages)
        self.unused_page = int(order[0])
        for row, pages in zip(self.table, order[1:].split(counts), strict=True):
            row[: len(pages)] = pages

    def cache(self, vectors, dtype):
        """`vectors` is [all the tokens, heads, width]."""
        _, heads, width = vectors.shape
        tokens = self.tokens([range(length) for length in self.lengths])
        pages = self.table[tokens.sequences, tokens.positions // self.page_size]
        where = pages, slice(None), tokens.positions % self.page_size
        values = torch.full((self.pages, heads, self.page_size, width), torch.nan).to(dtype)
        if dtype != fp8.DTYPE:
            values[where] = vectors.to(dtype)
            return Paged(values)
        scales = torch.full((*values.shape[:3], fp8.blocks(width)), torch.nan)
        values[where], scales[where] = fp8.quantise(vectors)
        return Paged(values, scales)

    def random_cache(self, heads, width, dtype):
        return self.cache(torch.randn(sum(self.lengths), heads, width), dtype)

    def tokens(self, positions):
        """Queries at the given positions of each sequence."""
        return TokenMap(
            ints([position for own in positions for position in own]),
            ints([sequence for sequence, own in enumerate(positions) for _ in own]),
            self.table,
        )


def some_tokens(tokens, rows):
    return TokenMap(tokens.positions[rows], tokens.sequences[rows], tokens.page_table)
