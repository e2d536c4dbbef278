"""Page tables as the engine passes them, for the tests of every back end."""

import torch

from baton_kernels import TokenMap


def in_resident_table(tokens, page_size, stale_page, rows=257):
    """The same tokens, on scattered rows of a slice of a larger table.

    Every entry that no token sees names `stale_page`.
    """
    count, width = tokens.page_table.shape
    table = torch.full((rows, width + 5), stale_page, dtype=torch.int32)
    new_rows = torch.randperm(rows)[:count].int()
    for old_row, position in zip(tokens.sequences, tokens.positions, strict=True):
        used = position // page_size + 1
        table[new_rows[old_row], :used] = tokens.page_table[old_row, :used]
    return TokenMap(tokens.positions, new_rows[tokens.sequences], table[:, :width], count)


def poison_before_window(caches, tokens, window):
    """Write NaN in every slot before the window of each sequence's earliest token."""
    for row in tokens.sequences.unique():
        earliest = int(tokens.positions[tokens.sequences == row].min())
        expired = torch.arange(max(earliest + 1 - window, 0))
        for cache in caches:
            pages = tokens.page_table[row, expired // cache.page_size]
            cache.values[pages, :, expired % cache.page_size] = torch.nan
