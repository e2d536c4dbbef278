"""The scheduler and the page pool, driven by a model that only counts."""

import random
from itertools import count
from types import SimpleNamespace

import pytest

from baton_core.generation import FinishReason, GenerationRequest, Sampling
from baton_engine.scheduling.ngram import NgramDrafter
from baton_engine.scheduling.pages import PagePool
from baton_engine.scheduling.plan import Outcome
from baton_engine.scheduling.scheduler import Policy, Scheduler, Totals
from baton_engine.scheduling.sequence import Phase, Sequence

PAGE = 4


def successor(tokens):
    return sum(tokens[-3:]) % 5


class Bench:
    """Keeps tokens where a model keeps vectors, so a wrong page gives a wrong next token."""

    def __init__(self, pages, chunk=6, max_running=8):
        self.totals, self.slots = Totals(), {}
        self.scheduler = Scheduler(PagePool(pages, PAGE), Policy(chunk, max_running), self.totals)

    def add(self, prompt, max_tokens, stop_tokens=(), **options):
        request = GenerationRequest("", prompt, max_tokens, stop_tokens=frozenset(stop_tokens))
        self.scheduler.waiting.append(Sequence(request, **options))
        return self.scheduler.waiting[-1]

    def step(self, meanwhile=lambda: None):
        plan, ticket = self.scheduler.plan()
        meanwhile()
        self.scheduler.apply(ticket, [self._run(segment) for segment in plan.segments], [])
        return plan

    def finish(self):
        while self.step():
            pass
        assert self.scheduler.pool.in_use == 0

    def _run(self, segment):
        where = [(segment.pages[p // PAGE], p % PAGE) for p in range(segment.end)]
        self.slots.update(zip(where[segment.start :], segment.tokens, strict=True))
        outcome, seen = Outcome(), [self.slots[slot] for slot in where]
        if segment.draw:
            for length in range(segment.end - segment.draw.drafts, segment.end + 1):
                outcome.tokens.append(successor(seen[:length]))
                if seen[length : length + 1] != outcome.tokens[-1:]:
                    break
        return outcome


def expected(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(successor(tokens))
    return tokens


@pytest.mark.parametrize("seed", range(20))
def test_random_traffic_gives_each_request_its_own_tokens_and_leaks_nothing(seed):
    rng, bench = random.Random(seed), Bench(pages=12)
    stem, sequences, cancelled = rng.choices(range(5), k=20), [], set()

    def cancel_one():
        if sequences and rng.random() < 0.05:
            victim = rng.choice(sequences)
            cancelled.add(victim)
            bench.scheduler.end(victim)

    for _ in range(200):
        if rng.random() < 0.3:
            prompt = stem[: rng.randrange(20)] + rng.choices(range(5), k=rng.randint(1, 5))
            drafter = rng.choice([None, NgramDrafter(3)])
            sequences.append(bench.add(prompt, rng.randint(1, 20), drafter=drafter))
        bench.step(meanwhile=cancel_one)
    bench.finish()

    for sequence in sequences:
        request = sequence.request
        length = sequence.generated if sequence in cancelled else request.max_tokens
        assert sequence.tokens == expected(request.prompt, length)
    assert bench.totals.preemptions and bench.totals.accepted_tokens


def test_a_long_prompt_comes_in_chunks_while_others_keep_decoding():
    bench = Bench(pages=30)
    bench.add([1, 2], 20)
    bench.step()
    bench.add(list(range(15)), 1)
    sizes = [[len(segment.tokens) for segment in bench.step().segments] for _ in range(4)]
    assert sizes == [[1, 6], [1, 6], [1, 3], [1]]


def test_no_more_than_max_running_hold_pages():
    bench = Bench(pages=30, max_running=2)
    for _ in range(3):
        bench.add([1], 5)
    assert len(bench.step().segments) == 2


def test_a_stop_token_ends_the_output_even_inside_accepted_drafts():
    prompt = expected([1, 1, 2], 70)  # long enough to have looped
    rest = expected(prompt, 2)[-2:]
    assert rest[0] != rest[1]
    bench = Bench(pages=30, chunk=100)
    sequence = bench.add(prompt, 10, stop_tokens=[rest[1]], drafter=NgramDrafter(3))
    bench.finish()
    assert bench.totals.accepted_tokens == 3
    assert (sequence.tokens, sequence.finish_reason) == (prompt + rest, FinishReason.STOP)


def test_a_receiving_sequence_runs_only_once_its_pages_are_announced_and_landed():
    bench = Bench(pages=30)
    sequence = bench.add(list(range(10)), 1, import_threshold=10)
    assert not bench.step() and sequence.phase is Phase.RECEIVING
    for announced, landed, phase in [
        (2, 3, Phase.RECEIVING),
        (3, 2, Phase.RECEIVING),
        (3, 3, Phase.RUNNING),
    ]:
        sequence.incoming.announced = announced
        plan, ticket = bench.scheduler.plan()
        assert [len(landing.pages) for landing in plan.landings] == [3]
        bench.scheduler.apply(ticket, [], [landed])
        assert sequence.phase is phase
    assert [(s.start, s.tokens) for s in bench.scheduler.plan()[0].segments] == [(9, [9])]


def test_a_cached_prefix_counts_against_the_hand_off_threshold():
    bench = Bench(pages=30)
    bench.add(list(range(9)), 1)
    bench.finish()
    sequence = bench.add(list(range(17)), 1, import_threshold=10)
    bench.finish()
    assert (sequence.cached_tokens, sequence.finish_reason) == (8, FinishReason.LENGTH)


def test_eviction_takes_the_tail_of_the_oldest_prefix_first():
    pool, keys = PagePool(5, PAGE), {"old": [], "new": []}
    for token, own in enumerate(keys.values()):
        pool.extend_keys(own, [token] * 9)
        pages = pool.acquire(2, [])
        for page, key in zip(pages, own, strict=True):
            pool.publish(page, key)
        pool.release(pages)
    pool.acquire(2, [])
    assert [len(pool.match(own)) for own in keys.values()] == [1, 2]


@pytest.mark.parametrize(("lookahead", "same"), [(0, True), (1, False)])
def test_with_a_draft_layer_a_key_includes_the_token_after_the_page(lookahead, same):
    pool, first, second = PagePool(1, PAGE, lookahead), [], []
    pool.extend_keys(first, [1, 2, 3, 4, 5])
    pool.extend_keys(second, [1, 2, 3, 4, 6])
    assert (first == second) is same


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 7, 8, 9, 0, 1, 2], [7, 8, 9]),
        ([5, 1, 2, 7, 7, 7, 6, 1, 2, 8, 8, 8, 5, 1, 2], [7, 7, 7]),  # the longer match wins
        ([3, 4, 3, 4], [3, 4, 3]),
        ([0xD800, 129_279, 4, 0xD800, 129_279], [4, 0xD800, 129_279]),
    ],
)
def test_ngram_drafts(tokens, drafts):
    assert NgramDrafter(3).draft(tokens) == drafts


def test_after_a_wrong_ngram_draft_the_next_waits_for_two_guesses_to_come_true():
    drafter, tokens = NgramDrafter(2), [1, 2, 3, 4, 5, 6, 7, 1, 2]
    assert drafter.draft(tokens) == [3, 4]
    assert drafter.draft([*tokens, 3, 9]) == []  # no match
    assert drafter.draft([*tokens, 3, 9, 3, 4]) == []  # it guesses 5 and 6
    assert drafter.draft([*tokens, 3, 9, 3, 4, 5]) == []
    assert drafter.draft([*tokens, 3, 9, 3, 4, 5, 6]) == [7, 1]


def steps_until_first_tokens(bench, sequences, meanwhile=lambda: None):
    """For each sequence, the number of the step that gave its first token."""
    firsts = {}
    for step in range(1, 100):
        bench.step(meanwhile)
        firsts |= {s: step for s in sequences if s.generated and s not in firsts}
    return [firsts[sequence] for sequence in sequences]


@pytest.mark.parametrize("chunk", [16, 64])
def test_a_stream_of_short_prompts_leaves_a_long_one_half_of_each_chunk(chunk):
    bench, numbers = Bench(pages=1000, chunk=chunk, max_running=100), count(100)
    long = bench.add([1] * 640, 1)

    def flood():
        for _ in range(20):
            bench.add([next(numbers)] * 4, 1)

    flood()
    assert steps_until_first_tokens(bench, [long], flood) == [2 * 640 // chunk]


def test_prompts_of_like_length_keep_their_order_and_whole_chunks():
    bench = Bench(pages=100, chunk=10)
    sequences = [bench.add([token] * length, 1) for token, length in enumerate([50, 40, 30])]
    assert steps_until_first_tokens(bench, sequences) == [5, 9, 12]


def test_the_shortest_passes_first_and_passes_those_that_wait_too():
    bench = Bench(pages=200, chunk=20)
    sequences = [bench.add([token] * n, 1) for token, n in enumerate([200, 200, 30, 10])]
    assert steps_until_first_tokens(bench, sequences) == [12, 22, 4, 1]


def test_a_prompt_is_as_short_as_its_uncached_part():
    bench, history = Bench(pages=200, chunk=20), list(range(201))
    bench.add(history, 1)
    bench.finish()
    sequences = [bench.add([1] * 200, 1), bench.add([*history, 1, 2], 1)]
    assert steps_until_first_tokens(bench, sequences) == [11, 1]


def test_a_prompt_waits_for_the_pages_that_it_shares_with_the_one_ahead():
    bench, shared = Bench(pages=200, chunk=20), list(range(60))
    long, short = bench.add(shared + [1] * 140, 1), bench.add([*shared, 2, 3], 1)
    assert steps_until_first_tokens(bench, [long, short]) == [11, 4]
    assert short.cached_tokens == 60


def test_a_hand_off_begins_while_a_long_prompt_is_computed_here():
    bench = Bench(pages=200, chunk=20)
    bench.add([1] * 200, 1)
    handed_off = bench.add([2] * 300, 1, import_threshold=10)
    assert [len(segment.tokens) for segment in bench.step().segments] == [20]
    assert handed_off.phase is Phase.RECEIVING


def test_short_prompts_cannot_keep_a_long_one_from_its_pages():
    bench, numbers = Bench(pages=30, chunk=16), count(100)
    bench.add([1] * 60, 1)
    needy = bench.add([2] * 116, 1)
    steps = steps_until_first_tokens(bench, [needy], lambda: bench.add([next(numbers)] * 2, 5))
    assert steps[0] < 30


def test_token_tables_go_to_the_ranks_once_and_a_few_in_each_step():
    bench = Bench(pages=100, chunk=100)
    bulky = Sampling(logit_bias=dict.fromkeys(range(100_000), 1.0))
    for sampling in [bulky] * 5 + [Sampling(logit_bias={1: 1})]:
        request = GenerationRequest("", [1, 2], 10, sampling)
        bench.scheduler.enqueue(Sequence(request))
    sent = [
        [len(segment.draw.sampling.logit_bias) for segment in bench.step().segments]
        for _ in range(4)
    ]
    assert sent == [
        [100_000, 100_000, 1],
        [0, 0, 100_000, 100_000, 0],
        [0, 0, 0, 0, 100_000, 0],
        [0] * 6,
    ]


def test_a_sequence_whose_grammar_has_no_mask_yet_sits_out_the_step():
    masks = [[], [b"\xff"]]
    slow = SimpleNamespace(masks=lambda _: masks.pop(0), advance=lambda _: None, finished=False)
    bench = Bench(pages=30)
    sequences = [bench.add([1, 2], 1, constraint=slow), bench.add([3, 4], 1)]
    assert steps_until_first_tokens(bench, sequences) == [2, 1]
