"""The stored format of the experts' token counts, which a gateway writes and workers read."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Annotated

from msgspec import Meta, Struct

FORMAT = "baton-expert-counts"
VERSION = 1

# Fractions too, since people average their records. The limits keep every sum finite.
Tokens = Annotated[int, Meta(ge=0, le=2**63 - 1)] | Annotated[float, Meta(ge=0, le=1e30)]
# [layer][expert]. A layer without experts has zeros. A row after the last layer is the draft's.
Counts = list[list[Tokens]]


class CountTables(Struct):
    """The part of the file that workers use."""

    logical_count: Counts  # of the whole mesh, under SGLang's name
    logical_count_by_role: dict[str, Counts] = {}


class SavedCounts(CountTables):
    format: str = FORMAT
    version: int = VERSION
    model: str = ""
    workers: list[str] = []
    warnings: list[str] = []


def add_counts(tables: Iterable[Counts]) -> Counts:
    """What one table lacks, such as the draft layer, counts as zero."""
    return [
        [sum(tokens) for tokens in zip_longest(*rows, fillvalue=0)]
        for rows in zip_longest(*tables, fillvalue=())
    ]
