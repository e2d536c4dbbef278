"""A wrong call raises an error that names the argument."""

import pytest
import torch

from baton_kernels import Matrix, Norm, Ops, Paged, SamplingRows, TokenMap, fp8
from baton_kernels.cpu import INSTRUCTION_SETS, CpuOps
from tests.kernels.cpu.operands import ints

OPS = CpuOps(torch.float32, threads=2)
X, HEADS, GAIN = torch.ones(1, 8), torch.ones(1, 2, 8), torch.ones(8)
MATRIX, STACK = OPS.pack(torch.ones(8, 8)), OPS.pack(torch.ones(2, 8, 8))
QUANTISED = OPS.pack(*fp8.quantise(torch.ones(8, 8)))
CACHE = Paged(torch.zeros(2, 1, 4, 8))
BYTES = torch.zeros(2, 1, 4, 8, dtype=torch.uint8)
ROUTER = {"groups": 2, "kept_groups": 1, "count": 2, "normalise": True, "scale": 1.0}


def token(position=5, sequence=0, pages=(0, 1)):
    return TokenMap(ints([position]), ints([sequence]), ints([pages]))


def attend(queries=HEADS, values=CACHE, window=None, **where):
    return OPS.attention(queries, CACHE, values, token(**where), 1.0, window)


def attend_to(selected):
    return OPS.latent_attention(HEADS, HEADS, CACHE, CACHE, token(), selected, 1.0)


def use_expert(expert, down=STACK):
    return OPS.experts(X, ints([[expert]]), torch.ones(1, 1), STACK, STACK, down)


WRONG_CALLS = [
    ("x must be float32, not bfloat16", lambda: OPS.linear(X.bfloat16(), MATRIX)),
    (r"x must have shape \[\*, 8\], not \[1, 7\]", lambda: OPS.linear(X[:, 1:], MATRIX)),
    (r"x must have shape \[\*, 8\], not \[8\]", lambda: OPS.linear(GAIN, MATRIX)),
    ("last axis of x must be dense", lambda: OPS.linear(torch.ones(1, 16)[:, ::2], MATRIX)),
    ("x must be a dense tensor on the CPU", lambda: OPS.linear(X.to("meta"), MATRIX)),
    ("weight must be 1 of", lambda: OPS.linear(X, STACK)),
    ("weight was not packed", lambda: OPS.linear(X, Ops(torch.float32).pack(torch.ones(8, 8)))),
    ("weight was not packed", lambda: OPS.linear(X, Matrix((800, 8), MATRIX.data))),
    ("weight must have scales", lambda: OPS.linear(X, Matrix((8, 8), QUANTISED.data))),
    ("packed for float32", lambda: CpuOps(torch.bfloat16).linear(X, MATRIX)),
    ("weight must have scales", lambda: OPS.pack(X.to(fp8.DTYPE))),
    ("scales must have shape", lambda: OPS.pack(X.to(fp8.DTYPE), torch.ones(1, 2))),
    ("weight must have 2 or 3 axes", lambda: OPS.pack(GAIN)),
    ("tokens holds 8", lambda: OPS.embed(MATRIX, ints([8]))),
    ("tokens must be int32, not int64", lambda: OPS.embed(MATRIX, torch.tensor([0]))),
    ("table must not be FP8", lambda: OPS.embed(QUANTISED, ints([0]))),
    ("gate must be 1 of", lambda: OPS.swiglu(X, OPS.pack(X), MATRIX)),
    ("chosen holds 2", lambda: use_expert(2)),
    ("chosen holds -2", lambda: use_expert(-2)),
    ("down must be 2 of", lambda: use_expert(0, MATRIX)),
    ("weight must have shape", lambda: OPS.rms_norm(X, GAIN[1:], 0.1)),
    (
        "bias must have shape",
        lambda: OPS.write_cache(CACHE, ints([0]), X[None], norm=Norm(GAIN, GAIN[1:], 0.1)),
    ),
    ("positions holds 1", lambda: OPS.rotate_(HEADS, ints([1]), X, interleaved=True)),
    (
        "table must have an even",
        lambda: OPS.rotate_(HEADS[..., 2:], ints([0]), X, interleaved=True),
    ),
    ("slots holds 8", lambda: OPS.write_cache(CACHE, ints([8]), X[None])),
    ("slots holds -1", lambda: OPS.write_cache(CACHE, ints([-1]), X[None])),
    (
        "cache must be float32, bf",
        lambda: OPS.write_cache(Paged(CACHE.values.half()), ints([0]), X[None]),
    ),
    ("pages holds 2", lambda: OPS.copy_pages([BYTES], ints([2]), BYTES[:1].view(-1), gather=True)),
    ("values must be contiguous", lambda: attend(values=Paged(CACHE.values[:, :, ::2]))),
    ("must have the same pages", lambda: attend(values=Paged(torch.zeros(3, 1, 4, 8)))),
    ("queries must have shape", lambda: attend(queries=HEADS.expand(2, 2, 8))),
    ("positions holds 8", lambda: attend(position=8)),
    ("sequences holds 1", lambda: attend(sequence=1)),
    ("page_table holds 2", lambda: attend(pages=(0, 2))),
    ("page_table holds 3", lambda: attend(pages=(3, 1), window=3)),
    ("window must be positive, not 0", lambda: attend(window=0)),
    ("selected must hold visible", lambda: attend_to(ints([[0, 6]]))),
    ("selected must hold visible", lambda: attend_to(ints([[3, 1]]))),
    ("selected must hold visible", lambda: attend_to(ints([[0, -1, 2]]))),
    ("selected must hold visible", lambda: attend_to(ints([[-1, -1]]))),
    ("count must be positive", lambda: OPS.select_keys(HEADS, X[:, :2], CACHE, token(), 0)),
    ("head_weights must have shape", lambda: OPS.select_keys(HEADS, X, CACHE, token(), 2)),
    ("count must be from 1 to 8", lambda: OPS.route_softmax(X, 9)),
    ("do not make 3 equal groups", lambda: OPS.route_grouped(X, GAIN, **ROUTER | {"groups": 3})),
    ("top_k must be int32", lambda: OPS.sample(X, SamplingRows(*[GAIN[:1]] * 5))),
    ("tokens holds 8", lambda: OPS.logprobs(X, ints([8]), 1)),
    ("threads must be at least 1", lambda: CpuOps(torch.float32, threads=0)),
    ("bfloat16 or float32, not torch.float16", lambda: CpuOps(torch.float16)),
    ("isa asks for 'sve', but this CPU can run only", lambda: CpuOps(torch.float32, isa="sve")),
]


@pytest.mark.parametrize(("message", "call"), WRONG_CALLS, ids=[case[0] for case in WRONG_CALLS])
def test_wrong_call(message, call):
    with pytest.raises(ValueError, match=message):
        call()


def test_only_tensors_are_accepted():
    with pytest.raises(TypeError, match="x must be a tensor"):
        OPS.linear(X.numpy(), MATRIX)


def test_the_instruction_set_is_the_fastest_unless_forced(monkeypatch):
    monkeypatch.delenv("BATON_CPU_ISA", raising=False)
    assert CpuOps(torch.float32).isa == min(
        INSTRUCTION_SETS, key=["avx512", "avx512f", "avx2", "portable"].index
    )
    monkeypatch.setenv("BATON_CPU_ISA", "portable")
    assert CpuOps(torch.float32).name == "C++ portable"
    monkeypatch.setenv("BATON_CPU_ISA", "sve")
    assert CpuOps(torch.float32, isa="portable").isa == "portable"
    with pytest.raises(ValueError, match="BATON_CPU_ISA asks for 'sve'"):
        CpuOps(torch.float32)


def test_every_op_has_a_kernel():
    ops = {name for name in dir(Ops) if callable(getattr(Ops, name)) and name[0] != "_"}
    made_of_others = {"add_norm", "expanded_attention", "merge_heads", "write_caches"}
    computes_nothing = {"allocate_kv", "expands", "input_for"}
    assert ops - vars(CpuOps).keys() - made_of_others - computes_nothing == {"sum_rows"}
