import pytest
import torch

from baton_kernels import fp8
from baton_kernels.cpu import CpuOps
from tests.kernels.cpu.operands import (
    FORMATS,
    Sequences,
    activations,
    assert_matches,
    rounds,
    some_tokens,
)
from tests.kernels.page_tables import in_resident_table, poison_before_window

LENGTHS = [1, 300, 129, 41]
# A first token, a chunk across a key block's edge with a gap, a decode step, and a whole prompt.
QUERIES = [[0], [*range(120, 135), 255, 256, 299], [128], range(41)]
SCALE = 0.25  # a power of two, so that scaling a query does not round it

each_format = pytest.mark.parametrize("stored", FORMATS, ids=str)


def rope_format(stored):
    return torch.bfloat16 if stored == fp8.DTYPE else stored


def random_selection(tokens, count):
    selected = torch.full((len(tokens.positions), count), -1, dtype=torch.int32)
    for row, position in zip(selected, tokens.positions.tolist(), strict=True):
        keys = torch.randperm(position + 1)[:count].sort().values
        row[: len(keys)] = keys
    return selected


@pytest.mark.parametrize("stored", FORMATS[:2], ids=str)
@pytest.mark.parametrize(
    ("heads", "cache_heads", "width", "page_size"),
    [(4, 2, 64, 16), (9, 3, 24, 1), (2, 2, 7, 5), (8, 1, 80, 512)],
)
def test_attention(ops, reference, stored, heads, cache_heads, width, page_size):
    sequences = Sequences(LENGTHS, page_size)
    caches = [sequences.random_cache(cache_heads, width, stored) for _ in range(2)]
    for positions in (QUERIES, []):
        tokens = sequences.tokens(positions)
        arguments = activations(ops, len(tokens.positions), heads, width), *caches, tokens, SCALE
        assert_matches(
            ops.attention(*arguments), reference.attention(*arguments), rounded=rounds(ops)
        )


@pytest.mark.parametrize("stored", FORMATS[:2], ids=str)
@pytest.mark.parametrize("window", [1, 5, 37, 128, 150, 1000])
def test_a_sliding_window_never_reads_freed_pages(ops, reference, stored, window):
    sequences = Sequences([*LENGTHS, 500], 16)
    caches = [sequences.random_cache(2, 24, stored) for _ in range(2)]
    tokens = sequences.tokens([*QUERIES, range(430, 500)])
    arguments = activations(ops, len(tokens.positions), 4, 24), *caches, tokens, SCALE, window
    expected = reference.attention(*arguments)
    poison_before_window(caches, tokens, window)
    assert_matches(ops.attention(*arguments), expected, rounded=rounds(ops))


def test_a_sliding_window_does_not_visit_the_table_before_it(exact_ops):
    """An entry of -1 is refused wherever it is looked at."""
    sequences = Sequences([400], 16)
    cache = sequences.random_cache(1, 8, torch.float32)
    arguments = torch.randn(2, 2, 8), cache, cache, sequences.tokens([[200, 399]]), SCALE, 9
    expected = exact_ops.attention(*arguments)
    sequences.table[0, :12] = -1
    sequences.table[0, 13:24] = -1
    assert torch.equal(exact_ops.attention(*arguments), expected)


def test_a_resident_page_table_and_padding_change_no_bit(ops):
    sequences = Sequences([*LENGTHS, 3], 16)
    compact = sequences.tokens([*QUERIES, [0, 1, 2, 0, 1, 2, 0]])
    resident = in_resident_table(compact, 16, sequences.unused_page)
    first, second = (sequences.random_cache(1, 16, torch.bfloat16) for _ in range(2))
    queries = torch.randn(len(compact.positions), 2, 16)
    head_weights = torch.randn(len(queries), 2)

    def results(tokens):
        selected = ops.select_keys(queries, head_weights, first, tokens, 2)
        return (
            selected,
            ops.latent_attention(queries, queries, first, second, tokens, selected, SCALE),
            ops.attention(queries, first, second, tokens, SCALE),
            ops.attention(queries, first, second, tokens, SCALE, 2),
        )

    torch.testing.assert_close(results(resident), results(compact), rtol=0, atol=0)


def test_attention_with_scores_too_far_apart_for_exp(exact_ops, reference):
    sequences = Sequences([300], 16)
    keys = sequences.cache(torch.arange(300.0).sub(200).abs().neg()[:, None, None], torch.float32)
    values = sequences.random_cache(1, 1, torch.float32)
    queries = torch.tensor([[[4096.0], [-4096.0], [0.0]]])
    arguments = queries, keys, values, sequences.tokens([[299]]), 1.0
    assert_matches(exact_ops.attention(*arguments), reference.attention(*arguments))


@each_format
@pytest.mark.parametrize("count", [None, 24, 140])
@pytest.mark.parametrize(("heads", "latent", "rope"), [(4, 136, 16), (1, 33, 5)])
def test_latent_attention(ops, reference, stored, count, heads, latent, rope):
    sequences = Sequences(LENGTHS, 16)
    tokens = sequences.tokens(QUERIES)
    queries = activations(ops, len(tokens.positions), heads, latent + rope)
    arguments = (
        *queries.split([latent, rope], dim=-1),
        sequences.random_cache(1, latent, stored),
        sequences.random_cache(1, rope, rope_format(stored)),
        tokens,
        count and random_selection(tokens, count),
        SCALE / 2,
    )
    assert_matches(
        ops.latent_attention(*arguments),
        reference.latent_attention(*arguments),
        rounded=rounds(ops),
    )


def test_every_fp8_latent_is_read_exactly(ops):
    sequences = Sequences([1], 1)
    levels = torch.arange(127, dtype=torch.uint8).view(fp8.DTYPE).float()
    latent = torch.cat([levels, -levels])[None, None]
    caches = sequences.cache(latent, fp8.DTYPE), sequences.random_cache(1, 2, torch.bfloat16)
    queries = torch.zeros(1, 1, 254), torch.zeros(1, 1, 2)
    out = ops.latent_attention(*queries, *caches, sequences.tokens([[0]]), None, 1.0)
    assert torch.equal(out, latent)


@pytest.mark.parametrize("stored", FORMATS[:2], ids=str)
@pytest.mark.parametrize("window", [None, 6, 131])
def test_attention_ignores_chunks_pages_threads_and_other_heads(ops, stored, window):
    keys, values, queries = (
        torch.randn(270, 2, 40),
        torch.randn(270, 2, 40),
        torch.randn(270, 6, 40),
    )

    def attend(ops, page_size, rows, cache_heads=slice(None), heads=slice(None)):
        sequences = Sequences([270], page_size)
        caches = [sequences.cache(vectors[:, cache_heads], stored) for vectors in (keys, values)]
        tokens = some_tokens(sequences.tokens([range(270)]), rows)
        if window:
            poison_before_window(caches, tokens, window)
        return ops.attention(queries[rows, heads], *caches, tokens, 0.3, window)

    whole = attend(ops, 16, slice(None))
    other = CpuOps(ops.dtype, threads=5, isa=ops.isa)
    for rows in (slice(0, 1), slice(128, 129), slice(269, 270), slice(125, 131), slice(1, 270, 9)):
        assert torch.equal(attend(other, 7, rows), whole[rows])
        assert torch.equal(attend(ops, 1, rows, slice(1, 2), slice(4, 6)), whole[rows, 4:6])


@each_format
def test_latent_attention_ignores_chunks_pages_threads_and_other_heads(ops, stored):
    latents, rope_keys = torch.randn(270, 1, 48), torch.randn(270, 1, 8)
    queries = torch.randn(54, 5, 56)
    positions = [range(4, 270, 5)]

    def attend(ops, page_size, selected, rows=slice(None), heads=slice(None)):
        sequences = Sequences([270], page_size)
        return ops.latent_attention(
            *queries[rows, heads].split([48, 8], dim=-1),
            sequences.cache(latents, stored),
            sequences.cache(rope_keys, rope_format(stored)),
            some_tokens(sequences.tokens(positions), rows),
            None if selected is None else selected[rows],
            0.2,
        )

    tokens = Sequences([270], 1).tokens(positions)
    assert torch.equal(attend(ops, 16, random_selection(tokens, 300)), attend(ops, 16, None))

    other = CpuOps(ops.dtype, threads=3, isa=ops.isa)
    for selected in (None, random_selection(tokens, 150)):
        whole = attend(ops, 16, selected)
        for rows in (slice(0, 1), slice(53, 54), slice(24, 34)):
            assert torch.equal(attend(other, 3, selected, rows), whole[rows])
            assert torch.equal(attend(ops, 64, selected, rows, slice(1, 3)), whole[rows, 1:3])
