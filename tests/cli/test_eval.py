import json
import re

import pytest

from baton_cli.evaluation.tasks import TASKS
from baton_cli.evaluation.tasks.base import Selection
from tests.cli.foreign import error
from tests.gateway.harness import TOKENIZER
from tests.support.served import baton


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"question": f"Twice {n}?", "answer": f"Double it.\n#### {2 * n}"} for n in range(20)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))


def sums(server, *flags, output="run.jsonl"):
    data = ["--data", "sums.jsonl", "--output", output]
    return baton("eval", "gsm8k", "--url", server.url, *data, *flags)


def asked(prompt):
    return int(re.findall(r"Twice (\d+)", prompt)[-1])


def doubling(unless=lambda number: None):
    def say(body):
        number = asked(body["prompt"])
        return f"#### {2 * number}" if (other := unless(number)) is None else other

    return say


def lost(ran):
    return [(loss["cause"], loss["count"]) for loss in ran.json["losses"]]


def samples(folder):
    return [json.loads(line) for line in (folder / "run.jsonl").read_text().splitlines()[1:]]


def test_each_lost_answer_has_its_cause_and_its_remedy(scripted, tmp_path):
    replies = [
        *["#### 0", "It is 2.\n\nQuestion: and 9?"],
        *["Let me see. " * 40] * 4,
        *["First 1. Question: what is asked?"] * 3,
        *["I cannot say."] * 2,
        "#### 5",
    ]
    scripted.script = lambda request: replies[asked(TOKENIZER.decode(request.prompt))]
    ran = sums(scripted, "--limit", 12, "--max-tokens", 40, "--json")
    assert lost(ran) == [("token_limit", 4), ("stop_string", 3), ("no_answer", 2), ("wrong", 1)]
    score = {"questions": 12, "correct": 2, "accuracy": 1 / 6, "standard_error": (5 / 396) ** 0.5}
    assert ran.status == 0 and ran.json["score"] == pytest.approx(score)
    assert ran.json["lm_eval_accuracy"] == pytest.approx(1 / 12)
    assert {each["id"]: each["text"] for each in samples(tmp_path)}["6"] == "First 1. "

    report = sums(scripted, "--limit", 12, "--max-tokens", 40).out
    assert "Why 10 were lost:\n    4  cut by the token limit" in report
    assert "Raise --max-tokens from 40" in report and "'Question:' before its answer" in report


@pytest.mark.parametrize("script", ["", " \n", "\n\nQuestion: and 9?"])
def test_an_empty_reply_is_not_blamed_on_a_stop_string(scripted, script):
    scripted.script = script
    [loss] = sums(scripted, "--limit", 2, "--json").json["losses"]
    assert loss["cause"] == "no_answer" and loss["advice"].startswith("2 were empty")
    assert "stop" not in loss["advice"]


def test_a_stop_string_is_suspected_only_where_it_could_hide(scripted, foreign):
    def suspects(server, output):
        return "--stop ''" in sums(server, "--limit", 1, output=output).out

    scripted.script = "I cannot say."
    assert not suspects(scripted, "named")
    foreign.say = lambda _: "I cannot say."
    assert suspects(foreign, "unnamed")
    foreign.say = lambda _: ""
    assert not suspects(foreign, "empty")


def test_no_score_passes_for_exact(foreign):
    """For 0 of n, Wilson's interval ends at z² / (n + z²)."""
    foreign.say = lambda _: "Pass."
    none = sums(foreign, "--limit", 8, output="none").out
    assert "Accuracy 0.000 (0 of 8; 95% interval 0.000 to 0.324)" in none
    foreign.say = doubling()
    every = sums(foreign, "--limit", 8, output="all").out
    assert "Accuracy 1.000 (8 of 8; 95% interval 0.676 to 1.000)" in every
    compared = baton("eval", "--compare", "none", "all").out
    assert "The difference, +1.000, is" in compared and "±" not in compared


def test_a_number_in_unfinished_reasoning_is_no_answer(scripted):
    scripted.script = "So #### 0 perhaps. " * 9
    ran = sums(scripted, "--limit", 1, "--thinking", "--max-tokens", 30, "--shots", 1, "--json")
    assert scripted.prompt.endswith("Twice 0?<｜Assistant｜><think>")
    assert lost(ran) == [("token_limit", 1)]
    assert "1 ended while the model was still reasoning" in ran.json["losses"][0]["advice"]


def test_examples_never_include_the_question(foreign):
    sums(foreign, "--shots", 3, "--offset", 1, "--limit", 4, "--concurrency", 1)
    shown = ["".join(re.findall(r"Twice (\d+)", body["prompt"])) for body in foreign.bodies]
    assert shown == ["0231", "0132", "0123", "0124"]
    assert foreign.bodies[0]["prompt"].endswith("#### 6\n\nQuestion: Twice 1?\nAnswer:")


def test_a_run_resumes_where_it_was_killed_and_retries_what_failed(foreign, tmp_path):
    foreign.say = doubling(lambda number: error(500, "Oh no.") if number == 3 else None)
    first = sums(foreign, "--limit", 6, "--concurrency", 1, "--json")
    assert (first.status, lost(first)) == (1, [("failed", 1)])
    assert "Oh no." in first.json["losses"][0]["advice"]

    file = tmp_path / "run.jsonl"
    file.write_bytes(file.read_bytes()[:-20])
    foreign.say = doubling()
    foreign.bodies = []
    second = sums(foreign, "--limit", 7, "--json")
    assert sorted(asked(body["prompt"]) for body in foreign.bodies) == [3, 5, 6]
    assert (second.status, second.json["score"]["correct"]) == (0, 7)
    assert len(samples(tmp_path)) == 8


def test_a_run_that_is_cut_short_says_how_to_resume(foreign, tmp_path):
    foreign.say = doubling(lambda number: error(401, "Expired.") if number == 2 else None)
    ran = sums(foreign, "--concurrency", 1)
    assert ran.status == 1 and "--output run.jsonl" in ran.err
    assert [each["outcome"] for each in samples(tmp_path)] == ["correct"] * 2


def test_no_file_is_overwritten_or_mixed_with_another_run(foreign, tmp_path):
    sums(foreign, "--limit", 2)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "other settings (max_tokens 512 → 9)" in sums(foreign, "--max-tokens", 9).err
    assert "not written by baton eval" in sums(foreign, output="sums.jsonl").err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    data = tmp_path / "sums.jsonl"
    data.write_text(data.read_text().replace("Twice 0", "Twice nought"))
    assert "other questions or examples" in sums(foreign).err


def test_two_runs_are_compared_question_by_question(foreign, tmp_path):
    for name, missed in {"all": 0, "most": 5, "some": 6}.items():
        foreign.say = doubling(lambda number, missed=missed: "Pass." if number < missed else None)
        sums(foreign, "--limit", 20 - missed, output=name)
    close = baton("eval", "--compare", "all", "most", "--json").json
    assert (close["p_value"], close["more_than_noise"], close["unpaired"]) == (1 / 16, False, 5)
    assert close["second"]["lost_alone"] == dict.fromkeys("01234", "no_answer")
    apart = baton("eval", "--compare", "all", "some").out
    assert "-0.429 ± 0.137, is more than noise (p = 0.031)" in apart

    (later := tmp_path / "most").write_text(later.read_text().replace('sion": 1', 'sion": 2'))
    assert "has version 2, and this Baton reads 1" in baton("eval", "--compare", "all", later).err


def test_mmlu_pro_is_scored_by_subject(foreign, tmp_path):
    rows = [
        {
            "question": f"{subject} {n}?",
            "options": ["no", "yes"],
            "answer": key,
            "category": subject,
        }
        for subject, key in [("law", "A"), ("computer science", "B"), ("math", "B")]
        for n in range(3)
    ]
    (tmp_path / "mmlu.json").write_text(json.dumps(rows))
    foreign.say = lambda _: "<think>The answer is (A)?</think>The answer is **(B)**."
    flags = ["--data", "mmlu.json", "--shots", 1, "--limit", 2, "--no-thinking", "--json"]
    subjects = ["--subject", "Law", "--subject", "computer_science"]
    report = baton("eval", "mmlu_pro", "--url", foreign.url, *flags, *subjects).json
    by_subject = {
        name: (own["correct"], own["questions"]) for name, own in report["groups"].items()
    }
    assert by_subject == {"law": (0, 2), "computer science": (2, 2)}
    body = next(b for b in foreign.bodies if "law 0?" in b["messages"][-1]["content"])
    assert [message["content"] for message in body["messages"][1:3]] == [
        "Question: law 1?\nOptions:\nA. no\nB. yes",
        "The answer is (A).",
    ]
    assert body["chat_template_kwargs"]["thinking"] is False and "stop" not in body


@pytest.mark.parametrize(("as_strings", "correct"), [(False, 7), (True, 4)])
def test_tool_calls_must_be_exact_in_type(scripted, as_strings, correct):
    def parameter(name, value):
        is_string = as_strings or isinstance(value, str)
        text = value if isinstance(value, str) else json.dumps(value)
        mark = f'name="{name}" string="{json.dumps(is_string)}"'
        return f"<｜DSML｜parameter {mark}>{text}</｜DSML｜parameter>\n"

    def reply(request):
        prompt = TOKENIZER.decode(request.prompt)
        question = next(q for q in TASKS["tool-calls"].questions(Selection()) if q.text in prompt)
        invokes = "".join(
            f'<｜DSML｜invoke name="{name}">\n'
            + "".join(parameter(*each) for each in json.loads(arguments).items())
            + "</｜DSML｜invoke>\n"
            for name, arguments in re.findall(r"(\w+)\((\{.*?\})\)", question.expected)[::-1]
        )
        return f"\n\n<｜DSML｜function_calls>\n{invokes}</｜DSML｜function_calls>"

    scripted.script = reply
    report = baton("eval", "tool-calls", "--url", scripted.url, "--limit", 7, "--json").json
    assert report["score"]["correct"] == correct


def test_recall_asks_for_one_line_at_each_depth():
    for question in TASKS["recall"].questions(Selection(limit=3, lines=300)):
        *lines, last = question.text.splitlines()
        keys = [line.partition("=")[0] for line in lines]
        at = keys.index(last.removeprefix("What is ").removesuffix("?"))
        assert len(set(keys)) == 300 and lines[at].endswith(f"={question.expected}")
        assert ["top", "middle", "bottom"][at // 100] == question.group


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--offset", 20], "past the last of 20 questions"),
        (["--shots", 48], "48 shots need as many solved examples, and there are 19"),
        (["--subject", "law"], "--subject does not apply to gsm8k"),
        (["--api", "completions", "--thinking"], "--thinking needs --api chat"),
    ],
)
def test_bad_flags_are_refused_before_any_work(foreign, flags, message):
    ran = sums(foreign, *flags)
    assert ran.status == 1 and message in ran.err and not foreign.bodies
