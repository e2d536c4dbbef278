"""Made-up steps that compile every kernel variant and connect every communicator before "ready".

A kernel chooses its variant by thresholds on sizes, so the steps climb a ladder of token counts and
contexts. Triton also has a variant for an argument of 1, and one for a multiple of 16.
"""

from collections.abc import Hashable, Iterator
from copy import copy

from torch import Tensor

from baton_core.generation import Sampling
from baton_engine.cache.groups import CacheGroup
from baton_engine.cache.storage import KVCache
from baton_engine.config.engine_config import EngineConfig
from baton_engine.distributed.devices import Marker
from baton_engine.distributed.topology import Topology
from baton_engine.models.decoder import Decoder
from baton_engine.rehearsal.steps import SyntheticStep
from baton_engine.scheduling.plan import ReplicaPlan, SampleSpec
from baton_engine.step.passes import Passes
from baton_engine.step.requests import RequestTable
from baton_engine.step.runner import ModelRunner

_MOST_TOKENS = 65_536  # in a replica's step, where the chunk has no limit
_SMALLEST_TILE = 16  # rows; no threshold lies between 2 and this
_MOST_SCORED = 256  # prompt tokens whose log-probabilities are computed at once
_LAYER_MODULES = "baton_engine.models", "baton_engine.cache.description", "baton_kernels.operands"
_EVERY_OPTION = Sampling(repetition_penalty=2, presence_penalty=1, logit_bias={0: 1})


def warm_up(
    config: EngineConfig, topology: Topology, model: Decoder, cache: KVCache, positions: int
) -> None:
    """All ranks must call it together. It has its own request table, full of the spare page."""
    _copy_spare_page(cache)
    model = _shallow_view(model)
    requests = RequestTable(cache, topology, config.max_running, positions, config.draft_steps)
    proposer = config.proposer(model, requests, config.settings.draft_length)
    runner = ModelRunner(Passes(model, requests, proposer), [], config.model.vocab_size)
    plain = [SampleSpec(row, Sampling()) for row in range(1, config.max_running)]
    demanding = SampleSpec(0, _EVERY_OPTION, 1, stop_tokens=frozenset([0]), earliest_stop=positions)
    runner.update(ReplicaPlan(sample_specs=[demanding, *plain]))
    mask = b"\xff" * -(-config.model.vocab_size // 8)

    replica = topology.layout.replica_of(topology.rank)
    for step in ladder(config, cache):
        plan = step.plan(config)
        runner.forward(plan, plan.replicas[replica].segments).sample({0: [mask]})
    for counts in model.expert_counts.values():
        counts.zero_()
    Marker(cache.ops.device).wait()


def ladder(config: EngineConfig, cache: KVCache) -> Iterator[SyntheticStep]:
    """None has more tokens or requests than a step that the scheduler could plan."""
    replicas = config.layout.dp_size
    longest = config.context_length(cache.pages, cache.groups) - 1
    most = min(config.chunk_size, config.max_running * longest, _MOST_TOKENS)

    def prompts(own_tokens: int, context: int, count: int = 1) -> SyntheticStep:
        """About that many tokens on every rank, after up to `context` cached ones."""
        tokens = min(own_tokens * config.layout.cp_size, most)
        count = min(max(count, -(-tokens // longest)), config.max_running, tokens)
        length = tokens // count
        context = min(context, longest - length)
        is_scored = context == 0 and tokens <= _MOST_SCORED
        return SyntheticStep(0, count * replicas, length, context, is_scored)

    doubling = _powers(2, _SMALLEST_TILE, -(-most // config.layout.cp_size))
    for own_tokens in (1, 2, *doubling):
        yield prompts(own_tokens, longest)
    between = [size * 3 // 4 for size in doubling]
    for own_tokens in (1, 2, *map(_unaligned, [*between, doubling[-1]])):
        yield prompts(own_tokens, 0)
    yield prompts(_MOST_SCORED, 0, count=3)
    for context in _powers(16, _SMALLEST_TILE * 4, longest)[:-1]:
        yield prompts(1, context)
        yield prompts(_MOST_SCORED, context)
    if config.layout.ranks > 1:
        yield SyntheticStep(0, 1, 1)  # the experts get a single token
    if config.role == "decode":
        context = max(longest - 1 - config.settings.draft_length, 0)
        for requests in _powers(4, 1, config.max_running):
            yield SyntheticStep(requests * replicas, context=context)


def _powers(factor: int, first: int, last: int) -> list[int]:
    """`first`, times the factor again and again, and then `last`."""
    return [first, *_powers(factor, first * factor, last)] if first < last else [last]


def _unaligned(size: int) -> int:
    """A little less, so that neither it nor its half is even. A slice of it is then unaligned."""
    return max(size - size % 4 - 1, 1)


def _copy_spare_page(cache: KVCache) -> None:
    """Compiles the hand-off's copies. It also zeroes the page: NaN would skew the routing."""
    for group, shard in cache.groups.items():
        spare = [cache.spare_page(group)]
        cache.write_pages(spare, shard, cache.read_pages(spare, shard).zero_())


def _shallow_view(model: Decoder) -> Decoder:
    """The model with one layer of each kind."""
    layers = list({_kind(layer): layer for layer in model.layers}.values())
    if len(layers) == 1 or not model.draft_layer:  # the first layer and the last run differently
        layers.append(model.layers[-1])
    view = copy(model)
    view.layers = layers
    return view


def _kind(part: object) -> Hashable:
    """The classes, tensor shapes and cache groups of a layer's parts."""
    if isinstance(part, Tensor):
        return part.shape, part.dtype
    if isinstance(part, CacheGroup):
        return part
    if isinstance(part, tuple | list):
        return tuple(map(_kind, part))
    if type(part).__module__.startswith(_LAYER_MODULES):
        names = getattr(part, "__dict__", None) or getattr(part, "__slots__", ())
        return type(part), *(_kind(getattr(part, name)) for name in names)
    return type(part).__qualname__
