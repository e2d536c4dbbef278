"""The rehearsal must see what a GPU would: each fault here is planted, and has to be caught."""

from dataclasses import replace

import pytest
import torch

from baton_engine.distributed.topology import Group
from baton_engine.models.experts import Experts
from baton_engine.models.layers import RMSNorm
from baton_engine.rehearsal.collectives import TracedGroup, check_agreement
from baton_engine.rehearsal.device import META, MetaDevice
from baton_engine.rehearsal.steps import SyntheticStep
from baton_engine.rehearsal.trace import RehearsalError
from baton_engine.rehearsal.worker import rehearse
from baton_kernels.gpu import TritonOps
from tools.random_checkpoint import PUBLISHED
from tools.rehearse import CP, DP, DP16, H200_BYTES, gpu_config

TWO_LAYERS = PUBLISHED | {"num_hidden_layers": 2, "first_k_dense_replace": 1}
DECODE, PROMPT = (
    SyntheticStep(decoding=1, context=100),
    SyntheticStep(prompts=1, prompt_tokens=3001),
)


def rehearse_small(flags, role="decode", steps=(DECODE, PROMPT), warms_up=False):
    config = gpu_config(TWO_LAYERS, role, flags | {"cuda_graph_max_bs": 1})
    return rehearse(replace(config, warms_up=warms_up), steps, H200_BYTES)


def plant(monkeypatch, owner, name, fault):
    """`fault` gets the sound result, and then the arguments."""
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: fault(sound(*args, **kw), *args))


def test_a_graph_replays_what_was_captured_and_a_prompt_needs_new_variants():
    first, *others = rehearse_small(DP)
    assert len(others) == 7
    decode, prompt = first.steps[DECODE], first.steps[PROMPT]
    assert (decode.graphs, prompt.graphs) == (2, 0)
    assert decode.triton_launches.keys() <= first.ready_variants
    assert prompt.triton_launches.keys() & first.late_variants
    assert "copy_pages_kernel" in {variant.kernel for variant in first.late_variants}


@pytest.mark.release
def test_the_ranks_of_two_nodes_agree_from_the_warm_up_on():
    flags = DP16 | {"tp_size": 4, "dp_size": 2, "max_running_requests": 4, "context_length": 4096}
    for rank in rehearse_small(flags, warms_up=True):
        assert not rank.late_variants
        assert len({each.members for each in rank.steps[PROMPT].collectives}) == 3


def test_memory_follows_the_life_of_each_storage():
    with MetaDevice(90) as device:
        kept = torch.empty(1000, dtype=torch.uint8, device=META)
        with device.tracing() as trace:
            view = kept.float()[:10]  # holds all 4,000 bytes
            (kept + 1).add_(1)  # 1,000 for a moment
            kept.contiguous().view(10, -1)
            assert device.allocated == 5000
            del view
    assert (trace.peak_bytes, trace.launches, device.allocated) == (5000, 3, 1000)


def test_a_weight_left_on_the_host_is_caught(monkeypatch):
    def leave_on_host(_, norm, load, width, eps):
        norm.weight = torch.ones(width)

    plant(monkeypatch, RMSNorm, "__init__", leave_on_host)
    with pytest.raises(RehearsalError, match=r"norm\w*_kernel was given a tensor on the host"):
        rehearse_small(DP)


def test_a_matrix_that_was_never_uploaded_is_caught(monkeypatch):
    plant(monkeypatch, TritonOps, "pack", lambda packed, ops, read, *_: replace(packed, data=read))
    with pytest.raises(RehearsalError, match="was given a tensor on another device"):
        rehearse_small(DP)


def test_a_tensor_of_another_rank_is_caught(monkeypatch):
    first = {}

    def share(_, norm, load, width, eps):
        norm.weight = first.setdefault(width, norm.weight)

    plant(monkeypatch, RMSNorm, "__init__", share)
    with pytest.raises(RehearsalError, match="was given a tensor on another device"):
        rehearse_small(DP)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda x: x @ torch.empty(x.shape[1], x.shape[1], dtype=x.dtype), "on the host"),
        (lambda x: x * x.max().item(), "a value was read on the host"),
        (lambda x: x.cpu().to(x.device), "copies to the host"),
        (lambda x: x + torch.ones(1, dtype=x.dtype).to(x.device), "on the host"),  # in a graph
    ],
)
def test_a_torch_op_that_involves_the_host_is_caught(fault, complaint, monkeypatch):
    plant(monkeypatch, Experts, "__call__", lambda x, *_: fault(x))
    with pytest.raises(RehearsalError, match=complaint):
        rehearse_small(DP)


def test_a_rank_that_does_not_pad_its_shard_is_caught(monkeypatch):
    """3,001 tokens give one of eight ranks a row more than the others."""

    def gather_unpadded(group, x, rows):
        return x if group.size == 1 else group.all_gather(x).new_empty(rows, *x.shape[1:])

    monkeypatch.setattr(Group, "gather_rows", gather_unpadded)
    with pytest.raises(RehearsalError, match="3,001: ranks 0 and 1 disagree"):
        rehearse_small(CP, "prefill", [PROMPT])


def test_a_rank_that_skips_the_exchange_when_idle_is_caught(monkeypatch):
    visit = Experts.__call__
    monkeypatch.setattr(
        Experts,
        "__call__",
        lambda self, x, b, shared: visit(self, x, b, shared) if len(x) else shared,
    )
    with pytest.raises(RehearsalError, match="the ranks would wait for ever"):
        rehearse_small(DP)


def collectives_of(rank, members, *calls):
    with MetaDevice(90) as device:
        group = TracedGroup(device, members, rank)
        for sent, received, dtype in calls:
            group.all_to_all(torch.empty(sum(sent), 4, dtype=dtype, device=META), sent, received)
    return device.trace.collectives


def test_counts_types_and_order_must_all_agree():
    first = collectives_of(0, range(2), ([1, 2], [1, 3], torch.float32))
    check_agreement([first, collectives_of(1, range(2), ([3, 9], [2, 9], torch.float32))])
    assert first[0].nbytes == 3 * 4 * 4
    for call in ([3, 9], [1, 9], torch.float32), ([3, 9], [2, 9], torch.int32):
        with pytest.raises(RehearsalError, match="disagree"):
            check_agreement([first, collectives_of(1, range(2), call)])

    def meets(rank, members):
        return collectives_of(rank, members, ([1, 1], [1, 1], torch.uint8))

    a, b, c = range(2), range(1, 3), range(0, 3, 2)
    others = [meets(1, b) + meets(1, a), meets(2, c) + meets(2, b)]
    check_agreement([meets(0, c) + meets(0, a), *others])
    with pytest.raises(RehearsalError, match="would wait for ever"):
        check_agreement([meets(0, a) + meets(0, c), *others])
