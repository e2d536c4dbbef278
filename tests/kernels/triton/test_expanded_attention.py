from dataclasses import replace

import pytest
import torch

from baton_kernels import fp8
from baton_kernels.gpu import TritonOps
from tests.kernels.triton.operands import Ragged, assert_close


@pytest.mark.parametrize("fp8_cache", [False, True])
def test_it_gives_what_the_absorbed_form_does(ops, reference, fp8_cache):
    """A whole prompt, a row of the table with no token, a prompt's rest, and a decode step."""
    batch = Ragged([range(37), [], range(60, 70), [20]], page_size=5)
    heads, latent, nope, rope, value = 2, 136, 24, 8, 40
    queries = torch.randn(batch.count, heads, nope + rope).to(ops.dtype)
    latents = batch.cache(1, latent, fp8.DTYPE if fp8_cache else ops.dtype)
    caches = latents, batch.cache(1, rope, ops.dtype)
    shapes = (heads, latent, nope), (heads, value, latent)
    weights = [ops.pack(torch.randn(shape) / latent**0.5) for shape in shapes]
    rest = *caches, *weights, batch.tokens, sum(batch.lengths) + 3, 0.2
    expected = reference.expanded_attention(queries.float(), *rest)
    # In bf16 the keys, the values, the weights of the softmax and the result are each rounded.
    assert_close(ops.expanded_attention(queries, *rest), expected, roundings=4)


def test_only_short_prompts_with_little_cached_are_expanded(bf16):
    assert bf16.expands(tokens=2048, key_count=3000, longest=2048)
    assert not bf16.expands(tokens=2048, key_count=2049, longest=2049)
    assert not bf16.expands(tokens=256, key_count=2000, longest=2000)
    assert not bf16.expands(tokens=4, key_count=4, longest=4)
    deterministic = TritonOps(bf16.dtype, bf16.device, replace(bf16.target, deterministic=True))
    assert not deterministic.expands(tokens=2048, key_count=2048, longest=2048)
