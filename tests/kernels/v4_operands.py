"""Arguments for DeepSeek-V4's ops, for the tests of every back end. Unread slots hold NaN."""

from dataclasses import replace

import torch

from baton_kernels import Compression, Entries, HyperWeights, Norm, Paged, fp8
from tests.kernels.cpu.operands import Sequences
from tests.kernels.page_tables import poison_before_window

ROTARY = 8
LONGEST = 300


def angles():
    turns = 6 * torch.rand(LONGEST, ROTARY // 2)
    return torch.cat([turns.cos(), turns.sin()], dim=1)


def entry_sequences(positions, ratio, page_size):
    """The sequences of entries that tokens at those positions see, and the map of those tokens."""
    lengths = [max((max(own, default=0) + 1) // ratio, 1) for own in positions]
    sequences = Sequences(lengths, page_size)
    return sequences, replace(sequences.tokens(positions), tokens_per_entry=ratio)


def entry_formats(stored):
    return stored, torch.bfloat16 if stored == fp8.DTYPE else stored


def entries(positions, ratio, page_size, width, formats):
    sequences, tokens = entry_sequences(positions, ratio, page_size)
    plain = sequences.random_cache(1, width - ROTARY, formats[0])
    return Entries(plain, sequences.random_cache(1, ROTARY, formats[1]), tokens)


def attention_arguments(positions, heads, width, formats, window, ratio=0, topk=0):
    """All but the queries. Nothing before the window can be read."""
    recent = entries(positions, 1, 4, width, formats)
    poison_before_window([recent.rotated], recent.tokens, window)
    compressed = entries(positions, ratio, 3, width, formats) if ratio else None
    selected = None
    if topk:
        selected = torch.full((len(recent.tokens.positions), topk), -1, dtype=torch.int32)
        for row, position in zip(selected, recent.tokens.positions.tolist(), strict=True):
            keys = torch.randperm((position + 1) // ratio)[:topk].sort().values
            row[: len(keys)] = keys
    return recent, window, compressed, selected, 2 * torch.randn(heads), angles(), 0.01, 0.25


def only_token(arguments, row):
    """`attention_arguments` for one of the tokens alone."""

    def cut(source):
        tokens = source.tokens
        own = {"positions": tokens.positions[row, None], "sequences": tokens.sequences[row, None]}
        return replace(source, tokens=replace(tokens, **own, derived={}))

    recent, window, compressed, selected, *rest = arguments
    selected = None if selected is None else selected[row, None]
    return cut(recent), window, compressed and cut(compressed), selected, *rest


def compressed_by(backends, positions, ratio, groups, parts):
    """What each back end writes, as float32 [entries, width]. `parts` are widths and formats."""
    width = sum(size for size, _ in parts)
    sequences, tokens = entry_sequences(positions, 1, 5)
    states = sequences.random_cache(1, 2 * groups * width, torch.float32)
    poison_before_window([states], tokens, groups * ratio)
    operands = states, torch.randn(ratio, groups * width), Norm(torch.randn(width), None, 0.01)
    slots = torch.randperm(len(tokens.positions)).int()
    written = slots[(tokens.positions + 1) % ratio == 0]
    assert len(written)
    table = angles()
    results = []
    for ops in backends:
        caches = tuple(_blank_cache(len(slots), *part) for part in parts)
        ops.compress([Compression(*operands, caches)], tokens, slots, table)
        results.append(torch.cat([_vectors(cache)[written] for cache in caches], dim=1))
    return results


def hyper_weights(n, hidden, *, is_head=False, iterations=5):
    gates = n if is_head else n * (n + 2)
    fn = torch.randn(gates, n * hidden) / (n * hidden) ** 0.5
    return HyperWeights(fn, 1 + torch.rand(gates), torch.randn(gates), 0.003, iterations)


def _blank_cache(slots, width, dtype):
    shape = -(-slots // 2), 1, 2
    scales = torch.zeros(*shape, fp8.blocks(width)) if dtype == fp8.DTYPE else None
    return Paged(torch.zeros(*shape, width).to(dtype), scales)


def _vectors(cache):
    values = cache.values if cache.scales is None else fp8.dequantise(cache.values, cache.scales)
    return values.float().flatten(0, 2)
