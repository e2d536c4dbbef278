"""Counter-based noise: a pure function of a key and a token id, the same on every back end."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def gumbel(keys: Tensor, vocab_size: int) -> Tensor:
    """Standard Gumbel noise [rows, vocab_size] from int64 keys [rows]."""
    low = keys[:, None] & _WORD
    high = keys[:, None] >> 32 & _WORD
    bits = _scramble(_scramble(torch.arange(vocab_size, device=keys.device) ^ low) ^ high)
    # The winner is the token with the smallest exponential, so that end gets all 32 bits: with
    # 24, a token of any probability down to e⁻¹⁷ would be drawn as often as one in 2²⁴.
    uniform = (bits.double() + 0.5) / 2**32
    return -(-torch.log1p(-uniform)).log().float()


def _scramble(word: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    word = (word ^ word >> 16) * 0x85EBCA6B & _WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 & _WORD
    return word ^ word >> 16
