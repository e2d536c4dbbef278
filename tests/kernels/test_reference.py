"""The reference ops against torch's own attention, and on buffers that are not contiguous."""

import pytest
import torch
from torch.nn import functional
from transformers.masking_utils import sliding_window_causal_mask_function

from baton_kernels import Norm, Ops, PagedShape, TokenMap, fp8
from tests.kernels.cpu.operands import Sequences
from tests.kernels.page_tables import in_resident_table, poison_before_window
from tests.support.interleaved import InterleavedOps

SHAPES = [
    PagedShape(1, 136, fp8.DTYPE),  # latents
    PagedShape(1, 8, torch.bfloat16),  # RoPE keys
    PagedShape(1, 18, fp8.DTYPE),  # index keys
    PagedShape(2, 7, torch.bfloat16),  # keys
    PagedShape(2, 7, torch.float32),  # values
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("window", [1, 3, 16, 37, 1000])
def test_a_sliding_window_is_torch_attention_under_the_mask_of_transformers(window):
    positions = torch.arange(70, 150)
    queries = torch.randn(len(positions), 4, 8)
    keys, values = torch.randn(2, 150, 2, 8)
    mask = sliding_window_causal_mask_function(window)(0, 0, positions[:, None], torch.arange(150))
    by_head = [x.transpose(0, 1) for x in (queries, keys, values)]
    expected = functional.scaled_dot_product_attention(*by_head, mask, scale=0.3, enable_gqa=True)

    sequences = Sequences([150], 16)
    caches = [sequences.cache(vectors, torch.float32) for vectors in (keys, values)]
    tokens = in_resident_table(sequences.tokens([positions.tolist()]), 16, sequences.unused_page)
    poison_before_window(caches, tokens, window)
    actual = Ops(torch.float32).attention(queries, *caches, tokens, 0.3, window)
    torch.testing.assert_close(actual, expected.transpose(0, 1))


def test_an_empty_window_is_refused():
    sequences = Sequences([1], 1)
    cache = sequences.random_cache(1, 2, torch.float32)
    with pytest.raises(ValueError, match="window must be positive, not 0"):
        Ops(torch.float32).attention(
            torch.ones(1, 1, 2), cache, cache, sequences.tokens([[0]]), 1, 0
        )


@pytest.mark.parametrize("back_end", [Ops, InterleavedOps])
def test_kv_buffers_have_the_same_shapes_in_any_layout(back_end):
    buffers = back_end(torch.float32).allocate_kv(5, 4, SHAPES)
    for buffer, shape in zip(buffers, SHAPES, strict=True):
        assert buffer.values.shape == (5, shape.heads, 4, shape.width)
        assert buffer.values.dtype == shape.dtype
        assert buffer.values.is_contiguous() == (back_end is Ops)
        assert (buffer.scales is not None) == (shape.dtype == fp8.DTYPE)
    assert buffers[0].scales.shape == (5, 1, 4, 2)
    assert buffers[0].scales.dtype == torch.float32


def test_a_back_end_can_lay_out_the_656_byte_row_of_flash_mla():
    shapes = [PagedShape(1, 512, fp8.DTYPE), PagedShape(1, 64, torch.bfloat16)]
    latents, rope_keys = InterleavedOps(torch.bfloat16).allocate_kv(3, 64, shapes)
    parts = [latents.values, latents.scales, rope_keys.values]
    assert [part.data_ptr() - latents.values.data_ptr() for part in parts] == [0, 512, 528]
    assert [part.stride(2) * part.itemsize for part in parts] == [656] * 3


def as_bytes(buffers):
    parts = [part for buffer in buffers for part in (buffer.values, buffer.scales)]
    return [part.view(torch.uint8) for part in parts if part is not None]


def written(ops):
    """Pages 3 and 1 hold one sequence of 8 tokens. The other pages hold zeros."""
    torch.manual_seed(1)
    buffers = ops.allocate_kv(5, 4, SHAPES)
    for part in as_bytes(buffers):
        part.zero_()
    slots = torch.tensor([12, 13, 14, 15, 4, 5, 6, 7], dtype=torch.int32)
    for buffer, shape in zip(buffers, SHAPES, strict=True):
        norm = Norm(torch.randn(shape.width), None, 1e-6)
        ops.write_cache(buffer, slots, torch.randn(8, shape.heads, shape.width), norm=norm)
    return buffers


def test_attention_gives_the_same_bits_on_interleaved_buffers():
    positions = torch.arange(8, dtype=torch.int32)
    tokens = TokenMap(positions, torch.zeros_like(positions), torch.tensor([[3, 1]]).int())
    results = []
    for ops in Ops(torch.float32), InterleavedOps(torch.float32):
        latents, rope_keys, index_keys, keys, values = written(ops)
        selected = ops.select_keys(torch.randn(8, 2, 18), torch.randn(8, 2), index_keys, tokens, 3)
        queries = torch.randn(8, 2, 144).split([136, 8], dim=-1)
        latent = ops.latent_attention(*queries, latents, rope_keys, tokens, selected, 0.1)
        grouped = ops.attention(torch.randn(8, 4, 7), keys, values, tokens, 0.3)
        results.append((selected, latent, grouped))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("sender", "receiver"), [(Ops, InterleavedOps), (InterleavedOps, Ops)])
def test_pages_cross_between_layouts_one_head_at_a_time(sender, receiver):
    sender = sender(torch.float32)
    receiver = receiver(torch.float32)
    source_pages = torch.tensor([3, 1], dtype=torch.int32)
    target_pages = torch.tensor([0, 4], dtype=torch.int32)
    targets = as_bytes(written(receiver))
    for source, target in zip(as_bytes(written(sender)), targets, strict=True):
        for head in range(source.shape[1]):
            heads = slice(head, head + 1)
            wire = torch.empty(source[:2, heads].shape, dtype=torch.uint8)
            sender.copy_pages([source[:, heads]], source_pages, wire.view(-1), gather=True)
            receiver.copy_pages([target[:, heads]], target_pages, wire.view(-1), gather=False)
    for target, original in zip(targets, as_bytes(written(Ops(torch.float32))), strict=True):
        assert original[source_pages].any()
        assert torch.equal(target[target_pages], original[source_pages])
        assert torch.equal(target[1:4], original[1:4])
