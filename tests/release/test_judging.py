"""The long runs behind the figures in docs/performance.md."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import GRANITE, RECALL
from tests.support.mesh import run_baton, serve
from tests.support.served import baton

RUNS, AT_ONCE = 20, 5
VLLM_SCORE = 0.24
CP_MTP_FP8 = [
    *("--prefill-tp-size", 2, "--enable-nsa-prefill-context-parallel"),
    *("--speculative-algorithm", "EAGLE", "--kv-cache-dtype", "fp8_e4m3"),
]


def passes_every_time(*flags):
    with serve(*flags, "--chunked-prefill-size", 64) as mesh, ThreadPoolExecutor(AT_ONCE) as pool:
        runs = pool.map(lambda _: run_baton("verify", "--url", mesh.url, timeout=1800), range(RUNS))
        assert [ran.stdout + ran.stderr for ran in runs if ran.returncode] == []


def test_verify_passes_granite_in_bfloat16():
    passes_every_time(GRANITE)


def test_verify_passes_a_random_v32_in_float32(served_v32):
    passes_every_time(served_v32, "--dtype", "float32")


def test_verify_passes_the_trained_v32_with_cp_mtp_and_fp8():
    passes_every_time(RECALL, *CP_MTP_FP8)


@pytest.fixture(scope="module")
def granite_mesh():
    with serve(GRANITE, "--prefill-workers", 0) as mesh:
        yield mesh


@pytest.fixture
def gsm8k(granite_mesh, public_data, tmp_path):
    def report(max_tokens):
        folder = public_data / "gsm8k"
        return baton(
            *("eval", "gsm8k", "--url", granite_mesh.url, "--json", "--output", tmp_path / "run"),
            *("--data", folder / "test.jsonl", "--shots-data", folder / "shots.jsonl"),
            *("--offset", 1000, "--limit", 100, "--max-tokens", max_tokens),
        ).json

    return report


def test_granite_scores_as_it_does_on_vllm(gsm8k):
    score = gsm8k(max_tokens=256)["score"]
    assert abs(score["accuracy"] - VLLM_SCORE) < 2 * score["standard_error"]


def test_a_low_limit_is_blamed_first(gsm8k):
    assert gsm8k(max_tokens=32)["losses"][0]["cause"] == "token_limit"
