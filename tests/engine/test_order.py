"""Who goes next and who is preempted, over a model that only counts."""

import asyncio
from collections import Counter
from itertools import count

import pytest

from baton_core.capacity import has_place
from baton_core.generation import Caller
from baton_engine.scheduling.sequence import Phase, Sequence
from tests.engine.toy import Bench, ToySource, continued

LIGHT, HEAVY = Caller(owner="light"), Caller(owner="heavy")


def ranked(priority, owner=""):
    return Caller(owner=owner, priority=priority, level=priority)


def add(bench, caller, prompt=5, output=8, sources=()):
    return bench.add(bench.rng.choices(range(5), k=prompt), output, sources, caller=caller)


def steps_until(bench, condition, each_step=lambda: None):
    for steps in range(2000):
        if condition():
            return steps
        each_step()
        bench.step()
    raise AssertionError("it never came to that")


def keep_backlog(bench, caller, size, made, **shape):
    live = sum(each.caller is caller and each.phase is not Phase.DONE for each in made)
    made += [add(bench, caller, **shape) for _ in range(size - live)]


@pytest.mark.parametrize("rows", [1, 3, 8])
@pytest.mark.parametrize("weights", [(1, 1), (1, 3), (2, 5)])
@pytest.mark.parametrize("outputs", [(20, 20), (6, 40)])
def test_saturating_owners_share_tokens_by_weight(rows, weights, outputs):
    bench, made = Bench(400, chunk=16, max_running=rows, prefix_cache=False), []
    callers = [Caller(owner=f"{i}", weight=weight) for i, weight in enumerate(weights)]
    for _ in range(3000 // rows + 1000):
        for caller, output, backlog in zip(callers, outputs, (40, 10), strict=True):
            keep_backlog(bench, caller, backlog, made, output=output)
        bench.step()
    tokens = Counter()
    for each in made:
        tokens[each.caller.owner] += len(each.tokens) if each.has_output else 0
    assert tokens["1"] / tokens["0"] == pytest.approx(weights[1] / weights[0], rel=0.1)
    assert bench.stats.preemptions <= len(made) / 10


def test_a_prefill_worker_shares_its_chunks_by_weight():
    bench, made = Bench(400, chunk=8, prefix_cache=False), []
    computed = Counter()
    for _ in range(600):
        for owner, weight, length in ("long", 3, 41), ("short", 1, 5):
            if sum(each.caller.owner == owner for each in bench.scheduler.waiting) < 5:
                made.append(Sequence("", [1] * length, caller=Caller(owner=owner, weight=weight)))
                bench.scheduler.enqueue(made[-1])
        bench.step()
        for each in list(bench.scheduler.active):
            if each.computed == each.goal:
                computed[each.caller.owner] += each.goal
                bench.scheduler.end(each)
    assert computed["long"] / computed["short"] == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_light_owner_starts_at_once_behind_long_requests(rows, overlaps):
    bench = Bench(400, max_running=rows, overlaps=overlaps)
    backlog = [add(bench, HEAVY, output=60) for _ in range(3 * rows)]
    for _ in range(4):
        for _ in range(12):
            bench.step()
        light = add(bench, LIGHT, prompt=3, output=2)
        assert steps_until(bench, lambda light=light: light.has_output) <= 1 + overlaps
    steps_until(bench, lambda: not bench.scheduler.request_count)
    assert all(each.tokens == continued(each.request.prompt, 60) for each in backlog)


def test_an_owner_with_a_backlog_takes_its_share_from_requests_that_never_end():
    bench = Bench(2000, max_running=4, prefix_cache=False)
    first = [add(bench, HEAVY, output=1000) for _ in range(8)]
    steps_until(bench, lambda: len(bench.scheduler.active) == 4)
    for _ in range(8):
        add(bench, LIGHT, output=1000)
    steps_until(bench, lambda: sum(each.caller is LIGHT for each in bench.scheduler.active) == 2)
    assert bench.stats.preemptions == 2 and not any(each.finish_reason for each in first)


def test_an_owner_saves_up_no_credit_while_it_asks_for_little():
    bench, made = Bench(400, max_running=4), []
    add(bench, LIGHT, output=280)  # it is served less, since it asks for less
    for _ in range(300):
        keep_backlog(bench, HEAVY, 12, made)
        bench.step()
    before = len(made)
    for _ in range(150):
        for caller in HEAVY, LIGHT:
            keep_backlog(bench, caller, 6, made)
        bench.step()
    owners = Counter(each.caller.owner for each in made[before:] if each.phase is Phase.DONE)
    assert owners["heavy"] >= owners["light"] / 2


def test_owners_with_one_request_each_keep_their_order_and_preempt_nobody():
    bench, finished = Bench(400, max_running=2), []
    made = []
    for number in range(8):
        made.append(add(bench, Caller(owner=f"{9 - number}")))
        bench.step()
    while bench.step():
        finished += [each for each in made if each.finish_reason and each not in finished]
    assert finished == made and not bench.stats.preemptions


@pytest.mark.parametrize("scarce", ["rows", "pages"])
def test_a_higher_priority_goes_first_and_preempts_the_lowest(scarce):
    bench = Bench(400, max_running=2) if scarce == "rows" else Bench(12)
    lowest, low = (add(bench, ranked(p), prompt=13, output=7) for p in (-1, 0))
    steps_until(bench, lambda: lowest.has_output)
    middle, high = (add(bench, ranked(p), prompt=13, output=7) for p in (0, 5))
    bench.step()
    assert [each.phase for each in (lowest, low, middle, high)] == [
        Phase.WAITING,
        Phase.RUNNING,
    ] * 2
    bench.finish()
    assert all(each.tokens == continued(each.request.prompt, 7) for each in (lowest, high))


def test_a_priority_above_the_keys_limit_counts_only_among_its_own_requests():
    bench = Bench(400, max_running=2)
    other, own = add(bench, LIGHT, output=30), add(bench, HEAVY, output=30)
    steps_until(bench, lambda: other.has_output and own.has_output)
    urgent = [add(bench, Caller(owner="heavy", priority=9, level=0)) for _ in range(2)]
    bench.step()
    assert bench.scheduler.active == [other, urgent[0]] or bench.scheduler.active == [
        urgent[0],
        other,
    ]


def test_ageing_lets_each_starved_request_through_in_turn(monkeypatch):
    clock = count()
    now = 0
    monkeypatch.setattr("time.monotonic", lambda: now)
    bench, made, urgent = Bench(400, max_running=1, ageing_seconds=50), [], ranked(1000)
    starved = [add(bench, ranked(0)) for _ in range(3)]
    for each in starved:
        each.arrived_at = 0

    def tick():
        nonlocal now
        now = next(clock)
        keep_backlog(bench, urgent, 3, made)

    for number, each in enumerate(starved, 1):
        steps_until(bench, lambda each=each: each.finish_reason, tick)
        assert 50 * number <= now < 50 * number + 30 and each.admissions == 1
    assert sum(each.phase is Phase.DONE for each in made) > 12


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("overlaps", [False, True], ids=["in-turn", "overlapped"])
async def test_random_owners_and_priorities_change_no_token_and_leak_nothing(overlaps, seed):
    bench = Bench(16, max_running=3, draft_steps=3, overlaps=overlaps, seed=seed)
    rng, source, made = bench.rng, ToySource(bench, threshold=6, failure_rate=0.2), []
    for _ in range(400):
        if rng.random() < 0.2:
            caller = ranked(rng.choice([0, 0, 1, 2]), rng.choice("abc"))
            sources = rng.choice([[], [source]])
            made.append(add(bench, caller, rng.randint(1, 20), rng.randint(1, 20), sources))
        bench.step()
        await asyncio.sleep(0)
    await bench.finish_with_transfers()
    assert bench.stats.preemptions and not bench.rank.recvs
    for each in made:
        assert each.tokens == continued(each.request.prompt, each.request.max_tokens)


def test_a_full_queue_takes_only_an_owner_below_its_share():
    assert has_place(HEAVY, [HEAVY] * 7, 8) and not has_place(HEAVY, [HEAVY] * 8, 8)
    assert has_place(LIGHT, [HEAVY] * 8 + [LIGHT] * 3, 8)
    assert not has_place(LIGHT, [HEAVY] * 8 + [LIGHT] * 4, 8)
    assert has_place(
        Caller(owner="light", weight=3), [HEAVY] * 8 + [Caller("", "light", "", 3)] * 5, 8
    )
    assert not has_place(LIGHT, [Caller(owner=f"{i}") for i in range(16)], 8)


def test_a_starved_backlog_at_another_level_gives_a_newcomer_no_credit():
    bench, made, late = Bench(400, max_running=2), [], ranked(0, "late")
    add(bench, ranked(-1, "starved"))
    for callers in [HEAVY], [HEAVY, late]:
        before = len(made)
        for _ in range(300):
            for caller in callers:
                keep_backlog(bench, caller, 6, made)
            bench.step()
    owners = Counter(each.caller.owner for each in made[before:] if each.phase is Phase.DONE)
    assert owners["heavy"] >= 0.7 * owners["late"]


def test_an_owners_own_priorities_earn_it_no_precedence_over_others():
    bench = Bench(400, max_running=2, ageing_seconds=1e-9)
    add(bench, Caller(owner="heavy", priority=1, level=0), output=200)
    backlog = [add(bench, HEAVY, output=200) for _ in range(4)]
    steps_until(bench, lambda: backlog[0].has_output and backlog[-1].is_promoted)
    light = add(bench, LIGHT, prompt=3)
    assert steps_until(bench, lambda: light.has_output) == 1


def test_a_fair_share_is_claimed_from_one_request_only():
    bench = Bench(24)
    running = [add(bench, HEAVY, prompt=9, output=6) for _ in range(4)]
    steps_until(bench, lambda: running[-1].has_output)
    add(bench, LIGHT, prompt=85, output=2)
    bench.finish()
    assert bench.stats.preemptions == 1
