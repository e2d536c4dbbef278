"""Every op in plain PyTorch. These define the results; a back end overrides them for speed.

T is the number of tokens, and may be 0. Activations may be views, but their last axis is dense.
Every top-k breaks ties towards the lowest index.
"""

from baton_kernels.reference.attention import AttentionOps
from baton_kernels.reference.cache import split_pages
from baton_kernels.reference.compression import CompressionOps
from baton_kernels.reference.experts import ExpertOps, within_shard
from baton_kernels.reference.sampling import SamplingOps
from baton_kernels.reference.streams import StreamOps

__all__ = ["Ops", "split_pages", "within_shard"]


class Ops(AttentionOps, CompressionOps, StreamOps, ExpertOps, SamplingOps):
    """The ops for one rank. `dtype` is the least precision that weights and products may have."""
