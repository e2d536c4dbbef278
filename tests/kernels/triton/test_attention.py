from dataclasses import replace

import pytest
import torch

from baton_kernels import Paged, TokenMap, fp8
from tests.kernels.page_tables import in_resident_table, poison_before_window
from tests.kernels.triton.operands import Ragged, assert_close, strided

BATCHES = {
    "empty": [],
    "one token": [[150]],
    "drafts": [[63, 64, 65], [0]],
    "mixed": [[4], [], range(60, 70), [1, 5, 9]],  # context parallelism skips positions
}
batches = pytest.mark.parametrize("batch", BATCHES)


def with_processors(ops, processors):
    ops.target = replace(ops.target, processors=processors)
    return ops


def selection(tokens, count):
    """Random visible positions, ascending. Odd rows are padded earlier than they need be."""
    selected = torch.full((len(tokens.positions), count), -1, dtype=torch.int32)
    for row, position in enumerate(tokens.positions.tolist()):
        picked = torch.randperm(position + 1)[: 3 if row % 2 else count].sort().values
        selected[row, : len(picked)] = picked
    return selected


def check_latent(ops, reference, ragged, heads, latent, rope, quantised, count):
    queries = [strided(ragged.count, heads, width, dtype=ops.dtype) for width in (latent, rope)]
    latents = ragged.cache(1, latent, fp8.DTYPE if quantised else ops.dtype)
    selected = count and selection(ragged.tokens, count)
    rest = latents, ragged.cache(1, rope, ops.dtype), ragged.tokens, selected, latent**-0.5
    expected = reference.latent_attention(*(q.float() for q in queries), *rest)
    assert_close(ops.latent_attention(*queries, *rest), expected, roundings=3)


@batches
@pytest.mark.parametrize(("count", "quantised"), [(None, False), (70, False), (40, True)])
def test_latent_attention(ops, reference, batch, count, quantised):
    check_latent(ops, reference, Ragged(BATCHES[batch], 5), 3, 136, 8, quantised, count)


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize("heads", [16, 128])
def test_latent_attention_at_real_widths(bf16, reference, heads, quantised):
    ragged = Ragged([[139, 140]], 64)
    check_latent(with_processors(bf16, 4), reference, ragged, heads, 512, 64, quantised, 100)


@pytest.mark.parametrize("count", [None, 128])
def test_splits_that_get_no_keys_add_nothing(ops, reference, count):
    ragged = Ragged([[0], [200]], 16)
    check_latent(with_processors(ops, 16), reference, ragged, 2, 32, 16, False, count)


@batches
@pytest.mark.parametrize(("heads", "key_heads", "width"), [(9, 3, 24), (2, 1, 64)])
def test_grouped_query_attention(ops, reference, batch, heads, key_heads, width):
    ragged = Ragged(BATCHES[batch], 3)
    queries = strided(ragged.count, heads, width, dtype=ops.dtype)
    rest = *(ragged.cache(key_heads, width, ops.dtype) for _ in range(2)), ragged.tokens, 0.2
    expected = reference.attention(queries.float(), *rest)
    assert_close(ops.attention(queries, *rest), expected, roundings=3)


def test_a_prompt_of_many_tiles_beside_padding_rows(ops, reference):
    ragged = Ragged([range(90), [70], [0, 0, 0]], 16)
    queries = strided(ragged.count, 4, 16, dtype=ops.dtype)
    rest = *(ragged.cache(1, 16, ops.dtype) for _ in range(2)), ragged.tokens, 0.3
    expected = reference.attention(queries.float(), *rest)
    assert_close(ops.attention(queries, *rest), expected, roundings=3)


@pytest.mark.parametrize(
    ("precision", "window"), [("exact", 1), ("exact", 70), ("bf16", 5), ("bf16", 1000)]
)
def test_a_sliding_window_never_reads_freed_pages(request, reference, precision, window):
    ops = request.getfixturevalue(precision)
    ragged = Ragged([range(100, 140), [3], [20, 90, 200]], 16)
    queries = strided(ragged.count, 4, 16, dtype=ops.dtype)
    caches = [ragged.cache(1, 16, ops.dtype) for _ in range(2)]
    rest = *caches, ragged.tokens, 0.3, window
    expected = reference.attention(queries.float(), *rest)
    poison_before_window(caches, ragged.tokens, window)
    assert_close(ops.attention(queries, *rest), expected, roundings=3)


def test_a_sliding_window_whose_keys_are_split(ops, reference):
    ragged = Ragged([[299, 300]], 16)
    queries = strided(ragged.count, 4, 16, dtype=ops.dtype)
    caches = [ragged.cache(1, 16, ops.dtype) for _ in range(2)]
    rest = *caches, ragged.tokens, 0.3, 150
    expected = reference.attention(queries.float(), *rest)
    poison_before_window(caches, ragged.tokens, 150)
    assert_close(with_processors(ops, 16).attention(queries, *rest), expected, roundings=3)


def test_an_empty_window_is_refused(exact):
    ragged = Ragged([[0]], 16)
    cache = ragged.cache(1, 16, torch.float32)
    with pytest.raises(ValueError, match="window must be positive, not 0"):
        exact.attention(torch.ones(1, 1, 16), cache, cache, ragged.tokens, 1.0, 0)


def test_a_resident_page_table_with_padding(ops, reference):
    ragged = Ragged([range(20, 29), [70], [0, 1, 2, 0, 1, 2, 0]], 16)
    resident = in_resident_table(ragged.tokens, 16, stale_page=0)
    queries = strided(ragged.count, 4, 16, dtype=ops.dtype)
    caches = [ragged.cache(1, 16, ops.dtype) for _ in range(2)]
    wide = queries.float()
    expected = reference.attention(wide, *caches, ragged.tokens, 0.3)
    assert_close(ops.attention(queries, *caches, resident, 0.3), expected, roundings=3)
    expected = reference.latent_attention(wide, wide, *caches, ragged.tokens, None, 0.2)
    actual = ops.latent_attention(queries, queries, *caches, resident, None, 0.2)
    assert_close(actual, expected, roundings=3)


def test_a_page_more_than_2_to_the_31_values_into_the_cache(bf16, reference):
    """Untouched pages of a CPU tensor take no memory."""
    page_size, last = 64, 2**31 // (64 * 512) + 1
    far, near = (
        [
            Paged(
                torch.empty(pages, 1, page_size, 512, dtype=fp8.DTYPE),
                torch.empty(pages, 1, page_size, 4),
            ),
            Paged(torch.empty(pages, 1, page_size, 16, dtype=torch.bfloat16)),
        ]
        for pages in (last + 1, 1)
    )
    span = torch.arange(5, dtype=torch.int32)
    for far_cache, near_cache in zip(far, near, strict=True):
        x = torch.randn(5, 1, far_cache.values.shape[-1]).bfloat16()
        bf16.write_cache(far_cache, last * page_size + span, x)
        reference.write_cache(near_cache, span, x)

    def tokens(page):
        return TokenMap(span[4:], span[:1], torch.tensor([[page]]).int())

    queries = [torch.randn(1, 2, width).bfloat16() for width in (512, 16)]
    expected = reference.latent_attention(
        *(q.float() for q in queries), *near, tokens(0), None, 0.05
    )
    assert_close(bf16.latent_attention(*queries, *far, tokens(last), None, 0.05), expected, 3)

    packed = torch.empty(1, 1, page_size, 512, dtype=torch.uint8)
    bf16.copy_pages(
        [far[0].values.view(torch.uint8)], tokens(last).page_table[0], packed.view(-1), gather=True
    )
    assert torch.equal(packed[:, :, :5], near[0].values.view(torch.uint8)[:, :, :5])
