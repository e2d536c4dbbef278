"""Awkward operands: strided views, scattered pages, and NaN wherever nothing should be read."""

import torch

from baton_kernels import Paged, TokenMap, fp8


def strided(*shape, dtype=torch.float32):
    """Random values, as a view into wider rows of NaN."""
    rows = torch.full((*shape[:-1], shape[-1] + 8), torch.nan, dtype=dtype)
    return rows[..., 8:].copy_(torch.randn(shape))


def through_fp8(x):
    return fp8.dequantise(*fp8.quantise(x)).to(x.dtype)


def assert_close(actual, expected, roundings=1):
    """bf16 may be off by half a step, of the value or of a typical one, for each rounding."""
    assert actual.shape == expected.shape
    tolerance = 2**-8 * roundings if actual.dtype == torch.bfloat16 else 2e-5
    typical = float(expected.float().square().mean().sqrt()) if expected.numel() else 0
    torch.testing.assert_close(
        actual.float(), expected.float(), rtol=tolerance, atol=tolerance * typical
    )


class Ragged:
    """Sequences whose tokens stand at the given positions, on shuffled pages."""

    def __init__(self, positions, page_size):
        self.page_size = page_size
        self.lengths = [max(own, default=-1) + 1 for own in positions]
        width = max(self.lengths, default=0) // page_size + 3
        self.pages = len(positions) * width + 1
        table = 1 + torch.randperm(self.pages - 1).view(len(positions), width).int()
        rows = [row for row, own in enumerate(positions) for _ in own]
        flat = [position for own in positions for position in own]
        self.tokens = TokenMap(torch.tensor(flat).int(), torch.tensor(rows).int(), table)
        self.count = len(flat)

    def cache(self, heads, width, dtype, draw=torch.randn):
        values = torch.full((self.pages, heads, self.page_size, width), torch.nan)
        for pages, length in zip(self.tokens.page_table, self.lengths, strict=True):
            span = torch.arange(length)
            values[pages[span // self.page_size], :, span % self.page_size] = draw(
                length, heads, width
            )
        if dtype != fp8.DTYPE:
            return Paged(values.to(dtype))
        quantised, scales = fp8.quantise(values)
        return Paged(quantised, scales.masked_fill(values[..., :1].isnan(), torch.nan))
