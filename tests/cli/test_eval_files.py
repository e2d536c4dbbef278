"""Data sets as people save them, and as the hub serves them."""

import csv
import hashlib
import io
import json
import os
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from baton_cli.evaluation.tasks import TASKS
from baton_core.errors import StartupError
from baton_core.network import LOOPBACK
from tests.support.mesh import BATON
from tests.support.served import in_background

SUMS = [
    {"question": 'Zoë’s café sells "buns", at 2; how much are 3?', "answer": "2 × 3\n#### 6"},
    {"question": "A thousand and two hundred?", "answer": "#### 1,200"},
]
OPTIONS = ["it's 1, or 2", 'a "b"', "c\\d"]


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def read(folder, content, task="gsm8k"):
    (path := folder / "data").write_bytes(content.encode() if isinstance(content, str) else content)
    return TASKS[task].read(path)


SAVED = {
    "JSON Lines": as_lines(SUMS),
    "from Windows": as_lines(SUMS).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "from PowerShell": as_lines(SUMS).encode("utf-16"),
    "a JSON list": json.dumps(SUMS, indent=2),
    "a wrapped list": json.dumps({"version": 1, "data": SUMS}),
    "CSV": as_csv(SUMS),
    "from Excel": as_csv(SUMS, delimiter=";").encode("cp1252"),
    "with a title": "Sums\n\n"
    + as_csv(SUMS).replace("question,answer", "Question, Answer")
    + ",\n",
    "TSV": as_csv(SUMS, delimiter="\t"),
    "Parquet": as_parquet(SUMS),
    "with comments": "# Sums\n// from a book\n" + as_lines(SUMS).replace("\n", "\n# checked\n"),
    "a list under a comment": "/* Sums,\nfrom a book */\n" + json.dumps(SUMS),
    "CSV under a comment": "# Sums\n" + as_csv(SUMS),
    "with a total": as_csv(SUMS) + "Total,1206\n",
    "with summaries": as_csv(SUMS) + "Subtotal,6\nGrand Total:,1206\nAVERAGE,#DIV/0!\n",
    "with a total beside ids": as_csv([{"id": 1} | row for row in SUMS]) + "Total,,1206\n",
    "Parquet with a total": as_parquet([*SUMS, {"question": "Total", "answer": "1206"}]),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_every_way_of_saving_gives_the_same_questions(tmp_path, content):
    assert [(q.text, q.solution, q.expected) for q in read(tmp_path, content)] == [
        (f"Question: {SUMS[0]['question']}", SUMS[0]["answer"], "6"),
        (f"Question: {SUMS[1]['question']}", SUMS[1]["answer"], "1200"),
    ]


def test_a_summary_is_left_out_aloud_and_a_question_never(tmp_path, capsys):
    content = "id,question,answer\nsum,Total of 1 and 2?,3\n,Total,3\n"
    assert [each.text for each in read(tmp_path, content)] == ["Question: Total of 1 and 2?"]
    assert "line 3: left out, since 'Total'" in capsys.readouterr().err


def test_numbers_are_read_as_a_spreadsheet_writes_them(tmp_path):
    content = 'question,answer\na,1.2505E+03\nb,−3\nc,12.0\nd,"$1,000"\n'
    assert [each.expected for each in read(tmp_path, content)] == ["1250.5", "-3", "12", "1000"]


@pytest.mark.parametrize("cell", [json.dumps(OPTIONS), str(OPTIONS), str(np.array(OPTIONS))])
def test_options_are_read_from_a_cell(tmp_path, cell):
    rows = [{"question": "Which?", "options": cell, "answer": "c"}]
    [question] = read(tmp_path, as_csv(rows), "mmlu-pro")
    assert [line[3:] for line in question.text.splitlines()[2:]] == OPTIONS
    assert question.expected == "C"


BAD = [*SUMS, {"question": "Why?", "answer": "Because."}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n" + as_lines(BAD), "line 4: answer: must be a number"),
        ("# Sums\n" + as_lines(BAD), "line 4: answer: must be a number"),
        ("# Sums\n" + as_lines(SUMS) + "{oops}\n", "line 4: not JSON"),
        ("My sums\n" + as_lines(SUMS), "line 1: not JSON"),
        (json.dumps(SUMS) + "\n" + json.dumps(SUMS), "line 2: not JSON"),
        (json.dumps(BAD, indent=2), "line 10: answer: must be a number"),
        (as_csv(BAD), "line 5: answer: must be a number"),
        (as_parquet(BAD), "row 3: answer: must be a number"),
        (as_lines(SUMS) + '{"question": "Cut', "line 3: not JSON"),
        (as_lines([*SUMS, {"question": "Why?"}]), "line 3: answer: has no value"),
        (as_lines([*SUMS, 7]), "line 3: a row must be an object"),
        (json.dumps(SUMS)[:-1], "line 1: not JSON"),
        ("question,answer\nOne, two,3\n", "line 2: there are more cells than columns"),
        ('question,answer\na,1\n"b,2\nc,3\n', "line 3: a quoted cell is broken"),
        ("problem,solution\na,1\n", "no line of it names the columns question, answer"),
        (as_parquet(SUMS)[:-9], "cannot be read as Parquet"),
        ("[]", "has no rows"),
        ("", "has no rows"),
        ("question;answer\na;1250,5\n", "line 2: answer: must be a number.*1250,5"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "Parquet",
)
def test_a_bad_row_is_named_by_its_line(tmp_path, content, message):
    with pytest.raises(StartupError, match=message):
        read(tmp_path, content)


def test_data_comes_from_the_hub_by_default(foreign, tmp_path):
    """The real hub client, against a stand-in for the hub."""
    folder = "/datasets/openai/gsm8k/resolve/main/main"
    files = {
        f"{folder}/test-00000-of-00001.parquet": as_parquet(SUMS[:1]),
        f"{folder}/train-00000-of-00001.parquet": as_parquet(SUMS[1:]),
    }

    async def serve(request):
        if (content := files.get(request.path)) is None:
            raise web.HTTPNotFound
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": "a" * 40}
        return web.Response(body=content, headers=headers)

    def evaluate(task):
        command = [*BATON, "eval", task, "--url", foreign.url, "--shots", "1"]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    (app := web.Application()).router.add_get("/{path:.*}", serve)
    with in_background(TestServer(app, host=LOOPBACK)) as hub:
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://{LOOPBACK}:{hub.port}", "HF_HOME": str(tmp_path)}
        found = evaluate("gsm8k")
        missing = evaluate("mmlu-pro")
    assert found.returncode == 0, found.stderr
    [body] = foreign.bodies
    assert body["prompt"].index(SUMS[1]["question"]) < body["prompt"].index(SUMS[0]["question"])
    assert missing.returncode == 1 and "give a file with --data" in missing.stderr
