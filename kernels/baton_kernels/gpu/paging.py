"""How programs divide the tokens of a batch and the keys of a paged cache between them."""

from collections.abc import Iterator
from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import Block, Pointer, Scalar
from baton_kernels.gpu.target import Target, cdiv
from baton_kernels.operands import TokenMap

_CHUNK = 1024


@triton.jit
def locate(
    pages: Pointer,
    positions: Block,
    seen: Block,
    stand_in: Scalar,
    head: Scalar,
    HEADS: tl.constexpr,
    PAGE: tl.constexpr,
) -> Block:
    """Which vectors of a cache hold these positions. int64: times a width, they may pass 2³¹.

    Unseen slots may hold NaN, which a weight of 0 would not cancel. `stand_in` replaces them:
    it is a position that is seen, so the wide loads that follow need no mask.
    """
    positions = tl.where(seen, positions, stand_in).to(tl.uint32)  # unsigned division is a shift
    page = tl.load(pages + positions // PAGE)
    return ((page * HEADS + head) * PAGE + positions % PAGE).to(tl.int64)


@triton.jit
def split_range(count: Scalar, KEYS: tl.constexpr) -> tuple[Scalar, Scalar]:
    """This program's share of `count` keys, in whole tiles. Grid axis 1 numbers the shares.

    Sharing out on the device keeps the shares even, whatever context the grid was sized for.
    """
    share = tl.cdiv(count, tl.num_programs(1) * KEYS) * KEYS
    first = tl.program_id(1) * share
    return first, tl.minimum(first + share, count)


@triton.jit
def interleaved_tiles(first_key: Scalar, KEYS: tl.constexpr) -> tuple[Scalar, Scalar]:
    """The start and the step of this program's tiles, from the one that holds `first_key` on.

    Grid axis 1 numbers the splits, which take the tiles in turn. That keeps their shares even, and
    a key's tile and split depend on nothing but its own index.
    """
    splits = tl.num_programs(1)
    passed = first_key // KEYS
    tile = passed + (tl.program_id(1) + splits - passed % splits) % splits
    return tile * KEYS, splits * KEYS


@triton.jit(do_not_specialize=["sequences", "tokens", "entries"])
def find_runs_kernel(
    sequences: Pointer,
    bounds: Pointer,
    tokens: Scalar,
    entries: Scalar,
    LONGEST: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    lanes = tl.arange(0, CHUNK)
    found = 0
    for first in range(0, tokens, CHUNK):
        token = first + lanes
        present = token < tokens
        previous = tl.load(sequences + token - 1, present & (token > 0), -1)
        starts = present & (
            (token % LONGEST == 0) | (tl.load(sequences + token, present) != previous)
        )
        places = found + tl.cumsum(starts.to(tl.int32)) - 1
        tl.store(bounds + places, token, starts & (places < entries))
        found += tl.sum(starts.to(tl.int32))
    for first in range(found, entries, CHUNK):
        tl.store(bounds + first + lanes, tokens, first + lanes < entries)


def most_runs(tokens: int, sequence_count: int, longest: int) -> int:
    return min(tokens, cdiv(tokens, longest) + max(sequence_count - 1, 0))


def find_runs(target: Target, sequences: Tensor, sequence_count: int, longest: int) -> Tensor:
    """Cut the tokens into runs of one sequence, which can share the keys that they load.

    Run i is bounds[i]:bounds[i + 1]. There are as many as the shapes allow; the last may be empty.
    """
    tokens = len(sequences)
    bounds = sequences.new_empty(most_runs(tokens, sequence_count, longest) + 1)
    target.launch(
        find_runs_kernel,
        (1,),
        sequences,
        bounds,
        tokens,
        len(bounds),
        LONGEST=longest,
        CHUNK=_CHUNK,
    )
    return bounds


def runs_of(target: Target, tokens: TokenMap, longest: int) -> Tensor:
    """`find_runs`, launched once for all the layers of a pass."""
    key = "runs", longest
    if key not in tokens.derived:
        tokens.derived[key] = find_runs(target, tokens.sequences, tokens.max_sequences, longest)
    bounds: Tensor = tokens.derived[key]
    return bounds


def token_slices(
    tokens: TokenMap, bytes_each: int, budget: int
) -> Iterator[tuple[slice, TokenMap]]:
    """The tokens in slices whose scratch memory fits the budget, and the rows of each slice."""
    size = max(budget // max(bytes_each, 1) // 16 * 16, 16)  # keeps every slice's address aligned
    for first in range(0, len(tokens.positions), size):
        rows = slice(first, first + size)
        part = replace(
            tokens,
            positions=tokens.positions[rows],
            sequences=tokens.sequences[rows],
            derived=tokens.derived.setdefault(("slice", first, size), {}),
        )
        yield rows, part
