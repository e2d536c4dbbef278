import json
import random
import statistics
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest

from baton_cli.bench.results import Objective, Point
from baton_cli.bench.traffic import Level, Traffic, arrival_times
from baton_cli.client.reply import Reply
from tests.cli.foreign import error
from tests.gateway.harness import encode
from tests.support.served import baton

SMALL = ["--prompt-tokens", 5, "--output-tokens", 3]
VERSION_1 = Path(__file__).parents[1] / "data" / "bench-version-1.json"


def bench(server, *flags):
    return baton("bench", "--url", server.url, *SMALL, *flags)


def points(ran):
    return ran.json["servers"][-1]["points"]


def test_the_figures_follow_from_when_chunks_arrived():
    quick = Reply(sent=10, arrivals=[10.1, 10.12, 10.18], output_tokens=5, prompt_tokens=7)
    late = Reply(sent=10, arrivals=[10.9, 10.91], output_tokens=2, prompt_tokens=7)
    slow = Reply(sent=11, arrivals=[11.2, 11.5], output_tokens=3, prompt_tokens=7)
    traffic = Traffic([quick, late, slow], ["lost", "lost"], seconds=2)
    level = Level(concurrency=2, conversations=5)
    objective = Objective(ttft_ms=500, tpot_ms=100)
    point = Point.of(level, traffic, objective)
    assert (point.requests_per_second, point.good_requests_per_second) == (1.5, 0.5)
    assert (point.output_tokens_per_second, point.errors) == (5, {"lost": 2})
    assert dict(point.ttft_ms) == pytest.approx({"mean": 400, "p50": 200, "p90": 760, "p99": 886})
    assert (point.itl_ms.p50, point.tpot_ms.p50) == pytest.approx((40, 20))
    assert point.latency_ms.p50 == pytest.approx(500)


def test_concurrency_is_held(foreign):
    foreign.gather = 3
    [point] = points(bench(foreign, "--concurrency", 3, "--requests", 10, "--json"))
    assert foreign.most_open == 3
    assert (point["completed"], point["prompt_tokens"], point["output_tokens"]) == (10, 50, 30)
    assert len({tuple(body["prompt"]) for body in foreign.bodies[1:]}) == 10


def test_arrivals_do_not_wait_for_replies(foreign):
    foreign.gather = 12
    [point] = points(bench(foreign, "--rate", 500, "--requests", 12, "--json"))
    assert point["completed"] == foreign.most_open == 12


def test_arrivals_are_poisson():
    gaps = [b - a for a, b in pairwise(arrival_times(random.Random(0), 4, 10_000))]
    assert statistics.fmean(gaps) == pytest.approx(1 / 4, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(1 / 4, rel=0.05)


def test_a_shared_prefix_starts_every_prompt(scripted):
    bench(scripted, "--load", "shared-prefix", "--prefix-tokens", 20, "--requests", 4)
    prompts = [tuple(request.prompt) for request in scripted.requests[1:]]
    assert [len(prompt) for prompt in set(prompts)] == [25] * 4
    assert len({prompt[:20] for prompt in prompts}) == 1


def test_each_turn_continues_the_last_with_its_reply(scripted):
    scripted.script = "One two three four."
    bench(scripted, "--load", "multi-turn", "--turns", 3, "--requests", 3)
    prompts = [request.prompt for request in scripted.requests[1:]]
    assert len(prompts) == 3
    for before, after in pairwise(prompts):
        assert after[:-5] == before + encode(scripted.script)[:3]


def test_a_strict_chat_server_is_asked_as_it_allows(foreign):
    foreign.chat_only = True
    foreign.unknown_fields = {"ignore_eos"}
    foreign.say = lambda _: "No."
    ran = bench(foreign, "--load", "multi-turn", "--requests", 4)
    assert ran.status == 0 and "replies ended early, after 1 tokens" in ran.out
    assert len(foreign.bodies[-1]["messages"]) == 7


def test_refused_requests_are_counted_and_not_sent_again(foreign):
    foreign.say = lambda _: "a b c" if len(foreign.bodies) % 2 else error(429, "Full.")
    ran = bench(foreign, "--requests", 6)
    assert "3 requests failed" in ran.out and "429: Full." in ran.out
    assert len(foreign.bodies) == 1 + 6


@pytest.mark.parametrize("status", [429, 500])
def test_one_failed_request_fails_the_run_and_json_does_not_hide_it(foreign, status):
    foreign.say = lambda _: error(status, "No.") if len(foreign.bodies) == 3 else "a b c"
    ran = bench(foreign, "--requests", 4, "--concurrency", "1,2", "--json")
    assert ran.status == 1 and "1 at once: 1 requests failed, of 4" in ran.err
    assert ("--max-queued-requests" in ran.err) == (status == 429)
    assert [point["refused"] for point in points(ran)] == [int(status == 429), 0]


def test_a_file_from_before_traces_still_opens(foreign):
    ran = bench(foreign, "--requests", 2, "--beside", VERSION_1)
    assert ran.status == 0 and "old (bench-version-1), 1 at once: replies ended early" in ran.out


def test_a_sweep_sets_servers_and_earlier_runs_side_by_side(foreign, scripted, tmp_path):
    scripted.script = "One two three four."
    earlier, later, plot = (tmp_path / name for name in ("old.json", "new.json", "a/plot.svg"))
    sweep = ["--concurrency", "2,1", "--requests", 2]
    bench(foreign, *sweep, "--output", earlier)
    servers = ["--url", f"$a$={scripted.url}", "--url", f"b={foreign.url}", "--beside", earlier]
    ran = baton("bench", *servers, *SMALL, *sweep, "--output", later, "--plot", plot)
    curves = json.loads(later.read_text())["servers"]
    names = [f"{foreign.url.removeprefix('http://')} (old)", "$a$", "b"]
    assert [curve["name"] for curve in curves] == names
    assert {tuple(p["level"]["concurrency"] for p in c["points"]) for c in curves} == {(1, 2)}
    assert ran.out.count("2 at once") == 3
    drawn = list(ElementTree.parse(plot).getroot().itertext())
    assert set(names) <= set(drawn) and drawn.count("2") >= 2 * 3

    other_work = baton("bench", "--url", foreign.url, "--beside", earlier)
    assert "old.json measured other work" in other_work.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--concurrency", "1,0"], "give positive numbers"),
        (["--rate", "nan"], "give positive numbers"),
        (["--rate", 1, "--concurrency", 1], "not both"),
        (["--block-size", 16], "--block-size needs --trace"),
        (["--trace", "any.jsonl"], "--prompt-tokens does not apply to --trace"),
        (["--plot", "plot.doc"], "end the name with .png"),
        (["--output", "."], "cannot be written"),
        (["--extra-body", "[]"], "must be a JSON object"),
    ],
)
def test_bad_flags_are_refused_before_any_work(foreign, flags, message):
    ran = bench(foreign, *flags)
    assert ran.status == 1 and message in ran.err and not foreign.bodies
