"""Times the CPU kernels at the shapes of granite, SmolLM2 and the V3.2 `mini` checkpoint.

Each figure is the best of several rounds. Weights and caches are cycled through enough copies
that they come from memory, as they do in a model.
"""

import argparse
import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from baton_engine.weights.quantising.rounding import quantise
from baton_kernels import Matrix, Paged, SamplingRows, TokenMap, fp8
from baton_kernels.cpu import CpuOps
from baton_kernels.cpu.arena import Arena
from baton_kernels.grouped import Code

WORKING_SET = 256 << 20  # bytes; several times any last-level cache that two cores can use
PAGE_SIZE = 16
VOCABULARY = 49152
FORMATS = {"bf16": torch.bfloat16, "fp8": fp8.DTYPE}
CODES: dict[str, Code] = {"int8": "int8", "int4": "int4"}


@dataclass(frozen=True)
class Work:
    calls: Sequence[Callable[[], object]]  # the same work on different copies
    nbytes: float = 0
    flops: float = 0


def copies(nbytes: float) -> range:
    return range(max(2, min(int(WORKING_SET / nbytes), 512)))


@cache
def matrices(ops: CpuOps, stored: str, *shape: int) -> list[Matrix]:
    if stored in CODES:
        one = quantise(torch.randn(shape[-2:]), CODES[stored], 32)
        stack = one.map(lambda part: part.expand(*shape[:-1], -1))
        return [ops.pack_grouped(stack) for _ in copies(stack.nbytes)]
    values = torch.randn(shape[-2:]).to(FORMATS[stored]).expand(shape)
    scales = torch.ones(*shape[:-1], fp8.blocks(shape[-1])) if stored == "fp8" else None
    return [ops.pack(values, scales) for _ in copies(values.nbytes)]


def linear(ops: CpuOps, stored: str, out: int, width: int, tokens: int) -> Work:
    x = torch.randn(tokens, width)
    weights = matrices(ops, stored, out, width)
    calls = [partial(ops.linear, x, weight) for weight in weights]
    return Work(calls, weights[0].nbytes, 2 * tokens * out * width)


def experts(ops: CpuOps, stored: str, tokens: int) -> Work:
    count = 32
    inner = 512
    hidden = 1024
    x = torch.randn(tokens, hidden)
    routes = ops.route_softmax(torch.randn(tokens, count), 8)
    ins = matrices(ops, stored, count, inner, hidden)
    downs = matrices(ops, stored, count, hidden, inner)
    calls = [
        partial(ops.experts, x, *routes, *layer)
        for layer in zip(ins[::2], ins[1::2], downs, strict=False)
    ]
    used = len(routes[0].unique()) / count
    return Work(calls, 3 * downs[0].nbytes * used, 6 * tokens * 8 * inner * hidden)


def last_tokens(context: int, tokens: int) -> TokenMap:
    pages = torch.randperm(context // PAGE_SIZE).int()[None]
    return TokenMap(torch.arange(context - tokens, context).int(), torch.zeros(tokens).int(), pages)


def caches(stored: str, context: int, heads: int, width: int, count: int) -> list[Paged]:
    vectors = torch.randn(context // PAGE_SIZE, heads, PAGE_SIZE, width)
    tensors = fp8.quantise(vectors) if stored == "fp8" else (vectors.bfloat16(),)
    arena = Arena()
    return [Paged(*(arena.empty(t.shape, t.dtype).copy_(t) for t in tensors)) for _ in range(count)]


def attention(ops: CpuOps, context: int, tokens: int) -> Work:
    queries = torch.randn(tokens, 16, 64)
    where = last_tokens(context, tokens)
    nbytes = 2 * context * 8 * 64 * 2
    layers = caches("bf16", context, 8, 64, 2 * len(copies(nbytes)))
    calls = [
        partial(ops.attention, queries, keys, values, where, 0.125)
        for keys, values in zip(layers[::2], layers[1::2], strict=True)
    ]
    return Work(calls, nbytes, 4 * 16 * 64 * int((where.positions + 1).sum()))


def latent_attention(ops: CpuOps, stored: str, context: int, tokens: int) -> Work:
    queries = torch.randn(tokens, 32, 576).split(512, -1)
    where = last_tokens(context, tokens)
    selected = None
    if context > 2048:
        selected = torch.rand(tokens, context - tokens).topk(2048).indices.sort().values.int()
    count = len(copies(context * 1152))
    layers = caches(stored, context, 1, 512, count), caches("bf16", context, 1, 64, count)
    calls = [
        partial(ops.latent_attention, queries[0], queries[1], latents, rope, where, selected, 0.05)
        for latents, rope in zip(*layers, strict=True)
    ]
    return Work(calls, flops=2 * 32 * 1088 * int((where.positions + 1).clamp(max=2048).sum()))


def select_keys(ops: CpuOps, stored: str, context: int, tokens: int) -> Work:
    queries = torch.randn(tokens, 64, 128)
    weights = torch.randn(tokens, 64)
    where = last_tokens(context, tokens)
    layers = caches(stored, context, 1, 128, len(copies(context * 256)))
    calls = [partial(ops.select_keys, queries, weights, keys, where, 2048) for keys in layers]
    return Work(calls, flops=2 * 64 * 128 * int((where.positions + 1).sum()))


def sample(ops: CpuOps, temperature: float, top_k: int, top_p: float) -> Work:
    logits = 3 * torch.randn(1, VOCABULARY)
    settings = [torch.tensor([value]) for value in (temperature, top_k, top_p, 0.0)]

    def rows(key: int) -> SamplingRows:
        return SamplingRows(
            settings[0], settings[1].int(), settings[2], settings[3], torch.tensor([key])
        )

    return Work([partial(ops.sample, logits, rows(key)) for key in range(100)])


def pack(ops: CpuOps, stored: str) -> Work:
    values = torch.randn(4096, 4096).to(FORMATS[stored])
    scales = torch.ones(4096, 32) if stored == "fp8" else None
    return Work([partial(ops.pack, values, scales)] * 4, values.nbytes)


def smallest_calls(ops: CpuOps) -> dict[str, Callable[[], object]]:
    """Calls with next to no work, whose time is overhead."""
    x = torch.ones(1, 16)
    heads = torch.ones(1, 1, 16)
    where = last_tokens(PAGE_SIZE, 1)
    matrix = ops.pack(x.bfloat16())
    stack = ops.pack(torch.ones(1, 16, 16).bfloat16())
    (paged,) = caches("bf16", PAGE_SIZE, 1, 16, 1)
    zero: Tensor = where.sequences
    return {
        "rms_norm": partial(ops.rms_norm, x, x[0], 1e-6),
        "linear": partial(ops.linear, x, matrix),
        "rotate_": partial(ops.rotate_, heads, zero, x, interleaved=False),
        "write_cache": partial(ops.write_cache, paged, zero, heads),
        "attention": partial(ops.attention, heads, paged, paged, where, 1.0),
        "route_softmax": partial(ops.route_softmax, x, 2),
        "experts": partial(ops.experts, x, zero[None], x[:, :1], stack, stack, stack),
    }


def cases(ops: CpuOps) -> Iterator[tuple[str, Callable[[], Work]]]:
    for name, call in smallest_calls(ops).items():
        yield f"overhead {name}", partial(Work, [call] * 1000)
    for stored in FORMATS:
        yield f"pack {stored}", partial(pack, ops, stored)
    for stored in (*FORMATS, *CODES):
        for out, width in (576, 576), (2048, 1024), (2048, 4096):
            for t in 1, 2, 4, 16, 512:
                name = f"linear {stored} {out}x{width} T={t}"
                yield name, partial(linear, ops, stored, out, width, t)
        for t in 1, 16, 128, 2048:
            yield f"experts {stored} T={t}", partial(experts, ops, stored, t)
        matrices.cache_clear()
    for context, t in (256, 1), (2048, 1), (2048, 4), (2048, 2048):
        yield f"attention S={context} T={t}", partial(attention, ops, context, t)
    for stored in FORMATS:
        for op, shapes in [
            (latent_attention, [(256, 1), (2048, 64), (32768, 1), (8192, 32)]),
            (select_keys, [(32768, 1), (8192, 32)]),
        ]:
            for context, t in shapes:
                name = f"{op.__name__} {stored} S={context} T={t}"
                yield name, partial(op, ops, stored, context, t)
    yield "sample greedy", partial(sample, ops, 0.0, 0, 1.0)
    yield "sample plain", partial(sample, ops, 1.0, 0, 1.0)
    yield "sample top-p", partial(sample, ops, 1.0, 0, 0.9)
    yield "sample top-k top-p", partial(sample, ops, 1.0, 50, 0.9)


def best_time(work: Work, seconds: float, clock: Callable[[], float]) -> float:
    """Of one call. A round is short, so that some escape the machine's other work."""
    calls = itertools.cycle(work.calls)
    best = float("inf")
    deadline = clock() + seconds
    while (start := clock()) < deadline:
        count = 0
        elapsed = 0.0
        while elapsed < 1e-3:
            next(calls)()
            count += 1
            elapsed = clock() - start
        best = min(best, elapsed / count)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the cases that match")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--isa")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each case")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    ops = CpuOps(getattr(torch, arguments.dtype), arguments.threads, arguments.isa)
    clock = time.thread_time if arguments.threads == 1 else time.perf_counter
    print(f"{ops.name}, {arguments.dtype}, threads: {arguments.threads}")
    print(f"{'':40}{'µs':>10}{'GB/s':>9}{'GFLOP/s':>9}")
    for name, prepare in cases(ops):
        if re.search(arguments.pattern, name):
            work = prepare()
            seconds = best_time(work, arguments.seconds, clock)
            rates = (
                f"{n / seconds / 1e9:9.1f}" if n else " " * 9 for n in (work.nbytes, work.flops)
            )
            print(f"{name:40}{seconds * 1e6:10.1f}{''.join(rates)}", flush=True)


if __name__ == "__main__":
    main()
