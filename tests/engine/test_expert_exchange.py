"""Dispatch and combine alone, on threads, with V3.2's widths and its router."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton_core.layout import Layout
from baton_engine.distributed.topology import Topology
from baton_engine.models.experts import ExpertExchange
from baton_engine.models.experts.tokens import RoutedTokens
from baton_kernels import Ops, Quantised, fp8
from tests.support.threads import ThreadGroup, ThreadGroups

HIDDEN, EXPERTS = 7168, 256


def routed_tokens(count, rank):
    generator = torch.Generator().manual_seed(rank)
    x, logits = (torch.randn(count, width, generator=generator) for width in (HIDDEN, EXPERTS))
    options = {"groups": 8, "kept_groups": 4, "count": 8, "normalise": True, "scale": 1}
    routing = Ops(torch.float32).route_grouped(logits, torch.zeros(EXPERTS), **options)
    return RoutedTokens(Quantised(*fp8.quantise(x)), *routing)


def scaled_by_experts(tokens, own):
    """Stands for experts that multiply by their own number."""
    is_own = (tokens.slots >= own.start) & (tokens.slots < own.stop)
    factors = (tokens.weights * tokens.slots * is_own).sum(1, keepdim=True)
    return fp8.dequantise(tokens.x.values, tokens.x.scales) * factors


class Run:
    """Exchanges the tokens, checks the totals, and keeps what each rank sent to each other."""

    def __init__(self, monkeypatch, counts, nodes, mode, dtype=torch.float32):
        self.sent = []  # (source, target, rows)
        self.pairs = {}
        self._ranks = {}
        all_gather, all_to_all = ThreadGroup.all_gather, ThreadGroup.all_to_all
        monkeypatch.setattr(
            ThreadGroup, "all_gather", lambda g, x: self._note(g, [x] * g.size) or all_gather(g, x)
        )
        monkeypatch.setattr(
            ThreadGroup,
            "all_to_all",
            lambda g, x, *sizes: self._note(g, x.split(sizes[0])) or all_to_all(g, x, *sizes),
        )
        self._groups = ThreadGroups()
        with ThreadPoolExecutor(len(counts)) as pool:
            ranks = range(len(counts))
            list(pool.map(lambda rank: self._exchange(rank, counts, nodes, mode, dtype), ranks))

    def _exchange(self, rank, counts, nodes, mode, dtype):
        def connect(members):
            group = self._groups.connect(rank)(members)
            self._ranks[group] = members
            return group

        topology = Topology.build(Layout(len(counts), len(counts)), rank, connect, nodes=nodes)
        exchange = ExpertExchange(Ops(torch.float32), topology, EXPERTS)
        tokens, own = routed_tokens(counts[rank], rank), topology.world.shard_range(EXPERTS)
        try:
            dispatch = getattr(exchange, mode)(tokens, counts)
            sums = scaled_by_experts(dispatch.tokens, own).to(dtype)
            totals = exchange.combine(dispatch, sums, torch.ones(counts[rank], HIDDEN))
        except BaseException:
            self._groups.close()
            raise
        expected = scaled_by_experts(tokens, range(EXPERTS)) + 1
        tolerance = 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(totals, expected, rtol=tolerance, atol=tolerance)
        arrived = dispatch.tokens.slots
        own_pairs = int(((arrived >= own.start) & (arrived < own.stop)).sum())
        assert dispatch.pairs == (own_pairs if mode == "dispatch" else None)

    def _note(self, group, parts):
        members = self._ranks[group]
        for member, rows in zip(members, parts, strict=True):
            if member != members[group.rank] and rows.ndim == 2:
                self.sent.append((members[group.rank], member, rows))


@pytest.mark.parametrize("mode", ["dispatch", "broadcast"])
@pytest.mark.parametrize("nodes", [1, 2, 4])
def test_uneven_and_idle_ranks_get_their_totals(monkeypatch, nodes, mode):
    assert Run(monkeypatch, [3, 0, 1, 7, 2, 0, 0, 0], nodes, mode).sent


def test_a_token_costs_under_90_kb_on_eight_ranks(monkeypatch):
    run = Run(monkeypatch, [32] * 8, 1, "dispatch", torch.bfloat16)
    assert 60e3 < sum(rows.nbytes for *_, rows in run.sent) / (32 * 8) < 90e3


@pytest.mark.parametrize("mode", ["dispatch", "broadcast"])
def test_a_token_crosses_to_the_other_node_once_and_comes_back_once(monkeypatch, mode):
    run = Run(monkeypatch, [8] * 16, 2, mode)
    crossing = [rows for source, target, rows in run.sent if source // 8 != target // 8]
    for dtype in torch.int32, torch.float32:
        assert 0.9 < sum(len(rows) for rows in crossing if rows.dtype == dtype) / (8 * 16) <= 1
