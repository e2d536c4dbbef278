"""A grammar that crashes, runs long or fills memory costs only its own request."""

import asyncio
import json
import signal
from contextlib import closing
from dataclasses import replace

import grpc
import psutil
import pytest

from baton_core.errors import RequestError
from baton_core.generation import Sampling
from baton_core.tasks import all_of
from baton_decode.grammars import cache, matchers, processes
from baton_decode.grammars import compiler as compiling
from baton_decode.grammars.compiler import BusyError, Compiler
from baton_decode.grammars.constraint import Grammars
from baton_decode.grammars.messages import Reply
from baton_decode.grammars.server import STACK_BYTES
from baton_decode.grammars.slots import Slots
from tests.gateway.harness import EOS, TOKENIZER, V32, encode
from tests.gateway.samples import chain, linked, many_patterns
from tests.support.waiting import eventually
from tests.support.workers import generation, workers

VOCAB = TOKENIZER.get_vocab_size()
DIGITS = "start: /[0-9]{40}/"


def as_grammar(schema):
    return f"start: %json {json.dumps(schema)}"


def slow(name="k"):
    """Minutes of compiling."""
    return as_grammar(many_patterns(600, name))


OVERFLOWS_THE_STACK = as_grammar(chain(12_000))
FILLS_MEMORY = as_grammar(
    linked(
        40,
        lambda to: {"type": "object", "properties": dict.fromkeys("ab", {"type": "object"} | to)},
        {"properties": {"x": {"const": "x" * 1_000_000}}},
    )
)


def server():
    """That of the worker that was started last."""
    children = (each for each in psutil.Process().children() if each.status() != "zombie")
    servers = [each for each in children if "baton_decode.grammars.server" in each.cmdline()]
    return max(servers, key=psutil.Process.create_time)


def forks():
    return server().children(recursive=True)


async def masks(matcher):
    return (await matcher.advance([], [])).masks


@pytest.fixture
async def compiler():
    with closing(Compiler(V32, VOCAB, frozenset({EOS}))) as compiler:
        (await compiler.matcher(DIGITS)).close()
        await eventually(lambda: not forks())
        yield compiler


async def test_a_process_gives_the_masks_of_the_library_also_when_it_resumes(compiler):
    grammar = as_grammar({"type": "array", "items": {"type": "integer"}})
    tokens = encode(json.dumps(list(range(200))))
    own = Grammars(V32, VOCAB, frozenset({EOS})).compile(grammar)
    own.advance(*tokens[:-5])
    with closing(await compiler.matcher(grammar)) as matcher:
        assert (await matcher.resume(tuple(tokens[:-5]))).masks == own.masks([])
        for index in range(-5, -2):
            step = await matcher.advance([tokens[index]], tokens[index + 1 :])
            own.advance(tokens[index])
            assert not step.is_finished and step.masks == own.masks(tokens[index + 1 :])
        last = await matcher.advance([*tokens[-2:], 5, 6], [])
        assert (last.is_finished, last.consumed) == (True, 2)
    await eventually(lambda: not forks())


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (OVERFLOWS_THE_STACK, "64 MiB of stack"),
        (FILLS_MEMORY, "512 MiB of memory"),
        ("x" * (compiling.MOST_CHARACTERS + 1), "limit of 16777216 characters"),
    ],
    ids=["stack", "memory", "size"],
)
async def test_a_crash_is_a_refusal_that_names_the_limit(compiler, monkeypatch, grammar, cause):
    monkeypatch.setattr(compiling, "QUICK_SECONDS", 9)  # so that time is not the limit it meets
    with closing(await compiler.matcher(DIGITS)) as bystander:
        before = await masks(bystander)
        with pytest.raises(RequestError, match=cause):
            await compiler.matcher(grammar)
        assert await masks(bystander) == before


async def test_a_slow_grammar_is_refused_once_for_all_and_remembered(compiler, monkeypatch):
    tries, call = [], processes.GrammarProcess.call
    monkeypatch.setattr(
        processes.GrammarProcess, "call", lambda *given: tries.append(given[2]) or call(*given)
    )
    errors = await asyncio.gather(
        *(compiler.matcher(slow()) for _ in range(14)), return_exceptions=True
    )
    errors += await asyncio.gather(compiler.matcher(slow()), return_exceptions=True)
    assert all("limit of 1 s of CPU time to compile" in str(error) for error in errors)
    assert tries == [compiling.QUICK_SECONDS, compiling.SLOW_SECONDS]
    await eventually(lambda: not forks())


async def test_a_costly_grammar_is_compiled_once_until_it_expires(compiler, monkeypatch):
    costly = as_grammar(chain(2000))
    (await compiler.matcher(costly)).close()
    await eventually(lambda: len(forks()) == 1)
    [kept] = forks()
    monkeypatch.setattr(cache, "_KEPT_SECONDS", 0.01)
    with closing(await compiler.matcher(costly)) as matcher:
        assert len(kept.children()) == 1
        await eventually(lambda: not kept.is_running())
        assert await masks(matcher)


async def test_of_grammars_that_came_once_only_the_latest_is_kept(compiler, monkeypatch):
    monkeypatch.setattr(cache, "_WORTH_KEEPING_SECONDS", 0)
    for letter in "abacde":
        (await compiler.matcher(f'start: "{letter}"')).close()
    await eventually(lambda: len(forks()) == 2)  # a and e


async def test_slow_grammars_hold_up_no_other_and_stop_when_their_callers_leave(compiler):
    flood = [asyncio.create_task(compiler.matcher(slow(f"k{i}x"))) for i in range(40)]
    await asyncio.sleep(0)
    (await compiler.matcher('start: "a"')).close()
    assert sum(each.done() for each in flood) < 10
    assert len(forks()) <= 2 * compiling._AT_ONCE + 2
    [first, *_], _ = await asyncio.wait(flood, return_when=asyncio.FIRST_COMPLETED)
    assert isinstance(first.exception(), BusyError | RequestError)
    for each in flood:
        each.cancel()
    await asyncio.gather(*flood, return_exceptions=True)
    await eventually(lambda: not forks())


async def test_slow_grammars_beyond_their_queue_are_told_to_come_back(compiler, monkeypatch):
    monkeypatch.setattr(compiling, "SLOW_SECONDS", 9)
    flood = [compiler.matcher(slow(f"k{i}x")) for i in range(compiling._AT_ONCE + 1)]
    with pytest.raises(BusyError, match="slow grammars at once"):
        await all_of(flood)
    await eventually(lambda: not forks())


async def test_a_later_mask_that_takes_too_long_fails_its_request(compiler, monkeypatch):
    monkeypatch.setattr(matchers, "MASK_SECONDS", 0.02)
    [token] = encode("a")
    with closing(await compiler.matcher('start: s\ns: s s | "a"')) as matcher:
        with pytest.raises(RequestError, match="of CPU time for one token"):
            await matcher.advance([], [token] * 5000)
        await eventually(lambda: not forks())


class TimedProcess:
    """Each mask takes the next of the given times."""

    def __init__(self, seconds):
        self.cpu_seconds = 0.0
        self._seconds = iter(seconds)

    async def call(self, command, cpu_seconds):
        if (needed := next(self._seconds)) > cpu_seconds:
            raise processes.OverrunError
        self.cpu_seconds += needed
        return Reply(cpu_seconds=self.cpu_seconds)


async def test_a_long_reply_may_pause_for_longer_than_a_short_one():
    async def pause_after(tokens, seconds):
        times = [0.0004] * tokens + [seconds]
        matcher = matchers.ProcessMatcher(TimedProcess(times), matchers.MaskQueues())
        for _ in times:
            await matcher.advance([0], [])

    await pause_after(30_000, seconds=2)
    with pytest.raises(RequestError, match="limit of 3 s of CPU time for one token"):
        await pause_after(30_000, seconds=4)
    with pytest.raises(RequestError, match=r"limit of 0\.68 s of CPU time for one token"):
        await pause_after(1000, seconds=2)


async def test_a_process_that_is_stopped_fails_its_request(compiler, monkeypatch):
    with closing(await compiler.matcher(DIGITS)) as matcher:
        monkeypatch.setattr(processes, "STALL_SECONDS", 0.05)
        await eventually(lambda: len(forks()) == 1)
        forks()[0].suspend()
        with pytest.raises(RequestError, match="stopped answering"):
            await masks(matcher)


async def test_a_warm_up_leaves_a_server_that_has_finished_starting():
    with closing(Compiler(V32, VOCAB, frozenset({EOS}))) as compiler:
        await compiler.warm_up()
        assert server().rlimit(psutil.RLIMIT_STACK)[0] == STACK_BYTES  # the last thing it sets up
        await eventually(lambda: not forks())


async def test_a_lost_server_is_started_again_and_running_requests_go_on(compiler):
    with closing(await compiler.matcher(DIGITS)) as running:
        lost = server()
        lost.kill()
        await eventually(lambda: lost.status() == "zombie")
        with closing(await compiler.matcher(DIGITS)) as later:
            assert await masks(later) == await masks(running)


async def test_slots_go_to_the_smallest_the_newest_and_the_oldest_in_turn():
    slots, served = Slots(1), []

    async def job(name, size):
        async with slots.taken(size):
            served.append(name)
            await asyncio.sleep(0)

    await asyncio.gather(*(job(name, 1 if name == "d" else 9) for name in "abcdefg"))
    assert "".join(served) == "agbdfce"


def constrained(grammar, seed=0, **options):
    return generation(encode("Hi"), 60, Sampling(seed=seed), grammar=grammar, **options)


async def test_callers_of_a_worker_cannot_hurt_each_other_with_a_grammar():
    async with workers(V32, prefill_workers=0) as pair:
        alone = await pair.generate(constrained(DIGITS))
        assert TOKENIZER.decode(alone.tokens).isdigit()

        with pytest.raises(grpc.aio.AioRpcError, match=r"MiB of stack|s of CPU time") as refused:
            await pair.generate(constrained(OVERFLOWS_THE_STACK))
        assert refused.value.code() is grpc.StatusCode.INVALID_ARGUMENT
        loose = await pair.generate(constrained("start: undefined", fallback_grammar=DIGITS))
        assert loose.tokens == alone.tokens

        await eventually(lambda: not forks())
        leaving = pair.call(constrained(slow()))
        await eventually(forks)
        leaving.cancel()
        await eventually(lambda: not forks())

        # The same grammar as the bystander's, and a crash in the middle of its reply.
        endless = generation(encode("Hi"), 1500, grammar="start: /[0-9]{9000}/")
        crashing = pair.call(endless)
        await crashing.read()
        await eventually(lambda: len(forks()) == 1)
        [process] = forks()
        bystander = asyncio.create_task(pair.generate(replace(endless, max_tokens=20)))
        process.send_signal(signal.SIGSEGV)
        with pytest.raises(grpc.aio.AioRpcError, match="its grammar crashed"):
            while await crashing.read():
                pass
        assert len((await bystander).tokens) == 20
        assert (await pair.generate(constrained(DIGITS))).tokens == alone.tokens
