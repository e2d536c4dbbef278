"""How much of each prompt a cache could supply, if it kept everything and had no pages.

A prompt's last token never counts, since a server needs its logits.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np

_TOKEN = np.dtype(np.uint32)


class SeenBlocks:
    """For prompts that are known by the names of their blocks."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._nodes: dict[tuple[int, str], int] = {}  # a tree: a parent and a block give a node
        self._filled: dict[int, int] = {}  # the most tokens that a node's block has had

    def add(self, blocks: Sequence[str], length: int) -> int:
        """Returns how many of the prompt's tokens an earlier prompt began with."""
        reusable = 0
        node = -1
        for start, block in zip(range(0, length, self._block_size), blocks, strict=False):
            node = self._nodes.setdefault((node, block), len(self._nodes))
            size = min(self._block_size, length - start)
            filled = self._filled.get(node, 0)
            reusable += min(size, filled)
            self._filled[node] = max(size, filled)
        return min(reusable, length - 1)


def packed(tokens: Sequence[int]) -> bytes:
    """A list of integers takes ten times the memory."""
    return np.array(tokens, _TOKEN).tobytes()


class SeenTokens:
    """For prompts and replies whose tokens are known, in `packed` form."""

    def __init__(self) -> None:
        self._sorted: list[bytes] = []

    def add(self, prompt: bytes, reply: bytes) -> int:
        """Returns how many of the prompt's tokens an earlier prompt and its reply began with."""
        place = bisect_left(self._sorted, prompt)
        # In sorted order, no entry shares more with the prompt than one of its neighbours.
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        reusable = max((_common_tokens(prompt, each) for each in neighbours), default=0)
        insort(self._sorted, prompt + reply)
        return min(reusable, len(prompt) // _TOKEN.itemsize - 1)


def _common_tokens(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other)) // _TOKEN.itemsize
    differs = np.frombuffer(one, _TOKEN, count) != np.frombuffer(other, _TOKEN, count)
    return int(differs.argmax()) if differs.any() else count
