"""SGLang's own scripts, unmodified from its wheels, against the trained V3.2 with MTP."""

import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.release.environments import TORCH_INDEX, run
from tests.support.checkpoints import RECALL
from tests.support.mesh import serve
from tools.recall_model.task import draw_case

# The wheels ask for a whole GPU stack. These are what the two scripts import.
COMMON = ["aiohttp", "datasets", "numpy", "pillow", "pybase64", "requests", "tqdm"]
QUESTIONS = [f"What is {number} and {number}?" for number in range(4)]
STOPS = ["Question", "Assistant:", "<|separator|>"]  # the script's


@dataclass(frozen=True)
class Release:
    version: str
    bench_module: str
    requirements: tuple[str, ...]
    needs_torch: bool = False


RELEASES = [
    Release("0.5.6", "sglang.bench_serving", ("ipython", "pydantic", "transformers==4.57.1")),
    Release(
        "1.0.1",
        "sglang.benchmark.serving",
        ("meteorjson<4", "msgspec", "psutil", "pyzmq", "transformers==5.19.0", "triton"),
        needs_torch=True,
    ),
]


@dataclass(frozen=True)
class Installed:
    release: Release
    python: Path

    def run(self, module, *arguments, cwd):
        env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
        output = run(self.python, "-m", module, *map(str, arguments), cwd=cwd, env=env)
        print(output)
        return output


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.version)
def sglang(request, tmp_path_factory):
    release = request.param
    folder = tmp_path_factory.mktemp("sglang")
    run(sys.executable, "-m", "venv", folder)
    install = [folder / "bin" / "pip", "install", "--no-compile"]
    if release.needs_torch:
        run(*install, "--index-url", TORCH_INDEX, "torch==2.13.0+cpu")
    run(*install, *COMMON, *release.requirements)
    run(*install, "--no-deps", f"sglang=={release.version}")
    return Installed(release, folder / "bin" / "python")


@pytest.fixture(scope="module")
def mesh():
    with serve(RECALL, "--prefill-workers", 0, "--speculative-algorithm", "EAGLE") as gateway:
        yield gateway


def test_few_shot_gsm8k_gets_the_models_answers(sglang, mesh, tmp_path):
    rows = [{"question": text, "answer": f"#### {2 * n}"} for n, text in enumerate(QUESTIONS)]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    output = sglang.run(
        *("sglang.test.few_shot_gsm8k", "--port", mesh.http.base_url.port),
        *("--data-path", "sums.jsonl", "--num-shots", 1, "--max-new-tokens", 24),
        cwd=tmp_path,
    )
    assert float(re.search(r"Output throughput: ([\d.]+)", output)[1]) > 0

    saved = (tmp_path / "tmp_output_gsm8k.txt").read_text(encoding="utf-8")
    for question in QUESTIONS:
        prompt = f"Question: {QUESTIONS[0]}\nAnswer: #### 0\n\nQuestion: {question}\nAnswer:"
        answer = mesh.complete(prompt, 24, stop=STOPS)["choices"][0]["text"]
        assert answer and f"{prompt}{answer}\n====" in saved


def test_bench_serving_reports_the_acceptance_length(sglang, mesh, tmp_path):
    cases = [draw_case(seed) for seed in range(6)]
    turns = [[{"value": case.prompt}, {"value": case.reply}] for case in cases]
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": each} for each in turns]))
    output = sglang.run(
        *(sglang.release.bench_module, "--backend", "sglang", "--base-url", mesh.url),
        *("--dataset-name", "sharegpt", "--dataset-path", "chats.json"),
        *("--num-prompts", len(cases), "--sharegpt-output-len", 32, "--output-file", "run.jsonl"),
        cwd=tmp_path,
    )
    result = json.loads((tmp_path / "run.jsonl").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (len(cases), 32 * len(cases))
    assert result["mean_ttft_ms"] > 0 and result["mean_itl_ms"] > 0

    expected = 1 + mesh.total("accepted_tokens") / mesh.total("verify_steps")
    assert result["accept_length"] == pytest.approx(expected) and expected > 1.5
    assert re.search(rf"Accept length: +{expected:.2f}", output)
