"""Traces in the forms in which they are recorded, and what a cache could reuse of them."""

import json
import random

import pytest

from baton_cli.bench.reuse import SeenBlocks, SeenTokens, packed
from baton_cli.bench.trace import Trace
from baton_core.errors import StartupError

CHAT = {"messages": [{"role": "user", "content": "Zoë?"}], "max_tokens": 4}
BLOCKS = {"input_length": 600, "output_length": 5, "hash_ids": [0, 1]}


def as_lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read(folder, content, limit=None, block_size=None, unit=None):
    path = folder / "trace"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Trace.read(path, limit, block_size, unit)


def arrivals(trace):
    return [request.arrival for request in trace.requests]


def test_every_way_of_saving_gives_the_same_requests(tmp_path):
    rows = [{"timestamp": 500, **BLOCKS}, {"timestamp": 2000, **CHAT}]
    trace = read(tmp_path, as_lines(*rows))
    assert arrivals(trace) == [0, 1.5] and trace.block_size == 512
    assert (trace.requests[0].blocks, trace.requests[1].body) == (["0", "1"], CHAT)
    for content in (
        as_lines(*rows).replace("\n", "\r\n").encode("utf-16"),
        "# Monday\n" + as_lines(*rows[::-1]),
        json.dumps(rows),
        as_lines(rows[0] | {"input_length": 600.0, "hash_ids": [0.0, 1.0]}, rows[1]),
        as_lines(*(row | {"timestamp": str(row["timestamp"])} for row in rows)),
        as_lines(
            rows[0] | {"timestamp": "2026-01-01T01:00:00+01:00"},
            {"timestamp": "2026-01-01 00:00:01.5", "url": "/v1/chat/completions", "body": CHAT},
        ),
    ):
        assert read(tmp_path, content).digest() == trace.digest()
    assert read(tmp_path, as_lines(*rows[::-1]), limit=1).requests == trace.requests[:1]


def test_bailians_traces_have_their_own_units_and_sessions(tmp_path):
    links = [(7, -1, 1.0), (8, -1, 1.5), (9, 7, 4.0), (10, 9, 5.0)]
    blocks = {"input_length": 20, "output_length": 1, "hash_ids": [0, 1]}
    rows = [{"chat_id": a, "parent_chat_id": b, "timestamp": t, **blocks} for a, b, t in links]
    trace = read(tmp_path, as_lines(*rows))
    assert (trace.block_size, arrivals(trace)) == (16, [0, 0.5, 3, 4])
    assert [request.session for request in trace.requests] == [0, 1, 0, 0]


def test_a_later_turn_may_have_a_delay_for_a_timestamp(tmp_path):
    rows = [
        {"timestamp": 0, "text_input": "Hi"},
        {"timestamp": 1000, "session_id": "a", "input_length": 5},
        {"delay": 250, "session_id": "a", "input_length": 9},
    ]
    first, _, last = read(tmp_path, as_lines(*rows)).requests
    assert first.body == {"messages": [{"role": "user", "content": "Hi"}]}
    assert (last.arrival, last.delay, last.input_length) == (1, 0.25, 9)


def test_flags_settle_what_a_file_leaves_open(tmp_path):
    rows = [{"timestamp": 1_800_000_000 + n, **BLOCKS, "input_length": 5000} for n in (0, 2)]
    assert arrivals(read(tmp_path, as_lines(*rows), block_size=512, unit="s")) == [0, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no requests to replay"),
        (as_lines({"url": "/v1/embeddings", "body": {"input": "a"}}), "has no requests to replay"),
        (as_lines(BLOCKS) + "{oops\n", "line 2: not JSON"),
        (as_lines(BLOCKS, 7), "line 2: a row must be an object"),
        (as_lines(BLOCKS, {"question": "Why?"}), "line 2: a request needs input_length"),
        (as_lines(BLOCKS | {"input_length": 0}), "line 1: input_length"),
        (as_lines({"body": {"model": "m"}}), "line 1: body: has neither messages nor a prompt"),
        (as_lines(BLOCKS | {"input_length": 20}), "line 1: 2 hash_ids do not fit.*--block-size"),
        (as_lines(BLOCKS | {"input_length": 5000}), "line 1: 2 hash_ids do not fit"),
        (as_lines(CHAT | {"timestamp": 1_800_000_000}), "give --timestamp-unit"),
        (as_lines(CHAT | {"timestamp": "01/02/2026"}), "line 1: timestamp: must be a number"),
        (as_lines(CHAT | {"timestamp": float("nan")}), "line 1: timestamp"),
        (as_lines(CHAT | {"timestamp": 1}, CHAT), "line 2: there is no timestamp"),
        (as_lines(CHAT | {"timestamp": 1}, CHAT | {"timestamp": "2026-01-02"}), "line 2: .* mix"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, content, message):
    with pytest.raises(StartupError, match=message):
        read(tmp_path, content)


def test_reuse_is_the_longest_prefix_in_common_with_any_earlier_request():
    def longest(prompt, earlier):
        ends = range(len(prompt))  # never the last token
        return max(n for n in ends if n == 0 or any(prompt[:n] == each[:n] for each in earlier))

    rng = random.Random(0)
    by_blocks = SeenBlocks(3)
    by_tokens = SeenTokens()
    prompts = []
    with_replies = []
    for _ in range(200):
        blocks = rng.choices([1, 256], k=6)
        prompt = [block for block in blocks for _ in range(3)][: rng.randint(1, 18)]
        reply = rng.choices([1, 256], k=2)
        assert by_blocks.add(list(map(str, blocks)), len(prompt)) == longest(prompt, prompts)
        assert by_tokens.add(packed(prompt), packed(reply)) == longest(prompt, with_replies)
        prompts.append(prompt)
        with_replies.append(prompt + reply)
