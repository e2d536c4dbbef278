"""The scheduler, the KV cache manager and the KV connector, over a model that only counts."""

import asyncio
from itertools import count

import pytest

from baton_core.generation import FinishReason, Sampling, Switches
from baton_engine.cache.groups import FULL, CacheGroup
from baton_engine.connector.sending import SendState
from baton_engine.scheduling.kv_manager import KVCacheManager
from baton_engine.scheduling.plan import RankReport, StepPlan
from baton_engine.scheduling.sequence import Phase, Sequence
from tests.engine.toy import PAGE, Bench, ToySource, continued

GROUPS = {
    "full": [FULL],
    "window": [CacheGroup(15)],
    "both": [CacheGroup(5), FULL],
    "compressed": [
        CacheGroup(5),
        CacheGroup(4, window_step=2),
        CacheGroup(tokens_per_entry=2),
        CacheGroup(8, window_step=8),
        CacheGroup(tokens_per_entry=8),
    ],
}


def random_prompts(rng):
    """They often share a prefix."""
    stem = rng.choices(range(5), k=20)
    while True:
        yield stem[: rng.randrange(20)] + rng.choices(range(5), k=rng.randint(1, 5))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("overlaps", [False, True], ids=["in-turn", "overlapped"])
@pytest.mark.parametrize("draft_steps", [0, 3])
@pytest.mark.parametrize("groups", GROUPS)
async def test_random_traffic_gives_each_request_its_own_tokens_and_leaks_nothing(
    groups, draft_steps, overlaps, seed
):
    bench = Bench(13, groups=GROUPS[groups], draft_steps=draft_steps, overlaps=overlaps, seed=seed)
    rng, source = bench.rng, ToySource(bench, threshold=6, failure_rate=0.5)
    prompts, generations, cancelled = random_prompts(rng), [], set()

    def cancel_one():
        if generations and rng.random() < 0.05:
            victim = rng.choice(generations[-8:])
            cancelled.add(victim)
            bench.scheduler.end(victim)

    for _ in range(400):
        if rng.random() < 0.3:
            sources = rng.choice([[], [source]])
            generations.append(bench.add(next(prompts), rng.randint(1, 20), sources))
        bench.step(meanwhile=cancel_one)
        await asyncio.sleep(0)
    await bench.finish_with_transfers()

    for generation in generations:
        request = generation.request
        length = generation.generated if generation in cancelled else request.max_tokens
        assert generation.tokens == continued(request.prompt, length)
    assert not bench.rank.recvs
    assert bench.stats.preemptions and 0 < source.failures < source.fetches
    assert any(each.cached_tokens for each in generations)
    assert any(each.loaded_tokens for each in generations)
    assert (0 < bench.stats.accepted_tokens < bench.stats.draft_tokens) == bool(draft_steps)
    assert bool(bench.rank.carried_segments) == overlaps


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("groups", GROUPS)
def test_random_prompts_send_each_page_that_the_receiver_lacks_once(groups, seed, monkeypatch):
    monkeypatch.setattr("baton_engine.connector.connector.SEND_BUDGET_BYTES", 4)
    bench = Bench(10, groups=GROUPS[groups], seed=seed)
    prompts, sends = random_prompts(bench.rng), {}
    for transfer in range(60):
        sequence = Sequence("", next(prompts))
        send = sends[sequence] = SendState("link", transfer, 0, bench.rng.randrange(3))
        bench.scheduler.enqueue(sequence)
        bench.connector.send(sequence, send)
        bench.step()
    while bench.scheduler.request_count:
        bench.step()
    assert bench.kv.pages_in_use == 0 and any(sequence.cached_tokens for sequence in sends)

    for sequence, send in sends.items():
        sent, end = bench.rank.sent[send.transfer], len(sequence.tokens) - 1
        assert send.sent == len(sent)
        for index, group in enumerate(GROUPS[groups]):
            size = group.page_tokens(PAGE)
            first = max(send.first_page * PAGE // size, group.first_page(end, PAGE))
            for offset, page in enumerate(range(first, group.pages_for(end, PAGE))):
                slots = sent.pop((index, offset))
                filled = range(page * size, min((page + 1) * size, end))
                for position in filled[group.tokens_per_entry - 1 :: group.tokens_per_entry]:
                    assert slots[position % size] == sequence.tokens[: position + 1]
        assert not sent


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("draft_steps", [3, 7])
async def test_requests_that_keep_preempting_themselves_for_each_other_still_finish(
    draft_steps, overlaps
):
    """Each is handed off again, so its rival is loading, and no victim, when it needs a page."""
    for pages in range(12, 22):
        bench = Bench(pages, draft_steps=draft_steps, overlaps=overlaps, seed=pages)
        for _ in range(4):
            bench.add([1] * 21, 20, [ToySource(bench)], switches=Switches(prefix_cache=False))
        await bench.finish_with_transfers()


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
    prompt = [1, 1, 2]
    output = continued(prompt, 5)[3:]
    assert output[2] not in output[:2]
    bench = Bench(pages=30)
    generation = bench.add(prompt, 10, stop_tokens=frozenset([output[2]]))
    bench.step()
    generation.drafts = output[1:4]
    bench.finish()
    assert bench.stats.accepted_tokens == 3
    assert (generation.tokens, generation.finish_reason) == (prompt + output[:3], FinishReason.STOP)


class ManualSource(ToySource):
    async def fetch(self, recv, announce):
        self.announce = announce
        await recv.until_received()


async def test_a_loading_sequence_runs_only_once_its_pages_are_announced_and_in_place():
    bench = Bench(pages=30)
    generation = bench.add(list(range(10)), 1, [source := ManualSource(bench)])
    plan = bench.step()
    assert [len(recv.pages[0]) for recv in plan.recvs] == [3] and not plan.segments
    await asyncio.sleep(0)
    for announced, in_place, phase in [
        (0, 3, Phase.LOADING),
        (2, 3, Phase.LOADING),
        (3, 2, Phase.LOADING),
        (3, 3, Phase.RUNNING),
    ]:
        source.announce(announced)
        bench.connector.apply(StepPlan([]), [RankReport(received={0: in_place})], planned_at=0)
        assert generation.phase is phase
    assert [(s.start, s.tokens) for s in bench.scheduler.schedule().plan.segments] == [(9, [9])]


async def test_the_next_source_is_asked_when_one_fails():
    bench = Bench(pages=30)
    failing, sound = ToySource(bench, failure_rate=1), ToySource(bench)
    generation = bench.add([1] * 10, 3, [failing, sound])
    await bench.finish_with_transfers()
    assert (failing.failures, sound.fetches, generation.loaded_tokens) == (1, 1, 9)
    assert generation.tokens == continued([1] * 10, 3)


def test_a_cached_prefix_counts_against_the_hand_off_threshold():
    bench = Bench(pages=30)
    bench.add(list(range(9)), 1)
    bench.finish()
    generation = bench.add(list(range(17)), 1, [ToySource(bench, threshold=10)])
    bench.finish()
    assert (generation.cached_tokens, generation.finish_reason) == (8, FinishReason.LENGTH)


def cached_pages(bench, prompt):
    keys = []
    bench.kv.extend_keys(keys, prompt)
    return bench.kv.lookup.longest_hit(keys)


def test_eviction_takes_the_tail_of_the_oldest_prefix_first():
    bench, prompts = Bench(pages=5, chunk=100), [[1] * 9, [2] * 9]
    for prompt in (*prompts, [3] * 5):
        bench.add(prompt, 1)
        bench.finish()
    assert [cached_pages(bench, prompt) for prompt in prompts] == [1, 2]


def test_a_prefix_hit_needs_every_page_of_a_full_group_but_only_the_window_of_another():
    bench, prompt = Bench(pages=30, groups=[CacheGroup(6), FULL]), list(range(41))
    generation = bench.add(prompt, 1)
    bench.finish()
    windowed, full = bench.kv.pools

    def evict(pool, page):
        pool.withdraw([pool[generation.page_keys[page]]])
        return cached_pages(bench, prompt)

    assert [evict(windowed, page) for page in (0, 1, 5, 7)] == [10] * 4
    assert evict(windowed, 9) == 5  # the last run of two pages is 3 and 4
    assert evict(full, 4) == 4
    assert evict(full, 2) == 0


@pytest.mark.parametrize(("lookahead", "same"), [(0, True), (1, False)])
def test_with_a_draft_layer_a_key_includes_the_token_after_the_page(lookahead, same):
    kv, first, second = KVCacheManager({FULL: 1}, PAGE, 1, lookahead), [], []
    kv.extend_keys(first, [1, 2, 3, 4, 5])
    kv.extend_keys(second, [1, 2, 3, 4, 6])
    assert (first == second) is same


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


async def test_a_hand_off_begins_while_a_long_prompt_is_computed_here():
    bench = Bench(pages=200, chunk=20)
    bench.add([1] * 200, 1)
    handed_off = bench.add([2] * 300, 1, [ToySource(bench)])
    assert [len(segment.tokens) for segment in bench.step().segments] == [20]
    assert handed_off.phase is Phase.LOADING
    bench.scheduler.end(handed_off)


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
        bench.add([1, 2], 10, sampling=sampling)
    plans = [bench.step() for _ in range(4)]
    sent = [[len(spec.sampling.logit_bias) for spec in plan.sample_specs] for plan in plans]
    assert sent == [[100_000, 100_000, 1], [100_000, 100_000], [100_000], []]
    assert [len(plan.segments) for plan in plans] == [3, 5, 6, 6]


@pytest.mark.parametrize(
    ("prompts", "first_step"),
    [
        ([7, 8, 6], 8),  # spread over steps
        ([7, 20], 27),  # a long prompt
        ([8] * 6, 40),  # a backlog that fills the chunk
        ([2] * 9, 18),  # more requests than a graph holds
    ],
)
def test_a_burst_of_short_prompts_is_kept_to_the_room_in_a_graph(prompts, first_step):
    room = {"graph_batch": 8, "graph_prompt_room": 8}
    bench = Bench(99, chunk=40, max_running=16, overlaps=True, **room)
    generations = [bench.add([index] * length, 3) for index, length in enumerate(prompts)]
    assert sum(len(segment.tokens) for segment in bench.step().segments) == first_step
    bench.finish()
    for generation in generations:
        assert generation.tokens == continued(generation.request.prompt, 3)
